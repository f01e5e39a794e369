"""Building a model that has one kernel for all the buckets of each group. It needs no database and no tuning."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

import onnx

from cinn_ray.backends.registry import build_launcher
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.records import Binary, StoredKernel
from cinn_ray.formats.versions import REVISION
from cinn_ray.frontends.opening import open_model
from cinn_ray.frontends.source import Source
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.planning.planner import PlannedModel, plan_model
from cinn_ray.runtime.assembly import native_model
from cinn_ray.runtime.host import Host
from cinn_ray.runtime.model import NativeModel, Stats
from cinn_ray.runtime.packing import Weights


class _LazyKernels(Mapping[tuple[str, str], StoredKernel]):
    """The kernels of a model by hash and bucket, each built when it is first asked for. It lists none."""

    def __init__(self, model: PlannedModel, build: Callable[[FusionInfo], Binary], target: str, buckets: bool) -> None:
        described = [it for group in model.groups for it in (group.unsplit, *(leaf.described for leaf in group.leaves))]
        infos = {each.info.hash: each.info for each in described}
        self._binary, self._target, self._has_buckets = cache(lambda name: build(infos[name])), target, buckets

    def __getitem__(self, key: tuple[str, str]) -> StoredKernel:
        name, bucket = key
        if bucket != GENERIC and not self._has_buckets:
            raise KeyError(key)
        binary = self._binary(name)
        return StoredKernel(bucket, "untuned", {}, binary, fusion_hash=name, target=self._target, revision=REVISION)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(())

    def __len__(self) -> int:
        return 0


def uniform_model(
    model: onnx.ModelProto | Source,
    host: Host,
    build: Callable[[FusionInfo], Binary],
    has_buckets: bool = True,
    precision: str = "",
) -> NativeModel:
    """Return a model that runs what `build` makes of each group. Without `has_buckets`, only generic kernels run."""
    source = open_model(model, precision=precision)
    planned, target = plan_model(source), host.targets[0]
    kernels, weights = _LazyKernels(planned, build, target, has_buckets), Weights(source.read, source.lend)
    return native_model(planned.plan, weights, kernels, b"" if host.is_gpu else build_launcher(target), host, Stats())
