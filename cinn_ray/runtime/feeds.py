"""Checking a caller's arrays against a plan, in the caller's own words."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from cinn_ray.dtypes import Array, DType
from cinn_ray.errors import InputError, OutOfMemoryError, suggest
from cinn_ray.formats.formulas import evaluate, relation_holds
from cinn_ray.formats.plan import BufferSpec, InputSpec, Plan, kernel_calls
from cinn_ray.limits import MAX_COUNT, MAX_TENSOR_SIZE
from cinn_ray.util.units import format_size


def read_feeds(plan: Plan, feeds: Mapping[str, object]) -> list[Array]:
    """Return the model's inputs in order, as contiguous and aligned arrays."""
    return list(map(as_array, plan["inputs"], order_feeds(input_names(plan), feeds)))


def input_names(plan: Plan) -> list[str]:
    return [spec["name"] for spec in plan["inputs"]]


def check_feeds(specs: Sequence[InputSpec], feeds: Mapping[str, object]) -> list[tuple[int, ...]]:
    """Check feeds against inputs whose rank may be unknown, and return their shapes."""
    values = order_feeds([spec["name"] for spec in specs], feeds)
    shapes = [typed_array(spec, value).shape for spec, value in zip(specs, values, strict=True)]
    ranked = [at for at, spec in enumerate(specs) if spec["shape"] is not None]
    read_dims([specs[at] for at in ranked], [shapes[at] for at in ranked])
    return shapes


def order_feeds(names: Sequence[str], feeds: Mapping[str, object]) -> list[object]:
    """Return the feeds' values in the order of `names`, or raise if a name is missing or unknown."""
    if isinstance(feeds, dict) and feeds.keys() == set(names):
        return [feeds[name] for name in names]
    listing = f"The model's inputs are {', '.join(map(repr, names)) or 'none'}."
    if not isinstance(feeds, Mapping):
        raise InputError(f"run takes a dict from input names to arrays, not a {type(feeds).__name__}. {listing}")
    known = set(names)
    for name in feeds:
        if name not in known:
            raise InputError(f"The model has no input {name!r}.{suggest(str(name), names)} {listing}")
    if missing := [name for name in names if name not in feeds]:
        raise InputError(f"Input {missing[0]!r} is missing. {listing}")
    return [feeds[name] for name in names]


def as_array(spec: InputSpec, value: object) -> Array:
    """Return one input as an array that kernels can read."""
    return dense_array(typed_array(spec, value))


def dense_array(array: Array) -> Array:
    """Return the array, or a copy unless it is contiguous, aligned and in this machine's byte order."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def typed_array(spec: InputSpec, value: object) -> Array:
    """Return one input as an array of its dtype, in whatever layout it has, or raise if it is of another dtype."""
    name, dtype = spec["name"], DType(spec["dtype"])
    try:
        array = np.asarray(value)
        if not hasattr(value, "dtype") and array.dtype.kind in "biuf":
            array = _convert_numbers(array, dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"Input {name!r} cannot be read as an array of {dtype}: {error}") from error
    if array.dtype != dtype.numpy and array.dtype.name != dtype:  # The name ignores byte order, but is slow to get.
        raise InputError(
            f"Input {name!r} must be {dtype}, but is {array.dtype}. Convert it with .astype({dtype.value!r})."
        )
    return array


def _convert_numbers(array: Array, dtype: DType) -> Array:
    """Give Python numbers the input's dtype, as they have no width of their own. A float never becomes an integer."""
    if dtype.is_float or not array.size:
        return array.astype(dtype.numpy, copy=False)
    if array.dtype.kind == "f":
        return array
    converted = array.astype(dtype.numpy, copy=False)
    changed = array[converted != array]
    if changed.size:
        raise OverflowError(f"{changed[0]} is out of bounds")
    return converted


def carrier_spec(dim: str) -> InputSpec:
    """Return the hidden input that brings a dim's value in its shape."""
    return InputSpec(name=f"value of {dim}", dtype="uint8", shape=[0, dim, 1], is_carrier=True)


def carrier_shape(value: int) -> tuple[int, int, int]:
    """Return the shape of an empty array that tells any int64: the last axis is its sign."""
    return (0, ~value, 1) if value < 0 else (0, value, 0)


def compute_sizes(plan: Plan, shapes: Sequence[tuple[int, ...]]) -> list[int]:
    """Return the value of each of the plan's formulas for inputs of these shapes, or raise if they do not fit it."""
    seen = read_dims(plan["inputs"], shapes)
    sizes = evaluate(plan["formulas"], [seen[dim][0] for dim in plan["dims"]])
    given = ", ".join(f"{dim}={size} ({at})" for dim, (size, at) in seen.items())
    check_requirements(plan["requirements"], sizes, given)
    if max(sizes, default=0) > MAX_TENSOR_SIZE:
        _check_addressable(plan.get("buffers", ()), sizes)
        calls = (call for step in plan.get("steps", ()) for call in kernel_calls(step))
        if any(sizes[row] > MAX_COUNT for call in calls for row in call["dims"]):
            raise InputError(f"A size inside the model would not fit 64 bits. The inputs have {given}.")
    return sizes


def _check_addressable(buffers: Sequence[BufferSpec], sizes: Sequence[int]) -> None:
    """Raise if a tensor would be too large for a kernel's indices."""
    for spec in buffers:
        if not spec["shape"]:  # A scalar always fits, and a buffer that a subplan does not touch has no type.
            continue
        shape = [sizes[row] for row in spec["shape"]]
        # Even an empty array has strides, which must fit 64 bits.
        span = prod(filter(None, shape)) * DType(spec["dtype"]).size
        if span > (MAX_TENSOR_SIZE if all(shape) else MAX_COUNT):
            name = f"Output {spec['key']!r}" if spec["kind"] == "output" else "A tensor inside the model"
            raise too_large(name, DType(spec["dtype"]), shape)


def too_large(name: str, dtype: DType, shape: Sequence[int]) -> OutOfMemoryError:
    size = format_size(prod(shape) * dtype.size)
    return OutOfMemoryError(
        f"{name} would be {dtype}{list(shape)}, {size}, which cannot be allocated. Give smaller inputs."
    )


def check_requirements(requirements: Sequence[tuple[str, int, int, str]], sizes: Sequence[int], given: str) -> None:
    """Raise if a relation between sizes fails. `given` describes the inputs' dims for the message."""
    for relation, left, right, message in requirements:
        if not relation_holds(relation, sizes[left], sizes[right]):
            raise InputError(f"{message}, but they are {sizes[left]} and {sizes[right]}. The inputs have {given}.")


def read_dims(specs: Sequence[InputSpec], shapes: Sequence[tuple[int, ...]]) -> dict[str, tuple[int, str]]:
    """Return the size of each dim and the axis where it was first seen, or raise if a shape does not fit."""
    seen: dict[str, tuple[int, str]] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        name, wanted = spec["name"], spec["shape"]
        if "is_carrier" in spec:
            seen[str(wanted[1])] = (~shape[1] if shape[2] else shape[1], "an input's value")
            continue
        if len(shape) != len(wanted) or any(
            isinstance(dim, int) and dim != size for dim, size in zip(wanted, shape, strict=True)
        ):
            raise InputError(f"Input {name!r} must have shape [{', '.join(map(str, wanted))}], but has {list(shape)}.")
        for axis, (dim, size) in enumerate(zip(wanted, shape, strict=True)):
            if isinstance(dim, str):
                first_size, first_place = seen.setdefault(dim, (size, f"axis {axis} of {name!r}"))
                if size != first_size:
                    raise InputError(
                        f"The inputs disagree on {dim}: it is {first_size} on {first_place} and {size} on axis {axis} "
                        f"of {name!r}. The model gives both axes that name, so they must have one size."
                    )
    return seen
