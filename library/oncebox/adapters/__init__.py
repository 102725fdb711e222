"""A toolset's tools in each framework's own type. Each module needs its optional extra."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class CallableTool:
    """What an adapter needs of one tool. A call takes the arguments and the call's id, if there is one.

    `str()` of its result is the text for the model.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    call: Callable[[Mapping[str, Any] | str, str | None], object]
    acall: Callable[[Mapping[str, Any] | str, str | None], Awaitable[object]]
    is_planned: bool
