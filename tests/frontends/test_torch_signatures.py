"""torch.compile under $CINN_RAY_TRUSTED_KEYS."""

import pytest

from cinn_ray import KernelDatabase
from cinn_ray.errors import TrustError
from tests.storage.keys import write_key

torch = pytest.importorskip("torch")


@pytest.mark.filterwarnings("ignore:.*no key in")
def test_a_compiled_function_runs_only_signed_kernels(db, tmp_path, monkeypatch):
    x, key, bundle = torch.linspace(-1, 1, 24), write_key(tmp_path, "ours"), tmp_path / "release.db"

    def run(**options):
        torch.compiler.reset()
        compiled = torch.compile(lambda x: (x - 1.5).relu() + x * x, backend="cinn_ray", options=options)
        torch.testing.assert_close(compiled(x), x * x)

    run(db=db)
    KernelDatabase(db).export(bundle, sign=key.private)
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", key.public)
    run(db=bundle, on_miss="error")
    with pytest.raises(TrustError, match="is refused"):
        run(db=db)
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", write_key(tmp_path, "theirs").public)
    with pytest.raises(TrustError):
        run(db=bundle)
