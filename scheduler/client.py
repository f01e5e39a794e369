"""Running tasks on Ray from a process that never imports it.

Searches run in child processes, each of which owns whole nodes. Results come back one by one, so the caller can commit
each as it ends.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from selectors import EVENT_READ, DefaultSelector
from typing import NamedTuple

from cinn_ray.backends.cpu.target import available_threads
from cinn_ray.formats.jobs import Progress
from cinn_ray.scheduler.messages import Finished, JobState, Setup, Share, Status, Survey
from cinn_ray.scheduler.nodes import deal, process_count, split_workers
from cinn_ray.scheduler.placement import Resources
from cinn_ray.scheduler.process import SearchProcess
from cinn_ray.tuning.task import Task, TaskResult


class _Sent(NamedTuple):
    """A task in flight, with the caller's number for it."""

    number: int
    task: Task
    time: float  # It was first sent at this time.monotonic().
    failed_in: frozenset[SearchProcess] = frozenset()  # These had no workers for it.


class RayJob:
    """The parent's handle on its search processes. Ray starts when first needed, and stops at the end of the `with`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._cleanup = ExitStack()
        self._processes: list[SearchProcess] = []
        self._survey: Survey | None = None
        self._owners: dict[str, int] = {}  # Each node has the number of its process here.
        # A task that goes to another process gets a new ticket, so that only one result of it counts.
        self._tickets = count()
        self._tasks: dict[int, _Sent] = {}

    def __enter__(self) -> "RayJob":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:  # All stop at the same time.
            process.connection.close()
        self._cleanup.close()

    @property
    def capacity(self) -> int:
        """The number of tasks that are worth having in flight. It follows the cluster's size."""
        return sum(status.capacity for status in self._statuses if status.builders) or 2

    @property
    def process_count(self) -> int:
        """The number of search processes that have builders."""
        return sum(1 for status in self._statuses if status.builders)

    @property
    def _statuses(self) -> list[Status]:
        return [process.status for process in self._processes if process.status]

    def begin(self) -> None:
        """Spawn the first child without waiting for it, so that Ray starts while the caller does other work."""
        if not self._processes:
            self._selector = self._cleanup.enter_context(DefaultSelector())
            self._spawn()

    def start(self) -> Resources:
        """Return the runners' hardware, once it is all that the job asks for or the time to wait is over."""
        self.begin()
        while self._survey is None:
            self._on_message(self._processes[0], self._processes[0].read())
        return self._survey.resources

    def send(self, number: int, task: Task) -> None:
        """Give a task to the least busy process that has workers for it. If none has, the first waits for some."""
        sent = _Sent(number, task, time.monotonic())
        self._assign(sent, self._least_busy(sent) or self._processes[0])

    def publish(self, progress: Progress) -> None:
        """Set the job's metrics, which a cluster's node exports."""
        builders = sum(status.builders for status in self._statuses)
        state = JobState(progress, builders, sum(status.waiting_calls for status in self._statuses))
        self._processes[0].send(state)

    def receive(self, seconds: float) -> list[tuple[int, float | TaskResult]]:
        """Return tasks' numbers, each with the share that is done or with its result. Wait so long for the first."""
        found = []
        while ready := self._selector.select(seconds):
            seconds = 0
            for key, _ in ready:
                found += self._on_message(key.data, key.data.read())
        return found

    def _spawn(self) -> None:
        process = SearchProcess(self.setup, not self._processes, self._cleanup)
        self._processes.append(process)
        self._selector.register(process, EVENT_READ, process)

    def _least_busy(self, sent: _Sent) -> SearchProcess | None:
        """Return the process with the most room among those that have workers for a task, if any has."""
        loads = {
            process: len(process.tickets) / process.status.capacity
            for process in self._processes
            if process.status and process.status.can_search(sent.task.device) and process not in sent.failed_in
        }
        return min(loads, key=loads.__getitem__, default=None)

    def _assign(self, sent: _Sent, process: SearchProcess) -> None:
        ticket = next(self._tickets)
        self._tasks[ticket] = sent
        process.tickets.add(ticket)
        seconds = max(sent.task.seconds - (time.monotonic() - sent.time), 0)  # Moving gives a task no more time.
        process.send((ticket, replace(sent.task, seconds=seconds)))

    def _on_message(
        self, process: SearchProcess, message: Survey | Status | Finished
    ) -> list[tuple[int, float | TaskResult]]:
        """Act on a child's message, and return what it says of tasks."""
        if isinstance(message, Survey):
            self._survey = message
            self._deal_nodes()
            return []
        if isinstance(message, Finished):
            return self._on_finished(process, message)
        before, process.status = process.status, message
        if before is None:
            self._deal_nodes()
        elif (before.builders, before.runners, before.starved) != (message.builders, message.runners, message.starved):
            self._move_stranded_tasks()
        return [(self._tasks[ticket].number, share) for ticket, share in message.done.items() if ticket in self._tasks]

    def _on_finished(self, process: SearchProcess, message: Finished) -> list[tuple[int, float | TaskResult]]:
        if message.ticket not in self._tasks:  # It has moved to another process.
            return []
        process.tickets.remove(message.ticket)
        sent = self._tasks.pop(message.ticket)
        if message.lacked_workers:
            sent = sent._replace(failed_in=sent.failed_in | {process})
            if other := self._least_busy(sent):
                self._assign(sent, other)
                return []
        return [(sent.number, message.result)]

    def _deal_nodes(self) -> None:
        """Start the processes that the cluster calls for, and divide its nodes among those that have joined it."""
        if self._survey is None:
            return
        nodes, setup = self._survey.nodes, self.setup
        wanted = process_count(nodes, setup.workers, setup.search_processes, available_threads())
        while len(self._processes) < wanted:
            self._spawn()
        if len(self._processes) == 1:  # It owns all nodes without being told.
            return
        joined = next((number for number, each in enumerate(self._processes[:wanted]) if not each.status), wanted)
        self._owners = deal(nodes, joined, self._owners)
        owned = [[node for node in nodes if self._owners[node.id] == number] for number in range(len(self._processes))]
        limits = split_workers(setup.workers, [sum(node.builders for node in some) for some in owned])
        for process, some, limit in zip(self._processes, owned, limits, strict=True):
            share = Share(frozenset(node.id for node in some), limit)
            if process.status and share != process.share:
                process.share = share
                process.send(share)

    def _move_stranded_tasks(self) -> None:
        """Begin anew elsewhere each task whose process has lost the workers for it, if another has some."""
        for process in self._processes:
            for ticket in list(process.tickets):
                sent = self._tasks[ticket]
                is_stranded = process.status and not process.status.can_search(sent.task.device)
                if is_stranded and (other := self._least_busy(sent)):
                    process.tickets.remove(ticket)
                    self._assign(self._tasks.pop(ticket), other)
