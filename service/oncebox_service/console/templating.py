"""The templates, and how they put values into words. Whatever users wrote stays text."""

import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape

from oncebox.states import State
from oncebox_service.console import fields
from oncebox_service.presenting import timeline, words
from oncebox_service.presenting.tenants import troubles

MOST_COUNTED = 1000


def age(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if abs(seconds) >= (length if unit == "minute" else 2 * length):
            return words.counted(int(abs(seconds) // length), unit)
    return "under a minute"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    return (
        f"in {age(seconds)}"
        if seconds < -60
        else "just now"
        if seconds < 60
        else f"{age(seconds)} ago"
    )


@pass_context
def linked(context: Context, reason: str) -> Markup:
    """A reason, with each effect that it names as a link."""
    text = str(escape(fields.visible(reason)))
    link = rf'<a href="{escape(context["root"])}/effects/\1">\g<0></a>'
    return Markup(re.sub(r"\b[Ee]ffect ([0-9]{1,18})\b", link, text))


@pass_context
def url(context: Context, path: str, **query: Any) -> str:
    """The tenant that is chosen stays so, unless the link names its own."""
    given = {
        name: value for name, value in ({"tenant": context.get("tenant")} | query).items() if value
    }
    return str(context["root"]) + (f"{path}?{urlencode(given, doseq=True)}" if given else path)


def _shown(value: Any) -> Any:
    return (
        fields.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    )


templates = Environment(
    loader=PackageLoader("oncebox_service.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {"url": url, "counted": words.counted, "states": list(State)}
templates.filters |= {
    "age": age,
    "ago": ago,
    "amount": lambda number: words.amount(float(number)),
    "capped": lambda count: f"{MOST_COUNTED:,}+" if count >= MOST_COUNTED else f"{count:,}",
    "fields": fields.describe,
    "input_label": lambda name: fields.label(
        " ".join(re.findall(r"\w+", name.removeprefix("field")))
    ),
    "label": fields.label,
    "linked": linked,
    "summary": fields.summary,
    "tell": timeline.tell,
    "tell_stop": timeline.tell_stop,
    "troubles": troubles,
    "utc": lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
    "words": fields.as_words,
    "who": lambda actor: actor.partition(":")[2] or actor,
}
