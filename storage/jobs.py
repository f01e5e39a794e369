"""The history of jobs. A job rewrites its own row every few seconds, and one that stops doing so shows as lost."""

from datetime import UTC, datetime

import sqlalchemy as sa

from cinn_ray.errors import UsageError
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.raw_sql import Reader, has_checks
from cinn_ray.storage.rows import Row, as_dicts, timestamp
from cinn_ray.storage.schema import jobs

HEARTBEAT_SECONDS = 5.0
LOST_SECONDS = 60.0
MAX_JOBS_OF_A_KIND = 500  # A watcher's rounds thus never push out the jobs that people started.

_NEWEST_FIRST = jobs.c.started_at.desc()


def save_job(database: Database, row: Row) -> None:
    """Write a job's row, with a heartbeat. A new job takes the place of the oldest of its kind that has ended."""
    beat = {"seen_at": sa.func.now(), "expires_at": database.now + LOST_SECONDS}
    with database.writing() as connection:
        if not connection.execute(sa.update(jobs).filter_by(id=row["id"]).values(row | beat)).rowcount:
            # It may have been planning for a while before its first write.
            start = connection.execute(sa.select(database.now)).scalar_one() - row["seconds"]
            connection.execute(sa.insert(jobs).values(row | beat | {"started_at": datetime.fromtimestamp(start, UTC)}))
            oldest = sa.select(jobs.c.id).filter_by(kind=row["kind"]).order_by(_NEWEST_FIRST).offset(MAX_JOBS_OF_A_KIND)
            has_ended = (jobs.c.status != "running") | (jobs.c.expires_at < database.now)
            connection.execute(sa.delete(jobs).where(jobs.c.id.in_(oldest), has_ended))


def list_jobs(database: Database, limit: int | None = None) -> list[Row]:
    """Return the newest jobs without their summaries, the oldest first."""
    columns = [column for column in jobs.c if column.name != "summary"]
    return _read(database, sa.select(*columns).order_by(_NEWEST_FIRST).limit(limit))[::-1]


def find_job(database: Database, job_id: str) -> Row:
    if found := _read(database, sa.select(jobs).filter_by(id=job_id)):
        return found[0]
    raise UsageError(
        f"{database} has no job {job_id!r}. {database.hint('jobs ls')} lists those that it has. "
        "A submitted job comes there once the cluster has started it."
    )


@retried
def _read(database: Database, query: "sa.Select[*tuple[object, ...]]") -> list[Row]:
    database.require()
    with database.reading() as connection:
        if not has_checks(Reader.on(connection)):  # Schema 0003 has no jobs either.
            return []
        rows = as_dicts(connection.execute(query.add_columns(database.now.label("now"))))
    for row in rows:
        if row.pop("expires_at") < row.pop("now") and row["status"] == "running":
            row |= {"status": "lost", "seconds_left": None}
        row |= {name: timestamp(row[name]) for name in ("started_at", "seen_at")}
    return rows
