"""Turns a log's wall-clock times, which name no zone, into instants."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from msgspec import Struct

# Every zone's offset is a multiple of a quarter of an hour, so a rough comparison gives it exactly.
_OFFSET_GRAIN = 900
_WIDEST_OFFSET = 14 * 3600
_SUBMISSION_SLACK = 180.0  # between the log's line and the job's own record of its submission
_WRITE_SLACK = 10.0  # between the log's last line and its file's time


def _offset(local: float, true: float, slack: float) -> float | None:
    offset = round((local - true) / _OFFSET_GRAIN) * _OFFSET_GRAIN
    fits = abs(offset) <= _WIDEST_OFFSET and abs(local - true - offset) <= slack
    return float(offset) if fits else None


class LogClock(Struct, omit_defaults=True):
    offset: float | None = None

    def note_submission(self, local: float, submitted_at: float) -> bool:
        """Set the clock by a job's own record, and say whether that was possible."""
        offset = _offset(local, submitted_at, _SUBMISSION_SLACK)
        if offset is not None:
            self.offset = offset
        return offset is not None

    def note_write(self, local: float, modified_at: float) -> None:
        """Use the file's time for a first offset, or to follow a change to or from summer time."""
        offset = _offset(local, modified_at, _WRITE_SLACK)
        if offset is not None and (self.offset is None or abs(offset - self.offset) == 3600):
            self.offset = offset

    def instant(self, local: float, zone: str | None) -> float:
        if zone is None and self.offset is not None:
            return local - self.offset
        wall = datetime.fromtimestamp(local, UTC)
        # With nothing else to go on, the job most likely ran in the agent's own zone.
        return wall.replace(tzinfo=ZoneInfo(zone) if zone else None).timestamp()
