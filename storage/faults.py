"""A database driver's error, in terms that hold for both databases."""

from dataclasses import dataclass

from cinn_ray.errors import ConnectionLostError, DatabaseError, ReadOnlyError


@dataclass(frozen=True)
class Fault:
    text: str
    may_be_full: bool
    is_read_only: bool
    is_lost: bool = False

    def explain(self, problem: str) -> DatabaseError:
        cause = self.text.partition("\n")[0].rstrip(".")
        message = f"{problem}: {cause}."
        if self.may_be_full:
            message += " Its disk may be full. What was stored is safe: make room, and run this again."
        return (ReadOnlyError if self.is_read_only else ConnectionLostError if self.is_lost else DatabaseError)(message)
