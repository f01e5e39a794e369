"""Reading and checking stored signatures. It is plain SQL, since `load` does it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

from cinn_ray.formats.statements import Statement
from cinn_ray.storage.raw_sql import Reader, has_checks
from cinn_ray.util.keys import TRUSTED_KEYS_VARIABLE, PublicKey, TrustedKeys, is_valid

NO_TRUSTED_KEY = f"no key in ${TRUSTED_KEYS_VARIABLE}"
SIGN_IT = "Add the signer's public key to that variable, or sign with `warm --sign` or `db export --sign`."


class Signature(NamedTuple):
    """A row of the signatures table."""

    owner: str
    subject: str
    signer: PublicKey
    signature: str


class Signatures:
    """Some stored signatures. Each is verified only when its statement is asked about."""

    def __init__(self, rows: Iterable[Signature]) -> None:
        self.rows = list(rows)
        self._by_statement: dict[Statement, list[Signature]] = defaultdict(list)
        for row in self.rows:
            self._by_statement[Statement(row.owner, row.subject)].append(row)

    @classmethod
    def read(cls, reader: Reader, owners: Collection[str]) -> Self:
        if not (owners and has_checks(reader)):
            return cls(())
        query = "SELECT owner, subject, signer, signature FROM signatures WHERE owner IN (?)"
        return cls(map(Signature._make, reader.rows_among(owners, query)))

    def is_signed(self, statement: Statement, keys: TrustedKeys | None) -> bool:
        """Return whether one of these keys has signed the statement, or with None, whether any key has."""
        return any(
            (keys is None or row.signer in keys) and is_valid(row.signer, row.signature, statement.message)
            for row in self._by_statement.get(statement, ())
        )


def is_harmless(schedule: Mapping[str, Any]) -> bool:
    """Return whether a job may generate code from a schedule that no trusted key signed.

    Counts and single words cannot spell code. A library's algorithm is bytes that the library takes unchecked.
    """
    return (
        isinstance(schedule, dict)
        and not schedule.get("algorithm")
        and all(
            value is None or (isinstance(value, int | str) and re.fullmatch(r"\w{0,32}", str(value), re.ASCII))
            for value in schedule.values()
        )
    )
