"""An event as it is matched: by its tenant and its key together."""

from dataclasses import dataclass

from oncebox._limits import checked_name
from oncebox._postgres.reading import of_event
from oncebox._postgres.transactions import Transaction
from oncebox._tenants import tenants_key
from oncebox_core.store.access.confinement import the_tenant
from oncebox_core.store.effects.links import KEY_STEM_CHARACTERS

OF_THE_EVENT = of_event("CAST(:key AS text)", "CAST(:tenant AS text)")
KEY_ADVICE = "`oncebox list` shows the keys. For a tenant's, give the tenant and the key apart."


@dataclass(frozen=True, slots=True)
class Event:
    """An empty tenant is none."""

    key: str
    tenant: str

    @classmethod
    def named(cls, tx: Transaction, key: str) -> "Event":
        """The one that a caller means by this key."""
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
