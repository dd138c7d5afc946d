"""Optional OpenTelemetry traces. Nothing is imported or recorded until `exporting` is entered."""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from serve.errors import FailedPrecondition

Attribute = str | int | float | bool

_tracer: Any = None
_NO_SPAN = nullcontext()


@contextmanager
def exporting(endpoint: str | None) -> Iterator[None]:
    """Send spans to an OTLP/gRPC collector, if one is named, and flush them on the way out."""
    global _tracer
    if endpoint is None:
        yield
        return
    try:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise FailedPrecondition(
            "otlp_endpoint needs OpenTelemetry: install warmserve with its `tracing` extra"
        ) from None
    provider = TracerProvider(resource=Resource.create({"service.name": "warmserve"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=5)))
    _tracer = provider.get_tracer("warmserve")
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


def span(
    name: str, headers: Mapping[str, str] | None = None, /, **attributes: Attribute
) -> AbstractContextManager[object]:
    """A span around a block. It joins the caller's trace if `headers` has a `traceparent`."""
    if _tracer is None:
        return _NO_SPAN
    from opentelemetry.propagate import extract

    # An exception's message may quote a prompt.
    return _tracer.start_as_current_span(
        name,
        extract(headers) if headers else None,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    )


def record_stages(stages: Mapping[str, float], **attributes: Attribute) -> None:
    """Add spans for stages that ran back to back until now, given their lengths in seconds.

    Replicas time their own work and send the figures with their replies. So they run no exporter
    beside the model, and a trace does not depend on the clocks of two machines.
    """
    if _tracer is None:
        return
    start = time.time_ns() - int(sum(stages.values()) * 1e9)
    for name, seconds in stages.items():
        end = start + int(seconds * 1e9)
        _tracer.start_span(name, attributes=attributes, start_time=start).end(end)
        start = end
