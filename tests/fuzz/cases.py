"""One graph with one schedule at a few shapes: drawing such a case, and checking it."""

import math
import random
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from cinn_ray.backends.cpu.target import TARGETS, runnable_targets
from cinn_ray.errors import InputError
from cinn_ray.formats.buckets import UPPER_EDGES
from cinn_ray.formats.precision import PRECISIONS
from cinn_ray.graph.node import topological
from cinn_ray.passes.pipeline import PIPELINE
from cinn_ray.symbolic.dims import evaluate_dims, free_symbols
from tests.fuzz.graphs import SYMBOLS, random_recipe
from tests.fuzz.instructions import build_with_instruction, usable_instructions
from tests.fuzz.peer import assert_onnxruntime_agrees
from tests.fuzz.quantized import NARROW, parse_model, with_nibbles
from tests.fuzz.schedules import (
    random_contraction_schedule,
    random_gpu_contraction_schedule,
    random_gpu_schedule,
    random_schedule,
)
from tests.fuzz.windows import WindowGraph, with_windows
from tests.helpers import HOST, assert_within_reference, build, graph_of

MAX_ELEMENTS = 60_000  # In any one tensor.
MAX_MOVES = 13  # A move adds one op, or a few that belong together.
_MAX_NARROW_MOVES = 6  # Each quantization widens the reference's intervals, so a long graph would prove little.
_MAX_NARROW_ROWS = 140  # Their products are deep, and Triton's interpreter takes a block at a time.
_EDGES = [edge + step for edge in UPPER_EDGES[1:7] for step in (-1, 0, 1)]
_RAGGED = [2, 3, 5, 7, 8, 9, 24, 33, 70, 72, 131]
# These have no result on an empty axis, so a clear error is right too.
_NEED_ELEMENTS = {"ArgMax", "ArgMin", "Gather", "GatherElements", "GatherND", "Pad", "ScatterElements", "ScatterND"}
_NEED_ELEMENTS |= {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "GridSample", "MaxPool"}
_ODD_FLOATS = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, -1e30, 1e-20, 88.7, -104.0, 2.5, 65504.0]


@dataclass(frozen=True)
class Run:
    sizes: dict[str, int]
    seed: int
    has_odd_values: bool = False  # NaN, infinities, denormals and the ends of integer types.


@dataclass(frozen=True)
class Case:
    model: str  # In ONNX's text form.
    schedule: object
    runs: list[Run]
    target: str = ""  # For a CPU schedule. Default: this machine.
    has_buckets: bool = True
    disabled: tuple[str, ...] = ()
    precision: str = ""
    recipe: list[int] = field(default_factory=list, repr=False)


def text_of(recipe):
    return onnx.printer.to_text(WindowGraph(recipe).model())


def random_model(rng):
    return _small_graph(rng)[1]


def _small_graph(rng, most_moves=MAX_MOVES, is_narrow=False, has_windows=False):
    while True:
        recipe = random_recipe(rng, min(most_moves, _MAX_NARROW_MOVES) if is_narrow or has_windows else most_moves)
        for position in rng.sample(range(1, len(recipe)), rng.choice([1, 1, 2])) if is_narrow else ():
            recipe[position] |= NARROW
        recipe = with_windows(rng, recipe) if has_windows else recipe
        graph = graph_of(model := with_nibbles(WindowGraph(recipe).model()))
        if _largest(graph, dict.fromkeys(SYMBOLS, 2)) <= MAX_ELEMENTS:
            return recipe, model, graph


def random_case(seed, is_for_gpu=False, most_moves=MAX_MOVES, is_narrow=False, has_windows=False):
    """The same seed gives both back ends the same graph and shapes. A narrow one has quantized ops or half weights."""
    rng = random.Random(seed)
    recipe, model, graph = _small_graph(rng, most_moves, is_narrow, has_windows)
    runs, bounded = [], _symbols(model) if is_narrow or has_windows else []
    for special in (rng.choice(_RAGGED), rng.choice(_EDGES), rng.choice(_EDGES), 1, 0):
        sizes = {name: rng.choice([*_RAGGED, 1, 4, 16]) for name in SYMBOLS}
        chosen = rng.choice(_symbols(model) or SYMBOLS)
        sizes[chosen] = special
        while _largest(graph, sizes) > MAX_ELEMENTS or math.prod(sizes[it] for it in bounded) > _MAX_NARROW_ROWS:
            name = max(SYMBOLS, key=lambda name: (sizes[name] > 2, name != chosen, sizes[name]))
            sizes[name] = max(size for size in (*_EDGES, *_RAGGED) if size < sizes[name])
        runs.append(Run(sizes, rng.getrandbits(16), has_odd_values=bool(runs) and rng.random() < 0.3))
    target, has_products = rng.choice(runnable_targets()), any(map(_is_product, model.graph.node))
    if has_products and rng.random() < (
        0.85 if is_narrow else 0.6
    ):  # Groups of the other kind get their generic schedule.
        schedule = random_gpu_contraction_schedule(rng) if is_for_gpu else random_contraction_schedule(rng, target)
    else:
        schedule = random_gpu_schedule(rng) if is_for_gpu else random_schedule(rng)
    case = Case(
        model=text_of(recipe),
        schedule=schedule,
        runs=runs,
        target="" if is_for_gpu else target.name,
        has_buckets=rng.random() < 0.75,
        disabled=tuple(step.run.__name__ for step in PIPELINE if step.is_optional and rng.random() < 0.03),
        precision=rng.choice(["", "", "", *PRECISIONS]) if has_products else "",
        recipe=recipe,
    )
    rows = usable_instructions(model, case.precision) if hasattr(schedule, "instruction") else []
    if rows and rng.random() < 0.6:
        row = rng.choice(rows)
        schedule = replace(random_contraction_schedule(rng, TARGETS[row.target]), instruction=row.name)
        return replace(case, schedule=schedule, target=row.target)
    return case


def _is_product(node):
    return "MatMul" in node.op_type or "Conv" in node.op_type or node.op_type == "Gemm"


def check(case):
    """Gives whether onnxruntime could be compared too."""
    model = parse_model(case.model)
    options = {"has_buckets": case.has_buckets, "disabled": case.disabled, "precision": case.precision}
    if getattr(case.schedule, "instruction", ""):
        compiled = build_with_instruction(model, case.schedule, case.target, **options)
    else:
        target = next((each for each in runnable_targets() if each.name == case.target), HOST)
        compiled = build(model, case.schedule, target, **options)
    was_compared = False
    for run in case.runs:
        feeds = feeds_of(model, run)
        before = {name: array.tobytes() for name, array in feeds.items()}
        is_empty = not all(array.size for array in feeds.values())
        try:
            outputs = compiled.run(feeds)
        except InputError:
            if is_empty and any(node.op_type in _NEED_ELEMENTS for node in model.graph.node):
                continue
            raise
        assert before == {name: array.tobytes() for name, array in feeds.items()}, "an input was written"
        try:
            assert_within_reference(model, feeds, outputs, case.precision)
        except IndexError:  # Kernels check only the indices that some output depends on.
            if not is_empty:
                raise
        if not (was_compared or is_empty or run.has_odd_values or case.precision):
            was_compared = assert_onnxruntime_agrees(model, feeds)
    return was_compared


def feeds_of(model, run):
    numbers, feeds = np.random.default_rng(run.seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [_size(dim.dim_param, run) if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind in "iub":
            limits = np.iinfo("u1" if dtype.kind == "b" else dtype)
            low, high = (0, 2) if dtype.kind == "b" else (max(limits.min, -20), 20)
            values = np.asarray(numbers.integers(low, high, shape)).astype(dtype)
            odd = np.array([limits.min, limits.max, 0, limits.max - 1], limits.dtype)
        else:
            values, odd = np.asarray(numbers.standard_normal(shape)).astype(dtype), np.array(_ODD_FLOATS)
        if run.has_odd_values:
            with np.errstate(over="ignore"):
                picks = np.asarray(numbers.choice(odd, shape)).astype(dtype)
            values = np.where(numbers.random(shape) < numbers.choice([0.02, 0.3]), picks, values)
        feeds[value.name] = values
    return feeds


def _size(name, run):
    symbol, may_stretch, _ = name.partition("_or_1")
    return 1 if may_stretch and random.Random(f"{name} {run.seed}").random() < 0.5 else run.sizes[symbol]


def _symbols(model):
    names = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim}
    return [name for name in SYMBOLS if name in names]


def _largest(graph, sizes):
    shapes = {node.shape for node in topological(graph.outputs.values())}
    symbols = {symbol for shape in shapes for dim in shape for symbol in free_symbols(dim)}
    values = {symbol: sizes[symbol.name[0]] for symbol in symbols}
    return max(math.prod(max(size, 1) for size in evaluate_dims(shape, values)) for shape in shapes)
