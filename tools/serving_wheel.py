"""Build the serving wheel: the package's own source, with the dependencies under [tool.serving-wheel].

Usage: python -m tools.serving_wheel FOLDER
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from cinn_ray.storage.connection import Database, upgrade_schema
from cinn_ray.storage.sqlite import EMPTY_SCHEMA

ROOT = Path(__file__).parents[1]
_SETUP = """from setuptools import find_namespace_packages, setup

setup(packages=find_namespace_packages(include=["cinn_ray*"]), **{!r})
"""


def stage(folder: Path) -> None:
    """Write the wheel's source tree into an empty folder."""
    shutil.copytree(ROOT / "cinn_ray", folder / "cinn_ray", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "cinn_ray/storage" / EMPTY_SCHEMA.name).write_text(json.dumps(_empty_schema(), indent=0), "utf-8")
    (folder / "setup.py").write_text(_SETUP.format(_settings()), "utf-8")


def _empty_schema() -> list[str]:
    """Return the statements that make what the migrations make, since the wheel has no Alembic to run those."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "empty.db")
        upgrade_schema(Database(path))
        with closing(sqlite3.connect(path)) as connection:
            return [line for line in connection.iterdump() if line.startswith(("CREATE", "INSERT"))]


def _settings() -> dict[str, object]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project, serving = settings["project"], settings["tool"]["serving-wheel"]
    points = {"console_scripts": project["scripts"], **project["entry-points"]}
    return {
        "name": serving["name"],
        "version": project["version"],
        "description": serving["description"],
        "python_requires": project["requires-python"],
        "install_requires": serving["dependencies"],
        "extras_require": serving["optional-dependencies"],
        "entry_points": {group: [f"{name} = {to}" for name, to in points[group].items()] for group in points},
        "package_data": {"": [*settings["tool"]["setuptools"]["package-data"]["*"], EMPTY_SCHEMA.name]},
    }


def build(destination: Path) -> None:
    with TemporaryDirectory() as folder:
        stage(Path(folder))
        for earlier in destination.glob("cinn_ray_serving-*.whl"):
            earlier.unlink()
        command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", destination, folder]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
