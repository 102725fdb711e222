"""Reserve shares of budgets, atomically across dispatchers."""

from collections.abc import Iterable
from decimal import Decimal

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Db, id_array
from oncebox_core.operations.rules import Share

_LOCK_CLASS = 0x6F627801


class Ledger:
    """What is left of some budgets. With `lock`, that holds until the transaction ends.

    What `effect_ids` hold already is not counted, since they are being judged again.
    """

    def __init__(
        self, db: Db, shares: Iterable[Share], effect_ids: list[int], *, lock: bool
    ) -> None:
        self._db = db
        self._taken: list[dict[str, object]] = []
        pots = {(share.budget.name, share.scope): share.budget for share in shares}
        self._left: dict[tuple[str, str], Decimal] = {}
        if not pots:
            return
        asked = dumps([[name, scope, budget.period] for (name, scope), budget in pots.items()])
        if lock:
            db.values(
                f"""SELECT pg_advisory_xact_lock({_LOCK_CLASS}, pot)::text FROM (
                        SELECT DISTINCT hashtext((pot ->> 0) || (pot ->> 1)) & 63 AS pot
                        FROM jsonb_array_elements(CAST(:asked AS jsonb)) pot ORDER BY 1) pots""",
                asked=asked,
            )
        spent = db.values(
            """SELECT (SELECT coalesce(sum(amount), 0) FROM oncebox.spending
                       WHERE budget = pot ->> 0 AND scope = pot ->> 1
                         AND at > statement_timestamp() - make_interval(secs => (pot ->> 2)::float8)
                         AND effect_id <> ALL (CAST(:ids AS bigint[])))
               FROM jsonb_array_elements(CAST(:asked AS jsonb)) WITH ORDINALITY AS asked (pot, place)
               ORDER BY place""",
            asked=asked,
            ids=id_array(effect_ids),
        )
        for (pot, budget), amount in zip(pots.items(), spent, strict=True):
            self._left[pot] = Decimal(repr(budget.limit)) - amount

    def left(self, share: Share) -> Decimal:
        return self._left[share.budget.name, share.scope]

    def take(self, effect_id: int, shares: list[Share]) -> None:
        for share in shares:
            self._left[share.budget.name, share.scope] -= share.amount
            self._taken.append(
                {
                    "id": effect_id,
                    "budget": share.budget.name,
                    "scope": share.scope,
                    "amount": share.amount,
                }
            )

    def save(self) -> None:
        if self._taken:
            self._db.values(
                """INSERT INTO oncebox.spending (effect_id, budget, scope, amount)
                   SELECT * FROM jsonb_to_recordset(CAST(:taken AS jsonb))
                       AS taken (id bigint, budget text, scope text, amount numeric)""",
                taken=dumps(self._taken),
            )


def give_back(db: Db, effect_ids: list[int]) -> None:
    if effect_ids:
        db.values(
            "DELETE FROM oncebox.spending WHERE effect_id = ANY (CAST(:ids AS bigint[]))",
            ids=id_array(effect_ids),
        )
