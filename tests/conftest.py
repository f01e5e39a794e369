import os
import shutil
import signal
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import cinn_ray
import tests.emulator
from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.cli.main import main
from tests.helpers import EXHAUSTIVE, FAMILIES, GPU_FAMILIES, GPU_FAMILY, HAS_GPU, LAYER_NORM, require_program, save
from tests.without_ray import InProcessJob

pytest_plugins = ["tests.postgres"]

VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")

# A shell's background job ignores Ctrl-C, and so would every process that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_default_database(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_RAY_DB", str(tmp_path / "default.db"))
    monkeypatch.delenv("CINN_RAY_MISSES", raising=False)
    monkeypatch.delenv("CINN_RAY_TRUSTED_KEYS", raising=False)
    monkeypatch.setattr("cinn_ray.storage.location._cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(autouse=True, scope="session")
def no_gpu_unless_asked():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True, scope="session")
def private_timing_locks():
    """Jobs that share a temporary folder wait for each other's timings, as would those of pytest's processes."""
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder).chmod(0o1777)
        patch.setenv("TMPDIR", folder)
        yield


@pytest.fixture
def without_ray(monkeypatch):
    if not EXHAUSTIVE:
        monkeypatch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "kernels.db"


@pytest.fixture(scope="session")
def tuned_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
        cinn_ray.warm(save(folder, LAYER_NORM), {"n": (5, 64)}, "cpu", folder / "kernels.db", trials=2)
    return folder


@pytest.fixture
def tuned(tuned_once, tmp_path):
    """The file of a layer norm, which `db` holds for n from 5 to 64 after two trials."""
    shutil.copytree(tuned_once, tmp_path, dirs_exist_ok=True)
    return tmp_path / "model.onnx"


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of what paddle/save_models.py saved: just now under `make paddle-check`, or else with 3.3.1."""
    if fresh := os.environ.get("CINN_RAY_TEST_PADDLE_MODELS"):
        return Path(fresh).absolute()
    folder = tmp_path_factory.mktemp("paddle")
    with tarfile.open(Path(__file__).parent / "frontends/paddle/saved.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture
def program(capsys, monkeypatch, tmp_path):
    """Runs cinn-ray in this process and in the test's folder, and gives what it printed."""

    def run(*arguments, code=0):
        monkeypatch.setattr("sys.argv", ["cinn-ray", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == code, printed.err
        return printed

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run


@pytest.fixture(scope="session")
def stand_in_driver(pytestconfig):
    tests.emulator.install(pytestconfig.cache.mkdir("emulator"))


@pytest.fixture
def emulator(request, monkeypatch):
    """For tests that look inside the driver, or that would leave a real GPU unusable."""
    if HAS_GPU:
        pytest.skip("The emulator would hide this machine's GPU.")
    request.getfixturevalue("stand_in_driver")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("EMULATED_GPUS", "Emulated GPU:9.0")
    # Allocations then end where their data does, against the emulator's guard pages.
    for module in ("memory", "cuda.queue"):
        monkeypatch.setattr(f"cinn_ray.runtime.{module}.with_headroom", lambda size: size)
    yield tests.emulator
    tests.emulator.reset()


@pytest.fixture
def emulated_hip(emulator, monkeypatch):
    require_program("hipcc")
    monkeypatch.setenv("EMULATED_HIP_GPU", "Emulated Instinct:gfx90a")


@pytest.fixture
def gpu(request, monkeypatch):
    """This machine's GPU, or else an emulated one."""
    if GPU_FAMILY == "hip" and not Path("/dev/kfd").exists():
        request.getfixturevalue("emulated_hip")
    elif GPU_FAMILY != "cuda":
        return
    elif not HAS_GPU:
        request.getfixturevalue("emulator")
    elif VISIBLE_GPUS is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS)
    find_gpus()  # Starts the driver.


@pytest.fixture
def pycuda(gpu):
    if not find_spec("pycuda"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PyCUDA is not installed; `make pycuda` builds it.")


@pytest.fixture(params=[*FAMILIES, *GPU_FAMILIES])
def schedule(request):
    """One of each family, on each back end."""
    return _schedule(request)


@pytest.fixture(params=["default", "gpu-generic"])
def default(request):
    """Each back end's generic schedule."""
    return _schedule(request)


def _schedule(request):
    if request.param in GPU_FAMILIES:
        request.getfixturevalue("gpu")
    return (FAMILIES | GPU_FAMILIES)[request.param]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpu", "emulator"} & set(item.fixturenames) or "gpu-" in item.name:
            item.add_marker("gpu")
        if "postgres_server" in item.fixturenames or "[postgres" in item.name:
            item.add_marker("postgres")
