"""What the executors of all targets share: preparing constants, loading kernels, and keeping a program for each shape.

An executor's `run` reads the caller's arrays, finds their program, provides the memory that the caller did not bring,
and launches. Its `launch` is that last part alone: given a program, inputs, outputs and a workspace, it allocates no
tensor memory, and on a GPU it does not wait.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from cinn_ray.formats.plan import KernelStep, Plan, fusion_hashes
from cinn_ray.formats.records import StoredKernel
from cinn_ray.runtime.binding import Binder, BoundPlan
from cinn_ray.runtime.dispatch import BufferKey, KernelTable
from cinn_ray.runtime.feeds import compute_sizes
from cinn_ray.runtime.model import MAX_BOUND_SHAPES, NativeModel, Program, Shapes, Stats
from cinn_ray.runtime.packing import Weights
from cinn_ray.runtime.preparing import ConstantMemory, prepare
from cinn_ray.runtime.repacking import Repacked, repack

if TYPE_CHECKING:
    from cinn_ray.runtime.sessions.session import Stepper

KernelT = TypeVar("KernelT")
ProgramT = TypeVar("ProgramT", bound=Program)


class Executor(NativeModel, Generic[KernelT, ProgramT]):
    """A native model on one kind of target, which has its own types of loaded kernel and of program."""

    def __init__(
        self,
        plan: Plan,
        kernels: KernelTable,
        load: Callable[[StoredKernel], KernelT],
        alignment: int,
        target: str,
        hardware: str,
        stats: Stats,
    ) -> None:
        super().__init__(plan, kernels, target, hardware, stats)
        self._binder, self._load, self._alignment = Binder(plan, kernels, alignment), _sharing(load), alignment
        self._loaded: dict[str, KernelT] = {}
        self._programs: dict[Hashable, ProgramT] = {}
        self._constants: dict[BufferKey, Any] = {}
        self._peers = Executors()

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin.join(self._peers)
        return twin

    def join(self, peers: "Executors") -> None:
        """Join the executors that are refreshed together, as its copies then will."""
        self._peers, peers[id(self)] = peers, self

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def binder(self) -> Binder:
        """The binder for its kernels, which a refresh replaces."""
        return self._binder

    @abstractmethod
    def stepper(self) -> "Stepper":
        """Return the state and the programs of a new session, for a plan that has one."""

    def to_host(self, name: str, value: object, stream: Any) -> object:
        """Return an input as numpy can read it. Only an executor that takes arrays on its device has to copy one."""
        return value

    @property
    def constants(self) -> Mapping[BufferKey, object]:
        return self._constants

    def is_current(self, program: Program) -> bool:
        """Return False if a refresh has come since the program was bound. It still runs, with the old kernels."""
        return program.binder is self._binder

    def take_kernels(self, kernels: KernelTable, repacked: Repacked) -> None:
        """Bind later calls to these kernels. Calls in other threads go on, and nothing changes if this raises."""
        if kernels is not self._kernels:
            held = self._constants  # There are none if its weights were deferred.
            self._replace_kernels(kernels, held and repack(self._plan, kernels, held, self._constant_memory, repacked))

    def _replace_kernels(self, kernels: KernelTable, constants: dict[BufferKey, Any]) -> None:
        """Load the new kernels here rather than in a call, and then switch to them."""
        hashes, binder = fusion_hashes(self._plan), Binder(self._plan, kernels, self._alignment)
        binder.place_constants(constants, self._constant_memory.address)
        loaded: dict[str, KernelT] = {}
        for cell, kernel in kernels.items():
            if (name := kernel.binary.hash) in self._loaded:
                loaded[name] = self._loaded[name]
            elif kernel.fusion_hash in hashes and kernel is not self._kernels.get(cell) and name not in loaded:
                loaded[name] = self._load(kernel)
        self._constants, self._loaded, self._binder, self._kernels = constants, loaded, binder, kernels
        self._programs = {}  # This comes last, so that `_remember` puts no old program into it.

    @abstractmethod
    def _make_program(self, bound: BoundPlan) -> ProgramT:
        """Load a bound plan's kernels, and put its steps in the form that the target launches."""

    @abstractmethod
    def _run_once(self, step: KernelStep, program: ProgramT) -> None:
        """Run the program of one step of the preparation to its end."""

    def program_for(self, shapes: Shapes) -> ProgramT:
        key = self._program_key(shapes)
        if known := self._programs.get(key):
            return known
        program = self._make_program(self._binder.bind(compute_sizes(self._plan, shapes)))
        self._remember(key, program)
        return program

    def with_weights(self, weights: Weights) -> Self:
        """Return a model of the same plan with other weights. The two share their kernels and their working memory."""
        twin = super().__copy__()
        twin._binder, twin._programs = Binder(self._plan, twin._kernels, self._alignment), {}
        twin._prepare(weights, self._constant_memory)
        twin.join(self._peers)  # A refresh must not meet it before it has its own constants.
        return twin

    def _program_key(self, shapes: Shapes) -> Hashable:
        return shapes

    def _remember(self, key: Hashable, program: ProgramT) -> None:
        programs = self._programs
        if len(programs) >= MAX_BOUND_SHAPES:
            programs.clear()
        if self.is_current(program):
            programs[key] = program

    def load_kernel(self, kernel: StoredKernel) -> KernelT:
        """Return the loaded binary. Threads that race here all get the one copy that stays loaded."""
        digest = kernel.binary.hash
        return self._loaded.get(digest) or self._loaded.setdefault(digest, self._load(kernel))

    def _prepare(self, weights: Weights, memory: ConstantMemory[Any]) -> None:
        """Put the constants into the target's memory, running the steps that compute some of them."""
        self._constant_memory = memory
        if weights.are_deferred:
            return

        def addresses(constants: Mapping[BufferKey, Any]) -> dict[BufferKey, int]:
            return {key: memory.address(held) for key, held in constants.items()}

        def run_step(step: KernelStep, sizes: Sequence[int], constants: Mapping[BufferKey, Any]) -> None:
            self._run_once(step, self._make_program(self._binder.bind_preparation(step, sizes, addresses(constants))))

        self._constants = prepare(self._plan, weights, self._kernels, memory, run_step)
        self._binder.place_constants(self._constants, memory.address)


def _sharing(load: Callable[[StoredKernel], KernelT]) -> Callable[[StoredKernel], KernelT]:
    """Return a `load` through which an executor's copies, each refreshed in its turn, share what any has loaded."""
    in_use = WeakValueDictionary[str, KernelT]()
    return lambda kernel: in_use.get(kernel.binary.hash) or in_use.setdefault(kernel.binary.hash, load(kernel))


AnyExecutor: TypeAlias = Executor[Any, Any]
Executors: TypeAlias = WeakValueDictionary[int, AnyExecutor]  # The keys are their `id`.
