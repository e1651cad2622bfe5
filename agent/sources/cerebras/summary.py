"""Parses `summary.json`, the auto-restart trainer's record of the attempts that have ended."""

from collections.abc import Iterator, Mapping

from agent.collect.plugin.collectors import (
    DocumentFormat,
    FileContext,
    FormatError,
    require_few_faults,
)
from agent.collect.plugin.readings import restart_cause, stated
from agent.joblog import tracebacks
from agent.model import values
from agent.model.observations import Batch, Failure, JobFacts, Observation, Restart
from agent.model.states import Kind, Origin, State
from agent.readers.jsontext import parse_json_document
from agent.sources.cerebras import mappings
from agent.sources.cerebras.failures import Specificity, failure_of, is_cancellation

_OUTCOMES = {
    "success": State.SUCCEEDED,
    "failed": State.FAILED,
    "non_recoverable_failure": State.FAILED,
}


def _is_ours(data: bytes) -> bool:
    return b'"execute_job_ids"' in data or b'"compile_job_ids"' in data


def parse_summary(data: bytes, context: FileContext) -> Batch:
    batch = Batch()
    if not _is_ours(data):  # many programs write a summary.json
        return batch
    document = values.mapping(parse_json_document(data))
    if not isinstance(document.get("runs"), list):
        raise FormatError("expected an object with a list of `runs`")
    workflow_id = values.text(document.get("workflow_id"))
    failure, empty = None, 0
    for number, attempt in enumerate(map(values.mapping, values.sequence(document["runs"]))):
        empty += not attempt
        require_few_faults(empty, "an entry of `runs` is empty, or is not an object")
        reports = list(_reports(attempt, number, workflow_id, context.modified_at))
        batch.observations += reports
        if number and reports:
            batch.observations.append(_restart(number, reports[0].job_id, failure, context))
        failure = _failure(attempt)
    return batch


def _job_ids(attempt: Mapping[str, object], key: str) -> list[str]:
    return list(filter(None, map(mappings.job_id_of, values.sequence(attempt.get(key)))))


def _reason(attempt: Mapping[str, object]) -> str | None:
    """Give an attempt's failure message: of a whole traceback, only the last exception."""
    reason = attempt.get("failure_reason")
    if isinstance(reason, str) and tracebacks.HEADING in reason:
        reason = tracebacks.exception_in(reason)
    return values.message(reason)


def _outcome(attempt: Mapping[str, object]) -> State | None:
    if is_cancellation(_reason(attempt)):
        return State.CANCELLED
    return _OUTCOMES.get((values.text(attempt.get("status")) or "").lower())


def _failure(attempt: Mapping[str, object]) -> Failure | None:
    if _outcome(attempt) is not State.FAILED:
        return None
    return failure_of(_reason(attempt), Specificity.CLIENT_ERROR)


def _reports(
    attempt: Mapping[str, object], number: int, workflow_id: str | None, at: float
) -> Iterator[JobFacts]:
    compiles, executes = _job_ids(attempt, "compile_job_ids"), _job_ids(attempt, "execute_job_ids")
    details = stated(
        attempt=str(number + 1),
        starting_step=values.text(attempt.get("starting_step")),
        ending_step=values.text(attempt.get("ending_step")),
    )
    # An attempt's outcome is its last execute job's. A compile may have gone well regardless.
    last = executes[-1] if executes else None
    for job_id in (*compiles, *executes):
        execute = job_id in executes
        yield JobFacts(
            job_id,
            Origin.LOG,  # it knows more of the outcome than run_meta.json does
            at,
            state=_outcome(attempt) if job_id == last else None,
            kind=Kind.EXECUTE if execute else Kind.COMPILE,
            workflow_id=workflow_id,
            details=details,
            hints={mappings.SUMMARY_COMPILE: compiles[0]} if execute and len(compiles) == 1 else {},
        )
    # Under an origin of its own, so that it adds to the log's account and does not replace it.
    if last and (failure := _failure(attempt)):
        yield JobFacts(last, Origin.FILE, at, failure=failure)
    elif compiles and (failure := _failure(attempt)):
        # Undated, so that any other file's word that the compile succeeded comes first.
        yield JobFacts(compiles[-1], Origin.FILE, 0.0, State.FAILED, failure=failure)


def _restart(number: int, job_id: str, after: Failure | None, context: FileContext) -> Observation:
    # The summary's own times are local, with no zone.
    job = context.jobs.get(job_id)
    at = job.submitted_at if job else None
    if after is None:
        return Restart(job_id, number, at)
    return Restart(job_id, number, at, restart_cause(after.reason), after.message)


SUMMARY = DocumentFormat(
    name="summary.json", file_names=("summary.json",), recognises=_is_ours, parse=parse_summary
)
