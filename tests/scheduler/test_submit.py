"""submit and jobs, against a real job server whose nodes do not have cinn-ray."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock
from urllib.request import Request, urlopen

import numpy as np
import onnx
import pytest

import cinn_ray
from cinn_ray.frontends.onnx.source import OnnxSource
from cinn_ray.planning.demand import collect_demands
from cinn_ray.planning.planner import plan_model
from cinn_ray.scheduler import jobs
from cinn_ray.submission import job_archive, submit
from cinn_ray.submission.requirements import requirements, unmet
from cinn_ray.submission.submit import submit_job
from cinn_ray.warming.job import make_job
from tests.helpers import parse, random, save
from tests.scheduler.cluster import free_port, running_cluster
from tests.storage.keys import write_key

SCALE = "(float[n, 4] x) => (float[n, 4] y) { scaled = Mul(x, w) y = Add(scaled, bias) }"
NEGATE = "(float[3] x) => (float[3] y) { y = Neg(x) }"
WEIGHTS = {"w": random(4), "bias": np.array(0.5, np.float32)}
NOWHERE = "postgresql://nobody@127.0.0.1:1/kernels"


@pytest.fixture(scope="module")
def cluster(postgres_server):
    with running_cluster(environment={"PGPASSWORD": postgres_server.password}) as cluster:
        yield cluster


@pytest.fixture
def start(cluster):
    def start(*arguments, **variables):
        # An exported RAY_ADDRESS must not take the place of --address.
        environment = os.environ | cluster.client_environment | {"RAY_ADDRESS": "http://127.0.0.1:1"} | variables
        command = [sys.executable, "-m", "cinn_ray", *map(str, arguments), "--address", cluster.dashboard]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


@pytest.fixture
def run(start):
    def run(*arguments, code=0, **variables):
        process = start(*arguments, **variables)
        out, err = process.communicate(timeout=240)
        assert process.returncode == code, out + err
        return out, err

    return run


def job_file(folder, *models, more=""):
    (folder / "job.toml").write_text(f"models = {json.dumps(models)}\ntrials = 0\n{more}")
    return folder / "job.toml"


def ask(cluster, body=None):
    """Ray's own records, or a job that cinn-ray did not submit."""
    headers = {"Authorization": f"Bearer {cluster.token}", "Content-Type": "application/json"}
    with urlopen(Request(f"{cluster.dashboard}/api/jobs/", body and json.dumps(body).encode(), headers)) as answer:
        return answer.read()


def command_lines():
    lines = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            lines.add(path.read_bytes())
    return lines


def test_a_job_fills_the_database_for_the_original_models_and_shows_no_secret(
    tmp_path, cluster, start, run, postgres_server, postgres_url, monkeypatch
):
    for name in "ab":
        (tmp_path / name).mkdir()
    scale, negate = save(tmp_path / "a", SCALE, **WEIGHTS), save(tmp_path / "b", NEGATE)
    (tmp_path / "broken.onnx").write_text("not a model")
    dims = "dims = { n = 2, of_broken = 3 }\nshapes = [{ dims = { n = 2, of_broken = 3 }, weight = 2 }]"
    file = job_file(tmp_path, "a/model.onnx", "broken.onnx", "b/model.onnx", more=dims)
    key = write_key(tmp_path, "head")  # The head node is this machine.
    process, seen = start("submit", file, "--wait", "--json", "--sign", key.private, CINN_RAY_DB=postgres_url), set()
    while process.poll() is None:
        seen |= command_lines()
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=0.2)
    out, err = process.communicate()

    record = json.loads(out)
    assert (process.returncode, record["status"], record["exit_code"]) == (1, "succeeded", 0), err
    assert (record["models"], record["skipped"]) == (["a/model.onnx", "b/model.onnx"], ["broken.onnx"])
    assert "broken.onnx is left out" in err and "PGPASSWORD" in err and "0 cached, 0 failed" in err
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", key.public)
    x = random(2, 4)
    y = cinn_ray.load(scale, db=postgres_url, on_miss="error").run({"x": x})["y"]
    np.testing.assert_allclose(y, x * WEIGHTS["w"] + 0.5, atol=1e-6)
    assert cinn_ray.load(negate, db=postgres_url, on_miss="error").stats.hits == 1

    log, _ = run("jobs", "logs", record["id"])
    assert log in err and "Building kernels" in log
    stored = cinn_ray.KernelDatabase(postgres_url).job(record["id"])
    assert (stored["kind"], stored["status"], stored["summary"]["failed"]) == ("submit", "succeeded", 0)
    assert f"progress   {stored['total']}/{stored['total']}\n" in run("jobs", "show", record["id"])[0]
    ray_logs = [path.read_bytes() for path in (cluster.folder / "session_latest/logs").rglob("*") if path.is_file()]
    assert ray_logs and any(b"warm-archive" in line for line in seen)
    uploaded = [
        path.read_bytes() for path in cluster.folder.glob("session_latest/runtime_resources/**/*.*") if path.is_file()
    ]
    secret = Path(key.private).read_bytes().splitlines()[1]
    assert uploaded
    for text in (out.encode(), err.encode(), ask(cluster), *ray_logs, *seen, *uploaded):
        assert postgres_server.password.encode() not in text and secret not in text


def test_wait_ends_with_the_code_of_a_job_that_fails(tmp_path, run):
    save(tmp_path, NEGATE)
    out, _ = run("submit", job_file(tmp_path, "model.onnx"), "--db", NOWHERE, "--wait", code=2)
    assert "error: " in out and "127.0.0.1:1" in out
    assert "failed\nexit code  2\n" in run("jobs", "show", out.split()[0])[0]


def test_the_log_names_what_the_cluster_lacks(tmp_path, cluster, run):
    save(tmp_path, NEGATE)
    (link,) = cluster.site_packages.glob("typer-*.dist-info")
    link.rename(tmp_path / link.name)
    try:
        out, _ = run("submit", job_file(tmp_path, "model.onnx"), "--db", NOWHERE, "--wait", code=1)
    finally:
        (tmp_path / link.name).rename(link)
    assert "lacks typer>=" in out and "--install" in out


def test_ctrl_c_leaves_a_job_running_and_cancel_stops_it(tmp_path, cluster, start, run):
    save(tmp_path, NEGATE)
    ask(cluster, {"entrypoint": "true", "submission_id": "foreign"})
    with socket.create_server(("127.0.0.1", 0)) as silent:  # A database that never answers keeps the job busy.
        db = f"postgresql://nobody@127.0.0.1:{silent.getsockname()[1]}/kernels?connect_timeout=200"
        process = start("submit", job_file(tmp_path, "model.onnx"), "--db", db, "--wait")
        job_id = process.stdout.readline().strip()
        silent.settimeout(120)
        with silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert f"jobs cancel {job_id}" in process.communicate(timeout=30)[1] and process.returncode == 130
            listed = {row["id"]: row["status"] for row in json.loads(run("jobs", "ls", "--json")[0])}
            assert listed[job_id] == "running" and "foreign" not in listed
            assert "is stopped" in run("jobs", "cancel", job_id)[0]
    out, err = run("jobs", "logs", job_id, "--follow")
    assert "Traceback" not in out and err == f"{job_id} stopped.\n"


def test_a_submitted_watcher_tunes_what_a_server_records_until_it_is_cancelled(tmp_path, run, postgres_url):
    (tmp_path / "job.toml").write_text("misses = true\nwatch = true\ntrials = 1")
    job_id = run("submit", tmp_path / "job.toml", "--db", postgres_url)[0].strip()
    model, x = cinn_ray.load(save(tmp_path, SCALE, **WEIGHTS), db=postgres_url, on_miss="record"), random(9, 4)
    model.run({"x": x})
    model.flush()
    database, deadline = cinn_ray.KernelDatabase(postgres_url), time.monotonic() + 400
    while not any(job["kind"] == "round" and job["status"] != "running" for job in database.jobs()):
        assert time.monotonic() < deadline, run("jobs", "logs", job_id)
        time.sleep(0.5)
    model.refresh()
    assert model.stats.untuned_calls == 1
    np.testing.assert_allclose(model.run({"x": x})["y"], x * WEIGHTS["w"] + 0.5, atol=1e-6)
    assert model.stats.untuned_calls == 1
    assert "is stopped" in run("jobs", "cancel", job_id)[0]
    listed = [(job["id"] == job_id, job["kind"], job["status"], job["done"]) for job in database.jobs()]
    assert listed == [(True, "watch", "stopped", 1), (False, "round", "succeeded", 1)]


def test_a_watcher_travels_with_the_ranges_of_the_models_that_it_will_find(tmp_path):
    (tmp_path / "job.toml").write_text('misses = true\nwatch = true\ndims = { n = "1..8" }')
    job_archive.pack(make_job(tmp_path / "job.toml"), tmp_path, warn=pytest.fail)
    job = job_archive.unpack(tmp_path)
    assert (job.ranges, job.targets) == ({"n": (1, 8)}, ())  # The recorded shapes name the targets.


def test_a_wrong_id_or_token_is_one_clear_error(run):
    assert "has no cinn-ray job 'cinn-ray-0'" in run("jobs", "cancel", "cinn-ray-0", code=2)[1]
    for variables in ({"RAY_AUTH_TOKEN": "wrong"}, {"RAY_AUTH_TOKEN": ""}):
        (line,) = run("jobs", "ls", code=2, **variables)[1].splitlines()
        assert "RAY_AUTH_TOKEN" in line


@pytest.mark.parametrize("address", [None, "auto", "local", "ray://127.0.0.1:1", "http://me:secret@127.0.0.1:1"])
def test_only_an_http_address_reaches_rays_client(address, monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    monkeypatch.setattr(jobs, "_Client", None)
    with pytest.raises(cinn_ray.CinnRayError, match="http://HOST") as caught:
        jobs.JobServer(address)
    assert "secret" not in str(caught.value)


def test_a_server_that_is_absent_or_silent_and_a_missing_extra_are_explained(monkeypatch):
    monkeypatch.setattr(jobs, "_CONNECT_SECONDS", 0.2)
    # Ray reads RAY_AUTH_MODE once in a process, so setting it here could come too late.
    monkeypatch.setattr("ray._private.authentication.authentication_utils.is_token_auth_enabled", lambda: False)
    with pytest.raises(cinn_ray.CinnRayError, match=r"No Ray job server answers at http://.*Connection refused"):
        jobs.JobServer(f"127.0.0.1:{free_port()}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(cinn_ray.CinnRayError, match="timed out"):
            jobs.JobServer(address)
        monkeypatch.setattr(jobs, "find_spec", lambda name: None)
        with pytest.raises(cinn_ray.CinnRayError, match="cluster extra"):
            jobs.JobServer(address)


@pytest.mark.parametrize("db", [None, "kernels.db", "sqlite:///kernels.db"])
def test_sqlite_is_refused(db):
    with pytest.raises(cinn_ray.CinnRayError, match=r"SQLite file .* does not share this machine's disk"):
        submit_job(make_job("model.onnx", db=db), "127.0.0.1:1", False, print)


@pytest.mark.parametrize("external", [False, True])
def test_a_model_travels_without_its_weights_and_plans_as_the_original(tmp_path, external):
    text = """(float[n, 1024] x) => (float[n, 32, 32] y) {
        product = MatMul(x, w) shifted = Add(product, constant) scaled = Mul(shifted, gain) y = Reshape(scaled, shape)
    }"""
    model = parse(text, w=random(1024, 1024), shape=np.array([-1, 32, 32]))
    model.graph.initializer.append(onnx.helper.make_tensor("gain", onnx.TensorProto.FLOAT, [], [0.5]))
    constant = onnx.numpy_helper.from_array(random(1024))
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["constant"], value=constant))
    onnx.save(model, tmp_path / "large.onnx", save_as_external_data=external, size_threshold=0)
    job, folder = make_job(tmp_path / "large.onnx", {"n": (1, 8)}, address="auto"), tmp_path / "archive"
    folder.mkdir()
    job_archive.pack(job, folder, pytest.fail)

    assert sum(path.stat().st_size for path in folder.iterdir()) < 2000
    shipped, original = job_archive.unpack(folder), plan_model(OnnxSource(*job.models))
    (copy,) = shipped.models
    assert (replace(shipped, models=()), copy.label) == (replace(job, models=()), "large.onnx")
    assert set(copy.constants) == {"shape", "gain"}
    assert (copy.key, copy.constants, json.dumps(copy.plan)) == (
        original.key,
        original.constants,
        json.dumps(original.plan),
    )


def test_a_range_still_binds_the_dim_that_was_found_to_be_equal(tmp_path):
    text = "(float[n, 2] a, float[m, 2] b) => (float[n, 4] y) { y = Concat<axis = 1>(a, b) }"
    job_archive.pack(job := make_job(save(tmp_path, text), {"m": (2000, 3000)}), tmp_path, pytest.fail)
    (demand,) = collect_demands(job_archive.unpack(tmp_path).models, job.ranges)
    assert list(demand.buckets) == ["S=4097..16384,R=1"]


def test_a_job_that_cannot_work_is_refused_before_it_travels(tmp_path):
    with pytest.raises(cinn_ray.CinnRayError, match="None of the job's models") as caught:
        job_archive.pack(make_job([tmp_path / "a.onnx", tmp_path / "b.onnx"]), tmp_path, print)
    assert caught.value.exit_code == 2
    with pytest.raises(cinn_ray.CinnRayError, match="has no dim 'nn'"):
        job_archive.pack(make_job(save(tmp_path, SCALE, **WEIGHTS), {"nn": 2}), tmp_path, print)


@pytest.mark.parametrize(
    ("target", "extras"), [("cpu", set()), ("cuda:sm_90", {"nvrtc", "triton"}), ("hip:gfx90a", {"triton"})]
)
def test_install_brings_what_builds_for_the_targets(tmp_path, monkeypatch, target, extras):
    monkeypatch.setattr(submit, "requirements", lambda *names: list(names))
    monkeypatch.setattr(submit, "JobServer", Mock())
    job = make_job(save(tmp_path, SCALE, **WEIGHTS), targets=target, db="postgresql://cinn@127.0.0.1/kernels")
    server = submit.submit_job(job, None, True, pytest.fail).server
    assert set(server.submit.call_args.args[3]) == {"postgres", *extras}


def test_install_never_brings_a_second_ray():
    wanted = requirements("cluster", "postgres")
    assert "numpy>=2.0" in wanted and not any(each.startswith(("ray", "pytest")) for each in wanted)
    assert unmet(["numpy>=2.0", "numpy<1"]) == [f"numpy<1 (it has {np.__version__})"]


def scripted_server(monkeypatch, *logs):
    """A job server whose job ends with the last of these logs. In place of one, it may raise an error."""
    answers, client = list(logs), Mock()
    monkeypatch.setattr(jobs, "_Client", lambda address: client)
    monkeypatch.setattr(jobs, "_record", lambda details: Mock(has_ended=len(answers) == 1))
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0)
    client.get_job_logs.side_effect = lambda job_id: Mock(side_effect=[answers.pop(0)])()
    return jobs.JobServer("127.0.0.1:1")


def test_following_a_log_outlasts_a_broken_network_and_repeats_nothing(monkeypatch):
    lost, written, warnings = TimeoutError("timed out"), [], []
    server = scripted_server(monkeypatch, "a", lost, lost, "ab", lost, "abc")
    assert server.follow("cinn-ray-0", written.append, warnings.append).has_ended
    assert written == ["a", "b", "c"]
    assert warnings == ["http://127.0.0.1:1 does not answer. Trying again for 600 s."] * 2


def test_following_gives_up_on_a_server_that_stays_away_or_refuses(monkeypatch):
    with pytest.raises(cinn_ray.CinnRayError, match="refused the request: 500"):
        scripted_server(monkeypatch, RuntimeError("500"), "a").follow("cinn-ray-0", print, pytest.fail)
    monkeypatch.setattr(jobs, "_RETRY_SECONDS", 0)
    with pytest.raises(cinn_ray.CinnRayError, match=r"\(timed out\).* Gave up"):
        scripted_server(monkeypatch, TimeoutError("timed out"), "a").follow("cinn-ray-0", print, print)
