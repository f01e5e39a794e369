import inspect
from pathlib import Path

import pytest
import yaml

from cinn_ray.errors import DatabaseError, UsageError
from cinn_ray.formats.precision import precision_of
from cinn_ray.storage.connection import Database
from cinn_ray.submission import job_archive
from cinn_ray.warming.job import FLAGS, make_job
from cinn_ray.warming.models import plan_models
from cinn_ray.warming.run import run_job, warm
from tests.helpers import random, save

JOB = """models = ["m.onnx"]
db = "k.db"
trials = 3
targets = ["CPU:x86-64-V2"]
[dims]
n = "1..8"
m = [2, 3]
x.0 = 5
"""


def job_file(tmp_path, text, encoding="utf-8"):
    (tmp_path / "job.toml").write_bytes(text.encode(encoding))
    return tmp_path / "job.toml"


@pytest.mark.parametrize("text", [JOB, "\ufeff" + JOB.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_job_file_is_the_same_job_as_its_arguments(tmp_path, text):
    ranges = {"n": (1, 8), "m": (2, 3), "x.0": 5}
    assert make_job(job_file(tmp_path, text)) == make_job(
        tmp_path / "m.onnx", ranges, "cpu:x86-64-v2", db=tmp_path / "k.db", trials=3
    )


def test_budgets_resources_and_shapes(tmp_path):
    text = 'time_budget = "1.5h"\nwait = 90\nthreads = [4, 8]\n' + JOB + "[[shapes]]\ndims = { n = 2, x.0 = '1..3' }\n"
    job = make_job(job_file(tmp_path, text))
    assert (job.time_budget, job.wait, job.threads) == (5400, 90, (4, 8))
    assert job.shapes == (({"n": (2, 2), "x.0": (1, 3)}, 1),)
    assert make_job(job_file(tmp_path, 'models = ["m.onnx"]\ngpus = ["H100"]')).targets == ("cuda",)


def test_each_model_may_have_its_own_ranges_and_precision(tmp_path, db):
    def buckets(job):
        return sorted(label for group in run_job(job).details for label in group.left_buckets if label != "generic")

    save(tmp_path, "(float[n, 4] x) => (y) { y = MatMul(x, w) }", w=random(4, 4))
    text = """precision = "float16"
        dims = { n = 3 }
        models = ["model.onnx", { path = "model.onnx", precision = "float32", dims = { n = 100 } }]"""
    job = make_job(file := job_file(tmp_path, text), db=str(db), dry_run=True)
    plans, _ = plan_models(job)
    assert [precision_of(plan.key) for (plan,) in plans] == ["float16", ""]
    assert buckets(job) == ["B=1,M=2..4,N=4,K=4", "B=1,M=65..256,N=4,K=4"]
    assert run_job(job).dims == {"n": (3, 100)}
    job_archive.pack(job, tmp_path, pytest.fail)
    assert buckets(job_archive.unpack(tmp_path)) == buckets(job)
    assert buckets(make_job(file, {"n": 1}, db=db, dry_run=True, precision="tf32")) == ["B=1,M=0..1,N=4,K=4"]
    with pytest.raises(UsageError, match=r"model\.onnx has no dim 'm'"):
        plan_models(make_job(job_file(tmp_path, text.replace("n = 100", "m = 100"))))


def test_arguments_override_the_file(tmp_path):
    job = make_job(job_file(tmp_path, JOB), {"n": 4}, trials=0, db=None)
    assert (job.ranges["n"], job.ranges["m"], job.trials, job.db) == ((4, 4), (2, 3), 0, tmp_path / "k.db")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB.replace("trials", "trails"), "unknown key 'trails'. Did you mean 'trials'"),
        (JOB.replace('["m.onnx"]', '"m.onnx"'), "models must be a list of paths"),
        (JOB.replace("1..8", "8..1"), "runs backwards"),
        (JOB.replace("1..8", "1-8"), "range of n must be"),
        (JOB.replace("= 3", "= -3"), "trials must be a whole number, 0 or more"),
        (JOB.replace('"1..8"', "1..8"), r"not valid TOML.*line 6"),
        ("trials = 1", "names no model"),
        ("[[models]]\ndims = { n = 1 }", "each table under models needs a path"),
        ("[[models]]\npath = 'm.onnx'\ntrials = 1", "unknown key 'trials'.*above the first"),
        ("[[models]]\npath = 'm.onnx'\nprecision = 'int3'", r"job.toml: precision must be"),
        ("[[models]]\npath = 'm.onnx'\ndims = 4", r"job.toml: dims must be"),
        ('time_budget = "1 night"\n' + JOB, "time_budget must be seconds, or a time such as"),
        ('gpus = ["H100"]\n' + JOB, "names gpus, but none of its targets"),
        ("threads = [0]\n" + JOB, "threads must be a whole number, 1 or more"),
        (f"threads = [{2**20 + 1}]\n" + JOB, "threads must be a whole number of at most 1,048,576"),
        (JOB + "[[shapes]]\ndims = { n = 1 }\nwieght = 2", "unknown key 'wieght'. Did you mean 'weight'"),
        (JOB + "[[shapes]]\ndims = { n = 1 }\nweight = 0", "weight must be above 0"),
        (JOB.replace('"k.db"', '["postgres://u:secret@h/d"]'), r"db must be a path or a URL\.$"),
    ],
)
def test_a_wrong_job_file_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        make_job(job_file(tmp_path, text))


def test_warm_has_an_argument_for_each_flag_and_no_other():
    assert inspect.signature(warm).parameters.keys() == {"model", *FLAGS}


def test_the_defaults_of_warm_and_of_its_command_leave_a_job_file_as_it_is(tmp_path, monkeypatch, program):
    file = job_file(tmp_path, "misses = true\nfallback = false\nworkers = 3\ndeny_ops = ['Erf']\n" + JOB)
    jobs = []
    monkeypatch.setattr("cinn_ray.warming.run.run_job", jobs.append)
    monkeypatch.setattr("cinn_ray.cli.warm.run_and_report", lambda job, as_json: jobs.append(job))
    warm(file)
    program("warm", file)
    assert jobs == [make_job(file)] * 2
    assert (jobs[0].misses, jobs[0].fallback, jobs[0].workers, jobs[0].denied_ops) == (True, False, 3, ("Erf",))


def test_a_local_address_means_the_embedded_ray():
    assert make_job("m.onnx", address="local").address is None
    with pytest.raises(UsageError, match="HOST:PORT"):
        make_job("m.onnx", address="http://127.0.0.1:8265")


def test_a_job_file_in_another_encoding(tmp_path):
    with pytest.raises(UsageError, match="not UTF-8"):
        make_job(job_file(tmp_path, JOB, "utf-16"))


def test_the_shipped_jobs_read():
    assert {len(make_job(path).ranges) for path in (Path(__file__).parents[2] / "configs").glob("*.toml")} == {2}


@pytest.mark.parametrize("db", ["cinn:s3cret@dbhost/kernels", "host=dbhost password=s3cret"])
def test_a_password_in_a_job_files_database_is_never_taken_for_a_path(tmp_path, db):
    with pytest.raises(DatabaseError) as caught:
        Database(make_job(job_file(tmp_path, JOB.replace("k.db", db))).db)
    assert "s3cret" not in str(caught.value)


def test_the_rayjob_has_a_token_and_names_the_ray_of_its_image():
    configs = Path(__file__).parents[2] / "configs"
    cluster = yaml.safe_load((configs / "rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f" ray=={cluster['rayVersion']}\n" in (configs / "Dockerfile").read_text()
