"""Names that a catalog gives to things outside it."""

import re

from oncebox.errors import suggest

_METHODS = ("POST", "PUT", "PATCH", "DELETE", "GET")
_TRANSPORT_HEADERS = ("content-length", "transfer-encoding", "connection", "upgrade", "expect")


def _matching(pattern: str, value: str, advice: str) -> str:
    if not re.fullmatch(pattern, value):
        raise ValueError(advice)
    return value


def kind_name(value: str) -> str:
    if value.startswith("oncebox_"):
        raise ValueError(
            "Names that start with oncebox_ are kept for its own tools. Choose another."
        )
    return _matching(
        r"[A-Za-z][A-Za-z0-9_-]{0,63}",
        value,
        "A kind's name is also a tool's name: a letter, then up to 63 letters, digits, _ or -.",
    )


def header_name(value: str) -> str:
    if value.lower() in _TRANSPORT_HEADERS:
        raise ValueError("The transport sets this header. Remove it.")
    return _matching(
        r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", value, "A header's name has letters, digits and hyphens."
    )


def http_method(value: str) -> str:
    if value.upper() not in _METHODS:
        raise ValueError(f"Unknown method. {suggest(value, _METHODS)}")
    return value.upper()


def python_target(value: str) -> str:
    return _matching(r"\w+(\.\w+)*:\w+(\.\w+)*", value, "Write module:function.")


def function_target(value: str) -> str:
    return _matching(r"[^:]+:[^:]+", value, "List the function's module under `include` instead.")


def module_name(value: str) -> str:
    advice = "Write a module's name as `import` takes it, such as app.tools, and not its path."
    return _matching(r"\w+(\.\w+)*(?<!\.py)", value, advice)


def sql_name(value: str) -> str:
    return _matching(
        r'[^".{}]{1,63}', value, "Write the name as it is stored, with no quotes and no template."
    )


def table_name(value: str) -> str:
    *schema, table = value.split(".", 1)
    if schema == ["oncebox"]:
        raise ValueError("An effect cannot write to the outbox's own tables. Name one of yours.")
    return ".".join(map(sql_name, [*schema, table]))


def field_name(value: str) -> str:
    return _matching(
        r"[A-Za-z_][A-Za-z0-9_]*", value, "Use letters, digits and _, so that CEL can name it."
    )


def variable_name(value: str) -> str:
    return _matching(
        r"[A-Za-z_][A-Za-z0-9_]*|file:[^{}]+", value, "Write the name alone, as SHOP for ${SHOP}."
    )


def environment_name(value: str) -> str:
    return _matching(r"[^=\s]+", value, "Write the variable's name alone, as in `PATH: ${PATH}`.")


def server_name(value: str) -> str:
    return _matching(
        r"[A-Za-z][A-Za-z0-9_-]{0,63}",
        value,
        "A server's name is a letter, then up to 63 letters, digits, _ or -.",
    )


def host_pattern(value: str) -> str:
    return _matching(
        r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(:[0-9]{1,5})?",
        value.lower(),
        "Write a host alone, as api.example.com or *.example.com, perhaps with :PORT.",
    )


def webhook_name(value: str) -> str:
    advice = "A webhook's name is part of its address: up to 64 letters, digits, _ or -."
    return _matching(r"[A-Za-z0-9_-]{1,64}", value, advice)
