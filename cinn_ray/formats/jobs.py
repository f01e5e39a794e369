"""What a running job says of itself, to its log, its row in the database and Ray's metrics."""

import secrets
from dataclasses import dataclass

from cinn_ray.util.units import format_time

ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"  # It names the job server that jobs are submitted to.
ID_PREFIX = "cinn-ray-"
PROGRESS_LINE = "Building kernels: "  # A log's lines of progress start with this.


def new_job_id() -> str:
    return ID_PREFIX + secrets.token_hex(4)


@dataclass(frozen=True)
class Progress:
    """How far a job has come, in kernels. A search that is under way counts for its share of its buckets."""

    job: str
    done: int = 0
    total: int = 0
    failed: int = 0  # So many of those that are done could not be made.
    trials: int = 0
    seconds_left: float | None = None
    failures: tuple[str, ...] = ()

    def __str__(self) -> str:
        failed = f", {self.failed} failed" if self.failed else ""
        left = f", about {format_time(self.seconds_left)} left" if self.seconds_left else ""
        return f"{self.done}/{self.total}{failed}{left}"
