"""A job in plain words: where it stands, why it waits, when it may start, and what to do."""

from collections.abc import Mapping
from types import MappingProxyType

from agent.forecasting.history import FEWEST_WAITS
from agent.model.causes import RootCause
from agent.model.conditions import ConditionName
from agent.model.forecast import LONGEST_DEADLINE, Basis, Forecast, ForecastResult
from agent.model.job import BLOCKERS, Diagnosis, Job
from agent.model.observations import Failure
from agent.model.states import FailureReason, PendingReason, State
from agent.model.values import brief_duration, counted, first_few
from agent.tracking.queues.forecasts import takes_a_turn
from agent.tracking.state import SourceState
from exporters.views.schema import FailureEntry
from exporters.views.words.formats import name_of

Names = Mapping[str, str]  # of jobs, by id
NO_NAMES: Names = MappingProxyType({})

TOO_WIDE = "Its start is too uncertain to plan by: the likely range is more than a week wide."

# Where the root cause is not known.
AFTER_FAILURE: dict[str, str] = {
    FailureReason.OUT_OF_MEMORY: "Lower the batch size or ask for more memory, and try again.",
    FailureReason.HARDWARE: "Tell the operator which node failed, and resume from a checkpoint.",
    FailureReason.STALLED: "Check that the input pipeline delivers, then resume from a checkpoint.",
    FailureReason.NOT_SCHEDULED: "Check the size of the request and the quota, and try again.",
    FailureReason.START_UP: "Check its image, model and settings: it failed before doing any work.",
}


def headline(job: Job, now: float) -> str:
    if job.state is State.UNKNOWN:
        return "The platform no longer knows this job" if job.missing else "Its state is not known"
    if job.final:
        ago = f" {brief_duration(now - job.ended_at)} ago" if job.ended_at else ""
        if job.failure and job.state is State.SUCCEEDED:
            return f"Failed{ago}, though it exited with 0"
        if job.failure and job.failure.reason is FailureReason.TIME_LIMIT:
            return f"Reached its time limit{ago}"
        return f"{job.state.capitalize()}{ago}"
    condition, phase = job.gravest_condition, job.open_phase
    lasted = f"{'at least ' * phase.observed}{brief_duration(now - phase.start)}" if phase else None
    if condition:
        lasted = brief_duration(now - condition.since) if condition.since else lasted
        return condition.name.about.headline.format(lasted=lasted)
    words = "Suspended" if job.suspended else job.state.capitalize()
    words += f" for {lasted}" if lasted else ""
    if job.waiting_for and job.state is State.RUNNING:
        return f"{words}, and waiting for {', '.join(job.waiting_for)}"
    saving = job.state is State.RUNNING and job.journal.saving_since
    return f"{words}, and saving a checkpoint" if saving else words


def blocker_names(diagnosis: Diagnosis | None, state: SourceState) -> Names:
    blockers = filter(None, map(state.jobs.get, diagnosis.blocked_by if diagnosis else ()))
    names = ((other.job_id, name_of(other.facts)) for other in blockers)
    return {id_: name for id_, name in names if name and name != id_}


def wait_evidence(
    diagnosis: Diagnosis, names: Names = NO_NAMES, *, name_blockers: bool = True
) -> str:
    """Say why a job waits: what we see, what the platform says, and whom it waits for."""
    named = [f"{names[id_]} ({id_})" if id_ in names else id_ for id_ in diagnosis.blocked_by]
    blockers = first_few(named, diagnosis.more_blockers)
    sentences = [diagnosis.finding.replace(BLOCKERS, blockers)]
    if diagnosis.words:
        sentences.append(f"The platform says: {diagnosis.words.rstrip('.')}.")
    elif diagnosis.words is not None:
        sentences.append("The platform's own words are hidden.")
    if diagnosis.names_blockers and diagnosis.blocked_by:
        sentences.append(f"It waits for {blockers}." if name_blockers else "")
    elif not any(sentences):
        silent = diagnosis.conclusive
        return "The platform gives no reason." if silent else "This is the platform's own reason."
    return " ".join(filter(None, sentences))


def failure_advice(failure: Failure | FailureEntry) -> str:
    cause = RootCause(failure.root_cause or RootCause.UNKNOWN)
    by_reason = AFTER_FAILURE.get(failure.reason) if cause is RootCause.UNKNOWN else None
    return by_reason or cause.about.advice


def next_step(job: Job) -> str | None:
    if job.diagnosis:
        return job.diagnosis.advice
    if job.superseded_by:
        return None
    if job.has_failed:
        return failure_advice(job.failure or Failure())
    if (condition := job.gravest_condition) and (advice := condition.name.about.advice):
        blocks = job.facts.accelerators and job.attention in ("stuck", "idle")
        return f"It holds accelerators. {advice}" if blocks else advice
    if job.state is State.UNKNOWN and not job.missing and not job.confirmed:
        return (
            "Only its files tell of it, and they have gone quiet. Polling the platform would tell."
        )
    return None


_UNITS = ((2 * 86400, 86400), (3 * 3600, 3600), (3600, 1800), (900, 300), (0, 60))


def rough_duration(seconds: float) -> str:
    """Round to what a forecast can tell: 7m, 40m, 1h30m, 5h, 3d."""
    unit = next(unit for least, unit in _UNITS if max(0.0, seconds) >= least)
    return brief_duration(max(1, round(seconds / unit)) * unit)


def likely_start(job: Job, now: float) -> str | None:
    """Give the forecast in a few words, for a table, unless its range has run out."""
    forecast = job.forecast
    if forecast is None or forecast.start_p90 < now:
        return None
    if forecast.too_wide:
        return "too uncertain to say"
    low, high = (rough_duration(at - now) for at in (forecast.start_p10, forecast.start_p90))
    if forecast.start_p10 - now < 60:
        return f"within {high}"
    return f"in about {high}" if low == high else f"in {low} to {high}"


def start_outlook(job: Job, state: SourceState, now: float) -> str | None:
    if job.state is not State.PENDING:
        return None
    sentences = [_forecast_words(job, job.forecast, now) if job.forecast else _why_none(job)]
    if planned := job.platform_estimated_start:
        left = planned - now
        when = f"in {brief_duration(left)}" if left >= 0 else f"{brief_duration(-left)} ago"
        sentences.append(f"The platform's own estimate is {when}.")
    if job.forecast and (record := track_record(forecasts_scored(state))):
        sentences.append(record)
    return " ".join(sentences)


def usual_wait_words(job: Job) -> str | None:
    """Say what a learned deadline rests on."""
    if job.deadline is None or job.deadline.usual is None:
        return None
    usual = job.deadline.usual
    if usual > LONGEST_DEADLINE:
        return "jobs like it may wait for weeks, but two is the most that is allowed"
    return f"9 in 10 like it that have to wait should start within {rough_duration(usual)}"


def deadline_note(job: Job, now: float) -> str | None:
    """Say why a job is stuck pending, or when it will be, if its deadline is left to us."""
    stuck = next((c for c in job.conditions if c.name is ConditionName.STUCK_PENDING), None)
    if not (stuck and job.deadline and job.open_phase):
        return None
    since = max(job.open_phase.start, job.eligible_at or 0.0)
    basis = usual_wait_words(job) or "there is too little history here to learn a deadline from"
    if stuck.holds:
        return f"It has waited {brief_duration(now - since)}; {basis}."
    return (
        f"It counts as stuck after a wait of {rough_duration(stuck.due_at - since)}"
        f"{', or later if jobs ahead of it keep starting' * (job.deadline.usual is not None)}; "
        f"{basis}."
    )


def _forecast_words(job: Job, forecast: Forecast, now: float) -> str:
    if (likely := likely_start(job, now)) is None:
        return f"Its last forecast ran out {brief_duration(now - forecast.start_p90)} ago."
    if forecast.basis is Basis.HOLDERS:
        basis = f"the expected end of the {counted(forecast.jobs, 'job')} in its way"
        outlasted = "It has outlasted its first forecast. "
    else:
        basis = f"the waits of {counted(forecast.jobs, 'job')} like it"
        outlasted = "It has waited longer than nine in ten like it. "
    outlook = (
        TOO_WIDE if forecast.too_wide else f"It is likely to start {likely}, going by {basis}."
    )
    return outlasted * forecast.outlasted + outlook


def _why_none(job: Job) -> str:
    if takes_a_turn(job):
        return (
            f"There is no forecast yet: that takes a daemon that knows {FEWEST_WAITS} past waits."
        )
    reasons = [known.reason for known in (job.diagnosis, job.last_known_reason) if known]
    if PendingReason.INTENDED in reasons:
        return "There is no forecast while its wait is intended."
    return "There is no forecast, since it cannot start as things stand."


def forecasts_scored(state: SourceState) -> dict[str, int]:
    counts = state.record.counters.forecasts.items()
    return {
        result.value: sum(count for (_, each), count in counts if each is result)
        for result in ForecastResult
    }


def track_record(scored: Mapping[str, int]) -> str | None:
    """Say how a source's own first forecasts have fared, once there are a few."""
    if (total := sum(scored.values())) < FEWEST_WAITS:
        return None
    return (
        f"Of {total:,} waits forecast here, {scored['within'] / total:.0%} ended within "
        f"the first range given, {scored['early'] / total:.0%} before it and "
        f"{scored['late'] / total:.0%} after it."
    )
