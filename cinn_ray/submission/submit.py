"""Handing a job to a cluster that shares no disk with this machine, and need not have cinn-ray."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from cinn_ray.backends.targets import family_name
from cinn_ray.errors import UsageError
from cinn_ray.formats.jobs import new_job_id
from cinn_ray.scheduler.jobs import JobRecord, JobServer
from cinn_ray.storage.connection import Database
from cinn_ray.submission.job_archive import pack
from cinn_ray.submission.requirements import requirements
from cinn_ray.warming.history import whoami
from cinn_ray.warming.job import Job

_BUILDERS_EXTRAS = {"cuda": ("nvrtc", "triton"), "hip": ("triton",)}


@dataclass(frozen=True)
class Submission:
    """A job that a cluster's job server has accepted."""

    server: JobServer
    record: JobRecord
    skipped: list[str]  # These models could not be read.


def submit_job(job: Job, address: str | None, install: bool, warn: Callable[[str], None]) -> Submission:
    """Send the job's archive and this package to the job server at `address`.

    The database is not opened here, since it may be within the cluster's reach only.
    """
    database = Database(job.db)
    if not database.is_server:
        raise UsageError(
            f"A submitted job cannot store its kernels in the SQLite file {database}: the cluster does not share this "
            "machine's disk, and a file that it wrote on its own would be lost with the node. "
            "Give --db postgresql://USER@HOST/NAME."
        )
    server, needs = JobServer(address), requirements("postgres")
    extras = [extra for target in job.targets for extra in _BUILDERS_EXTRAS.get(family_name(target), ())]
    with TemporaryDirectory(prefix="cinn-") as temporary:
        folder, package = Path(temporary, "job"), Path(temporary, "cinn_ray")
        folder.mkdir()
        job = replace(job, db=database.public_url, submission_id=new_job_id(), submitted_by=whoami())
        names, skipped = pack(job, folder, warn)
        # In a copy, links are real folders, and no .gitignore above it hides a file from Ray.
        shutil.copytree(Path(__file__).parents[1], package, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "requirements.txt").write_text("\n".join(needs), "utf-8")
        record = server.submit(
            "exec python -m cinn_ray.cli.entry warm-archive",
            folder,
            package,
            requirements("postgres", *extras) if install else (),
            job_id=job.submission_id,
            models=names,
            targets=job.targets,
            db=database.public_url,
        )
    if database.has_password:
        warn(
            "The database's secrets were left out, because Ray shows a job's settings to every client. The "
            f"environment of the cluster's head node must supply {database.secrets_left_out}."
        )
    return Submission(server, record, skipped)
