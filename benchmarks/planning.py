"""How the time to plan a model grows with its depth: the example's transformer block, 8 and 96 times over.

python benchmarks/planning.py
"""

import subprocess
import sys
import time
from pathlib import Path

import onnx

from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import plan_model

sys.path.append(str(Path(__file__).parents[1]))
from examples.transformer_block import make_model

DEPTHS = (8, 96)


def stacked(layers: int) -> onnx.ModelProto:
    """Each layer has weights of its own."""
    model = make_model()
    nodes, weights = list(model.graph.node), list(model.graph.initializer)
    model.graph.ClearField("node")
    model.graph.ClearField("initializer")
    for layer in range(layers):
        ends = {"mask": "mask", "x": f"x{layer or ''}", "y": "y" if layer == layers - 1 else f"x{layer + 1}"}
        for weight in weights:
            model.graph.initializer.append(weight)
            model.graph.initializer[-1].name = f"{weight.name}.{layer}"
        for node in nodes:
            model.graph.node.append(node)
            for names in (model.graph.node[-1].input, model.graph.node[-1].output):
                names[:] = [ends.get(name, f"{name}.{layer}") for name in names]
    return model


def seconds_to_plan(layers: int) -> float:
    """After one layer, so that imports and first uses do not flatter the ratio."""
    plan_model(open_model(stacked(1)))
    source, start = open_model(stacked(layers)), time.perf_counter()
    plan_model(source)
    return time.perf_counter() - start


def main() -> None:
    rounds = [[float(subprocess.check_output([sys.executable, __file__, str(it)])) for it in DEPTHS] for _ in range(3)]
    shallow, deep = map(min, zip(*rounds, strict=True))
    print(
        f"{DEPTHS[0]} layers: {shallow:.2f} s; {DEPTHS[1]} layers: {deep:.2f} s, or {deep / shallow:.1f} times as long"
    )


if __name__ == "__main__":
    print(seconds_to_plan(int(sys.argv[1]))) if sys.argv[1:] else main()
