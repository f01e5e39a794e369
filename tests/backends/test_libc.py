"""Binaries load on every glibc from 2.28 on, and one that this machine's C library cannot load is a miss."""

import ast
import ctypes
import re
import shutil
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cinn_ray
from cinn_ray.backends.cpu import compiler, libc
from cinn_ray.backends.cpu.launcher import NativeKernel
from cinn_ray.backends.cpu.target import TARGETS
from cinn_ray.errors import BuildError, MissError
from tests.helpers import HOST, SOFTMAX, assert_within_reference, parse, random, require_program, save
from tests.storage.released import CPU, assert_serves, model_file, unpack
from tests.storage.samples import execute

ROOT = Path(__file__).parents[2]
CLANG = next(filter(shutil.which, ["clang", "clang-15"]), "clang")  # Debian's hipcc brings the second.
HARDENED = "-fstack-protector-all -D_FORTIFY_SOURCE=2"
# What calls all of libm that a kernel can, has the compiler call memcpy and memset, and needs a relative relocation.
LIBM = re.findall(r"LIBM1\((\w+)\)", compiler.read_native("cpu/prelude.h").partition("f64 name(f64);")[2])
CALLS = " + ".join(f"{name}(x) + {name}f(x)" for name in LIBM)
SOURCE = compiler.kernel_source(
    f"""
    static f64 all(f64 x) {{ return x > 1 ? pow(x, x) + fmod(9, x) : {CALLS} + powf(x, x) + fmodf(9, x); }}
    static f64 (*volatile table)(f64) = all;
    CINN_EXPORT i32 cinn_kernel(const cinn_call *call) {{ return 0; }}
    CINN_EXPORT i64 cinn_scratch(const i64 *dims, i64 size) {{
        i64 copy[64];
        __builtin_memset(copy, 0, size * 16);
        __builtin_memcpy(copy, dims, size * 8);
        return table(copy[size - 1]);
    }}
    """,
    lanes=4,
)
# `make conda-check` loads binaries with these on a real glibc 2.28.
IN_GLIBC_2_28 = {
    *(name + suffix for name in (*LIBM, "pow", "fmod", "sincos") for suffix in ("", "f")),
    *("memcpy", "memset", "__memcpy_chk", "__memset_chk", "__stack_chk_fail", "__stack_chk_guard", "__getauxval"),
    *("clock_gettime", "getpid", "sched_yield", "sigfillset", "syscall", "__register_atfork"),
    *("_setjmp", "_longjmp", "__longjmp_chk"),
    *("pthread_atfork", "pthread_create", "pthread_detach", "pthread_sigmask"),
}
POWER = "(double[n] x) => (double[n] y) { e = Exp(x)  y = Pow(e, x) }"  # Both have a new version in glibc 2.29.
has_later_glibc = pytest.mark.skipif((libc.GLIBC or ()) < (2, 29), reason="It needs a later glibc to build with.")


def readelf(code, folder, option):
    (folder / "binary.so").write_bytes(code)
    return subprocess.check_output(["readelf", "--wide", option, folder / "binary.so"], text=True)


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("gcc", HOST),
        (f"gcc {HARDENED} -Wl,-z,pack-relative-relocs", HOST),
        (f"{CLANG} {HARDENED} -fuse-ld=lld -Wl,--pack-dyn-relocs=relr", HOST),
        (f"aarch64-linux-gnu-gcc {HARDENED}", TARGETS["cpu:aarch64"]),
    ],
    ids=["gcc", "hardened gcc", "clang", "aarch64"],
)
def test_binaries_ask_for_nothing_that_glibc_2_28_lacks(command, target, tmp_path, monkeypatch):
    require_program(command.split()[0])
    monkeypatch.setenv(compiler._variable(target.machine), command)
    kernel = compiler.compile_kernel(SOURCE, target)
    for code, expected in ((kernel, "fmod"), (compiler.compile_launcher.__wrapped__(target.machine), "pthread_create")):
        imports = set(re.findall(r" UND (\S+)", readelf(code, tmp_path, "--dyn-syms")))  # With any version, after an @.
        assert expected in imports
        # Python has the first kind, and OpenMP's are weak.
        assert {name for name in imports if not name.startswith(("Py", "GOMP_", "omp_"))} <= IN_GLIBC_2_28
        assert not re.findall("NEEDED|VERNEED|RELR", readelf(code, tmp_path, "--dynamic"))
    if target is HOST:
        assert NativeKernel(kernel).scratch_bytes([5, 4], 2) == 4**4 + 9 % 4


@has_later_glibc
def test_a_compiler_that_is_told_to_link_a_later_glibc_is_refused(monkeypatch):
    monkeypatch.setenv("CC", "gcc -Wl,--no-as-needed -lm")
    with pytest.raises(BuildError, match=r"needs glibc 2\.\d+, and it must load on 2\.28\. Take .* out of \$CC"):
        compiler.compile_kernel(SOURCE, HOST)


@pytest.mark.skipif(HOST.machine != "x86_64", reason="The release's binaries are for x86-64.")
@pytest.mark.parametrize("cure", ["warm", "load"])
def test_a_released_runner_that_needs_a_later_glibc_is_a_miss(without_ray, db, monkeypatch, cure):
    file, ranges = model_file("softmax"), {"n": (5, 16)}
    assert not cinn_ray.warm(file, ranges, CPU, unpack(db, "more.db"), check=True).failures
    monkeypatch.setattr(libc, "GLIBC", (2, 28))
    assert "does not load here" in cinn_ray.warm(file, ranges, CPU, db, check=True).failures[0]
    with pytest.raises(MissError, match=r"launcher.*Warm it first"):
        cinn_ray.load(file, db, on_miss="error")
    cinn_ray.warm(file, ranges, CPU, db, trials=0) if cure == "warm" else cinn_ray.load(file, db)
    assert not cinn_ray.warm(file, ranges, CPU, db, check=True).failures
    assert_serves(cinn_ray.load(file, db, on_miss="error"), "softmax", 7)


@pytest.mark.skipif(HOST.machine != "x86_64", reason="The release's binaries are for x86-64.")
@pytest.mark.parametrize("add", [partial(cinn_ray.warm, dims={"n": 2, "m": 2}, trials=0), cinn_ray.load])
def test_what_is_added_to_a_released_database_serves_on_an_older_glibc(without_ray, db, monkeypatch, add):
    add(parse(SOFTMAX), db=unpack(db))
    cinn_ray.KernelDatabase(db).gc()
    assert execute(db, "SELECT abi FROM runners WHERE machine = 'x86_64' ORDER BY abi") == [(1,), (2,)]
    monkeypatch.setattr(libc, "GLIBC", (2, 28))
    feeds = {"x": random(2, 2)}
    assert_within_reference(SOFTMAX, feeds, cinn_ray.load(parse(SOFTMAX), db, on_miss="error").run(feeds))


@has_later_glibc
@pytest.mark.parametrize(("linked_to", "is_pinned"), [("glibc", False), ("glibc", True), ("musl", False)])
def test_a_released_kernel_that_cannot_load_is_a_miss(without_ray, db, tmp_path, monkeypatch, linked_to, is_pinned):
    file, ranges, flags = save(tmp_path, POWER), {"n": 9}, ["-nostartfiles", "-lm"]
    if linked_to == "musl":
        # The stand-in has musl's name and no functions. Once it is in the process, the loader looks for no other.
        stand_in = compiler.run_compiler(["gcc", "-shared", "-Wl,-soname,libc.musl-test.so.1"], "", "c")
        (tmp_path / "musl.so").write_bytes(stand_in)
        ctypes.CDLL(tmp_path / "musl.so")
        flags = [*compiler._LINK_FLAGS, "-Wl,--no-as-needed", str(tmp_path / "musl.so")]
    compiler.compile_launcher()
    with monkeypatch.context() as as_released:
        as_released.setattr(compiler, "_LINK_FLAGS", flags)
        as_released.setattr(compiler, "MIN_GLIBC", libc.GLIBC)
        as_released.setattr(libc, "GLIBC", None)
        cinn_ray.warm(file, ranges, "cpu", db, trials=1)
    execute(db, f"UPDATE kernels SET revision = 4, abi = 1, pinned = {is_pinned}")
    if linked_to == "glibc":
        assert cinn_ray.warm(file, ranges, "cpu", db, check=True).left == 0
        monkeypatch.setattr(libc, "GLIBC", (2, 28))

    assert cinn_ray.warm(file, ranges, "cpu", db, check=True).left == 2
    reason = "needs glibc 2.29, and this machine has 2.28" if linked_to == "glibc" else "linked against musl"
    with pytest.warns(UserWarning, match=reason), pytest.raises(MissError, match=r"C library.*Warm it first"):
        cinn_ray.load(file, db, on_miss="error")
    assert cinn_ray.warm(file, ranges, "cpu", db, trials=1).compiled == 2
    assert cinn_ray.warm(file, ranges, "cpu", db, trials=1).compiled == 0
    assert cinn_ray.warm(file, ranges, "cpu", db, check=True, require="tuned").left == 0
    with warnings.catch_warnings(action="error"):
        model, feeds = cinn_ray.load(file, db, on_miss="error"), {"x": random(9, dtype=np.float64)}
    assert_within_reference(POWER, feeds, model.run(feeds))


UNDER_MUSL = """
import platform, sys
platform.libc_ver = lambda: ("", "")
import pytest, cinn_ray, cinn_ray.warming.run, tests.without_ray
cinn_ray.warming.run.RayJob = tests.without_ray.InProcessJob
file, db = sys.argv[1:]
with pytest.raises(cinn_ray.CinnRayError, match="OS musl, stored linux"):
    cinn_ray.load(file, db, on_miss="error")
assert cinn_ray.warm(file, {"n": 9}, "cpu", db, check=True).left == 2
assert cinn_ray.warm(file, {"n": 9}, "cpu", db, trials=0).compiled == 2
assert cinn_ray.warm(file, {"n": 9}, "cpu", db, check=True).left == 0
cinn_ray.load(file, db, on_miss="error")
"""


def test_another_c_library_misses_and_then_has_rows_of_its_own(tuned, db):
    before = execute(db, "SELECT * FROM kernels")
    subprocess.run([sys.executable, "-c", UNDER_MUSL, tuned, db], check=True, cwd=ROOT)
    assert execute(db, "SELECT * FROM kernels WHERE system != 'musl'") == before


def test_no_source_names_what_conda_s_python_lacks():
    """Conda builds Python against glibc 2.17 and the kernel headers of its time."""
    lacking = re.compile(r"memfd_create|copy_file_range|pidfd_\w+|P_PIDFD|(MFD|RWF|F_SEAL)_\w+|F_\w+_SEALS|MADV_FREE")
    files = [file for package in ("cinn_ray", "scheduler", "storage") for file in (ROOT / package).rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    names = {
        node.attr if isinstance(node, ast.Attribute) else node.name
        for node in nodes
        if isinstance(node, ast.Attribute | ast.alias)
    }
    assert "sched_getaffinity" in names
    assert not set(filter(lacking.fullmatch, names))
