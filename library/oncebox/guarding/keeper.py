"""What one process keeps for one database's guarded calls: a few threads, its leases, and what it has learnt.

Requests run on those threads. So any number of conversations share a few connections, a tool that
blocks its event loop still has its lease renewed, and a caller can stop waiting at any time.
"""

import atexit
import logging
import os
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from oncebox.errors import NotFound, OnceboxError
from oncebox.shared import claims
from oncebox.shared.claims import Ending
from oncebox.shared.models import KindInfo

if TYPE_CHECKING:
    from oncebox._base import BaseOutbox

T = TypeVar("T")
log = logging.getLogger("oncebox")
# A pool of Oncebox's making has five connections, which leaves one for renewals.
_THREADS = 4
_MOST_REMEMBERED = 100_000
_EXIT_SECONDS = 2


class Keeper:
    def __init__(self) -> None:
        # For each kind, the keys and the code that were declared, and the answer.
        self.declared: dict[str, tuple[object, object, KindInfo]] = {}
        self.is_observed: dict[str, bool] = {}
        self._requests: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._under_way: set[Future[Any]] = set()
        self._held: dict[str, BaseOutbox] = {}
        self._unsettled: dict[str, tuple[BaseOutbox, Ending]] = {}
        self._recent: OrderedDict[int, str] = OrderedDict()
        self._lock, self._one_caller = threading.Lock(), threading.Lock()
        self._has_threads = False

    @property
    def backlog(self) -> int:
        return len(self._under_way)

    def submit(self, request: Callable[[], T], *, may_block: bool = False) -> Future[T]:
        """With `may_block`, one caller at a time runs its own request, and saves waking two threads."""
        with self._lock:
            if not self._has_threads:
                self._has_threads = True
                # The standard pool would keep the process from ending while a database is frozen.
                for serve in (*[self._serve] * _THREADS, self._keep_leases):
                    threading.Thread(target=serve, name="oncebox", daemon=True).start()
                atexit.register(self._finish, os.getpid())
        future: Future[T] = Future()
        if may_block and self._one_caller.acquire(blocking=False):
            try:
                self._answer(future, request)
            finally:
                self._one_caller.release()
        else:
            self._under_way.add(future)
            self._requests.put((future, request))
        return future

    def _serve(self) -> None:
        while True:
            self._answer(*self._requests.get())

    def _answer(self, future: Future[Any], request: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(request())
            except Exception as error:
                future.set_exception(error)
        self._under_way.discard(future)

    def hold(self, outbox: "BaseOutbox", lease: str, event: int) -> None:
        """`event` is a hash by which `earlier_lease` finds this attempt again."""
        self._held[lease] = outbox
        with self._lock:
            self._recent.setdefault(event, lease)
            if len(self._recent) > _MOST_REMEMBERED:
                self._recent.popitem(last=False)

    def earlier_lease(self, event: int) -> str | None:
        return self._recent.get(event)

    def settle(self, outbox: "BaseOutbox", lease: str, ending: Ending) -> None:
        """The tool has run, so this never raises. It is tried again until the database has it."""
        try:
            outbox.for_a_guard().end_attempt(lease, ending)
        except NotFound:
            if lease in self._held:
                log.error("A guarded call has run, and the database has forgotten its claim.")
        except Exception as error:
            if lease not in self._unsettled:
                log.warning("A guarded call's outcome is not stored yet. %s", cause_of(error))
            if lease in self._held or len(self._unsettled) < _MOST_REMEMBERED:
                self._unsettled[lease] = outbox, ending
            return
        self._held.pop(lease, None)
        self._unsettled.pop(lease, None)

    def _keep_leases(self) -> None:
        while True:
            time.sleep(claims.LEASE_SECONDS / 5)
            by_outbox: dict[BaseOutbox, list[str]] = defaultdict(list)
            for lease, outbox in list(self._held.items()):
                by_outbox[outbox].append(lease)
            for outbox, leases in by_outbox.items():
                try:
                    outbox.for_a_guard().renew(leases, claims.LEASE_SECONDS)
                except Exception as error:
                    log.warning("Guarded calls' leases were not renewed. %s", cause_of(error))
            deadline = time.monotonic() + claims.LEASE_SECONDS / 5
            for lease, (outbox, ending) in list(self._unsettled.items()):
                if time.monotonic() < deadline:
                    self.settle(outbox, lease, ending)

    def _finish(self, process_id: int) -> None:
        """A short program may end before its last outcomes are stored."""
        if process_id != os.getpid():
            return
        for lease, (outbox, ending) in list(self._unsettled.items()):
            self.submit(lambda o=outbox, name=lease, e=ending: self.settle(o, name, e))  # type: ignore[misc]
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._under_way and time.monotonic() < deadline:
            time.sleep(0.01)


_keepers: dict[tuple[int, str], Keeper] = {}


def keeper_of(outbox: "BaseOutbox") -> Keeper:
    """A forked process lacks its parent's threads, so each has its own."""
    owner = os.getpid(), outbox.address
    return _keepers.get(owner) or _keepers.setdefault(owner, Keeper())


def all_keepers() -> list[Keeper]:
    return list(_keepers.values())


def cause_of(error: BaseException) -> str:
    """The text of another library's error may quote the payload."""
    return str(error) if isinstance(error, OnceboxError) else f"{type(error).__name__}."
