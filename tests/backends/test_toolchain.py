"""What a compiler that fails is reported as."""

import pytest

from cinn_ray.backends.toolchain import run_compiler
from cinn_ray.errors import CompileError


def test_a_log_in_another_encoding_is_still_shown():
    with pytest.raises(CompileError, match=r"(?s)status 1.*chec de compilation"):
        run_compiler(["sh", "-c", r"printf '\351chec de compilation' >&2; exit 1"], "", "c")


def test_a_compiler_that_writes_nothing_is_blamed_and_not_the_disk():
    with pytest.raises(CompileError, match="true ended with status 0, but wrote no binary"):
        run_compiler(["true"], "", "c")
