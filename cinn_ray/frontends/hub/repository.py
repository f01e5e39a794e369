"""The files of a model: in a folder, or in one commit of a repository on the hub."""

from importlib.util import find_spec
from pathlib import Path

from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.names import HubName, stays_inside
from cinn_ray.util.installation import install_command


class Folder:
    def __init__(self, path: Path) -> None:
        self.label, self._path = str(path), path.absolute()

    @property
    def location(self) -> str | Path:
        """What opens the same files from anywhere, at any later time."""
        return self._path

    def find(self, *names: str) -> Path | None:
        """Return the first of these files that is there."""
        return next((self._path / name for name in names if stays_inside(name) and (self._path / name).exists()), None)


class Repository:
    """A repository, whose files all come from the commit that the first came from.

    The hub is asked only for what its client's cache lacks, so a model that was loaded once needs no network.
    """

    def __init__(self, name: HubName) -> None:
        if not find_spec("huggingface_hub"):
            raise ModelError(f"Opening {name} needs huggingface_hub. Install it: {install_command('hub')}")
        # The client's own look-up would import its HTTP library, which takes longer than finding all the kernels.
        from huggingface_hub.constants import HF_HUB_CACHE

        self.label, self._name = str(name), name
        self._cache = Path(HF_HUB_CACHE, f"models--{name.repository.replace('/', '--')}")
        reference = self._cache / "refs" / (name.revision or "main")
        self._commit = reference.read_text("utf-8").strip() if reference.is_file() else name.revision

    @property
    def location(self) -> str | Path:
        return str(self._name._replace(revision=self._commit))

    def find(self, *names: str) -> Path | None:
        """Return the first of these files that is cached, or else download the first that the repository has."""
        if self._commit and (cached := Folder(self._cache / "snapshots" / self._commit).find(*names)):
            return cached
        from cinn_ray.frontends.hub.downloading import download

        for name in filter(stays_inside, names):
            if path := download(self._name._replace(revision=self._commit, file=name), self.label):
                self._commit = path.parents[name.count("/")].name
                return path
        return None
