"""What `check` demands of facts, policy, budgets and notifications."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from oncebox.errors import suggest
from oncebox_core.catalog.check.senders import endpoint_problems, host_problems
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.gate import Asking, Source
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.model.walking import walk
from oncebox_core.catalog.problems import Problem
from oncebox_core.people import person

SQL_PARAMETER = re.compile(r"""'[^']*'|"[^"]*"|--.*|(?<![:\w]):([A-Za-z_]\w*)""")
DEFAULT_NOTIFICATION_FIELDS = ("effect_id", "kind", "key", "state", "reason", "result")


def gate_problems(kind: Kind) -> Iterator[Problem]:
    for name, source in kind.facts.items():
        yield from (problem.under("facts", name) for problem in source_problems(source))
    if kind.lookup:
        yield from (problem.under("lookup") for problem in source_problems(kind.lookup))
    if kind.lookup and kind.lookup.http and kind.lookup.found is None:
        message = "Without `found`, any answer that is not empty counts as the effect. Add it."
        yield Problem(("lookup",), message)
    for key in ("policy", "budgets"):
        names = [entry.name for entry in getattr(kind, key) or []]
        for place, name in enumerate(names):
            if name in names[:place]:
                yield Problem((key, place, "name"), f"{name} is used twice. Rename one.")
    for place, rule in enumerate(kind.policy or []):
        if rule.when is None and rule is not (kind.policy or [])[-1]:
            yield Problem(("policy", place), "Without `when` it always matches, so put it last.")
        if rule.then != "review" and rule.model_fields_set & {
            "approvals",
            "approvers",
            "approvers_from",
            "ask",
            "delegates",
        }:
            yield Problem(("policy", place, "then"), "Only a review has approvers. Write review.")
        if rule.approvers and rule.approvers_from:
            yield Problem(("policy", place, "approvers_from"), "Keep this or approvers, not both.")
        for key in ("ask", "delegates"):
            if getattr(rule, key) and not (rule.approvers or rule.approvers_from):
                fault = "This is only for approvers whom the rule names. Add approvers."
                yield Problem(("policy", place, key), fault)
        if rule.approvers and len(set(map(person, rule.approvers))) < rule.approvals:
            yield Problem(("policy", place, "approvers"), "Name as many as must approve, or more.")


def source_problems(source: Source) -> Iterator[Problem]:
    if sum(way is not None for way in (source.sql, source.http, source.mcp, source.python)) != 1:
        yield Problem((), "This needs exactly one of: sql, http, mcp, python.")
    for key in source.model_fields_set & {"database", "many"} if source.sql is None else ():
        yield Problem((key,), "This goes with sql. Remove it.")
    if source.http:
        yield from (problem.under("http") for problem in endpoint_problems(source.http))
        if source.params:
            yield Problem(("params",), "An http request takes its values in url and query.")
    if source.mcp and source.params:
        yield Problem(("params",), "A tool takes its values in mcp.arguments.")
    if source.database:
        yield from host_problems(("database",), source.database)
    if source.sql is not None:
        params = source.params or {}
        if "{{" in source.sql or "${" in source.sql:
            yield Problem(("sql",), "SQL is never a template. Write :name, and give it in params.")
        for name in sorted(set(filter(None, SQL_PARAMETER.findall(source.sql))) - params.keys()):
            yield Problem(("sql",), f"params has no {name}. {suggest(name, params)}")


def catalog_problems(kinds: Mapping[str, Kind], names: Iterable[str]) -> Iterator[Problem]:
    """What only the kinds together can get wrong. `names` includes kinds that did not parse."""
    budgets: dict[str, tuple[str, Any]] = {}
    for name, kind in kinds.items():
        for place, budget in enumerate(kind.budgets):
            limit = budget.limit if isinstance(budget.limit, float) else budget.limit.source
            terms = (limit, budget.period, budget.per is None, budget.amount is None)
            first, first_terms = budgets.setdefault(budget.name, (name, terms))
            if terms != first_terms:
                fault = f"{first} shares this budget, on other terms. Make them the same."
                yield Problem((name, "budgets", place), fault)
        for place, notification in enumerate(kind.notify):
            found = record_problems(notification.kind, notification.payload, kinds, names)
            yield from (problem.under(name, "notify", place) for problem in found)
        for place, asking in kind.askings.items():
            found = _asking_problems(asking, kinds, names)
            yield from (problem.under(name, "policy", place, "ask") for problem in found)
        if kind.undo:
            found = record_problems(kind.undo.kind, kind.undo.payload, kinds, names)
            yield from (problem.under(name, "undo") for problem in found)
        for place, earlier in enumerate(kind.after):
            if earlier not in names:
                yield Problem(
                    (name, "after", place), f"There is no kind {earlier}. {suggest(earlier, names)}"
                )
    yield from _shared_provider_keys(kinds)
    yield from cycles(kinds, "after", lambda kind: kind.after)
    yield from cycles(
        kinds,
        "notify",
        lambda kind: (
            [each.kind for each in kind.notify] + [each.kind for each in kind.askings.values()]
        ),
    )


def _shared_provider_keys(kinds: Mapping[str, Kind]) -> Iterator[Problem]:
    first: dict[tuple[str, str], str] = {}
    for name, kind in kinds.items():
        key = kind.keyed and kind.keyed.key_value
        if key and not any("kind" in each.roots for each in key.expressions):
            provider = re.split(r"(?<![:/])/", kind.http.url.source)[0] if kind.http else ""
            if (other := first.setdefault((provider, key.source), name)) != name:
                fault = f"{other} would send the same provider key. Include {{{{ kind }}}}."
                yield Problem((name, "repeat", "key_value"), fault)


def _asking_problems(
    asking: Asking, kinds: Mapping[str, Kind], names: Iterable[str]
) -> Iterator[Problem]:
    yield from record_problems(asking.kind, asking.payload, kinds, names)
    if asking.payload is None:
        yield Problem(("payload",), "This must be a mapping.")
    if asking.kind in kinds and kinds[asking.kind].sql:
        yield Problem(("kind",), f"{asking.kind} would store each link in a table. Use another.")
    for place, found in walk(asking.payload):
        expressions = found.expressions if isinstance(found, Template) else []
        if any("link" in each.roots and each.source != "link" for each in expressions):
            fault = "The link is filled in only when sending. Write {{ link }} alone, with text around it."
            yield Problem(("payload", *place), fault)


def record_problems(
    target: str, payload: Any, kinds: Mapping[str, Kind], names: Iterable[str]
) -> Iterator[Problem]:
    """Checks a section that records an effect of another kind."""
    if target not in names:
        yield Problem(("kind",), f"There is no kind {target}. {suggest(target, names)}")
    if target in kinds and kinds[target].after:
        fault = f"{target} has `after`, and would wait for ever: this records it as an event of its own."
        yield Problem(("kind",), fault)
    if not (payload is None or isinstance(payload, dict) or getattr(payload, "only", None)):
        yield Problem(("payload",), "This must be a mapping.")
    elif target in kinds and (payload is None or isinstance(payload, dict)):
        shape = kinds[target].payload.shape
        given = set(DEFAULT_NOTIFICATION_FIELDS if payload is None else payload)
        for field in sorted(shape.required - given):
            yield Problem(("payload",), f"{target} requires {field}. Give it in payload.")
        if shape.names_every_field:
            for field in sorted(given - shape.fields.keys() - shape.required):
                fault = f"{target} has no field {field}. {suggest(field, shape.fields)}"
                yield Problem(("payload", field), fault)


def cycles(
    kinds: Mapping[str, Kind], key: str, leads_to: Callable[[Kind], list[str]]
) -> Iterator[Problem]:
    try:
        TopologicalSorter({name: leads_to(kind) for name, kind in kinds.items()}).prepare()
    except CycleError as error:
        loop = error.args[1][::-1]
        yield Problem((loop[0], key), f"This goes in a circle: {' -> '.join(loop)}. Break it.")
