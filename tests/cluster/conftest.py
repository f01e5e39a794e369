import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.network import require_no_way_out


@pytest.fixture(scope="module")
def folder(request):
    """A short path, as Ray's sockets need, that PostgreSQL's user may enter. It stays if the check fails."""
    require_no_way_out()
    path = Path(tempfile.mkdtemp(prefix="cinn-", dir="/tmp"))
    path.chmod(0o711)
    print(f"The logs are in {path}.")
    failed = request.session.testsfailed
    yield path
    if request.session.testsfailed == failed:
        shutil.rmtree(path)


@pytest.fixture(scope="module")
def cleanup(folder):
    with ExitStack() as stack:
        yield stack
