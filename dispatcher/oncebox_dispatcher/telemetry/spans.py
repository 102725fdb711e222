"""A span for each attempt, linked to the one in which its effect was recorded."""

from contextlib import suppress

from opentelemetry import trace
from opentelemetry.trace import Link, Span, SpanKind, Tracer

from oncebox import _tracing
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outcomes import Confirmed, Outcome


def begin(attempt: Attempt) -> Span | None:
    """Neither this nor `end` raises: a program's own span processor must not strand an attempt."""
    if tracer := _tracing.tracer():
        with suppress(Exception):
            return _start(tracer, attempt)
    return None


def _start(tracer: Tracer, attempt: Attempt) -> Span:
    job, conversation = attempt.job, (attempt.job.run or {}).get("conversation")
    recorded = trace.get_current_span(_tracing.stored_context(job.run)).get_span_context()
    return tracer.start_span(
        f"process {job.kind}",
        kind=SpanKind.CONSUMER,
        links=[Link(recorded)] if recorded.is_valid else [],
        attributes={
            "messaging.system": "oncebox",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            "messaging.destination.name": job.kind,
            "messaging.message.id": str(job.id),
            "oncebox.effect.id": job.id,
            "oncebox.attempt": attempt.number,
            **({"oncebox.tenant": job.tenant} if job.tenant else {}),
            **({"gen_ai.conversation.id": conversation} if conversation else {}),
        },
    )


def end(span: Span, outcome: Outcome) -> None:
    span.set_attribute("oncebox.outcome", outcome.event)
    if not isinstance(outcome, Confirmed):
        _tracing.fail(span, outcome.event)
    with suppress(Exception):
        span.end()
