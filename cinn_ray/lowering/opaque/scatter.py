"""A `scatter`: an ordinary kernel copies the data, and one more stage applies the updates.

Updates can meet only within a line along the axis. Each line has one owner, which applies them in order, so there are
no atomics and every run gives the same bits.
"""

from collections.abc import Sequence
from dataclasses import replace

from cinn_ray.dtypes import DType
from cinn_ray.fusion.info import FusionInfo
from cinn_ray.graph.opaque import Combine
from cinn_ray.ir import index
from cinn_ray.ir.expr import TRUE, Expr, apply, cast, const, load
from cinn_ray.ir.index import ZERO
from cinn_ray.ir.stmt import Block, For, If, Kernel, Let, LoopKind, Stage, Store
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.cpu.lower import lower
from cinn_ray.lowering.cpu.schedule import Schedule
from cinn_ray.lowering.gpu.lower import lower_for_gpu
from cinn_ray.lowering.gpu.schedule import GpuSchedule, Limits
from cinn_ray.lowering.opaque.common import FirstOperand, OpaqueGroup, cpu_stage
from cinn_ray.lowering.values import extents_of, flat_offset, reshaped


def scatter_on_cpu(info: FusionInfo, schedule: Schedule, lanes: int) -> Kernel:
    """Lower a scatter for a CPU, where tasks divide the axes before the scatter's own among them.

    A row of updates that share one index is applied in vectors.
    """
    group, context = OpaqueGroup(info.body), LoweringContext()
    axis, sizes = group.node.attrs[0], extents_of(group.node.inputs[1])

    def lines(outer: Expr) -> Block:
        loops = [context.fresh("along") for _ in sizes[axis:]]
        position = (*reshaped((outer,), [index.mul(*sizes[:axis])], sizes[:axis], {}), *loops)
        is_row = len(loops) > 1 and loops[-1] not in group.operand(1, *position).variables
        body = _update(group, position, context, is_row)
        serial = loops[:-1] if is_row else loops  # A row's own loop is in the body already.
        for loop, size in reversed(list(zip(serial, sizes[axis:], strict=False))):
            body = (For(loop, ZERO, size, body),)
        return (If(index.less(0, index.mul(*sizes)), body),)

    stage = cpu_stage(index.mul(*sizes[:axis]), index.mul(*sizes[axis:]), schedule, context, lines)
    copy = lower(FirstOperand(info.text, info.body), replace(schedule, stream=False), lanes)
    return _followed_by(copy, context.kernel(info, group.arguments, [stage], lanes))


def scatter_on_gpu(info: FusionInfo, threads: int, limits: Limits) -> Kernel:
    """Lower a scatter for a GPU, with one thread for each line of updates along its axis."""
    group, context = OpaqueGroup(info.body), LoweringContext()
    axis, sizes = group.node.attrs[0], extents_of(group.node.inputs[1])
    others = sizes[:axis] + sizes[axis + 1 :]
    block, thread, line, along = map(context.fresh, ("owner", "member", "line", "along"))
    count = index.mul(*others)
    across = reshaped((line,), [count], others, {})
    updates = For(along, ZERO, sizes[axis], _update(group, (*across[:axis], along, *across[axis:]), context, False))
    body = Let(line, index.add(index.mul(block, threads), thread)), If(index.less(line, count), (updates,))
    members = For(thread, ZERO, const(threads), body, LoopKind.THREAD)
    stage = Stage(For(block, ZERO, index.ceildiv(count, threads), (members,), LoopKind.BLOCK))
    copy = lower_for_gpu(FirstOperand(info.text, info.body), GpuSchedule(threads, vector_bytes=0, tile=0), limits)
    return _followed_by(copy, context.kernel(info, group.arguments, [stage], limits.warp))


def _update(group: OpaqueGroup, position: Sequence[Expr], context: LoweringContext, is_row: bool) -> Block:
    """Apply one update, or a row of them. A bad index is reported and becomes 0, which an empty axis lacks."""
    (axis, combine), sizes, target = group.node.attrs, extents_of(group.node), context.fresh("target")
    checked = Expr("checked_index", DType.I64, (cast(group.operand(1, *position), DType.I64), sizes[axis], TRUE))
    offset = flat_offset([*position[:axis], target, *position[axis + 1 :]], sizes)
    value = group.operand(2, *position)
    if combine:
        value = apply(Combine(combine).name.lower(), cast(load(group.output, offset), value.dtype), value)
    store: Block = (Store(group.output, offset, cast(value, group.output.dtype)),)
    if is_row:
        store = (For(position[-1], ZERO, extents_of(group.node.inputs[1])[-1], store, LoopKind.VECTOR),)
    return Let(target, checked), If(index.less(0, sizes[axis]), store)


def _followed_by(first: Kernel, second: Kernel) -> Kernel:
    return replace(first, setup=first.setup + second.setup, stages=first.stages + second.stages)
