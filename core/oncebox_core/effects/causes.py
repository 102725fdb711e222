"""Each reason for which an effect needs a person. The same condition counts them and lists them."""

from typing import Literal

from msgspec import Struct

# A breaker does not open for a provider that turns calls away, as it does a revoked token.
IS_FAILING = """state IN ('ready', 'running')
    AND (tries >= 3 OR tries > 0 AND state = 'ready' AND waiting_since < now() - interval '10 minutes')"""
IS_HELD = "hold_type = 'fault' AND state = 'waiting'"
_IS_DUE = """e.finished_at IS NULL AND e.state IN ('proposed', 'ready')
             AND (e.state = 'ready' OR e.due_at <= now())"""
_IS_PAUSED = """(k.paused_by IS NOT NULL OR EXISTS (
    SELECT FROM oncebox.tenant_pause p WHERE p.tenant = e.tenant AND p.kind IN ('', e.kind)))"""
_OPEN_BREAKER = "SELECT FROM oncebox.breaker b WHERE b.open_until IS NOT NULL"
_IS_BLOCKED = f"""EXISTS ({_OPEN_BREAKER} AND b.tenant = e.tenant AND k.breaker =
    CASE b.tenant WHEN '' THEN b.name ELSE substr(b.name, length(b.tenant) + 3) END)"""
IS_LIVE = "seen_at > clock_timestamp() - interval '30s'"
_WAITS = "e.finished_at IS NULL AND e.state = 'waiting'"
OWN_HISTORY = "FROM oncebox.history h WHERE h.effect_id = e.id"

CauseName = Literal[
    "recovery",
    "doubt",
    "duplicate",
    "flagged",
    "failed",
    "blocked",
    "failing",
    "hung",
    "unserved",
    "removed",
    "held",
    "stuck",
    "orphaned",
    "unclaimed",
    "paused",
    "approval",
]


class Cause(Struct, frozen=True):
    """`condition` is over the effect `e` and its kind `k`. `what` follows a count."""

    badge: str
    what: str
    advice: str
    condition: str


# The gravest come first. Where a condition begins with the kind alone, that spares reading its queue.
CAUSES: dict[CauseName, Cause] = {
    "recovery": Cause(
        "Held for recovery",
        "held, since the database may have gone back in time",
        "Have `oncebox recover` run.",
        "oncebox.is_held(k.name) AND e.finished_at IS NULL",
    ),
    "doubt": Cause(
        "In doubt",
        "in doubt",
        "Ask the provider what happened, and resolve each.",
        "e.finished_at IS NULL AND e.state = 'in_doubt'",
    ),
    "duplicate": Cause(
        "Possibly sent twice",
        "possibly sent twice",
        "Look for two entries at the provider, reverse one there, and dismiss this.",
        f"""e.possible_duplicate AND (
                SELECT h.event = 'dismissed' {OWN_HISTORY}
                  AND (h.event = 'dismissed' OR h.detail ? 'possible_duplicate')
                ORDER BY h.id + 0 DESC LIMIT 1) IS NOT TRUE""",
    ),
    "flagged": Cause(
        "Flagged",
        "flagged among the providers' reports",
        "Check at the provider, and dismiss the report.",
        "e.id IN (SELECT effect_id FROM oncebox.report WHERE flag IS NOT NULL)",
    ),
    "failed": Cause(
        "Failures",
        "failed",
        "Retry each, or dismiss it.",
        f"""e.state = 'failed' AND e.followed_by IS NULL AND NOT EXISTS (
                SELECT {OWN_HISTORY} AND h.event IN ('dismissed', 'resolved', 'restored')
                  AND h.at >= e.state_since)""",
    ),
    "blocked": Cause(
        "Breaker open",
        "waiting, since the provider is down",
        "Check the provider. Sending goes on by itself once it answers.",
        f"EXISTS ({_OPEN_BREAKER}) AND {_IS_DUE} AND {_IS_BLOCKED} AND NOT {_IS_PAUSED}",
    ),
    "failing": Cause(
        "Not getting through",
        "cannot get through to the provider",
        "Read an effect's reason, and mend the credential or the address.",
        f"e.finished_at IS NULL AND {IS_FAILING} AND NOT {_IS_BLOCKED} AND NOT {_IS_PAUSED}",
    ),
    "hung": Cause(
        "Calls hang",
        "waiting, since earlier calls hang and cannot be stopped",
        "Have the dispatchers restarted, and the function given a timeout of its own.",
        f"""EXISTS (SELECT FROM oncebox.dispatcher WHERE hung <> '{{}}') AND {_IS_DUE} AND (
                SELECT bool_and(ARRAY[k.name, chr(31) || e.tenant || chr(31) || k.name] && hung)
                FROM oncebox.dispatcher WHERE k.name = ANY (kinds) AND {IS_LIVE})""",
    ),
    "unserved": Cause(
        "No dispatcher",
        "waiting, since no dispatcher is running",
        "Have `oncebox dispatch` started.",
        f"""NOT k.removed
            AND NOT EXISTS (SELECT FROM oncebox.dispatcher WHERE k.name = ANY (kinds) AND {IS_LIVE})
            AND {_IS_DUE} AND (NOT k.in_place OR k.is_gated AND e.state = 'proposed') AND NOT {_IS_PAUSED}""",
    ),
    "removed": Cause(
        "Not in the catalog",
        "no longer in the catalog",
        "Apply a catalog that has the kind, or cancel them.",
        "k.removed AND e.finished_at IS NULL",
    ),
    "held": Cause(
        "Held",
        "held until something is mended",
        "Read an effect's reason, and mend what it names.",
        f"e.finished_at IS NULL AND {IS_HELD}",
    ),
    "stuck": Cause(
        "Stuck",
        "stuck behind a failed or cancelled effect",
        "Open one to see what it waits for. Mend that, or cancel this.",
        f"{_WAITS} AND e.hold_type = 'success'",
    ),
    # An agent may record an event's effects in several steps, so the first minutes do not count.
    "orphaned": Cause(
        "Stuck",
        "waiting for an effect that was never recorded",
        "Have that effect recorded, or cancel this.",
        f"{_WAITS} AND e.hold_type = 'arrival' AND e.state_since < now() - interval '10 minutes'",
    ),
    "unclaimed": Cause(
        "Waiting for its agent",
        "waiting, since no agent has come to run them",
        "A guarded tool runs only when it is called. Have the agent call it again, or cancel this.",
        f"""k.in_place AND e.finished_at IS NULL AND e.state IN ('proposed', 'ready')
            AND (e.state = 'ready' OR NOT k.is_gated) AND NOT {_IS_PAUSED}
            AND e.state_since < now() - interval '10 minutes'""",
    ),
    "paused": Cause(
        "Paused",
        "waiting, since sending is paused",
        "Resume the kind or the tenant, or cancel them.",
        f"""(k.paused_by IS NOT NULL OR EXISTS (SELECT FROM oncebox.tenant_pause))
            AND {_IS_DUE} AND {_IS_PAUSED}""",
    ),
    "approval": Cause(
        "Awaiting approval",
        "awaiting approval",
        "Approve or reject each.",
        "e.finished_at IS NULL AND e.state = 'awaiting_approval'",
    ),
}
