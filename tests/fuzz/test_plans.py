"""Graph passes, fusion and the placing of buffers, on graphs whose values are also outputs. It needs no compiler."""

from tests.fuzz.plans import check, draw
from tests.helpers import EXHAUSTIVE


def test_the_plan_of_any_graph_gives_the_reference_values():
    plans = [check(*draw(seed)) for seed in range(1500 if EXHAUSTIVE else 40)]
    assert any("pieces" in plan for plan in plans)
    assert any("session" in plan and plan["session"]["caches"] > 1 for plan in plans)
