"""Find effects, a page at a time.

Ids are handed out before commit, so a cursor that held only an id would skip an effect that
commits late. Pages therefore come in sweeps. A sweep lists, newest first, the effects that had
committed when it began and had not when the sweep before it began.
"""

import base64
import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct

from oncebox.errors import InvalidInput
from oncebox.shared import transactions
from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.limits import MAX_ID, MAX_PAYLOAD_KIB, checked_name
from oncebox.shared.models import Effect
from oncebox.shared.reading import ASKED_FOR_IT, KEY_RANGE
from oncebox.shared.tenants import in_scope, the_tenant
from oncebox.shared.transactions import Transaction, id_array
from oncebox.states import ENDED, State
from oncebox_core.effects.causes import CAUSES, CauseName
from oncebox_core.effects.history import WITHDRAWALS
from oncebox_core.effects.jobs import SIZE, Event

MAX_PAGE = 1000
_PAGE_BYTES = 4 * 2**20
_TABLES = "oncebox.effect e JOIN oncebox.intent i ON i.id = e.id"
# A caller is named by its gateway, by its block, or else by its token or role.
IS_OF_CALLER = """CAST(:caller AS text) IN (
    i.run ->> 'caller', i.run ->> 'agent', i.recorded_by,
    regexp_replace(i.recorded_by, '^(token|role):', ''))"""
_WAS_ASKED_BY = f"""EXISTS (SELECT FROM oncebox.history h
    WHERE h.effect_id = e.id AND h.actor = :asked_by AND {ASKED_FOR_IT})"""

_HISTORY_HAS = "EXISTS (SELECT FROM oncebox.history h WHERE h.effect_id = e.id AND {})"
# A person's verdict on an earlier attempt does not count once the effect was retried.
_SETTLED_IT = "h.attempt = e.attempt AND (h.event = 'dismissed' OR h.event = 'resolved' AND h.state = e.state)"
_WHY_SPARED = f"""CASE
    WHEN e.followed_by IS NOT NULL THEN 'the agent has corrected'
    WHEN {_HISTORY_HAS.format(f"h.event IN {WITHDRAWALS}")} THEN 'a person cancelled or undid'
    WHEN e.erased THEN 'erasure has emptied'
    WHEN {_HISTORY_HAS.format(_SETTLED_IT)} THEN 'a person dismissed, or resolved as failed'
    WHEN oncebox.was_left_to_agent(e.id) THEN 'the agent was told to correct, and may have done anew' END"""


@dataclass(frozen=True, slots=True)
class Filter:
    """`key` matches an idempotency key, or an event's key whatever `one_per` added to it.

    A key, a run and a conversation are those of the transaction's tenant, or else of none.
    `value` matches a whole string or number anywhere in the payload or the result. No index serves it.
    `about` matches a provider's id, or the value of a bound field or of one that a subject is made of.
    With `by_done`, `since` and `until` are of the time when it was done, and not when it was recorded.
    `is_spared` picks the failures that a bulk retry leaves out.
    """

    kinds: tuple[str, ...] | None = None
    states: tuple[State, ...] | None = None
    key: str | None = None
    run_id: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    by_done: bool = False
    value: str | None = None
    need: CauseName | None = None
    is_spared: bool | None = None
    conversation: str | None = None
    is_erased: bool | None = None
    about: str | None = None
    tenant: str | None = None
    asked_by: str | None = None  # This actor has recorded or repeated it.
    caller: str | None = None
    id: int | None = None

    def where(self, tx: Transaction) -> tuple[str, dict[str, Any]]:
        """A condition over `effect e` and `intent i`, with its parameters."""
        conditions = [in_scope(tx, "e.tenant")]
        params: dict[str, Any] = {}
        is_named = (self.key, self.run_id, self.conversation) != (None,) * 3
        if self.tenant or is_named or len(tx.tenants or ()) == 1:
            # Beside `in_scope`, this lets the tenant's indexes serve.
            conditions.append("e.tenant = :tenant AND i.tenant = :tenant")
            params["tenant"] = self.tenant or the_tenant(tx)
        if self.kinds is not None:
            params["kinds"] = [checked_name("kind", kind) for kind in self.kinds]
            # Both tables get the condition, since each has an index that may serve. A single kind
            # is matched with =, because an index scan for ANY does not return rows in order.
            match = (
                "(CAST(:kinds AS text[]))[1]"
                if len(self.kinds) == 1
                else "ANY (CAST(:kinds AS text[]))"
            )
            conditions.append(f'e.kind = {match} AND i.kind COLLATE "C" = {match}')
        if self.states is not None:
            # The states are written into the query, so that the planner can use a partial index.
            listed = ", ".join(f"'{State(state)}'" for state in self.states)
            conditions.append(f"e.state IN ({listed or 'NULL'})")
            if ENDED.isdisjoint(self.states):
                conditions.append("e.finished_at IS NULL")  # This lets the queue's index serve.
        if self.key is not None:
            in_range = KEY_RANGE.format(":stored")
            conditions.append(f"{in_range} AND (i.idempotency_key = :stored OR i.event_key = :key)")
            params |= Event.named(tx, self.key).params
        if self.run_id is not None:
            conditions.append(
                "e.id IN (SELECT effect_id FROM oncebox.history WHERE run_id = :run AND run_tenant = :tenant)"
            )
            params["run"] = checked_name("run id", self.run_id)
        if self.by_done and self.states is None:
            conditions.append("e.state = 'done'")
        if self.since is not None:
            conditions.append(f"{'e.finished_at' if self.by_done else 'i.created_at'} >= :since")
            params["since"] = self.since
        if self.until is not None and self.by_done:
            conditions.append("e.finished_at < :until")
            params["until"] = self.until
        elif self.until is not None:
            # Ids and times rise together, give or take the records that were made at once. The
            # bound on ids spares a walk through all that came later.
            conditions.append(
                """i.created_at < :until AND i.id <= (SELECT max(id) FROM (
                       SELECT id FROM oncebox.intent WHERE created_at < :until
                       ORDER BY created_at DESC LIMIT 1000) latest)"""
            )
            params["until"] = self.until
        if self.need is not None:
            cause = CAUSES[self.need].condition
            conditions.append(
                f"EXISTS (SELECT FROM oncebox.kind k WHERE k.name = e.kind AND {cause})"
            )
        if self.value is not None:
            conditions.append(
                """jsonb_path_exists(
                       jsonb_build_array(coalesce(e.correction, i.payload), e.result, e.reference),
                       'strict $.** ? (@ == $text || @ == $number)', CAST(:value AS jsonb))"""
            )
            params["value"] = dumps(_readings(self.value))
        if self.about is not None:
            conditions.append(IS_ABOUT)
            params |= _about_parameters(tx, list(_readings(self.about).values()))
        if self.id is not None:
            conditions.append("e.id = :own_id")
            params["own_id"] = self.id
        if self.caller is not None:
            conditions.append(IS_OF_CALLER)
            params["caller"] = checked_name("caller", self.caller)
        if self.asked_by is not None:
            conditions.append(f"(i.recorded_by = :asked_by OR {_WAS_ASKED_BY})")
            params["asked_by"] = self.asked_by
        if self.is_erased is not None:
            conditions.append("e.erased" if self.is_erased else "NOT e.erased")
        if self.conversation is not None:
            conditions.append("i.run ->> 'conversation' = :conversation")
            params["conversation"] = checked_name("conversation", self.conversation)
        if self.is_spared is not None:
            conditions.append(f"{_WHY_SPARED} IS {'NOT ' * self.is_spared}NULL")
        return " AND ".join(conditions), params


def _readings(typed: str) -> dict[str, str | Decimal]:
    text = checked_name("value", typed)
    is_number = re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", text)
    return {"text": text, "number": Decimal(text) if is_number else text}


@dataclass(frozen=True, slots=True)
class Page:
    """Once `has_more` is false, `cursor` still works: it gives whatever has committed since."""

    effects: list[Effect]
    cursor: str
    has_more: bool


class _Cursor(msgspec.Struct, array_like=True):
    seen: str | None = None  # The snapshot of the last whole sweep.
    sweep: str | None = None  # The snapshot of the sweep under way.
    below: int = MAX_ID

    def text(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "_Cursor":
        try:
            cursor = msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=cls)
        except (ValueError, msgspec.DecodeError):
            cursor = None
        if (
            cursor is None
            or not 0 <= cursor.below <= MAX_ID
            or not all(_is_snapshot(s) for s in (cursor.seen, cursor.sweep) if s is not None)
        ):
            raise InvalidInput("That is not a cursor. Pass the `cursor` of the page before.")
        return cursor


def _is_snapshot(text: str) -> bool:
    if not re.fullmatch(r"[0-9]{1,18}:[0-9]{1,18}:([0-9]{1,18}(,[0-9]{1,18})*)?", text):
        return False
    lowest, highest, *open_ids = map(int, re.findall("[0-9]+", text))
    ordered = [lowest, *open_ids, highest]
    return (
        lowest % 2**32 > 0
        and highest % 2**32 > 0
        and ordered == sorted(ordered)
        and highest not in open_ids
    )


def search(tx: Transaction, wanted: Filter, limit: int = 50, cursor: str | None = None) -> Page:
    if not 1 <= limit <= MAX_PAGE:
        raise InvalidInput(f"A page holds 1 to {MAX_PAGE} effects, not {limit}.")
    position = _Cursor.parse(cursor) if cursor else _Cursor()
    now: str = tx.value("SELECT pg_current_snapshot()::text")
    effects: list[Effect] = []
    while True:
        sweep = position.sweep or now
        room = limit - len(effects)
        ids = _sweep(tx, wanted, position, sweep, room + 1)
        room = _fitting(tx, ids[:room], "DESC")
        effects += by_ids(tx, ids[:room])
        if len(ids) > room:
            below = ids[room - 1] if room else MAX_ID
            return Page(effects, _Cursor(position.seen, sweep, below).text(), has_more=True)
        position = _Cursor(seen=sweep)
        if sweep == now:
            return Page(effects, position.text(), has_more=False)


def _sweep(tx: Transaction, wanted: Filter, position: _Cursor, sweep: str, limit: int) -> list[int]:
    where, params = wanted.where(tx)
    # A row restored from another cluster's dump may carry a transaction id from our future.
    future = "(SELECT pg_snapshot_xmax(pg_current_snapshot()))"
    visible = "pg_visible_in_snapshot(i.transaction_id, CAST(:{} AS pg_snapshot))"
    if position.seen is None:
        where += f" AND ({visible.format('sweep')} OR i.transaction_id >= {future})"
        order = "e.id"
    else:
        where += f""" AND {visible.format("sweep")} AND NOT {visible.format("seen")}
            AND i.transaction_id >= pg_snapshot_xmin(CAST(:seen AS pg_snapshot))"""
        params["seen"] = position.seen
        order = "e.id + 0"  # Few rows match, and the + 0 keeps the planner from walking every id.
    return tx.values(
        f"""SELECT e.id FROM {_TABLES} WHERE e.id < :below AND {where}
            ORDER BY {order} DESC LIMIT :limit""",
        **params,
        sweep=sweep,
        below=position.below,
        limit=limit,
    )


def _fitting(tx: Transaction, ids: list[int], order: str) -> int:
    """How many of these, from the first, make a page. Large payloads make it shorter than asked."""
    if len(ids) * MAX_PAYLOAD_KIB * 1024 <= _PAGE_BYTES:
        return len(ids)
    sql = f"SELECT {SIZE} FROM oncebox.effect e WHERE id = ANY (CAST(:ids AS bigint[])) ORDER BY id {order}"
    return bisect_right(list(accumulate(tx.values(sql, ids=id_array(ids)))), _PAGE_BYTES)


def by_ids(tx: Transaction, ids: list[int]) -> list[Effect]:
    return tx.objects(
        Effect,
        f"""SELECT * FROM oncebox.effect_detail
            WHERE id = ANY (CAST(:ids AS bigint[])) AND {in_scope(tx)} ORDER BY id DESC""",
        ids=id_array(ids),
    )


def oldest_above(
    tx: Transaction, wanted: Filter, above: int, limit: int = MAX_PAGE
) -> list[Effect]:
    """A page of the oldest that match, after the one with this id."""
    ids = matching_ids(tx, wanted, limit, above)
    return by_ids(tx, ids[: _fitting(tx, ids, "ASC")])[::-1]


def matching_ids(tx: Transaction, wanted: Filter, limit: int = MAX_ID, above: int = 0) -> list[int]:
    """Returns the ids that match, oldest first. Each statement reads a bounded number."""
    where, params = wanted.where(tx)
    sql = f"SELECT e.id FROM {_TABLES} WHERE e.id > :above AND {where} ORDER BY e.id LIMIT :limit"
    ids: list[int] = []
    while len(ids) < limit:
        asked = min(limit - len(ids), 10 * MAX_PAGE)
        ids += (found := tx.values(sql, **params, above=ids[-1] if ids else above, limit=asked))
        if len(found) < asked:
            break
    return ids


def count(tx: Transaction, wanted: Filter, cap: int) -> int:
    where, params = wanted.where(tx)
    # The planner drops a LEFT JOIN where no condition needs it.
    tables, order = _TABLES.replace("JOIN", "LEFT JOIN"), ""
    if (wanted.since or wanted.until) and not wanted.by_done:
        # Without an order, it would read the table from its start until it came to that time.
        tables = "oncebox.intent i LEFT JOIN oncebox.effect e ON i.id = e.id"
        order = "ORDER BY i.created_at"
    sql = f"SELECT count(*) FROM (SELECT FROM {tables} WHERE {where} {order} LIMIT :cap) found"
    return int(tx.value(sql, **params, cap=cap))


def count_spared(tx: Transaction, wanted: Filter) -> dict[str, int]:
    """The failures that match and that a bulk retry leaves out. Each reason follows "effects that"."""
    where, params = wanted.where(tx)
    return tx.decoded(
        dict[str, int],
        f"""SELECT coalesce(json_object_agg(why, count) FILTER (WHERE why IS NOT NULL), '{{}}')::text FROM (
                SELECT {_WHY_SPARED} AS why, count(*) FROM {_TABLES}
                WHERE e.state = 'failed' AND {where} GROUP BY 1 ORDER BY 2 DESC) spared""",
        **params,
    )


def field_paths(tx: Transaction, wanted: Filter, limit: int) -> list[list[str]]:
    """The commonest fields of the payloads and results that match, and of the objects right inside them."""
    where, params = wanted.where(tx)
    members = "jsonb_each(CASE jsonb_typeof({0}.value) WHEN 'object' THEN {0}.value END)"
    tx.allow(3600)
    found = tx.values(
        f"""SELECT to_json(array_remove(ARRAY[part.name, outer_.key, inner_.key], NULL))::text
            FROM {_TABLES}, LATERAL (VALUES ('payload', {_PAYLOAD}), ('result', e.result)) part (name, value),
                 {members.format("part")} outer_ LEFT JOIN {members.format("outer_")} inner_ ON true
            WHERE {where} GROUP BY part.name, outer_.key, inner_.key ORDER BY count(*) DESC, 1 LIMIT :limit""",
        **params,
        limit=limit,
    )
    return sorted(map(loads, found))


class Group(Struct, frozen=True):
    kind: str
    state: str
    reason: str | None
    count: int
    oldest: datetime


def groups(tx: Transaction, ids: list[int]) -> list[Group]:
    """These effects by kind and reason, the largest group first."""
    return tx.objects(
        Group,
        f"""SELECT kind, state, reason, count(*), min(state_since) AS oldest FROM oncebox.effect
            WHERE id = ANY (CAST(:ids AS bigint[])) AND {in_scope(tx)} GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1""",
        ids=id_array(ids),
    )


def attempts(tx: Transaction, ids: list[int], kinds: tuple[str, ...] | None) -> dict[int, int]:
    """Returns each effect's attempt number, leaving out those that are not of `kinds`."""
    where, params = Filter(kinds).where(tx)
    pairs = tx.values(
        f"""SELECT json_build_array(e.id, e.attempt)::text FROM {_TABLES}
            WHERE e.id = ANY (CAST(:ids AS bigint[])) AND {where} ORDER BY e.id""",
        **params,
        ids=id_array(ids),
    )
    return dict(map(loads, pairs))


_INDEX_BATCH = 5000
_FROZEN_SECONDS = 10
_PAYLOAD = "coalesce(e.correction, i.payload)"
# A provider's ids are the result's fields that are named as ids, or a result that is one plain value.
_PROVIDERS_IDS = """SELECT e.result UNION ALL SELECT jsonb_path_query(e.result,
    'strict $.**{0 to 1} ? (@.type() == "object").keyvalue()
            ? (@.key like_regex "^(id|sid|uuid|reference|number)$|_id$|Id$|ID$").value')"""
_SETS_A_TERM = "(h.payload_digest IS NOT NULL OR h.state = 'done')"
# Candidates come from the index, and from history rows that it has not reached. Each is then checked.
IS_ABOUT = f"""e.id = ANY (ARRAY(
        SELECT effect_id FROM oncebox.term WHERE hash = ANY (ARRAY(
            SELECT oncebox.term_of(each) FROM jsonb_array_elements(CAST(:about AS jsonb)) each))
        UNION SELECT effect_id FROM oncebox.history h WHERE id > :indexed AND {_SETS_A_TERM}))
    AND (e.reference = CAST(:about AS jsonb) ->> 0 OR EXISTS (
        SELECT FROM ({_PROVIDERS_IDS}) own (id)
        WHERE own.id IN (SELECT jsonb_array_elements(CAST(:about AS jsonb)))) OR (
        SELECT bool_or({_PAYLOAD} -> field IN (SELECT jsonb_array_elements(CAST(:about AS jsonb))))
        FROM jsonb_array_elements_text(CAST(:searched AS jsonb) -> e.kind) field))"""


class _IndexCursor(Struct, frozen=True):
    fields: dict[str, list[str]]
    upto: int


def _about_parameters(tx: Transaction, values: list[Any]) -> dict[str, Any]:
    """The parameters that `IS_ABOUT` needs."""
    (cursor,) = tx.objects(_IndexCursor, "SELECT * FROM oncebox.term_cursor")
    return {
        "about": dumps(values),
        "searched": dumps(cursor.fields),
        "indexed": cursor.upto,
    }


def searched_fields(tx: Transaction) -> dict[str, list[str]]:
    """For each kind, the payload's fields that `about` looks at."""
    return tx.objects(_IndexCursor, "SELECT * FROM oncebox.term_cursor")[0].fields


def choose_fields(tx: Transaction) -> None:
    tx.values("SELECT oncebox.choose_searched_fields()::text")


def index_batch(tx: Transaction, upto: int) -> bool:
    """Index the next batch of history rows with ids up to `upto`. Returns whether there are more."""
    transactions.guard_transaction(tx, _FROZEN_SECONDS)
    cursor = tx.object(
        _IndexCursor,
        "SELECT * FROM oncebox.term_cursor WHERE upto < :upto FOR UPDATE SKIP LOCKED",
        upto=upto,
    )
    if cursor is None:
        return False
    end = min(upto, cursor.upto + _INDEX_BATCH)
    tx.values(
        f"""INSERT INTO oncebox.term SELECT hash, id FROM (
                SELECT e.id, oncebox.term_of(found.value) AS hash
                FROM oncebox.history h JOIN oncebox.effect e ON e.id = h.effect_id, LATERAL (
                    SELECT {_PAYLOAD} -> field FROM oncebox.intent i,
                        jsonb_array_elements_text(CAST(:fields AS jsonb) -> e.kind) field
                    WHERE i.id = e.id AND h.payload_digest IS NOT NULL AND CAST(:fields AS jsonb) ? e.kind
                    UNION ALL SELECT * FROM ({_PROVIDERS_IDS}) own WHERE h.state = 'done') found (value)
                WHERE h.id > :above AND h.id <= :end AND {_SETS_A_TERM}) found
            WHERE hash IS NOT NULL ON CONFLICT DO NOTHING""",
        fields=dumps(cursor.fields),
        above=cursor.upto,
        end=end,
    )
    tx.values("UPDATE oncebox.term_cursor SET upto = :end", end=end)
    return end < upto


def hold_off_indexing(tx: Transaction) -> None:
    """An erasure must find every term of its effects, so none may be added until it has committed."""
    tx.values("SELECT upto FROM oncebox.term_cursor FOR SHARE")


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


def stopped_calls(tx: Transaction, event: Event, beside: int | None = None) -> list[StoppedCall]:
    """An event's latest stopped calls, and any that were stopped for the effect `beside`, oldest first."""
    sql = f"""SELECT * FROM oncebox.stopped_call WHERE {_OF_EVENT} OR {_BESIDE}
              ORDER BY id + 0 DESC LIMIT {MOST_SHOWN}"""
    return tx.objects(StoppedCall, sql, **event.params, ids=id_array(filter(None, [beside])))[::-1]


def stops_due_for_review(tx: Transaction, limit: int) -> list[int]:
    return tx.values(
        """SELECT id FROM oncebox.stopped_call WHERE review_at <= statement_timestamp()
           ORDER BY review_at LIMIT :limit""",
        limit=limit,
    )


def review_stop(tx: Transaction, stop_id: int) -> None:
    """Send a stopped call to review, if it names something that no effect of its event names."""
    tx.values("SELECT oncebox.review_stopped_call(:id)", id=stop_id)


def withdraw_stops(tx: Transaction, event: Event) -> None:
    """None of the event's stopped calls goes to review by itself any more."""
    sql = f"UPDATE oncebox.stopped_call SET review_at = NULL WHERE {_OF_EVENT} AND review_at IS NOT NULL"
    tx.values(sql, **event.params)


def erase_stops_of_event(tx: Transaction, event: Event, effect_ids: list[int]) -> bool:
    """Erase an event's stopped calls, and those that may quote these effects. Returns whether any exist."""
    sql = f"{_ERASE} WHERE {_OF_EVENT} OR {_BESIDE} RETURNING id"
    return bool(tx.values(sql, **event.params, ids=id_array(effect_ids)))


def erase_stops_that_name(tx: Transaction, effect_ids: list[int]) -> None:
    """Erase the stopped calls that have these effects as twins, unless they may still go to review."""
    sql = f"{_ERASE} WHERE {_BESIDE} AND review_at IS NULL AND payload IS NOT NULL"
    tx.values(sql, ids=id_array(effect_ids))


def erase_stops_of_tenant(tx: Transaction, tenant: str) -> None:
    tx.values(f"{_ERASE} WHERE tenant = :tenant AND payload IS NOT NULL", tenant=tenant)


def erase_old_stops(tx: Transaction, seconds_by_kind: Mapping[str, float]) -> None:
    tx.values(
        f"""{_ERASE} FROM jsonb_each_text(CAST(:asked AS jsonb)) asked
            WHERE kind = asked.key AND payload IS NOT NULL AND review_at IS NULL
              AND at < now() - make_interval(secs => asked.value::float8)""",
        asked=dumps(seconds_by_kind),
    )
