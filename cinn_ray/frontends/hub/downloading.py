"""Downloading one file into the cache of the hub's client, with one message for each way in which that fails."""

from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download

from cinn_ray.errors import ModelError
from cinn_ray.frontends.hub.names import HubName

_LOG_IN = "log in with `hf auth login` or set $HF_TOKEN"


def download(name: HubName, label: str) -> Path | None:
    """Return the path of a file in the cache, or None if the repository has no such file."""
    try:
        return Path(hf_hub_download(name.repository, name.file, revision=name.revision or None))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Its errors, and those of its HTTP library, have no common base.
        raise ModelError(_describe(error, name, label)) from error


def _describe(error: Exception, name: HubName, label: str) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{label} is gated. Accept its terms at {constants.ENDPOINT}/{name.repository}, and {_LOG_IN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"The hub has no repository {name.repository}, or it is private. Check the name, or {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name.repository} has no revision {name.revision!r}. Give one of its branches, tags or commits."
    if isinstance(error, errors.HFValidationError):
        return f"{label} cannot be the name of a repository. {error}"
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{name.file} of {label} is not cached, and $HF_HUB_OFFLINE forbids a download. Unset that."
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        remedy = f"Check the name, or {_LOG_IN}" if status in (401, 403, 404) else "Try again later"
        return f"The hub refused {name.file} of {label} with HTTP status {status}. {remedy}."
    detail = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"{name.file} of {label} is not cached, and {constants.ENDPOINT} cannot be reached ({detail}). Check the "
            "network, or give a folder that holds the model."
        )
    return (
        f"The download of {name.file} of {label} was cut off ({detail}). Check the network and the room in "
        f"{constants.HF_HUB_CACHE}, and try again."
    )
