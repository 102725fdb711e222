"""Read effects, their history and the kinds."""

from oncebox.errors import Forbidden, InvalidInput, NotFound
from oncebox.shared.jsontext import loads
from oncebox.shared.limits import MAX_ID
from oncebox.shared.models import Effect, Key, KindInfo
from oncebox.shared.tenants import checked_tenant, tenants_key
from oncebox.shared.transactions import Transaction, decode

# '0' follows the '/' that one_per adds, so this range on the key's index holds the whole event.
KEY_RANGE = "i.idempotency_key >= {0} AND i.idempotency_key < {0} || '0'"

_PAGE = 200


def of_event(key: str, tenant: str) -> str:
    """The condition that the intent `i` is of an event. The arguments are SQL expressions."""
    stored = f"({tenant} || CASE {tenant} WHEN '' THEN '' ELSE ':' END || {key})"
    return f"{KEY_RANGE.format(stored)} AND i.event_key = {key} AND i.tenant = {tenant}"


def whose(tx: Transaction, kind: str | None, tenant: Key | None) -> str | None:
    """The tenant that a caller means: the one that it names, or else the one that it is limited to."""
    sql = "SELECT to_json(oncebox.try_tenant(:kind, :tenant))::text"
    answer = loads(tx.value(sql, kind=kind, tenant=checked_tenant(tenant)))
    if answer["outcome"]:
        raise (Forbidden if answer["outcome"] == "forbidden" else InvalidInput)(answer["reason"])
    return answer["tenant"] or None


def find_effect(tx: Transaction, effect_id: int) -> Effect | None:
    if not 0 < effect_id <= MAX_ID:
        return None
    return tx.object(Effect, "SELECT * FROM oncebox.effects WHERE id = :id", id=effect_id)


def get_effect(tx: Transaction, effect_id: int) -> Effect:
    effect = find_effect(tx, effect_id)
    if effect is None:
        raise no_such_effect(effect_id)
    return effect


def no_such_effect(effect_id: int) -> NotFound:
    return NotFound(
        f"There is no effect {effect_id}. Check the id, and that its transaction has committed. "
        "An old one may have been archived."
    )


def find_by_key(tx: Transaction, kind: str, key: str) -> Effect | None:
    return tx.object(
        Effect,
        "SELECT * FROM oncebox.effects WHERE idempotency_key = :key AND kind = :kind",
        key=key,
        kind=kind,
    )


def find_standing(tx: Transaction, kind: str, key: str, tenant: str | None) -> Effect | None:
    """The effect under a caller's key or, if that was refused, the one that followed it."""
    sql = "SELECT oncebox.standing_effect(:kind, :key, :tenant)"
    return find_effect(tx, tx.value(sql, kind=kind, key=key, tenant=tenant) or 0)


def kinds(tx: Transaction, *, in_place: bool | None = False) -> list[KindInfo]:
    """The kinds that the connection's role may record, or those that it may guard, or with None both."""
    sql = "SELECT * FROM oncebox.kinds WHERE coalesce(in_place = :in_place, true) ORDER BY name"
    return tx.objects(KindInfo, sql, in_place=in_place)


def for_event(tx: Transaction, event_key: str, tenant: str | None) -> list[Effect]:
    sql = f"""SELECT * FROM oncebox.effects i WHERE {KEY_RANGE.format(":stored")}
              AND event_key = :key AND coalesce(tenant, '') = :tenant ORDER BY id LIMIT 1000"""
    stored = tenants_key(tenant, event_key)
    return tx.objects(Effect, sql, key=event_key, stored=stored, tenant=tenant or "")


def find_kind(tx: Transaction, name: str) -> KindInfo | None:
    return tx.object(KindInfo, "SELECT * FROM oncebox.kinds WHERE name = :name", name=name)


def at_rest(tx: Transaction, kind: str, key: str, seconds: float = 0) -> Effect | None:
    """The effect, if it has ended or needs a person, or comes to that within these seconds."""
    sql = "SELECT oncebox.effect_soon_at_rest(:kind, :key, :seconds)"
    found = tx.value(sql, kind=kind, key=key, seconds=float(seconds))
    return decode(Effect, found) if found else None


def of_conversation(
    tx: Transaction, conversation: str, kind: str | None, tenant: str | None
) -> list[Effect]:
    """A conversation's effects, oldest first."""
    sql = f"""SELECT * FROM oncebox.effects WHERE conversation = :conversation AND id > :above
              AND coalesce(tenant, '') = :tenant AND coalesce(kind = :kind, true)
              ORDER BY id LIMIT {_PAGE}"""
    wanted = {"conversation": conversation, "kind": kind, "tenant": tenant or ""}
    effects: list[Effect] = []
    while True:
        above = effects[-1].id if effects else 0
        effects += (page := tx.objects(Effect, sql, **wanted, above=above))
        if len(page) < _PAGE:
            return effects


# Anyone can repeat a decision by its key alone, so that does not make its effects theirs.
ASKED_FOR_IT = """h.event IN ('recorded', 'replaced', 'duplicate') AND (h.detail ? 'by_decision') IS NOT TRUE"""


def is_own(tx: Transaction, agent: str | None, effect_id: int) -> bool:
    """Whether the agent has recorded or repeated the effect. It is true if `agent` is None."""
    sql = f"SELECT true FROM oncebox.history h WHERE effect_id = :id AND actor = :agent AND {ASKED_FOR_IT}"
    return agent is None or bool(tx.value(sql, id=effect_id, agent=agent))
