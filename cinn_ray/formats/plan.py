"""A plan: all that serving needs to know of a model, as JSON. Each size is the number of a row in `formulas`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

from cinn_ray.formats.formulas import Formula
from cinn_ray.formats.trace import Trace

SESSION = ".session"  # This constant tells the plan of a decoder's sessions from its plain one.

BufferKind: TypeAlias = Literal[
    "input", "weight", "literal", "prepared", "output", "arena", "passed", "matrix", "alias"
]
CacheSize: TypeAlias = Literal["length", "batch"] | int


class InputSpec(TypedDict):
    """One of the model's inputs. Each axis of its shape is a fixed size or a dim's name, not a row."""

    name: str
    dtype: str
    shape: list[int | str]
    elements: NotRequired[list[str]]  # A scalar input's values are these dims, which unlike others may be negative.
    is_carrier: NotRequired[bool]  # Its shape brings the value of the one dim that it names. No stored plan has it.


class BufferSpec(TypedDict):
    """A tensor that steps read or write. They refer to it by its number in the plan's `buffers`.

    `key` is an input's, weight's or output's name, a literal's bytes in hex, or an arena slot's number. A "prepared"
    buffer is computed once, at load. In a plan with partitions, whatever outlives its subplan is "passed".

    A "matrix" is a constant right operand of K x N, which `load` packs once in each layout that a kernel asks for. Its
    parts are weights, literals or prepared buffers that lie side by side along N, and are rounded to its dtype.

    An "alias" is a part of an output. That is how a session's cache takes its new rows behind those that it holds.
    """

    kind: BufferKind
    key: str
    dtype: str
    shape: list[int]
    bytes: int
    # Each part is a buffer, its number of columns, and whether it lies column by column.
    parts: NotRequired[list[tuple[int, int, bool]]]
    rounding: NotRequired[Literal["tf32"]]
    within: NotRequired[tuple[int, int]]  # An alias lies in this buffer, after so many bytes.
    panel: NotRequired[int]  # This is the layout for binaries that name none. No stored plan has it.


class KernelCall(TypedDict):
    """A call of a group's unsplit form, or of a leaf of its broadcast tree, with its arguments."""

    fusion_hash: str
    conditions: list[tuple[int, int]]  # A leaf applies where the two sizes of each pair are equal.
    dims: list[int]
    buffers: list[int]
    extents: list[tuple[str, int, bool]]  # These choose the bucket. Each is a name, a size, and whether it is static.


class KernelStep(TypedDict):
    """One fusion group. It runs the first leaf that applies, or `generic` if no kernel of that leaf is stored."""

    kind: Literal["kernel"]
    gathers: list[str]  # These ops of the model can find an index out of bounds.
    generic: KernelCall
    leaves: list[KernelCall]
    failure: NotRequired[str]  # A step that checks the data reports this when its index is out of bounds.


# A value that enters or leaves a partition has a name, a buffer and a shape. Without a buffer, it is passed on just as
# a partition gave it.
BoundaryTensor = tuple[str, int | None, list[int]]


class PartitionSpec(TypedDict):
    """Ops that run in another library."""

    library: str
    code: str
    ops: dict[str, int]
    inputs: list[BoundaryTensor]
    outputs: list[BoundaryTensor]
    steps: int  # This many of the plan's steps come before it.
    dims: int  # This many of the plan's dims are known after it.


class SessionSpec(TypedDict):
    """What a session needs to know of its plan. The plan's last outputs are the state that it keeps between calls."""

    tokens: str
    mask: str  # It is empty if the model takes none.
    positions: list[str]
    sizes: dict[str, CacheSize]  # Each of these inputs is empty, and only brings the size of its first axis.
    growing: list[int]  # These dims change from one token to the next.
    results: int  # This many outputs come first, and are the caller's.
    caches: int  # This many follow. The rest hold what the context's steps give.
    context: list[str]  # These inputs are fed once.
    context_steps: int  # This many steps come first, and read no other input.


class Question(TypedDict):
    """What a call must tell before a specialized plan can be chosen. It spares a server reading the graph to ask."""

    need: dict[str, Any]  # These are the fields of a `NeedsSpecialization`.
    is_optional: bool  # It was asked because a job fixed the input's value, so one plan may serve all the others.


class Plan(TypedDict):
    """A model's steps in the order in which they run, with their buffers and the formulas of all sizes."""

    dims: list[str]
    formulas: list[Formula]
    inputs: list[InputSpec]
    outputs: list[int]
    requirements: list[tuple[str, int, int, str]]  # Each is a relation, its two sides, and what to say if it fails.
    buffers: list[BufferSpec]
    preparation: list[KernelStep]  # These steps read only weights, and so run once, at load.
    steps: list[KernelStep]
    pieces: NotRequired[list[PartitionSpec]]  # These are the partitions, under the name that stored plans have.
    results: NotRequired[list[BoundaryTensor]]  # A plan with partitions has these in place of outputs.
    precision: NotRequired[str]
    questions: NotRequired[list[Question]]
    # An int64 input that a call leaves out has the two first axes of another input, and one value everywhere. A name
    # with None is no input, and a call may feed it to no effect.
    optional_inputs: NotRequired[dict[str, tuple[str, int] | None]]
    trace: NotRequired[Trace]  # A row that holds one has no steps, and is never loaded as a model.
    is_decoder: NotRequired[bool]  # If so, the model has a second plan, for its sessions.
    session: NotRequired[SessionSpec]


def signed_dims(inputs: Sequence[InputSpec]) -> set[str]:
    """Return the dims that are the values of scalar inputs."""
    return {dim for spec in inputs for dim in spec.get("elements", ())}


def with_dim_names(plan: Plan, names: Mapping[str, str]) -> Plan:
    """Return the plan with some of its dims renamed."""
    inputs = [spec | {"shape": [names.get(str(axis), axis) for axis in spec["shape"]]} for spec in plan["inputs"]]
    return plan | {"dims": [names.get(name, name) for name in plan["dims"]], "inputs": inputs}


def kernel_steps(plan: Plan) -> list[KernelStep]:
    return [*plan["preparation"], *plan["steps"]]


def kernel_calls(step: KernelStep) -> list[KernelCall]:
    return [step["generic"], *step["leaves"]]


def fusion_hashes(plan: Plan) -> set[str]:
    """Return the hashes of all the plan's groups and leaves."""
    return {call["fusion_hash"] for step in kernel_steps(plan) for call in kernel_calls(step)}


def buffers_of(step: KernelStep) -> set[int]:
    """Return the numbers of the buffers that any of the step's kernel calls touches."""
    return {number for call in kernel_calls(step) for number in call["buffers"]}
