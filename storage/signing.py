"""Signing stored rows, finding those that no trusted key signed, and keeping signatures with their rows."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from cinn_ray.errors import TrustError
from cinn_ray.formats.records import System
from cinn_ray.formats.statements import (
    Statement,
    kernel_statement,
    launcher_statement,
    pass_statement,
    plan_statement,
    probe_statement,
)
from cinn_ray.formats.versions import DROPPED_ABI
from cinn_ray.storage.connection import Database
from cinn_ray.storage.raw_sql import Reader, has_checks
from cinn_ray.storage.rows import Row, rows_with
from cinn_ray.storage.schema import kernels, plans, probes, runners, signatures
from cinn_ray.storage.selection import hash_batches
from cinn_ray.storage.serving import read_checks
from cinn_ray.storage.signatures import NO_TRUSTED_KEY, SIGN_IT, Signature, Signatures
from cinn_ray.util.keys import SigningKey, TrustedKeys
from cinn_ray.util.units import some_of

_OWNERS_PER_BATCH = 200


class Claim(NamedTuple):
    """What a stored row says, in each form in which it may have been signed."""

    label: str
    forms: tuple[Statement, ...]  # The first is what the database says now.
    is_required: bool = True  # Without a signature, the row cannot be served.


def kernel_forms(row: Row, needs_probe: bool = False) -> tuple[Statement, ...]:
    """Return a kernel row's statement, and then the one with the opposite `needs_probe`."""
    names = row["fusion_hash"], row["target"], System.parse(str(row["system"])).os, row["abi"], row["binary_hash"]
    return tuple(kernel_statement(*names, row["schedule"], each) for each in (needs_probe, not needs_probe))


def launcher_forms(row: Row) -> tuple[Statement, ...]:
    return (launcher_statement(row["machine"], row["system"], row["abi"], row["binary_hash"]),)


def plan_forms(row: Row) -> tuple[Statement, ...]:
    return (plan_statement(row["graph_hash"], row["constants"], row["revision"], row["checksum"]),)


def read_claims(connection: sa.Connection, owners: Collection[str]) -> Iterator[Claim]:
    """Yield the claims of these groups' kernels, verdicts and probes, these graphs' plans, and these launchers."""
    reader, column = Reader.on(connection), kernels.c
    verdicts = {key: check.outcome for key, check in read_checks(reader, owners).items()}
    query = sa.select(*kernels.primary_key, column.abi, column.binary_hash, column.schedule)
    awaiting_probes = set()
    for row in rows_with(connection, query.where(column.abi != DROPPED_ABI), column.fusion_hash, owners):
        group, binary = row["fusion_hash"], row["binary_hash"]
        label, verdict = f"the {row['target']} kernel of group {group[:12]}", verdicts.get((group, binary))
        yield Claim(label, kernel_forms(row, needs_probe=verdict == "unchecked"))
        if verdict == "unchecked":
            awaiting_probes.add(group)
        elif verdict == "passed":
            yield Claim(label, (pass_statement(group, binary),), is_required=False)
    if has_checks(reader):
        query = sa.select(probes.c.fusion_hash, probes.c.checksum)
        for row in rows_with(connection, query, probes.c.fusion_hash, owners):
            group = row["fusion_hash"]
            forms = (probe_statement(group, row["checksum"]),)
            yield Claim(f"the probe of group {group[:12]}", forms, is_required=group in awaiting_probes)
    query = sa.select(*plans.primary_key, plans.c.model, plans.c.constants, plans.c.checksum)
    for row in rows_with(connection, query, plans.c.graph_hash, owners):
        yield Claim(f"the plan of {row['model']}", plan_forms(row))
    for row in rows_with(connection, sa.select(runners), runners.c.machine, owners):
        yield Claim(f"the launcher for {row['machine']}", launcher_forms(row))


def sign(connection: sa.Connection, database: Database, claims: Iterable[tuple[Statement, ...]]) -> None:
    """Have the database's signer, if it has one, sign the first form of each claim.

    What a trusted key has signed in any form is left alone. A job builds on such rows, and they are not its own.
    """
    if database.signer:
        claims, keys = set(claims), database.trusted_keys
        stored = Signatures.read(Reader.on(connection), {forms[0].owner for forms in claims})
        new = (forms[0] for forms in claims if not any(stored.is_signed(form, keys) for form in forms))
        _insert(connection, [_signature(database.signer, statement) for statement in new], stored)


def sign_bundle(bundle: Database, key: SigningKey, keys: TrustedKeys | None) -> None:
    """Sign all the rows of a bundle. Given trusted keys, sign just what they have signed, in the same forms."""

    def write(connection: sa.Connection, owners: list[str]) -> None:
        stored, claims = Signatures.read(Reader.on(connection), owners), read_claims(connection, owners)
        if keys is None:
            chosen = {claim.forms[0] for claim in claims if claim.is_required}
        else:
            chosen = {form for claim in claims for form in claim.forms if stored.is_signed(form, keys)}
        _insert(connection, [_signature(key, statement) for statement in chosen], stored)

    for some in _owner_batches(bundle):
        bundle.write(partial(write, owners=some))


def find_untrusted(connection: sa.Connection, owners: Collection[str], keys: TrustedKeys) -> list[str]:
    """Name these owners' rows that need a signature, and have none by one of the keys."""
    stored = Signatures.read(Reader.on(connection), owners)
    required = (claim for claim in read_claims(connection, owners) if claim.is_required)
    return [claim.label for claim in required if not any(stored.is_signed(form, keys) for form in claim.forms)]


def require_signed(database: Database, keys: TrustedKeys, opening: str) -> None:
    """Raise, with a message that starts with `opening`, unless one of the keys has signed each row of a database."""
    found = (database.read(partial(find_untrusted, owners=some, keys=keys)) for some in _owner_batches(database))
    refuse_untrusted([label for labels in found for label in labels], opening)


def refuse_untrusted(labels: Collection[str], opening: str) -> None:
    if labels:
        raise TrustError(f"{opening}, since {NO_TRUSTED_KEY} signed {some_of(sorted(set(labels)))}. {SIGN_IT}")


def put_signatures(connection: sa.Connection, incoming: Signatures) -> None:
    """Store those of another database's signatures whose rows this one has."""
    if owners := {row.owner for row in incoming.rows}:
        live = _live_statements(connection, owners)
        wanted = [row for row in incoming.rows if (row.owner, row.subject) in live]
        _insert(connection, wanted, Signatures.read(Reader.on(connection), owners))


def stale_signatures(connection: sa.Connection, owners: Collection[str]) -> list[Row]:
    """Return these owners' signatures whose rows are gone or replaced."""
    live = _live_statements(connection, owners)
    stored = Signatures.read(Reader.on(connection), owners).rows
    return [row._asdict() for row in stored if (row.owner, row.subject) not in live]


def _live_statements(connection: sa.Connection, owners: Collection[str]) -> set[Statement]:
    return {form for claim in read_claims(connection, owners) for form in claim.forms}


def _signature(key: SigningKey, statement: Statement) -> Signature:
    return Signature(*statement, key.public, key.sign(statement.message).hex())


def _insert(connection: sa.Connection, rows: Iterable[Signature], stored: Signatures) -> None:
    if new := sorted(set(rows).difference(stored.rows)):
        connection.execute(sa.insert(signatures), [row._asdict() for row in new])


def _owner_batches(database: Database) -> Iterator[list[str]]:
    for table in (plans, runners, kernels):
        yield from hash_batches(database, table, rows=_OWNERS_PER_BATCH)
