"""Loaded models' `stats` as Prometheus metrics."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from cinn_ray.runtime.model import Model

if TYPE_CHECKING:
    from prometheus_client.core import CounterMetricFamily

_COUNTERS = {
    "hits": "Groups whose kernels were found in the database.",
    "compiles": "Groups that were compiled while loading.",
    "untuned_calls": "Calls in which some kernel had not been tuned for the shape.",
    "generic_calls": "Calls in which a shape fell outside the stored buckets.",
    "refreshed_kernels": "Kernels that were taken by a refresh.",
}


class StatsCollector:
    """Reads the counters of some models at each scrape, so that a call pays nothing for them."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        """The keys become the label `model`. Models may be added to the mapping, or removed, at any time."""
        self._models = models

    def collect(self) -> Iterator["CounterMetricFamily"]:
        from prometheus_client.core import CounterMetricFamily  # It is no dependency, but whoever scrapes has it.

        models = list(self._models.items())
        for counter, description in _COUNTERS.items():
            family = CounterMetricFamily(f"cinn_ray_model_{counter}", description, labels=["model", "target"])
            for name, model in models:
                family.add_metric([name, model.target], getattr(model.stats, counter))
            yield family
