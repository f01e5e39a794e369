"""The errors that cinn-ray raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

from cinn_ray.errors.quoting import escape_message, with_margin


class CinnRayError(Exception):
    """The base of every error that cinn-ray raises on purpose. The command line exits with its `exit_code`."""

    exit_code = 2

    def __str__(self) -> str:
        """Escape the message, since the names in it come from models and files, and must not forge a line in a log."""
        return escape_message(super().__str__())


class UsageError(CinnRayError):
    """An argument, option or job file is wrong."""


class ModelError(CinnRayError):
    """A model cannot be read, or uses something that cinn-ray cannot compile."""


class UnsupportedError(ModelError):
    """An op is valid, but in a form that cinn-ray does not compile."""


class InputError(CinnRayError):
    """The arrays given to a model do not fit it."""


class CheckError(InputError, RuntimeError):
    """A call's data fail one of the model's checks. Code written for PyTorch catches this as a RuntimeError."""


class OutOfBoundsError(CheckError, IndexError):
    """An index in a call's data lies outside its axis."""


class DatabaseError(CinnRayError):
    """The kernel database cannot be opened, read or written."""


class ConnectionLostError(DatabaseError):
    """The server is out of reach. A later attempt may succeed."""


class ReadOnlyError(DatabaseError):
    """The database may not be written, by this user or at all."""


class PruningError(DatabaseError):
    """Pruning failed after it had removed something. `removed` is what it would have returned."""

    def __init__(self, message: str, removed: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.removed = removed or {}


class TrustError(CinnRayError):
    """Stored code is refused: no trusted key signed it, or its bundle has been changed since."""

    exit_code = 1


class MissError(CinnRayError):
    """The database lacks a kernel and compiling was ruled out. The message is `problem`, and then `remedy`."""

    exit_code = 1

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}" if remedy else problem)
        self.problem, self.remedy = problem, remedy


class BuildError(CinnRayError):
    """A kernel could not be compiled or failed its check, or the workers could not start."""

    exit_code = 1

    def __str__(self) -> str:
        """Escape the message, but keep the lines of the log that it may end with."""
        return escape_message(with_margin(Exception.__str__(self)))


class CompileError(BuildError):
    """The compiler refused a source, or ran out of time."""


class OverLimitError(CompileError):
    """A kernel needs more registers or memory than its target has."""


class OutOfMemoryError(CinnRayError, MemoryError):
    """A call, or a model's constants, need more memory than this machine gives."""

    exit_code = 1


class DeviceError(CinnRayError):
    """A GPU or its driver is missing or has failed. After a fault in a kernel, the process has lost its GPU."""

    exit_code = 1


class OutOfDeviceMemoryError(OutOfMemoryError, DeviceError):
    """The memory that ran out is a GPU's. Unlike a fault, this leaves the GPU usable."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid name, or "" when none is near."""
    nearest = get_close_matches(wrong, list(valid), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
