"""Take parameters out of a docstring, since frameworks show it to the model or check it."""

import re
from collections.abc import Collection

_SECTION = re.compile(r"(Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments):?")


def without_parameters(docstring: str, names: Collection[str]) -> str:
    """It knows the entries of Google's, NumPy's and Sphinx's styles."""
    if not names:
        return docstring
    name = "|".join(map(re.escape, names))
    entry = re.compile(rf":(param|type|arg) (.*\s)?({name}):|(- )?`?({name})`?( *\(.*\))? *(:|$)")
    kept: list[str] = []
    dropped_at: int | None = None
    for line in docstring.splitlines():
        if dropped_at is not None and line.strip() and _indent(line) > dropped_at:
            continue
        dropped_at = _indent(line) if entry.match(line.lstrip()) else None
        if dropped_at is None:
            kept.append(line)
    paragraphs = "\n".join(kept).split("\n\n")
    # A heading may have lost its last entry.
    return "\n\n".join(
        each for each in paragraphs if not _SECTION.fullmatch(each.strip("-\n "))
    ).strip()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
