"""Turning a Paddle program's ops into ours, one at a time."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import ModelError, UnsupportedError
from cinn_ray.formats.records import CALL_SEED
from cinn_ray.frontends.paddle import (
    convolution,
    creation,
    elementwise,
    movement,
    pooling,
    reductions,
    resampling,
    sorting,
)
from cinn_ray.frontends.paddle.call import Call, Value
from cinn_ray.frontends.paddle.program import PARAMETER, SHAPE_OPS, Op
from cinn_ray.frontends.source import LENGTH, NeedsSpecialization, ReadWeight, Source, describe_refusal
from cinn_ray.graph import random
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.folding import Folder
from cinn_ray.graph.node import Graph, Node
from cinn_ray.graph.scalars import ScalarFolder
from cinn_ray.symbolic.dims import Dim

CONVERTERS = {
    **elementwise.CONVERTERS,
    **convolution.CONVERTERS,
    **creation.CONVERTERS,
    **movement.CONVERTERS,
    **pooling.CONVERTERS,
    **reductions.CONVERTERS,
    **resampling.CONVERTERS,
    **sorting.CONVERTERS,
}
_STRUCTURE = ("data", "fetch", PARAMETER, "builtin.combine", "builtin.split")


class Reader:
    """A builder of our graph from a program's ops, which keeps the node of each value by number."""

    def __init__(self, ops: Sequence[Op], source: Source, read_weight: ReadWeight) -> None:
        self._ops, self._source, self._read_weight = ops, source, read_weight
        self._builder = GraphBuilder()
        self._folder = Folder(self._builder, read_weight)
        self._scalars = ScalarFolder(self._builder, read_weight, source.fixed_inputs)
        self._values_read: list[Dim] = []  # The op that is being read took these from its operands' contents.
        self._values: dict[int, Value | None] = {0: None}
        self._from_shapes: set[int] = set()  # These values are shape arithmetic.
        self._side_results: dict[int, str] = {}  # We compute no later results, such as a norm's statistics.
        self._outputs: dict[str, Node] = {}
        self._streams = count()

    def read(self) -> Graph:
        """Return the graph, or raise one error that lists all the ops that we do not compile."""
        refused: Counter[tuple[str, str]] = Counter()
        unread: set[int] = set()
        for position, op in enumerate(self._ops):
            try:
                if op.name not in CONVERTERS and op.name not in _STRUCTURE:
                    raise UnsupportedError
                if unread.isdisjoint(op.operands):
                    self._read_op(op, f"{op.name} op {position}")
                    continue
            except UnsupportedError as error:
                refused[op.name, str(error)] += 1
            unread.update(op.results)
        if refused:
            listing = ", ".join(
                describe_refusal(name, number, "op", reason) for (name, reason), number in sorted(refused.items())
            )
            raise ModelError(
                f"{self._source.label} has ops that cinn-ray does not compile: {listing}. Save the model without "
                "them, or convert it with paddle2onnx, so that they can run in onnxruntime."
            )
        if not self._outputs:
            raise ModelError(f"{self._source.label} has no outputs. Save the model with paddle.jit.save.")
        return self._builder.finish({name: self._outputs[name] for name in self._output_names()})

    def _output_names(self) -> list[str]:
        fetches = [op.attributes for op in self._ops if op.name == "fetch"]
        return [fetch["name"] for fetch in sorted(fetches, key=lambda fetch: fetch["col"])]

    def _read_op(self, op: Op, origin: str) -> None:
        self._builder.constraints.origin = origin
        try:
            call = Call(op, list(map(self._value, op.operands)), self._folder, self._contents, self._random_key)
            if op.name in SHAPE_OPS or not self._from_shapes.isdisjoint(op.operands):
                self._from_shapes.update(op.results)
            results = self._convert(call)
        except UnsupportedError:
            raise
        except ModelError as error:
            raise ModelError(f"Cannot compile {origin} of {self._source.label}: {error}.") from error
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise ModelError(
                f"Cannot compile {origin} of {self._source.label}: its operands or attributes are not what the op "
                f"takes ({error}). Check that Paddle can run the model."
            ) from error
        self._values.update(zip(op.results, results, strict=False))
        self._side_results |= dict.fromkeys(op.results[len(results) :], op.name)

    def _convert(self, call: Call) -> Sequence[Value]:
        """Return the results that we compute of one op."""
        op = call.op
        if op.name == "data":
            return [self._input(call)]
        if op.name == PARAMETER:
            assert op.type, "opening has checked it"
            return [self._builder.weight(call.need("name"), op.type.dtype, op.type.shape)]
        if op.name == "fetch":
            self._outputs[call.need("name")] = call[0]
            return []
        if op.name == "builtin.combine":
            return [[call[position] for position in range(len(op.operands))]]
        if op.name == "builtin.split":
            return call.tensors(0)
        result = self._result(call)
        if isinstance(result, tuple):
            self._from_shapes.difference_update(op.results)
            return result
        if isinstance(result, list):
            return [result]
        if result.dtype is not call.dtype:
            raise UnsupportedError(f"its result is {call.dtype} and not {result.dtype}")
        if op.name == "assign_value_":  # It works in place, so later ops may read its operand instead.
            self._values[op.operands[0]] = result
        # Shape arithmetic is replaced with its result, so that it never runs as a kernel.
        if op.results[0] in self._from_shapes and (folded := self._folder.folded(result)):
            return [folded]
        self._from_shapes.discard(op.results[0])
        return [result]

    def _result(self, call: Call) -> Value | tuple[Node, ...]:
        """Convert an op. If it cannot be done for all values of a scalar input, ask for one of them."""
        self._values_read = []
        try:
            result = CONVERTERS[call.op.name](self._builder, call)
        except (ModelError, TypeError):  # Comparing a dim with a number raises the latter.
            operands = (node for at, value in enumerate(call.inputs) if value for node in call.tensors(at))
            sizes = (size for node in operands for size in self._builder.shape(node))
            if name := self._scalars.input_behind([*self._values_read, *sizes]):
                raise self._needs_specialization(name) from None
            raise
        if name := self._scalars.overgrown_input([result] if isinstance(result, Node) else result):
            raise self._needs_specialization(name)
        return result

    def _value(self, number: int) -> Value | None:
        if number in self._side_results:
            raise UnsupportedError(f"it reads a result of {self._side_results[number]} other than the first")
        if number not in self._values:
            raise ModelError(f"no op before it makes value {number}")
        return self._values[number]

    def _input(self, call: Call) -> Node:
        name, dtype = call.need("name"), call.dtype
        if name in self._source.specialized_values:
            self._from_shapes.update(call.op.results)
            return self._builder.literal(self._read_weight(name))
        node = self._builder.input(name, dtype, _describe_input(call.op)["shape"])
        if name + LENGTH in self._source.specialized_values:
            self._builder.constraints.unify(node.shape[0], int(self._read_weight(name + LENGTH)))
        return node

    def _contents(self, node: Node, as_dims: bool) -> Array:
        """Return a tensor that decides a shape.

        If only inputs are unknown, their values become dims, or else this raises `NeedsSpecialization`.
        """
        if (contents := self._folder.contents(node)) is None:
            unknown = self._folder.unknown_inputs(node)
            if not unknown or any(each.name == CALL_SEED for each in unknown):
                raise UnsupportedError("a shape or an axis depends on the values of a tensor")
            contents = self._scalars.contents_given(node, unknown, as_dims, self._needs_specialization)
        if contents.dtype == object:
            self._values_read += contents.flat
        return contents

    def _needs_specialization(self, name: str, is_length: bool = False) -> NeedsSpecialization:
        inputs = [_describe_input(op) for op in self._ops if op.name == "data"]
        fetches = {op.attributes["name"]: op for op in self._ops if op.name == "fetch"}
        outputs = [_describe_output(fetches[name]) for name in self._output_names()]
        origin = self._builder.constraints.origin
        if is_length:
            return NeedsSpecialization(name + LENGTH, origin, inputs, outputs, rank_of=name)
        return NeedsSpecialization(name, origin, inputs, outputs)

    def _random_key(self, seed: int) -> Node:
        """Return a key for the next random op. A seed of 0 asks for new numbers on each call."""
        g = self._builder
        start = g.const(seed % 2**64, DType.U64) if seed else g.input(CALL_SEED, DType.U64, [])
        return random.derive_key(g, start, next(self._streams))


def _describe_input(op: Op) -> dict[str, Any]:
    """Return an input as a plan states it."""
    name = op.attributes["name"]
    if op.type is None:
        raise UnsupportedError(f"input {name!r} has an unsupported type")
    shape = [size if size >= 0 else f"{name}.{axis}" for axis, size in enumerate(op.type.shape)]
    return {"name": name, "dtype": op.type.dtype, "shape": shape}


def _describe_output(fetch: Op) -> dict[str, Any]:
    """Return what a model declares of an output."""
    shape = fetch.type and [size if size >= 0 else None for size in fetch.type.shape]
    return {"name": fetch.attributes["name"], "dtype": fetch.type and fetch.type.dtype, "shape": shape}
