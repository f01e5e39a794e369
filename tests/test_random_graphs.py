"""Fusion, lowering, passes and the runtime together, against the reference on the unfused graph."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cinn_ray.backends.cpu.target import runnable_targets
from tests.helpers import assert_within_reference, build
from tests.random_graphs import RandomGraph, random_schedule


def check_random_graph(rng):
    graph = RandomGraph(rng)
    model = build(graph.model, random_schedule(rng), rng.choice(runnable_targets()), has_buckets=rng.random() < 0.7)
    for _ in range(4):
        feeds = graph.feeds()
        assert_within_reference(graph.model, feeds, model.run(feeds))


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_any_schedule_of_any_graph_gives_the_reference_values(rng):
    check_random_graph(rng)
