"""The processor or GPU that a model is loaded for, and the targets that it can run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from cinn_ray.backends.cpu.features import listed_features, why_unsupported
from cinn_ray.backends.cpu.libc import why_unloadable
from cinn_ray.backends.cpu.target import default_threads, device_model, runnable_targets
from cinn_ray.backends.gpu.compatibility import why_incompatible
from cinn_ray.backends.gpu.families import family_of
from cinn_ray.backends.gpu.target import Gpu
from cinn_ray.backends.targets import CPU, is_any_gpu, is_gpu_target, parse_target, stored_name
from cinn_ray.errors import DeviceError, UsageError
from cinn_ray.formats.records import Hardware, StoredKernel
from cinn_ray.limits import MAX_THREADS
from cinn_ray.util.units import parse_count


@dataclass(frozen=True)
class Host:
    """The hardware that kernels are looked up for."""

    targets: Sequence[str]  # The best comes first.
    disabled: Sequence[str]  # These passes are turned off.
    gpu: Gpu | None = None
    ordinal: int = 0
    threads: int = 1
    is_imagined: bool = False  # This machine cannot run its target.
    uses_openmp: bool = False  # Kernels run on the threads of the process's OpenMP library, if it has one.

    @property
    def stored_names(self) -> list[str]:
        """The targets as the database spells them, with the disabled passes."""
        return [stored_name(target, self.disabled) for target in self.targets]

    @property
    def is_gpu(self) -> bool:
        return is_gpu_target(self.targets[0])

    @property
    def hardware(self) -> str:
        return self.gpu.model if self.gpu else str(Hardware(threads=self.threads))

    def why_not(self, binary: bytes) -> str:
        """Say why the host cannot run a stored binary of one of its targets, or return "" if it can."""
        if self.gpu:
            return why_unloadable(binary) or why_incompatible(self.gpu, binary) or ""
        return why_unloadable(binary) or ("" if self.is_imagined else why_unsupported(binary))

    def likeness(self, row: StoredKernel) -> tuple[float, ...]:
        """Score how near a row's hardware is to this: by its model first, and then by a CPU's threads and features."""
        if self.is_gpu:
            return (1 if self.gpu and row.hardware == self.gpu.model else 0,)
        made_on = row.made_on
        threads = made_on.threads or (row.timing.threads if row.timing else self.threads)
        ratio = max(threads / self.threads, self.threads / threads)
        if self.is_imagined:
            return (-ratio,)
        return made_on.kinship(device_model()), -ratio, -len(made_on.features ^ listed_features())

    def would_rebuild(self, row: StoredKernel) -> bool:
        """Return whether a job on this host that names no hardware would build the row again, were it damaged."""
        if self.is_gpu or self.is_imagined:
            return not row.hardware
        model, features, threads = row.made_on
        return model in ("", device_model()) and features in (frozenset(), listed_features()) and not threads


def describe_tuning(row: StoredKernel) -> str:
    """Name what a row was tuned on as a model's `hardware` would, which leaves out this machine's own processor."""
    tuned_on = row.tuned_on
    return str(tuned_on._replace(model="") if tuned_on.model == device_model() else tuned_on)


def count_threads(threads: int | None) -> int:
    return default_threads() if threads is None else parse_count("threads", threads, 1, MAX_THREADS)


def imagine_host(wanted: str, threads: int | None = None, disabled: Sequence[str] = ()) -> Host:
    """Return a host with which to ask what would be served. A target that is named need not run here."""
    target, threads = parse_target(wanted), count_threads(threads)
    with suppress(DeviceError, UsageError):
        return replace(find_host(wanted, 0, disabled), threads=threads)
    if is_any_gpu(target):
        example = family_of(target).example
        raise DeviceError(
            f"This machine has no GPU that the target {target} could stand for. Name one, as in {example}."
        )
    return Host([target], disabled, threads=threads, is_imagined=True)


def find_host(wanted: str, ordinal: int, disabled: Sequence[str]) -> Host:
    """Return this machine as a host for the wanted target, or raise if it cannot run that."""
    name, gpu = parse_target(wanted), None
    if type(ordinal) is not int or ordinal < 0:
        raise UsageError(f"device must be the number of a GPU, not {ordinal!r}.")
    if is_gpu_target(name):
        try:
            gpus = family_of(name).find_devices()
        except DeviceError as error:
            raise DeviceError(f"This machine cannot run {name}. {error}") from error
        if ordinal >= len(gpus):
            raise UsageError(f"device must be the number of a GPU, from 0 to {len(gpus) - 1}, not {ordinal!r}.")
        gpu = gpus[ordinal]
    runnable = list(gpu.targets) if gpu else [target.name for target in runnable_targets()]
    takes_any = str(wanted).strip().lower() == CPU or is_any_gpu(name)  # It may be an object such as a torch.device.
    targets = [target for target in runnable if takes_any or target == name]
    if not targets:
        raise (DeviceError if gpu else UsageError)(
            f"{gpu or 'This machine'} cannot run {name}. It can run {', '.join(runnable) or 'no target'}."
        )
    return Host(targets, disabled, gpu, ordinal)
