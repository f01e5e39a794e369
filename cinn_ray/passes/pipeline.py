"""The passes that take a scheduled kernel to one that a printer can spell out."""

from collections.abc import Sequence

from cinn_ray.ir.manager import Observer, Pass, run_passes
from cinn_ray.ir.stmt import Kernel
from cinn_ray.ir.verifier import verify
from cinn_ray.passes.bind_values import bind_values
from cinn_ray.passes.lower_reductions import lower_reductions
from cinn_ray.passes.partition_loops import partition_loops
from cinn_ray.passes.transpose_in_registers import transpose_in_registers
from cinn_ray.passes.vectorize_loops import vectorize_loops

PIPELINE: tuple[Pass, ...] = (
    partition_loops,  # A condition left in a vector loop would mask its loads and evaluate both of its sides.
    vectorize_loops,
    transpose_in_registers,  # Finds the strided loads that vectorizing made.
    bind_values,  # After vectorizing, so that unrolled copies share what does not depend on the lane.
    lower_reductions,  # Last: until now no variable changes, which is what lets values be reused.
)


def optimize(kernel: Kernel, observers: Sequence[Observer] = ()) -> Kernel:
    verify("lowering", kernel)
    return run_passes(kernel, PIPELINE, (verify, *observers))
