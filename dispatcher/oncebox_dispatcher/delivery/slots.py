"""Count what occupies a kind's slots, which bound its calls in this process."""

import asyncio
from enum import IntEnum, auto

from oncebox_core.store.effects.jobs import Job
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.tenants.turns import MOST_BYTES

# With a backlog, a claim waits this long for more slots to come free, since batches are cheaper.
_GATHER_SECONDS = 0.005


class Phase(IntEnum):
    CALLING = auto()
    LINGERING = auto()  # The call has outlived its timeout, and could not be stopped.
    SETTLING = auto()


class Slots:
    def __init__(self) -> None:
        self._bytes = 0
        self._counts = dict.fromkeys(Phase, 0)
        self._changed = asyncio.Event()
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        """A lingering call does not count, since it may never end."""
        return not (self._counts[Phase.CALLING] or self._counts[Phase.SETTLING])

    def are_hung(self, definition: Definition) -> bool:
        is_all_that_is_left = self.is_idle and self._counts[Phase.LINGERING] > 0
        return is_all_that_is_left and self._free(definition) <= 0

    def enter(self, phase: Phase, job: Job) -> None:
        self._counts[phase] += 1
        self._bytes += job.size

    def leave(self, phase: Phase, job: Job) -> None:
        self._counts[phase] -= 1
        self._bytes -= job.size
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def await_free(self, definition: Definition) -> int:
        """Returns how many slots are free, once any is. After `close`, that is none."""
        while self._free(definition) <= 0 and not self._is_closed:
            await self._await_change()
        if self._free(definition) < definition.slots // 4:
            await asyncio.sleep(_GATHER_SECONDS)
        return 0 if self._is_closed else max(0, self._free(definition))

    async def await_no_calls(self) -> None:
        while self._counts[Phase.CALLING]:
            await self._await_change()

    async def _await_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _free(self, definition: Definition) -> int:
        if self._bytes >= MOST_BYTES:
            return 0
        slots, unsettled = definition.slots, self._counts[Phase.SETTLING]
        # A crash leaves every unsettled at_most_once effect in doubt, so each keeps its slot.
        # Other kinds may have as many again waiting to be settled.
        waiting = unsettled if definition.kind.at_most_once else max(0, unsettled - slots)
        return slots - self._counts[Phase.CALLING] - self._counts[Phase.LINGERING] - waiting
