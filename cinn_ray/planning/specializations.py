"""The plans of a model whose graph depends on the values of some inputs, or on conditions on its dims."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np

from cinn_ray.dtypes import Array
from cinn_ray.errors import ModelError, UsageError
from cinn_ray.errors.quoting import command
from cinn_ray.formats.formulas import dims_under, evaluate
from cinn_ray.formats.plan import signed_dims
from cinn_ray.frontends.source import FED, LENGTH, NeedsSpecialization, Source, feeding
from cinn_ray.limits import MAX_AXES, MAX_SCALAR_ELEMENTS, MAX_SPECIALIZATIONS
from cinn_ray.planning.planner import PlannedModel, plan_model
from cinn_ray.planning.sampling import combinations
from cinn_ray.runtime.specialized import read_input_value


def plan_specializations(source: Source, values: Mapping[str, Any]) -> list[PlannedModel]:
    """Return a model's plans for these values of inputs, and for both outcomes of each condition."""
    found, errors = [], []
    # The key `name + FED` says that calls replace the weight of that name, so it is planned as an input.
    if fed := [name for name in source.defaults if name + FED in values]:
        source = source.specialized(feeding(fed))
    for outcome in _explore(source.fixing(values.keys()), values, []):
        if isinstance(outcome, ModelError):  # No valid call takes this branch. One that does gets this error.
            errors.append(outcome)
        else:
            found.append(outcome)
        if len(found) + len(errors) > MAX_SPECIALIZATIONS:
            raise ModelError(
                f"{source.label} branches on its dims in over {MAX_SPECIALIZATIONS} ways. "
                "Serve it with on_miss='record', and warm the ones that occur with --misses."
            )
    if not found:
        raise errors[0]
    return found


def _explore(
    source: Source, values: Mapping[str, Any], branches: list[NeedsSpecialization]
) -> Iterator[PlannedModel | ModelError]:
    """Yield a plan or an error for each way to supply what the source still needs.

    `branches` holds the conditions that have been decided on the way here.
    """
    try:
        yield (planned := plan_model(source))
        if "is_decoder" in planned.plan and not branches:
            with suppress(ModelError):  # The model serves without sessions, and `session` gives the reason.
                yield plan_model(source.for_session())
        return
    except ModelError as error:
        yield error
        return
    except NeedsSpecialization as raised:
        need = raised
    if need.condition:
        branches = [*branches, need]
        choices = list(map(np.array, _possible_outcomes(branches, source.specialized_values)))
    elif need.rank_of and need.name.endswith(LENGTH):
        choices = [_given_length(need, source.label, values)]
    elif need.rank_of:
        choices = [_given_rank(need, source.label, values)]
    elif need.name in values:
        choices = [read_input_value(need, values[need.name], is_typed=True)]
    else:
        option = command("--value", f"{need.name}=2,3")
        raise UsageError(
            f"Input {need.name!r} of {source.label} decides a shape in {need.needed_by}, so its kernels depend on "
            f"its value. Give one, as in {option}, or serve with on_miss='record' and warm --misses."
        )
    for choice in choices:
        answered = source.answering([*source.questions, need], {**source.specialized_values, need.name: choice})
        yield from _explore(answered, values, branches)


def _given_rank(need: NeedsSpecialization, label: str, values: Mapping[str, Any]) -> Array:
    """Return the rank that the user gave for an input without a shape, or say how to give one."""
    if (rank := _given_count(values.get(need.name), MAX_AXES)) is None:
        raise UsageError(
            f"Input {need.rank_of!r} of {label} has no shape, so its kernels depend on its number of axes. Give "
            f"that, from 0 to {MAX_AXES}, as in {command('--value', f'{need.name}=2')}, or serve with "
            "on_miss='record' and warm --misses."
        )
    return np.array(rank)


def _given_length(need: NeedsSpecialization, label: str, values: Mapping[str, Any]) -> Array:
    """Return the length that the user gave for a scalar input with a dynamic one, or say how to give it."""
    if (length := _given_count(values.get(need.name), MAX_SCALAR_ELEMENTS)) is None:
        raise UsageError(
            f"Input {need.rank_of!r} of {label} decides a shape in {need.needed_by}, so its kernels depend on its "
            f"length. Give that, from 0 to {MAX_SCALAR_ELEMENTS}, as in {command('--value', f'{need.name}=2')}, or "
            "serve with on_miss='record' and warm --misses."
        )
    return np.array(length)


def _given_count(given: object, most: int) -> int | None:
    count = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    return int(count) if isinstance(count, Integral) and 0 <= int(count) <= most else None


def _possible_outcomes(branches: Sequence[NeedsSpecialization], outcomes: Mapping[str, Array]) -> list[bool]:
    """Return the outcomes that the last condition can have, given those of the earlier ones.

    A condition usually changes its outcome at a small size or next to one of its constants, so it is evaluated at
    those sizes and at one large size.
    """
    conditions = [each.condition for each in branches if each.condition]
    used = sorted({names[at] for names, formulas, row in conditions for at in dims_under(formulas, {row})})
    numbers = {abs(left) for _, formulas, _ in conditions for kind, left, _ in formulas if kind == "int"}
    probes = np.unique([*range(18), *(max(number + step, 0) for number in numbers for step in (-1, 0, 1)), 2**20])
    signed = {dim for each in branches for dim in signed_dims(each.inputs)}
    choices = [np.union1d(-probes, probes) if name in signed else probes for name in used]
    sizes = dict(zip(used, combinations(choices), strict=True))
    *earlier, last = (
        evaluate(formulas, [sizes.get(name, 0) for name in names])[row] != 0 for names, formulas, row in conditions
    )
    # A probe that would take an earlier branch the other way is marked -1, which matches neither outcome.
    for need, holds in zip(branches, earlier, strict=False):
        last = np.where(holds == outcomes[need.name], last, -1)
    # With more dims the probes are only a sample, and an outcome that they miss may still occur.
    return [outcome for outcome in (False, True) if len(used) > 2 or (last == outcome).any()]
