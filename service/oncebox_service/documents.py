"""The JSON that the command line and the API both give."""

from dataclasses import fields
from typing import Any

from oncebox.models import Decision, Effect, HistoryEntry, Receipt


def _fields(model: Receipt | Effect | Decision) -> dict[str, Any]:
    return {field.name: getattr(model, field.name) for field in fields(model)}


def receipt(receipt: Receipt) -> dict[str, Any]:
    derived = {"created": receipt.created, "ok": receipt.ok, "message": receipt.message}
    return _fields(receipt) | derived


def decision(decision: Decision) -> dict[str, Any]:
    return _fields(decision) | {"effects": [receipt(each) for each in decision.effects]}


def effect_with_history(
    effect: Effect, history: list[HistoryEntry], waiting_for: str | None
) -> dict[str, Any]:
    return _fields(effect) | {"waiting_for": waiting_for, "history": history}
