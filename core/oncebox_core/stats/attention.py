"""The one list of what needs a person. An item stays until it is mended or dismissed, however old it is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from oncebox.shared.tenants import in_scope
from oncebox.shared.transactions import Transaction
from oncebox_core import failover
from oncebox_core.effects.causes import CAUSES, CauseName
from oncebox_core.stats.health import prefer_indexes


@dataclass(frozen=True, slots=True)
class Need:
    """`count` effects have this cause, and a search with `need` lists them. `flagged` counts reports.

    `kind` and `tenant` are None where it is of none, or of several.
    """

    cause: CauseName
    kind: str | None
    tenant: str | None
    count: int
    oldest_seconds: float
    what: str = ""
    advice: str = ""


def needs(tx: Transaction, kinds: tuple[str, ...] | None = None) -> list[Need]:
    """By cause, kind and tenant, with the gravest cause first."""
    prefer_indexes(tx)
    parts = [
        f"""SELECT '{name}' AS cause, k.name AS kind, found.* FROM oncebox.kind k, LATERAL (
                SELECT e.tenant, count(*), min(e.state_since) AS since FROM oncebox.effect e
                WHERE e.kind = k.name AND {in_scope(tx, "e.tenant")} AND {cause.condition} GROUP BY 1) found"""
        for name, cause in CAUSES.items()
        if name != "flagged"
    ]
    parts.append(
        f"""SELECT 'flagged', kind, tenant, count(*), min(at) FROM oncebox.report
            WHERE flag IS NOT NULL AND {in_scope(tx)} GROUP BY 2, 3"""
    )
    found = tx.objects(
        Need,
        f"""SELECT cause, kind, nullif(tenant, '') AS tenant, count,
                   greatest(0, date_part('epoch', now() - since)) AS oldest_seconds
            FROM ({" UNION ALL ".join(parts)}) every
            WHERE coalesce(kind = ANY (CAST(:kinds AS text[])), true) ORDER BY kind, tenant""",
        kinds=None if kinds is None else list(kinds),
    )
    if failover.is_rewound(tx) and not any(each.cause == "recovery" for each in found):
        found.append(Need("recovery", None, None, 0, 0))
    return [
        replace(each, what=cause.what, advice=cause.advice)
        for name, cause in CAUSES.items()
        for each in found
        if each.cause == name
    ]


def by_cause(found: Iterable[Need]) -> list[Need]:
    """The same list, with each cause's kinds and tenants added up."""
    summed = []
    for _, alike in groupby(found, lambda each: each.cause):
        first, *others = every = list(alike)
        summed.append(
            replace(
                first,
                kind=None if any(each.kind != first.kind for each in others) else first.kind,
                tenant=None
                if any(each.tenant != first.tenant for each in others)
                else first.tenant,
                count=sum(each.count for each in every),
                oldest_seconds=max(each.oldest_seconds for each in every),
            )
        )
    return summed
