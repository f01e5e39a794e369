"""Choosing a target from a list of onnxruntime's execution providers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from cinn_ray.backends.targets import family_name, is_gpu_target
from cinn_ray.errors import DeviceError, UsageError
from cinn_ray.errors.quoting import warn
from cinn_ray.runtime.host import find_host
from cinn_ray.util.forking import delaying_fork

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None

CPU_PROVIDER = "CPUExecutionProvider"
# The first provider of each family is the one that a session reports.
_FAMILIES = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "NvTensorRTRTXExecutionProvider": "cuda",
    "ROCMExecutionProvider": "hip",
    "MIGraphXExecutionProvider": "hip",
}
_RUNS_NO_STANDARD_OP = "AzureExecutionProvider"  # `get_available_providers` lists it first, and code passes that on.


class ProviderError(UsageError, ValueError):
    """A list of providers has the wrong form. onnxruntime raises ValueError for that."""


def choose_target(providers: Providers, options: ProviderOptions, may_use_cpu: bool) -> dict[str, Any]:
    """Return the arguments of `load` for the first provider that this machine has. The CPU ends every list."""
    passed_over = []
    preferences = _preferences(providers, options)
    for name, own in preferences:
        if name == CPU_PROVIDER:
            break
        if name in _FAMILIES:
            device = _device_number(own)
            try:
                with delaying_fork():
                    find_host(_FAMILIES[name], device, ())
            except (DeviceError, UsageError) as error:
                passed_over.append(f"{name} is not available. {error}")
                continue
            return {"target": _FAMILIES[name], "device": device}
        if name != _RUNS_NO_STANDARD_OP:
            passed_over.append(f"{name} is not available in cinn-ray.")
    if passed_over and not may_use_cpu and CPU_PROVIDER not in dict(preferences):
        raise DeviceError(f"{' '.join(passed_over)} The session's options forbid the CPU in its place.")
    if passed_over:
        warn(f"{' '.join(passed_over)} The model runs on the CPU.", stacklevel=4)
    return {"target": "cpu"} if preferences else {}


def providers_of(target: str, device: int) -> dict[str, dict[str, str]]:
    """Return the providers that stand for a target, with their options. onnxruntime always lists the CPU's last."""
    if not is_gpu_target(target):
        return {CPU_PROVIDER: {}}
    family = family_name(target)
    name = next((name for name, own in _FAMILIES.items() if own == family), f"{family.upper()}ExecutionProvider")
    return {name: {"device_id": str(device)}, CPU_PROVIDER: {}}


def _preferences(providers: Providers, options: ProviderOptions) -> list[tuple[str, Mapping[Any, Any]]]:
    """Return each provider with its options, whichever of the two ways they were given in."""
    if providers is None:
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ProviderError(f"providers must be a list such as [{CPU_PROVIDER!r}], not {providers!r}.")
    pairs: list[Any] = [(each, {}) if isinstance(each, str) else each for each in providers]
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(providers):
            raise ProviderError("provider_options must be a list with one dict for each provider.")
        pairs = list(zip(providers, options, strict=True))
    for pair in pairs:
        match pair:
            case (str(), Mapping()):
                continue
        raise ProviderError(f"A provider must be a name, with its options in a dict, not {pair!r}.")
    return pairs


def _device_number(options: Mapping[Any, Any]) -> int:
    text = str(options.get("device_id", 0))
    if not text.isdecimal():
        raise ProviderError(f"device_id must be the number of a GPU, not {options['device_id']!r}.")
    return int(text)
