"""Rendering a report's contents as one self-contained HTML file."""

import base64
import hashlib
from datetime import UTC, datetime
from importlib.resources import files

import jinja2

from cinn_ray.reporting import charts
from cinn_ray.reporting.contents import Contents
from cinn_ray.util.units import format_time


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
    environment.filters["time"] = format_time
    template = environment.get_template("report.html")
    return template.render(report=contents, style=style, style_digest=digest, now=datetime.now(UTC))
