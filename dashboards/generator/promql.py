"""The PromQL idioms that the dashboards share.

Two agents may watch one source, so a series is reduced with `max` or `topk` before it is added
to another or joined.
"""

from collections.abc import Callable, Sequence

AGENTS = 'job=~"$job", instance=~"$instance"'
JOB_KEY = "source, job_id"

Selector = Callable[..., str]


def _selector(scope: str) -> Selector:
    return lambda metric, *matchers: f"{metric}{{{', '.join([scope, *matchers])}}}"


of_agents = _selector(AGENTS)
of_sources = _selector(f'{AGENTS}, source=~"$source"')
of_this_source = _selector(f'{AGENTS}, source="$source"')
of_this_job = _selector(f'{AGENTS}, source="$source", job_id="$job_id"')


def once(series: str, by: str) -> str:
    """One series for each set of `by` labels, however many agents report it."""
    return f"max by ({by}) ({series})"


def total(series: str, own_labels: str, by: str = "") -> str:
    """The sum of a per-source metric. `own_labels` are all that it has besides `source`."""
    return f"sum by ({by}) ({once(series, f'source, {own_labels}')})"


def last(series: str) -> str:
    """The last value in the dashboard's range, since a finished job's series leave."""
    return f"last_over_time({series}[$__range])"


def latest(info: str, key: str = JOB_KEY) -> str:
    """Of the label sets that a 1-valued series had in the range, the newest for each key."""
    seen_at = f"{info} * time()"
    return f"topk by ({key}) (1, {seen_at} or max_over_time(({seen_at})[$__range:1m]))"


def joined(rows: str, key: str, info: str, on: str, labels: str) -> str:
    """`rows`, one for each `key`, with `labels` copied from `info` where that has a match."""
    each_row = f"group by ({key}) ({rows})"
    copied = f"{each_row} * on ({on}) group_left ({labels}) group by ({on}, {labels}) ({info})"
    return f"({copied} or on ({key}) {each_row})"


def relabel(series: str, old: str, new: str, only: str = ".*") -> str:
    return f'label_replace({series}, "{new}", "$1", "{old}", "({only})")'


def tagged(series: str, label: str, value: str) -> str:
    return f'label_replace({series}, "{label}", "{value}", "", "")'


def milliseconds(seconds: str) -> str:
    return f"1000 * {seconds}"


def age(timestamp: str) -> str:
    """A timestamp's age at the scrape, because a link's range may end in the future."""
    return f"timestamp({timestamp}) - {timestamp}"


def per_second(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


def numbered(select: Selector, metric: str, label: str, values: Sequence[str]) -> str:
    """A label's value as its position in `values`, which a timeline maps back to text."""
    selectors = (select(metric, f'{label}="{value}"') for value in values)
    return " or ".join(f"{series} * {number}" for number, series in enumerate(selectors))


def gained(counter: str) -> str:
    """What a per-source counter gained over the range, exactly.

    increase() extrapolates, and misses the value that a series is born with, which here is all of
    a user's first job. A series was born in the range if it has fewer samples than one that its
    source always has. increase() is used only for a counter that was reset.
    """
    window = f"{counter}[$__range]"
    always = of_sources("traintrace_series_hidden")
    was_there = (
        f"count_over_time({window}) >= bool on (job, instance, source) group_left () "
        f"count_over_time({always}[$__range])"
    )
    at_start = f"{counter} offset $__range or min_over_time({window}) * ({was_there})"
    return f"(increase({window}) and resets({window}) > 0) or ({last(counter)} - ({at_start}))"


def by_part(series: str) -> str:
    """Name each sub-job without the job's id, which its own begins with."""
    return once(f'label_replace({series}, "part", "$1", "sub_job_id", "(?:[^:]*:)?(.*)")', "part")
