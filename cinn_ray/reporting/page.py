"""A report's contents to one HTML file."""

import base64
import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import TextIO

import jinja2

from cinn_ray.errors import UsageError
from cinn_ray.reporting import charts
from cinn_ray.reporting.contents import Contents
from cinn_ray.storage.connection import Database


def render(contents: Contents) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = files(__package__).joinpath("templates/report.css").read_text("utf-8")
    # The page's policy admits this style sheet by its digest, and nothing else.
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment.globals["charts"] = charts
    template = environment.get_template("report.html")
    return template.render(report=contents, style=style, style_digest=digest, now=datetime.now(UTC))


@contextmanager
def replacing(output: Path, database: Database) -> Iterator[TextIO]:
    """A file that takes the output's place only once it is whole. A bad path is refused before any work is done."""
    try:
        if output.exists() and not output.is_file():
            raise UsageError(f"{output} is not a regular file. Give --output a file's name, such as report.html.")
        if output.exists() and not database.is_server and output.samefile(str(database)):
            raise UsageError(f"{output} is the kernel database itself. Give --output another name.")
        place = output.resolve()
        draft = place.with_name(f".cinn-ray-{secrets.token_hex(4)}.html")
        try:
            with draft.open("x", encoding="utf-8", errors="backslashreplace") as file:
                yield file
            draft.replace(place)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from error
