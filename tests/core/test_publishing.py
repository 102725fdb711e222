"""What `apply` and `migrate` do so that no key is shared, and no safeguard goes unnoticed."""

import json
import re

import pytest

from oncebox_service import postgres
from tests.support.box import Box, run_cli
from tests.support.kinds import http_kind
from tests.support.tools_files import write_tools

LARGE = {"name": "large", "when": "payload.amount > 100", "then": "review"}
REST = {"name": "rest", "then": "allow"}
GUARDED = {"policy": [LARGE, REST], "checks": [{"that": "true", "else": "No."}]}


def apply(box, *flags, **catalog):
    (path := box.folder / "oncebox.yaml").write_text(json.dumps(catalog))
    return box.cli("apply", path, *flags)


def test_two_installations_share_no_provider_key_and_a_rebuild_can_keep_its_own(
    server_url, provider, tmp_path
):
    def charge_in_a_new_database(**top):
        with postgres.throwaway_database(server_url) as url, Box(url, tmp_path) as box:
            said = run_cli("migrate", url=url).out
            assert apply(box, kinds={"charge": http_kind()}, **top).code == 0
            effect = box.record(key="1042")
            box.drain()
            return box.get(effect).result["id"], re.search("`namespace: (.+)`", said)[1]

    (staging, _), (production, pin) = charge_in_a_new_database(), charge_in_a_new_database()
    rebuilt, _ = charge_in_a_new_database(namespace=pin)
    assert (staging, production, rebuilt, len(provider.effects)) == (1, 2, 2, 2)


@pytest.mark.parametrize(
    ("catalog", "lost"),
    [
        ({"kinds": {"charge": http_kind()}}, "charge.checks; charge.policy"),
        (
            {"kinds": {"charge": http_kind(**GUARDED | {"policy": [REST]})}},
            "a part of charge.policy",
        ),
        ({"kinds": {"take_payment": http_kind(**GUARDED)}}, "the kind charge"),
        ({"kinds": {"charge": http_kind(**GUARDED)}, "namespace": "new"}, "its provider keys"),
    ],
)
def test_apply_names_what_it_would_lose(box, provider, catalog, lost):
    apply(box, kinds={"charge": http_kind(**GUARDED)})
    effect = box.record(payload={"amount": 500})
    ran = apply(box, **catalog)
    assert (ran.code, lost in ran.err, "--replace" in ran.err) == (1, True, True), ran.err
    box.drain()
    assert (box.get(effect).state, provider.requests) == ("awaiting_approval", [])
    assert apply(box, "--replace", **catalog).code == 0


@pytest.mark.parametrize("terms", [{"approvals": 2}, {"approvers": ["ana"]}])
def test_a_rule_cannot_lose_its_approvers_unnoticed(box, provider, terms):
    assert apply(box, kinds={"charge": http_kind(policy=[LARGE | terms])}).code == 0
    refused = apply(box, kinds={"charge": http_kind(policy=[LARGE])})
    assert (refused.code, "the approvers of the rule large" in refused.err) == (1, True)


def test_a_renamed_function_is_noticed_and_an_added_one_is_not_in_the_way(box):
    refund, pay_back = (
        f'@oncebox.effect(repeat="at_most_once")\ndef {name}(amount: int): ...\n'
        for name in ("refund", "pay_back")
    )
    box.cli("apply", write_tools(box.folder, refund))
    box.record("refund")
    assert "the kind refund" in box.cli("apply", write_tools(box.folder, pay_back)).err
    assert box.cli("apply", write_tools(box.folder, refund + pay_back)).code == 0
