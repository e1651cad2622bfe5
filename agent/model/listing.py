"""Which jobs a listing shows, and in what order.

A filter's meaning is given once, as tests on columns. Jobs in memory are put to those tests here,
and the archive runs the same tests as SQL.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from agent.model.conditions import ATTENTIONS
from agent.model.job import Job
from agent.model.states import ACTIVE
from agent.model.users import Owner, Users, without_team
from agent.model.values import earliest

Row = TypeVar("Row")
Comparison = Literal["in", "contains", "starts with", ">=", "<"]


class ColumnTest(NamedTuple):
    column: str  # one of `COLUMNS`
    comparison: Comparison
    value: Any


Clause = Sequence[ColumnTest]  # a job must pass at least one test of every clause


@dataclass(frozen=True, slots=True)
class JobFilter:
    text: str = ""
    source: str = ""
    states: tuple[str, ...] = ()  # may include "active"
    user: str = ""
    team: str = ""
    cause: str = ""  # these two keep the jobs that have such an attempt
    node: str = ""
    id_prefix: str = ""
    attention: tuple[str, ...] = ()  # may include "any"
    since: float | None = None  # these two keep the jobs that were under way between them
    until: float | None = None

    def clauses(
        self, users: Users, stated_users: Iterable[str], standing_for: Callable[[str], list[Job]]
    ) -> list[Clause]:
        """Give the filter as tests. `stated_users` are the jobs' users as platforms spell them."""
        needs_owners = self.user or self.team or self.text
        owners = {user: users.owner(user) for user in set(stated_users)} if needs_owners else {}
        tests = []
        if self.source:
            tests.append(ColumnTest("source", "in", {self.source}))
        if self.states:
            active = ACTIVE if "active" in self.states else ()
            tests.append(ColumnTest("state", "in", {*self.states, *active}))
        if self.user:
            tests.append(ColumnTest("user", "in", {u for u in owners if users.same(self.user, u)}))
        if self.cause:
            tests.append(ColumnTest("causes", "contains", self.cause))
        if self.node:
            tests.append(ColumnTest("nodes", "contains", self.node))
        if self.id_prefix:
            tests.append(ColumnTest("job_id", "starts with", self.id_prefix))
        if self.attention:
            wanted = ATTENTIONS if "any" in self.attention else self.attention
            tests.append(ColumnTest("attention", "in", {*wanted}))
        if self.since is not None:
            tests.append(ColumnTest("last_at", ">=", self.since))
        if self.until is not None:
            tests.append(ColumnTest("first_at", "<", self.until))
        words = self.text.casefold().split()
        clauses: list[Clause] = [[test] for test in tests]
        clauses += (_has_word(word, owners, standing_for(word)) for word in words)
        return [*clauses, _in_team(self.team.casefold(), owners)] if self.team else clauses


def _in_team(team: str, owners: Mapping[str, Owner]) -> Clause:
    members = {user for user, owner in owners.items() if (owner.team or "").casefold() == team}
    return [ColumnTest("user_without_team", "in", members), ColumnTest("own_team", "in", {team})]


def _has_word(word: str, owners: Mapping[str, Owner], standing_for_it: Iterable[Job]) -> Clause:
    """Look for a word in a job's own text, and in the name and team that the map of users adds."""
    others = {user: owner for user, owner in owners.items() if word not in user.casefold()}
    renamed = {user for user, owner in others.items() if word in (owner.user or "").casefold()}
    members = {user for user, owner in others.items() if word in (owner.team or "").casefold()}
    tests = [
        ColumnTest("search", "contains", word),
        ColumnTest("job_id", "in", {job.job_id for job in standing_for_it}),
        ColumnTest("user", "in", renamed),
        ColumnTest("user_without_team", "in", members),
    ]
    return [test for test in tests if test.value]


_COMPARISONS: dict[Comparison, Callable[[Any, Any], bool]] = {
    "in": lambda found, values: found in values,
    "contains": operator.contains,
    "starts with": str.startswith,
    ">=": operator.ge,
    "<": operator.lt,
}


def passing(
    rows: list[Row], clauses: Iterable[Clause], columns: Mapping[str, Callable[[Row], Any]]
) -> list[Row]:
    """Give the rows that meet every clause, in no order. As in SQL, None passes no test."""
    for clause in clauses:
        untried, rows = rows, []
        for column, comparison, value in clause:
            read, compare, failed = columns[column], _COMPARISONS[comparison], list[Row]()
            for row in untried:
                found = read(row)
                (rows if found is not None and compare(found, value) else failed).append(row)
            untried = failed
    return rows


def first_time(job: Job) -> float | None:
    starts = (phase.start for phase in job.phases[:1])
    return earliest(job.submitted_at, job.last_activity_at, *starts)


def stated_text(job: Job) -> str:
    """Give the part of the searched text that does not depend on the map of users."""
    facts, labels = job.facts, without_team(job.labels).values()
    words = (
        job.job_id,
        job.run_id,
        facts.name,
        facts.folder,
        facts.model,
        *job.stated_owner,
        *labels,
    )
    return " ".join(dict.fromkeys(filter(None, words))).casefold()


COLUMNS: dict[str, Callable[[Job], Any]] = {
    "source": lambda job: job.source,
    "job_id": lambda job: job.job_id,
    "state": lambda job: job.state,
    "attention": lambda job: job.attention,
    "user": lambda job: job.stated_owner.user or "",
    "user_without_team": lambda job: None if job.stated_owner.team else job.stated_owner.user,
    "own_team": lambda job: (job.stated_owner.team or "").casefold(),
    "causes": lambda job: [attempt.root_cause for attempt in job.attempts],
    "nodes": lambda job: [node for attempt in job.attempts for node in attempt.nodes],
    "search": stated_text,
    "first_at": first_time,
    "last_at": lambda job: math.inf if job.active else job.last_activity_at,
}


def folder_key(path: str) -> str:
    """Give the group key of the jobs in a folder, which is an absolute path or just its name."""
    return f"folder {path}"


Position = tuple[bool, float, int, str, str]


def position(job: Job) -> Position:
    """Give a key that sorts active jobs before the others, and the newest first in each.

    Of jobs with one time, shorter ids come first, which puts an array's tasks in order.
    """
    at = (job.active and job.submitted_at) or job.last_activity_at or 0.0
    return not job.active, -at, len(job.job_id), job.job_id, job.source
