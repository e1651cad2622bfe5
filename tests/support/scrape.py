"""One parsed answer from /metrics."""

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


class Scrape:
    def __init__(self, text: str) -> None:
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def select(self, name: str, **labels: str) -> list[Sample]:
        """The samples of that name that have at least these labels."""
        return [
            sample
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def value(self, name: str, **labels: str) -> float | None:
        sample = self._at_most_one(name, labels)
        return sample.value if sample else None

    def labels(self, name: str, **labels: str) -> dict[str, str]:
        sample = self._at_most_one(name, labels)
        return sample.labels if sample else {}

    def total(self, name: str, **labels: str) -> float:
        return sum(sample.value for sample in self.select(name, **labels))

    def state(self, job_id: str) -> str | None:
        return self.labels("training_job_state", job_id=job_id).get("state")

    def job_samples(self, job_id: str) -> list[Sample]:
        return [sample for sample in self.samples if sample.labels.get("job_id") == job_id]

    def operation_counts(self, sub_job_id: str) -> dict[str, float]:
        samples = self.select(
            "training_job_operation_duration_seconds_count", sub_job_id=sub_job_id
        )
        return {sample.labels["operation"]: sample.value for sample in samples}

    def _at_most_one(self, name: str, labels: dict[str, str]) -> Sample | None:
        samples = self.select(name, **labels)
        assert len(samples) <= 1, f"{name}{labels} matches several series: {samples}"
        return samples[0] if samples else None
