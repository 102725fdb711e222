"""What calling a decorated function does: it records, in the block that it is called in."""

import asyncio
import inspect
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from oncebox._bindings import BoundKind
from oncebox._blocks import current_block, pauses_for_reader
from oncebox._entries import checked_run_at
from oncebox._frameworks import keep_out_of_caches
from oncebox._functions.declarations import Declaration
from oncebox.errors import CatalogError, InvalidInput, OnceboxError
from oncebox.models import Sentence
from oncebox.states import State
from oncebox.tools import FunctionCall, ToolResult, Toolset


class Caller:
    """`signature` is the function's as a model may see it."""

    def __init__(self, declaration: Declaration) -> None:
        self._name = declaration.name
        self._parameters = declaration.parameters
        shown = [p for name, p in self._parameters.fields.items() if name not in declaration.bound]
        self.signature = inspect.Signature(shown, return_annotation=Any)

    def call(self, run_at: datetime | None, /, *args: Any, **kwargs: Any) -> Any:
        with self._logging():
            for seconds in pauses_for_reader(self._name):
                time.sleep(seconds)
            return self._answer(self._block().call_function(self._as_call(run_at, args, kwargs)))

    async def acall(self, run_at: datetime | None, /, *args: Any, **kwargs: Any) -> Any:
        with self._logging():
            for seconds in pauses_for_reader(self._name):
                await asyncio.sleep(seconds)
            call = self._as_call(run_at, args, kwargs)
            return self._answer(await self._block().acall_function(call))

    def _block(self) -> Toolset:
        keep_out_of_caches()
        block = current_block(self._name)
        assert isinstance(block, Toolset)
        return block

    def _answer(self, answer: ToolResult) -> Any:
        """The bare result says that this very call was carried out, so anything less gets a sentence."""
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
        """No argument could mend this, so the model must not be asked to."""
        shape, own = kind.schema.shape, self._parameters.fields.keys()
        unfit = shape.required - own | {*kind.kind.bound} ^ (own - self.signature.parameters.keys())
        if unfit := unfit | (own - shape.fields.keys() if shape.names_every_field else set()):
            raise CatalogError(
                f"The function {self._name} and its applied kind differ in {', '.join(sorted(unfit))}. "
                "Run `oncebox apply` on its file, or restart `oncebox up`."
            )
