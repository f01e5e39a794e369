"""Running a plan with no compiler: the reference evaluates each step's record, on the plan's own buffers."""

import numpy as np

from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.graph import reference
from cinn_ray.graph.arithmetic import convert, round_tf32
from cinn_ray.runtime.binding import shape_of
from cinn_ray.runtime.dispatch import find_leaf
from cinn_ray.runtime.feeds import compute_sizes, input_names, read_feeds
from cinn_ray.runtime.model import Stats
from cinn_ray.runtime.partitioned.model import PartitionedModel
from cinn_ray.runtime.sessions.session import Session
from cinn_ray.symbolic.dims import evaluate_dims


def interpret(planned, source):
    """A function from feeds to outputs. That of a session keeps its cache between calls."""
    infos = {info.hash: info for info in map(FusionInfo, planned.records)}

    def load(plan, read_weight):
        return _Interpreter(plan, infos, read_weight)

    if "pieces" in planned.plan:
        model = PartitionedModel(planned.plan, source, {}, load, 1, "", "", Stats())
        return lambda feeds: model._run(feeds, None)[0]
    if "session" in planned.plan:
        return Session(planned.plan, _Stepper(load(planned.plan, source.read)), lambda _, value, __: value).run
    return load(planned.plan, source.read).run


def middle(bounds, dtype):
    """One of the values that the bounds admit."""
    if bounds.low is bounds.high or not dtype.is_float:
        return convert(bounds.low, dtype)
    with np.errstate(all="ignore"):
        return convert(np.asarray(bounds.low / 2 + bounds.high / 2), dtype)


class _Interpreter:
    def __init__(self, plan, infos, read_weight):
        self._plan, self._infos, self._read_weight = plan, infos, read_weight
        self._memory = {}  # The bytes of each buffer, or of each slot of the arena.

    def run(self, feeds, _stream=None, first_step=0):
        plan = self._plan
        self._feeds = dict(zip(input_names(plan), read_feeds(plan, feeds), strict=True))
        self._sizes = compute_sizes(plan, [array.shape for array in self._feeds.values()])
        results = plan["outputs"][: plan["session"]["results"]] if "session" in plan else plan["outputs"]
        self._memory = {it: self._memory[it] for it in plan["outputs"][len(results) :] if it in self._memory}
        for step in (*plan["preparation"], *plan["steps"][first_step:]):
            self._call(find_leaf(step, self._sizes) or step["generic"])
        return {plan["buffers"][number]["key"]: self._array(number) for number in results}

    def share_memory(self, _other):
        pass

    def leave_cores(self, _seconds):
        pass

    def _call(self, call):
        body = self._infos[call["fusion_hash"]].body
        sizes = {symbol: self._sizes[row] for symbol, row in zip(body.symbols, call["dims"], strict=True)}
        arrays = {}
        for node, number in zip(body.inputs, call["buffers"], strict=False):
            arrays[node] = self._array(number).reshape(evaluate_dims(node.shape, sizes))
            assert arrays[node].dtype == node.dtype.numpy
        results = reference.evaluate(body.outputs, arrays, sizes)
        for node, bounds, number in zip(body.outputs, results, call["buffers"][len(arrays) :], strict=True):
            array = self._array(number)
            assert array.dtype == node.dtype.numpy
            array[...] = middle(bounds, node.dtype).reshape(array.shape)

    def _array(self, number):
        spec = self._plan["buffers"][number]
        dtype, shape = DType(spec["dtype"]), shape_of(spec, self._sizes)
        if spec["kind"] == "input":
            return self._feeds[spec["key"]]
        if spec["kind"] == "weight":
            return self._read_weight(spec["key"])
        if spec["kind"] == "literal":
            return np.frombuffer(bytes.fromhex(spec["key"]), dtype.numpy)
        if spec["kind"] == "matrix":
            parts = [
                self._array(part).reshape(columns, -1).T if is_transposed else self._array(part).reshape(-1, columns)
                for part, columns, is_transposed in spec["parts"]
            ]
            matrix = np.hstack([convert(part, dtype) for part in parts])
            return round_tf32(matrix) if "rounding" in spec else matrix
        return self._bytes(number).view(dtype.numpy).reshape(shape)

    def _bytes(self, number):
        """Memory keeps its contents as it grows. New bytes have all bits set, which is NaN in each float type."""
        spec = self._plan["buffers"][number]
        size = self._sizes[spec["bytes"]]
        if "within" in spec:
            cache, offset = spec["within"]
            return self._bytes(cache)[self._sizes[offset] :][:size]
        key = spec["key"] if spec["kind"] == "arena" else number
        held = self._memory.get(key, np.zeros(0, np.uint8))
        if len(held) < size:
            held = self._memory[key] = np.concatenate([held, np.full(size - len(held), 255, np.uint8)])
        return held[:size]


class _Stepper:
    def __init__(self, interpreter):
        self._interpreter = interpreter

    def run(self, feeds, first_step, stream):
        return self._interpreter.run(feeds, stream, first_step)
