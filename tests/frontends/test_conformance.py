import os
import random
import signal
from dataclasses import replace

from cinn_ray.frontends.onnx.converters import CONVERTERS
from tests.frontends import conformance
from tests.frontends.conformance import all_cases, cause_of, find_problems, is_ours, judge, judge_apart, ops_of


def test_a_seeded_sample_of_onnxs_node_tests_that_has_every_op(db, subtests):
    """One test for them all, since each process that took part would spend seconds on making the cases."""
    ours = [case for case in all_cases().values() if is_ours(case) and not cause_of(case.name)]
    others = [case for case in all_cases().values() if not is_ours(case)]
    random.Random(0).shuffle(ours)
    unseen = set(CONVERTERS)
    for case in sorted(ours, key=lambda case: len(ops_of(case)) == 1):  # Graphs of several ops keep the sample small.
        if ops_of(case) & unseen:
            unseen -= ops_of(case)
            with subtests.test(case.name):
                assert judge(case, db) == ("passed", "")
    assert not unseen
    for case in random.Random(0).sample(others, 10):
        with subtests.test(case.name):
            assert judge(case, db)[0] in ("passed", "refused")


def test_a_wrong_value_and_a_dead_worker_are_found_and_the_run_goes_on(db, monkeypatch):
    def judge_or_die(case, db):
        return os.kill(os.getpid(), signal.SIGKILL) if case.name == "test_neg" else judge(case, db)

    monkeypatch.setattr(conformance, "judge", judge_or_die)
    dying, absolute, foreign = (all_cases()[name] for name in ("test_neg", "test_abs", "test_hardmax_example"))
    mistaken = replace(absolute, data_sets=dying.data_sets)
    verdicts = {case.name: verdict for case, verdict, _ in judge_apart([dying, mistaken, foreign], db)}
    assert find_problems(verdicts) == [
        "test_neg: crashed, with no cause listed",
        "test_abs: wrong, with no cause listed",
        "Only 0 of our 2 cases passed, which is under 98%.",
    ]
