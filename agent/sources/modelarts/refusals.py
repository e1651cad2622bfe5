"""Reads the service's refusals, and counts a credential's 401s so that we never get it locked.

Five bad signatures in a row lock a key for five minutes, for all of its users. The service's own
message is never kept, since it can repeat the access key.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import astuple

from msgspec import Struct, json

from agent.collect.plugin.collectors import FormatError, Poll, PollContext, PollError
from agent.collect.plugin.cursors import decoded, encoded
from agent.model import values
from agent.model.observations import Batch
from agent.model.values import brief_duration
from agent.readers.jsontext import parse_json
from agent.sources.modelarts.credentials import Key, Token

_CODE = re.compile(r"(?:APIGW?|ModelArts|IAM|Common)\.\d{1,10}")
_MEANINGS = {
    "APIGW.0301": "the credential was not accepted",
    "APIGW.0303": "the signature was not accepted; check the key and this machine's clock",
    "APIGW.0307": "the token has expired",
    "APIGW.0308": "too many requests",
    "ModelArts.2775": "no such job",
}

_CURSOR = "modelarts:refusals"
_PAUSES = (360.0, 1800.0, 7200.0)  # between the only four tries that one key gets
_FIX = "Renew the credential, and check this machine's clock."


class HoldError(PollError):
    """No collector of the source may send anything for `retry_after` seconds."""


class ApiError(PollError):
    def __init__(self, status: int, body: bytes) -> None:
        code = ""
        with suppress(FormatError):
            reply = values.mapping(parse_json(body[:65536]))
            code = str(reply.get("error_code") or reply.get("errorCode") or reply.get("code"))
        code = code if _CODE.fullmatch(code) else ""
        meaning = f": {_MEANINGS[code]}" if code in _MEANINGS else ""
        super().__init__(f"HTTP {status} {code}".strip() + meaning)
        self.throttled = status == 429 or code == "APIGW.0308"
        self.unauthenticated = status == 401
        self.no_such_job = code == "ModelArts.2775"
        # The region lacks the route, or the user the right.
        self.not_offered = status in (403, 404, 405, 501) and not self.no_such_job


class _Count(Struct, frozen=True):
    credential: str  # a digest
    refusals: int
    last_at: float
    cause: str


class Refusals:
    def __init__(self, retry_key: int) -> None:
        self._retry_key = retry_key
        self._count: _Count | None = None
        self._loaded = False

    def saved_by(self, poll: Poll) -> Poll:
        """Make a poll commit the count, whether it succeeds or fails."""

        async def poll_and_save(context: PollContext) -> Batch:
            saved = context.cursors.get(_CURSOR)
            if not self._loaded:
                self._count = decoded(saved, _Count, json.Decoder(_Count).decode)
                self._loaded = True
            try:
                batch = await poll(context)
            except PollError as error:
                error.cursors |= self._changes(saved)
                raise
            batch.cursors |= self._changes(saved)
            return batch

        return poll_and_save

    def hold(self, credential: Key | Token, now: float) -> HoldError | None:
        """Give the reason why this credential may not be tried now, if there is one."""
        count = self._count_of(credential)
        if count is None:
            return None
        if count.refusals > len(_PAUSES):
            return HoldError(
                "HTTP 401 four times in a row, and a fifth could lock the key: replace the key, "
                f"or mend the cause and set `retry_key = {self._retry_key + 1}`"
            )
        pause = _PAUSES[count.refusals - 1]
        if (left := pause - abs(now - count.last_at)) <= 0:  # the clock may have been set back
            return None
        why = f"{count.cause}; all requests pause for {brief_duration(pause)}"
        return HoldError(why, fix=_FIX, retry_after=left)

    def add(self, credential: Key | Token, cause: str, now: float) -> None:
        # A token cannot be locked, so it stays at the first pause.
        before = self._count_of(credential) if isinstance(credential, Key) else None
        refusals = before.refusals + 1 if before else 1
        self._count = _Count(self._digest(credential), refusals, now, cause)

    def clear(self) -> None:
        self._count = None

    def _count_of(self, credential: Key | Token) -> _Count | None:
        count = self._count
        return count if count and count.credential == self._digest(credential) else None

    def _digest(self, credential: Key | Token) -> str:
        return hashlib.sha256(json.encode([self._retry_key, *astuple(credential)])).hexdigest()[:16]

    def _changes(self, saved: bytes | None) -> dict[str, bytes | None]:
        value = encoded(self._count) if self._count else None
        return {} if value == saved else {_CURSOR: value}
