"""Jobs on real clusters and databases, while nodes, drivers and the database itself die."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import cinn_ray
from cinn_ray.storage.connection import Database
from cinn_ray.storage.queries import describe_group, list_kernels
from tests import helpers
from tests.helpers import EXHAUSTIVE, LAYER_NORM, assert_within_reference, parse, save
from tests.scheduler.cluster import running_cluster

PATIENCE_SECONDS = 400
DRIVER = "cinn_ray" if EXHAUSTIVE else "tests.without_ray"  # Leases and commits are all the parent process's.
WIDTHS = (8, 12, 16, 20)
SIZES = (3, 9)  # One in each bucket of the range.


def model_text(width):
    return LAYER_NORM.replace("24", str(width))


def write_job(folder, widths, name="job.toml", extra="trials = 1"):
    models = [save(folder, model_text(width), f"{width}.onnx").name for width in widths]
    (folder / name).write_text(f'models = {json.dumps(models)}\n{extra}\n[dims]\nn = "2..16"\n')
    return folder / name


def start(*arguments, program="cinn_ray", **environment):
    command = [sys.executable, "-m", program, *map(str, arguments)]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, code=0):
    output, errors = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == code, output + errors
    return output if code == 0 else errors


def rows_of(db):
    return list_kernels(database) if (database := Database(db)).exists() else []


def await_rows(db, count, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while len(rows_of(db)) < count:
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.05)


def assert_every_kernel_serves(db, widths):
    for width in widths:
        model = cinn_ray.load(source := parse(model_text(width)), db, on_miss="error")
        for rows in (*SIZES, 99):
            feeds = {"x": helpers.random(rows, width), "w": helpers.random(width)}
            assert_within_reference(source, feeds, model.run(feeds))
        assert (model.stats.untuned_calls, model.stats.generic_calls) == (1, 1)


def test_a_submitted_job_outlives_a_node_and_a_database_restart(
    without_ray, tmp_path, db, postgres_server, postgres_url
):
    job = write_job(tmp_path, WIDTHS, extra="trials = 2")
    with running_cluster(nodes=3, environment={"PGPASSWORD": postgres_server.password}) as cluster:
        submitted = start(
            "submit", job, "--address", cluster.dashboard, "--db", postgres_url, "--wait", **cluster.client_environment
        )
        await_rows(postgres_url, len(WIDTHS), submitted)
        cluster.kill_node(1)
        at_the_fault = len(rows_of(postgres_url))
        postgres_server.restart(crash=True, down_seconds=1)
        finish(submitted)
    cinn_ray.warm(job, db=db, trials=0)
    disturbed, undisturbed = (
        [(row["fusion_hash"], row["target"], row["bucket"]) for row in rows_of(each)] for each in (postgres_url, db)
    )
    assert disturbed == undisturbed
    assert at_the_fault < len(disturbed)
    groups = [describe_group(Database(postgres_url), name) for name in {row[0] for row in disturbed}]
    assert {trial["outcome"] for group in groups for trial in group["trials"]} == {"timed"}, "a candidate was blamed"
    assert_every_kernel_serves(postgres_url, WIDTHS)


def test_a_killed_driver_is_taken_up_at_once_and_nothing_is_built_twice(tmp_path, db):
    job, moments, committed = write_job(tmp_path, WIDTHS), random.Random(0), []
    for count in (1, len(WIDTHS) + 1):
        with start("warm", job, "--db", db, "--workers=1", program=DRIVER) as driver:
            await_rows(db, count, driver)
            time.sleep(moments.uniform(0, 0.3))
            driver.kill()
        assert all(row in rows_of(db) for row in committed)
        committed = rows_of(db)
        with closing(sqlite3.connect(db)) as connection, connection:
            # A job that waited for these to expire would never end.
            assert connection.execute("UPDATE leases SET expires_at = expires_at + 1e6").rowcount
    summary = json.loads(finish(start("warm", job, "--db", db, "--json", program=DRIVER)))
    assert (summary["cached"], summary["compiled"]) == (len(committed), 3 * len(WIDTHS) - len(committed))
    assert all(row in rows_of(db) for row in committed)
    assert_every_kernel_serves(db, WIDTHS)


def test_four_drivers_tune_each_group_once(tmp_path, any_db):
    jobs = [write_job(tmp_path, (WIDTHS * 2)[number : number + 3], f"{number}.toml") for number in range(4)]
    drivers = [start("warm", job, "--workers=1", "--json", program=DRIVER, CINN_RAY_DB=str(any_db)) for job in jobs]
    summaries = [json.loads(finish(driver)) for driver in drivers]
    assert [summary["compiled"] + summary["cached"] for summary in summaries] == [9] * 4
    made = Counter()
    for group in (group for summary in summaries for group in summary["details"]):
        made[group["fusion_hash"]] += group["compiled"]
    assert list(made.values()) == [3] * len(WIDTHS)
    assert sum(summary["trials"] for summary in summaries) == len(WIDTHS)
    assert_every_kernel_serves(any_db, WIDTHS)


@pytest.mark.skipif(not EXHAUSTIVE, reason="It waits for 40 s.")
@pytest.mark.usefixtures("emulator", "pycuda")
def test_a_job_waits_for_the_gpu_that_it_names_only_if_told_to(tmp_path, db):
    with running_cluster(has_cinn_ray=True) as cluster:

        def warm(extra):
            job = write_job(tmp_path, WIDTHS[:1], extra=f'trials = 1\naddress = "{cluster.address}"\n{extra}')
            return start("warm", job, "--db", db, **cluster.client_environment)

        started = time.monotonic()
        assert "The Ray cluster has no free GPU" in finish(warm('targets = ["cuda"]'), code=1)
        waiting = warm(f'gpus = ["Emulated"]\nwait = {PATIENCE_SECONDS}')
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(1.5 * (time.monotonic() - started))  # Well past when a job that does not wait gives up.
        cluster.add_node(num_gpus=1)
        finish(waiting)
    assert [row["device"] for row in rows_of(db)] == [None, "Emulated GPU", "Emulated GPU"]
