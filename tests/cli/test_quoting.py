"""Names in messages: a suggested command gives them back, and none forges a line."""

import os
import re
import subprocess

import numpy as np
import onnx
import pytest

import cinn_ray
from cinn_ray.errors import CompileError, MissError, ModelError
from cinn_ray.errors.quoting import command
from tests.helpers import parse
from tests.storage.samples import add, add_model

AWKWARD = ["audio length", "Min(512, s1)", "n$(touch RAN)", "it's `a` \\n!", "a\nerror: it's \\ forged\x1b[2J\u2028é7"]
FORGING = "a\nerror: forged\rerror: b\x0berror: c\x85error: d\u2028error: e"


def words_of(line, folder):
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], cwd=folder, capture_output=True, check=True)
    return [os.fsdecode(word) for word in printed.stdout.split(b"\0")[:-1]]


def relu(path, dim):
    model = parse("(float[n] x) => (float[n] y) { y = Relu(x) }")
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = dim
    onnx.save(model, path, "protobuf")
    return path


def test_a_shell_gives_back_each_word(tmp_path):
    words = [*AWKWARD, "", "~", "*", "caf\udce9", "postgresql://me@[::1]/k?sslmode=require&port=1"]
    assert command(*words).isprintable()
    assert words_of(command(*words), tmp_path) == words


@pytest.mark.parametrize("name", AWKWARD)
def test_hints_quote_names_and_paths(program, tmp_path, name):
    file, db = relu(tmp_path / f"{name}.onnx", name), tmp_path / f"{name}.db"
    add(db)
    reshape = parse("(float[6] x, int64[2] shape) => (y) { y = Unsqueeze(x, shape) }")
    reshape.graph.input[1].name = reshape.graph.node[0].input[1] = name
    onnx.save(reshape, "reshape.onnx")
    with pytest.raises(MissError) as miss:
        cinn_ray.load(file, db, on_miss="error")
    for text, pattern, expected in [
        (program("warm", file, "--dry-run").out, r"Set one with (.*)\.\n", ["--dim", f"{name}=LO..HI"]),
        (program("db", "lookup", file, "--db", db, code=2).err, r"as in (.*)\. The", ["--dim", f"{name}=8"]),
        (program("warm", "reshape.onnx", "--dry-run", code=2).err, r"as in (.*), or", ["--value", f"{name}=2,3"]),
        (program("db", "show", "z", "--db", db, code=2).err, r"`cinn-ray db ls (.*)` lists", ["--db", str(db)]),
        (str(miss.value), r"cinn-ray warm (.*) --target", [str(file), "--db", str(db)]),
    ]:
        assert words_of(re.search(pattern, text)[1], tmp_path) == expected


def test_no_name_starts_a_line(program, tmp_path):
    file, db = relu(tmp_path / f"{FORGING}.onnx", FORGING), tmp_path / f"{FORGING}.db"
    np.savez("in.npz", x=np.ones(3, np.float32))
    run = "run", file, "--inputs", "in.npz", "--outputs", f"{FORGING}.npz"
    for arguments, code in [
        ((*run, "--on-miss", "error"), 1),
        ((*run, "--on-miss", "record", "--profile"), 0),
        (("warm", file, "--dry-run"), 0),
        (("warm", file, "--dim", "other=1"), 2),
        (("warm", f"{FORGING}.absent", f"{FORGING}.gone"), 2),
        (("explain", file), 0),
        (("db", "stats"), 0),
        (("db", "misses", "--csv"), 0),
        (("db", "gc", "--max-size", "0", "--dry-run"), 0),
    ]:
        printed = program(*arguments, "--db", db, code=code)
        text = printed.out + printed.err
        assert "error: forged" in text
        assert sum(line.lstrip().startswith("error:") for line in text.splitlines()) == min(code, 1)


def test_an_exception_is_one_line_but_for_its_log():
    assert str(ModelError(f"Cannot read {FORGING}.")).isprintable()
    failed = CompileError("cc ended.\nerror: expected ';'\x1b[0m")
    assert str(failed) == "cc ended.\n  | error: expected ';'\\x1b[0m"
    assert str(CompileError(str(failed))) == str(ModelError(str(failed))) == str(failed)


def test_a_warning_is_one_line_and_points_at_the_caller(db, tmp_path):
    add_model(db, FORGING, "{}", generic=True)
    with pytest.warns(UserWarning, match="error: forged") as caught:
        cinn_ray.KernelDatabase(tmp_path / "other.db").import_(db)
    assert [(str(each.message).isprintable(), each.filename) for each in caught] == [(True, __file__)]
