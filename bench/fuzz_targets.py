"""Each platform's parsers as functions of bytes."""

import asyncio
import json
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC
from functools import partial
from itertools import cycle

import orjson
from msgspec import msgpack

from agent.collect.plugin.collectors import FormatError, PollContext, PollError
from agent.collect.plugin.settings import StuckAfter
from agent.joblog.output import JobOutput
from agent.joblog.patterns import Patterns
from agent.joblog.state import Look, OutputState
from agent.joblog.stream import Stream, StreamState
from agent.model.inventory import Inventory
from agent.model.observations import Batch, JobFacts
from agent.model.states import Origin, State
from agent.readers.jsontext import parse_json
from agent.sources import cerebras, cortex, slurm
from agent.sources.cortex.api import pollers as cortex_checkpoints
from agent.sources.cortex.api.client import read_error
from agent.sources.cortex.api.downloads import saved_paths
from agent.sources.cortex.api.tail import TailPoll
from agent.sources.flexai.checkpoints import parse_checkpoints, parse_step_and_loss
from agent.sources.flexai.replies import parse_inspection, parse_listing
from agent.sources.modelarts import capacity
from agent.sources.modelarts.jobs import read_hosts, read_job, read_usage
from agent.sources.modelarts.mappings import dig
from agent.sources.modelarts.observations import JobReplies, observations_from_list, observations_of
from agent.sources.modelarts.refusals import ApiError
from agent.sources.modelarts.timeline import read_events, read_stages
from agent.sources.slurm import commands as slurm_commands
from agent.sources.slurm import listing as slurm_listing
from agent.sources.slurm.capacity import read_inventory
from agent.sources.slurm.mappings import ENDINGS
from agent.sources.slurm.queue import QueueReading
from bench.fuzz_credentials import CREDENTIAL_TARGETS
from bench.fuzz_readers import READER_TARGETS
from bench.fuzz_trial import NOW, SAMPLES, Target, Trial
from tests.agent.joblog.test_causes import ENDS
from tests.agent.joblog.test_progress_lines import LAYOUTS
from tests.support.slurm import captured_columns as slurm_columns


def run(name, data, checked_traits=None):
    """Raise if the input does any harm. Say whether it told of a job or of capacity.

    Given `checked_traits`, this uses the engine only if the parser yields something of a new kind.
    """
    platform = name.partition("-")[0]
    # Nothing is polled here, so a platform without files can borrow another's source.
    with closing(Trial(platform if platform in ("cortex", "slurm") else "cerebras")) as trial:
        with suppress(FormatError, PollError):
            TARGETS[name].feed(trial, data)
        if not trial.batches:
            return False
        if checked_traits is not None:
            if (traits := trial.traits()) <= checked_traits:
                return False
            checked_traits |= traits
        trial.check()
        rig = trial.tracked()
        return bool(rig.jobs or rig.state.inventory.fresh.pools)


def _sample(path):
    return json.loads((SAMPLES / path).read_bytes())


def _document(format_, trial, data):
    format_.recognises(data)
    trial.apply(format_.parse(data, trial.file))


def _log(format_, trial, data):
    """Read in two goes, so that the parser must resume from what it saved."""
    format_.recognises(data)
    lines, saved = [line + b"\n" for line in data.split(b"\n")], None
    format_.is_complete(lines[-1][:-1])
    half = len(lines) // 2
    for part, caught_up in ((lines[:half], False), (lines[half:], True)):
        parser = format_.resume(saved, trial.file)
        rejections = parser.feed(b"".join(part)) if part else []
        trial.apply(Batch(parser.drain(caught_up=caught_up), rejections))
        saved = parser.save()


def _object(data):
    """As the Cortex client takes a reply."""
    if not isinstance(reply := parse_json(data), dict):
        raise FormatError("not an object")
    return reply


def _running_cortex_job(trial):
    _document(cortex.SAVED_OUTPUT, trial, (SAMPLES / "cortex/wire/job_running.json").read_bytes())
    return trial.batches[0].observations[0].job_id


@dataclass
class _OnePage:
    """Stands for both the visitor and the service, and answers every request alike."""

    page: dict

    async def visit(self, keys, visit, now):
        for key in keys:
            await visit(self, key)

    async def tail(self, *request):
        orjson.dumps(request)  # a cursor must be fit to send back
        return self.page


def _cortex_tail(trial, data):
    _running_cortex_job(trial)
    poll = TailPoll(_OnePage(_object(data)), StuckAfter())
    trial.apply(asyncio.run(poll(PollContext(NOW, trial.jobs, {}))))


def _cortex_checkpoints(trial, data):
    job_id, reply = _running_cortex_job(trial), _object(data)
    trial.observe(cortex_checkpoints.read_experiment_run(job_id, reply, NOW))
    trial.observe(*cortex_checkpoints.read_checkpoints(job_id, reply))


def _cortex_download(trial, data):
    saved_paths(data)


def _error(read, trial, data):
    str(read(400, data)).encode()


def _flexai_list(trial, data):
    listing = parse_listing(data)
    for name, status in listing.statuses.items():
        reply = json.dumps({"runtime": {"status": status}}).encode()
        trial.observe(parse_inspection(reply).facts(name, name, NOW))
    trial.apply(Batch(rejections=listing.rejections))


def _flexai_inspect(trial, data):
    seen = parse_inspection(data)
    msgpack.encode(seen.uid)  # it goes into a cursor
    trial.observe(seen.facts("job", "job", NOW))


def _flexai_checkpoints(trial, data):
    _flexai_inspect(trial, b'{"runtime": {"status": "in progress"}}')
    with suppress(FormatError):
        msgpack.encode(parse_step_and_loss(data))
    trial.observe(*parse_checkpoints(data, "job")[0])


def _modelarts_job(trial, data):
    """The input holds the reply of each route that is asked about one job."""
    replies = parse_json(data)
    row, stages = read_job(dig(replies, "job"), NOW), dig(replies, "stages")
    trial.observe(*observations_from_list(row))
    reading = JobReplies(
        row,
        None if stages is None else read_stages(stages),
        read_events(dig(replies, "events") or {}),
        read_hosts(dig(replies, "tasks")),
    )
    trial.observe(*observations_of(reading, trial.jobs))


def _modelarts_usage(trial, data):
    row = read_job({"metadata": {"id": "job"}, "status": {"phase": "Running"}}, NOW)
    usage = read_usage("job", [parse_json(data)] * 8, NOW)
    trial.observe(row.facts, *filter(None, [usage]))


def _modelarts_capacity(trial, data):
    replies = parse_json(data)
    capacity.read_queue(dig(replies, "pool_workloads") or {})
    broken = capacity.read_broken_shares(dig(replies, "pools") or {})
    pools, rejections = capacity.read_pools(dig(replies, "pool_metrics") or {}, broken)
    for route in _QUOTA_ROUTES:
        pools += capacity.quota_pools(route, capacity.read_quotas(dig(replies, route)))
    trial.apply(Batch(rejections=rejections, inventories=[Inventory(pools=tuple(pools))]))


def _slurm_rows(data, command):
    """Give a capture's rows with the columns that we ask for."""
    captured = slurm_columns(command)
    try:
        rows = slurm_commands.split_rows(data, "|q7|", len(captured))
    except ValueError as error:
        raise FormatError(str(error)) from error
    return [defaultdict(str, slurm_commands.named(row, captured)) for row in rows]


def _slurm_queue(trial, data):
    rows = [
        slurm_commands.SEPARATOR.join(row[name.lower()] for name in slurm_listing.COLUMNS)
        for row in _slurm_rows(data, "squeue")
    ]
    for listed in (rows, rows[::2]):
        context = PollContext(NOW, trial.jobs, {})
        trial.apply(QueueReading(listed, {}, context, trial.source.settings).batch)


def _slurm_capacity(trial, data):
    trial.apply(Batch(inventories=[read_inventory(_slurm_rows(data, "sinfo"), ())]))


def _slurm_accounting(trial, data):
    header = "".join(f"{name}|" for name in slurm_columns("sacct")).encode()
    _document(slurm.SAVED_OUTPUT, trial, header + b"\n" + data.replace(b"|q7|", b"|"))


def _slurm_output(trial, data):
    trial.observe(JobFacts("1", Origin.API, NOW, state=State.RUNNING))
    patterns = Patterns([r"(?P<time>^\S+ \S+).*(?P<rate>[\d.]+)it/s"] * (len(data) % 4 == 0))
    states, half = (OutputState(), StreamState()), len(data) // 2
    for part, at, looked_at in ((data[:half], NOW - 60, None), (data[half:], NOW, NOW - 60)):
        output = JobOutput(
            states[0], Look("1", 1e9, looked_at, trial.source.settings.stuck_after, UTC)
        )
        rejections = (stream := Stream(states[1], patterns, ENDINGS)).feed(part)
        output.take(0, stream, at, unread=0, may_quote=True)
        trial.apply(Batch([*output.news(), output.report(at)], rejections))
        states = msgpack.decode(msgpack.encode(states), type=tuple[OutputState, StreamState])


def _few_rows_each(pattern):
    """The time that an input takes grows with its jobs, so cut long captures up."""
    captures = (path.read_bytes().splitlines(keepends=True) for path in SAMPLES.glob(pattern))
    return sorted(
        {b"".join(rows[at : at + 4]) for rows in captures for at in range(0, len(rows), 4)}
    )


def _modelarts(**routes):
    return {route: _sample(f"modelarts/{name}.json") for route, name in routes.items()}


_QUOTA_ROUTES = ("workspace_quotas", "os_quotas", "training_quotas")
_CAPACITY_ROUTES = ("pools", "pool_metrics", "pool_workloads", *_QUOTA_ROUTES)
_JOBS = [
    *_sample("modelarts/search_page.json")["items"],
    _sample("modelarts/job_recovered.json"),
    _sample("modelarts/job_inverted_run.json"),
]
_ACCOUNTS = (
    _modelarts(stages="stages_complete", events="events_failed"),
    _modelarts(stages="stages_two_records", events="events_preempted", tasks="tasks"),
    _modelarts(events="events_preempted"),
)
_SUMMARY = {
    "workflow_id": "workflow",
    "runs": [
        {"status": "failed", "failure_reason": "stall", "execute_job_ids": ["wsjob-a"]},
        {"status": "success", "compile_job_ids": ["wsjob-b"], "execute_job_ids": ["wsjob-c"]},
    ],
}
_JOB_OUTPUTS = [
    (text + ENDS[name][0]).encode()
    for (text, *_), name in zip(LAYOUTS.values(), cycle(ENDS), strict=False)
]
_csctl = partial(_document, cerebras.SAVED_OUTPUT)

PARSER_TARGETS = {
    "cerebras-run-meta": Target(partial(_document, cerebras.RUN_META), ("cerebras/run_meta*",)),
    "cerebras-summary": Target(partial(_document, cerebras.SUMMARY), composed=[_SUMMARY]),
    "cerebras-run-log": Target(partial(_log, cerebras.RUN_LOG), ("cerebras/*.log",)),
    "cerebras-json": Target(_csctl, ("cerebras/job*.json", "cerebras/[cvw]*_list.json")),
    "cerebras-yaml": Target(_csctl, ("cerebras/*.yaml",)),
    "cerebras-tables": Target(_csctl, ("cerebras/*table*",)),
    "cortex-execution": Target(partial(_log, cortex.EXECUTION_LOG), ("cortex/execution/*",)),
    "cortex-gpu": Target(partial(_log, cortex.GPU_LOG), ("cortex/metrics/gpu*",)),
    "cortex-training": Target(partial(_log, cortex.TRAINING_LOG), ("cortex/metrics/training*",)),
    # Saved output goes through the same readers as the replies about jobs and capacity.
    "cortex-jobs": Target(
        partial(_document, cortex.SAVED_OUTPUT),
        ("cortex/cli/[lge]*", "cortex/*/capacity*", "cortex/wire/job*"),
    ),
    "cortex-tail": Target(_cortex_tail, ("cortex/wire/tail_logs_page*",)),
    "cortex-checkpoints": Target(
        _cortex_checkpoints, ("cortex/wire/checkpoints*", "cortex/wire/experiment*")
    ),
    "cortex-download": Target(_cortex_download, ("cortex/cli/download*",)),
    "cortex-errors": Target(partial(_error, read_error), ("cortex/wire/error*",)),
    "flexai-list": Target(_flexai_list, ("flexai/*table.txt",)),
    "flexai-inspect": Target(_flexai_inspect, ("flexai/inspect*", "flexai/unconfirmed_inspect*")),
    "flexai-checkpoints": Target(_flexai_checkpoints, ("flexai/checkpoint*.json",)),
    "modelarts-job": Target(
        _modelarts_job, composed=[{"job": job, **rest} for job in _JOBS for rest in _ACCOUNTS]
    ),
    "modelarts-usage": Target(_modelarts_usage, ("modelarts/metrics.json",)),
    "modelarts-capacity": Target(
        _modelarts_capacity, composed=[_modelarts(**{route: route for route in _CAPACITY_ROUTES})]
    ),
    "modelarts-errors": Target(partial(_error, ApiError), ("modelarts/error*",)),
    "slurm-squeue": Target(_slurm_queue, composed=_few_rows_each("slurm/*/squeue*")),
    "slurm-sinfo": Target(_slurm_capacity, ("slurm/*/sinfo*",)),
    "slurm-sacct": Target(_slurm_accounting, composed=_few_rows_each("slurm/*/sacct.txt")),
    "slurm-saved": Target(partial(_document, slurm.SAVED_OUTPUT), ("slurm/*/sacct_parsable2*",)),
    "slurm-output": Target(_slurm_output, ("slurm/output/*",), composed=_JOB_OUTPUTS),
}
TARGETS = PARSER_TARGETS | READER_TARGETS | CREDENTIAL_TARGETS
