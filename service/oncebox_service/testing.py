"""An outbox with what tests need: assertions, and a way to dispatch in-process."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from oncebox import Effect, Outbox
from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.models import Key
from oncebox_core import publishing
from oncebox_core.catalog import load_catalog
from oncebox_core.effects import search
from oncebox_core.effects.follow_ups import NOTIFIER
from oncebox_dispatcher.dispatcher import Dispatcher
from oncebox_service.embedded import DispatcherThread


class ThrowawayOutbox(Outbox):
    def __init__(self, url: str, catalog: Path | None) -> None:
        super().__init__(url)
        self.url = url
        if catalog:
            self.database.run(publishing.apply, load_catalog(catalog), "test")

    def recorded(self, kind: str | None = None) -> list[Effect]:
        """The committed effects, oldest first."""
        wanted = search.Filter(kinds=(kind,) if kind else None)
        with self.transaction() as tx:
            return search.by_ids(tx, search.matching_ids(tx, wanted))[::-1]

    def assert_recorded(
        self,
        kind: str,
        key: Key | None = None,
        payload: dict[str, Any] | None = None,
        *,
        tenant: Key | None = None,
    ) -> Effect:
        """Exactly one effect of this kind has this key and at least these payload fields."""
        __tracebackhide__ = True
        fields = loads(dumps(payload or {}))
        found = [
            effect
            for effect in self.recorded(kind)
            if (key is None or str(key) in (effect.idempotency_key, effect.event_key))
            and (tenant is None or str(tenant) == effect.tenant)
            and all(effect.payload.get(name, ...) == value for name, value in fields.items())
        ]
        if len(found) != 1:
            wanted = kind if key is None else f"{kind} under {key}"
            if fields:
                wanted += f" with {dumps(fields)}"
            raise AssertionError(
                f"Expected one {wanted}, and found {len(found)}. Recorded:{_listing(self.recorded())}"
            )
        return found[0]

    def assert_safe_to_repeat(self, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Run a handler twice. The first run must record something, and the second nothing more."""
        __tracebackhide__ = True
        if not self._deliver_twice(partial(handler, *args, **kwargs), "The"):
            raise AssertionError("The first run recorded nothing. Did its transaction commit?")

    def run_conversation(
        self, handler: Callable[[Any], Any], messages: Iterable[Any]
    ) -> list[Effect]:
        """Hand each message to the handler twice, with a dispatcher running.

        It fails if a second delivery adds an effect. It returns every effect, except the refusals
        that the agent has corrected.
        """
        __tracebackhide__ = True
        with self.dispatching():
            for number, message in enumerate(messages, 1):
                self._deliver_twice(partial(handler, message), f"For message {number}, the")
        return [effect for effect in self.drain() if effect.followed_by is None]

    def _deliver_twice(self, handle: Callable[[], Any], opening: str) -> list[Effect]:
        """Returns what the first run added."""
        __tracebackhide__ = True
        added = []
        for _ in range(2):
            before = {effect.id for effect in self.recorded()}
            if inspect.iscoroutine(returned := handle()):
                _run_aside(returned)
            # A dispatcher may record a notification at any moment.
            new = [effect for effect in self.recorded() if effect.id not in before]
            added.append([effect for effect in new if effect.recorded_by != NOTIFIER])
        if added[1]:
            raise AssertionError(
                f"{opening} first run recorded:{_listing(added[0])}\nThe second added:{_listing(added[1])}\n"
                "Take the key from the input event, and use `decide` if a rerun may choose otherwise."
            )
        return added[0]

    @contextmanager
    def dispatching(self) -> Iterator[None]:
        """Dispatch in this process until the block ends, so that tool calls get their results."""
        with DispatcherThread(Dispatcher(self.url)):
            yield

    def drain(self) -> list[Effect]:
        """Dispatch, in this process, until nothing is due. Returns every effect as it then stands."""
        _run_aside(Dispatcher(self.url, until_idle=True).run())
        return self.recorded()


def _run_aside(work: Coroutine[Any, Any, Any]) -> None:
    """This runs in a thread, since the test may have an event loop running."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, work).result()


def _listing(effects: list[Effect]) -> str:
    lines = (f"\n  {e.kind} {e.idempotency_key} {dumps(e.payload)} ({e.state})" for e in effects)
    return "".join(lines) or " nothing"
