import math
from itertools import product

import numpy as np
import pytest

from cinn_ray.backends.registry import backend_for, build_launcher
from cinn_ray.planning.demand import collect_demands
from cinn_ray.tuning.benches import cold_weights
from cinn_ray.tuning.benches.cold_weights import ColdWeights
from cinn_ray.tuning.benches.cpu import CpuBench
from cinn_ray.tuning.rounds import RACE_CUTOFFS, time_in_turns
from cinn_ray.tuning.runner import CpuRunner, Runner
from cinn_ray.tuning.task import CpuSpec
from tests.helpers import HOST, parse, planned

TIMES = {"second": 11.0, "best": 10.0, "slow": 14.0, "slower": 19.0, "hopeless": 90.0}
PAGE = 4096


def race(pace, cutoffs=RACE_CUTOFFS):
    """Race TIMES, with each sample scaled by `pace` of its number. Return the times, and the order of the samples."""
    order = []

    def timer(name):
        return lambda: order.append(name) or TIMES[name] * pace(len(order) - 1)

    return time_in_turns({name: timer(name) for name in TIMES}, cutoffs), order


def test_rounds_alternate_the_candidates_and_drop_the_slow():
    times, order = race(lambda _: 1)
    assert times == pytest.approx(TIMES)
    assert order == [*TIMES, "second", "best", "slow", "slower", "second", "best", "second", "best"]


@pytest.mark.parametrize("swing", [0.5, 2])
def test_no_one_sample_drops_or_crowns_a_candidate(swing):
    for stray in range(20):
        times, order = race(lambda number, stray=stray: swing if number == stray else 1)
        assert (min(times, key=times.get), order.count("best"), order.count("second")) == ("best", 4, 4)
        assert times["second"] / times["best"] == pytest.approx(1.1)


@pytest.mark.parametrize("cutoffs", [RACE_CUTOFFS, [math.inf] * 6], ids=["race", "confirmation"])
def test_a_lasting_change_of_pace_favours_no_candidate(cutoffs):
    for start, swing in product(range(35), (0.5, 2)):
        times, _ = race(lambda number, start=start, swing=swing: swing if number >= start else 1, cutoffs)
        assert min(times, key=times.get) == "best"
        assert times["second"] / times["best"] == pytest.approx(1.1)


@pytest.mark.parametrize(("model_pages", "copies"), [(0, 0), (5, 0), (7, 2), (24, 8), (10**9, 30)])
def test_copies_take_as_much_room_as_the_model_up_to_a_few_caches(monkeypatch, model_pages, copies):
    monkeypatch.setattr(cold_weights, "last_level_cache_bytes", lambda: 30 * PAGE)
    weights, matrices = ColdWeights(), {1: np.arange(1500, dtype=np.float32), 3: np.arange(7, dtype=np.uint8)}
    assert weights.fill(matrices, model_pages * PAGE) == bool(copies)
    taken = [weights.take() for _ in range(2 * copies)]
    assert taken == 2 * [{1: 3 * PAGE * number, 3: 3 * PAGE * number + 2 * PAGE} for number in range(copies)]
    assert weights.memory.size == 3 * PAGE * copies
    for slot, offset in (pair for offsets in taken for pair in offsets.items()):
        assert weights.memory[offset:][: matrices[slot].nbytes].tobytes() == matrices[slot].tobytes()


def test_each_chiplets_cache_counts_once(monkeypatch, tmp_path):
    for cpu, index in product(range(6), range(2)):
        (folder := tmp_path / f"cpu{cpu}/cache/index{index}").mkdir(parents=True)
        (folder / "size").write_text("1024K\n" if index else "32K\n")
        (folder / "shared_cpu_list").write_text(str(cpu // 2 if index else cpu))
    monkeypatch.setattr(cold_weights, "_CPUS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    assert cold_weights.last_level_cache_bytes.__wrapped__() == 2 << 20


def test_candidates_go_round_one_set_of_copies_as_large_as_their_models_weights(monkeypatch):
    products = " ".join(f"x{number + 1} = MatMul(x{number}, w{number})" for number in range(3))
    weights = {f"w{number}": np.full((32, 96 if number == 2 else 32), number, np.float32) for number in range(3)}
    model = parse(f"(float[n, 32] x0) => (float[n, 96] x3) {{ {products} }}", **weights)
    demands = collect_demands([planned(model)], {"n": (9, 9)})
    assert {demand.weight_bytes for demand in demands} == {5 * PAGE}

    demand, offsets, program = demands[0], [], CpuBench._program
    backend = backend_for(HOST.name, demand.info)
    code = backend.compile(backend.generate(demand.info, backend.generic), may_spill=True)

    def spy(bench, kernel, calls):
        offsets.extend(offset for call in calls for offset in call.values())
        benches.append(bench)
        return program(bench, kernel, calls)

    benches = []
    monkeypatch.setattr(CpuBench, "_program", spy)
    runner = CpuRunner({HOST.machine: build_launcher(HOST.name)})
    arguments = demand.info.text, 0, [(9,)], code, {"one": code, "other": code}
    runner.perform(CpuSpec(HOST.name, weight_bytes=demand.weight_bytes), Runner.race, arguments)
    assert len(offsets) > 10
    assert offsets == [number % 5 * PAGE for number in range(len(offsets))]
    left, right = sorted(benches[-1].inputs, key=len)
    np.testing.assert_allclose(benches[-1].outputs[0], left @ right, atol=1e-4)
