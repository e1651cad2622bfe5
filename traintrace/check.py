"""`traintrace check`: tries everything that the daemon would use, and changes nothing."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.text import Text
from yarl import URL

from agent.collect.plugin.collectors import (
    JOBS_COLLECTOR,
    MEND_SETTING,
    PollContext,
    PollError,
    UnavailableError,
)
from agent.collect.plugin.settings import SettingsError
from agent.collect.plugin.source import Schedule, Source
from agent.collect.runner.polling import poll_once
from agent.engine import Engine
from agent.model.observations import Batch
from agent.model.users import TEAM, Users
from agent.model.values import brief_duration, counted, text
from agent.readers.files.discovery import root_of
from agent.readers.files.file_set import FileSet
from agent.readers.files.mounts import MountThread
from agent.readers.files.recognition import Formats
from agent.readers.files.watched_file import Committed
from agent.readers.http import TransportError, fetch, new_session
from agent.readers.privileges import ALLOW_SETUID, first_setuid
from agent.store import database
from agent.store.store import Store
from agent.tracking.state import Policy
from exporters.notify.receivers import open_audience
from exporters.notify.sender import send as send_message
from exporters.otlp.sender import send
from exporters.otlp.settings import Receiver, find_receiver
from exporters.views.words.messages import Message
from exporters.web import access, accounts
from traintrace.addresses import Address, UnixAddress, holder
from traintrace.config import Config, open_source, source_name
from traintrace.daemon import state_folder
from traintrace.daemon.listening import StartError, bind_first, choices, exposure, in_use

_RECEIVER_SECONDS = 120.0  # even if the settings allow it for ever
_PROBE_SECONDS = 5.0
_GENERAL_FIX = "Try the platform's own client as this user, with the same settings."
_STYLES = {"ok": "green", "note": "yellow", "FAULT": "bold red"}


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of the output."""

    verdict: str  # a key of _STYLES
    subject: str
    found: str
    fix: str = ""

    def show(self, console: Console) -> None:
        line = text(f"{self.subject}: {self.found}", 2000) or ""
        console.print(Text.assemble((f"{self.verdict:<6}", _STYLES[self.verdict]), line))
        if self.fix:
            console.print(Text(f"      {self.fix}"))


async def run_check(config: Config, *, send_test: bool = False) -> int:
    console, faults = Console(soft_wrap=True), 0
    async for finding in _findings(config, send_test):
        faults += finding.verdict == "FAULT"
        finding.show(console)
    print(f"\n{counted(faults, 'fault')} found." if faults else "\nEverything works.")
    return int(bool(faults))


async def _findings(config: Config, send_test: bool) -> AsyncIterator[Finding]:
    yield Finding("ok", "config", counted(len(config.source_settings), "source"))
    yield await asyncio.to_thread(_check_state, config)
    async for finding in _check_listeners(config):
        yield finding
    for settings in config.source_settings:
        try:
            source = open_source(settings)
        except SettingsError as error:
            yield Finding("FAULT", source_name(settings), str(error), MEND_SETTING)
            continue
        for watched in source.settings.watched:
            yield await _check_path(source, watched)
        async for finding in _check_pollers(source):
            yield finding
    for finding in _check_routing(config):
        yield finding
    async for finding in _check_traces(config):
        yield finding
    async for finding in _check_notify(config, send_test=send_test):
        yield finding


def _check_routing(config: Config) -> Iterator[Finding]:
    exported = [label for source in config.source_settings for label in source.labels]
    if Users(config.settings.users).has_teams:
        exported.append(TEAM)
    for label in config.settings.alerts.unexported(exported):
        found = f"no source exports `{label}`, which is in `route_labels`, so no job can set it"
        by_user = ", give users a team in [users]" * (label.lower() == TEAM)
        fix = f"Add it to a source's `labels`{by_user}, or take it out of `alerts.route_labels`."
        yield Finding("note", "alerts", found, fix)


def _obstacle(directory: Path) -> str | None:
    """Say what stops this user from making a folder and writing in it."""
    nearest = state_folder.nearest_existing(directory)
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return None
    return f"{nearest} is not a folder that can be written"


def _check_state(config: Config) -> Finding:
    directory = config.state_dir
    if obstacle := _obstacle(directory):
        fix = "Set `state_dir` to a folder that this user may write."
        return Finding("FAULT", "state", obstacle, fix)
    if obstacle := state_folder.obstacle(directory):
        if config.default_state_dir:
            return Finding("note", "state", obstacle, "This node's daemon takes another folder.")
        return Finding("FAULT", "state", obstacle, "Set `state_dir` to a local disk.")
    return Finding("ok", "state", f"{directory} can be written")


async def _check_listeners(config: Config) -> AsyncIterator[Finding]:
    web = config.settings.web
    try:
        encrypts, authenticates = bool(access.server_tls(web)), bool(access.authorizations(web))
    except SettingsError as error:
        yield Finding("FAULT", "listener", str(error), "Mend this file, or its permissions.")
        return
    with contextlib.ExitStack() as sockets:
        if config.metrics_listen:
            yield await _check_address([config.metrics_listen], sockets, encrypts)
        wanted = choices(config.listen, is_default=config.default_listen)
        yield await _check_address(wanted, sockets, encrypts)
    for address in filter(None, (config.listen, config.metrics_listen)):
        if lacking := exposure(address, encrypts=encrypts, authenticates=authenticates):
            found = f"{address} is beyond loopback, with no {lacking}"
            yield Finding("note", "listener", found, "See the [web] settings.")
    for name in () if web.local_users == "everyone" else web.local_users:
        if not accounts.exists(name):
            found = f"`local_users` names {name}, which this machine does not know"
            yield Finding("FAULT", "listener", found, MEND_SETTING)


async def _check_address(
    wanted: Sequence[Address], sockets: contextlib.ExitStack, encrypts: bool
) -> Finding:
    first = wanted[0]
    owner, me = holder(first), os.geteuid()
    # An administrator checks the config of a service that runs under another account.
    ours = owner == me or (me == 0 and owner is not None and accounts.is_system(owner))
    if ours and await _is_daemon(first, encrypts):
        found = f"a traintrace of the account {accounts.account_name(owner or 0)} is on {first}"
        return Finding("note", "listener", found, "A second one needs an address of its own.")
    if isinstance(first, UnixAddress):  # to bind it would write a file
        if obstacle := _obstacle(Path(first.path).parent) or (owner is not None and in_use(first)):
            fix = "Put the socket in a folder that this user may write, as unix:PATH."
            return Finding("FAULT", "listener", f"{first}: {obstacle}", fix)
        return Finding("ok", "listener", str(first))
    try:
        host, port = bind_first(wanted, sockets)[0].getsockname()[:2]
    except StartError as error:
        return Finding("FAULT", "listener", str(error), "Choose another address.")
    if first.port not in (0, port):
        found = f"{first}: {in_use(first)}, so the daemon takes {host}:{port}"
        return Finding("note", "listener", found, "Your commands find it there by themselves.")
    return Finding("ok", "listener", str(first))


async def _is_daemon(address: Address, encrypts: bool) -> bool:
    if isinstance(address, UnixAddress):
        return True
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
    scheme = "https" if encrypts else "http"
    url = URL.build(scheme=scheme, host=host, port=address.port, path="/-/healthy")
    with contextlib.suppress(TransportError):
        async with new_session() as session:
            reply = await fetch(session, "GET", url, headers={}, tls=False, seconds=_PROBE_SECONDS)
        return reply.body.startswith(b"healthy\n")
    return False


async def _check_path(source: Source, watched: str) -> Finding:
    subject = f"{source.name}: {watched}"
    try:
        async with asyncio.timeout(source.settings.timeout):
            files, unreadable = await MountThread(watched).run(partial(_survey, source, watched))
    except TimeoutError:
        found = f"no answer within {brief_duration(source.settings.timeout)}"
        return Finding("FAULT", subject, found, "Check the mount, or watch a smaller tree.")
    except OSError as error:
        fix = "Correct the path, or let this user read it."
        return Finding("FAULT", subject, error.strerror or str(error), fix)
    if unreadable:
        found = f"{counted(len(unreadable), 'path')} cannot be read, such as {unreadable[0]}"
        return Finding("FAULT", subject, found, "Grant read access with a group or an ACL.")
    if not files:
        return Finding("note", subject, f"holds none of {Formats([source]).describe()} yet")
    return Finding("ok", subject, counted(files, "file"))


def _survey(source: Source, watched: str) -> tuple[int, list[str]]:
    files, root = FileSet([source]), root_of(watched)
    found = files.walker(root).walk()
    files.track(found, Committed({source.name: {}}, {}))
    files.recognise([root.path])
    ours = files.ours()
    closed = [path for path in ours if os.path.exists(path) and not os.access(path, os.R_OK)]
    return len(ours), sorted([*found.unreadable, *closed])


async def _check_pollers(source: Source) -> AsyncIterator[Finding]:
    # Jobs go first, so that the other collectors have some to ask about.
    schedules = sorted(source.schedules, key=lambda s: s.poller.name != JOBS_COLLECTOR)
    engine = Engine(Store(database.connect(None), 0), [source], Policy(), time.time())
    for schedule in schedules:
        finding = await _try_poll(source, schedule, engine)
        yield finding
        if finding.verdict == "FAULT" and schedule.poller.name == JOBS_COLLECTOR:
            return  # the rest would fail alike, and refused logins can lock a key
    for note in await source.platform.advise(source.settings) if source.platform.advise else ():
        yield Finding("note", source.name, *note)
    if program := first_setuid(source.platform.programs(source.settings)):
        found = f"{program} is setuid, so polls fail under a unit that sets NoNewPrivileges"
        yield Finding("note", f"{source.name}: systemd", found, ALLOW_SETUID)


async def _try_poll(source: Source, schedule: Schedule, engine: Engine) -> Finding:
    poller, now = schedule.poller, time.time()
    subject = f"{source.name}: {poller.name}"
    context = PollContext(now, engine.snapshot.known_jobs(source.name, now), {})
    try:
        batch = await poll_once(source, schedule, context, trial=True)
    except UnavailableError as error:
        return Finding("note", subject, f"not available, and will be left out: {error}")
    except PollError as error:
        return Finding("FAULT", subject, str(error), error.fix or _GENERAL_FIX)
    engine.apply(source.name, batch, now)
    about_jobs = poller.name == JOBS_COLLECTOR
    return Finding("ok", subject, ", ".join(_contents(batch, about_jobs)) or "no fault")


def _contents(batch: Batch, about_jobs: bool) -> Iterator[str]:
    if batch.observations or about_jobs:
        yield counted(len({seen.job_id for seen in batch.observations}), "job")
    for inventory in batch.inventories:
        for part, items in inventory.parts().items():
            if items is not inventory.queue_order:  # those are the jobs again
                yield counted(len(items), part.removesuffix("s").replace("_", " "))


async def _check_traces(config: Config) -> AsyncIterator[Finding]:
    warnings: list[str] = []
    try:
        receiver = find_receiver(config.settings.otlp, os.environ, warnings.append)
    except SettingsError as error:
        yield Finding("FAULT", "traces", str(error), MEND_SETTING)
        return
    for warning in warnings:
        yield Finding("note", "traces", warning)
    if receiver:
        yield await _check_receiver(receiver)
    elif not warnings:
        yield Finding("note", "traces", "no OTLP endpoint is set, so none will be sent")


async def _check_receiver(receiver: Receiver) -> Finding:
    receiver = replace(receiver, timeout=min(receiver.timeout, _RECEIVER_SECONDS))
    async with new_session() as session:
        outcome = await send(session, receiver, [])
    where = f"{receiver.url.host}:{receiver.url.port}"
    if outcome.fault is None:
        return Finding("ok", "traces", f"{where} accepted an empty request")
    fix = "It must speak OTLP over HTTP, usually on port 4318. Check the headers and `ca_file` too."
    return Finding("FAULT", "traces", outcome.fault, fix)


_TEST = Message("A test from traintrace", "Notifications will arrive here.")


async def _check_notify(config: Config, *, send_test: bool) -> AsyncIterator[Finding]:
    settings = config.settings
    try:
        receivers = open_audience(settings.notify, Users(settings.users)).receivers
    except SettingsError as error:
        yield Finding("FAULT", "notify", str(error), "Mend this file, or its permissions.")
        return
    if not send_test:
        for receiver in receivers:
            yield Finding("ok", receiver.name, "the URL is valid; --send-test would try it")
        return
    if not receivers:
        yield Finding("FAULT", "notify", "there is nowhere to send a test", "Add [[notify]].")
    faults = await asyncio.gather(*(send_message(receiver, _TEST) for receiver in receivers))
    for receiver, fault in zip(receivers, faults, strict=True):
        if fault:
            yield Finding("FAULT", receiver.name, fault, "Check the URL, and the way to its host.")
        else:
            yield Finding("ok", receiver.name, "it accepted a test message")
