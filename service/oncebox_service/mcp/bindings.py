"""What the integrator fixes for a call, and no argument can carry: its key, bound fields and run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oncebox import Outbox
from oncebox._base import DEFAULT_TOOL_WAIT_SECONDS
from oncebox._bindings import BoundKind, require_bindable
from oncebox._event_keys import checked_event_key
from oncebox.errors import InvalidInput, UnknownKind, suggest
from oncebox.models import KindInfo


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
    wait: float = DEFAULT_TOOL_WAIT_SECONDS
    execution: str | None = None
    repeat_window: float | None = None
    caller: str = ""

    def on(self, outbox: Outbox, token_kinds: tuple[str, ...] | None = None) -> "Binding":
        return Binding(**vars(self), outbox=outbox, token_kinds=token_kinds)


@dataclass(frozen=True, kw_only=True)
class Binding(Fixed):
    """With the outbox that records for the caller, and any kinds that its token is limited to."""

    outbox: Outbox
    token_kinds: tuple[str, ...] | None

    def with_meta(self, meta: Mapping[str, Any]) -> "Binding":
        """A call's own run replaces the connection's, but stays in its conversation and execution."""
        bound, run = meta.get("oncebox/bound", {}), meta.get("oncebox/run", self.run)
        for name, value in (("bound", bound), ("run", run or {})):
            if not isinstance(value, Mapping):
                raise InvalidInput(f'_meta["oncebox/{name}"] must be an object.')
        kept = {n: v for n, v in (self.run or {}).items() if n in ("conversation", "execution")}
        return replace(
            self,
            keys=[*self.keys, *([meta["oncebox/key"]] if "oncebox/key" in meta else [])],
            bound={**bound, **self.bound},
            run={**kept, **(run or {})} or None,
        )

    def key(self) -> str | None:
        keys = {checked_event_key(key) for key in self.keys}
        if len(keys) > 1:
            raise InvalidInput("This call has two different event keys. Bind one.")
        return keys.pop() if keys else None

    def offered(self, kinds: list[KindInfo]) -> dict[str, KindInfo]:
        """Those of these kinds that this caller gets tools for."""
        seen = {k.name: k for k in kinds if self.token_kinds is None or k.name in self.token_kinds}
        if self.bound:
            require_bindable([BoundKind(kind, self.bound) for kind in seen.values()], self.bound)
        for name in set(self.kinds) - seen.keys():
            raise UnknownKind(f"There is no kind {name}. {suggest(name, seen)}")
        return {name: seen[name] for name in self.kinds or seen}
