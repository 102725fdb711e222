"""One way to run a query on whichever connection the caller has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec

from oncebox._jsontext import natural_number

T = TypeVar("T")
PARAMETER = re.compile(r"(?<![:\w\\]):([a-z_]\w*)")


class Hot(str):
    """A query that a dispatcher runs for every batch, and that takes longer to plan than to run.

    Its plan is kept where the connection allows. So it must have one good plan for any values.
    """

    __slots__ = ()


class Transaction(ABC):
    """An open transaction. Its queries take `:name` parameters and return one column."""

    transaction_advice = "`with connection.transaction():`"
    # If it is limited to some tenants, these are they.
    tenants: tuple[str, ...] | None = None

    @abstractmethod
    def values(self, sql: str, /, **params: Any) -> list[Any]: ...

    @abstractmethod
    def commits_each_statement(self) -> bool: ...

    def nudge_after_commit(self, kinds: Iterable[str]) -> None:  # noqa: B027
        """Where the driver has no hook for that, dispatchers find the work by polling."""

    def allow(self, seconds: float) -> None:  # noqa: B027
        """Wait this long for each further statement. Only Oncebox's own connections have a bound."""

    def value(self, sql: str, /, **params: Any) -> Any:
        return next(iter(self.values(sql, **params)), None)

    def objects(self, shape: type[T], select: str, /, **params: Any) -> list[T]:
        """The rows of a SELECT. They travel as JSON text, which every driver leaves alone."""
        query = type(select)(f"SELECT to_json(found)::text FROM ({select}) found")
        rows = self.values(query, **params)
        return [decode(shape, row) for row in rows]

    def object(self, shape: type[T], select: str, /, **params: Any) -> T | None:
        return next(iter(self.objects(shape, select, **params)), None)


def decode(shape: type[T], row: str) -> T:
    decoded: T = _decoder(shape).decode(row)  # type: ignore[arg-type]
    return decoded


@lru_cache(maxsize=1024)
def numbered(sql: str) -> tuple[str, list[str]]:
    """Returns the query with $1, $2 and so on in place of its names, and the names in that order."""
    names = list(dict.fromkeys(PARAMETER.findall(sql)))
    query = PARAMETER.sub(lambda name: f"${names.index(name[1]) + 1}", sql)
    return query.replace("\\:", ":"), names


@lru_cache(maxsize=1024)
def percent_style(sql: str) -> str:
    return PARAMETER.sub(r"%(\1)s", sql.replace("%", "%%")).replace("\\:", ":")


def id_array(ids: Iterable[int]) -> str:
    """A parameter for `CAST(:ids AS bigint[])`, far cheaper to send than a list."""
    return "{" + ",".join(map(str, ids)) + "}"


@cache
def _decoder(shape: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(shape, float_hook=natural_number)
