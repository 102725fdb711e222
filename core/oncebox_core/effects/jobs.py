"""Read effects as jobs, and lock their rows."""

import hashlib
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from oncebox.shared.jsontext import dumps, loads, loads_exact
from oncebox.shared.limits import MAX_PAYLOAD_KIB, checked_name
from oncebox.shared.reading import of_event
from oncebox.shared.tenants import in_scope, plain_key, tenants_key, the_tenant
from oncebox.shared.transactions import Transaction, decode, id_array

# A batch ends with the effect that takes it past this size. Parsed, it takes twenty times as much.
BATCH_BYTES = 2**20
_MOST_LOOKED_BACK = 5000
# The oldest effects have no size stored. Facts are stored compressed.
SIZE = """coalesce(e.bytes, (SELECT octet_length(concat(payload, run)) FROM oncebox.intent WHERE id = e.id))
    + 4 * (coalesce(pg_column_size(e.facts), 0) + coalesce(pg_column_size(e.results), 0))"""
# Effects of one conversation or record form a line. One that waits for a person or its time is not in it.
IN_LINE = """finished_at IS NULL AND (state IN ('proposed', 'ready', 'running')) IS TRUE
    AND waiting_since <= statement_timestamp()"""
# It has ended unsuccessfully after a part was delivered, as a mail that reached some recipients.
IS_PARTIAL = "(finished_at IS NOT NULL AND state <> 'done' AND progress IS NOT NULL)"
PARTLY_DELIVERED = "A part of it was delivered."
# Erasing replaces an effect's reason, which must still say that.
ERASED_REASON = (
    f"concat_ws(' ', CAST(:reason AS text), CASE WHEN {IS_PARTIAL} THEN '{PARTLY_DELIVERED}' END)"
)


class LostClaim(msgspec.Struct):
    """The database went back to `since`, and may have forgotten an attempt at this effect."""

    since: datetime
    generation: int | None = None
    catalog_version: int | None = None
    account: str | None = None
    is_harmless: bool = False
    payload_digest: str | None = None


class Event(Struct, frozen=True):
    """An empty tenant is none."""

    key: str
    tenant: str

    @classmethod
    def named(cls, tx: Transaction, key: str) -> "Event":
        """The event with this key, for the transaction's tenant."""
        return cls(checked_name("key", key), the_tenant(tx))

    @property
    def params(self) -> dict[str, str]:
        """`stored` is the key as `idempotency_key` holds it, and `stem` how its follow-ups' keys start."""
        return {
            "key": self.key,
            "tenant": self.tenant,
            "stored": tenants_key(self.tenant, self.key),
            "stem": tenants_key(self.tenant, self.key[:KEY_STEM_CHARACTERS]),
        }


class Job(msgspec.Struct):
    """An effect's row as it was read, in order to decide its next move.

    `now` is the database's clock at that moment.
    """

    id: int
    kind: str
    key: str
    event_key: str
    tenant: str
    account: str | None
    state: str
    reason: str | None
    revision: int
    generation: int
    attempt: int
    tries: int
    retried_for: float
    catalog_version: int | None
    provider_key: str | None
    reached: bool
    lease_id: int | None
    progress: Any
    late_confirmation: dict[str, Any] | None
    facts: dict[str, Any] | None
    results: dict[str, Any] | None
    verdict: dict[str, Any] | None
    approvals: list[dict[str, Any]] | None
    gated_at: datetime | None
    waiting_since: datetime
    previous_reversal: int | None
    subject: str | None
    erased: bool
    is_follow_up: bool  # Oncebox recorded it, in answer to another effect.
    is_reversal: bool
    is_being_undone: bool
    is_called_off: bool  # The agent asked to cancel it while an attempt was under way.
    result: Any
    payload: msgspec.Raw
    run: dict[str, Any] | None
    created_at: datetime
    state_since: datetime
    doubt_since: datetime | None
    alive_until: datetime | None
    hold_type: str | None
    hold_key: str | None
    masks: list[str] | None
    was_accepted: bool
    reference: str | None
    ask: dict[str, Any] | None
    lost_claim: LostClaim | None
    size: int
    now: datetime
    followed_by: int | None = None
    twins: list[int] | None = None
    doubt_cause: str | None = None
    lost_choices: list[str] | None = None  # A failover lost its event's calls of these kinds.
    line: int | None = None
    behind: int | None = None  # This earlier effect of its line is being sent.
    overtaken_by: int | None = None  # This later one may have been sent.
    credentials: str | None = None
    unmade: dict[str, Any] | None = None

    @property
    def is_from_a_model(self) -> bool:
        return self.run is not None and self.run.get("execution") is not None

    @property
    def has_unsafe_claim(self) -> bool:
        """A provider's key makes a repeat harmless, but not a call that may stand in for a lost one."""
        return bool(self.lost_claim and (self.lost_choices or not self.lost_claim.is_harmless))

    @property
    def payload_digest(self) -> str:
        """`oncebox.lost_choices` computes the same in SQL."""
        return hashlib.sha256(self.payload).hexdigest()[:16]

    @property
    def plain_key(self) -> str:
        return plain_key(self.tenant, self.key)

    @property
    def event(self) -> Event:
        return Event(self.event_key, self.tenant)

    @property
    def frozen(self) -> bool:
        """Whether it may have been sent, and so must render the same bytes again."""
        return self.doubt_since is not None or (self.progress is not None and self.state == "ready")

    def in_doubt_for(self, later: float = 0) -> float | None:
        """Seconds since the first attempt whose outcome is unknown, as of `later` seconds on."""
        return (self.now - self.doubt_since).total_seconds() + later if self.doubt_since else None

    @property
    def quiet_for(self) -> float:
        """Seconds since its last call can have ended. That is negative while one is still alive."""
        ended = max(self.state_since, self.alive_until or self.state_since)
        return (self.now - ended).total_seconds()


def is_full(batch: list[Job], limit: int) -> bool:
    """Whether a bound ended this batch, so that more may be waiting."""
    return len(batch) == limit or sum(job.size for job in batch) >= BATCH_BYTES


def read_batch(tx: Transaction, effects: str, **params: Any) -> list[Job]:
    """As `read_jobs`, but it stops at `BATCH_BYTES`."""
    bounded = f"""SELECT * FROM (
        SELECT e.*, sum({SIZE}) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
        FROM ({effects}) e) sized WHERE coalesce(before, 0) < {BATCH_BYTES}"""
    return read_jobs(tx, type(effects)(bounded), **params)


def read_jobs(tx: Transaction, effects: str, **params: Any) -> list[Job]:
    """`effects` selects whole rows of `oncebox.effect`. If it is `Hot`, the whole query is."""
    # OFFSET 0 keeps the intent a lookup by id for each effect. Without it, the planner may join
    # the two tables by walking all the intents.
    jobs = tx.value(
        type(effects)(f"""SELECT json_agg(job)::text FROM (
                SELECT e.id, e.kind, i.idempotency_key AS key, i.event_key, e.state, e.reason,
                       e.revision, e.generation, e.attempt, e.tries, e.retried_for,
                       e.catalog_version, e.provider_key, e.reached, e.lease_id, e.progress,
                       coalesce(e.correction, i.payload) AS payload, i.run, i.created_at,
                       e.facts, e.results, e.verdict, e.approvals, e.gated_at, e.result,
                       e.waiting_since, e.previous_reversal, e.subject, e.erased,
                       e.follows_key IS NOT NULL AS is_follow_up, e.is_reversal,
                       e.tenant, e.account, e.credentials, e.unmade, e.line,
                       (SELECT EXISTS (SELECT FROM oncebox.undo_request)) AND (
                           SELECT true FROM oncebox.undo_request
                           WHERE event_key = i.event_key AND tenant = e.tenant) IS TRUE AS is_being_undone,
                       CASE WHEN e.line IS NOT NULL THEN (
                           SELECT id FROM oncebox.effect WHERE line = e.line AND id < e.id AND {IN_LINE}
                           ORDER BY line, id LIMIT 1) END AS behind,
                       CASE WHEN e.line IS NOT NULL AND i.run_at IS NULL THEN (
                           SELECT id FROM oncebox.effect WHERE line = e.line AND id > e.id AND attempt > 0
                             AND (state IN ('running', 'accepted', 'done') OR doubt_since IS NOT NULL)
                           ORDER BY line DESC, id DESC LIMIT 1) END AS overtaken_by,
                       CASE WHEN e.attempt = 0 THEN false ELSE (
                           SELECT count(*) > 0 FROM oncebox.history
                           WHERE effect_id = e.id AND event = 'called_off') END AS is_called_off,
                       e.late_confirmation, e.state_since, e.doubt_since, e.alive_until,
                       e.hold_type, e.hold_key, e.masks, e.was_accepted, e.reference, e.ask, {SIZE} AS size,
                       e.followed_by, e.twins, e.doubt_cause,
                       CASE WHEN (SELECT EXISTS (SELECT FROM oncebox.lost_claim)
                                      OR EXISTS (SELECT FROM oncebox.lost_event))
                            THEN oncebox.lost_claim_on(e.id) END AS lost_claim,
                       CASE WHEN (SELECT EXISTS (SELECT FROM oncebox.lost_call))
                                 AND i.run ->> 'execution' IS NOT NULL
                            THEN oncebox.lost_choices(e.id) END AS lost_choices,
                       statement_timestamp() AS now
                FROM ({effects}) e,
                LATERAL (SELECT * FROM oncebox.intent WHERE id = e.id OFFSET 0) i
            ) job"""),
        **params,
    )
    return decode(list[Job], jobs) if jobs else []


def read_job(tx: Transaction, effect_id: int) -> Job:
    (job,) = read_jobs(tx, "SELECT * FROM oncebox.effect WHERE id = :id", id=effect_id)
    return job


def find_unmoved(tx: Transaction, jobs: list[Job], *, lock: bool) -> set[int]:
    """Those effects that still stand exactly as they were read. With `lock`, only those that it could lock."""
    return set(
        tx.values(
            f"""SELECT e.id
               FROM jsonb_to_recordset(CAST(:seen AS jsonb))
                   AS seen (id bigint, revision integer, since timestamptz)
               JOIN oncebox.effect e ON e.id = seen.id
               WHERE (e.revision, e.state_since) = (seen.revision, seen.since)
               {"FOR NO KEY UPDATE OF e SKIP LOCKED" if lock else ""}""",
            seen=dumps(
                [{"id": j.id, "revision": j.revision, "since": j.state_since} for j in jobs]
            ),
        )
    )


def try_lock_job(tx: Transaction, effect_id: int) -> Job | None:
    """Returns None while another transaction has the row locked."""
    effects = "SELECT * FROM oncebox.effect WHERE id = :id FOR NO KEY UPDATE SKIP LOCKED"
    return next(iter(read_jobs(tx, effects, id=effect_id)), None)


def is_recorded(tx: Transaction, job: Job) -> bool:
    """Whether its id still names this effect. A database that has gone back in time reuses ids."""
    return bool(
        tx.value(
            """SELECT (kind, idempotency_key, created_at) = (:kind, :key, :at)
               FROM oncebox.intent WHERE id = :id""",
            id=job.id,
            kind=job.kind,
            key=job.key,
            at=job.created_at,
        )
    )


def lock_row(tx: Transaction, effect_id: int) -> bool:
    """Wait for an effect's row, so that a transition will not pass it over."""
    sql = f"SELECT id FROM oncebox.effect WHERE id = :id AND {in_scope(tx)} FOR NO KEY UPDATE"
    return bool(tx.values(sql, id=effect_id))


def set_columns(tx: Transaction, effect_id: int, **columns: Any) -> None:
    """Change what is known of an effect. Its state changes only by a move."""
    assert "state" not in columns
    names = ", ".join(columns)
    sql = f"""UPDATE oncebox.effect e SET ({names}) = (
                  SELECT {names} FROM jsonb_populate_record(e, CAST(:columns AS jsonb))) WHERE id = :id"""
    tx.values(sql, id=effect_id, columns=dumps(columns))


def read_by_ids(tx: Transaction, ids: list[int]) -> list[Job]:
    effects = "SELECT * FROM oncebox.effect WHERE id = ANY (CAST(:ids AS bigint[]))"
    return read_jobs(tx, effects, ids=id_array(ids))


def payload_problem(tx: Transaction, payload: dict[str, Any]) -> str | None:
    """The sentence with which the recording functions would refuse this payload, if any."""
    return tx.maybe(
        str,
        "SELECT oncebox.json_problem('payload', CAST(:payload AS jsonb), :limit)",
        payload=dumps(payload),
        limit=MAX_PAYLOAD_KIB,
    )


def recorded_payload(tx: Transaction, effect_id: int) -> Any:
    """The payload as the caller recorded it, without any person's correction."""
    return loads(tx.value("SELECT payload::text FROM oncebox.intent WHERE id = :id", id=effect_id))


def as_stored(tx: Transaction, payload: dict[str, Any]) -> Any:
    """The payload as it will be read back, which has its fields in another order."""
    return loads_exact(tx.value("SELECT CAST(:payload AS jsonb)::text", payload=dumps(payload)))


class ShownResult(Struct, frozen=True):
    """What callers could read of an effect."""

    kind: str
    catalog_version: int | None
    text: str


def showing(tx: Transaction, job: Job, labels: list[str]) -> list[ShownResult]:
    """Recent effects, and those of the same conversation, whose result or error holds one of these labels."""
    return tx.objects(
        ShownResult,
        f"""SELECT kind, catalog_version, text FROM oncebox.effect, concat(result, reply, reason) text
            WHERE id = ANY (ARRAY(
                      SELECT generate_series(CAST(:id AS bigint) - {_MOST_LOOKED_BACK}, :id - 1)
                      UNION ALL
                      SELECT id FROM oncebox.intent WHERE run ->> 'conversation' = :conversation AND id < :id))
              AND tenant = :tenant AND attempt > 0
              AND EXISTS (SELECT FROM unnest(CAST(:labels AS text[])) label WHERE strpos(text, label) > 0)
            LIMIT 20""",
        id=job.id,
        tenant=job.tenant,
        conversation=(job.run or {}).get("conversation"),
        labels=labels,
    )


def is_open_refusal(tx: Transaction, effect_id: int) -> bool:
    """Whether the agent could still correct this refused effect."""
    return bool(tx.value("SELECT oncebox.is_open_refusal(:id)", id=effect_id))


def restore_archived(tx: Transaction, event: Event) -> None:
    """Bring back what was archived under a key, which may be an event's with `one_per` values after it."""
    steps = event.key.split("/")
    tx.values("LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE")
    tx.values(
        "SELECT oncebox.restore_event(key)::text FROM unnest(CAST(:keys AS text[])) key",
        keys=[tenants_key(event.tenant, "/".join(steps[: n + 1])) for n in range(len(steps))],
    )


OF_THE_EVENT = of_event("CAST(:key AS text)", "CAST(:tenant AS text)")
KEY_ADVICE = "`oncebox list` shows the keys. For a tenant's, give the tenant and the key apart."

# A follow-up's key starts with this much of its source's key, which leaves room for a suffix.
KEY_STEM_CHARACTERS = 120
