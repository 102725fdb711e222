import pytest

from tests.chaos import campaign, checker, faults


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["postgres", "dramatiq"])
def test_a_short_campaign_with_every_fault_finds_nothing(tmp_path, mode):
    result = campaign.run(tmp_path, mode, 7, 1500, len(faults.BY_MODE[mode]))
    assert result.violations == []
    assert result.states.total() >= 1500
    assert result.gaps["doubt"]
    assert all(result.events[name] for name in ("duplicate", "unknown", "approved", "resolved"))


def entry(kind, key, amount=5, at=2):
    return {"kind": kind, "key": key, "amount": amount, "at": at}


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
    ledger.append(entry("purchase", "2", 950))
    return {
        "committed": committed,
        "corrected": {"3"},
        "acknowledged": ["1", "2"],
        "notes": [
            entry("purchase", "2", 950, at=1) | {"verb": "approve"},
            entry("seat", "3") | {"verb": "undo"},
        ],
        "ledger": ledger,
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
    "left to a person": lambda run: run["notes"].append(
        entry("charge", "1") | {"verb": "resolve", "why": "It timed out."}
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
    run["notes"].append(entry("notice", "3") | {"verb": "resolve", "why": "It timed out."})
    found = set(dict(checker.check(**run)))
    assert found == (set() if is_undone else {"left to a person", "unsettled"})
    run["ledger"].append(entry("notice", "3"))
    assert "duplicate" in dict(checker.check(**run))
