"""Where in its file a decorated function, one of its parameters or one of its keys stands."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oncebox.errors import InvalidFunction


@dataclass(frozen=True, slots=True)
class Source:
    function: Callable[..., Any]

    @property
    def file(self) -> str:
        return shown(Path(inspect.unwrap(self.function).__code__.co_filename))

    @property
    def line(self) -> int:
        return int(inspect.unwrap(self.function).__code__.co_firstlineno)

    def lines_of(self, shape: type[ast.arg] | type[ast.keyword]) -> dict[str, int]:
        """The lines of its parameters, or of its decorators' keywords. Without source, none."""
        with suppress(OSError, SyntaxError):
            node: Any = ast.parse(textwrap.dedent(inspect.getsource(self.function))).body[0]
            parts = [node.args] if shape is ast.arg else node.decorator_list
            named = [each for part in parts for each in ast.walk(part) if isinstance(each, shape)]
            # The walk goes from the outside in, and the outermost use of a name counts.
            return {str(each.arg): self.line + each.lineno - 1 for each in reversed(named)}
        return {}

    def fault(self, message: str, *, parameter: str = "", key: str = "") -> InvalidFunction:
        lines = self.lines_of(ast.arg if parameter else ast.keyword)
        line = lines.get(parameter or key, self.line)
        return InvalidFunction(f"{self.file}:{line}: {self.function.__name__}: {message}")


def shown(path: Path) -> str:
    """A path as a person in the current folder would write it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
