"""The passes that take a scheduled kernel to one that a printer can spell out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Flag, auto

from cinn_ray.errors import UsageError, suggest
from cinn_ray.ir.manager import Observer, Pass, run_passes
from cinn_ray.ir.stmt import Kernel
from cinn_ray.ir.verifier import verify
from cinn_ray.passes.bind_values import bind_values
from cinn_ray.passes.bound_buffers import bound_buffers
from cinn_ray.passes.cache_global_reads import cache_global_reads
from cinn_ray.passes.contract_sums import contract_sums
from cinn_ray.passes.eliminate_dead_stores import eliminate_dead_stores
from cinn_ray.passes.eliminate_invariant_loops import eliminate_invariant_loops
from cinn_ray.passes.entail_loop_conditions import entail_loop_conditions
from cinn_ray.passes.flatten_blocks import flatten_blocks
from cinn_ray.passes.fold_ifs import fold_ifs
from cinn_ray.passes.fuse_ifs import fuse_ifs
from cinn_ray.passes.invert_divisors import invert_divisors
from cinn_ray.passes.localize_indices import localize_indices
from cinn_ray.passes.lower_reductions import lower_reductions
from cinn_ray.passes.narrow_indices import narrow_indices
from cinn_ray.passes.partition_loops import partition_loops
from cinn_ray.passes.predicate_loads import predicate_loads
from cinn_ray.passes.rearrange_loads import rearrange_loads
from cinn_ray.passes.reduce_across_blocks import reduce_across_blocks
from cinn_ray.passes.reduce_across_threads import reduce_across_threads
from cinn_ray.passes.remove_gpu_loops import remove_gpu_loops
from cinn_ray.passes.set_launch_sizes import set_launch_sizes
from cinn_ray.passes.shrink_local_buffers import shrink_local_buffers
from cinn_ray.passes.simplify import simplify
from cinn_ray.passes.swizzle_tiles import swizzle_tiles
from cinn_ray.passes.transpose_in_registers import transpose_in_registers
from cinn_ray.passes.unroll_loops import unroll_loops
from cinn_ray.passes.vectorize_loops import vectorize_loops
from cinn_ray.passes.widen_accesses import widen_accesses
from cinn_ray.util.units import snake_names


class On(Flag):
    """The targets whose kernels a step runs on."""

    CPU = auto()
    GPU = auto()
    ALL = CPU | GPU


@dataclass(frozen=True)
class Step:
    """One place of a pass in the pipeline."""

    run: Pass
    on: On
    is_optional: bool = True  # Whether kernels are right without it.


PIPELINE = (
    Step(eliminate_dead_stores, On.ALL),
    Step(cache_global_reads, On.GPU),  # Before unrolling, while equal reads are still equal expressions.
    Step(localize_indices, On.GPU),
    Step(shrink_local_buffers, On.GPU),  # Closes the gaps that the thread's number left.
    Step(simplify, On.ALL),
    Step(eliminate_invariant_loops, On.GPU),  # Lowering for a CPU puts no store in a loop that it does not use.
    # A condition left in a vector loop would mask its loads and evaluate both of its sides.
    Step(partition_loops, On.CPU),
    Step(vectorize_loops, On.CPU, is_optional=False),
    Step(transpose_in_registers, On.CPU),  # Finds the strided loads that vectorizing made.
    # Before reductions cross threads, so that all lanes' accumulators share one barrier.
    Step(widen_accesses, On.GPU, is_optional=False),
    Step(swizzle_tiles, On.GPU),
    Step(reduce_across_blocks, On.GPU, is_optional=False),  # Leaves reductions across threads behind.
    Step(set_launch_sizes, On.GPU, is_optional=False),
    Step(reduce_across_threads, On.GPU, is_optional=False),
    Step(entail_loop_conditions, On.GPU),
    Step(unroll_loops, On.GPU),
    Step(simplify, On.GPU),  # Only the last unrolled step needs its test, and thread loops still show why.
    Step(remove_gpu_loops, On.GPU, is_optional=False),
    Step(bound_buffers, On.GPU, is_optional=False),
    Step(flatten_blocks, On.ALL),
    Step(fuse_ifs, On.GPU),
    Step(fold_ifs, On.GPU),
    Step(predicate_loads, On.GPU),
    Step(rearrange_loads, On.GPU),
    # After unrolling, so that the copies share what does not depend on the lane.
    Step(bind_values, On.ALL, is_optional=False),
    Step(fuse_ifs, On.CPU),  # Joins the tests that hoisting put around loops.
    # Until now no variable changes, which is what lets values be reused.
    Step(lower_reductions, On.ALL, is_optional=False),
    Step(contract_sums, On.ALL),
    Step(narrow_indices, On.GPU),  # Late, since the passes before it build 64-bit indices.
    Step(invert_divisors, On.GPU),
)
OPTIONAL_PASSES = frozenset(step.run.__name__ for step in PIPELINE if step.is_optional)


def optimize(kernel: Kernel, on: On, disabled: Collection[str] = (), observers: Sequence[Observer] = ()) -> Kernel:
    """Run the pipeline's passes for one kind of target, but for the disabled ones, and verify after each."""
    observers = (verify, *observers)
    for observe in observers:
        observe("lowering", kernel)
    passes = [step.run for step in PIPELINE if on in step.on and step.run.__name__ not in disabled]
    return run_passes(kernel, passes, observers)


def check_optional(names: Collection[str]) -> tuple[str, ...]:
    """Return the names of passes to disable in one spelling and order, or raise if one is not optional."""
    known = {step.run.__name__: step.is_optional for step in PIPELINE}
    optional = ", ".join(name for name, is_optional in known.items() if is_optional)
    wanted = snake_names([names] if isinstance(names, str) else names)
    for name in wanted:
        if name not in known:
            raise UsageError(f"There is no pass {name!r}.{suggest(name, known)} The optional ones are {optional}.")
        if not known[name]:
            raise UsageError(f"No kernel can be made without {name}. The optional ones are {optional}.")
    return wanted
