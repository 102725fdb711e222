"""What a model is shown of a kind, and the fields that are fixed before it runs."""

import copy
import re
import warnings
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import cached_property
from typing import Any

from oncebox._jsontext import as_text, shortest
from oncebox._limits import MAX_NAME_CHARACTERS, checked_json
from oncebox._model_schemas import model_schema
from oncebox._payload_schema import PayloadSchema, describe_faults
from oncebox._tenants import forbidden_tenant
from oncebox._tool_arguments import read_arguments
from oncebox.errors import (
    Forbidden,
    InvalidInput,
    InvalidPayload,
    OnceboxError,
    UnknownKind,
    suggest,
)
from oncebox.models import KindInfo

_NUMBERED = re.compile(r"#[0-9]+\Z")


class BoundKind:
    """A kind with the caller's values for its bound fields."""

    def __init__(self, kind: KindInfo, bound: Mapping[str, Any]) -> None:
        """`bound` names a field of every kind that lists it as bound, or one as `kind.field`."""
        self.kind = kind
        self.schema = PayloadSchema(kind.schema)
        prefix = f"{kind.name}."
        given = {name: value for name, value in bound.items() if name in kind.bound}
        given |= {n.removeprefix(prefix): v for n, v in bound.items() if n.startswith(prefix)}
        for name in kind.bound:
            if bound.get(name, given.get(name)) != given.get(name):
                raise InvalidInput(
                    f"{name} and {prefix}{name} are bound to different values. Keep one."
                )
        self.values = {name: self.schema.read(name, value) for name, value in given.items()}
        self.hidden = {*kind.bound, *self.values}
        self.missing = [n for n in kind.bound if n in self.schema.shape.required - given.keys()]

    @property
    def description(self) -> str:
        return self.kind.description or f"{self.kind.name.replace('_', ' ').capitalize()}."

    @property
    def fixed_by_caller(self) -> list[str]:
        """The fields that are bound only here, and not in the catalog, each as KIND.FIELD."""
        return [f"{self.kind.name}.{name}" for name in self.values if name not in self.kind.bound]

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The kind's schema as a model gets it, without the bound fields."""
        return copy.deepcopy(model_schema(self.kind.schema, self.hidden))

    def payload(self, arguments: object, event_key: str) -> dict[str, Any]:
        """The model's arguments with the bound fields. Raises what the model can put right."""
        return self.keyable(self.with_bound(checked_json("payload", arguments)), event_key)

    def with_bound(self, arguments: dict[str, Any]) -> dict[str, Any]:
        given = read_arguments(arguments, self.schema.shape)
        self._refuse(sorted(self.hidden & given.keys()), "is set for you, so leave it out")
        return given | self.values

    def keyable(self, fields: dict[str, Any], event_key: str) -> dict[str, Any]:
        """The payload as JSON, if its `one_per` fields can be made part of the key."""
        payload = checked_json("payload", fields)
        key = "/".join([event_key, *self.identity(payload)])
        if self.kind.several and _NUMBERED.search(key):
            self._refuse(self.kind.one_per[-1:], "must not end in # and a number")
        if len(key) + len(self._last_suffix) > MAX_NAME_CHARACTERS:
            self._refuse(self.kind.one_per, "is too long")
        return payload

    def without_bound(self, stands: dict[str, Any] | None) -> dict[str, Any] | None:
        """What a model may be told of the version that stands."""
        if not stands or not stands.get("payload"):
            return stands
        return stands | {
            "payload": {n: v for n, v in stands["payload"].items() if n not in self.hidden}
        }

    def require_fit_key(self, event_key: str) -> None:
        is_too_long = len(event_key) + len(self._last_suffix) > MAX_NAME_CHARACTERS
        if self.kind.several and (_NUMBERED.search(event_key) or is_too_long):
            raise InvalidInput(
                f"{self.kind.name} has `several`, and adds #2 and so on to the key. So the key must "
                "leave room for that, and not end in # and a number itself. Write it otherwise."
            )

    @property
    def _last_suffix(self) -> str:
        return f"#{self.kind.several}" if self.kind.several else ""

    def _refuse(self, names: Iterable[str], fault: str) -> None:
        if faults := dict.fromkeys(names, fault):
            raise InvalidPayload(describe_faults(self.kind.name, faults), faults)

    def identity(self, payload: Mapping[str, Any]) -> list[str]:
        """What `one_per` adds to the key, as the SQL function will write it."""
        plain = str | int | float | Decimal
        unfit = [name for name in self.kind.one_per if not isinstance(payload.get(name), plain)]
        self._refuse(unfit, "is required, as a string or a number")
        texts = (as_text(shortest(payload[name])) for name in self.kind.one_per)
        return [text.replace("%", "%25").replace("/", "%2F") for text in texts]

    def require_values(self) -> None:
        """A fault here is the integrator's, so it is raised before any model runs."""
        if self.missing:
            raise InvalidInput(
                f"{self.kind.name} needs the bound field {self.missing[0]}. Supply it from your code."
            )
        faults = self.schema.faults(checked_json("bound", self.values), limit=1000)
        if own := {
            name: fault for name, fault in faults.items() if name.split(".")[0] in self.values
        }:
            raise InvalidInput(f"A bound value is wrong. {describe_faults(self.kind.name, own)}")


def bind(
    kinds: list[KindInfo],
    bound: Mapping[str, Any] | None,
    only: Iterable[str] | None,
    tenant: str | None = None,
) -> list[BoundKind]:
    """Without `only`, a kind whose bound fields were not given is left out, with a warning."""
    bound = bound or {}
    by_name = {kind.name: BoundKind(kind, bound) for kind in kinds}
    require_bindable(by_name.values(), bound)
    # A tenant's block may call a kind that has no tenants, if its caller is not limited to tenants.
    shared = [kind for kind in kinds if tenant and not kind.per_tenant]
    if only is None:
        usable = {kind.name for kind in (*of_tenant(kinds, tenant), *shared)}
        fitting = [kind.name for kind in kinds if kind.name in usable and not kind.is_follow_up]
        names = [name for name in fitting if not by_name[name].missing] or fitting
        if left_out := [f"{n} ({by_name[n].missing[0]})" for n in fitting if n not in names]:
            message = f"No tool for {', '.join(left_out)}: give that bound field, or pass kinds=."
            warnings.warn(message, stacklevel=4)
    else:
        names = [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in by_name:
            raise UnknownKind(f"You may record no kind named {name}. {suggest(name, by_name)}")
        of_tenant([by_name[name].kind], None if by_name[name].kind in shared else tenant)
        by_name[name].require_values()
    return [by_name[name] for name in names]


def of_tenant(kinds: list[KindInfo], tenant: str | None) -> list[KindInfo]:
    """The kinds that can be recorded for this tenant, or for none. If none can, it says why."""
    misfits = {kind.name: _tenant_misfit(kind, tenant) for kind in kinds}
    if kinds and all(misfits.values()):
        raise max(filter(None, misfits.values()), key=lambda error: isinstance(error, Forbidden))
    return [kind for kind in kinds if misfits[kind.name] is None]


def _tenant_misfit(kind: KindInfo, tenant: str | None) -> OnceboxError | None:
    if tenant is None:
        if kind.per_tenant and len(kind.tenants or ()) != 1:
            return InvalidInput(
                f"{kind.name} is a per_tenant kind, so say whose this is: "
                "pass tenant=, --tenant or the header X-Oncebox-Tenant."
            )
    elif not kind.per_tenant:
        return InvalidInput(
            f"{kind.name} is not a per_tenant kind, so it takes no tenant. Leave the tenant out."
        )
    elif kind.tenants is not None and tenant not in kind.tenants:
        return forbidden_tenant(tenant, kind.tenants)
    return None


def require_bindable(kinds: Iterable[BoundKind], bound: Mapping[str, Any]) -> None:
    """A misspelt name would leave the field to the model."""
    plain: set[str] = set()
    qualified: set[str] = set()
    for each in kinds:
        plain.update(each.kind.bound)
        qualified.update(f"{each.kind.name}.{field}" for field in each.schema.shape.fields)
    for name in bound.keys() - plain - qualified:
        raise InvalidInput(
            f"No kind lists {name} under `bound`. {suggest(name, sorted(plain))} "
            "To fix any other field, name it as KIND.FIELD."
        )
