"""Reading a job's TOML file."""

import re
import tomllib
from collections.abc import Mapping
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from cinn_ray.errors import UsageError, suggest
from cinn_ray.frontends.hub.names import is_hub_name
from cinn_ray.util.files import open_input, with_home
from cinn_ray.warming.options import Option

_MODEL_KEYS = ("path", "dims", "precision")


def read_job_file(path: Path, options: Mapping[str, Option]) -> dict[str, Any]:
    """Return the file's settings by key, with their types checked and their paths resolved.

    If a model has settings of its own, those of each model are under "model_settings".
    """
    forms = {key: option.file for key, option in options.items() if option.file}
    try:
        with TextIOWrapper(open_input(path, UsageError), "utf-8-sig") as file:
            settings = tomllib.loads(file.read())
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f'{path} is not valid TOML: {error}. Text needs quotes, as in batch = "1..64".') from error
    for key, value in settings.items():
        if key not in forms:
            raise UsageError(
                f"{path} has an unknown key {key!r}.{suggest(key, forms)} The keys are {', '.join(forms)}."
            )
        if not forms[key].accepts(value):
            shown = "" if key == "db" else f", not {value!r}"  # It may hold a password.
            raise UsageError(f"In {path}, {key} must be {forms[key].description}{shown}.")
    if not settings.setdefault("models", []) and not settings.get("misses"):
        raise UsageError(f'{path} names no model. Add a line such as models = ["model.onnx"].')
    models = [model if isinstance(model, dict) else {"path": model} for model in settings["models"]]
    try:
        if any(model.keys() - {"path"} for model in models):
            settings["model_settings"] = [_own_settings(model, options) for model in models]
        for key in ("dims", "precision"):  # A fault in these is reported with the file's name.
            if key in settings:
                options[key].parse(settings[key])
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    for model in models:
        if not isinstance(model.get("path"), str):
            raise UsageError(f'In {path}, each table under models needs a path, as in path = "model.onnx".')
    settings["models"] = [model["path"] for model in models]
    # Paths count from the file, so that a job means the same from any folder.
    settings["models"] = [it if is_hub_name(it) else path.parent / with_home(it) for it in settings["models"]]
    # What may hold a password stays as it is, for storage to accept or to refuse unseen.
    if "db" in settings and not re.search(r"://|:.*@|(password|secret|_key)\s*=", settings["db"]):
        settings["db"] = path.parent / with_home(settings["db"])
    return settings


def _own_settings(model: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """Return the parsed dims of one model's table, and its precision if it names one."""
    if unknown := model.keys() - _MODEL_KEYS:
        key = min(unknown)
        raise UsageError(
            f"A model has an unknown key {key!r}.{suggest(key, _MODEL_KEYS)} Its keys are {', '.join(_MODEL_KEYS)}. "
            "The job's own keys go above the first [[models]]."
        )
    return {key: options[key].parse(value) for key, value in {"dims": {}, **model}.items() if key != "path"}
