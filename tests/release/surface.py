"""The public surface of this checkout, as one line for each thing that a user may rely on.

A line that holds " requires " is the other way round: it names something that callers must supply.
"""

import dataclasses
import inspect
import re
import typing
from enum import Enum
from importlib import import_module

import typer
from fastapi.routing import iter_route_contexts
from prometheus_client import REGISTRY
from pydantic import BaseModel

import oncebox
from oncebox_core.catalog.cel import VARIABLES
from oncebox_core.catalog.kind import Kind, Outline
from oncebox_dispatcher import telemetry
from oncebox_service.api import create_app
from oncebox_service.backend import Backend
from oncebox_service.cli import COMMANDS, build
from oncebox_service.console import add_console
from oncebox_service.metrics import OutboxCollector
from oncebox_service.settings import Settings, load_settings
from oncebox_service.testing import ThrowawayOutbox
from tests.support.kinds import http_kind

DOCUMENTED_MODULES = [
    "oncebox",
    "oncebox.client",
    "oncebox.django",
    "oncebox_service.django_testing",
]
MADE_BY_USERS = (
    "Outbox",
    "AsyncOutbox",
    "Client",
    "Intent",
    "Call",
    "NotSent",
    "Refused",
    "Accepted",
)
FOR_CONTRIBUTORS = ("architecture.md", "benchmarks.md", "faults.md")
GRAMMAR = (
    "takes requires repeats defaults awaited answers variadic positional counter gauge histogram"
)
RECORDING_FUNCTIONS = ["record", "record_many", "decide", "decision"]


def surface(box):
    box.apply(charge=http_kind())
    parts = python(), commands(), routes(box), catalog_keys(), sql(box), metric_names(box)
    return sorted({line for part in parts for line in part})


def documented(lines, checkout):
    """The lines whose every name stands in the user docs or the examples of that checkout."""
    files = [checkout / "README.md", *checkout.glob("docs/*.md"), *checkout.glob("examples/**/*.*")]
    texts = (each.read_text(errors="ignore") for each in files if each.name not in FOR_CONTRIBUTORS)
    words = re.findall(r"\w+", " ".join([*texts, GRAMMAR]).lower())
    shown = {re.sub(r"_(total|bucket|sum|count)$", "", word) for word in words} | set(words)
    return [line for line in lines if {*re.findall(r"[A-Za-z_]\w*", line.lower())} <= shown]


def python():
    for module in map(import_module, DOCUMENTED_MODULES):
        for name, value in vars(module).items():
            is_ours = str(getattr(value, "__module__", "")).startswith("oncebox")
            is_here = module is oncebox or f"\n{name} = " in inspect.getsource(module)
            if is_ours and (is_here or value.__module__ == module.__name__) and name[0] != "_":
                yield from _member(f"python {module.__name__}.{name}", value)
    yield from _class("python outbox", ThrowawayOutbox)


def _member(path, value):
    yield path
    if inspect.isroutine(value) and not inspect.isbuiltin(value):
        yield from _signature(path, value)
    elif inspect.isclass(value) and value.__module__.startswith("oncebox"):
        yield from _class(path, value)


def _class(path, cls):
    if issubclass(cls, BaseException):
        yield from (f"{path} is a {base.__name__}" for base in cls.__mro__[1:-3])
    if issubclass(cls, Enum):
        yield from (f"{path}.{each.name} is {each.value}" for each in cls)
        return
    if inspect.isfunction(cls.__init__) and cls.__name__ in MADE_BY_USERS:
        yield from _signature(path, cls.__init__)
    if dataclasses.is_dataclass(cls):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(cls))
    ours = [base for base in cls.__mro__ if base.__module__.startswith("oncebox")]
    for name in {name for base in ours for name in vars(base) if not name.startswith("_")}:
        yield from _member(f"{path}.{name}", getattr(cls, name))


def _signature(path, function):
    if inspect.iscoroutinefunction(function):
        yield f"{path} is awaited"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{path} takes {parameter.kind.description} arguments"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{path} takes {parameter.name} at {place}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{path} takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            yield f"{path} requires {parameter.name}"
        else:
            yield f"{path} defaults {parameter.name} to {parameter.default!r}"


def commands():
    yield from _command("command oncebox", typer.main.get_command(build(COMMANDS)))
    yield from (f"variable ONCEBOX_{name.upper()}" for name in Settings.model_fields)


def _command(path, command):
    yield path
    context = typer.Context(command)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        for name in [f"argument {arguments.index(parameter)}"] if is_argument else parameter.opts:
            yield f"{path} takes {name}"
            if parameter.required:
                yield f"{path} requires {name}"
            if parameter.multiple:
                yield f"{path} repeats {name}"
            usage, _ = parameter.get_help_record(context) or ("", "")
            for choice in re.findall(r"[\w-]+(?=\|)|(?<=\|)[\w-]+", usage):
                yield f"{path} takes {name} {choice}"
    if hasattr(command, "list_commands"):
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name))


def routes(box):
    app = create_app(Backend(box.url), load_settings())
    oidc = {"oidc_client_id": "id", "oidc_client_secret": "secret", "oidc_roles": "staff=viewer"}
    urls = {"oidc_issuer": "https://issuer.example", "public_url": "https://oncebox.example"}
    add_console(app, load_settings(**oidc, **urls))
    for route in iter_route_contexts(app.routes):
        for method in getattr(route, "methods", None) or ["ANY"]:
            yield f"route {method} {route.path}"
    document = app.openapi()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield from _operation(f"api {method.upper()} {path}", operation, document)


def _operation(path, operation, document):
    yield path
    for name in re.findall(r"#/components/schemas/(?!HTTPVal)(\w+)", str(operation["responses"])):
        fields = document["components"]["schemas"][name].get("properties", ())
        yield from (f"{path} answers {field}" for field in fields)
    for parameter in operation.get("parameters", ()):
        yield f"{path} takes {parameter['in']} {parameter['name']}"
        if parameter.get("required"):
            yield f"{path} requires {parameter['in']} {parameter['name']}"
    for content in operation.get("requestBody", {}).get("content", {}).values():
        yield from (
            f"{path} takes field {name}" for name in content["schema"].get("properties", ())
        )
        yield from (
            f"{path} requires field {name}" for name in content["schema"].get("required", ())
        )


def catalog_keys():
    yield from _keys("catalog", Outline)
    yield from _keys("catalog.kinds", Kind)
    yield from (f"expression variable {name}" for name in VARIABLES)


def _keys(path, annotation):
    yield path
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from _keys(f"{path}.{field.alias or name}", field.annotation)
            if field.is_required():
                yield f"{path} requires {field.alias or name}"
    elif typing.get_origin(annotation) is typing.Literal:
        yield from (f"{path} takes {value}" for value in typing.get_args(annotation))
    else:
        for inner in typing.get_args(annotation):
            yield from _keys(path, inner)


def sql(box):
    functions = box.sql(
        """SELECT proname, pg_get_function_result(oid), coalesce(proargnames, '{}'),
                  proargtypes::regtype[]::text[], pronargs - pronargdefaults
           FROM pg_proc WHERE pronamespace = 'oncebox'::regnamespace AND proname = ANY (%s)""",
        RECORDING_FUNCTIONS,
    )
    for name, result, arguments, types, required in functions:
        path = f"sql oncebox.{name}()"
        yield from (path, f"{path} returns {result}")
        for place, (argument, sql_type) in enumerate(zip(arguments, types, strict=True)):
            yield f"{path} takes {argument} {sql_type} at {place}"
        yield from (f"{path} requires {argument}" for argument in arguments[:required])
    columns = box.sql(
        """SELECT attrelid::regclass::text, attname, atttypid::regtype::text, attnum
           FROM pg_attribute WHERE attrelid = ANY (%s::regclass[]) AND attnum > 0""",
        ["oncebox.effects", "oncebox.kinds", "oncebox.receipt", "oncebox.decision_receipt"],
    )
    yield from ("sql {} has {} {} at {}".format(*column) for column in columns)


def metric_names(box):
    telemetry.meter("charge")
    for counter in (telemetry.MESSAGES_SENT, telemetry.MESSAGES_TAKEN):
        counter.labels("charge")
    for family in [*REGISTRY.collect(), *OutboxCollector(box.url).collect()]:
        if family.name.startswith("oncebox_") and not family.name.endswith("_created"):
            yield f"metric {family.name} is a {family.type}"
            for label in {label for sample in family.samples for label in sample.labels}:
                yield f"metric {family.name} has the label {label}"


def breaks(released, current):
    """What a program that was written against `released` would now trip over."""
    released, current = set(released), set(current)
    gone = [f"Gone: {line}" for line in released - current if " requires " not in line]
    demanded = [
        f"New: {line}"
        for line in current - released
        if " requires " in line and line.partition(" requires ")[0] in released
    ]
    return sorted(gone + demanded)
