"""What is remembered of an attempt's output, and what is known of its job at one look."""

from dataclasses import dataclass
from datetime import tzinfo

from msgspec import Struct, field

from agent.collect.plugin.settings import StuckAfter
from agent.joblog.failure import Finding
from agent.joblog.lines import Merit
from agent.model.values import latest
from agent.tracking.budget.work_timer import WorkTimer


class StreamNews(Struct, omit_defaults=True):
    """What the job knows of one of its streams, which need not be read each time."""

    grew_at: float = 0.0
    dated_until: float = 0.0
    merit: Merit = Merit.NONE
    step: int | None = None
    total: int | None = None
    per_epoch: bool = False
    error: Finding | None = None


class OutputState(Struct, omit_defaults=True):
    """What is remembered of an attempt's output from one reading to the next."""

    attempt: int = 0
    streams: dict[int, StreamNews] = {}
    is_trainer: bool = False  # its plain bar counts steps, even if its losses are in another stream
    trains: bool = False
    step: int | None = None
    loss: float | None = None
    epoch: float | None = None
    at: float = 0.0  # of the last event
    zone_error: float = 0.0
    has_stepped: bool = False
    arrived_at: float | None = None
    gaps: list[float] = []
    last_line: str | None = None
    busy: bool = False
    finished: bool = False
    saving: tuple[float, int | None] | None = None  # the start and the step of a save
    saved: str | None = None  # the last checkpoint
    logs_end_of_save: bool = False
    doubtful_since: float | None = None
    diverged_at: float | None = None
    skipped_bytes: int = 0
    first_burst_at: float | None = None  # until more steps show whether it had been held back
    timer: WorkTimer = field(default_factory=lambda: WorkTimer(from_start=True))

    @property
    def grew_at(self) -> float | None:
        return latest(*(each.grew_at or None for each in self.streams.values()))


@dataclass(frozen=True, slots=True)
class Look:
    """One look at a job's output."""

    job_id: str
    started_at: float | None  # None for a saved file, of whose job nothing else is known
    previous_at: float | None  # of the look before, if that was recent enough to time new lines
    limits: StuckAfter
    zone: tzinfo | None
