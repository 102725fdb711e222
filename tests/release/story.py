"""An outbox with an effect in every state, and the steps that finish those which are open.

`begin` runs on the release that writes the dump. `finish` runs on that release, to learn what the
providers should get, and on every later one. Both use only the public interface.
"""

import sys
from datetime import UTC, datetime
from decimal import Decimal

from tests.release import conversations
from tests.support.http_provider import answer
from tests.support.kinds import http_kind, kind, order, purchase_kind
from tests.support.processes import Process
from tests.support.waiting import until

AGENT_ROLE = "released_agent"
# The dump is opened years after it was written, and nothing in it may have run out by then.
LONG = "3650d"
LASTING = {"expires_after": LONG, "retry": {"first": "1s", "max": "1s"}}
KEYED = {"key_header": "Idempotency-Key", "remembered_for": LONG}
BUDGET = {"name": "purchasing", "limit": 2000, "period": LONG, "amount": "payload.quantity"}
MAIL = {
    "url": "${SMTP_URL}",
    "from": "Tienda Ñandú <orders@example.com>",
    "to": "{{ payload.to }}",
    "subject": "Recibo de {{ key }} ✓",
    "text": "Cargo {{ results.charge.id }}. ¡Gracias!",
    "html": "<p>{{ payload.name }}</p>",
}
FORM = {"amount": "{{ minor_units(payload.amount, 2) }}", "metadata": {"order": "{{ key }}"}}
KINDS = {
    "charge": http_kind(KEYED, **LASTING, may_differ=["note"]),
    "refund": http_kind(KEYED, {"form": FORM, "url": "${PROVIDER_URL}/refunds"}, **LASTING),
    "text": http_kind("at_most_once", {"json": {"ref": "{{ provider_key }}"}}, **LASTING),
    "receipt": kind("at_most_once", smtp=MAIL, after=["charge"], **LASTING),
    "order": purchase_kind(
        repeat=KEYED,
        one_per=["supplier"],
        budgets=[BUDGET],
        policy=[
            {"name": "small", "when": "payload.quantity < 100", "then": "allow"},
            {"name": "large", "then": "review", "approvals": 2},
        ],
        **LASTING,
    ),
}
CHARGE = {"amount": Decimal("1780.10"), "id": 1234567890123456789, "note": 'Señor <&> "Q"'}
# The history names each dispatcher by its host, and the dump must not name a real one.
_DISPATCH = """import socket; socket.gethostname = lambda: "host"
from oncebox_service.__main__ import main; main()"""


def provider_port(release):
    """A repeat goes only to the address of its first attempt, so each release keeps one of its own."""
    return 21000 + int(release.name.replace(".", ""))


def begin(box, provider):
    """Returns the secret of each token."""
    box.sql(
        f"""CREATE TABLE suppliers AS SELECT 'SUP-42' AS id, true AS active, 38.0 AS price;
            CREATE ROLE {AGENT_ROLE}"""
    )
    box.apply("released", **KINDS, **conversations.KINDS)
    _run(box, "grant", AGENT_ROLE, "--kind", "charge")
    tokens = {
        "bot": _run(box, "token", "create", "bot", "--role", "agent", "--kind", "charge"),
        "gone": _run(box, "token", "create", "gone", "--role", "operator"),
    }
    _run(box, "token", "revoke", "gone")
    dispatcher = _dispatcher(box)
    conversations.begin(box, provider)
    conversations.guarded_call(box, ["L-1"])

    def leave(state, *effect, reply=None, **options):
        provider.then(*filter(None, [reply]))
        return box.reaches(box.record(*effect, **options), state)

    leave("done", "charge", "done", CHARGE, run={"id": "run-1", "cost": 0.04})
    box.record("charge", "done", CHARGE | {"note": "Reworded."}, run={"id": "run-2"})
    box.outbox.note("run-1", outcome="paid", value=12.5)
    with box.engine.begin() as connection:
        decided = box.outbox.decide(connection, "erased", [{"kind": "charge", "payload": CHARGE}])
    box.reaches(decided.effects[0], "done")
    _run(box, "erase", "erased", "--reason", "The customer asked")
    leave("failed", "refund", "failed", {"amount": 19.99}, reply=answer(402))
    leave("in_doubt", "text", "in_doubt", {}, reply=answer(500))
    leave("rejected", "order", "rejected", order(5, "SUP-0"))
    leave("done", "order", "allowed", order(50))
    approved = leave("awaiting_approval", "order", "approved", order(1000))
    _run(box, "approve", approved.id, "--by", "first", "--set", "quantity=900")
    _run(
        box, "approve", approved.id, "--by", "second", "--revision", 2, "--reason", "Stock is short"
    )
    box.reaches(approved, "done")
    half = leave("awaiting_approval", "order", "awaiting_approval", order(700))
    _run(box, "approve", half.id, "--by", "first")
    leave("waiting", "receipt", "running", {"to": "Zoë <zoe@example.com>", "name": "Zoë & Co"})
    later = box.record("charge", "cancelled", run_at=datetime(2099, 1, 1, tzinfo=UTC))
    _run(box, "cancel", later.id)

    provider.holding = True
    provider.then(answer(503, acts=True))
    ready = leave("running", "refund", "ready", {"amount": 0.07})
    _run(box, "pause", "refund", "--reason", "Gateway incident")
    provider.holding = False
    box.reaches(ready, "ready")
    provider.holding, calls = True, len(provider.requests)
    leave("running", "charge", "running", CHARGE)
    until(lambda: len(provider.requests) > calls)
    dispatcher.destroy()
    provider.holding = False
    box.record("charge", "proposed", CHARGE)
    return tokens


def _dispatcher(box):
    command = [sys.executable, "-c", _DISPATCH, "dispatch", "--lease", "2s"]
    process = Process([*command, "--database-url", box.url], box.folder / "dispatch.log")
    box.callback(process.destroy)
    return process


def _run(box, *arguments):
    ran = box.cli(*arguments)
    assert ran.code == 0, ran.err
    return ran.out.strip()


def observe(box):
    """All that the commands show of the outbox, less what depends on the moment of asking."""
    effects = [
        box.cli("show", each["id"], "--json").json for each in box.cli("list", "--json").json
    ]
    report = box.cli("report", "--json", "--since", "2020-01-01").json
    return {
        "effects": list(map(_lasting, effects)),
        "tokens": box.cli("token", "list", "--json").json,
        "trace": box.cli("trace", "run-1", "--json").json,
        "report": report | {"needs": None},
    }


def _lasting(effect):
    """A lease runs out, and so does the time in which a refusal may be corrected."""
    later = {"running": {"due_at": None}, "failed": {"correctable": False}}.get(effect["state"], {})
    return effect | {"waiting_for": None, "actions": None} | later


def finish(box, provider, mail):
    """Returns what the providers got from now on."""
    provider.requests.clear()
    provider.default = answer(body={"id": "ch_9"})
    _run(box, "resume", "refund")
    _run(box, "retry", "--kind", "refund")
    _run(box, "resolve", "--kind", "text", "--as", "not-sent")
    _run(box, "approve", "--kind", "order", "--by", "second")
    box.dispatch()
    # The refusals in the conversations stay failed, since their agent has gone on.
    states = "SELECT DISTINCT state FROM oncebox.effect WHERE kind <> ALL (%s) ORDER BY state"
    ended = [("cancelled",), ("done",), ("rejected",)]
    until(lambda: box.sql(states, list(conversations.KINDS)) == ended, box.counts)
    requests = [
        [each.method, each.target, each.key or "", each.headers["content-type"], each.body.decode()]
        for each in provider.requests
    ]
    return {"http": sorted(requests), "mail": [each.decode() for each in mail.offered]}
