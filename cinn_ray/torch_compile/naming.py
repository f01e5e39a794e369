"""The names under which a graph is stored: that of the compiled module, and those of its dims."""

import inspect
import re
import sys
import traceback
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import InstructionTranslator

# These say where Dynamo found a value, and mean nothing to whoever wrote the model.
_PLUMBING = ("L", "G", "self", "fn", "kwargs", "modules", "parameters", "buffers")


def compiled_name() -> str:
    """Return the class of the module that was given to `torch.compile`, or the name of the function.

    A back end is told neither, and after a graph break Dynamo is deep inside it. So this looks up the call stack.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(eval_frame) and frame.f_code.co_name == "compile_wrapper":
            target = inspect.unwrap(frame.f_locals["fn"], stop=inspect.ismethod)
            owner = getattr(target, "__self__", target)
            is_function = not isinstance(owner, torch.nn.Module) and hasattr(target, "__name__")
            return str(target.__name__ if is_function else type(owner).__name__)
    return "graph"


def dim_names(environment: Any) -> dict[str, str]:
    """Name each symbol of a ShapeEnv after the first input that has it: INPUT.AXIS, or an int argument's name."""
    names: dict[str, str] = {}
    for symbol, (source, *_) in environment.var_to_sources.items():
        if not isinstance(source, TensorPropertySource):
            name = _input_name(source)
        elif source.prop is TensorProperty.SIZE:
            name = f"{_input_name(source.base)}.{source.idx}"
        else:
            name = f"{_input_name(source.base)}.{source.prop.name.lower()}{'' if source.idx is None else source.idx}"
        while name in names.values():
            name += "_"
        names[symbol.name] = name
    return names


def _input_name(source: Any) -> str:
    words = [word.strip("_") for word in re.findall(r"\w+", source.name)]
    if words[:2] == ["L", "args"] and words[2:3] and words[2].isdigit() and (name := _parameter(int(words[2]))):
        words[:3] = [name]
    return "_".join(word for word in words if word and word not in _PLUMBING) or "input"


def _parameter(position: int) -> str:
    """Return what `forward` calls a positional argument that a decorator of it, or Dynamo's own, takes as `*args`."""
    known = InstructionTranslator.current_tx().f_locals
    owner = known.get("self", known.get("fn"))
    if not isinstance(owner, torch.nn.Module):
        return ""
    parameters = inspect.signature(owner.forward).parameters.values()
    names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    return names[position] if position < len(names) else ""
