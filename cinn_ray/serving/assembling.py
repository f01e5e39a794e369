"""Making a model that runs from a plan, its kernels and its source's weights."""

from collections.abc import Callable
from dataclasses import replace

from cinn_ray.dtypes import Array
from cinn_ray.formats.plan import Plan
from cinn_ray.frontends.source import Source
from cinn_ray.kernel_lookup.lookup import LookupResult
from cinn_ray.runtime.assembly import native_model
from cinn_ray.runtime.executor import Executors
from cinn_ray.runtime.model import Model, NativeModel, Stats
from cinn_ray.runtime.packing import PackedWeights, Weights
from cinn_ray.runtime.scalars import with_carriers


def assemble(
    found: LookupResult,
    source: Source,
    packed: PackedWeights,
    shared: PackedWeights,
    threads: int,
    stats: Stats,
    executors: Executors,
) -> Model:
    """Return the model for a lookup that found a plan and all its kernels.

    `packed` and `shared` hold the matrices and the other constants of the source's other plans, which this one shares.
    Its executors join `executors`. One with scalar inputs also takes their carriers.
    """
    host = replace(found.host, threads=threads, uses_openmp=source.is_inside_pytorch)
    target = host.stored_names[0]

    def native(plan: Plan, read: Callable[[str], Array], stats: Stats | None = None) -> NativeModel:
        """Return the model for a plan or a subplan that runs only our kernels."""
        assert found.launcher is not None
        are_deferred = source.is_inside_pytorch and not host.is_gpu  # On a GPU, PyTorch's weights are inputs.
        weights = Weights(read, source.lend, packed, source.note_packed, are_deferred=are_deferred, shared=shared)
        executor = native_model(plan, weights, found.kernels, found.launcher, host, stats or Stats())
        executor.join(executors)
        return executor

    plan = found.plan | {"inputs": with_carriers(found.plan["inputs"])}
    if "pieces" not in plan:  # A stored plan calls its partitions "pieces".
        return native(plan, source.read_bits, stats)
    from cinn_ray.runtime.partitioned.model import PartitionedModel

    return PartitionedModel(plan, source, found.kernels, native, threads, target, host.hardware, stats)
