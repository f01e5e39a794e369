"""A job's progress as metrics of Ray's own, which the node that runs its driver exports to Prometheus."""

from ray.util.metrics import Gauge

from cinn_ray.scheduler.messages import JobState

_GAUGES = {
    "kernels": "Kernels that the job has to build or tune.",
    "kernels_done": "Those of them that are done, or have failed.",
    "kernels_failed": "Those of them that could not be made.",
    "trials": "Candidates that its finished searches tried.",
    "seconds_left": "An estimate of the time until it ends.",
    "builders": "Builders that it may use.",
    "waiting_calls": "Builds, checks and timings that wait for a worker.",
}


class JobMetrics:
    """The gauges of one job, whose id is their tag `job_id`. Prometheus keeps the label `job` for itself."""

    def __init__(self) -> None:
        self._gauges = {name: Gauge(f"cinn_job_{name}", text, ("job_id",)) for name, text in _GAUGES.items()}

    def publish(self, state: JobState) -> None:
        progress = state.progress
        values = {
            "kernels": progress.total,
            "kernels_done": progress.done,
            "kernels_failed": progress.failed,
            "trials": progress.trials,
            "seconds_left": progress.seconds_left,
            "builders": state.builders,
            "waiting_calls": state.waiting_calls,
        }
        for name, value in values.items():
            if value is not None:
                self._gauges[name].set(value, {"job_id": progress.job})
