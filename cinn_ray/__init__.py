"""Compile and tune a model once on Ray, then serve every shape from a kernel database."""

from importlib import import_module
from typing import TYPE_CHECKING

from cinn_ray.errors import CinnRayError
from cinn_ray.util.forking import delaying_fork
from cinn_ray.util.installation import can_compile, describe_lack

if TYPE_CHECKING:
    from cinn_ray import onnx_backend
    from cinn_ray.frontends.builder.group import Group
    from cinn_ray.query.database import KernelDatabase
    from cinn_ray.serving.loader import load
    from cinn_ray.serving.metrics import StatsCollector
    from cinn_ray.serving.onnxruntime_api.session import InferenceSession
    from cinn_ray.warming.run import warm

__all__ = [
    "CinnRayError",
    "Group",
    "InferenceSession",
    "KernelDatabase",
    "StatsCollector",
    "load",
    "onnx_backend",
    "warm",
]

_HOMES = {
    "Group": "cinn_ray.frontends.builder.group",
    "InferenceSession": "cinn_ray.serving.onnxruntime_api.session",
    "KernelDatabase": "cinn_ray.query.database",
    "StatsCollector": "cinn_ray.serving.metrics",
    "load": "cinn_ray.serving.loader",
    "warm": "cinn_ray.warming.run",
}


@delaying_fork()
def __getattr__(name: str) -> object:
    """Imported on first use, so that a server does not pay for what only warming needs."""
    if name not in __all__:
        raise AttributeError(f"module 'cinn_ray' has no attribute {name!r}")
    try:
        if name == "onnx_backend":
            return import_module("cinn_ray.onnx_backend")
        return getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if can_compile():
            raise
        raise ImportError(describe_lack(f"cinn_ray.{name}")) from error
