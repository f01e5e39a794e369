"""The entry point of `cinn-ray` and of `python -m cinn_ray`."""

import gc
import sys

from cinn_ray.errors import UsageError
from cinn_ray.util.installation import can_compile, describe_lack


def main() -> None:
    if not can_compile():
        print(f"error: {describe_lack('The cinn-ray command', 'ray', 'rich', 'typer')}", file=sys.stderr)
        sys.exit(UsageError.exit_code)
    # Imports make no garbage, and looking for it among their objects would be a fifth of a short command's time.
    gc.set_threshold(100_000)
    from cinn_ray.cli.main import main as run_program

    try:
        run_program()
    finally:
        if "triton" not in sys.modules:  # Tracing imports it, and it lists each object that is not collected as a leak.
            gc.freeze()  # The collections at the interpreter's exit then skip all existing objects.


if __name__ == "__main__":
    main()
