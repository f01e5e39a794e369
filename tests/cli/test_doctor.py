import json
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cinn_ray.backends.cpu.compiler import compile_launcher
from cinn_ray.backends.cuda import driver
from cinn_ray.cli.main import app
from cinn_ray.diagnosis import cpu, gpu
from cinn_ray.diagnosis.database import check_database
from cinn_ray.diagnosis.ray import check_ray
from cinn_ray.errors import BuildError, UsageError
from cinn_ray.formats.versions import SCHEMA_VERSION
from cinn_ray.scheduler.placement import Resources
from cinn_ray.tuning.task import CpuCapabilities
from tests.helpers import EXHAUSTIVE, HOST
from tests.scheduler.cluster import running_cluster
from tests.storage.keys import write_key
from tests.storage.samples import TUNED, execute, save, table_names, without_root

CHECKS = ["cpu", "compiler", "blas", "gpu", "nvrtc", "triton", "cublaslt", "cublas", "pycuda", "database", "ray"]


@pytest.fixture
def ray(monkeypatch):
    """Stands in for Ray, and gives `answer`."""

    class Job:
        answer = Resources([CpuCapabilities(("cpu:x86-64-v3",), 6)], [], "")

        def __init__(self, setup):
            Job.setup = setup

        def start(self):
            return self.answer

    monkeypatch.setattr("cinn_ray.diagnosis.ray.RayJob", lambda setup: nullcontext(Job(setup)))
    return Job


def doctor(*options):
    return CliRunner().invoke(app, ["doctor", *map(str, options)], catch_exceptions=False)


def statuses(result):
    return {row["check"]: row["status"] for row in json.loads(result.stdout)}


def test_a_sound_machine_without_a_gpu_passes_and_nothing_is_created(ray, tmp_path):
    result = doctor("--db", tmp_path / "new" / "kernels.db", "--address", "127.0.0.1:6379", "--json")
    assert (result.exit_code, statuses(result)) == (0, dict.fromkeys(CHECKS, "ok"))
    found = {row["check"]: row["found"] for row in json.loads(result.stdout)}
    assert found["compiler"].endswith(f"built a kernel for {HOST.name}, which loaded and ran.")
    assert found["ray"].endswith("127.0.0.1:6379, and a runner answered with cpu:x86-64-v3 on 6 threads.")
    assert ray.setup.address == "127.0.0.1:6379" and ray.setup.launchers
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("compiler", ["[bold]cc", "'[bold]cc"])
def test_failures_do_not_stop_the_other_checks(ray, db, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(cpu, "dgemm_address", lambda: 1 / 0)
    ray.answer = Resources([], [], "", last_error="A worker could not start.")
    db.write_text("This is no database.")
    result = doctor("--db", db)
    rows = [line.split()[:2] for line in result.stdout.splitlines()]
    assert [row[0] for row in rows if row[0] != "Fix:"] == CHECKS
    assert [row[0] for row in rows if row[1] == "failed"] == ["compiler", "blas", "database", "ray"]
    assert (result.exit_code, result.stdout.count("Fix:")) == (1, 4)
    assert "[bold]cc" in result.stdout and "A worker could not start." in result.stdout


def test_an_address_is_checked_before_ray_sees_it(ray):
    with pytest.raises(UsageError, match="HOST:PORT"):
        doctor("--address", "http://127.0.0.1:8265")


@pytest.mark.parametrize(
    ("version", "compiling", "status", "fix"),
    [
        (9, 'exec cc "$@"', "warning", "gcc 12"),
        (9, "exit 1", "failed", "gcc 12"),
        (13, "exit 1", "failed", "libc6-dev"),
        (13, "echo 'ld: No space left on device' >&2; exit 1", "failed", "$TMPDIR"),
        (13, 'while [ "$1" != -o ]; do shift; done; echo text > "$2"', "failed", "memfd"),
    ],
)
def test_each_fault_of_a_compiler_has_its_fix(tmp_path, monkeypatch, version, compiling, status, fix):
    compile_launcher()  # Or the runner that the process keeps would come from this compiler.
    script = tmp_path / "cc.sh"
    script.write_text(f'if [ "$1" = -dM ]; then echo "#define __GNUC__ {version}"; else {compiling}; fi')
    monkeypatch.setenv("CC", f"sh {script}")
    finding = cpu.check_compiler()
    assert finding.status == status and f"(gcc {version})" in finding.found and fix in finding.fix


def test_a_temporary_folder_that_cannot_be_used(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    finding = cpu.check_compiler()
    assert finding.status == "failed" and "$TMPDIR" in finding.fix


def test_trusted_keys_concern_the_database_and_not_the_compiler(db, tmp_path, monkeypatch):
    public = Path(write_key(tmp_path, "ours").public)
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", str(public))
    assert (cpu.check_compiler().status, check_database(db).status) == ("ok", "ok")
    public.unlink()
    with pytest.raises(UsageError, match=r"Cannot read .*ours\.pub"):
        check_database(db)


def test_ray_without_a_compiler_is_a_warning(ray, monkeypatch):
    def refuse():
        raise BuildError("No compiler.")

    monkeypatch.setattr("cinn_ray.diagnosis.ray.compile_launcher", refuse)
    ray.answer = Resources(None, [], "")
    assert (check_ray(None).status, ray.setup.launchers) == ("warning", {})


@pytest.mark.skipif(not EXHAUSTIVE, reason="Each start of Ray takes a quarter of a minute.")
def test_real_ray_embedded_and_as_a_cluster(monkeypatch):
    assert f"started, and a runner answered with {HOST.name}" in check_ray(None).found
    with running_cluster(has_cinn_ray=True) as cluster:
        for name, value in cluster.client_environment.items():
            monkeypatch.setenv(name, value)
        assert f"{cluster.address}, and a runner answered with {HOST.name}" in check_ray(cluster.address).found


def test_a_gpu_and_its_libraries_are_used(pycuda, monkeypatch):
    findings = [check() for check in (gpu.check_driver, gpu.check_nvrtc, gpu.check_cublas, gpu.check_pycuda)]
    endings = ["with a driver for CUDA 13", "which loaded.", "multiplied two matrices.", "opened the GPU."]
    assert all(each.status == "ok" and words in each.found for each, words in zip(findings, endings, strict=True))
    monkeypatch.setattr(gpu, "find_spec", lambda _: None)
    assert gpu.check_pycuda()[::2] == ("warning", "pip install '.[cuda]'")


def test_triton_builds_a_product_and_its_absence_matters_only_with_a_gpu(emulator, monkeypatch):
    assert gpu.check_triton().found.endswith("built a matrix product for cuda:sm_90, which loaded.")
    monkeypatch.setattr(gpu.triton, "triton_version", lambda: "3.2.0")
    finding = gpu.check_triton()
    assert finding[::2] == ("warning", "pip install '.[triton]'") and "3.2.0 is too old" in finding.found
    monkeypatch.setenv("EMULATED_GPUS", "")
    assert gpu.check_triton().status == "ok"


def test_nvrtc_that_is_newer_than_the_driver_is_a_warning(emulator, monkeypatch):
    monkeypatch.setenv("EMULATED_DRIVER", "12040")
    assert gpu.check_driver().found.endswith("with a driver for CUDA 12.4.")
    assert gpu.check_nvrtc()[::2] == ("warning", "pip uninstall nvidia-cuda-nvrtc && pip install '.[nvrtc12]'")
    assert gpu.check_triton().found.endswith("which loaded.")


def test_a_gpu_that_cannot_be_used_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_DEVICE_FILE", tmp_path)
    assert gpu.check_driver().status == "ok"  # Hidden on purpose.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr("cinn_ray.backends.cuda.driver.has_bindings", lambda: False)
    monkeypatch.setattr("cinn_ray.backends.cuda.driver.bindings", driver.bindings.__wrapped__)
    finding = gpu.check_driver()
    assert finding.status == "warning" and "needs cuda-bindings" in finding.found


@pytest.mark.parametrize(("file_mode", "folder_mode", "cause"), [(0o444, 0o777, "file"), (0o666, 0o555, "folder")])
def test_files_that_may_not_be_written(file_mode, folder_mode, cause):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        db = Path(name, "kernels.db")
        save(db, TUNED)
        assert check_database(db) == (
            "ok",
            f"{db} has schema {SCHEMA_VERSION} and 1 kernel, and can be written.",
            None,
        )
        db.chmod(file_mode)
        db.parent.chmod(folder_mode)
        with without_root():
            present, absent = check_database(db), check_database(db.parent / "a" / "b.db")
    assert present.status == "warning" and f"can only be read: the {cause}" in present.found
    assert absent.status == ("failed" if cause == "folder" else "ok")


def test_a_server_s_rights_are_read_and_its_password_is_not_shown(postgres_server, postgres_url, ray, monkeypatch):
    name, password = postgres_url.rpartition("/")[2], postgres_server.password
    postgres_server.execute(f"CREATE ROLE reader_{name} LOGIN PASSWORD '{password}'")
    postgres_server.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC", name)
    reader = postgres_url.replace("tester", f"reader_{name}")
    findings = [check_database(postgres_url), check_database(reader)]
    assert table_names(postgres_url) == []
    save(postgres_url, TUNED)
    execute(postgres_url, f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader_{name}")
    frozen = f"{postgres_url}?options=-cdefault_transaction_read_only%3Don"
    findings += map(check_database, (postgres_url, reader, frozen))
    assert [each.status for each in findings] == ["ok", "failed", "ok", "warning", "warning"]
    assert "lacks INSERT" in findings[3].found and password not in str(findings)
    monkeypatch.setenv("CC", "absent")
    result = doctor("--db", postgres_url.replace(password, f"{password}-wrong"), "--json")
    assert statuses(result)["database"] == "failed"
    assert "PGPASSWORD" in result.stdout and password not in result.output
