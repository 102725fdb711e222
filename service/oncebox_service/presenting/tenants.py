"""What is wrong with a tenant, in words."""

from dataclasses import dataclass

from oncebox_core.store.stats.tenants import Standing


@dataclass(frozen=True, slots=True)
class Trouble:
    word: str
    why: str


def troubles(tenant: Standing) -> list[Trouble]:
    found = []
    for pause in tenant.paused:
        why = f": {pause.reason.rstrip('.')}" if pause.reason else ""
        found.append(Trouble("Paused", f"{pause.kind or 'Every kind'}, by {pause.paused_by}{why}."))
    for word, reasons in (("Failing", tenant.failing), ("Held", tenant.held)):
        found += [Trouble(word, f"{kind}. {reason}") for kind, reason in reasons.items()]
    return found
