"""Storing the verdicts of checks, and the probes that unchecked kernels must pass.

A verdict belongs to a binary, so it outlasts the rows that named it.
"""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from cinn_ray.formats.records import Binary, Check
from cinn_ray.formats.statements import pass_statement, probe_statement
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.raw_sql import Reader, batches, has_checks
from cinn_ray.storage.rows import mark_dropped, put
from cinn_ray.storage.schema import checks, kernels, probes
from cinn_ray.storage.serving import read_checks, read_probes
from cinn_ray.storage.signatures import Signatures
from cinn_ray.storage.signing import sign
from cinn_ray.util.keys import TrustedKeys

Checks = Mapping[tuple[str, str], Check]  # The key is the hash of a group and that of a binary.

_PROBES_PER_BATCH = 100
_RANKS = {"uncheckable": 0, "unchecked": 1, "passed": 2, "failed": 3}


def put_checks(connection: sa.Connection, found: Checks, is_fresh: bool = False) -> set[tuple[str, str]]:
    """Store verdicts, drop the kernels that failed, and return the keys of all the groups' failed binaries.

    Of two verdicts on one binary, that of the higher rank stays. Only a fresh pass lifts a failure: without that, one
    fault of a GPU would bar a group's generic kernel for ever.
    """

    def rank(check: Check) -> tuple[int, str]:
        return _RANKS[check.outcome], check.detail

    known = read_checks(Reader.on(connection), {fusion_hash for fusion_hash, _ in found})
    new = []
    for (fusion_hash, binary_hash), check in found.items():
        row = {"fusion_hash": fusion_hash, "binary_hash": binary_hash, **vars(check)}
        old = known.get((fusion_hash, binary_hash))
        if not old:
            new.append(row)
        elif rank(check) > rank(old) or (is_fresh and check.outcome == "passed" and check != old):
            put(connection, checks, row)
        else:
            continue
        known[fusion_hash, binary_hash] = check
        if check.outcome == "failed":
            _drop_kernels(connection, fusion_hash, binary_hash)
    if new:
        connection.execute(sa.insert(checks), new)
    return {key for key, check in known.items() if check.outcome == "failed"}


def _drop_kernels(connection: sa.Connection, fusion_hash: str, binary_hash: str) -> None:
    """Take a binary that failed its check out of all the group's rows that have it."""
    key = {"fusion_hash": fusion_hash, "binary_hash": binary_hash}
    if connection.scalar(sa.select(kernels.c.bucket).filter_by(**key).limit(1)):
        mark_dropped(connection, key)


def save_checks(database: Database, found: Checks) -> None:
    """Store the verdicts of first checks. A job that signs also signs those that are passes."""

    def write(connection: sa.Connection) -> None:
        put_checks(connection, found)
        sign(connection, database, [(pass_statement(*key),) for key in found if found[key].outcome == "passed"])

    database.write(write)


def put_probes(
    connection: sa.Connection, found: Mapping[str, bytes], signatures: Signatures, keys: TrustedKeys | None
) -> None:
    """Store a probe for each group.

    Any of a group's probes will do, so a signed one stays, or else the greatest, whatever the order of merges.
    """

    def rank(fusion_hash: str, probe: bytes) -> tuple[bool, bytes]:
        return signatures.is_signed(probe_statement(fusion_hash, Binary(probe).hash), keys), probe

    known = read_probes(Reader.on(connection), found)
    for fusion_hash, probe in found.items():
        if rank(fusion_hash, probe) > rank(fusion_hash, known.get(fusion_hash, b"")):
            put(connection, probes, {"fusion_hash": fusion_hash, "checksum": Binary(probe).hash, "cases": probe})


@retried
def find_failures(database: Database, hashes: Collection[str]) -> dict[tuple[str, str], str]:
    """Return what was wrong with each binary of these groups that failed a check."""
    with database.querying() as reader:
        return {key: check.detail for key, check in read_checks(reader, hashes).items() if check.outcome == "failed"}


def unprobed_binaries(connection: sa.Connection) -> set[tuple[str, str]]:
    """Return the unchecked binaries, by group and binary, that cannot serve since their probe is lost."""
    reader = Reader.on(connection)
    if not has_checks(reader):
        return set()
    query = sa.select(checks.c.fusion_hash, checks.c.binary_hash).filter_by(outcome="unchecked")
    waiting = {(group, binary) for group, binary in connection.execute(query)}
    parts = batches({group for group, _ in waiting}, _PROBES_PER_BATCH)
    probed = {group for some in parts for group in read_probes(reader, some)}
    return {key for key in waiting if key[0] not in probed}


def sweep_checks(connection: sa.Connection, hashes: Sequence[str]) -> None:
    """Delete what no kernel of these groups needs. A failure stays, since an import could bring its binary back."""
    same_binary = kernels.c.fusion_hash == checks.c.fusion_hash, kernels.c.binary_hash == checks.c.binary_hash
    is_unneeded = checks.c.outcome != "failed", ~sa.exists().where(*same_binary)
    connection.execute(sa.delete(checks).where(checks.c.fusion_hash.in_(hashes), *is_unneeded))
    has_kernels = sa.exists().where(kernels.c.fusion_hash == probes.c.fusion_hash)
    connection.execute(sa.delete(probes).where(probes.c.fusion_hash.in_(hashes), ~has_kernels))
