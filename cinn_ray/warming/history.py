"""Keeping a job's row in the database up to date: its settings, its progress, a heartbeat, and how it ended."""

import getpass
import json
import os
import platform
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from types import TracebackType
from typing import Any, Self

import numpy as np

from cinn_ray.errors import DatabaseError
from cinn_ray.errors.quoting import warn
from cinn_ray.formats.jobs import Progress, new_job_id
from cinn_ray.formats.precision import name_with_precision
from cinn_ray.formats.versions import RELEASE
from cinn_ray.planning.planner import PlannedModel
from cinn_ray.storage import jobs
from cinn_ray.storage.connection import Database
from cinn_ray.storage.rows import Row
from cinn_ray.warming.coordinator import OnProgress
from cinn_ray.warming.job import FIELD_NAMES, OPTIONS, Job
from cinn_ray.warming.summary import Summary

_MAX_FAILURES = 100
_EXIT_SECONDS = 2.0


def whoami() -> str:
    """Return USER@HOST. A container's user may have only a number."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return f"{user}@{platform.node()}"


class JobHistory:
    """One job's row. Nothing is written before `begin`, so a job with nothing to do leaves the database as it is.

    A thread writes the heartbeats, since the job's own may be planning or waiting for a cluster for minutes.
    """

    def __init__(self, database: Database, job: Job, kind: str, on_progress: OnProgress = lambda _: None) -> None:
        self._database, self._started, self._on_progress = database, time.monotonic(), on_progress
        self.progress = Progress(job.submission_id or new_job_id())
        self.summary: Summary | None = None
        self._row: Row = {"kind": kind, "started_by": job.submitted_by or whoami(), "host": platform.node()}
        self._has_ended = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._beat, name="cinn-ray heartbeat", daemon=True)

    @property
    def id(self) -> str:
        return self.progress.job

    @property
    def has_begun(self) -> bool:
        return self._heartbeat_thread.ident is not None

    def begin(self, job: Job, models: Sequence[PlannedModel]) -> None:
        """Store the job as running. A second call only brings the settings up to date."""
        self._row |= {"version": RELEASE, "status": "running", "settings": _settings(job, models)}
        if not self.has_begun:
            self._database.retry(self._save)
            self._heartbeat_thread.start()

    def note(self, progress: Progress) -> None:
        self.progress = progress
        self._on_progress(progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if not self.has_begun:
            return
        ending: Row = {"status": "stopped", "seconds_left": None}
        if self.summary:
            ending["status"] = "failed" if self.summary.failed else "succeeded"
            ending |= {"failures": self.summary.failures[:_MAX_FAILURES], "failed": self.summary.failed}
            ending["summary"] = asdict(self.summary)
        elif isinstance(error, Exception):
            ending |= {"status": "failed", "failures": [*self.progress.failures[:_MAX_FAILURES], str(error)]}
        self._row = self._row | ending
        self._has_ended.set()
        # Neither driver can bound its wait for a stuck database, and whoever stops a job wants it gone.
        self._heartbeat_thread.join(_EXIT_SECONDS if error else None)

    def _beat(self) -> None:
        while not self._has_ended.wait(jobs.HEARTBEAT_SECONDS):
            with suppress(DatabaseError):  # The job's own writes decide whether it can go on.
                self._save()
        try:
            self._database.retry(self._save)
        except DatabaseError as error:
            warn(f"{error} The end of job {self.id} is not recorded, so it will show as lost.", stacklevel=1)

    def _save(self) -> None:
        row = asdict(self.progress)
        row |= {"id": row.pop("job"), "failures": row["failures"][:_MAX_FAILURES]}
        row["seconds"] = round(time.monotonic() - self._started, 3)
        jobs.save_job(self._database, row | self._row)


def _settings(job: Job, models: Sequence[PlannedModel]) -> dict[str, Any]:
    """Return a job's options as JSON, by their keys. The two that name databases may hold passwords, and stay out."""
    settings = {key: getattr(job, FIELD_NAMES[key]) for key, option in OPTIONS.items() if option.file or key == "cache"}
    del settings["db"]
    labels = [name_with_precision(model.label, model.key) for model in models]
    own_dims = {label: model.own_ranges for label, model in zip(labels, models, strict=True) if model.own_ranges}
    settings |= {"models": list(dict.fromkeys(labels)), "model_dims": own_dims}
    settings["values"] = {name: np.asarray(value).tolist() for name, value in job.values.items()}
    parsed: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return parsed
