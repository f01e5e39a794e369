"""Verifying that a finished plan reads and returns no memory which nothing has written."""

from collections.abc import Iterable, Mapping

from cinn_ray.formats.plan import BoundaryTensor, KernelStep, Plan, kernel_calls


def verify_plan(plan: Plan, input_counts: Mapping[str, int]) -> None:
    """Raise AssertionError unless each buffer is a source, or is written once and before its first use.

    `input_counts` says for each fusion hash how many of a call's buffers its kernel reads. It writes the others.
    """
    memory = _Memory(plan, input_counts)
    for position, step in enumerate(plan["preparation"]):
        memory.run(step, f"step {position} of the preparation")
    memory.finish_loading()
    start = 0
    if "session" in plan:
        start = plan["session"]["context_steps"]
        memory.run_steps(0, start)
    for position, partition in enumerate(plan.get("pieces", ())):
        memory.run_steps(start, partition["steps"])
        memory.read(_numbers(partition["inputs"]), f"partition {position}")
        memory.write(_numbers(partition["outputs"]), f"partition {position}")
        start = partition["steps"]
    memory.run_steps(start, len(plan["steps"]))
    memory.read([*plan["outputs"], *_numbers(plan.get("results", ()))], "the caller")


def _numbers(tensors: Iterable[BoundaryTensor]) -> list[int]:
    return [number for _, number, _ in tensors if number is not None]


class _Memory:
    """Tracks which buffers hold their values, while a plan is walked in the order in which it runs."""

    def __init__(self, plan: Plan, input_counts: Mapping[str, int]) -> None:
        self._plan, self._buffers, self._input_counts = plan, plan["buffers"], input_counts
        self._written = {number for number, spec in enumerate(self._buffers) if spec["kind"] in ("weight", "literal")}
        self._slots: dict[str, int] = {}  # This maps each slot of the arena to the buffer that it now holds.
        self._aliases: dict[int, list[int]] = {}  # This maps each cache to its past and its new rows.
        for number, spec in enumerate(self._buffers):
            if "within" in spec:
                self._aliases.setdefault(spec["within"][0], []).append(number)

    def finish_loading(self) -> None:
        """Pack the matrices, and add what a call starts with: its inputs, and the past of each cache."""
        inputs = {spec["name"] for spec in self._plan["inputs"]}
        for number, spec in enumerate(self._buffers):
            if spec["kind"] == "matrix":
                self.read((part for part, _, _ in spec["parts"]), f"matrix {number}")
                self._written.add(number)
        self._written.update(
            number for number, spec in enumerate(self._buffers) if spec["kind"] == "input" and spec["key"] in inputs
        )
        self._written.update(past for past, _ in self._aliases.values())

    def run_steps(self, start: int, stop: int) -> None:
        """Run a subplan, or a session's context or the steps after it. The arena outlives none of these."""
        for position in range(start, stop):
            self.run(self._plan["steps"][position], f"step {position}")
        self._slots.clear()

    def run(self, step: KernelStep, user: str) -> None:
        """Run whichever of a step's calls the shapes may choose."""
        outputs = []
        for call in kernel_calls(step):
            count = self._input_counts[call["fusion_hash"]]
            self.read(call["buffers"][:count], user)
            outputs.append(set(call["buffers"][count:]))
        self.write(set.intersection(*outputs), user)

    def read(self, numbers: Iterable[int], user: str) -> None:
        for number in numbers:
            if not self._holds_value(number):
                raise self._error(user, "reads", number, "which has not been written, or not been kept")

    def write(self, numbers: Iterable[int], user: str) -> None:
        for number in numbers:
            if number in self._written or number in self._aliases:
                raise self._error(user, "writes", number, "whose value comes from elsewhere")
            self._written.add(number)
            if self._buffers[number]["kind"] == "arena":
                self._slots[self._buffers[number]["key"]] = number

    def _holds_value(self, number: int) -> bool:
        spec = self._buffers[number]
        if spec["kind"] == "arena":
            return self._slots.get(spec["key"]) == number
        return self._written.issuperset(self._aliases.get(number, [number]))

    def _error(self, user: str, action: str, number: int, problem: str) -> AssertionError:
        spec = self._buffers[number]
        return AssertionError(
            f"In the model's plan, {user} {action} buffer {number} ({spec['kind']} {spec['key'][:80]!r}), {problem}. "
            "This is a bug in cinn-ray, so please report it with the model."
        )
