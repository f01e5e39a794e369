"""The plans of a model whose graph depends on the values of some inputs, or on conditions on its dims."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cinn_ray.errors import ModelError, UsageError
from cinn_ray.frontends.source import Question, Source
from cinn_ray.planning.planner import PlannedModel, plan_model
from cinn_ray.runtime.specialised import read_answer

MOST_VARIANTS = 32


def plan_variants(source: Source, values: Mapping[str, Any]) -> list[PlannedModel]:
    """With these values of inputs, for both outcomes of each condition."""
    found = []
    for model in _explore(source, values):
        found.append(model)
        if len(found) > MOST_VARIANTS:
            raise ModelError(
                f"{source.label} branches on its dims in over {MOST_VARIANTS} ways. Serve it with on_miss='record', "
                "and warm the ones that occur with --misses."
            )
    return found


def _explore(source: Source, values: Mapping[str, Any]) -> Iterator[PlannedModel]:
    try:
        yield plan_model(source)
        return
    except Question as raised:
        question = raised
    if question.condition:
        answers = [np.array(False), np.array(True)]
    elif question.name in values:
        answers = [read_answer(question, values[question.name], is_typed=True)]
    else:
        raise UsageError(
            f"Input {question.name!r} of {source.label} decides a shape in {question.asker}, so its kernels depend on "
            f"its value. Give one, as in --value {question.name}=2,3, or serve with on_miss='record' and warm --misses."
        )
    for answer in answers:
        yield from _explore(source.given({**source.answers, question.name: answer}), values)
