"""All that differs between a measurement on a GPU and its rehearsal."""

import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import ml_dtypes
import torch

from cinn_ray.backends.cuda.driver import find_gpus
from cinn_ray.errors import DeviceError
from cinn_ray.formats.records import DEFAULT_TRIALS
from cinn_ray.runtime.cuda.arrays import DeviceArray

Function = Callable[..., Sequence[torch.Tensor]]
_CYCLES_PER_US = 2000
_PACKAGES = ("torch", "triton", "transformers", "cuda-bindings", "ray", "pycuda")


class Device:
    is_emulated = False
    torch_device = "cuda"
    start_method = "spawn"  # CUDA does not survive fork, and an import may have started it.
    rounds, repeats, warm_ups = 3, 15, 4
    trials = DEFAULT_TRIALS
    cores = len(os.sched_getaffinity(0))

    def describe(self) -> dict[str, object]:
        """Name the hardware and the software, or exit if they cannot run the stages."""
        return {"gpu": self._name(), "cores": self.cores, "python": platform.python_version()} | {
            name: version(name) for name in _PACKAGES
        }

    def install(self) -> None:
        """Make the device usable in the processes that this one starts."""

    def share(self, tensor: torch.Tensor) -> object:
        """Return the tensor as an input for one of our models."""
        return tensor

    def receive(self, output: DeviceArray) -> torch.Tensor:
        return torch.from_dlpack(output)

    def compile(self, module: torch.nn.Module, mode: str) -> Callable[..., object]:
        return torch.compile(module, mode=mode)

    def keep_busy(self, microseconds: float) -> None:
        """Queue a wait on the GPU, behind which the host can queue more."""
        torch.cuda._sleep(int(_CYCLES_PER_US * microseconds))

    def admit_tensors(self) -> None:
        """Have our back end of torch.compile take this process's tensors for the GPU's."""

    @contextmanager
    def on_another_stream(self) -> Iterator[None]:
        """Make a new stream the current one. Inside the block, PyTorch raises where an op would wait for the GPU."""
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()

    def capture(self, function: Function, examples: Sequence[torch.Tensor]) -> Function:
        """Return a function that copies its arguments into a CUDA graph of this one, and replays that."""
        graph, inputs = torch.cuda.CUDAGraph(), [each.clone() for each in examples]
        function(*inputs)  # Compiling may wait for the GPU.
        with self.on_another_stream():  # PyTorch's own ops want to be warmed up there.
            function(*inputs)
        with torch.cuda.graph(graph):
            results = function(*inputs)

        def replay(*arguments: torch.Tensor) -> Sequence[torch.Tensor]:
            torch._foreach_copy_(inputs, arguments)
            graph.replay()
            return results

        return replay

    def _name(self) -> str:
        try:
            gpu = find_gpus()[0]
        except DeviceError as error:
            sys.exit(f"The stages need an NVIDIA GPU. {error} With --rehearse they run on an emulated one.")
        if not torch.cuda.is_available():
            sys.exit(f"PyTorch {torch.__version__} cannot use {gpu}. Install one that was built for its driver.")
        return f"{gpu}, driver {gpu.driver}"


class EmulatedDevice(Device):
    """Our kernels run over the tests' stand-in driver, and PyTorch's on the CPU."""

    is_emulated = True
    torch_device = "cpu"
    start_method = "forkserver"  # The workers then share one import of PyTorch.
    rounds = repeats = warm_ups = trials = cores = 1

    def install(self) -> None:
        import tests.emulator

        os.environ["EMULATED_GPUS"] = "Emulated GPU:9.0"
        tests.emulator.install(Path(__file__).parents[2] / "build/emulator")

    def share(self, tensor: torch.Tensor) -> object:
        from tests.gpu_arrays import ByDlpack

        if tensor.dtype is torch.bfloat16:
            return ByDlpack(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
        return ByDlpack(tensor.numpy())

    def receive(self, output: DeviceArray) -> torch.Tensor:
        return torch.from_numpy(output.numpy())

    def compile(self, module: torch.nn.Module, mode: str) -> Callable[..., object]:
        """Trace the module, but leave out Inductor, whose code for a CPU is slow to build and shows nothing here."""
        return torch.compile(module, backend="eager")

    def keep_busy(self, microseconds: float) -> None:
        """The emulator's clock stands still while the host works."""

    def admit_tensors(self) -> None:
        import pytest

        from tests.torch_on_emulator import EmulatedCuda

        EmulatedCuda(pytest.MonkeyPatch())

    @contextmanager
    def on_another_stream(self) -> Iterator[None]:
        """PyTorch's ops run at once on the CPU, so they can be in no stream or graph with ours."""
        yield

    def capture(self, function: Function, examples: Sequence[torch.Tensor]) -> Function:
        return function

    def _name(self) -> str:
        return "emulated"
