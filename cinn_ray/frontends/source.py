"""A model as every front end offers it. Opening one and reading its weights is light; only `graph` may be slow."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError
from cinn_ray.formats.formulas import Formula
from cinn_ray.formats.plan import SESSION
from cinn_ray.formats.precision import key_with_precision
from cinn_ray.frontends.model_file import ModelFile, Stamp
from cinn_ray.frontends.shared_weights import SharedWeights
from cinn_ray.limits import MAX_NODES
from cinn_ray.util.units import counted

if TYPE_CHECKING:
    from cinn_ray.graph.node import Graph

ReadWeight: TypeAlias = Callable[[str], Array]
RunPartition: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]

# After an input's name, these name the specialized values that say that it replaces a weight, how many axes it has, and
# how many elements.
FED, RANK, LENGTH = ".fed", ".rank", ".length"


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


class Source(ABC):
    """An opened model, which gives its key and its weights cheaply, and its graph on demand."""

    label: str  # This is its path, or what to call a model that has none.
    location: str | os.PathLike[str] = ""  # If it is set, this opens the same files again, where the label may not.
    ranges: Mapping[str, tuple[int, int]] = {}  # The model declares these for its dims.
    optional_inputs: Mapping[str, tuple[str, int] | None] = {}  # `graph` sets these, as a plan has them.
    dim_names: Mapping[str, str] = {}  # Its stored plan calls its dims so. The names are no part of its key.
    denied: Sequence[str] = ()  # These ops go to onnxruntime although we could compile them.
    defaults: Sequence[str] = ()  # A call may replace these weights.
    four_bit_types: Mapping[str, str] = {}  # These inputs and outputs are "int4" or "uint4", and its graph has 8 bits.
    specialized_values: Mapping[str, Array] = {}  # Its graph is made for these inputs, ranks and branches.
    integer_inputs: Collection[str] = ()  # These inputs could decide a shape, as far as their types tell.
    fixed_inputs: Collection[str] = ()  # If one of these decides a shape, its value is asked for and is not a dim.
    questions: Sequence["NeedsSpecialization"] = ()  # Its specialized values answer these, in this order.
    onnx_interface = b""  # This is an ONNX model's encoding with only its inputs, outputs and metadata.
    precision: str = ""  # The planner rounds the float32 operands of matmuls to this, if it is set.
    is_inside_pytorch = False  # If so, its weights come after `load`, and it runs on PyTorch's threads.
    hides_cache: bool = False  # If it is a decoder, its only plan is that of its sessions.
    is_for_session: bool = False  # Its plan is a second one of the model, which keeps the cache in place.
    _shared: SharedWeights | None = None
    _files: Sequence[ModelFile] = ()

    @property
    def key(self) -> str:
        """The key that its plans are stored under."""
        return key_with_precision(self.graph_key, self.precision)

    @property
    @abstractmethod
    def graph_key(self) -> str:
        """A SHA-256 of all that its graph depends on, other than the weights that `graph` reads."""

    @abstractmethod
    def read(self, name: str) -> Array:
        """Return a contiguous and aligned weight, which nothing that the user does later can change."""

    @abstractmethod
    def graph(self, read_weight: ReadWeight) -> "Graph":
        """Build the graph. This calls `read_weight` for just those weights whose values shape it."""

    def variants(self) -> list["Source"]:
        """Return the sources whose plans `warm` stores too, since they serve models that this one's plan does not."""
        return []

    def corrected_ops(self) -> list[str]:
        """Return the model's ops that release 0.1.0 planned wrongly for some input. This must be light."""
        return []

    def read_bits(self, name: str) -> Array:
        """Return a weight as `read` does, for kernels alone. bfloat16 may come as its bits, in uint16."""
        return self.read(name)

    def lend(self, name: str, rows: int) -> Iterator[Array]:
        """Yield a weight as a matrix with so many rows, in blocks of rows. Each is valid only until the next.

        bfloat16 may come as its bits, in uint16.
        """
        if (values := self.read(name)).size:
            yield values.reshape(rows, -1)

    def note_packed(self, name: str, unpack: Callable[[], Array]) -> None:
        """Record that a loaded model holds a weight in a packed matrix, so that no other copy is kept."""
        if self._shared:
            self._shared.note_packed(name, unpack)

    def digest(self, name: str) -> str:
        """Return the SHA-256 of a value that shaped the graph, by which a stored plan is matched."""
        return hashlib.sha256(self.value(name).tobytes()).hexdigest()

    def constant(self, name: str) -> str:
        """Return what a stored plan must have under this name among its constants, to be this source's."""
        return (SESSION if self.is_for_session else "") if name == SESSION else self.digest(name)

    def value(self, name: str) -> Array:
        """Return a specialized value, or else a weight."""
        return self.specialized_values[name] if name in self.specialized_values else self.read(name)

    def specialized(self, values: Mapping[str, Array]) -> Self:
        """Return a copy whose graph is made for these values, each under the name of a `NeedsSpecialization`."""
        source = copy(self)
        source.specialized_values = values
        return source

    def answering(self, questions: Sequence["NeedsSpecialization"], values: Mapping[str, Array]) -> Self:
        """Return a `specialized` copy whose plan also holds the questions that led to these values."""
        source = self.specialized(values)
        source.questions = questions
        return source

    def fixing(self, names: Collection[str]) -> Self:
        """Return a copy that has a plan for each value of these inputs, where one plan could serve them all."""
        source = copy(self)
        source.fixed_inputs = names
        return source

    def for_session(self) -> Self:
        source = copy(self)
        source.is_for_session = True
        return source

    def with_precision(self, precision: str) -> Self:
        rounded = copy(self)
        rounded.precision = precision
        return rounded

    def share_weights(self) -> None:
        """Read each weight only once from now on, for this source and all that are `specialized` from it."""
        if not self._shared:
            self._shared = SharedWeights(self.read, self.lend)
            self.read, self.lend = self._shared.read, self._shared.lend  # type: ignore[method-assign]

    def detach(self) -> None:
        """Read all that later plans may need, so that the model's files are free to change."""
        self.share_weights()
        assert self._shared
        self._shared.hold(self.weight_names)
        self.check_files()
        self._files = ()

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        """A stamp for each of its files, until it is detached."""
        return tuple(file.stamp for file in self._files)

    def check_files(self) -> None:
        """Raise if one of several files has changed, since what was read may then be parts of two models."""
        if len(self._files) > 1:
            for file in self._files:
                file.check_in_place()

    @property
    def dim_aliases(self) -> Mapping[str, Sequence[str]]:
        """The names in the model's file that each stand for some of its graph's dims."""
        return {}

    @property
    def computed_tensors(self) -> frozenset[str]:
        """The names of the tensors that its ops give. Their axes are dims if a partition gives them."""
        return frozenset()

    @property
    def weight_names(self) -> Sequence[str]:
        """The weights that `detach` must hold, if the model may need more plans after `load`."""
        return ()

    def open_partition(self, code: str, threads: int) -> RunPartition:
        """Return a function that runs a partition in the fallback library, for a front end that has one."""
        raise NotImplementedError


ModelSource: TypeAlias = str | os.PathLike[str] | ModelProto | Source


def feeding(defaults: Iterable[str]) -> dict[str, Array]:
    """Return the specialized values that make inputs of these weights."""
    return {name + FED: np.array(1) for name in sorted(defaults)}


def check_node_count(count: int, label: str) -> None:
    if count > MAX_NODES:
        raise ModelError(f"{label} has over {MAX_NODES:,} nodes, which is the limit. Export it in several parts.")


def describe_refusal(op: str, count: int, noun: str, reason: str) -> str:
    """Return an entry for a list of ops that we do not compile, such as "Pad (2 nodes: its reason)"."""
    return f"{op} ({counted(count, noun)}: {reason})" if reason else f"{op} ({counted(count, noun)})"


@dataclass(eq=False)
class NeedsSpecialization(Exception):
    """The graph depends on what only a call can tell: an input's value or rank, or a condition on the dims."""

    name: str  # The missing value goes under this name in `Source.specialized_values`.
    needed_by: str  # This names the model's op that needs the value.
    inputs: list[Any]  # These are the model's, as a plan has them. One of unknown rank has None for a shape.
    outputs: list[Any]  # These have the same form, with None for whatever the model does not declare.
    # A condition is the names of the dims, the formulas over them, and the row that is 1 where it holds.
    condition: tuple[list[str], list[Formula], int] | None = None
    rank_of: str = ""  # This names the input whose rank or length is needed, if one is.
