"""The shares that effects hold of budgets."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, id_array

_LOCK_CLASS = 0x6F627801


@dataclass(frozen=True, slots=True)
class Pot:
    """A budget, for one value of its `per`, over its period in seconds."""

    budget: str
    scope: str
    period: float


@dataclass(frozen=True, slots=True)
class Spending:
    effect_id: int
    budget: str
    scope: str
    amount: Decimal


def lock(tx: Transaction, pots: Sequence[Pot]) -> None:
    """Pots share 64 locks, taken in order, so that no batch deadlocks or fills the lock table."""
    tx.values(
        f"""SELECT pg_advisory_xact_lock({_LOCK_CLASS}, pot)::text FROM (
                SELECT DISTINCT hashtext((pot ->> 'budget') || (pot ->> 'scope')) & 63 AS pot
                FROM jsonb_array_elements(CAST(:pots AS jsonb)) pot ORDER BY 1) pots""",
        pots=dumps(pots),
    )


def spent(tx: Transaction, pots: Sequence[Pot], except_by: list[int]) -> list[Decimal]:
    """What effects other than `except_by` have taken from each pot within its period."""
    return tx.values(
        """SELECT (SELECT coalesce(sum(amount), 0) FROM oncebox.spending
                   WHERE budget = pot ->> 'budget' AND scope = pot ->> 'scope'
                     AND at > statement_timestamp() - make_interval(secs => (pot ->> 'period')::float8)
                     AND effect_id <> ALL (CAST(:ids AS bigint[])))
           FROM jsonb_array_elements(CAST(:pots AS jsonb)) WITH ORDINALITY AS asked (pot, place)
           ORDER BY place""",
        pots=dumps(pots),
        ids=id_array(except_by),
    )


def replace(tx: Transaction, effect_ids: list[int], taken: Sequence[Spending]) -> None:
    """Give back all that these effects hold, and store what they take now."""
    tx.values(
        "DELETE FROM oncebox.spending WHERE effect_id = ANY (CAST(:ids AS bigint[]))",
        ids=id_array(effect_ids),
    )
    tx.values(
        """INSERT INTO oncebox.spending (effect_id, budget, scope, amount)
           SELECT * FROM jsonb_to_recordset(CAST(:taken AS jsonb))
               AS taken (effect_id bigint, budget text, scope text, amount numeric)""",
        taken=dumps(taken),
    )
