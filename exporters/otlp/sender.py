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
_MAX_SURPRISES = 3  # unexpected errors in a row, after which a batch is dropped


@dataclass(frozen=True, slots=True)
class Outcome:
    fault: str | None = None
    refused: int = 0  # these are gone for good
    retry: bool = False  # nothing was settled
    retry_after: float | None = None
    too_large: bool = False
    unexpected: bool = False


async def send(session: aiohttp.ClientSession, to: Receiver, spans: Sequence[Span]) -> Outcome:
    """Make one attempt. Whatever goes wrong is in the outcome."""
    try:
        body, left_out = await asyncio.to_thread(_encode, spans, compress=to.gzip)
        if not left_out:
            return await _post(session, to, body, len(spans))
        sent = len(spans) - left_out
        outcome = await _post(session, to, body, sent) if sent else Outcome()
    except Exception as error:  # noqa: BLE001
        # The error's own text can quote the headers.
        return Outcome(f"sending failed: {type(error).__name__}", retry=True, unexpected=True)
    if outcome.retry:
        return outcome
    fault = outcome.fault or "some spans could not be encoded, and were dropped"
    return Outcome(fault, outcome.refused + left_out)


async def _post(session: aiohttp.ClientSession, to: Receiver, body: bytes, sent: int) -> Outcome:
    headers = {**to.headers, "Content-Type": "application/x-protobuf"}
    if to.gzip:
        headers["Content-Encoding"] = "gzip"
    try:
        reply = await fetch(
            session, "POST", to.url, headers=headers, body=body, tls=to.tls, seconds=to.timeout
        )
    except TransportError as error:
        return Outcome(str(error), retry=True)
    if 200 <= reply.status < 300:
        return _accepted(reply, sent)
    fault = f"the receiver answered {reply.status}"
    if reply.status in _RETRYABLE:
        return Outcome(fault, retry=True, retry_after=reply.retry_after)
    if reply.status == _TOO_LARGE and sent > 1:
        return Outcome(fault, retry=True, too_large=True)
    return Outcome(f"{fault}, so spans are being dropped", refused=sent)


def _encode(spans: Sequence[Span], *, compress: bool) -> tuple[bytes, int]:
    """Give the body, and how many spans it leaves out because they cannot be encoded."""
    body, left_out = _serialized(spans), 0
    if body is None:
        good = [span for span in spans if _serialized([span]) is not None]
        body, left_out = to_request(good).SerializeToString(), len(spans) - len(good)
    return gzip.compress(body, compresslevel=1) if compress else body, left_out


def _serialized(spans: Sequence[Span]) -> bytes | None:
    try:
        return to_request(spans).SerializeToString()
    except Exception:
        log.debug("cannot encode %d spans", len(spans), exc_info=True)
        return None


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
    batch_spans, pause, surprises = BATCH_SPANS, _FIRST_RETRY_SECONDS, 0
    async with new_session() as session:
        while True:
            await writer.spans_waiting.wait()
            writer.spans_waiting.clear()
            try:
                spans = await writer.peek_spans(batch_spans)
            except CommitError:  # the writer has reported it
                writer.spans_waiting.set()
                await asyncio.sleep(_FIRST_RETRY_SECONDS)
                continue
            if not spans:
                await _settle(writer, [], 0)  # publishes the count of any damaged spans
                continue
            outcome = await send(session, receiver, list(spans.values()))
            surprises = surprises + 1 if outcome.unexpected else 0
            if surprises == _MAX_SURPRISES:
                surprises = 0
                outcome = Outcome(f"{outcome.fault}, so spans are being dropped", len(spans))
            await _settle(writer, [] if outcome.retry else list(spans), outcome.refused)
            if outcome.too_large:
                batch_spans = len(spans) // 2
                continue
            health.report_part("otlp", outcome.fault)
            if outcome.retry:
                await asyncio.sleep(
                    max(outcome.retry_after or 0.0, random.uniform(pause / 2, pause))
                )
            pause = min(2 * pause, _MAX_RETRY_SECONDS) if outcome.retry else _FIRST_RETRY_SECONDS
            # One huge span must not leave the rest of a backlog to go one at a time.
            if outcome.refused or not writer.snapshot.outbox.pending:
                batch_spans = BATCH_SPANS


async def _settle(writer: Writer, row_ids: Sequence[int], dropped: int) -> None:
    """Wait for a state that cannot be written, since an answered batch must not be sent again."""
    while True:
        try:
            await writer.settle_spans(row_ids, dropped)
        except CommitError:
            await asyncio.sleep(_FIRST_RETRY_SECONDS)
        else:
            return
