"""Presets are data. `apply` stores a kind with its preset filled in, so a release cannot change it."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from oncebox.errors import suggest
from oncebox_core.catalog.document import read_document
from oncebox_core.catalog.problems import Misplaced, Problem


@cache
def _presets() -> dict[str, dict[str, Any]]:
    presets: dict[str, dict[str, Any]] = read_document(Path(__file__).with_suffix(".yaml")).content
    return presets


def with_preset(definition: Any) -> Any:
    if not isinstance(definition, dict) or "preset" not in definition:
        return definition
    name = str(definition["preset"])
    if name not in _presets():
        raise Misplaced([Problem(("preset",), f"Unknown preset. {suggest(name, _presets())}")])
    preset = _for_url(_presets()[name], definition.get("http"), "accepted" in definition)
    merged = preset | definition
    if isinstance(repeat := definition.get("repeat"), dict) and isinstance(preset["repeat"], dict):
        merged["repeat"] = preset["repeat"] | repeat
    if isinstance(accepted := definition.get("accepted"), dict):
        merged["accepted"] = _presets()[name].get("accepted", {}) | accepted
    if isinstance(http := definition.get("http"), dict) and "http" in preset:
        # The preset's body is for a request that has one, and for which the kind gives none of its own.
        has_none = "json" in http or str(http.get("method")).upper() in ("GET", "DELETE")
        usual = {
            key: each for key, each in preset["http"].items() if not (has_none and key == "form")
        }
        merged["http"] = usual | http
        if isinstance(http.get("replies"), list):
            merged["http"]["replies"] = http["replies"] + preset["http"].get("replies", [])
    return merged


def _for_url(preset: dict[str, Any], http: Any, takes_reports: bool) -> dict[str, Any]:
    """Leaves out each rule whose `unless_url` matches, as "canceled" is no failure of a cancel."""
    preset = {key: value for key, value in preset.items() if key != "accepted"}
    if "replies" not in preset.get("http", {}):
        return preset
    url = str(http.get("url", "")) if isinstance(http, dict) else ""
    replies = [
        {"when": rule["when"], "then": rule["then"]}
        for rule in preset["http"]["replies"]
        if not ("unless_url" in rule and re.search(rule["unless_url"], url))
        and (takes_reports or rule["then"] != "accepted")
    ]
    return preset | {"http": preset["http"] | {"replies": replies}}
