import os
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of what paddle/save_models.py saved: just now under `make paddle-check`, or else with 3.3.1."""
    if fresh := os.environ.get("CINN_RAY_TEST_PADDLE_MODELS"):
        return Path(fresh).absolute()
    folder = tmp_path_factory.mktemp("paddle")
    with tarfile.open(Path(__file__).with_name("paddle") / "saved.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder
