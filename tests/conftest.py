import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_default_database(tmp_path, monkeypatch):
    monkeypatch.setenv("CINN_RAY_DB", str(tmp_path / "default.db"))


@pytest.fixture
def db(tmp_path):
    return tmp_path / "kernels.db"
