"""What the integrator fixes for a call, and no argument can carry: its key, tenant, bound fields and run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oncebox import Outbox
from oncebox._bindings import BoundKind, of_tenant, require_bindable
from oncebox._event_keys import checked_event_key
from oncebox._tenants import checked_tenant
from oncebox.errors import InvalidInput, UnknownKind, suggest
from oncebox.models import KindInfo

_LASTING = ("conversation", "execution", "agent")


@dataclass(frozen=True, kw_only=True)
class Fixed:
    """Only a process that serves one pass of an agent has an `execution` of its own.

    With a `repeat_window`, in seconds, a call needs no key. `caller` then tells apart the hosts that
    share a database role.
    """

    kinds: Sequence[str] = ()
    keys: Sequence[Any] = ()
    bound: Mapping[str, Any] = field(default_factory=dict)
    run: Mapping[str, Any] | None = None
    wait: float | None = None
    execution: str | None = None
    repeat_window: float | None = None
    caller: str = ""
    tenant: str | None = None

    def on(
        self,
        outbox: Outbox,
        token_kinds: tuple[str, ...] | None = None,
        token_tenants: tuple[str, ...] | None = None,
        only_actor: str | None = None,
    ) -> "Binding":
        return Binding(
            **vars(self),
            outbox=outbox,
            token_kinds=token_kinds,
            token_tenants=token_tenants,
            only_actor=only_actor,
        )


@dataclass(frozen=True, kw_only=True)
class Binding(Fixed):
    """With the outbox that records for the caller, and any kinds and tenants that its token is limited to."""

    outbox: Outbox
    token_kinds: tuple[str, ...] | None
    token_tenants: tuple[str, ...] | None
    only_actor: str | None

    def with_meta(self, meta: Mapping[str, Any]) -> "Binding":
        """A call's own run replaces the connection's, but stays in its conversation and execution."""
        bound, run = meta.get("oncebox/bound", {}), meta.get("oncebox/run", self.run)
        for name, value in (("bound", bound), ("run", run or {})):
            if not isinstance(value, Mapping):
                raise InvalidInput(f'_meta["oncebox/{name}"] must be an object.')
        tenant = checked_tenant(meta.get("oncebox/tenant", self.tenant))
        if self.tenant not in (None, tenant):
            raise InvalidInput("This call has two different tenants. Bind one.")
        kept = {n: v for n, v in (self.run or {}).items() if n in _LASTING}
        return replace(
            self,
            keys=[*self.keys, *([meta["oncebox/key"]] if "oncebox/key" in meta else [])],
            bound={**bound, **self.bound},
            tenant=tenant,
            run={**kept, **(run or {})} or None,
        )

    def run_of(self, kind: BoundKind, offered: Iterable[str]) -> Mapping[str, Any] | None:
        """The run of a call under a key. A stopped call is told only of kinds that it is offered."""
        run = {name: value for name, value in (self.run or {}).items() if value is not None}
        if (execution := run.get("execution", self.execution)) is None:
            return self.run
        return run | {"execution": execution, "kinds": [*offered], "bound": kind.fixed_by_caller}

    def key(self) -> str | None:
        keys = {checked_event_key(key) for key in self.keys}
        if len(keys) > 1:
            raise InvalidInput("This call has two different event keys. Bind one.")
        return keys.pop() if keys else None

    def offered(self, kinds: list[KindInfo], *, is_list: bool = False) -> dict[str, KindInfo]:
        """Those of these kinds that this caller gets tools for."""
        seen = {k.name: k for k in kinds if self.token_kinds is None or k.name in self.token_kinds}
        if self.bound:
            require_bindable([BoundKind(kind, self.bound) for kind in seen.values()], self.bound)
        for name in set(self.kinds) - seen.keys():
            raise UnknownKind(f"There is no kind {name}. {suggest(name, seen)}")
        usual = [name for name, kind in seen.items() if self.token_kinds or not kind.is_follow_up]
        chosen = [seen[name] for name in self.kinds or usual]
        if self.token_tenants is not None:
            chosen = [replace(k, tenants=list(self.token_tenants)) for k in chosen if k.per_tenant]
        # A list is made before any call could name its tenant in `_meta`.
        is_open = is_list and self.tenant is None
        return {kind.name: kind for kind in (chosen if is_open else of_tenant(chosen, self.tenant))}

    def whose(self, kinds: Iterable[KindInfo]) -> str | None:
        """The tenant that it names, or else the one that fixes all of these offered kinds."""
        fixed = {tuple(kind.tenants or ()) for kind in kinds}
        return self.tenant or (next(iter(fixed.pop()), None) if len(fixed) == 1 else None)
