"""Options that commands share, and what they open."""

import functools
import getpass
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Concatenate, ParamSpec, TypeVar

import typer

from oncebox.errors import InvalidInput
from oncebox.shared.database import Database, connect, find_url, require_schema
from oncebox.shared.jsontext import parse_input
from oncebox.shared.limits import MAX_PAYLOAD_KIB
from oncebox.shared.schemas import Typed
from oncebox.shared.tenants import checked_tenant, scoped_to
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core.times import moment, parse_duration
from oncebox_service.terminal import complain, print_json

# Core's features are imported where they are used, since `oncebox mcp` runs without their libraries.
if TYPE_CHECKING:
    from oncebox_core.effects.search import Filter
    from oncebox_core.interventions import Order

DEFAULT_CATALOG = Path("oncebox.yaml")
_MAX_FILE_KIB = 8 * MAX_PAYLOAD_KIB  # This leaves room for indentation and escapes.

CatalogFile = Annotated[Path, typer.Argument(metavar="FILE", help="The catalog, or a Python file.")]
Replace = Annotated[
    bool, typer.Option("--replace", help="Let the file remove a rule, or a kind that has effects.")
]
DatabaseUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Default: ONCEBOX_DATABASE_URL.")
]
RedisUrl = Annotated[str | None, typer.Option(metavar="URL", help="Default: ONCEBOX_REDIS_URL.")]
ExceptKinds = Annotated[
    list[str] | None, typer.Option("--except-kind", help="All but this kind. Repeatable.")
]
RepeatWindow = Annotated[
    str | None,
    typer.Option(
        metavar="10m",
        help="For calls with no key: how long one that equals the last write is a repeat.",
    ),
]
Tenant = Annotated[str | None, typer.Option(help="The customer, for per_tenant kinds.")]
Tenants = Annotated[
    list[str] | None, typer.Option("--tenant", help="Only this tenant. Repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Kinds = Annotated[list[str] | None, typer.Option("--kind", help="Only this kind. Repeatable.")]
States = Annotated[list[State] | None, typer.Option("--state", help="Only this state.")]
Key = Annotated[str | None, typer.Option(help="Only this key, or this event's.")]
Since = Annotated[
    str | None, typer.Option(help="Only effects recorded since: 2h, 2026-03-01 (UTC) or a moment.")
]
Archive = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER",
        exists=True,
        file_okay=False,
        help="The archive's files, if they have been moved.",
    ),
]
By = Annotated[str | None, typer.Option(help="Who decides. Default: your login name.")]
Reason = Annotated[str | None, typer.Option(help="Why. It is kept in the history.")]


P = ParamSpec("P")
T = TypeVar("T")
Command = Callable[..., None]


def options_of(build: Callable[..., Any], *only: str) -> Callable[[Command], Command]:
    """Give a command the options that `build` takes. Its first argument is what `build` makes."""
    shared = [p for p in inspect.signature(build).parameters.values() if p.name in only or not only]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**given: Any) -> None:
            command(build(**{option.name: given.pop(option.name) for option in shared}), **given)

        every = [*list(inspect.signature(command).parameters.values())[1:], *shared]
        with_options.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        with_options.__annotations__ = {option.name: option.annotation for option in every}
        return with_options

    return decorate


@contextmanager
def open_database(url: str | None, tenant: str | None = None) -> Iterator[Database]:
    """With a tenant, whatever the command does reaches that tenant alone."""
    from oncebox_core import tenants

    database = Database(connect(find_url(url)))
    try:
        database.run(require_schema)
        if checked_tenant(tenant) and not database.run(tenants.tenant_exists, tenant or ""):
            advice = get_close_matches(tenant or "", database.run(tenants.tenant_names), n=1)
            hint = f"Did you mean {advice[0]}?" if advice else "Case counts."
            complain(f"warning: No effect has the tenant {tenant}. {hint}")
        yield scoped_to(database, None if tenant is None else [tenant])
    finally:
        database.engine.dispose()


@dataclass(frozen=True, slots=True)
class Target:
    """The outbox that a command works on, and the options that most such commands take."""

    reason: Reason = None
    by: By = None
    as_json: AsJson = False
    tenant: Tenant = None
    database_url: DatabaseUrl = None

    @property
    def order(self) -> "Order":
        from oncebox_core.interventions import Order

        return Order(actor(self.by), self.reason)

    def open(self) -> AbstractContextManager[Database]:
        return open_database(self.database_url, self.tenant)

    def run(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self.open() as database:
            return database.run(work, *args, **kwargs)

    def exit_with_json(self, found: object) -> None:
        """With --json, it prints this and ends the command."""
        if self.as_json:
            print_json(found)
            raise typer.Exit


def on_outbox(*shared: str) -> Callable[[Command], Command]:
    """Give a command --database-url, and these other options of `Target`."""
    return options_of(Target, "database_url", *shared)


def actor(by: str | None = None) -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return f"user:{by or getpass.getuser()}"
    return f"user:{os.getuid()}"


def duration(flag: str, given: str) -> float:
    try:
        return parse_duration(given)
    except ValueError as error:
        raise InvalidInput(f"{flag} is not valid. {error}") from None


Server = Annotated[str | None, typer.Option(help="Only the writes to this MCP server.")]
Caller = Annotated[str | None, typer.Option(help="Only those of this caller, token or role.")]


def kinds_of(target: Target, kinds: list[str] | None, server: str | None) -> tuple[str, ...] | None:
    from oncebox_core.catalog import kinds_of_server

    if server is None:
        return tuple(kinds) if kinds else None
    return tuple(each for each in target.run(kinds_of_server, server) if not kinds or each in kinds)


def make_filter(
    kinds: list[str] | None,
    states: list[State] | None,
    key: str | None,
    since: str | None,
    run_id: str | None = None,
) -> "Filter":
    from oncebox_core.effects.search import Filter

    return Filter(
        kinds=tuple(kinds) if kinds else None,
        states=tuple(states) if states else None,
        key=key,
        run_id=run_id,
        since=None if since is None else moment("--since", since, direction=-1),
    )


def json_argument(what: str, given: str) -> Any:
    """JSON as typed, or from a file as @FILE, or from standard input as -."""
    if given != "-" and not given.startswith("@"):
        return parse_input(given, what)
    try:
        with Path(given[1:]).open("rb") if given[1:] else nullcontext(sys.stdin.buffer) as file:
            content = file.read(_MAX_FILE_KIB * 1024 + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {given[1:]}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_KIB * 1024:
        raise InvalidInput(f"The {what} is larger than {MAX_PAYLOAD_KIB} KiB, the limit.")
    return parse_input(content, what)


Headers = Annotated[
    list[str] | None, typer.Option(metavar='"NAME: VALUE"', help="With --url. Repeatable.")
]


def header(given: str) -> tuple[str, str]:
    name, colon, value = map(str.strip, given.partition(":"))
    if not (name and colon and value):
        raise InvalidInput('--header takes "NAME: VALUE", as in "Authorization: Bearer TOKEN".')
    return name, value


def assignments(flag: str, given: list[str] | None) -> dict[str, Typed]:
    fields = {}
    for assignment in given or ():
        field, equals, value = assignment.partition("=")
        if not (field and equals):
            raise InvalidInput(
                f"{flag} takes FIELD=VALUE, such as quantity=300, not {assignment!r}."
            )
        fields[field] = Typed(value)
    return fields


def import_from(*folders: Path) -> None:
    """Let `python: module:function` name a module here. Installed packages come first."""
    sys.path += [str(folder.absolute()) for folder in folders]
