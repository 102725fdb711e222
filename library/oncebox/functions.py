"""`@oncebox.effect`, which makes an existing function a kind."""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast, overload

from oncebox._base import BaseOutbox
from oncebox._blocks import current_block, keep_out_of_caches, waits_for_generator
from oncebox.async_outbox import AsyncOutbox
from oncebox.errors import CatalogError, InvalidInput, OnceboxError
from oncebox.shared import transactions
from oncebox.shared.bindings import BoundKind
from oncebox.shared.models import Intent, Key, Sentence
from oncebox.shared.recording import Recorder, checked_run_at
from oncebox.shared.transactions import run_bridged
from oncebox.states import State
from oncebox.tools import FunctionCall, ToolResult, Toolset

if TYPE_CHECKING:
    from oncebox.shared.declarations import Declaration, Errors


class EffectFunction(Protocol):
    """Calling it records. Only a dispatcher runs `body`."""

    __name__: str
    body: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def at(self, run_at: datetime, /, *args: Any, **kwargs: Any) -> Any:
        """As calling it, for an effect that is not sent before `run_at`."""

    def record(self, session: Any, key: Key | None = None, /, **fields: Any) -> Any:
        """Record it with no block and no model. The receipt is awaited if the session is async."""


@overload
def effect(function: Callable[..., Any], /, **keys: Any) -> EffectFunction: ...
@overload
def effect(
    *, name: str | None = None, refused: Errors = (), not_sent: Errors = (), **keys: Any
) -> Callable[[Callable[..., Any]], EffectFunction]: ...
def effect(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    refused: Errors = (),
    not_sent: Errors = (),
    **keys: Any,
) -> Any:
    """Make a function a kind. Any key of the catalog can be given, and `repeat` must be.

    Listing an exception in `refused` or `not_sent` promises that the whole function did nothing.
    """
    if function is None:
        return partial(effect, name=name, refused=refused, not_sent=not_sent, **keys)
    # This is imported late, since pydantic is slow to import and plain recording does not need it.
    from oncebox.shared.declarations import declare

    return _stand_in(declare(function, name, refused, not_sent, keys))


def _stand_in(declaration: Declaration) -> EffectFunction:
    """Make the function that replaces the decorated one. It has no `__wrapped__`, so the body stays hidden."""
    caller, body = Caller(declaration), declaration.body

    def sync_tool(*args: Any, **kwargs: Any) -> Any:
        return caller.call(None, *args, **kwargs)

    async def async_tool(*args: Any, **kwargs: Any) -> Any:
        return await caller.acall(None, *args, **kwargs)

    is_async = inspect.iscoroutinefunction(body)
    tool: Any = async_tool if is_async else sync_tool
    tool.__name__ = tool.__qualname__ = declaration.name
    tool.__module__ = body.__module__
    tool.__doc__ = (
        declaration.docstring
        or declaration.keys.get("description")
        or f"{declaration.name.replace('_', ' ').capitalize()}."
    )
    tool.__signature__ = caller.signature
    annotations = {name: each.annotation for name, each in caller.signature.parameters.items()}
    tool.__annotations__ = annotations | {"return": Any}
    tool.declaration, tool.body = declaration, body
    tool.at = caller.acall if is_async else caller.call
    tool.record = partial(_record, declaration, Recorder(validates=False))
    return cast(EffectFunction, tool)


def _record(
    declaration: Declaration, recorder: Recorder, session: Any, key: Any = None, /, **fields: Any
) -> Any:
    """With an outbox or a client in place of the session, it commits by itself."""
    parameters = declaration.parameters
    # These are options of the record, unless the function has a parameter of the same name.
    options = ("key", "run", "run_at", "tenant")
    given = {n: fields.pop(n, None) for n in options if n not in parameters.fields}
    key = given.get("key") if key is None else key
    payload = parameters.payload(fields)
    intent = Intent(declaration.name, payload, key, *map(given.get, options[1:]))
    if isinstance(session, BaseOutbox):
        return session.commit(intent)
    if isinstance(session, AsyncOutbox):
        return run_bridged(session.bridged.commit, intent)
    if transactions.is_async(session):
        return run_bridged(lambda: recorder.record(transactions.adapt_async(session), intent))
    return recorder.record(transactions.adapt(session), intent)


class Caller:
    """Turns a call of a decorated function into a record. `signature` leaves out the bound parameters."""

    def __init__(self, declaration: Declaration) -> None:
        self._name = declaration.name
        self._parameters = declaration.parameters
        shown = [p for name, p in self._parameters.fields.items() if name not in declaration.bound]
        self.signature = inspect.Signature(shown, return_annotation=Any)

    def call(self, run_at: datetime | None, /, *args: Any, **kwargs: Any) -> Any:
        with self._logging():
            for seconds in waits_for_generator(self._name):
                time.sleep(seconds)
            return self._answer(self._block().call_function(self._as_call(run_at, args, kwargs)))

    async def acall(self, run_at: datetime | None, /, *args: Any, **kwargs: Any) -> Any:
        with self._logging():
            for seconds in waits_for_generator(self._name):
                await asyncio.sleep(seconds)
            call = self._as_call(run_at, args, kwargs)
            return self._answer(await self._block().acall_function(call))

    def _block(self) -> Toolset:
        keep_out_of_caches()
        block = current_block(self._name)
        assert isinstance(block, Toolset)
        return block

    def _answer(self, answer: ToolResult) -> Any:
        """The function's result if this very call was carried out, and otherwise a sentence for the model."""
        receipt = answer.receipt
        is_done = receipt and receipt.answers_this_call and receipt.state == State.DONE
        if receipt and is_done and not (receipt.result is None and receipt.reason):
            return self._parameters.as_declared(receipt.result)
        return Sentence(str(answer), receipt)

    @contextmanager
    def _logging(self) -> Iterator[None]:
        """Whatever goes wrong is also logged, since many frameworks swallow a tool's exception."""
        try:
            yield
        except Exception as error:
            # The text of another library's error may quote the payload.
            cause = error if isinstance(error, OnceboxError) else type(error).__name__
            logging.getLogger("oncebox").error("The tool %s failed: %s", self._name, cause)
            raise

    def _as_call(
        self, run_at: datetime | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> FunctionCall:
        moment = None if run_at is None else checked_run_at(run_at)
        return FunctionCall(self._name, partial(self._read, args, kwargs), moment)

    def _read(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], kind: BoundKind
    ) -> dict[str, Any]:
        self._require_applied(kind)
        names = list(self.signature.parameters)
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise InvalidInput(f"{self._name} takes {', '.join(names) or 'nothing'}, each once.")
        return self._parameters.payload(
            kind.with_bound(dict(zip(names, args, strict=False)) | kwargs)
        )

    def _require_applied(self, kind: BoundKind) -> None:
        """Raise if the function and its applied kind differ. The model cannot mend that, so it is not told."""
        shape, own = kind.schema.shape, self._parameters.fields.keys()
        unfit = shape.required - own | {*kind.kind.bound} ^ (own - self.signature.parameters.keys())
        if unfit := unfit | (own - shape.fields.keys() if shape.names_every_field else set()):
            raise CatalogError(
                f"The function {self._name} and its applied kind differ in {', '.join(sorted(unfit))}. "
                "Run `oncebox apply` on its file, or restart `oncebox up`."
            )
