"""Effects that wait for each other: by event, and by subject."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox._postgres.reading import OF_EVENT
from oncebox._postgres.transactions import Transaction, id_array
from oncebox_core.store.effects.jobs import Job, read_jobs

_LINE_LOCK = (0x6F627804, 0)
# OFFSET 0 forces one probe of the key's index for each event. Without statistics, the planner
# would otherwise read the whole kind and join it to the events.
_EVENTS_INTENTS = (
    f"LATERAL (SELECT * FROM oncebox.intent i WHERE {OF_EVENT.format('event.key')} OFFSET 0) i"
)


@dataclass(frozen=True, slots=True)
class Relative:
    id: int
    kind: str
    event_key: str
    state: str
    one_per: dict[str, Any]
    result: Any
    erased: bool


def relatives(
    tx: Transaction, event_keys: set[str], kinds: list[str]
) -> dict[tuple[str, str], list[Relative]]:
    """The effects of these kinds, by event and kind."""
    found = defaultdict(list)
    for relative in tx.objects(
        Relative,
        f"""SELECT e.id, e.kind, i.event_key, e.state, e.result, e.erased,
                   (SELECT coalesce(jsonb_object_agg(field, i.payload -> field), '{{}}')
                    FROM unnest(k.one_per) field) AS one_per
            FROM unnest(CAST(:events AS text[])) event (key) CROSS JOIN {_EVENTS_INTENTS}
            JOIN oncebox.effect e ON e.id = i.id JOIN oncebox.kind k ON k.name = e.kind
            WHERE i.kind = ANY (CAST(:kinds AS text[])) ORDER BY e.id""",
        events=list(event_keys),
        kinds=kinds,
    ):
        found[relative.event_key, relative.kind].append(relative)
    return found


def unended_state(tx: Transaction, effect_id: int) -> str | None:
    state: str | None = tx.value(
        "SELECT state FROM oncebox.effect WHERE id = :id AND finished_at IS NULL", id=effect_id
    )
    return state


def lock_lines(tx: Transaction) -> dict[str, int]:
    """One transaction at a time changes who is in line. Returns the kinds with a subject."""
    tx.values("SELECT pg_advisory_xact_lock(:a, :b)::text", a=_LINE_LOCK[0], b=_LINE_LOCK[1])
    versions = tx.value(
        "SELECT coalesce(json_object_agg(name, version), '{}')::text FROM oncebox.kind "
        "WHERE has_subject AND NOT removed"
    )
    return dict(loads(versions))


def lock_newcomers(tx: Transaction, kind: str, limit: int) -> list[Job]:
    """A paused kind's effects join too, so that they keep their place."""
    return read_jobs(
        tx,
        """SELECT * FROM oncebox.effect
           WHERE kind = :kind AND state = 'proposed' AND finished_at IS NULL AND subject IS NULL
             AND due_at <= statement_timestamp()
           ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED""",
        kind=kind,
        limit=limit,
    )


def join(tx: Transaction, subjects: dict[int, str | None]) -> None:
    """An effect whose subject changes gives up its old turn. With None, it leaves the line."""
    if subjects:
        tx.values(
            """UPDATE oncebox.effect e SET subject = joined.value, has_turn = false
               FROM jsonb_each_text(CAST(:subjects AS jsonb)) joined WHERE e.id = joined.key::bigint""",
            subjects=dumps(subjects),
        )


_HEAD = """coalesce(
    (SELECT id FROM oncebox.effect WHERE subject = line.subject AND has_turn AND finished_at IS NULL),
    (SELECT id FROM oncebox.effect WHERE subject = line.subject AND finished_at IS NULL
     ORDER BY id LIMIT 1))"""


def heads(tx: Transaction, subjects: set[str]) -> dict[str, int]:
    """For each subject, the effect that has the turn, or else the oldest."""
    found = tx.value(
        f"""SELECT coalesce(json_object_agg(subject, {_HEAD}), '{{}}')::text
            FROM unnest(CAST(:subjects AS text[])) line (subject)""",
        subjects=list(subjects),
    )
    return dict(loads(found))


def take_turns(tx: Transaction, effect_ids: list[int]) -> None:
    tx.values(
        "UPDATE oncebox.effect SET has_turn = true "
        "WHERE id = ANY (CAST(:ids AS bigint[])) AND NOT has_turn",
        ids=id_array(effect_ids),
    )


def wake_those_behind(tx: Transaction, ended: list[Job]) -> None:
    """Make those due that waited for these. Any that this misses is still looked at in its time."""
    tx.values(
        f"""UPDATE oncebox.effect SET due_at = clock_timestamp() WHERE id = ANY (ARRAY(
                SELECT id FROM oncebox.effect WHERE (state = 'waiting') IS TRUE AND id = ANY (ARRAY(
                    SELECT {_HEAD} FROM unnest(CAST(:subjects AS text[])) line (subject)
                    UNION ALL
                    SELECT i.id FROM unnest(CAST(:events AS text[])) event (key), {_EVENTS_INTENTS}))
                FOR NO KEY UPDATE SKIP LOCKED))""",
        subjects=list({job.subject for job in ended if job.subject}),
        events=list({job.event_key for job in ended}),
    )
