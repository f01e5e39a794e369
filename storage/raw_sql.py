"""Running queries in plain SQL that both databases accept.

Importing SQLAlchemy takes longer than all else that a server does before its first answer, so serving from a file goes
without it.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cinn_ray.formats.versions import KNOWN_VERSIONS, VERSION_TABLE

if TYPE_CHECKING:
    import sqlalchemy as sa

_HASHES_PER_QUERY = 500


@dataclass(frozen=True)
class Reader:
    """A connection inside one transaction, which takes queries with ? for their values."""

    execute: Callable[[str, tuple[object, ...]], Iterable[Sequence[Any]]]
    is_server: bool

    @classmethod
    def on(cls, connection: "sa.Connection") -> "Reader":
        return cls(connection.exec_driver_sql, connection.dialect.name != "sqlite")

    def rows(self, query: str, *values: object) -> list[Sequence[Any]]:
        """Run a query, in which each ? stands for one of the values, or for all the items of a list."""
        return list(self.run(query, *values))

    def run(self, query: str, *values: object) -> Iterable[Sequence[Any]]:
        """Do what `rows` does for a statement that may return none."""
        mark = "%s" if self.is_server else "?"
        lists = [value if isinstance(value, list) else [value] for value in values]
        marks = (", ".join([mark] * len(each)) or "NULL" for each in lists)
        text = query.replace("?", "{}").format(*marks)
        return self.execute(text, tuple(value for each in lists for value in each))

    def rows_among(self, hashes: Collection[str], query: str, *values: object) -> list[Sequence[Any]]:
        """Run a query whose first ? stands for the hashes, once for each batch of them."""
        return [row for some in batches(hashes) for row in self.rows(query, some, *values)]


def has_checks(reader: Reader) -> bool:
    """Return whether the schema has the tables that came after release 0.1.0, such as checks.

    It is asked in each transaction, since another process may have migrated the database.
    """
    version: str = reader.rows(f"SELECT version_num FROM {VERSION_TABLE}")[0][0]
    return version != KNOWN_VERSIONS[0]


def storable(text: str) -> str:
    """Escape what cannot be stored. PostgreSQL holds no NUL, and neither database a lone surrogate."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def digest(text: str) -> str:
    """Return the SHA-256 of a text, which is a record's hash and a plan's checksum."""
    return hashlib.sha256(str(text).encode()).hexdigest()  # In SQLite, whatever altered a text may have left bytes.


def batches(hashes: Collection[str], size: int = _HASHES_PER_QUERY) -> Iterator[list[str]]:
    """Split hashes into sorted lists that are short enough for one IN."""
    ordered = sorted(hashes)
    return (ordered[start : start + size] for start in range(0, len(ordered), size))
