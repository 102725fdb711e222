"""A model's calls that were not recorded, since they may repeat an effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, id_array
from oncebox_core.store.effects.events import Event

MOST_SHOWN = 100
_OF_EVENT = "event_key = :key AND tenant = :tenant"
_BESIDE = "twins && CAST(:ids AS bigint[])"
_ERASE = """UPDATE oncebox.stopped_call
            SET payload = NULL, names = NULL, review_at = NULL, run = run - 'recommendations'"""


@dataclass(frozen=True, slots=True)
class StoppedCall:
    """`effect_id` is the effect that has since taken it up. At `review_at` it may still go to review."""

    id: int
    at: datetime
    kind: str
    event_key: str
    actor: str
    cause: str
    twins: list[int]
    payload: dict[str, Any] | None
    review_at: datetime | None
    effect_id: int | None


def of_event(tx: Transaction, event: Event, beside: int | None = None) -> list[StoppedCall]:
    """The newest of an event, and of other events for which the effect `beside` is a twin, oldest first."""
    sql = f"""SELECT * FROM oncebox.stopped_call WHERE {_OF_EVENT} OR {_BESIDE}
              ORDER BY id + 0 DESC LIMIT {MOST_SHOWN}"""
    return tx.objects(StoppedCall, sql, **event.params, ids=id_array(filter(None, [beside])))[::-1]


def due(tx: Transaction, limit: int) -> list[int]:
    return tx.values(
        """SELECT id FROM oncebox.stopped_call WHERE review_at <= statement_timestamp()
           ORDER BY review_at LIMIT :limit""",
        limit=limit,
    )


def review(tx: Transaction, stop_id: int) -> None:
    """Record it for review if it names something new. The SQL function says why."""
    tx.values("SELECT oncebox.review_stopped_call(:id)", id=stop_id)


def withdraw(tx: Transaction, event: Event) -> None:
    """None of the event's stopped calls goes to review by itself any more."""
    sql = f"UPDATE oncebox.stopped_call SET review_at = NULL WHERE {_OF_EVENT} AND review_at IS NOT NULL"
    tx.values(sql, **event.params)


def erase_of_event(tx: Transaction, event: Event, effect_ids: list[int]) -> bool:
    """Those beside these effects go too, since they may quote them. Returns whether there are any."""
    sql = f"{_ERASE} WHERE {_OF_EVENT} OR {_BESIDE} RETURNING id"
    return bool(tx.values(sql, **event.params, ids=id_array(effect_ids)))


def erase_beside(tx: Transaction, effect_ids: list[int]) -> None:
    """One that may still go to review is kept until it has."""
    sql = f"{_ERASE} WHERE {_BESIDE} AND review_at IS NULL AND payload IS NOT NULL"
    tx.values(sql, ids=id_array(effect_ids))


def erase_of_tenant(tx: Transaction, tenant: str) -> None:
    tx.values(f"{_ERASE} WHERE tenant = :tenant AND payload IS NOT NULL", tenant=tenant)


def erase_kept_longer(tx: Transaction, seconds_by_kind: Mapping[str, float]) -> None:
    tx.values(
        f"""{_ERASE} FROM jsonb_each_text(CAST(:asked AS jsonb)) asked
            WHERE kind = asked.key AND payload IS NOT NULL AND review_at IS NULL
              AND at < now() - make_interval(secs => asked.value::float8)""",
        asked=dumps(seconds_by_kind),
    )
