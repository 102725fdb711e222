"""Database URLs. Whatever libpq takes is taken, and so are SQLAlchemy's forms."""

import re
from urllib.parse import quote, unquote, unquote_plus, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from oncebox.errors import InvalidInput

_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://")
# SQLAlchemy lets a password hold anything but an @.
_LOGIN = re.compile(r"(?P<user>[^:/?]*)(?::(?P<password>[^@]*))?@")
# To libpq, an @ after the servers is part of the database's name or of a parameter.
_SERVERS_FIRST = re.compile(r"((\[[^]]*\]|[^:/?@,[]*+)(:\d+)?,?+)*+(/[^/?]*)?(\?\w+=.*)?")
_ADVICE = (
    "Write postgresql://USER:PASSWORD@HOST:5432/DATABASE, with an @ in the password as %40, "
    "or libpq's host=HOST user=USER dbname=DATABASE."
)
_DRIVERS_OWN = ("prepared_statement_cache_size", "statement_cache_size", "async_fallback")


def parse_url(url: str) -> dict[str, str]:
    """Returns libpq's parameters. No error quotes the URL, since it may hold a password."""
    url = url.strip()
    try:
        scheme = _SCHEME.match(url)
        parameters = _from_uri(url[scheme.end() :]) if scheme else _from_libpq(url)
    except (psycopg.ProgrammingError, ValueError):
        raise InvalidInput(f"The database URL cannot be read. {_ADVICE}") from None
    ports = parameters.get("port", "").replace(",", "")
    # An unescaped @ would put the rest of the password in the host, and so in error messages.
    if "@" in parameters.get("host", "")[1:] or (ports and not ports.isdecimal()):
        raise InvalidInput(f"The database URL's host or port cannot be read. {_ADVICE}")
    for name in parameters:
        try:
            make_conninfo(**{name: ""})
        except psycopg.ProgrammingError:
            raise InvalidInput(
                f"The database URL has the parameter {name[:40]!r}, which libpq lacks. Remove it."
            ) from None
    return parameters


def render_url(parameters: dict[str, str]) -> str:
    """A URL that libpq and SQLAlchemy both read as these parameters."""
    rest = dict(parameters)
    login = quote(rest.pop("user", ""), safe="")
    if login and "password" in rest:
        login += ":" + quote(rest.pop("password"), safe="")
    place = ""
    if re.fullmatch(r"[\w.-]+", rest.get("host", "")):
        place = ":".join(filter(None, (rest.pop("host"), rest.pop("port", ""))))
    database = quote(rest.pop("dbname", ""), safe="")
    query = "?" + urlencode(rest, quote_via=quote) if rest else ""
    return f"postgresql://{login}{'@' if login else ''}{place}/{database}{query}"


def _from_libpq(text: str) -> dict[str, str]:
    return {name: str(value) for name, value in conninfo_to_dict(text).items()}


def _from_uri(rest: str) -> dict[str, str]:
    login = None if _SERVERS_FIRST.fullmatch(rest) else _LOGIN.match(rest)
    place, _, query = rest[login.end() if login else 0 :].partition("?")
    if "@" in place.partition("/")[0] or (login and "@" in place):
        raise ValueError
    parameters = _from_libpq(f"postgresql://{place.replace(' ', '%20')}")
    for name, value in login.groupdict().items() if login else ():
        if value:
            parameters[name] = unquote(value)
    return parameters | _from_query(query)


def _from_query(query: str) -> dict[str, str]:
    parameters: dict[str, str] = {}
    hosts = []
    for pair in filter(None, query.split("&")):
        name, value = pair.split("=", 1)
        if name == "host":
            hosts.append(unquote(value))
        elif name == "ssl":  # This is asyncpg's and JDBC's name for sslmode.
            parameters["sslmode"] = {"true": "require", "false": "disable"}.get(value, value)
        elif name not in _DRIVERS_OWN:
            # SQLAlchemy writes a space as +, which libpq leaves as it is in a password or a path.
            is_spaced = name in ("options", "application_name") and "%20" not in value
            parameters[unquote(name)] = (unquote_plus if is_spaced else unquote)(value)
    # SQLAlchemy lists several servers as host=a:5432&host=b:5432.
    split = [re.fullmatch(r"([^:]*):(\d+)", host) or (host, host, "") for host in hosts]
    if hosts:
        parameters["host"] = ",".join(each[1] for each in split)
    if any(each[2] for each in split):
        parameters["port"] = ",".join(each[2] for each in split)
    return parameters
