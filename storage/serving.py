"""Reading all that `load` needs: plans, kernels and the launcher. It is plain SQL, so it needs no SQLAlchemy.

Whatever runs stored code reads it here, so this is where what no trusted key signed is held back.
"""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from cinn_ray.backends.cpu.libc import why_unloadable
from cinn_ray.backends.cpu.target import SYSTEM
from cinn_ray.formats.plan import Plan
from cinn_ray.formats.records import Binary, Check, Status, StoredKernel, System, Timing
from cinn_ray.formats.statements import (
    kernel_statement,
    launcher_statement,
    pass_statement,
    plan_statement,
    probe_statement,
)
from cinn_ray.formats.versions import (
    DROPPED_ABI,
    KERNEL_ABIS,
    LAUNCHER_ABIS,
    PLAN_FORMAT,
    PLAN_FORMATS,
    RELEASED_REVISION,
    REVISION,
)
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.raw_sql import Reader, digest, has_checks
from cinn_ray.storage.signatures import Signatures, is_harmless
from cinn_ray.util.keys import TrustedKeys


class ModelKey(NamedTuple):
    """What identifies a stored model: the hashes of its graph, and of the constants that planning read."""

    graph_hash: str
    constants_hash: str


class _KernelRow(NamedTuple):
    """The columns that serving reads of a kernel and its group."""

    fusion_hash: str
    target: str
    bucket: str
    revision: int
    system: str
    abi: int
    status: Status
    schedule: str
    binary_hash: str
    trial_budget: int
    pinned: int
    time_us: float | None
    default_time_us: float
    points: str
    threads: int
    device: str
    summary: str | None

    @property
    def timing(self) -> Timing | None:
        if not self.time_us:
            return None
        points = tuple(map(tuple, json.loads(self.points)))
        return Timing(self.time_us, self.default_time_us, points, self.threads, self.device)


# JSON is read as text, since only PostgreSQL's driver would decode it.
_KERNEL_COLUMNS = ", ".join(
    f"CAST({name} AS TEXT)" if name in ("schedule", "points") else name for name in _KernelRow._fields
)


@dataclass(frozen=True)
class PlanEntry:
    """A plan with what it is stored under."""

    model: str  # This is the name of the model's file.
    graph_hash: str
    constants: Mapping[str, str]  # It holds the digest of each weight that planning read.
    plan: Plan  # One of an earlier format runs only after `upgrade_plan`.
    revision: int = REVISION
    format: int = PLAN_FORMAT

    @cached_property
    def key(self) -> ModelKey:
        return key_of(self.graph_hash, self.constants)

    @property
    def text(self) -> str:
        """The plan as it is stored."""
        return json.dumps(self.plan, separators=(",", ":"))


def key_of(graph_hash: str, constants: Mapping[str, str]) -> ModelKey:
    return ModelKey(graph_hash, digest(json.dumps(constants, sort_keys=True)))


def find_plans(
    database: Database, graph_hash: str, digest_of: Callable[[str], str], untrusted: bool = False
) -> list[PlanEntry]:
    """Return the intact plans of this graph whose constants match `digest_of`, newest first.

    With `untrusted`, return in their place those that no trusted key signed, which must not run.
    """
    entries = _read_plans(database, "graph_hash = ?", graph_hash, untrusted=untrusted)
    found = [each for each in entries if all(digest_of(name) == value for name, value in each.constants.items())]
    # A plan that was made for more of the model's traits, such as its weights' type, is the faster one.
    return sorted(found, key=lambda each: (-each.revision, -len(each.constants)))


def plans_of_graph(database: Database, graph_hash: str) -> list[PlanEntry]:
    """Return the intact plans of this graph, whatever their constants, newest first."""
    return _read_plans(database, "graph_hash = ?", graph_hash)


def plans_of(database: Database, key: ModelKey) -> list[PlanEntry]:
    """Return a stored model's intact plans, newest first."""
    return _read_plans(database, "graph_hash = ? AND constants_hash = ?", *key)


@retried
def _read_plans(database: Database, condition: str, *values: str, untrusted: bool = False) -> list[PlanEntry]:
    """Return the intact and trusted plans in a known format that meet an SQL condition, newest first."""
    keys = database.check_trust()
    if not database.exists() or (untrusted and keys is None):
        return []
    query = (
        "SELECT model, graph_hash, CAST(constants AS TEXT), plan, checksum, revision, format FROM plans "
        f"WHERE {condition} AND format IN (?) ORDER BY revision DESC"
    )
    with database.querying() as reader:
        rows = reader.rows(query, *values, [*PLAN_FORMATS])
        signatures, found = Signatures.read(reader, {row[1] for row in rows} if keys else ()), []
        for model, graph_hash, constants_text, plan, checksum, revision, plan_format in rows:
            if digest(plan) == checksum:
                constants = json.loads(constants_text)
                statement = plan_statement(graph_hash, constants, revision, checksum)
                if (keys is None or signatures.is_signed(statement, keys)) != untrusted:
                    found.append(PlanEntry(model, graph_hash, constants, json.loads(plan), revision, plan_format))
        return found


@retried
def read_records(database: Database, hashes: set[str]) -> dict[str, tuple[str, str]]:
    """Return the record and the summary of each of these groups that is stored intact."""
    if not database.exists():
        return {}
    query = "SELECT fusion_hash, record, summary FROM fusion_groups WHERE fusion_hash IN (?)"
    with database.querying() as reader:
        rows = reader.rows_among(hashes, query)
    return {name: (record, summary) for name, record, summary in rows if digest(record) == name}


@retried
def find_kernels(
    database: Database, hashes: Collection[str], targets: Collection[str], sources: bool = False
) -> list[StoredKernel]:
    """Return every row of these groups that can run on one of the targets, or could until it was damaged.

    A row that no trusted key signed comes without its binary, as if a repair had dropped that.
    """
    keys = database.check_trust()
    if not database.exists():
        return []
    with database.querying() as reader:
        return read_kernels(reader, hashes, targets, keys, sources)


def digest_of_kernels(database: Database, hashes: Collection[str], targets: Collection[str]) -> str:
    """Return a digest that changes whenever `find_kernels` may give something else. It reads no binary."""
    keys = database.check_trust()
    if not database.exists():
        return ""
    columns = "fusion_hash, target, bucket, revision, system, abi, status, binary_hash, pinned, trial_budget, time_us"
    with database.querying() as reader:
        query = f"SELECT {columns}, CAST(schedule AS TEXT) FROM kernels WHERE fusion_hash IN (?) AND target IN (?)"
        rows = sorted(map(tuple, reader.rows_among(hashes, query, [*targets])))
        signed = sorted(row for row in Signatures.read(reader, hashes).rows if row.signer in keys) if keys else None
    return digest(repr((rows, signed)))


def read_kernels(
    reader: Reader, hashes: Collection[str], targets: Collection[str], keys: TrustedKeys | None, sources: bool = False
) -> list[StoredKernel]:
    """Do what `find_kernels` does, inside a transaction that is already open."""
    query = (
        f"SELECT {_KERNEL_COLUMNS} FROM kernels LEFT JOIN fusion_groups USING (fusion_hash) "
        "WHERE fusion_hash IN (?) AND target IN (?) AND system LIKE ? AND abi IN (?)"
    )
    values = [*targets], System.like_pattern(SYSTEM), [*KERNEL_ABIS, DROPPED_ABI]
    rows = list(map(_KernelRow._make, reader.rows_among(hashes, query, *values)))
    binaries = intact_binaries(reader, {row.binary_hash for row in rows if row.abi in KERNEL_ABIS}, sources)
    checks = read_checks(reader, {row.fusion_hash for row in rows})
    unchecked = {key for key, check in checks.items() if check.outcome == "unchecked"}
    if keys is None:
        untrusted, probes = set[_KernelRow](), read_probes(reader, {fusion_hash for fusion_hash, _ in unchecked})
    else:
        untrusted, unchecked, probes = _check_signatures(reader, rows, keys)
    found = []
    for row in rows:
        schedule = json.loads(row.schedule)
        if row in untrusted and not is_harmless(schedule):
            continue
        needs_probe = (row.fusion_hash, row.binary_hash) in unchecked
        # Without its probe an unchecked kernel can never be served, so it counts as dropped and is built again.
        is_dropped = row.abi == DROPPED_ABI or row in untrusted or (needs_probe and row.fusion_hash not in probes)
        is_unrecorded = row.revision <= RELEASED_REVISION and (row.fusion_hash, row.binary_hash) not in checks
        binary = None if is_dropped else binaries.get(row.binary_hash)
        found.append(
            StoredKernel(
                bucket=row.bucket,
                status=row.status,
                schedule=schedule,
                binary=binary or Binary(b""),
                timing=row.timing,
                trial_budget=row.trial_budget,
                fusion_hash=row.fusion_hash,
                target=row.target,
                revision=row.revision,
                hardware=System.parse(row.system).hardware,
                is_pinned=bool(row.pinned),
                is_intact=binary is not None,
                is_dropped=is_dropped,
                is_untrusted=row in untrusted and row.abi != DROPPED_ABI,
                is_unchecked=needs_probe or (is_unrecorded and not row.trial_budget),
                probe=probes[row.fusion_hash] if binary and needs_probe else b"",
                ops=row.summary or "",
            )
        )
    return found


def _check_signatures(
    reader: Reader, rows: Collection[_KernelRow], keys: TrustedKeys
) -> tuple[set[_KernelRow], set[tuple[str, str]], dict[str, bytes]]:
    """Return the rows that none of the keys signed, the binaries that need a probe, and their signed probes.

    The signatures say which binaries need one, since anyone who can write could change a verdict.
    """
    signatures = Signatures.read(reader, {row.fusion_hash for row in rows})
    untrusted, unchecked = set(), set()
    for row in rows:
        key = row.fusion_hash, row.binary_hash
        names = row.fusion_hash, row.target, System.parse(row.system).os, row.abi, row.binary_hash
        statement = partial(kernel_statement, *names, json.loads(row.schedule))
        if signatures.is_signed(statement(needs_probe=False), keys):
            continue
        if not signatures.is_signed(statement(needs_probe=True), keys):
            untrusted.add(row)
        elif not signatures.is_signed(pass_statement(*key), keys):
            unchecked.add(key)
    probes = {
        group: probe
        for group, probe in read_probes(reader, {group for group, _ in unchecked}).items()
        if signatures.is_signed(probe_statement(group, Binary(probe).hash), keys)
    }
    return untrusted, unchecked, probes


def read_checks(reader: Reader, hashes: Collection[str]) -> dict[tuple[str, str], Check]:
    """Return the verdicts on these groups' binaries, by the hashes of the group and the binary."""
    if not (hashes and has_checks(reader)):
        return {}
    query = "SELECT fusion_hash, binary_hash, outcome, detail FROM checks WHERE fusion_hash IN (?)"
    return {
        (group, binary): Check(outcome, detail) for group, binary, outcome, detail in reader.rows_among(hashes, query)
    }


def read_probes(reader: Reader, hashes: Collection[str]) -> dict[str, bytes]:
    """Return the probe of each of these groups that has an intact one."""
    cases = "cases" if reader.is_server else "CAST(cases AS BLOB)"
    rows = reader.rows_among(hashes, f"SELECT fusion_hash, checksum, {cases} FROM probes WHERE fusion_hash IN (?)")
    return {name: probe for name, checksum, probe in rows if Binary(probe).hash == checksum}


def intact_binaries(reader: Reader, hashes: Collection[str], sources: bool = False) -> dict[str, Binary]:
    """Return those of these binaries that are stored and still have their checksum, by hash."""
    code = "code" if reader.is_server else "CAST(code AS BLOB)"  # Whatever altered a binary may have left text.
    source = "source" if sources else "''"
    rows = reader.rows_among(hashes, f"SELECT hash, {code}, {source} FROM binaries WHERE hash IN (?)")
    found = ((name, Binary(data, text)) for name, data, text in rows)
    return {name: binary for name, binary in found if binary.hash == name}


@retried
def stored_targets(database: Database, hashes: Collection[str]) -> set[str]:
    """Return the targets for which any of these groups has a kernel."""
    with database.querying() as reader:
        return {
            it for (it,) in reader.rows_among(hashes, "SELECT DISTINCT target FROM kernels WHERE fusion_hash IN (?)")
        }


@retried
def launcher_names(database: Database) -> set[str]:
    """Return the machines for which a launcher is stored."""
    with database.querying() as reader:
        return {name for (name,) in reader.rows("SELECT DISTINCT machine FROM runners")}


@retried
def find_launcher(database: Database, machine: str, abis: Collection[int] = LAUNCHER_ABIS) -> bytes | None:
    """Return the code of the newest intact and trusted launcher that this machine's C library can load, if any."""
    keys = database.check_trust()
    if not database.exists():
        return None
    with database.querying() as reader:
        hashes = [name for name, is_trusted in _read_launchers(reader, machine, abis, keys) if is_trusted]
        codes = intact_binaries(reader, hashes)
    intact = (codes[each].code for each in hashes if each in codes)
    return next((code for code in intact if not why_unloadable(code)), None)


@retried
def has_only_untrusted_launchers(database: Database, machine: str) -> bool:
    keys = database.check_trust()
    if keys is None or not database.exists():
        return False
    with database.querying() as reader:
        return {is_trusted for _, is_trusted in _read_launchers(reader, machine, LAUNCHER_ABIS, keys)} == {False}


def _read_launchers(
    reader: Reader, machine: str, abis: Collection[int], keys: TrustedKeys | None
) -> list[tuple[str, bool]]:
    """Return the hash of each of a machine's launchers, newest first, and whether it is trusted."""
    query = "SELECT binary_hash, abi FROM runners WHERE machine = ? AND system = ? AND abi IN (?)"
    signatures = Signatures.read(reader, [machine] if keys else ())
    return [
        (name, keys is None or signatures.is_signed(launcher_statement(machine, SYSTEM, abi, name), keys))
        for name, abi in reader.rows(f"{query} ORDER BY revision DESC", machine, SYSTEM, [*abis])
    ]
