"""Work out an effect's shares of budgets, and what is left of those."""

import hashlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from oncebox.shared.jsontext import as_text, dumps
from oncebox.shared.tenants import scoped
from oncebox.shared.transactions import Transaction, id_array
from oncebox_core.catalog import Budget, ExpressionError, Kind, Scope

_LOCK_CLASS, _LOCKS = 0x6F627801, 64


class BudgetScope(Struct, frozen=True):
    """A budget, for one value of its `per`, over its period in seconds."""

    budget: str
    scope: str
    period: float


class Share(Struct, frozen=True):
    """What an effect would take of a budget. `scope` stands for its tenant and its value of `per`."""

    budget: Budget
    scope: str
    amount: Decimal
    limit: Decimal

    @property
    def pot(self) -> BudgetScope:
        return BudgetScope(self.budget.name, self.scope, self.budget.period)


class NoLimit(ExpressionError):
    """A budget's limit cannot be worked out, so nobody could say what approving would mean."""


def _limit(budget: Budget, scope: Scope) -> Decimal:
    try:
        limit = budget.limit if isinstance(budget.limit, float) else budget.limit.estimate(scope)
    except ExpressionError as error:
        raise NoLimit(f"The limit of the budget {budget.name} is not known: {error}") from None
    if isinstance(limit, bool) or not isinstance(limit, int | float | Decimal) or limit < 0:
        raise NoLimit(f"The limit of the budget {budget.name} is not a number of 0 or more.")
    return Decimal(str(limit))


def shares(kind: Kind, scope: Scope) -> list[Share]:
    """Raises `ExpressionError` where a share cannot be worked out."""
    found = []
    for budget, limit in [(budget, _limit(budget, scope)) for budget in kind.budgets]:
        amount = budget.amount.estimate(scope) if budget.amount else 1
        # A negative amount would make room for others.
        if isinstance(amount, bool) or not isinstance(amount, int | Decimal) or amount < 0:
            raise ExpressionError(f"The amount for {budget.name} is not a number of 0 or more.")
        per = scoped(scope.values["tenant"], as_text(budget.per.value(scope)) if budget.per else "")
        found.append(
            Share(budget, hashlib.sha256(per.encode()).hexdigest()[:32], Decimal(amount), limit)
        )
    return found


class Ledger(Struct, frozen=True):
    """What has been taken from each pot."""

    spent: Mapping[BudgetScope, Decimal]

    def standing(self, share: Share) -> dict[str, Any]:
        left = Decimal(f"{(share.limit - self.spent[share.pot]).normalize():f}")
        return {"name": share.budget.name, "amount": share.amount, "left": left}

    def less(self, shares: Iterable[Share]) -> "Ledger":
        return Ledger({**self.spent, **{s.pot: self.spent[s.pot] + s.amount for s in shares}})


def read_ledger(
    tx: Transaction, shares: Iterable[Share], effect_ids: list[int], *, lock: bool
) -> Ledger:
    """With `lock`, no other dispatcher can spend from these scopes until the transaction ends.

    What `effect_ids` hold already is not counted, since they are being judged again.
    """
    scopes = list({share.pot: None for share in shares})
    if not scopes:
        return Ledger({})
    if lock:
        # Pots share a few locks, taken in order, so that no batch deadlocks or fills the lock table.
        tx.values(
            f"""SELECT pg_advisory_xact_lock({_LOCK_CLASS}, pot)::text FROM (
                    SELECT DISTINCT hashtext((pot ->> 'budget') || (pot ->> 'scope')) & {_LOCKS - 1} AS pot
                    FROM jsonb_array_elements(CAST(:scopes AS jsonb)) pot ORDER BY 1) scopes""",
            scopes=dumps(scopes),
        )
    spent = tx.values(_spent(is_locked=lock), scopes=dumps(scopes), ids=id_array(effect_ids))
    return Ledger(dict(zip(scopes, spent, strict=True)))


def _spent(*, is_locked: bool) -> str:
    """Each pot's last total, plus its changes, less what has left its period. A locked one is carried forward.

    It is one statement, since the shares and their changes must be read at one moment.
    """
    of_pot = "(own.budget, own.scope) = (pot.budget, pot.scope)"
    between = f"""(SELECT coalesce(sum(amount), 0) FROM oncebox.spending own
                   WHERE {of_pot} AND at > pot.{{}} AND at <= pot.{{}})"""
    changes = (
        f"DELETE FROM oncebox.spending_change own USING pot WHERE {of_pot} RETURNING own.*"
        if is_locked
        else f"SELECT own.* FROM oncebox.spending_change own WHERE EXISTS (SELECT FROM pot WHERE {of_pot})"
    )
    carried = """carried AS (
        INSERT INTO oncebox.spending_total SELECT DISTINCT ON (1, 2) budget, scope, since, amount FROM total
        ON CONFLICT (budget, scope) DO UPDATE SET since = excluded.since, amount = excluded.amount),"""
    return f"""WITH pot AS MATERIALIZED (
            SELECT place, budget, scope, statement_timestamp() - make_interval(secs => period) AS since,
                   coalesce(last.since, 'infinity') AS last_since, coalesce(last.amount, 0) AS last_amount
            FROM ROWS FROM (jsonb_to_recordset(CAST(:scopes AS jsonb))
                AS (budget text, scope text, period float8)) WITH ORDINALITY pot (budget, scope, period, place)
            LEFT JOIN LATERAL (
                SELECT since, amount FROM oncebox.spending_total own WHERE {of_pot} OFFSET 0) last ON true
        ), change AS ({changes}), total AS MATERIALIZED (
            SELECT pot.*, last_amount + {between.format("since", "last_since")}
                - {between.format("last_since", "since")}
                + (SELECT coalesce(sum(amount), 0) FROM change own WHERE {of_pot} AND at > last_since) AS amount
            FROM pot
        ), {carried if is_locked else ""} judged_again AS MATERIALIZED (
            SELECT * FROM oncebox.spending WHERE effect_id = ANY (CAST(:ids AS bigint[])))
        SELECT amount - (
            SELECT coalesce(sum(amount), 0) FROM judged_again own WHERE {of_pot} AND at > pot.since)
        FROM total pot ORDER BY place"""


def forget_totals(tx: Transaction) -> None:
    """Scopes that are no longer used would keep their rows for ever. The others are summed afresh."""
    tx.values(
        f"SELECT pg_advisory_xact_lock({_LOCK_CLASS}, pot)::text FROM generate_series(0, {_LOCKS - 1}) pot"
    )
    tx.values(
        "WITH totals AS (DELETE FROM oncebox.spending_total) DELETE FROM oncebox.spending_change"
    )


def reserve(tx: Transaction, shares_by_effect: Mapping[int, list[Share]]) -> None:
    """Each of these effects then holds exactly the shares given, which may be none."""
    taken = [
        (effect_id, share.budget.name, share.scope, share.amount)
        for effect_id, shares in shares_by_effect.items()
        for share in shares
    ]
    sql = "DELETE FROM oncebox.spending WHERE effect_id = ANY (CAST(:ids AS bigint[]))"
    tx.values(sql, ids=id_array(shares_by_effect))
    tx.values(
        """INSERT INTO oncebox.spending (effect_id, budget, scope, amount)
           SELECT (share ->> 0)::bigint, share ->> 1, share ->> 2, (share ->> 3)::numeric
           FROM jsonb_array_elements(CAST(:taken AS jsonb)) share""",
        taken=dumps(taken),
    )
