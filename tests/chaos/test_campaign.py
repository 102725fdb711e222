import pytest

from tests.chaos import campaign, checker, faults


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", [pytest.param("postgres", marks=pytest.mark.thorough), "dramatiq"])
def test_a_short_campaign_with_every_fault_finds_nothing(tmp_path, mode):
    result = campaign.run(tmp_path, mode, 7, 1500, len(faults.BY_MODE[mode]))
    assert result.violations == [], "\n".join(map(str, result.evidence))
    assert result.states.total() >= 1500
    assert result.gaps["doubt"]
    assert all(result.events[name] for name in ("duplicate", "unknown", "approved", "resolved"))
    assert all((result.events["restored"], result.answers["done"], result.answers["stopped"]))


def entry(kind, key, amount=5, at=2):
    return {"kind": kind, "key": key, "amount": amount, "at": at}


def call(amount, told, kind="voucher", order="m-1-order0"):
    return entry(kind, order, amount) | {"message": "m-1", "plan": "one", "told": told}


def resolved(kind, key, *events):
    """It went into doubt a second after its claim."""
    trail = [(event, 100) for event in ("claimed", *events)]
    return entry(kind, key) | {"verb": "resolve", "trail": trail, "since": 101}


def clean_run():
    refund = {"amount": 5, "account": "x"}
    committed = {
        "1": {"charge": {"amount": 5}, "receipt": {"amount": 5}, "refund": refund | {"number": 1}},
        "2": {"purchase": {"amount": 950}, "refund": refund | {"number": 2}},
        "3": {
            "reply1": {"amount": 5, "tenant": "acme"},
            "credit": {"amount": 5001},
            "seat": {"amount": 5},
        },
    }
    ledger = [
        entry("charge", "1"),
        entry("receipt", "1"),
        entry("refund", "1"),
        entry("refund", "2"),
        entry("reply1", "3") | {"token": "token-of-acme"},
        entry("credit", "3", checker.CORRECTED_CREDIT),
        entry("seat", "3"),
        entry("release", "3"),
        entry("notice", "3"),
    ]
    ledger += [
        entry("voucher", "m-1-order0", checker.CORRECTED_CREDIT),
        entry("purchase", "2", 950),
    ]
    return {
        "committed": committed,
        "corrected": {"3"},
        "acknowledged": ["1", "2"],
        "notes": [
            entry("purchase", "2", 950, at=1) | {"verb": "approve"},
            entry("seat", "3") | {"verb": "undo"},
        ],
        "ledger": ledger,
        "told": [call(5001, "failed"), call(checker.CORRECTED_CREDIT, "done")],
        "refused": set(),
        "upheavals": {"failover": [], "catalog": [], "accounts": []},
        "changed_requests": [],
        "states": {(each["kind"], each["key"]): "done" for each in ledger},
    }


SPOILERS = {
    "duplicate": lambda run: run["ledger"].append(entry("charge", "1")),
    "lost": lambda run: run["ledger"].pop(),
    "lost (a reversal)": lambda run: run["ledger"].remove(entry("release", "3")),
    "lost (a notification)": lambda run: run["ledger"].remove(entry("notice", "3")),
    "sent though cancelled": lambda run: run["notes"].append(
        entry("charge", "1") | {"verb": "stopped"}
    ),
    "lost (a correction)": lambda run: run["ledger"].pop(5),
    "sent but never committed (a reversal)": lambda run: run["notes"].pop(),
    "sent as another tenant": lambda run: run["ledger"][4].update(token="token-of-birch"),
    "needless hold": lambda run: run["notes"].append(resolved("charge", "1")),
    "needless hold (with a lookup)": lambda run: run["notes"].append(resolved("credit", "4")),
    "needless hold (of a model's call)": lambda run: run["told"].append(call(5, "stopped")),
    "dropped correction": lambda run: run["told"][1].update(told="stopped"),
    "dropped correction (that was then rejected)": lambda run: (
        run["told"][1].update(told="stopped"),
        run["notes"].append(
            entry("voucher", "m-1-order0") | {"verb": "reject", "was_stopped": True}
        ),
    ),
    "untrue answer": lambda run: run["told"][0].update(told="done"),
    "untrue answer (of a failure)": lambda run: run["told"][1].update(told="failed"),
    "duplicate (by another tool)": lambda run: run["ledger"].append(entry("upgrade", "m-1-order0")),
    "lost (a model's call)": lambda run: run["told"].append(
        call(5, "ready", "payback", "m-1-order1")
    ),
    "wrong amount": lambda run: run["ledger"][0].update(amount=6),
    "sent but never committed": lambda run: run["ledger"].append(entry("charge", "3")),
    "stored but never committed": lambda run: run["states"].update({("charge", "3"): "proposed"}),
    "acknowledged but not committed": lambda run: run["acknowledged"].append("4"),
    "sent though rejected": lambda run: run["notes"][0].update(verb="reject"),
    "sent unapproved": lambda run: run["notes"][0].update(at=3),
    "sent before its predecessor": lambda run: run["ledger"].reverse(),
    "out of order in its subject": lambda run: run["ledger"].reverse(),
    "changed under one key": lambda run: run["changed_requests"].append(entry("charge", "1")),
    "unsettled": lambda run: run["states"].update({("charge", "1"): "in_doubt"}),
    "misreported": lambda run: run["states"].update({("charge", "1"): "cancelled"}),
}


@pytest.mark.parametrize("violation", SPOILERS)
def test_the_checker_notices(violation):
    run = clean_run()
    assert checker.check(**run) == []
    SPOILERS[violation](run)
    assert violation.partition(" (")[0] in dict(checker.check(**run))


@pytest.mark.parametrize("is_undone", [True, False])
def test_only_an_undo_excuses_a_notice_that_was_forgotten_or_left_to_a_person(is_undone):
    run = clean_run()
    if not is_undone:
        run["notes"].pop()
        run["ledger"].remove(entry("release", "3"))
        del run["states"]["release", "3"]
    del run["states"]["notice", "3"]
    run["notes"].append(resolved("notice", "3"))
    found = set(dict(checker.check(**run)))
    assert found == (set() if is_undone else {"needless hold", "unsettled"})
    run["ledger"].append(entry("notice", "3"))
    assert "duplicate" in dict(checker.check(**run))


@pytest.mark.parametrize(
    ("event", "upheaval"), [("rewound", "failover"), ("account_changed", "accounts")]
)
def test_the_outboxs_word_for_a_limit_counts_only_if_the_campaign_brought_that_about(
    event, upheaval
):
    run = clean_run()
    run["notes"].append(resolved("charge", "1", event))
    assert checker.check(**run) == [("needless hold", ("charge", "1"))]
    run["upheavals"][upheaval].append(100.5)
    assert checker.check(**run) == []
