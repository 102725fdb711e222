import pytest

from tests.chaos import campaign, checker, faults


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", faults.BY_MODE)
def test_a_short_campaign_with_every_fault_finds_nothing(tmp_path, mode):
    result = campaign.run(tmp_path, mode, 7, 1500, len(faults.BY_MODE[mode]))
    assert result.violations == []
    assert result.states.total() == 1500
    assert all(result.events[name] for name in ("duplicate", "unknown", "approved", "resolved"))


def entry(kind, key, amount=5, at=2):
    return {"kind": kind, "key": key, "amount": amount, "at": at}


def clean_run():
    refund = {"amount": 5, "account": "x"}
    committed = {
        "1": {"charge": {"amount": 5}, "receipt": {"amount": 5}, "refund": refund | {"number": 1}},
        "2": {"purchase": {"amount": 950}, "refund": refund | {"number": 2}},
    }
    ledger = [
        entry("charge", "1"),
        entry("receipt", "1"),
        entry("refund", "1"),
        entry("refund", "2"),
    ]
    ledger.append(entry("purchase", "2", 950))
    return {
        "committed": committed,
        "acknowledged": ["1", "2"],
        "notes": [entry("purchase", "2", 950, at=1) | {"verb": "approve"}],
        "ledger": ledger,
        "changed_requests": [],
        "states": {(each["kind"], each["key"]): "done" for each in ledger},
    }


SPOILERS = {
    "duplicate": lambda run: run["ledger"].append(entry("charge", "1")),
    "lost": lambda run: run["ledger"].pop(),
    "wrong amount": lambda run: run["ledger"][0].update(amount=6),
    "sent but never committed": lambda run: run["ledger"].append(entry("charge", "3")),
    "stored but never committed": lambda run: run["states"].update({("charge", "3"): "proposed"}),
    "acknowledged but not committed": lambda run: run["acknowledged"].append("3"),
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
    assert violation in dict(checker.check(**run))
