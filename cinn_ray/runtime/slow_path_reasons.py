"""Why a step did not get its fastest code, in the model's own words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cinn_ray.backends.gpu.library import spell_version
from cinn_ray.errors.quoting import command
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.formulas import Formula, evaluate
from cinn_ray.formats.gpu_manifest import Manifest, library_gemm, unmet_guards
from cinn_ray.formats.plan import KernelCall, KernelStep, Plan
from cinn_ray.runtime.dispatch import KernelTable, choose_kernel, find_leaf

_MAX_NARROW_INDEX = 2**31 - 1
_SIGNS = {"add": "+", "mul": "*", "floordiv": "//"}
_MAX_SPELLING_LENGTH = 60


class Launched(NamedTuple):
    """What decided which variant of a GPU binary ran for a step."""

    manifest: Manifest
    addresses: Sequence[int]  # The step's buffers lay at these addresses.
    refusal: str = ""  # This says why the first variant's library did not take the shape.


class SlowPathReasons:
    """Explains why steps ran a generic kernel or a slower variant, in a call with inputs of these shapes."""

    def __init__(
        self, plan: Plan, shapes: Sequence[tuple[int, ...]], sizes: Sequence[int], kernels: KernelTable
    ) -> None:
        self._plan, self._sizes, self._kernels = plan, sizes, kernels
        self._names = _spell(plan["formulas"], plan["dims"], sizes)
        self._with_buckets = {row.fusion_hash for row in kernels.values() if row.bucket != GENERIC}
        given = {
            dim: size
            for spec, shape in zip(plan["inputs"], shapes, strict=True)
            for dim, size in zip(spec["shape"], shape, strict=True)
        }
        options = " ".join(command("--dim", f"{dim}={given[dim]}") for dim in plan["dims"])
        self._remedy = f"Warm the model with {options}." if options else "Warm the model."

    def failed(self, step: KernelStep, launched: Launched | None) -> list[str]:
        """Return a sentence for each reason why the step ran slower code than it might have."""
        call, row = choose_kernel(step, self._sizes, self._kernels)
        reasons = [self._why_generic(step)] if row.bucket == GENERIC else []
        if launched:
            reasons += self._skipped_variants(call, launched)
        return reasons

    def library(self, step: KernelStep, launched: Launched | None) -> str | None:
        """Return the name and version of the library that the step's binary called, if it called one."""
        if not launched or not launched.manifest["variants"]:
            return None
        gemm = library_gemm(launched.manifest["variants"][0])
        if not gemm:
            return None
        call, _ = choose_kernel(step, self._sizes, self._kernels)
        return None if any(self._skipped_variants(call, launched)) else spell_version(gemm["version"])

    def _why_generic(self, step: KernelStep) -> str:
        if not step["leaves"]:
            return "The group broadcasts in too many ways to have a kernel for each, so it has only the generic one."
        leaf = find_leaf(step, self._sizes)
        if not leaf:
            pairs = (pair for each in step["leaves"] for pair in each["conditions"])
            unequal = dict.fromkeys((left, right) for left, right in pairs if self._sizes[left] != self._sizes[right])
            sides = ([_with_value(self._names[row], self._sizes[row]) for row in pair] for pair in unequal)
            return f"No broadcast leaf fits: {'; '.join(' is not '.join(pair) for pair in sides)}."
        if leaf["conditions"] and leaf["fusion_hash"] not in self._with_buckets:
            held = " and ".join(f"{self._names[left]} = {self._names[right]}" for left, right in leaf["conditions"])
            return f"The broadcast leaf for {held} is not stored. {self._remedy}"
        return f"The bucket is not stored. {self._remedy}"

    def _skipped_variants(self, call: KernelCall, launched: Launched) -> Iterator[str]:
        """Yield why each variant before the one that ran was passed over."""
        formulas = launched.manifest["formulas"]
        sizes = evaluate(formulas, [self._sizes[row] for row in call["dims"]])
        names = _spell(formulas, [self._names[row] for row in call["dims"]], sizes)
        for number, spec in enumerate(launched.manifest["variants"]):
            calls_library = library_gemm(spec) is not None
            faults = [launched.refusal] if calls_library and launched.refusal else []
            for relation, row, limit in unmet_guards(spec, sizes):
                size = _with_value(names[row], sizes[row])
                if relation == "multiple_of":
                    faults.append(f"{size} is not a multiple of {limit}, as its vectors need")
                elif limit == _MAX_NARROW_INDEX:
                    faults.append(f"an index may reach {sizes[row]}, which its 32 bits do not hold")
                else:
                    faults.append(f"{size} is over {limit}, the longest row that it holds in registers")
            # Rows of a size that fails a guard are seldom aligned, and aligning them would not help.
            faults = faults or [
                f"{self._buffer_name(call['buffers'][at])} is not aligned to {size} bytes"
                for at, size in spec["alignments"]
                if launched.addresses[at] % size
            ]
            if not faults:
                return
            reasons = "; ".join(dict.fromkeys(faults))
            if calls_library:
                yield f"Our own kernel ran in place of cuBLASLt: {reasons}."
            else:
                yield f"Variant {number} of the binary was passed over: {reasons}."

    def _buffer_name(self, number: int) -> str:
        spec = self._plan["buffers"][number]
        return f"{spec['kind']} {spec['key']!r}" if spec["kind"] in ("input", "weight", "output") else "a tensor"


def _spell(formulas: Sequence[Formula], dims: Sequence[str], values: Sequence[int]) -> list[str]:
    """Spell each formula in terms of the dims, or as its value where that would be too long to read."""
    names: list[str] = []
    for (operation, left, right), value in zip(formulas, values, strict=True):
        if operation in ("dim", "int"):
            names.append(dims[left] if operation == "dim" else str(left))
            continue
        if operation == "mul" and names[left] == "1":
            text = names[right]
        elif operation in _SIGNS:
            text = f"({names[left]} {_SIGNS[operation]} {names[right]})"
        else:
            text = f"{operation}({names[left]}, {names[right]})"
        names.append(text if len(text) <= _MAX_SPELLING_LENGTH else str(value))
    return names


def _with_value(name: str, value: int) -> str:
    return name if name == str(value) else f"{name} ({value})"
