"""How calls are queued and chunked, and what travels with them."""

import math
import pickle

import pytest

from cinn_ray.backends.registry import backend_for
from cinn_ray.errors import BuildError
from cinn_ray.formats.manifest import as_last_line, read_manifest, without_manifest
from cinn_ray.scheduler import worker
from cinn_ray.scheduler.calls import Batch, Call, CallQueue
from cinn_ray.scheduler.sources import abridge, unabridge
from cinn_ray.scheduler.worker import Chunk, KeptArguments, Worker
from cinn_ray.tuning.builder import Builder
from cinn_ray.tuning.runner import Runner
from cinn_ray.tuning.task import CpuSpec
from tests.tuning.test_search import make_task


def queued(*batches, deadline=math.inf):
    queue = CallQueue()
    for arguments in batches:
        batch = Batch(Runner.check, arguments, CpuSpec("cpu"), False, deadline)
        queue.extend([Call(batch, position, each) for position, each in enumerate(arguments)])
    return queue, batch


def arguments_of(calls):
    return [call.arguments for call in calls]


def test_a_runner_takes_the_groups_that_it_knows_first_and_then_the_oldest():
    queue, _ = queued([("a", 1)], [("b", 1)], [("c", 1)], [("b", 2)], [(["no record"], 1)])
    assert arguments_of(queue.take(3, preferred=["unknown", "b"])) == [("b", 1), ("b", 2), ("a", 1)]
    assert (arguments_of(queue.take()), len(queue)) == ([("c", 1), (["no record"], 1)], 0)


def test_a_chunk_fits_its_time_and_a_suspect_goes_alone():
    queue, _ = queued([("a", number) for number in range(8)])
    assert len(queue.take(most_seconds=0, estimate=lambda _: 1)) == 1
    first, second = queue.take(most_seconds=2.5, estimate=lambda _: 1)
    second.goes_alone = True
    queue.put_back(second)
    queue.put_back(first)
    assert [len(queue.take()) for _ in range(3)] == [1, 1, 5]


def test_calls_are_spread_over_workers_unless_they_are_very_short():
    queue, _ = queued([("a", number) for number in range(20)])
    assert len(queue.take(2, least_seconds=1, estimate=lambda _: 5)) == 2
    assert len(queue.take(2, least_seconds=1, estimate=lambda _: 0.15)) == 6


def test_calls_past_their_deadline_give_none():
    queue, batch = queued([("a", 1), ("a", 2)], deadline=0)
    assert (queue.take(), list(batch.results()), len(queue)) == ([], [None, None], 0)


class Echo:
    def perform(self, device, method, arguments):
        return arguments


def test_a_binary_travels_to_a_runner_once_and_again_when_it_was_forgotten(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(worker, "_MAX_KEPT_BYTES", 25_000)
    actor, kept, sizes = Worker(pickle.dumps((Echo, ())), "", 0), KeptArguments(), []
    a, b, c = (letter * 10_000 for letter in (b"a", b"b", b"c"))
    for arguments in ([a, 7], [a, {"x": a, "y": b}], [b, a], [c], [a], [b]):
        message = pickle.dumps(Chunk([("cpu", len, list(map(kept.refer, arguments)))], False, 1, *kept.take_changes()))
        assert pickle.loads(actor.perform(message)) == [arguments]
        sizes.append(len(message) // 10_000)
    assert sizes == [1, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("manifest", [{}, {"features": ["amx_tile"]}])
def test_a_source_travels_short_and_its_manifest_stays_readable(manifest, monkeypatch):
    task = make_task(trials=0)
    source = Builder().lower(task.record, task.target, backend_for(task.target, task.info).generic, ())
    source = without_manifest(source.encode()).decode() + (as_last_line(manifest) if manifest else "")
    short = abridge(source)
    assert len(short) < len(source) / 8 and (unabridge(short), read_manifest(short.encode())) == (source, manifest)
    assert unabridge(abridge("")) == ""
    monkeypatch.setattr("cinn_ray.scheduler.sources._headers", dict)
    with pytest.raises(BuildError, match="different versions"):
        unabridge(short)
