"""Showing how far a job has come: as a bar on a terminal, and elsewhere as lines of a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cinn_ray.cli.terminal import console
from cinn_ray.formats.jobs import PROGRESS_LINE, Progress

_LOG_SECONDS = 10


class ProgressLog:
    """Prints a job's id, and then a line at each tenth of its kernels, or every few seconds while the count moves."""

    def __init__(self) -> None:
        self._last, self._logged_at = Progress(job=""), 0.0

    def __call__(self, progress: Progress) -> None:
        last, now = self._last, time.monotonic()
        if progress.job != last.job:
            console(stderr=True).print(f"Job {progress.job}")
        elif _tenth(progress) == _tenth(last) and (progress.done == last.done or now < self._logged_at + _LOG_SECONDS):
            return
        self._last, self._logged_at = progress, now
        console(stderr=True).print(f"{PROGRESS_LINE}{progress}")


def _tenth(progress: Progress) -> int:
    return 10 * progress.done // max(progress.total, 1)


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield the function that a job tells its progress."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        yield ProgressLog()
        return
    from rich import progress as bars

    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=errors, refresh_per_second=2, transient=True) as bar:
        task = bar.add_task("Planning", total=None)
        yield lambda it: bar.update(task, description=f"{PROGRESS_LINE}{it}", completed=it.done, total=it.total)
