"""Storing what a job has built and timed, and reading it back for later searches. Each write is one transaction."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import sqlalchemy as sa

from cinn_ray.backends.cpu.features import features_needed
from cinn_ray.backends.cpu.target import SYSTEM
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.formats.records import Binary, Check, Hardware, KernelRecord, System, Timing, Trial
from cinn_ray.formats.statements import probe_statement
from cinn_ray.formats.versions import KERNEL_ABI, LAUNCHER_ABI, REVISION
from cinn_ray.storage import schema
from cinn_ray.storage.checks import put_checks, put_probes
from cinn_ray.storage.connection import Database, retried
from cinn_ray.storage.raw_sql import Reader, digest
from cinn_ray.storage.rows import Row, delete_unused_binaries, put, put_binary, put_rows
from cinn_ray.storage.serving import read_kernels
from cinn_ray.storage.signatures import Signatures, is_harmless
from cinn_ray.storage.signing import kernel_forms, launcher_forms, sign
from cinn_ray.util.keys import TrustedKeys

_MAX_SIMILAR_GROUPS, _MAX_SIMILAR_ROWS = 32, 400


def _has_owner(table: sa.Table) -> list[sa.ColumnElement[bool]]:
    return [table.c[name] == sa.bindparam(name) for name in ("fusion_hash", "target", "revision")]


# These run for every group, and building a statement takes several times as long as running it.
_COUNT_TRIALS = sa.select(sa.func.count()).where(*_has_owner(schema.trials))
_KERNEL_KEYS = sa.select(*schema.kernels.primary_key).where(*_has_owner(schema.kernels))


class GroupResult(NamedTuple):
    """A group's record, with what has been built, timed and checked of it for one target."""

    record: str
    summary: str
    target: str
    kernels: Sequence[KernelRecord]
    trials: Sequence[Trial] = ()
    hardware: str = ""
    checks: Mapping[str, Check] = {}  # The keys are the hashes of binaries.
    probe: bytes = b""


def save_groups(database: Database, results: Sequence[GroupResult], job: str | None = None) -> None:
    """Store the results together, since a commit waits for the disk.

    Nothing replaces an intact kernel that is pinned, and no untuned kernel replaces one that was tuned. Each kind of
    hardware has rows of its own for what it tuned, which take the place of untuned rows for any hardware. Rows with
    optional instructions and rows without them never displace each other.
    """
    trials_at_first: dict[int, int] = {}  # The first attempt found so many stored trials before each result.

    def write(connection: sa.Connection) -> None:
        for number, result in enumerate(results):
            owner = {"fusion_hash": digest(result.record), "target": result.target, "revision": REVISION}
            _put_group(connection, database, owner, result, job)
            if result.trials:
                stored = connection.scalar(_COUNT_TRIALS, owner) or 0
                # With that many more, an earlier attempt has committed, and only its answer was lost.
                if stored < trials_at_first.setdefault(number, stored) + len(result.trials):
                    where = owner | {"hardware": result.hardware}
                    connection.execute(sa.insert(schema.trials), [where | vars(trial) for trial in result.trials])

    database.write(write)


@retried
def similar_winners(database: Database, summary: str, fusion_hash: str, target: str) -> dict[str, dict[str, Any]]:
    """Return, for each bucket, the schedule that gained most among some other groups with the same ops."""
    if not database.exists():
        return {}
    table, name, text = schema.kernels, schema.groups.c.fusion_hash, schema.groups.c.summary
    start = summary.partition(" -> ")[0] + " -> "
    # Each database uses the index for only one of these forms. "!" follows the space that ends `start`.
    same_ops = text.startswith(start, autoescape=True) if database.is_server else text.between(start, start[:-1] + "!")
    is_winner = (table.c.target == target, table.c.status == "tuned", table.c.revision <= REVISION)
    # A join would make PostgreSQL read every kernel while its statistics are stale, as in a job's first minutes.
    a_winner = sa.select(table.c.bucket).where(table.c.fusion_hash == name, *is_winner).limit(1).scalar_subquery()
    others = sa.select(name).where(same_ops, name != fusion_hash, a_winner.is_not(None)).limit(_MAX_SIMILAR_GROUPS)
    schedule = sa.cast(table.c.schedule, sa.Text).label("schedule")  # Only the few that are chosen are worth parsing.
    query = sa.select(table.c.bucket, schedule, table.c.time_us, table.c.default_time_us).limit(_MAX_SIMILAR_ROWS)
    with database.reading() as connection:
        hashes = connection.scalars(others).all()
        rows = connection.execute(query.where(table.c.fusion_hash.in_(hashes), *is_winner)).all() if hashes else []
    winners: dict[str, dict[str, Any]] = {}
    for row in sorted(rows, key=lambda row: -row.default_time_us / row.time_us if row.time_us else 0):
        if row.bucket not in winners and (database.trusted_keys is None or is_harmless(json.loads(row.schedule))):
            winners[row.bucket] = json.loads(row.schedule)
    return winners


@retried
def find_trials(database: Database, fusion_hash: str, target: str, hardware: str) -> list[Trial]:
    """Return the trials that this revision made of a group on this target and hardware."""
    table = schema.trials
    columns = (table.c[name] for name in Trial.__dataclass_fields__)
    query = sa.select(*columns).filter_by(fusion_hash=fusion_hash, target=target, revision=REVISION)
    with database.reading() as connection:
        trials = [Trial(*row) for row in connection.execute(query.where(table.c.hardware == hardware))]
    return trials if database.trusted_keys is None else [trial for trial in trials if is_harmless(trial.schedule)]


@retried
def save_launcher(database: Database, machine: str, code: bytes) -> None:
    binary = Binary(code)
    row = {"machine": machine, "system": SYSTEM, "revision": REVISION, "abi": LAUNCHER_ABI, "binary_hash": binary.hash}
    with database.writing() as connection:
        put_binary(connection, binary)
        put(connection, schema.runners, row)
        sign(connection, database, [launcher_forms(row)])


def _put_group(connection: sa.Connection, database: Database, owner: Row, result: GroupResult, job: str | None) -> None:
    """Write and sign all of a result but its trials."""
    fusion_hash, keys = owner["fusion_hash"], database.trusted_keys
    put(connection, schema.groups, {"fusion_hash": fusion_hash, "record": result.record, "summary": result.summary})
    verdicts = {(fusion_hash, name): check for name, check in result.checks.items()}
    failed = put_checks(connection, verdicts, is_fresh=True)
    if result.probe:
        sign(connection, database, [(probe_statement(fusion_hash, Binary(result.probe).hash),)])
        signatures = Signatures.read(Reader.on(connection), [fusion_hash])
        put_probes(connection, {fusion_hash: result.probe}, signatures, keys)
    sound = [kernel for kernel in result.kernels if (fusion_hash, kernel.binary.hash) not in failed]
    written = _put_kernels(connection, owner, sound, result.hardware, job, keys)
    unchecked = {name for name, check in result.checks.items() if check.outcome == "unchecked"}
    sign(connection, database, (kernel_forms(row, row["binary_hash"] in unchecked) for row in written))


def _put_kernels(
    connection: sa.Connection,
    owner: Row,
    kernels: Sequence[KernelRecord],
    hardware: str,
    job: str | None,
    keys: TrustedKeys | None,
) -> list[Row]:
    """Write and return the rows that `save_groups` allows. Delete the damaged and untuned rows that they replace."""
    new_rows = []
    table, builders, replaced = schema.kernels, dict[Binary, Row](), set[str]()
    stored = read_kernels(Reader.on(connection), [owner["fusion_hash"]], [owner["target"]], keys)
    made_on = Hardware.parse(hardware)
    for kernel in kernels:
        needs = features_needed(kernel.binary.code)
        if kernel.trial_budget and kernel.bucket != GENERIC:
            key_hardware = made_on
        else:
            key_hardware = Hardware(features=made_on.features | needs if needs else needs)
        kernel_hardware, is_for_any = str(key_hardware), key_hardware.is_any_model
        rows = [row for row in stored if row.bucket == kernel.bucket]
        current = [row for row in rows if row.revision == REVISION and row.is_intact]
        is_frozen = any(row.is_pinned and row.hardware == kernel_hardware for row in current)
        was_tuned = any(
            row.hardware == kernel_hardware or (is_for_any and _covers(row, row.made_on, kernel, key_hardware))
            for row in current
            if not row.is_placeholder and features_needed(row.binary.code) <= made_on.features
        )
        # A pinned row that was damaged hands its pin to what is rebuilt from it.
        takes_pin = any(row.is_pinned and not row.is_intact and row.schedule == kernel.schedule for row in rows)
        if is_frozen or (kernel.is_placeholder and was_tuned and not takes_pin):
            continue
        timing = asdict(kernel.timing) if kernel.timing else dict.fromkeys(Timing.__dataclass_fields__)
        fields: Row = {"abi": KERNEL_ABI, "status": kernel.status, "schedule": kernel.schedule}
        fields |= {"binary_hash": kernel.binary.hash, "trial_budget": kernel.trial_budget, "pinned": takes_pin}
        if kernel.binary not in builders:
            builders[kernel.binary] = _builder_of(connection, kernel.binary)
            put_binary(connection, kernel.binary)
        fields |= {"job": job} | builders[kernel.binary]
        for row in rows:
            # A damaged row goes whatever its revision, or it would be complained of for ever.
            is_damaged = not row.is_intact and (row.made_on.is_within(made_on) or row.hardware == kernel_hardware)
            is_replaceable = row in current and row.is_placeholder and not row.is_pinned
            is_outdone = (
                is_replaceable
                and not is_for_any
                and row.made_on.is_any_model
                and _covers(kernel, key_hardware, row, row.made_on)
            )
            if is_damaged or is_outdone:
                key = {"bucket": row.bucket, "revision": row.revision, "system": _system(row.hardware)}
                replaced.update(connection.scalars(sa.select(table.c.binary_hash).filter_by(**owner | key)))
                connection.execute(sa.delete(table).filter_by(**owner | key))
        new_rows.append(owner | {"bucket": kernel.bucket, "system": _system(kernel_hardware)} | fields | timing)
    put_rows(connection, table, new_rows, stored_keys=set(map(tuple, connection.execute(_KERNEL_KEYS, owner))))
    delete_unused_binaries(connection, replaced)  # A damaged one would go on failing `db verify`.
    return new_rows


def _builder_of(connection: sa.Connection, binary: Binary) -> Row:
    """Return the host and the compiler that made a binary. For one that was stored before, its other rows say."""
    if binary.compiler:
        return {"host": binary.host, "compiler": binary.compiler}
    query = sa.select(schema.kernels.c.host, schema.kernels.c.compiler).filter_by(binary_hash=binary.hash)
    earlier = connection.execute(query.limit(1)).first()
    return earlier._asdict() if earlier else {"host": None, "compiler": None}


def _covers(kernel: KernelRecord, made_on: Hardware, other: KernelRecord, other_made_on: Hardware) -> bool:
    """Return whether a kernel runs wherever another does, and was chosen among all the instructions that that was."""
    runs_there = features_needed(kernel.binary.code) <= features_needed(other.binary.code)
    return runs_there and made_on.features >= other_made_on.features


def _system(hardware: str) -> str:
    """Return the `system` column of a row that is built on this OS for this hardware."""
    return str(System(SYSTEM, hardware))
