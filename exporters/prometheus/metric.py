"""One row of the metric table, and its text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Generic, Literal, TypeVar

from prometheus_client.utils import floatToGoString

from agent.model.totals import Histogram

Subject = TypeVar("Subject")

# Label values in the order that the metric declares, or by name where the names vary.
LabelValues = tuple[str | None, ...] | dict[str, str]
# A sample whose value is None is left out: absent is not zero.
Sample = tuple[LabelValues, float | Histogram | None]


@dataclass(frozen=True, eq=False)
class Metric(Generic[Subject]):
    name: str
    type: Literal["gauge", "counter", "summary", "histogram"]
    help: str
    labels: tuple[str, ...]
    samples: Callable[[Subject], Iterable[Sample]]
    _: KW_ONLY
    stable: bool = True
    bounds: Sequence[float] = ()
    needs: str = ""  # an attribute of the subject. While that is empty, there are no samples

    @property
    def series_per_sample(self) -> int:
        return {"summary": 2, "histogram": len(self.bounds) + 3}.get(self.type, 1)

    def header(self, *, openmetrics: bool) -> bytes:
        family = self.name.removesuffix("_total") if openmetrics else self.name
        return f"# HELP {family} {self.help}\n# TYPE {family} {self.type}\n".encode()

    def render(self, subject: Subject, identity: str = "") -> bytes:
        """Give the sample lines. `identity` is the text of the labels that they all share."""
        lines: list[str] = []
        for values, value in self.samples(subject):
            if value is None:
                continue
            labels = identity
            if values:
                if isinstance(values, dict):
                    own = label_text(values.items())
                else:
                    own = _own_labels(self.labels, values)
                labels = f"{identity},{own}" if identity else own
            if isinstance(value, Histogram):
                lines += self._distribution(labels, value)
            else:
                braced = f"{{{labels}}}" if labels else ""
                lines.append(f"{self.name}{braced} {_number(value)}\n")
        return "".join(lines).encode(errors="replace")

    def _distribution(self, labels: str, value: Histogram) -> Iterator[str]:
        if self.type == "histogram":
            for bound, count in zip((*self.bounds, float("inf")), value.cumulative, strict=True):
                yield f'{self.name}_bucket{{{labels},le="{floatToGoString(bound)}"}} {count}\n'
        yield f"{self.name}_count{{{labels}}} {value.count}\n"
        yield f"{self.name}_sum{{{labels}}} {_number(value.sum)}\n"


def label_text(pairs: Iterable[tuple[str, str | None]]) -> str:
    return ",".join([f'{name}="{_escape(value or "")}"' for name, value in pairs])


@lru_cache(maxsize=1024)  # states, phases and reasons repeat from job to job
def _own_labels(names: tuple[str, ...], values: tuple[str | None, ...]) -> str:
    return label_text(zip(names, values, strict=True))


def _escape(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _number(value: float) -> str:
    if abs(value) < 2**53:
        return str(int(value)) if value == int(value) else repr(_without_noise(value))
    return "+Inf" if value == math.inf else str(floatToGoString(value))


def _without_noise(value: float) -> float:
    """Drop the digits that come only from adding and subtracting floats."""
    return round(value, 6) if abs(value) >= 1 else float(f"{value:.12g}")


def single(read: Callable[[Subject], float | None]) -> Callable[[Subject], list[Sample]]:
    """Make the `samples` of a metric that has no labels of its own."""
    return lambda subject: [((), read(subject))]
