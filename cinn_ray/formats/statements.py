"""What a signature says. Each statement binds all that decides what native code runs, and on which memory.

Buckets, statuses, pins, times and revisions of kernels are left out. They must only choose among a group's signed
binaries, each of which is right for every shape.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple


class Statement(NamedTuple):
    """The digest of a statement, with the name that its signatures are stored under."""

    owner: str  # This is the hash of a group or of a graph, or a launcher's machine.
    subject: str

    @property
    def message(self) -> bytes:
        """What is signed. Its start keeps a signature from meaning anything to another program that takes the key."""
        return b"cinn-ray statement 1\0" + self.subject.encode()


def kernel_statement(
    fusion_hash: str, target: str, os: str, abi: int, binary_hash: str, schedule: Mapping[str, Any], needs_probe: bool
) -> Statement:
    """Say that a binary computes a group on a target. With `needs_probe`, it has never run and may be wrong."""
    return _statement("kernel", fusion_hash, target, os, abi, binary_hash, schedule, needs_probe)


def pass_statement(fusion_hash: str, binary_hash: str) -> Statement:
    """Say that a binary has passed its first check since it was signed. This alone does not make it trusted."""
    return _statement("pass", fusion_hash, binary_hash)


def probe_statement(fusion_hash: str, checksum: str) -> Statement:
    """Say that a probe's buffers and expected results are the group's."""
    return _statement("probe", fusion_hash, checksum)


def plan_statement(graph_hash: str, constants: Mapping[str, str], revision: int, checksum: str) -> Statement:
    """Say that a plan computes a graph with these constants. The revision tells which of its faults are known."""
    return _statement("plan", graph_hash, constants, revision, checksum)


def launcher_statement(machine: str, os: str, abi: int, binary_hash: str) -> Statement:
    return _statement("launcher", machine, os, abi, binary_hash)


def _statement(kind: str, owner: str, *fields: object) -> Statement:
    # In SQLite, whatever altered a text may have left bytes, which then match no signature.
    text = json.dumps([kind, owner, *fields], sort_keys=True, separators=(",", ":"), default=repr)
    return Statement(owner, hashlib.sha256(text.encode()).hexdigest())
