"""Posts spans, and tells an outage from a refusal as the OTLP specification does."""

import asyncio
import gzip
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from agent.model.spans import Span
from agent.model.values import message
from agent.readers.http import Reply, TransportError, fetch, new_session
from agent.runner.health import Health
from agent.runner.writer import CommitError, Writer
from exporters.otlp.encoding import to_request
from exporters.otlp.settings import Receiver

log = logging.getLogger(__name__)

BATCH_SPANS = 512
_RETRYABLE = (429, 502, 503, 504)
_TOO_LARGE = 413
_FIRST_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Outcome:
    fault: str | None = None
    refused: int = 0  # these are gone for good
    retry: bool = False  # nothing was settled
    retry_after: float | None = None
    too_large: bool = False


async def send(session: aiohttp.ClientSession, to: Receiver, spans: Sequence[Span]) -> Outcome:
    headers = {**to.headers, "Content-Type": "application/x-protobuf"}
    if to.gzip:
        headers["Content-Encoding"] = "gzip"
    body = await asyncio.to_thread(_encode, spans, compress=to.gzip)
    try:
        reply = await fetch(
            session, "POST", to.url, headers=headers, body=body, tls=to.tls, seconds=to.timeout
        )
    except TransportError as error:
        return Outcome(str(error), retry=True)
    if 200 <= reply.status < 300:
        return _accepted(reply, len(spans))
    fault = f"the receiver answered {reply.status}"
    if reply.status in _RETRYABLE:
        return Outcome(fault, retry=True, retry_after=reply.retry_after)
    if reply.status == _TOO_LARGE and len(spans) > 1:
        return Outcome(fault, retry=True, too_large=True)
    return Outcome(f"{fault}, so spans are being dropped", refused=len(spans))


def _encode(spans: Sequence[Span], *, compress: bool) -> bytes:
    body = to_request(spans).SerializeToString()
    return gzip.compress(body, compresslevel=1) if compress else body


def _accepted(reply: Reply, sent: int) -> Outcome:
    try:
        partial = ExportTraceServiceResponse.FromString(reply.body).partial_success
    except DecodeError:
        return Outcome()
    if partial.rejected_spans <= 0:
        return Outcome()
    cause = message(partial.error_message) or "it gave no reason"
    return Outcome(f"the receiver refused some spans: {cause}", min(sent, partial.rejected_spans))


async def keep_sending(receiver: Receiver, writer: Writer, health: Health) -> None:
    batch_spans, pause = BATCH_SPANS, _FIRST_RETRY_SECONDS
    async with new_session() as session:
        while True:
            await writer.spans_waiting.wait()
            writer.spans_waiting.clear()
            try:
                spans = await writer.peek_spans(batch_spans)
                if not spans:
                    continue
                outcome = await send(session, receiver, list(spans.values()))
                if not outcome.retry:
                    await writer.settle_spans(list(spans), outcome.refused)
            except CommitError as error:
                outcome = Outcome(str(error), retry=True)
                writer.spans_waiting.set()
            if outcome.too_large:
                batch_spans = len(spans) // 2
                continue
            health.report_part("otlp", outcome.fault)
            if outcome.retry:
                await asyncio.sleep(
                    max(outcome.retry_after or 0.0, random.uniform(pause / 2, pause))
                )
            pause = min(2 * pause, _MAX_RETRY_SECONDS) if outcome.retry else _FIRST_RETRY_SECONDS
            if not writer.snapshot.outbox.pending:
                batch_spans = BATCH_SPANS
