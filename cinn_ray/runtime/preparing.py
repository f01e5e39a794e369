"""What a model does once, at load: reading and packing its constants, and running the steps that read nothing else."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from hashlib import sha256
from itertools import accumulate
from typing import Generic, Protocol, TypeVar

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.manifest import Packing
from cinn_ray.formats.plan import BufferSpec, KernelCall, KernelStep, Plan
from cinn_ray.runtime.dispatch import BufferKey, KernelTable, Layouts
from cinn_ray.runtime.packing import Layout, Weights, finish_panels, pack_columns, unpack_columns

T = TypeVar("T")
RunStep = Callable[[KernelStep, Sequence[int], Mapping[BufferKey, T]], None]
_CONSTANT_KINDS = ("weight", "literal", "prepared", "matrix")


class ConstantMemory(Protocol[T]):
    """The memory in which a target keeps constants. A T is one allocation, and keeps its memory alive."""

    def allocate(self, size: int) -> T: ...

    def address(self, held: T) -> int: ...

    def staging(self, sizes: Sequence[int]) -> Iterator[Array]:
        """Yield bytes on the host in which to pack a matrix, one array for each size."""

    def upload(self, values: Array) -> T: ...

    def download(self, held: T, size: int) -> Array: ...


def prepare(
    plan: Plan, weights: Weights, kernels: KernelTable, memory: ConstantMemory[T], run_step: RunStep[T]
) -> dict[BufferKey, T]:
    """Return the constants that a call reads. Any other is read when first needed, and dropped after its last use."""
    return _Preparation(plan, weights, memory).run(Layouts(plan).of_steps(kernels), run_step)


class _Preparation(Generic[T]):
    """One run of a plan's preparation, which holds each constant only for as long as it is needed."""

    def __init__(self, plan: Plan, weights: Weights, memory: ConstantMemory[T]) -> None:
        self._plan, self._specs, self._weights, self._memory = plan, plan["buffers"], weights, memory
        self._sizes = evaluate(plan["formulas"], [0] * len(plan["dims"]))
        self._held: dict[BufferKey, T] = {}
        self._origins: dict[int, Hashable] = {}  # Prepared buffers of one origin have the same values.
        for step in plan["preparation"]:
            self._note_origins(step["generic"])

    def run(self, used: Sequence[set[BufferKey]], run_step: RunStep[T]) -> dict[BufferKey, T]:
        """Run the steps and pack the matrices. `used` has the buffers of each step, the preparation's first."""
        steps = self._plan["preparation"]
        in_calls = set[BufferKey]().union(*used[len(steps) :])
        # A matrix is packed as soon as its parts are computed, so that they can go before the next ones come.
        made_by = {key: position for position in reversed(range(len(steps))) for key in used[position]}
        due = {
            key: max((made_by[part] for part in self._computed_parts(key)), default=-1)
            for key in sorted({key for keys in used for key in keys if isinstance(key, tuple)})
        }
        last_use = {key: position for position in range(len(steps)) for key in used[position]}
        for key, position in due.items():
            last_use |= {part: max(last_use[part], position) for part in self._computed_parts(key)}
        matrices = sorted(due, key=due.__getitem__)
        # Staging bytes that stay untouched, since their matrix turns out to be packed already, take no pages.
        staging = self._memory.staging([self._layout(key).bytes for key in matrices])
        for position in range(-1, len(steps)):  # At -1, the matrices that wait for no step are packed.
            if position >= 0:
                run_step(steps[position], self._sizes, {key: self._constant(key) for key in used[position]})
            while matrices and due[matrices[0]] == position:
                key = matrices.pop(0)
                self._held[key] = self._matrix(key, next(staging))
            for expired in [key for key in self._held if last_use.get(key) == position and key not in in_calls]:
                del self._held[expired]
        for number in self._origins:
            if number in in_calls:
                self._held[number] = self._weights.shared.setdefault(self._identity(number), self._held[number])
        return {key: self._constant(key) for key in in_calls if self._kind(key) in _CONSTANT_KINDS}

    def _note_origins(self, call: KernelCall) -> None:
        """Name each buffer that a step writes by a digest of the step's group, its dims and all that it reads."""
        written = [it for it in call["buffers"] if self._kind(it) == "prepared" and it not in self._origins]
        operands = [None if number in written else self._identity(number) for number in call["buffers"]]
        digest = sha256(repr((call["fusion_hash"], [self._sizes[row] for row in call["dims"]], operands)).encode())
        self._origins |= {number: (digest.digest(), call["buffers"].index(number)) for number in written}

    def _identity(self, number: int) -> Hashable:
        """Return what a constant has in common with those of the model's other plans that have the same values."""
        spec = self._specs[number]
        if spec["kind"] == "matrix":
            parts = [(self._identity(part), *rest) for part, *rest in spec["parts"]]
            return spec["dtype"], spec.get("rounding"), self._sizes[spec["shape"][0]], *parts
        if spec["kind"] == "prepared":
            return self._origins[number]
        return spec["kind"], self._weights.identify(spec["key"]) if spec["kind"] == "weight" else spec["key"]

    def _kind(self, key: BufferKey) -> str:
        return "matrix" if isinstance(key, tuple) else self._specs[key]["kind"]

    def _computed_parts(self, key: tuple[int, Packing]) -> list[int]:
        """Return those parts of a matrix that a step of the preparation writes."""
        return [part for part, _, _ in self._specs[key[0]]["parts"] if self._kind(part) == "prepared"]

    def _layout(self, key: tuple[int, Packing]) -> Layout:
        spec = self._specs[key[0]]
        k, n = (self._sizes[row] for row in spec["shape"])
        return Layout(k, n, DType(spec["dtype"]), *key[1])

    def _constant(self, key: BufferKey) -> T:
        """Return a constant's memory, reading or allocating it at its first use."""
        if key not in self._held:
            assert isinstance(key, int), "a matrix is packed before its first use"
            spec = self._specs[key]
            if spec["kind"] == "prepared":
                self._held[key] = self._memory.allocate(self._sizes[spec["bytes"]])
            else:
                read = self._weights.read if spec["kind"] == "weight" else _literal
                # Two weights of equal values stay apart, since a kernel may read one where its owner can change it.
                identity = spec["kind"], spec["key"]
                self._held[key] = _once(self._weights.shared, identity, lambda: self._memory.upload(read(spec["key"])))
        return self._held[key]

    def _matrix(self, key: tuple[int, Packing], staging: Array) -> T:
        """Return a packed matrix, which the model's other plans share."""
        shared: MutableMapping[Hashable, T]
        shared = self._weights.shared if self._computed_parts(key) else self._weights.packed
        return _once(shared, (self._layout(key), self._identity(key[0])), partial(self._pack, key, staging))

    def _pack(self, key: tuple[int, Packing], staging: Array) -> T:
        """Pack a matrix's parts side by side into the staging bytes, and upload those."""
        spec, layout = self._specs[key[0]], self._layout(key)
        # Bits that are only moved need no bfloat16 in numpy, whose import takes longer than the rest of a warm load.
        is_bits = all(each["dtype"] == DType.BF16 for each in (spec, *(self._specs[it] for it, _, _ in spec["parts"])))
        form = layout._replace(dtype=DType.U16) if is_bits else layout
        panels, starts = form.view(staging), [0, *accumulate(count for _, count, _ in spec["parts"])]
        for start, (part, count, is_transposed) in zip(starts, spec["parts"], strict=False):
            row, dtype = 0, DType.U16 if is_bits else DType(self._specs[part]["dtype"])
            if is_transposed:
                for block in self._on_host(part, count, dtype):
                    pack_columns(form.interleaved(block.T), start + row, panels)
                    row += len(block)
            else:  # No block may end within a word.
                words = 1 if layout.k % layout.interleave else layout.k // layout.interleave
                for block in self._on_host(part, words, dtype):
                    lines = form.interleaved(block.reshape(-1, count))
                    pack_columns(lines, start, panels[:, row : row + len(lines)])
                    row += len(lines)
        finish_panels(panels, layout.n, spec.get("rounding"))
        held = self._memory.upload(staging)
        if held is staging and not spec.get("rounding"):
            for start, (part, count, is_transposed) in zip(starts, spec["parts"], strict=False):
                self._note_packed(
                    self._specs[part], layout, partial(unpack_columns, layout, panels, start, count, is_transposed)
                )
        return held

    def _note_packed(self, part: BufferSpec, layout: Layout, unpack: Callable[[Sequence[int]], Array]) -> None:
        """Tell the source how to unpack a weight that was packed without rounding, so that it can drop its copy."""
        if part["kind"] == "weight" and part["dtype"] == layout.dtype:
            self._weights.note_packed(part["key"], partial(unpack, [self._sizes[row] for row in part["shape"]]))

    def _on_host(self, part: int, rows: int, dtype: DType) -> Iterable[Array]:
        """Return a constant's bytes as a matrix of this type with so many rows, in blocks of rows."""
        spec = self._specs[part]
        if spec["kind"] == "weight":
            return (block.view(dtype.numpy) for block in self._weights.lend(spec["key"], rows))
        if spec["kind"] == "literal":
            raw = _literal(spec["key"])
        else:
            raw = self._memory.download(self._held[part], self._sizes[spec["bytes"]])
        return [raw.view(dtype.numpy).reshape(rows, -1)] if raw.size else []


def _once(shared: MutableMapping[Hashable, T], identity: Hashable, make: Callable[[], T]) -> T:
    held = shared.get(identity)
    if held is None:
        held = shared[identity] = make()
    return held


def _literal(digits: str) -> Array:
    return np.frombuffer(bytes.fromhex(digits), np.uint8).copy()
