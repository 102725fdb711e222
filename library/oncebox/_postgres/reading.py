"""Read effects, their history and the kinds."""

from oncebox._limits import MAX_ID
from oncebox._postgres.transactions import Transaction, decode
from oncebox.errors import NotFound
from oncebox.models import Effect, KindInfo

# '0' follows the '/' that one_per adds, so this range on the key's index holds the whole event.
KEY_RANGE = "i.idempotency_key >= {0} AND i.idempotency_key < {0} || '0'"
OF_EVENT = KEY_RANGE + " AND i.event_key = {0}"
_PAGE = 200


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
        f"There is no effect {effect_id}. Check the id, and that its transaction has committed."
    )


def find_by_key(tx: Transaction, kind: str, key: str) -> Effect | None:
    return tx.object(
        Effect,
        "SELECT * FROM oncebox.effects WHERE idempotency_key = :key AND kind = :kind",
        key=key,
        kind=kind,
    )


def kinds(tx: Transaction) -> list[KindInfo]:
    """The kinds that the connection's role may record."""
    return tx.objects(KindInfo, "SELECT * FROM oncebox.kinds ORDER BY name")


def for_event(tx: Transaction, event_key: str) -> list[Effect]:
    sql = f"SELECT * FROM oncebox.effects i WHERE {OF_EVENT.format(':key')} ORDER BY id LIMIT 1000"
    return tx.objects(Effect, sql, key=event_key)


def find_kind(tx: Transaction, name: str) -> KindInfo | None:
    return tx.object(KindInfo, "SELECT * FROM oncebox.kinds WHERE name = :name", name=name)


def at_rest(tx: Transaction, kind: str, key: str, seconds: float = 0) -> Effect | None:
    """The effect, if it has ended or is in doubt, or comes to that within these seconds."""
    sql = "SELECT oncebox.effect_soon_at_rest(:kind, :key, :seconds)"
    found = tx.value(sql, kind=kind, key=key, seconds=float(seconds))
    return decode(Effect, found) if found else None


def of_conversation(tx: Transaction, conversation: str, kind: str | None = None) -> list[Effect]:
    """Its effects, oldest first."""
    sql = f"""SELECT * FROM oncebox.effects WHERE conversation = :conversation AND id > :above
              AND coalesce(kind = :kind, true) ORDER BY id LIMIT {_PAGE}"""
    effects: list[Effect] = []
    while True:
        above = effects[-1].id if effects else 0
        effects += (
            page := tx.objects(Effect, sql, conversation=conversation, kind=kind, above=above)
        )
        if len(page) < _PAGE:
            return effects
