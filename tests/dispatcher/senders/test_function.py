import pytest

import oncebox
from tests.support.tools_files import apply_tools

TOOLS = """
import os
calls = []

class Error(Exception): ...
class Busy(Error): ...

@oncebox.effect(
    repeat="at_most_once", refused=[Error], not_sent=Busy, retry={"first": "1ms"}, breaker=False,
    facts={"f": {"sql": "select 1 as one"}},
)
async def charge(how: str, call: oncebox.Call):
    calls.append(call)
    if how == "busy" and call.attempt == 1:
        raise Busy
    if how in ("refuse", "crash"):
        raise (Error if how == "refuse" else KeyError)("No, " + os.environ["SDK_KEY"])
    return how
"""


def test_each_exception_has_its_outcome_and_no_secret_is_stored(box, monkeypatch):
    monkeypatch.setenv("SDK_KEY", "sk-live-secret")
    tools = apply_tools(box, TOOLS)
    made = [
        box.record(key=how, payload={"how": how}, run={"id": "r"})
        for how in ("busy", "refuse", "crash")
    ]
    box.dispatch()
    busy, refused, crashed = map(box.settles, made)
    assert (busy.result, busy.attempt, refused.state, crashed.state) == (
        "busy",
        2,
        "failed",
        "in_doubt",
    )
    assert refused.reason == "Refused: No, ${SDK_KEY}."
    assert "sk-live-secret" not in box.everything_stored()
    assert tools.calls[-1] == oncebox.Call(
        busy.provider_key, "busy", 2, {"f": {"one": 1}}, {}, {"id": "r"}
    )


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        ("def pay(amount: int)", "it lacks the parameter cents"),
        ("def pay(cents: int, to: str)", "it needs the parameter to"),
        ("def pay(cents: str)", "the type of cents has changed"),
        ("def pay(cents: typing.Literal[1])", "no longer fits the applied kind"),
    ],
)
def test_a_function_that_no_longer_fits_holds_its_effects(box, changed, why):
    source = 'import typing\nsent = []\n@oncebox.effect(repeat="upsert")\n{}:\n    sent.append(1)\n'
    tools = apply_tools(box, source.format("def pay(cents: int)"))
    effect = box.record("pay", payload={"cents": 5})
    exec(source.format(changed), vars(tools))
    box.drain()
    assert (box.get(effect).state, why in box.get(effect).reason, tools.sent) == (
        "waiting",
        True,
        [],
    )


def test_a_payload_that_only_its_validator_refuses_is_rejected_and_defaults_are_filled(box):
    tools = apply_tools(
        box,
        """
        import typing, pydantic
        sent = []

        def even(n):
            assert n % 2 == 0, "it is odd"
            return n

        @oncebox.effect(repeat="upsert")
        def pay(cents: typing.Annotated[int, pydantic.AfterValidator(even)], to: str = "ANA"):
            sent.append((cents, to))
        """,
    )
    odd, _ = (box.record_raw("pay", str(cents), {"cents": cents}) for cents in (1, 2))
    box.drain()
    assert (box.get(odd).state, "it is odd" in box.get(odd).reason) == ("rejected", True)
    assert tools.sent == [(2, "ANA")]


def test_a_dispatcher_of_its_own_finds_the_function_by_name(box):
    source = (
        '@repr\n@oncebox.effect(repeat="upsert", name="pay-out")\ndef pay(cents: int): return cents'
    )
    apply_tools(box, source)
    box.spawn_dispatcher()
    assert box.settles(box.record("pay-out", payload={"cents": 5})).result == 5
