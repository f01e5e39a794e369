"""The C and C++ text that comes with the package."""

from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath


@cache
def read_native(*names: str) -> str:
    """Join the named files. "cpu/abi.h" lies in cpu/native, and "scalar.h" in the folder that all back ends share."""
    paths = map(PurePosixPath, names)
    return "\n".join(
        files(__package__).joinpath(f"{path.parent}/native/{path.name}").read_text("utf-8") for path in paths
    )
