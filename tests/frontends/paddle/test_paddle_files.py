import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import cinn_ray
from cinn_ray.dtypes import DType
from cinn_ray.errors import ModelError
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.paddle.parameters import find_payloads
from cinn_ray.frontends.paddle.program import TensorType
from tests.helpers import random

WANTED = {"w_2": TensorType(DType.I64, (1,)), "w_10": TensorType(DType.F32, (2, 200))}
PAYLOADS = {"w_10": bytes(range(200)) * 8, "w_2": b"12345678"}


def record(descriptor, payload, levels=()):
    details = b"".join(len(level).to_bytes(8, "little") + level for level in levels)
    header = bytes(4) + len(levels).to_bytes(8, "little") + details + bytes(4)
    return header + len(descriptor).to_bytes(4, "little") + descriptor + payload


# The first has packed dims and a level of detail, which Paddle's own files here do not.
FILE = record(b"\x08\x05\x12\x03\x02\xc8\x01", PAYLOADS["w_10"], [bytes(16)]) + record(b"\x08\x03\x10\x01", b"12345678")


@pytest.fixture
def norm(saved, tmp_path):
    for suffix in (".json", ".pdiparams"):
        shutil.copy(saved / f"layer_norm{suffix}", tmp_path / f"norm.v1{suffix}")
    return f"{tmp_path}/norm.v1"


def test_records_are_in_the_string_order_of_their_names():
    assert find_payloads(memoryview(FILE), WANTED) == PAYLOADS


@given(st.integers(0, len(FILE) - 1), st.binary(min_size=1, max_size=4))
def test_a_file_of_another_length_is_refused(length, extra):
    with pytest.raises(ModelError, match="ends before weight"):
        find_payloads(memoryview(FILE[:length]), WANTED)
    with pytest.raises(ModelError, match=f"has {len(extra)} bytes after"):
        find_payloads(memoryview(FILE + extra), WANTED)


@given(st.integers(0, 50) | st.integers(len(FILE) - 32, len(FILE) - 9), st.integers(1, 255))
def test_a_damaged_header_is_refused_unless_it_was_ignored(position, flipped):
    damaged = bytearray(FILE)
    damaged[position] ^= flipped
    with suppress(ModelError):
        assert find_payloads(memoryview(damaged), WANTED) == PAYLOADS
        assert position in range(20, 36) or damaged[position] >> 3 == FILE[position] >> 3  # Details, or a wire type.


@settings(max_examples=150)
@given(st.randoms(use_true_random=True), st.sampled_from([None, -1, 0, 7, 2**70, 0.5, "", "1.full", [], [[]], {}]))
def test_a_damaged_program_raises_only_model_errors(saved, tmp_path_factory, rng, junk):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key]) if key not in ("OA", "DA", "QA") else ()

    name, folder = rng.choice(["layer_norm", "seeded"]), tmp_path_factory.getbasetemp()
    program = json.loads((saved / f"{name}.json").read_text())
    holder, key = rng.choice(list(places(program)))
    holder[key] = junk
    (folder / "damaged.json").write_text(json.dumps(program))
    shutil.copy(saved / "layer_norm.pdiparams", folder / "damaged.pdiparams")
    with suppress(ModelError):
        source = open_model(folder / "damaged.json")
        source.graph(source.read)


def test_any_name_of_the_model_and_any_weights_give_one_key(saved, norm):
    with Path(f"{norm}.pdiparams").open("r+b") as file:
        file.seek(-4, 2)
        file.write(np.float32(9).tobytes())
    sources = [open_model(norm + suffix) for suffix in ("", ".json", ".pdiparams")]
    assert {source.key for source in sources} == {open_model(saved / "layer_norm").key}
    assert sources[0].key != open_model(saved / "no_weights").key
    assert sources[0].read(sources[0].ops[0].attributes["name"])[-1] == 9


@pytest.mark.parametrize(
    ("files", "given_as", "message"),
    [
        ({"m.pdmodel": b"\n"}, "m", "format of Paddle 2. Save the model again with paddle.jit.save"),
        ({"m.pdmodel": b"\n"}, "m.pdmodel", "format of Paddle 2"),
        ({"m.pdmodel": b"\n"}, "m.pdiparams", "format of Paddle 2"),
        ({"m.pdparams": b"\x80"}, "m.pdparams", "is a checkpoint.*paddle.jit.save"),
        ({"m.json": b'{"hidden_size": 8}'}, "m.json", "m.json is not a Paddle inference program"),
        ({"m.json": b"\xff{"}, "m.json", "is damaged"),
        ({"m.json": "layer_norm.json"}, "m", "Cannot read .*m.pdiparams"),
        ({"m.pdiparams": "layer_norm.pdiparams"}, "m.pdiparams", "Cannot read .*m.json"),
        (
            {"m.json": "layer_norm.json", "m.pdiparams": "weights.pdiparams"},
            "m",
            r"m.pdiparams holds float32\[2\] where the program has weight '.*', float32\[24\]\. .* save both again",
        ),
    ],
)
def test_wrong_files(saved, tmp_path, files, given_as, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else (saved / content).read_bytes())
    with pytest.raises(ModelError, match=message):
        cinn_ray.load(tmp_path / given_as)


def test_a_warm_model_is_served_without_sympy_onnx_or_its_files(norm, db, without_ray):
    assert cinn_ray.warm(norm, {"x.0": (1, 4)}, "cpu", db, trials=0).compiled
    script = (
        f"import sys, cinn_ray; cinn_ray.load({norm!r}, {str(db)!r}, on_miss='error');"
        "sys.exit(' '.join({'sympy', 'onnx', 'paddle', 'ray'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    model, feeds = cinn_ray.load(norm, db, on_miss="error"), {"x": random(3, 24)}
    before = model.run(feeds)["fetch_name_0"]
    with Path(f"{norm}.pdiparams").open("r+b") as file:
        file.write(bytes(120))
    assert_array_equal(model.run(feeds)["fetch_name_0"], before)
