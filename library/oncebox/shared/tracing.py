"""OpenTelemetry spans. They name effects by id, and hold no payload unless that is asked for.

Spans go to the program's own tracer provider if it has set one. Otherwise they are off, unless
the standard variables name an exporter.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Self

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from oncebox.shared.jsontext import dumps
from oncebox.shared.models import Entry, Receipt

_W3C = TraceContextTextMapPropagator()
Run = Mapping[str, Any] | None


def tracer() -> Tracer | None:
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        return _own_tracer()
    return provider.get_tracer("oncebox")


@cache
def _own_tracer() -> Tracer | None:
    """This is not made the global provider, or other libraries would trace URLs and arguments."""
    variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    implied = "otlp" if any(map(os.environ.get, variables)) else "none"
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or implied).lower().split(",")
    if {"otlp", "console"}.isdisjoint(exporters):
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

        provider = TracerProvider()
        for name, exporter in (("otlp", OTLPSpanExporter), ("console", ConsoleSpanExporter)):
            if name in exporters:
                provider.add_span_processor(BatchSpanProcessor(exporter()))
    except ImportError:
        logging.getLogger("oncebox").warning(
            "Tracing is off. To export spans, install opentelemetry-sdk and "
            "opentelemetry-exporter-otlp-proto-http."
        )
        return None
    except Exception as error:  # Effects matter more than their spans.
        logging.getLogger("oncebox").warning(
            "Tracing is off. Correct its OTEL_ variables: %s", error
        )
        return None
    return provider.get_tracer("oncebox")


def stored_context(run: Run) -> Context:
    traceparent = (run or {}).get("traceparent")
    return _W3C.extract({"traceparent": traceparent if isinstance(traceparent, str) else ""})


def traceparent(context: Context | None = None) -> str | None:
    """Returns the W3C header for `context`, which is the current span's by default."""
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, context)
    return carrier.get("traceparent")


def fail(span: Span, error_type: str) -> None:
    """An error's message is left out, since it may quote the payload."""
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


def begin_attempt(
    kind: str, effect_id: int, number: int, tenant: str | None, run: Run
) -> Span | None:
    """Neither this nor `end_attempt` raises: a program's own span processor must not strand an attempt."""
    if (current := tracer()) is None:
        return None
    conversation = (run or {}).get("conversation")
    with suppress(Exception):
        recorded = trace.get_current_span(stored_context(run)).get_span_context()
        return current.start_span(
            f"process {kind}",
            kind=SpanKind.CONSUMER,
            links=[Link(recorded)] if recorded.is_valid else [],
            attributes={
                "messaging.system": "oncebox",
                "messaging.operation.name": "process",
                "messaging.operation.type": "process",
                "messaging.destination.name": kind,
                "messaging.message.id": str(effect_id),
                "oncebox.effect.id": effect_id,
                "oncebox.attempt": number,
                **({"oncebox.tenant": tenant} if tenant else {}),
                **({"gen_ai.conversation.id": conversation} if conversation else {}),
            },
        )
    return None


def end_attempt(span: Span | None, outcome: str) -> None:
    if span is None:
        return
    span.set_attribute("oncebox.outcome", outcome)
    if outcome not in ("confirmed", "accepted"):
        fail(span, outcome)
    with suppress(Exception):
        span.end()


class Recording:
    """An `execute_tool` span for each entry, whose run then names it for the attempts to link to.

    A decision's effects share one run. So for a decision, `run` names a span above theirs.
    """

    def __init__(
        self, entries: list[Entry], decision: str | None = None, run: dict[str, Any] | None = None
    ) -> None:
        self.run = run
        self._spans: list[Span] = []
        self._tools: list[tuple[str, Span]] = []
        if (current := tracer()) is None:
            return
        if decision is not None:
            self._spans.append(current.start_span(f"decide {decision}", _parent(run)))
            self.run = _naming(self._spans[0], run)
        for entry in entries:
            claims = entry.run if decision is None else self.run
            span = current.start_span(
                f"execute_tool {entry.kind}", _parent(claims), attributes=_attributes(entry, claims)
            )
            self._spans.append(span)
            self._tools.append((entry.kind, span))
            if decision is None:
                entry.run = _naming(span, entry.run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for span in self._spans[::-1]:
            if error_type:
                fail(span, error_type.__name__)
            span.end()

    def answered(self, receipts: Sequence[Receipt]) -> None:
        """A repeated decision answers with the first run's effects, which may be other ones."""
        for (kind, span), receipt in zip(self._tools, receipts, strict=False):
            if receipt.kind == kind:
                span.set_attribute("oncebox.effect.id", receipt.id)
                span.set_attribute("oncebox.outcome", receipt.outcome)


def _parent(run: Run) -> Context | None:
    return stored_context(run) if run and run.get("traceparent") else None


def _naming(span: Span, run: dict[str, Any] | None) -> dict[str, Any] | None:
    named = traceparent(trace.set_span_in_context(span))
    return {**(run or {}), "traceparent": named} if named else run


def _attributes(entry: Entry, run: Run) -> dict[str, str]:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": entry.kind,
        "gen_ai.tool.type": "function",
    }
    if entry.tenant:
        attributes["oncebox.tenant"] = entry.tenant
    if run and run.get("id"):
        attributes["oncebox.run.id"] = str(run["id"])
    if run and run.get("conversation"):
        attributes["gen_ai.conversation.id"] = str(run["conversation"])
    capture = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    if capture.lower() in ("true", "span_only", "span_and_event"):
        attributes["gen_ai.tool.call.arguments"] = dumps(entry.payload)
    return attributes
