"""Lowering a GEMM or an attention for a CPU."""

from cinn_ray.fusion.info import FusionInfo
from cinn_ray.ir.stmt import Kernel
from cinn_ray.lowering.context import LoweringContext
from cinn_ray.lowering.contraction.cpu_attention import attention_stages
from cinn_ray.lowering.contraction.cpu_gemm import gemm_stages
from cinn_ray.lowering.contraction.description import Attention, describe_contraction
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule


def lower_for_cpu(info: FusionInfo, schedule: CpuContractionSchedule, lanes: int) -> Kernel:
    """Lower a group with contractions to loops over blocks, which call the micro-kernels."""
    contraction, context = describe_contraction(info), LoweringContext()
    if isinstance(contraction, Attention):
        stages = attention_stages(contraction, schedule, context)
    else:
        stages = gemm_stages(contraction, schedule, context)
    return context.kernel(info, contraction.arguments, stages, lanes)
