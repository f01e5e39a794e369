"""Names of the form hf://ORG/NAME[@REVISION][/FILE]."""

import os
import re
from pathlib import Path
from typing import NamedTuple, TypeGuard
from urllib.parse import quote, unquote

from cinn_ray.errors import ModelError
from cinn_ray.formats.records import is_module_name

_SCHEME = "hf://"
_FORM = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?", re.ASCII)


class HubName(NamedTuple):
    repository: str
    revision: str = ""
    file: str = ""

    @classmethod
    def parse(cls, text: str) -> "HubName":
        """Split a name. A slash in its revision is spelled %2F."""
        if found := _FORM.fullmatch(text):
            name = cls(found[1], unquote(found[2] or ""), found[3] or "")
            if all(stays_inside(part) for part in name if part):
                return name
        raise ModelError(
            f"{text} does not have the form hf://ORG/NAME[@REVISION][/FILE]. Give the owner too, as in "
            "hf://openai-community/gpt2."
        )

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{_SCHEME}{self.repository}{revision}{f'/{self.file}' if self.file else ''}"


def stays_inside(path: str) -> bool:
    """Return whether a relative path names something under the folder that it counts from."""
    return "\0" not in path and not {"", ".."} & set(path.split("/"))


def is_hub_name(model: object) -> TypeGuard[str]:
    return isinstance(model, str) and model.startswith(_SCHEME)


def whole_name(model: str | os.PathLike[str]) -> str:
    """Return a name or a path that means the same model in any folder."""
    return model if is_hub_name(model) else str(Path(model).absolute())


def stored_name(label: str) -> str:
    """Return what a database calls a model: its name on the hub, or that of its module, file or folder."""
    if is_hub_name(label) or is_module_name(label):
        return label
    if (name := Path(label).name) not in ("", ".."):
        return name  # The current folder may be gone by now.
    return Path(os.path.abspath(label)).name  # noqa: PTH100  # It resolves "..".
