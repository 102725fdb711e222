"""Header values, for HTTP and mail alike."""

import re

from oncebox_core.catalog.expressions.errors import UnfitValue
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template
from oncebox_dispatcher.outcomes import Hold

_BREAKS_A_HEADER = re.compile("[\0-\x08\n-\x1f\x7f\x85\u2028\u2029]")


def header_value(name: str, template: Template, scope: Scope) -> str:
    value = template.text(scope, lambda given: one_line(name, given)).strip()
    if _BREAKS_A_HEADER.search(value):
        raise Hold(f"The catalog or a variable puts a line break in the {name} header. Remove it.")
    return value


def one_line(name: str, given: str) -> str:
    if _BREAKS_A_HEADER.search(given):
        raise UnfitValue(
            f"The value for the {name} header has a line break or control character. Remove it."
        )
    return given


def key_header_value(name: str, provider_key: str) -> str:
    if provider_key != provider_key.strip():  # Trimming would merge two effects' keys.
        raise UnfitValue(f"The key for the {name} header starts or ends with a space.")
    return one_line(name, provider_key)
