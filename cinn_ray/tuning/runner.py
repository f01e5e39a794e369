"""Runners, which check and time binaries. They run untested native code, so they belong in a killable process."""

import math
import platform
import statistics
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import TypeVar

from cinn_ray.backends.cpu.target import available_threads
from cinn_ray.dtypes import Array
from cinn_ray.formats.records import Point, Timing
from cinn_ray.fusion.info import Body
from cinn_ray.graph.contraction_bounds import weight_rounding
from cinn_ray.tuning.benches.base import BAD_INDEX, Bench, Device
from cinn_ray.tuning.benches.cpu import CpuDevice
from cinn_ray.tuning.builder import Rejected, parse_record
from cinn_ray.tuning.comparison import first_error
from cinn_ray.tuning.inputs import Case, InputFactory, concrete_shapes, expected_bounds
from cinn_ray.tuning.rounds import RACE_CUTOFFS, time_in_turns
from cinn_ray.tuning.task import CpuCapabilities, CpuSpec, DeviceSpec

MAX_KEPT_GROUPS = 32  # A runner keeps the reference's cases for so many groups.
_MAX_KEPT_BYTES = 256 << 20  # Where they take more than this, it keeps fewer, but no fewer than the next.
_MIN_KEPT_GROUPS = 4
_CONFIRMATION_ROUNDS = 7
_MAX_JUDGED_ELEMENTS = 1 << 27  # The reference holds the scores of attention, which no kernel does.

T = TypeVar("T")


class Runner:
    """The worker that checks and times one group's candidates on a device. `record` is the group's FusionInfo."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._inputs = InputFactory()
        self._load = lru_cache(maxsize=256)(device.load)
        self._cases = _CaseCache(self._inputs)

    def perform(self, device: DeviceSpec, method: Callable[..., T], arguments: Sequence[object]) -> T:
        """Call one of the runner's methods with the device active. All calls come through here."""
        with self._device.active():
            return method(self, *arguments)

    def check(self, record: str, points: tuple[Point, ...], code: bytes) -> Rejected | None:
        """Compare a kernel with the reference at small shapes."""
        return self._first_mismatch(record, zip(points, self._cases(record, points), strict=True), code)

    def choose_draw(self, record: str, points: tuple[Point, ...]) -> int:
        """Return the draw of inputs that suited the largest checked shape. Timings use it, and so need no cases."""
        return max(self._cases(record, points), key=lambda case: sum(values.size for values in case.inputs)).draw

    def _first_mismatch(self, record: str, cases: Iterable[tuple[Point, Case]], code: bytes) -> Rejected | None:
        """Run a kernel on each case, and return a rejection for the first that it gets wrong."""
        for point, case in cases:
            bench = self._bench(parse_record(record).body, point, case.inputs)
            fault = bench.run_fenced(self._load(code), may_fail=case.expected is None)
            fault = fault or first_error(bench.outputs, case.expected)
            if fault:
                return Rejected("mismatch", f"At dims {point} it {fault}.")
        return None

    def race(
        self,
        record: str,
        draw: int,
        points: Sequence[Point],
        trusted: bytes,
        codes: Mapping[str, bytes],
    ) -> dict[str, float | Rejected]:
        """Time candidates in turns, dropping the slow ones early, and return each one's microseconds or rejection.

        Each must agree with the trusted kernel at every point where it is timed. The time is a geometric mean over the
        points, or infinity for a candidate that fell far behind.
        """
        results: dict[str, float | Rejected] = {}
        times_by_point: dict[str, list[float]] = {name: [] for name in codes}
        for point in points:
            bench = self._timing_bench(record, draw, point)
            running = {name: code for name, code in codes.items() if name not in results}
            results |= self._disagreements(parse_record(record).body, point, bench, trusted, running)
            timers = {name: bench.timer(self._load(code)) for name, code in running.items() if name not in results}
            times = time_in_turns(timers, RACE_CUTOFFS)
            for name, time in times.items():
                times_by_point[name].append(time)
                if time > 2 * min(times.values()) and len(times_by_point[name]) < len(points):
                    results[name] = math.inf  # It is too far behind to be worth the other points.
        return {name: results.get(name) or statistics.geometric_mean(times) for name, times in times_by_point.items()}

    def confirm(self, record: str, draw: int, points: Sequence[Point], winner: bytes, default: bytes) -> Timing:
        """Time two kernels afresh and in turns, since the best of many noisy times flatters its owner."""
        medians: dict[bytes, list[float]] = {winner: [], default: []}
        for point in points:
            bench = self._timing_bench(record, draw, point)
            timers = {code: bench.timer(self._load(code)) for code in medians}
            for code, median in time_in_turns(timers, [math.inf] * (_CONFIRMATION_ROUNDS - 1)).items():
                medians[code].append(median)
        time, default_time = (statistics.geometric_mean(medians[code]) for code in (winner, default))
        return Timing(time, default_time, tuple(points), self._device.threads, self._device.model)

    def _disagreements(
        self, body: Body, point: Point, bench: Bench, trusted: bytes, codes: Mapping[str, bytes]
    ) -> dict[str, Rejected]:
        """Return a rejection for each candidate that differs from the trusted kernel and from the reference."""
        oracle = bench.twin()
        has_bad_index = oracle.run_fenced(self._load(trusted), may_fail=False) == BAD_INDEX
        # A sum that cancels can differ by more than `agree` allows and still be right. The reference knows.
        expected = cache(partial(expected_bounds, body, point, bench.inputs))
        found = {}
        for name, code in codes.items():
            fault = bench.run_fenced(self._load(code), may_fail=has_bad_index)
            if not (fault or has_bad_index or bench.agrees_with(oracle, _operand_error(body))):
                fits = max(map(math.prod, concrete_shapes(body.nodes, body, point))) <= _MAX_JUDGED_ELEMENTS
                bounds = expected() if fits else None
                fault = first_error(bench.outputs, bounds) if bounds else "differs from the generic kernel"
            if fault:
                found[name] = Rejected("mismatch", f"At dims {point} it {fault}.")
        return found

    def _timing_bench(self, record: str, draw: int, point: Point) -> Bench:
        body = parse_record(record).body
        return self._bench(body, point, self._inputs.draw(body, point, draw))

    def _bench(self, body: Body, point: Point, inputs: list[Array]) -> Bench:
        outputs = zip(concrete_shapes(body.outputs, body, point), (node.dtype for node in body.outputs), strict=True)
        return self._device.bench(point, inputs, list(outputs))


def _operand_error(body: Body) -> float:
    """Return how far two schedules may round an operand apart. Only attention's weights depend on the blocks."""
    return max((weight_rounding(node) for node in body.contractions if node.op == "softmax_dot"), default=0)


class _CaseCache:
    """A function from a group and its points to their cases, which keeps those that were last used."""

    def __init__(self, inputs: InputFactory) -> None:
        self._inputs, self._size = inputs, 0
        self._kept: OrderedDict[tuple[str, tuple[Point, ...]], tuple[list[Case], int]] = OrderedDict()

    def __call__(self, record: str, points: tuple[Point, ...]) -> list[Case]:
        key = record, points
        if key not in self._kept:
            body = parse_record(record).body
            cases = [self._inputs.case(body, point) for point in points]
            elements = sum(math.prod(shape) for point in points for shape in concrete_shapes(body.outputs, body, point))
            # The bounds of an output are two arrays of doubles.
            size = sum(values.nbytes for case in cases for values in case.inputs) + 16 * elements
            self._kept[key], self._size = (cases, size), self._size + size
        self._kept.move_to_end(key)
        while len(self._kept) > (_MIN_KEPT_GROUPS if self._size > _MAX_KEPT_BYTES else MAX_KEPT_GROUPS):
            _, (_, size) = self._kept.popitem(last=False)
            self._size -= size
        return self._kept[key][0]


class CpuRunner(Runner):
    """The runner for a node's cores."""

    def __init__(self, launchers: Mapping[str, bytes]) -> None:
        """Take this machine's launcher. A node that has none among them is never given work."""
        self._cpu = CpuDevice(launchers.get(platform.machine(), b""))
        super().__init__(self._cpu)

    def capabilities(self) -> CpuCapabilities:
        return CpuCapabilities.here()

    def perform(self, device: DeviceSpec, method: Callable[..., T], arguments: Sequence[object]) -> T:
        assert isinstance(device, CpuSpec)
        self._cpu.threads, self._cpu.weight_bytes = device.threads or available_threads(), device.weight_bytes
        return super().perform(device, method, arguments)
