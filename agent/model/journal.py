"""The bounded record of what a job has done along the way. Each list is oldest first."""

import math

from msgspec import Struct

from agent.model.budget import WorkLog
from agent.model.idleness import Idleness
from agent.model.observations import (
    SAVING_CHECKPOINT,
    Checkpoint,
    Interval,
    Notice,
    Output,
    Progress,
    Restart,
    Usage,
)
from agent.model.values import latest

RECENT_TIMES = 21


class Journal(Struct, frozen=True, omit_defaults=True):
    intervals: tuple[Interval, ...] = ()
    restarts: tuple[Restart, ...] = ()
    notices: tuple[Notice, ...] = ()
    training: tuple[Progress, ...] = ()  # thinned, but for its extremes and its latest point
    evaluation: tuple[Progress, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    usage: tuple[Usage, ...] = ()  # one for each sub-job
    last_progress_at: float | None = None
    # The last `RECENT_TIMES` of each kind of progress, never thinned. They give the job's pace.
    step_times: tuple[float, ...] = ()
    evaluation_times: tuple[float, ...] = ()
    starting_times: tuple[float, ...] = ()
    minutes: tuple[Progress, ...] = ()  # the last training point of each of its latest minutes
    work: tuple[WorkLog, ...] = ()  # the totals of each log, for the time budget
    outputs: tuple[Output, ...] = ()  # one for each attempt whose own output was looked for
    idleness: tuple[Idleness, ...] = ()  # one for each attempt and sub-job that was measured

    def output_of(self, attempt: int) -> Output | None:
        for output in self.outputs:
            if output.attempt == attempt:
                return output
        return None

    def diverged_at(self, start: float = 0.0, end: float = math.inf) -> float | None:
        """Give when a loss stopped being finite, if it had not recovered by `end`."""
        since = min((first for first, _ in self.not_finite(start, end)), default=None)
        stated = (each.diverged_at for each in self.outputs if each.diverged_at)
        return since and min([since, *(at for at in stated if start <= at <= end)])

    def not_finite(self, start: float, end: float = math.inf) -> list[tuple[float, float]]:
        """Give the first and last times of each sub-job's closing run of losses not finite."""
        runs: dict[str, tuple[float, float]] = {}
        for point in self.training:
            if start <= point.at <= end and not math.isfinite(point.loss or 0.0):
                runs[point.sub_job_id] = runs.get(point.sub_job_id, (point.at,))[0], point.at
            elif runs and point.at <= end:
                runs.pop(point.sub_job_id, None)
        return list(runs.values())

    @property
    def saves(self) -> list[Interval]:
        return [interval for interval in self.intervals if interval.name == SAVING_CHECKPOINT]

    @property
    def saving_since(self) -> float | None:
        """When the save that is under way began. More progress ends one that never said so."""
        began = latest(*(save.start for save in self.saves if save.end is None))
        return began if began and began >= (self.last_progress_at or 0.0) else None

    @property
    def last_saved_at(self) -> float | None:
        if not (self.intervals or self.checkpoints):
            return None
        ends = (save.end for save in self.saves)
        return latest(*ends, *(checkpoint.at for checkpoint in self.checkpoints))
