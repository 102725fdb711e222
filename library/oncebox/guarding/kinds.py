"""A guarded tool's kind, and the event that its calls are for."""

import gc
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from oncebox.errors import InvalidFunction, suggest
from oncebox.guarding.keeper import all_keepers, keeper_of
from oncebox.shared.models import KindInfo
from oncebox.shared.outcomes import Promises

if TYPE_CHECKING:
    from oncebox._base import BaseOutbox

# `declaration_problem` in the schema checks their values, and says why there are no more.
KEYS = """description repeat one_per may_differ several each_call observe per_tenant checks policy budgets
    similar subject expires_after keep_for""".split()  # noqa: SIM905
_FOR_THE_CATALOG = "schema facts facts_valid_for after notify undo lookup".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Event:
    """One execution of an agent over an event. `owners` has whatever each kind or call has stood for."""

    outbox: "BaseOutbox"
    key: str
    run: Mapping[str, Any]
    tenant: str | None = None
    wait: float | None = None
    owners: dict[object, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class GuardedKind:
    name: str
    keys: dict[str, Any]
    promises: Promises
    # For a function's guard, the function's full name and its code. Closures share their code.
    source: str | None = None
    code: object = None

    @classmethod
    def of(
        cls, name: str, given: Mapping[str, Any], source: str | None = None, code: object = None
    ) -> "GuardedKind":
        """`given` has the kind's keys, and perhaps `name`, `refused` and `not_sent`."""
        # This is imported late, since pydantic is slow to import and plain recording does not need it.
        from oncebox.shared.declarations import as_key, promises_of

        def fault(message: str, **_: str) -> InvalidFunction:
            return InvalidFunction(f"The guard of {name}: {message}")

        keys = {key: value for key, value in given.items() if value is not None}
        promises = promises_of(fault, keys.pop("refused", ()), keys.pop("not_sent", ()))
        name = str(keys.pop("name", name))
        for problem in promises.faults():
            raise fault(problem)
        for key in keys.keys() & _FOR_THE_CATALOG:
            raise fault(f"Only the catalog can give `{key}`. Put it there, under kinds: {name}:.")
        for key in keys.keys() - KEYS:
            raise fault(f"A guard has no key `{key}`. {suggest(key, KEYS)}")
        kind = cls(
            name,
            {key: as_key(fault, key, value) for key, value in keys.items()},
            promises,
            source,
            code,
        )
        # A guard that is no longer used may still be waiting for the garbage collector.
        if kind.rival() and gc.collect() >= 0 and (other := kind.rival()):
            raise fault(
                f"{other} is guarded under this name too, and a call of one would be taken for a repeat "
                "of the other. Give one of them another `name`."
            )
        with _lock:
            alive.add(kind)
        return kind

    def rival(self) -> str | None:
        others = {each.source for each in living() if each.name == self.name} - {self.source, None}
        return others.pop() if others and self.source else None

    @property
    def asks_to_observe(self) -> bool:
        return self.keys.get("observe") is True

    @property
    def was_seen_enforced(self) -> bool:
        return any(each.is_observed.get(self.name) is False for each in all_keepers())

    def is_observed(self, outbox: "BaseOutbox") -> bool:
        """As the database last said, or else as the guard says."""
        return keeper_of(outbox).is_observed.get(self.name, self.asks_to_observe)

    def learn_mode(self, outbox: "BaseOutbox") -> bool:
        """Asks the database whether the kind is observed."""
        known = {kind.name: kind.observe for kind in outbox.for_a_guard().guarded_kinds()}
        keeper_of(outbox).is_observed[self.name] = known.get(self.name, self.asks_to_observe)
        return self.is_observed(outbox)

    def declared(self, outbox: "BaseOutbox", describe: Callable[[], dict[str, Any]]) -> KindInfo:
        """Registers the kind once in each process, and again if its function is defined anew, as in a notebook.

        `describe` gives further keys, such as its schema.
        """
        keeper = keeper_of(outbox)
        keys, code, info = keeper.declared.get(self.name, (None, None, None))
        if info is None or keys != self.keys or code is not self.code:
            info = outbox.for_a_guard().declare(self.name, describe() | self.keys)
            keeper.declared[self.name] = self.keys, self.code, info
            keeper.is_observed[self.name] = info.observe
        return info


alive: "weakref.WeakSet[GuardedKind]" = weakref.WeakSet()
_lock = threading.Lock()


def living() -> list[GuardedKind]:
    """The kinds of the guards that this process has now. Closures are often guarded anew for each request."""
    with _lock:
        return list(alive)


def guarded_names() -> set[str]:
    return {kind.name for kind in living()}


def observes_any(outbox: "BaseOutbox") -> bool:
    """Whether a block must open without waiting for the database.

    The catalog may enforce a kind whose guard observes. A first call could not wait for a new
    connection to learn that, so it is asked now.
    """
    keeper = keeper_of(outbox)
    unknown = [
        kind for kind in living() if kind.asks_to_observe and kind.name not in keeper.is_observed
    ]
    if unknown and not keeper.backlog:
        keeper.submit(partial(_learn_modes, outbox))
    return bool(unknown) or any(keeper.is_observed.values())


def _learn_modes(outbox: "BaseOutbox") -> None:
    known = {kind.name: kind.observe for kind in outbox.for_a_guard().guarded_kinds()}
    keeper = keeper_of(outbox)
    for kind in living():
        keeper.is_observed.setdefault(kind.name, known.get(kind.name, kind.asks_to_observe))
