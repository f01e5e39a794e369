"""Telling a full installation from the serving wheel, which has the same source and few of its dependencies."""

from importlib.util import find_spec

COMPILER_PACKAGES = ("alembic", "onnx", "sqlalchemy", "sympy")  # Planning a model and storing its kernels need these.


def lacking(*packages: str) -> list[str]:
    return [package for package in packages if not find_spec(package)]


def can_compile() -> bool:
    return not lacking(*COMPILER_PACKAGES)


def install_command(extra: str) -> str:
    """Return the command that adds one of the extras that both kinds of installation have."""
    return f"pip install '{'cinn-ray' if can_compile() else 'cinn-ray-serving'}[{extra}]'"


def only_serves(*others: str) -> str:
    """Return a clause that names what this installation lacks of the compiler's packages and these others."""
    return f"this installation only serves (it lacks {', '.join(sorted(lacking(*COMPILER_PACKAGES, *others)))})"


def describe_lack(what: str, *others: str) -> str:
    """Return the message for something that needs the full installation."""
    return f"{what} needs all of cinn-ray, and {only_serves(*others)}. Run `pip install cinn-ray`, here or elsewhere."
