"""The one table of conditions: the ways in which a job can need attention.

A new condition takes a row here, and a rule for falling due in `agent.tracking.conditions.due`.
The pages, the commands, the messages, the metrics, the spans and the alerts all read this table.
"""

import math
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from agent.model.states import Described


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"


class About(NamedTuple):
    attention: str  # one word for a badge or a filter, which is also the kind of its event
    headline: str  # for a job's page. `{lasted}` is the time since the trouble began
    news: str  # what a message says after the job's name
    alert: str | None  # the name of its Prometheus alert, if it has one
    advice: str | None = None  # None where it depends on why the job waits or failed
    lasted: str = "for"  # joins `news` to the time since the trouble began
    overdue: str = "over the limit by"  # on a dashboard, before the time since it fell due
    runbook: str = ""  # follows `news` and `advice` in its alert's section of the runbook
    severity: Severity = Severity.WARNING
    notifies_by_default: bool = True


class ConditionName(Described):
    """Gravest first: a badge shows the first that holds."""

    about: About

    FAILED = (
        "failed",
        About(
            attention="failed",
            headline="Failed",
            news="failed",
            overdue="time since",
            alert="TrainingJobFailed",
        ),
    )
    UNSCHEDULABLE = (
        "unschedulable",
        About(
            attention="stuck",
            headline="Stuck pending for {lasted}",
            news="is stuck and can never start",
            lasted="after",
            alert="TrainingJobUnschedulable",
        ),
    )
    IDLE_CAPACITY = (
        "idle_capacity",
        About(
            attention="stuck",
            headline="Stuck pending for {lasted}",
            news="is stuck pending",
            lasted="after",
            alert="TrainingJobPendingWithIdleCapacity",
            severity=Severity.CRITICAL,
        ),
    )
    STUCK_PENDING = (
        "stuck_pending",
        About(
            attention="stuck",
            headline="Stuck pending for {lasted}",
            news="is stuck pending",
            lasted="after",
            alert="TrainingJobStuckPending",
        ),
    )
    STUCK_PREPARING = (
        "stuck_preparing",
        About(
            attention="stuck",
            headline="Stuck preparing for {lasted}",
            news="is stuck preparing",
            lasted="after",
            advice="Check its image, its downloads and the nodes' health.",
            alert="TrainingJobStuckPreparing",
            runbook="It left the queue but has not begun to run within `stuck_after`. Look in its"
            " log for a slow image pull, a missing volume or a large checkpoint. If that is normal"
            " here, raise the limit.",
        ),
    )
    NO_PROGRESS = (
        "no_progress",
        About(
            attention="idle",
            headline="No progress for {lasted}",
            news="is idle",
            lasted="with no progress for",
            advice="Check its client and its input pipeline, or cancel it.",
            alert="TrainingJobNoProgress",
            runbook="It is running, but has shown no progress within `stuck_after`. This fires only"
            " where progress can be observed, and not for a job known to hold no accelerators. A"
            " checkpoint save has a deadline of its own.",
        ),
    )
    LOSS_NOT_FINITE = (
        "loss_not_finite",
        About(
            attention="loss_not_finite",
            headline="Its loss is not finite",
            news="has a loss that is not finite",
            lasted="after running for",
            advice="Stop it, and resume from a checkpoint with a finite loss.",
            overdue="time since logged",
            alert="TrainingJobLossNotFinite",
            runbook="Its latest training loss is NaN or infinite. Check its learning rate, loss"
            " scaling and recent data.",
            notifies_by_default=False,
        ),
    )
    UNUSED_ACCELERATORS = (
        "unused_accelerators",
        About(
            attention="unused_accelerators",
            headline="Its accelerators have done nothing for {lasted}",
            news="has left its accelerators unused",
            advice="Check that its program uses them, or cancel it to free them.",
            alert="TrainingJobAcceleratorsUnused",
            runbook="All of them were measured at 0% for `stuck_after.unused`, not counting its"
            " start-up. Look for a forgotten interactive session, a program that fell back to the"
            " CPU, or preprocessing that needs no GPU. A job with no measurements never raises"
            " this alert.",
        ),
    )
    SLOWED = (
        "slowed",
        About(
            attention="slowed",
            headline="Under half its usual rate for {lasted}",
            news="has slowed to under half its usual rate",
            advice="Check its input pipeline, its storage and the nodes' health.",
            alert="TrainingJobSlowed",
            runbook="This has lasted ten minutes. Its usual rate is the median of its rates before"
            " the slowdown. If the job changed its work on purpose, as with a longer sequence"
            " length, silence the alert.",
            notifies_by_default=False,
        ),
    )
    WILL_TIME_OUT = (
        "will_time_out",
        About(
            attention="will_time_out",
            headline="Will not finish within its time limit",
            news="will not finish within its time limit",
            lasted="after running for",
            advice="See that it saves checkpoints, and chain a job after it or ask for longer.",
            overdue="time since known",
            alert=None,
        ),
    )
    SILENT = (
        "silent",
        About(
            attention="silent",
            headline="Its output has not grown for {lasted}",
            news="has printed nothing",
            advice="Check that it is still working. Python holds its output back unless it is run "
            "with -u, and so does srun.",
            alert=None,
            notifies_by_default=False,
        ),
    )


ATTENTIONS = tuple(dict.fromkeys(name.about.attention for name in ConditionName))


class Clock(StrEnum):
    """The time up to which an input has been read, and with which a deadline is compared.

    It stands still during an outage, so an outage neither starts nor ends a condition.
    """

    JOBS = "jobs"  # the last good poll of the jobs
    PROGRESS = "progress"  # the earlier of that and the last pass over the files
    CAPACITY = "capacity"  # the earlier of that and the last reading of the capacity


class Condition(Struct, frozen=True, gc=False):
    name: ConditionName
    due_at: float
    clock: Clock | None = None  # None where the evidence itself proves it
    since: float | None = None  # when the trouble began, if that is not the start of its phase
    occasion: str = ""  # people are notified once per attempt, and again if this changes
    holds: bool = False  # its clock has reached `due_at`
    checked_through: float = math.inf  # what could put it off has been looked for up to this time
