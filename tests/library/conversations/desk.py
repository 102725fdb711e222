"""A support desk, whose model refunds and credits orders through `tools` blocks."""

from oncebox_core.effects import search
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.waiting import PATIENCE_SECONDS, until

BODY = {"json": {"kind": "{{ kind }}", "call": "{{ payload }}"}}
A, B = {"order": "A-1", "cents": 500}, {"order": "B-2", "cents": 900}
TOO_MUCH = A | {"cents": 9000}


def kind(repeat="at_most_once", **keys):
    return http_kind(repeat, BODY, **keys)


class Desk:
    """The provider refuses more than 5,000 cents."""

    def __init__(self, box, provider):
        async def judge(provider, request, writer):
            is_refused = request.json["call"].get("cents", 0) > 5000
            return await answer(422 if is_refused else 200)(provider, request, writer)

        provider.default = judge
        self.box, self.provider = box, provider
        box.apply(refund=kind(), credit=kind())
        box.dispatch()

    def block(self, key="M-1", bound=None, conversation="T-1", **options):
        """A function that makes one call of a new execution, and returns its receipt and sentence."""
        options = {"run": {"conversation": conversation}, "wait": PATIENCE_SECONDS} | options
        tools = self.box.outbox.tools(key, bound, **options)
        return lambda arguments, kind="refund", call_id=None: tools.call(kind, arguments, call_id)

    def sent(self, kind="refund"):
        self.box.comes_to_rest()
        return [each.json["call"] for each in self.provider.effects if each.json["kind"] == kind]

    def pass_minutes(self, minutes):
        ago = f"- interval '{minutes} minutes'"
        self.box.sql(
            f"""UPDATE oncebox.effect SET finished_at = finished_at {ago};
                UPDATE oncebox.turn SET began_at = began_at {ago};
                UPDATE oncebox.stopped_call SET review_at = review_at {ago}"""
        )
        until(lambda: not self.box.outbox.database.run(search.stops_due_for_review, 1))


def how(result):
    receipt = result.receipt
    return receipt.conflict_cause or receipt.repeat or receipt.state
