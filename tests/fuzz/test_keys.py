"""Keys of very many tiny programs, against what numpy makes of each. So few parts make equal keys common."""

from collections import defaultdict
from functools import cache
from random import Random

import numpy as np
import pytest

from cinn_ray.dtypes import DType
from tests.helpers import only_info, planned, random

BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
CONSTANTS = {"zero": 0.0, "minus_zero": -0.0, "three": 3.0, "nearly_three": 3.000001}
DTYPES = {"float": np.float32, "double": np.float64}
# Every pair of these, so that the sign of a zero shows too.
VALUES = np.meshgrid(*[np.r_[-0.0, 0.0, random(6)]] * 2)


def random_program(rng):
    """Each line is an op and its operands, one of which is the line before."""
    lines, last = [], rng.choice("ab")
    for number in range(rng.randint(1, 3)):
        other = rng.choice(["a", "b", rng.choice(list(CONSTANTS)), *(f"v{each}" for each in range(number))])
        lines.append((rng.choice(list(BINARY)), *rng.sample([last, other], 2)))
        last = f"v{number}"
    return tuple(lines)


@cache
def key_and_result(lines, dtype="float"):
    """The result's bytes, when the group's first input is given the first of VALUES."""
    constants = ", ".join(f"{dtype} {name} = {{{value}}}" for name, value in CONSTANTS.items())
    body = "  ".join(f"v{number} = {op}({left}, {right})" for number, (op, left, right) in enumerate(lines))
    (group,) = planned(f"({dtype}[n] a, {dtype}[n] b) => (v{len(lines) - 1}) <{constants}> {{ {body} }}").groups
    known = CONSTANTS | {node.name: each for node, each in zip(group.unsplit.inputs, VALUES, strict=False)}
    with np.errstate(all="ignore"):
        for number, (op, *operands) in enumerate(lines):
            result = known[f"v{number}"] = BINARY[op](*(DTYPES[dtype](known[name]) for name in operands))
    return group.unsplit.info.hash, np.where(np.isnan(result), np.nan, result).tobytes()


def test_equal_keys_mean_equal_results():
    rng, results = Random(0), defaultdict(list)
    for lines in {random_program(rng) for _ in range(800)}:
        key, result = key_and_result(lines)
        results[key].append(result)
    assert sum(len(each) > 1 for each in results.values()) > 50
    assert all(len(set(each)) == 1 for each in results.values())


@pytest.mark.parametrize("seed", range(5))
def test_a_changed_constant_wire_or_dtype_changes_the_key(seed):
    rng = Random(seed)
    for lines in (random_program(rng) for _ in range(20)):
        key, result = key_and_result(lines)
        assert key_and_result(lines, "double")[0] != key
        at, side = rng.randrange(len(lines)), rng.choice([1, 2])
        if (old := lines[at][side]) in CONSTANTS or (lines[at][3 - side] not in CONSTANTS and old in "ab"):
            for new in {*CONSTANTS, "a", "b"} - {old}:
                changed = (*lines[:at], (*lines[at][:side], new, *lines[at][side + 1 :]), *lines[at + 1 :])
                other_key, other_result = key_and_result(changed)
                # Only swapping one input for the other can give the same program under other names.
                assert other_key != key or ({old, new} == {"a", "b"} and other_result == result)


def test_each_dtype_has_a_key_of_its_own():
    names = [{"float32": "float", "float64": "double"}.get(dtype, dtype) for dtype in DType]
    keys = {only_info(f"({name}[n, m] x) => ({name}[m, n] y) {{ y = Transpose(x) }}").hash for name in names}
    assert len(keys) == len(DType)
