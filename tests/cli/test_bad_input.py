"""Each mistake gets one line that says what is wrong, its exit code, and no change to any file."""

import errno
import json
import os
import shlex
import shutil
import socket
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import cinn_ray
from cinn_ray.backends.cpu.compiler import compile_launcher
from cinn_ray.errors import CinnRayError, InputError, ModelError, OutOfMemoryError
from cinn_ray.frontends.opening import open_model
from cinn_ray.scheduler.client import RayJob
from tests.archives import archive_members, write_zip
from tests.helpers import SOFTMAX, build, free_port, parse, random, save
from tests.without_ray import InProcessJob

SCALE = "(float[n, 300] x) => (float[n, 300] y) { y = Mul(x, w) }"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n"
FILES = "--inputs in.npz --outputs out.npz"
LONG = "a" * 5000

GRAPHS = {
    "cycle": "(float[n, 300] x) => (float[n, 300] y) { a = Add(x, y)  y = Relu(a) }",
    "twice": "(float[n, 300] x) => (float[n, 300] y) { y = Neg(x)  y = Relu(x) }",
    "two-inputs": "(float[n, 300] x, int64[n] x) => (float[n, 300] y) { y = Neg(x) }",
    "unmade": "(float[n, 300] x) => (float[n, 300] y) { y = Add(x, z) }",
    "types": "(float[n, 300] x, int64[1] i) => (float[n, 300] y) { y = Add(x, i) }",
    "sevens": "(float[n, 300] x) => (y) <int64[2] s = {-1, 7}> { r = Reshape(x, s)  y = Neg(r) }",
    "unwarmed": "(float[n, 300] x) => (float[n, 300] y) { y = Neg(x) }",
}
EXTERNAL = {
    "lost": {"location": "lost.bin"},
    "up": {"location": "../w.bin"},
    "linked": {"location": "link.bin"},
    "linked-folder": {"location": "parent/w.bin"},
    "unnamed": {"offset": "0"},
    "wordy": {"location": "w.bin", "offset": "x"},
    "negative": {"location": "w.bin", "offset": "-1200"},
    "late": {"location": "w.bin", "offset": "1201"},
    "long": {"location": "w.bin", "length": "1204"},
    "brief": {"location": "w.bin", "length": "1196"},
    "pointer": {"location": "pointer.bin"},
}
JOBS = {
    "deep": "a = " + "[" * 5000,
    "digits": "trials = " + "9" * 5000,
    "null": r'models = ["a\u0000"]',
    "null-db": 'models = ["m.onnx"]\ndb = "a\\u0000"',
    "nobody": 'models = ["~nobody9/m.onnx"]',
    "backwards": 'models = ["m.onnx"]\ndims = { n = [9, 1] }',
}


def with_external(entries):
    model = parse(SCALE, w=random(300))
    (weight,) = model.graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=value)
    return model.SerializeToString()


def write_models(folder):
    for name, text in GRAPHS.items():
        save(folder, text, f"{name}.onnx")
    (folder / "no-opset.onnx").write_bytes(onnx.ModelProto(graph=parse(SOFTMAX).graph).SerializeToString())
    (folder / "cut.onnx").write_bytes((folder / "m.onnx").read_bytes()[:700])
    short = parse(SCALE, w=random(300))
    short.graph.initializer[0].raw_data = b"1234"
    onnx.save(short, folder / "short.onnx")
    save(folder, "(float[n, 300] x) => (float[a] y) { y = Unsqueeze(x, s) }", "rank.onnx", s=np.arange(63))
    (inner := folder / "inner").mkdir()
    for name, entries in (EXTERNAL | {"absolute": {"location": str(folder / "w.bin")}}).items():
        (inner / f"{name}.onnx").write_bytes(with_external(entries))
    for place in (folder, inner):
        random(300).tofile(place / "w.bin")
    (inner / "pointer.bin").write_bytes(POINTER)
    (inner / "link.bin").symlink_to("../w.bin")
    (inner / "parent").symlink_to("..")
    members = archive_members()
    write_zip(folder / "short.pt2", members | {"m/data/weights/weight_0": b""})
    write_zip(folder / "lacking.pt2", {name: data for name, data in members.items() if "model.json" not in name})
    (folder / "other.json").write_text(json.dumps({"architectures": ["BertModel"]}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
        cinn_ray.warm(save(folder, SCALE, "m.onnx", w=random(300)), {"n": 2}, "cpu", folder / "k.db", trials=0)
    cinn_ray.KernelDatabase(folder / "k.db").export(folder / "bundle.db")
    (folder / "cut.db").write_bytes((folder / "bundle.db").read_bytes()[:9000])
    (folder / "one-byte.txt").write_text("\n")
    write_models(folder)
    for suffix in ("onnx", "pt2", "json", "toml", "npz", "db"):
        (folder / f"pointer.{suffix}").write_bytes(POINTER)
        (folder / f"empty.{suffix}").touch()
        (folder / f"folder.{suffix}").mkdir()
        os.mkfifo(folder / f"pipe.{suffix}")
    (folder / "loop").symlink_to("loop")
    for name, text in JOBS.items():
        (folder / f"{name}.toml").write_text(text)
    arrays = {"in": random(2, 300), "double": np.zeros((2, 300)), "flat": random(300), "objects": np.array([{}])}
    for name, array in arrays.items():
        np.savez(folder / f"{name}.npz", x=array)
    np.savez(folder / "unnamed.npz", random(2, 300))
    with zipfile.ZipFile(folder / "vast.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)})
    return folder


@pytest.fixture
def refused(folder, program, monkeypatch, without_ray):
    def contents():
        return {path: path.read_bytes() for path in folder.iterdir() if not path.is_symlink() and path.is_file()}

    def check(line, message, code=2):
        before = contents()
        printed = program(*shlex.split(line), code=code)
        (complaint,) = printed.err.splitlines()
        assert complaint.startswith("error: ")
        assert message in complaint
        assert not printed.out
        assert contents() == before
        return complaint

    monkeypatch.chdir(folder)
    monkeypatch.setenv("CINN_RAY_DB", "k.db")
    return check


NO_FILES = {
    "absent": "No such file",
    "empty": "is empty",
    "folder": "it is a folder",
    "pipe": "it is a pipe",
    "pointer": "Git LFS pointer",
}
MODELS = {
    **{f"{name}.{suffix}": why for name, why in NO_FILES.items() for suffix in ("onnx", "pt2", "json")},
    "loop": "symbolic links",
    LONG: "name too long",
    "cut.onnx": "cut short",
    "no-opset.onnx": "names no opset",
    "in.npz": "not an ONNX model",
    "cycle.onnx": "has a cycle through",
    "twice.onnx": "defines 'y' more than once",
    "two-inputs.onnx": "defines 'x' more than once",
    "unmade.onnx": "nothing in the model makes 'z'",
    "types.onnx": "must have one type",
    "rank.onnx": "65 axes, and the limit is 64",
    "short.onnx": "does not hold the 300 float32 values",
    "inner/lost.onnx": "lost.bin: No such file",
    "inner/up.onnx": "outside the model's folder",
    "inner/absolute.onnx": "outside the model's folder",
    "inner/linked.onnx": "a link that leads outside",
    "inner/linked-folder.onnx": "a link that leads outside",
    "inner/unnamed.onnx": "names none",
    "inner/wordy.onnx": "the offset 'x'",
    "inner/negative.onnx": "the offset '-1200'",
    "inner/late.onnx": "ends at byte 2401 of w.bin, which has 1200",
    "inner/long.onnx": "ends at byte 1204 of w.bin, which has 1200",
    "inner/brief.onnx": "does not hold the 300 float32 values",
    "inner/pointer.onnx": "Git LFS pointer",
    "short.pt2": "'w' runs past its data",
    "lacking.pt2": "not a file from torch.export.save",
    "other.json": "not a Paddle inference program",
}


def brief(value):
    return str(value)[:60]


@pytest.mark.parametrize("model", MODELS, ids=brief)
def test_a_bad_model(refused, model):
    refused(f"warm {model} --trials 0", MODELS[model])
    refused(f"run {model} {FILES}", MODELS[model])
    with pytest.raises(ModelError, match=MODELS[model]):
        cinn_ray.load(model)


@pytest.mark.parametrize("command", ["explain", "db lookup --dim n=2", "db export b.db --model", "db ls --model"])
def test_every_command_that_takes_a_model_reads_it_alike(refused, command):
    refused(f"{command} pointer.onnx", "Git LFS pointer")
    refused(f"{command} cut.onnx", "cut short")


@pytest.mark.parametrize(
    ("db", "message"),
    [
        ("in.npz", "file is not a database. Check the path"),
        ("one-byte.txt", "file is not a database. Check the path"),
        ("cut.db", "malformed. Check the path"),
        ("pointer.db", "Git LFS pointer"),
        ("folder.db", "is not a file"),
        ("pipe.db", "is not a file"),
        ("loop", "loop"),
        (LONG, "name too long"),
        ("~nobody9/k.db", "home directory"),
        ("mysql://host/name", "not mysql://"),
        ("postgres://me:s3cret@127.0.0.1:{port}/kernels", "Check that the server is up"),
    ],
    ids=brief,
)
def test_a_bad_database(refused, db, message):
    if db.startswith("postgres"):
        pytest.importorskip("psycopg")
    db = db.format(port=free_port())
    others = ("ls", "stats", "models", "gc", "verify", "upgrade", "show ab", "export b.db", "import bundle.db")
    lines = ["warm m.onnx", f"run m.onnx {FILES}", "explain m.onnx", "report --output r.html"]
    for line in (*lines, *(f"db {each}" for each in others)):
        assert "s3cret" not in refused(f"{line} --db {db}", message)
    refused(f"db import {db}", message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((f"warm {name}.toml", why) for name, why in NO_FILES.items()),
        ("warm deep.toml", "not valid TOML"),
        ("warm digits.toml", "not valid TOML"),
        ("warm null.toml", "no file can have that name"),
        ("warm null-db.toml", "no file can have that name"),
        ("warm nobody.toml", "No such file"),
        ("warm backwards.toml", "Did you mean 1..9?"),
        ("submit backwards.toml", "Did you mean 1..9?"),
        ("warm m.onnx --dim n=9..1", "Did you mean 1..9?"),
        (f"warm m.onnx --dim n=1..{2**40 + 1}", "from 0 to 2^40"),
        (f"warm m.onnx --dim n=1..{'9' * 5000}", "from 0 to 2^40"),
        (f"warm m.onnx --trials {2**63}", "trials must be a whole number"),
        (f"warm m.onnx --time-budget {'9' * 400}", "must be seconds"),
        ("warm m.onnx --address 127.0.0.1:99999", "HOST:PORT"),
        (f"warm m.onnx --value x={'[1,' * 5000}", "--value takes"),
        ("warm m.onnx --value x=1 --value x=2", "--value x is given twice, as [1] and [2]"),
        (f"db gc --max-size {'9' * 400}", "must be bytes"),
        ("db ls --op \udcff", "not UTF-8"),
        ("db import empty.db", "no kernel database"),
        ("db export absent/b.db", "No such file"),
        *((f"run m.onnx --inputs {name}.npz --outputs out.npz", why) for name, why in NO_FILES.items()),
        ("run m.onnx --inputs objects.npz --outputs out.npz", "not an .npz file of arrays"),
        ("run m.onnx --inputs vast.npz --outputs out.npz", "not an .npz file of arrays"),
        ("run unwarmed.onnx --inputs double.npz --outputs out.npz", "'x' must be float32, but is float64"),
        ("run unwarmed.onnx --inputs flat.npz --outputs out.npz", "must have shape [n, 300], but has [300]"),
        ("run unwarmed.onnx --inputs unnamed.npz --outputs out.npz", "no input 'arr_0'"),
        ("run unwarmed.onnx --inputs in.npz --outputs absent/out.npz", "there is no folder absent"),
        ("run unwarmed.onnx --inputs in.npz --outputs folder.npz", "it is a folder"),
        ("run m.onnx --inputs in.npz --outputs k.db", "is the kernel database itself"),
        ("run m.onnx --inputs in.npz --outputs m.onnx", "is the model itself"),
        ("run unwarmed.onnx --inputs in.npz --outputs new.db --db new.db", "is the kernel database itself"),
        ("run m.onnx --inputs in.npz --outputs w.bin", "w.bin exists and is no .npz file"),
        ("report --output unwarmed.onnx", "unwarmed.onnx exists and is no .html file"),
        ("run sevens.onnx --inputs in.npz --outputs out.npz", "Reshape"),
        ("warm m.onnx --db m.onnx/k.db", "Check that its folder is one"),
        ("warm m.onnx --target gpu", "Did you mean 'cuda'?"),
        ("warm backwards.toml", "backwards.toml: The range"),
        ("db ls --min-gain 2 --max-gain 1", "in that order"),
        (f"db pin --model m.onnx --revision {10**30}", "revision must be a whole number of at most"),
        (f"run m.onnx {FILES} --threads {10**30}", "threads must be"),
    ],
    ids=brief,
)
def test_a_bad_argument(refused, line, message):
    refused(line, message)


@pytest.mark.parametrize("line", ["warm unwarmed.onnx", f"run unwarmed.onnx {FILES}"])
@pytest.mark.parametrize("db", ["k.db", "new.db"])
def test_no_compiler(refused, monkeypatch, line, db):
    monkeypatch.setenv("PATH", "")
    refused(f"{line} --db {db}", "there is no cc, gcc or clang on PATH", code=1)


@pytest.mark.parametrize("line", ["warm unwarmed.onnx --db new.db", f"run unwarmed.onnx {FILES}"])
def test_a_full_temporary_folder(refused, monkeypatch, line):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("tempfile.mkdtemp", fail)
    monkeypatch.setattr("cinn_ray.backends.registry.compile_launcher", compile_launcher.__wrapped__)
    refused(line, "$TMPDIR", code=1)


def test_a_compiler_that_compiles_nothing(refused, monkeypatch):
    monkeypatch.setenv("CC", "false")
    refused("warm unwarmed.onnx", "cannot compile even an empty kernel", code=1)


def test_ray_does_not_start_in_a_folder_without_room(refused, monkeypatch):
    monkeypatch.setattr("cinn_ray.warming.run.RayJob", RayJob)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=12_000))
    refused("warm unwarmed.onnx", "is full. The temporary folder, which $TMPDIR can name", code=1)


def test_a_full_disk_leaves_the_earlier_outputs(refused, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("numpy.save", fail)
    refused("run m.onnx --inputs in.npz --outputs flat.npz", "Cannot write flat.npz: No space left", code=1)


@pytest.mark.parametrize("db", ["k.db", "new.db"])
def test_a_cluster_that_is_not_there(refused, monkeypatch, db):
    monkeypatch.setattr("cinn_ray.warming.run.RayJob", RayJob)
    with socket.socket() as deaf:  # It keeps the port from others, and never listens.
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        line = f"warm unwarmed.onnx --db {db} --address {address}"
        assert "Give the HOST:PORT" in refused(line, f"Cannot join the Ray cluster at {address}", code=1)


def test_a_job_server_that_is_not_there(refused):
    refused(f"jobs ls --address 127.0.0.1:{free_port()}", "No Ray job server answers", code=1)
    refused("jobs ls --address 127.0.0.1:99999", "The address of a job server is")


def test_a_size_whose_formula_nests_too_deep(db):
    halvings = "  ".join(f"x{at + 1} = Slice(x{at}, one, last, zero, two)" for at in range(200))
    limits = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1}>"
    with pytest.raises(ModelError, match="too many nested divisions"):
        cinn_ray.load(parse(f"(float[n] x0) => (x200) {limits} {{ {halvings} }}"), db)


def test_a_warning_is_one_plain_line(folder, program):
    files = "--inputs", folder / "in.npz", "--outputs", "out.npz"
    shutil.copy(folder / "bundle.db", "bundle.db")
    (line,) = program("run", folder / "unwarmed.onnx", *files, "--db", "bundle.db").err.splitlines()
    assert line.startswith("warning: ")


@pytest.mark.parametrize("rows", [2**21 + 2**20, 2**23, 2**26], ids=["refused-by-the-system", "limit", "overflow"])
def test_a_tensor_too_large_to_allocate(rows):
    outer = "(uint8[n, 1, 1] x) => (uint8[n, n, k] y) { t = Transpose<perm = [1, 0, 2]>(x)  s = Add(x, t)"
    model = build(parse(outer + "  y = Add(s, w) }", w=np.zeros(8 if rows < 2**26 else 4096, np.uint8)))
    with pytest.raises(OutOfMemoryError, match=rf"Output 'y' would be uint8\[{rows}, {rows}, ") as caught:
        model.run({"x": np.zeros((rows, 1, 1), np.uint8)})
    assert caught.value.exit_code == 1
    assert model.run({"x": np.ones((1, 1, 1), np.uint8)})["y"].max() == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: cinn_ray.load(b"bytes"),
        lambda: cinn_ray.load(None),
        lambda: cinn_ray.load("a\0.onnx"),
        lambda: cinn_ray.load(parse(SOFTMAX), db=5),
        lambda: cinn_ray.load(parse(SOFTMAX), target=5),
        lambda: cinn_ray.load(parse(SOFTMAX), threads="2"),
        lambda: cinn_ray.load(parse(SOFTMAX), sample={"x": random(3)}),
        lambda: cinn_ray.load(parse(SOFTMAX), deny_ops=5),
        lambda: cinn_ray.warm(parse(SOFTMAX), targets=5),
        lambda: cinn_ray.warm(parse(SOFTMAX), dims={0: 2}),
        lambda: cinn_ray.warm(parse(SOFTMAX), values=5),
        lambda: cinn_ray.warm(parse(SOFTMAX), dims=["n"]),
        lambda: cinn_ray.warm(parse(SOFTMAX), dims={"n": (1.5, 2)}),
        lambda: cinn_ray.Group().input("x", [2]) + 10**400,
        lambda: cinn_ray.Group().input("x", [2], "int32") + 10**5000,
        lambda: cinn_ray.Group().input("x", [10**400]),
    ],
)
def test_a_bad_argument_from_python(call):
    with pytest.raises(CinnRayError):
        call()
    assert not Path(os.environ["CINN_RAY_DB"]).exists()


@pytest.mark.parametrize(
    "value", [[2**31], [np.array(2**40)], [np.int64(-(2**31) - 1)], [1.0], [[1], [1, 2]], None, "1"]
)
def test_a_list_never_changes_its_values_to_fit(value):
    with pytest.raises(InputError, match="'x'"):
        build("(int32[n] x) => (int32[n] y) { y = Neg(x) }").run({"x": value})


def test_too_many_nodes_are_refused_before_any_is_parsed(monkeypatch, saved, tmp_path):
    monkeypatch.setattr("cinn_ray.frontends.source.MAX_NODES", 1)
    write_zip(tmp_path / "m.pt2", archive_members())
    for model in (parse(GRAPHS["cycle"]), saved / "layer_norm.json", tmp_path / "m.pt2"):
        with pytest.raises(ModelError, match="has over 1 nodes"):
            open_model(model)
