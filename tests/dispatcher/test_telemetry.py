"""Spans are read where they arrive: at an OTLP endpoint."""

import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.api import Api, post
from tests.support.http_provider import HttpProvider, answer
from tests.support.kinds import charge_kind

AGENT = """
import oncebox
outbox = oncebox.Outbox()
with outbox.engine.begin() as connection:
    for _ in range(2):
        outbox.record(connection, "charge", "ORD-SECRET", {"amount": 5, "customer": "Private Name"},
                      run={"conversation": "T-1"})
    outbox.decide(connection, "ORD-2", [oncebox.Intent("charge", {"amount": 7})], "triage")
    try:
        outbox.record(connection, "charge", "ORD-3", {"amount": "Private Name"})
    except oncebox.InvalidPayload:
        pass
"""
OWN_PROVIDER = """
from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter("URL/v1/traces")))
run = provider.get_tracer("agent").start_span("invoke_agent triage")
context.attach(trace.set_span_in_context(run))
"""


@pytest.fixture
def collector():
    with HttpProvider() as collector:
        collector.default = answer(body=b"")
        yield collector


def spans(collector, name):
    batches = [ExportTraceServiceRequest.FromString(each.body) for each in collector.requests]
    scopes = [scope for batch in batches for r in batch.resource_spans for scope in r.scope_spans]
    found = [span for scope in scopes for span in scope.spans if span.name == name]
    return sorted(found, key=lambda span: span.start_time_unix_nano)


def attributes(span):
    return {each.key: each.value.string_value or each.value.int_value for each in span.attributes}


@pytest.fixture
def run_agent(box, provider, monkeypatch):
    box.apply(charge=charge_kind())
    monkeypatch.setenv("ONCEBOX_DATABASE_URL", box.url)
    return lambda code=AGENT: subprocess.run([sys.executable, "-c", code], check=True)


def test_each_attempt_links_to_its_tool_call(box, provider, collector, run_agent, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    run_agent()
    provider.then(answer(429), answer(429))
    dispatcher = box.spawn_dispatcher()
    assert box.comes_to_rest() == {"done": 2}
    assert dispatcher.stop() == 0

    first, repeat, decided, refused = spans(collector, "execute_tool charge")
    assert attributes(first) == {
        "gen_ai.conversation.id": "T-1",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "charge",
        "gen_ai.tool.type": "function",
        "oncebox.effect.id": 1,
        "oncebox.outcome": "created",
    }
    assert attributes(repeat)["oncebox.outcome"] == "duplicate"
    assert attributes(refused)["error.type"] == "InvalidPayload"
    (decision,) = spans(collector, "decide triage")
    assert decided.parent_span_id == decision.span_id
    attempts = spans(collector, "process charge")
    assert len(attempts) == len(provider.requests) == 4
    assert {attributes(each).get("gen_ai.conversation.id") for each in attempts} == {"T-1", None}
    for attempt in attempts:
        origin = first if attributes(attempt)["oncebox.effect.id"] == 1 else decision
        assert [(k.trace_id, k.span_id) for k in attempt.links] == [
            (origin.trace_id, origin.span_id)
        ]
    assert sorted(attributes(each)["oncebox.outcome"] for each in attempts) == [
        *["confirmed"] * 2,
        *["not_sent"] * 2,
    ]
    sent = b"".join(each.body for each in collector.requests)
    assert (b"Private Name" in sent, b"ORD-SECRET" in sent) == (False, False)


def test_a_programs_own_provider_is_used_and_arguments_are_opt_in(
    collector, run_agent, monkeypatch
):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    run_agent(OWN_PROVIDER.replace("URL", collector.url) + AGENT + "run.end()")
    (run,), tool = (
        spans(collector, "invoke_agent triage"),
        spans(collector, "execute_tool charge")[0],
    )
    assert tool.parent_span_id == run.span_id
    assert "Private Name" in attributes(tool)["gen_ai.tool.call.arguments"]


def test_the_api_continues_its_callers_trace(box, provider, collector):
    box.apply(charge=charge_kind())
    server = box.spawn("serve", "--port", 0, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    url = server.await_log('"serving"').log.split('"url": "')[1].split('"')[0]
    post(Api(box, url).client("agent"), traceparent=f"00-{'a' * 32}-{'b' * 16}-01")
    assert server.stop() == 0
    (span,) = spans(collector, "execute_tool charge")
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == ("a" * 32, "b" * 16)
    assert span.span_id.hex() in box.get(1).run["traceparent"]


@pytest.mark.parametrize(
    "variables", [{}, {"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}]
)
def test_it_is_off_until_configured(box, collector, run_agent, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    run_agent()
    assert (collector.requests, box.get(1).run) == ([], {"conversation": "T-1"})


def test_a_bad_variable_costs_only_the_spans(box, provider, collector, run_agent, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "256")
    run_agent()
    dispatcher = box.spawn("dispatch", "--until-idle")
    assert (dispatcher.wait(), len(provider.effects)) == (0, 2)
    assert "Tracing is off" in dispatcher.log


GUARDED = """
import oncebox
pay = oncebox.guard(lambda name: "Error: no" if name else "Paid", name="pay")
with oncebox.Outbox().tools("M-1"):
    pay("Private Name"), pay("")
"""


def test_a_guarded_call_has_the_same_spans(collector, run_agent, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    run_agent(GUARDED)
    calls, attempts = spans(collector, "execute_tool pay"), spans(collector, "process pay")
    assert [each.links[0].span_id for each in attempts] == [each.span_id for each in calls]
    assert [attributes(each)["oncebox.outcome"] for each in attempts] == ["errored", "confirmed"]
    assert not any(b"Private" in each.body for each in collector.requests)
