"""Jobs as the database keeps them."""

import json
import time
import tomllib
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.cli.progress import ProgressLog
from cinn_ray.errors import BuildError
from cinn_ray.formats.jobs import Progress
from cinn_ray.formats.versions import RELEASE
from cinn_ray.storage import jobs
from cinn_ray.storage.connection import Database
from cinn_ray.submission import job_archive
from cinn_ray.tuning.task import TaskResult
from cinn_ray.warming.history import JobHistory, whoami
from cinn_ray.warming.job import Job, make_job
from cinn_ray.warming.run import run_job
from tests.helpers import save
from tests.storage.released import unpack
from tests.storage.samples import execute
from tests.warming.test_coordinator import HASHES, InstantRay, coordinate
from tests.without_ray import InProcessJob

NEGATE = "(float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)


def test_a_job_is_listed_and_its_kernels_name_it_even_in_a_bundle(any_db, tmp_path, program, request):
    summary = cinn_ray.warm(save(tmp_path, NEGATE), {"n": 7}, "cpu", any_db, trials=0)
    assert cinn_ray.warm(tmp_path / "model.onnx", {"n": 7}, "cpu", any_db, trials=0).job is None
    (listed,) = json.loads(program("jobs", "ls", "--db", any_db, "--json").out)
    shown = program("jobs", "show", summary.job, "--db", any_db, "--json").out
    assert json.loads(shown) == listed | {"summary": json.loads(json.dumps(asdict(summary)))}
    assert [listed[name] for name in ("kind", "status", "started_by", "done", "total")] == [
        *("warm", "succeeded", whoami(), 2, 2)
    ]
    assert (listed["settings"]["dims"], listed["settings"]["trials"]) == ({"n": [7, 7]}, 0)
    assert "succeeded  " in program("jobs", "ls", "--db", any_db).out
    assert "progress   2/2\n" in program("jobs", "show", summary.job, "--db", any_db).out
    assert "has no job 'other'" in program("jobs", "show", "other", "--db", any_db, code=2).err
    assert execute(any_db, "SELECT DISTINCT status FROM cinn_jobs WHERE id IN (SELECT job FROM cinn_kernels)") == [
        ("succeeded",)
    ]
    if isinstance(any_db, str):
        assert request.getfixturevalue("postgres_server").password not in shown
    program("report", "--output", "report.html", "--db", any_db)
    assert summary.job in (page := Path("report.html").read_text()) and str(tmp_path) not in page

    KernelDatabase(any_db).export("bundle.db")
    KernelDatabase("other.db").import_("bundle.db")
    text = program("db", "show", summary.details[0].fusion_hash, "--db", "other.db").out
    assert f"2 kernels from job {summary.job}, built on {listed['host']} by cinn-ray {RELEASE}; " in text


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), "stopped"), (BuildError("Ray died."), "failed")])
def test_a_job_that_is_cut_short_says_so(db, tmp_path, monkeypatch, error, status):
    def receive(*_):
        raise error

    monkeypatch.setattr(InProcessJob, "receive", receive)
    with pytest.raises(type(error)):
        cinn_ray.warm(save(tmp_path, NEGATE), {"n": 7}, "cpu", db)
    (job,) = KernelDatabase(db).jobs()
    assert (job["status"], job["failures"], job["total"]) == (status, [*error.args], 2)


def test_a_submitted_job_is_listed_under_its_id_even_if_it_builds_nothing(tuned, db, tmp_path):
    job = replace(make_job(tuned, {"n": 9}, "cpu", db=str(db)), submission_id="cinn-ray-1", submitted_by="ann@laptop")
    job_archive.pack(job, tmp_path, pytest.fail)
    assert run_job(job_archive.unpack(tmp_path)).compiled == 0
    found = KernelDatabase(db).job("cinn-ray-1")
    assert (found["kind"], found["status"], found["started_by"]) == ("submit", "succeeded", "ann@laptop")


def test_heartbeats_bring_progress_and_without_them_a_job_is_lost(any_db, monkeypatch):
    def status():
        (job,) = KernelDatabase(any_db).jobs()
        assert execute(any_db, "SELECT status, seconds_left FROM cinn_jobs") == [(job["status"], job["seconds_left"])]
        return job["status"], job["done"], job["seconds_left"]

    monkeypatch.setattr(jobs, "HEARTBEAT_SECONDS", 0.01)
    with JobHistory(Database(any_db), Job(), "warm") as history:
        history.note(Progress(history.id, 3, 10, seconds_left=70))
        history.begin(Job(), [])
        assert status() == ("running", 3, 70)
        history.note(Progress(history.id, 4, 10, seconds_left=60))
        deadline = time.monotonic() + 30
        while KernelDatabase(any_db).jobs()[0]["done"] != 4:
            assert time.monotonic() < deadline
        monkeypatch.setattr(jobs, "save_job", lambda *_: None)  # It is as if it had been killed.
    execute(any_db, f"UPDATE jobs SET expires_at = expires_at - {jobs.LOST_SECONDS + 1}")
    assert status() == ("lost", 4, None)


def test_history_is_bounded_for_each_kind_and_keeps_what_runs(any_db, monkeypatch):
    def begin(kind):
        history = JobHistory(Database(any_db), Job(), kind)
        history.begin(Job(), [])
        return history

    monkeypatch.setattr(jobs, "MAX_JOBS_OF_A_KIND", 2)
    with begin("round") as running:
        ended = []
        for kind in ("warm", "round", "round", "round"):
            with begin(kind) as history:
                ended.append(history.id)
        assert {job["id"] for job in KernelDatabase(any_db).jobs()} == {running.id, ended[0], *ended[2:]}


def test_a_released_database_has_no_jobs_and_jobs_needs_one_place_to_ask(db, program):
    before = unpack(db).read_bytes()
    assert (json.loads(program("jobs", "ls", "--db", db, "--json").out), db.read_bytes()) == ([], before)
    assert "--address http://HOST" in program("jobs", "ls", code=2).err
    assert "not both" in program("jobs", "ls", "--db", db, "--address", "127.0.0.1:1", code=2).err


def test_progress_counts_a_search_under_way_and_names_a_failure_at_once(db):
    class HalfwayRay(InstantRay):
        def receive(self, seconds):
            number, task = self._in_flight[0]
            if task.trials and number not in halved:
                halved.add(number)
                return [(number, 0.5)]
            return super().receive(seconds)

        def _result(self, task):
            return TaskResult(failure="it broke") if task.trials and task.info.hash == HASHES[1] else result(task)

    seen, halved, result = [], set(), InstantRay()._result
    coordinate(db, HalfwayRay(), on_progress=seen.append)
    assert [each.done for each in seen] == list(range(10))
    assert [each.seconds_left is None for each in seen] == [True] * 4 + [False] * 6
    assert (seen[5].failed, seen[5].failures[0].endswith("it broke"), seen[-1].seconds_left) == (2, True, 0)


def test_the_log_moves_long_before_the_first_tenth(capsys, monkeypatch):
    log = ProgressLog()
    for now, done in [(100, 0), (101, 3), (111, 3), (200, 3), (201, 4), (202, 25)]:
        monkeypatch.setattr("cinn_ray.cli.progress.time", type("Clock", (), {"monotonic": lambda now=now: now}))
        log(Progress("cinn-ray-1", done, 247, seconds_left=600 * (done > 3)))
    assert [line.removeprefix("Building kernels: ") for line in capsys.readouterr().err.splitlines()] == [
        *("Job cinn-ray-1", "0/247", "3/247", "4/247, about 10 min left", "25/247, about 10 min left")
    ]


def test_the_release_is_that_of_the_package():
    assert tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"] == RELEASE
