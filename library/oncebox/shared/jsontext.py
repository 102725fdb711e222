"""JSON that loses no digit."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NoReturn

import msgspec

from oncebox.errors import InvalidInput

_encoder = msgspec.json.Encoder(decimal_format="number")
encode = _encoder.encode


def dumps(value: Any) -> str:
    return encode(value).decode()


def fits_exactly(number: int | float | Decimal) -> bool:
    """Whether the number, made a float and written out, is still the same number."""
    if isinstance(number, float) or (isinstance(number, int) and abs(number) <= 2**53):
        return True
    return Decimal(repr(float(number))) == number


def natural_number(text: str) -> float | Decimal:
    """A float where that is the same number, else a Decimal."""
    number = float(text)
    if repr(number) == text:
        return number
    exact = Decimal(text)
    return number if Decimal(repr(number)) == exact else exact


loads = msgspec.json.Decoder(float_hook=natural_number).decode
loads_exact = msgspec.json.Decoder(float_hook=Decimal).decode


def parse_input(text: str | bytes, what: str) -> Any:
    """Read JSON that a user wrote, keeping its numbers as written."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in pairs:
            if name in fields:
                raise InvalidInput(f"The {what} has the field {name[:80]!r} twice. Keep one.")
            fields[name] = value
        return fields

    def refuse(constant: str) -> NoReturn:
        raise InvalidInput(f"The {what} has {constant}, which JSON cannot hold. Use null.")

    try:
        return json.loads(
            text, parse_float=Decimal, parse_constant=refuse, object_pairs_hook=unambiguous
        )
    except InvalidInput:
        raise
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InvalidInput(f"The {what} is not valid JSON at {where}: {_advice(error)}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"The {what} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InvalidInput(f"The {what} is nested too deeply. Flatten it.") from None
    except (ValueError, ArithmeticError):
        raise InvalidInput(
            f"The {what} has a number beyond the range of a double. Send it as a string."
        ) from None


def shortest(value: Any) -> Any:
    """A number without trailing zeros, so that 500 and 500.0 are written alike."""
    if not isinstance(value, float | Decimal):
        return value
    exact = Decimal(repr(value)) if isinstance(value, float) else value
    return int(exact) if exact == int(exact) else Decimal(f"{exact:f}".rstrip("0"))


def _advice(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if after.startswith("```"):
        return "remove the Markdown fence around it."
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one."
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        return "remove the comma after the last item."
    cause = error.msg if error.doc.strip() else "it is empty"
    return f'{cause}. It should look like {{"name": "text", "amount": 12.5}}.'


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:f}" if isinstance(value, Decimal) else dumps(value)


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    """The fields in which two payloads differ."""
    first, second = loads(dumps([first, second]))  # This makes 19.99 equal Decimal("19.99").
    return {
        name for name in {*first, *second} if not _same(first.get(name, ...), second.get(name, ...))
    }


def _same(first: Any, second: Any) -> bool:
    """Python takes true for 1, and JSON does not."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[n], second[n]) for n in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def brief(value: object, limit: int) -> str:
    text = dumps(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
