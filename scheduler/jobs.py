"""Talking to Ray's job server. This speaks HTTP only, and never starts or joins a Ray."""

import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from cinn_ray.errors import BuildError, UsageError
from cinn_ray.formats.jobs import ADDRESS_VARIABLE, ID_PREFIX, PROGRESS_LINE

_HOST = r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)"
_CONNECT_SECONDS, _ANSWER_SECONDS, _POLL_SECONDS = 5, 120, 1
_RETRY_SECONDS = 600
_GATEWAY_ERRORS = (502, 503, 504)  # A proxy answers so when it cannot reach the server.
_STOP_SECONDS = 20  # A cancelled job has this long between SIGTERM and SIGKILL.


@dataclass(frozen=True)
class JobRecord:
    """The state and the settings of a submitted job, as `cinn-ray jobs` shows them."""

    id: str
    status: str  # It is pending, running, succeeded, failed or stopped.
    exit_code: int | None
    submitted: str | None
    seconds: float | None
    models: list[str]
    targets: list[str]
    db: str
    message: str  # Ray's own message is kept where the job's log cannot tell what happened.

    @property
    def has_ended(self) -> bool:
        return self.status not in ("pending", "running")


class _NotFoundError(RuntimeError):
    pass


class _NoAnswerError(BuildError):
    pass


class _Client(JobSubmissionClient):
    """Ray's client, with timeouts, and with an address that the environment cannot override."""

    def __init__(self, address: str) -> None:
        before = os.environ.get(ADDRESS_VARIABLE)
        os.environ[ADDRESS_VARIABLE] = address
        self._read_timeout = _CONNECT_SECONDS
        try:
            super().__init__(address)
        finally:
            if before is None:
                del os.environ[ADDRESS_VARIABLE]
            else:
                os.environ[ADDRESS_VARIABLE] = before
        self._read_timeout = _ANSWER_SECONDS

    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        # The first limit also covers sending the body.
        limits = _ANSWER_SECONDS if options.get("data") else _CONNECT_SECONDS, self._read_timeout
        return super()._do_request(method, endpoint, timeout=limits, **options)

    def _raise_error(self, r: Any) -> None:
        if r.status_code in _GATEWAY_ERRORS:
            raise ConnectionError(f"{r.status_code} {r.reason}")
        raise (_NotFoundError if r.status_code == 404 else RuntimeError)(f"{r.status_code} {r.text.strip()}")


class JobServer:
    """A cluster's job server, of whose jobs only those that cinn-ray submitted are seen."""

    def __init__(self, address: str | None) -> None:
        self.address = _parse_address(address or os.environ.get(ADDRESS_VARIABLE))
        if not all(map(find_spec, ("aiohttp", "pydantic", "requests"))):
            raise UsageError("Ray's job client needs the cluster extra: pip install '.[cluster]'.")
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk"):  # They narrate each upload.
            logging.getLogger(name).setLevel(logging.ERROR)
        with self._translating_errors():
            self._client = _Client(self.address)

    def submit(
        self,
        command: str,
        folder: Path,
        package: Path,
        pip: Sequence[str],
        *,
        job_id: str,
        models: Sequence[str],
        targets: Sequence[str],
        db: str,
    ) -> JobRecord:
        """Run `command` in a copy of `folder`. Any client can read all that is given here, so it holds no secret."""
        environment = {
            "working_dir": str(folder),
            "py_modules": [str(package)],
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS)},
            **({"pip": list(pip)} if pip else {}),
        }
        with self._translating_errors():
            self._client.submit_job(
                entrypoint=command,
                submission_id=job_id,
                runtime_env=environment,
                metadata={"models": "\n".join(models), "targets": "\n".join(targets), "db": db},
            )
        return self.find(job_id)

    def records(self) -> list[JobRecord]:
        """Return all our jobs, the oldest first."""
        with self._translating_errors():
            ours = [each for each in self._client.list_jobs() if (each.submission_id or "").startswith(ID_PREFIX)]
        return [_record(each) for each in sorted(ours, key=lambda each: each.start_time or 0)]

    def find(self, job_id: str) -> JobRecord:
        with self._translating_errors():
            try:
                if re.fullmatch(rf"{ID_PREFIX}\w+", job_id):
                    return _record(self._client.get_job_info(job_id))
            except _NotFoundError:
                pass
        raise UsageError(f"{self.address} has no cinn-ray job {job_id!r}. `cinn-ray jobs ls` lists those that it has.")

    def log(self, job_id: str) -> str:
        """Return the log so far."""
        return self._record_and_log(job_id)[1]

    def follow(self, job_id: str, write: Callable[[str], None], warn: Callable[[str], None]) -> JobRecord:
        """Write the log as it grows, and return the job's record once it has ended.

        A job may run for hours, so a server that stops answering is given time to come back.
        """
        seen, lost_at = 0, None
        while True:
            try:
                record, text = self._record_and_log(job_id)
            except _NoAnswerError as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    warn(f"{self.address} does not answer. Trying again for {_RETRY_SECONDS:g} s.")
                if time.monotonic() - lost_at >= _RETRY_SECONDS:
                    raise BuildError(f"{error} Gave up after trying for {_RETRY_SECONDS:g} s.") from error
            else:
                write(text[seen:])
                seen, lost_at = max(seen, len(text)), None
                if record.has_ended:
                    return record
            time.sleep(_POLL_SECONDS)

    def progress(self, job_id: str) -> str:
        """Return how far the job's log says that it has come. Its database may be out of this machine's reach."""
        lines = re.findall(f"^{PROGRESS_LINE}(.*)", self.log(job_id), re.MULTILINE)
        return str(lines[-1]) if lines else ""

    def cancel(self, job_id: str) -> JobRecord:
        """Stop a job, and return its record once it has ended, or should have."""
        if not self.find(job_id).has_ended:
            with self._translating_errors():
                self._client.stop_job(job_id)
        deadline = time.monotonic() + _STOP_SECONDS + _CONNECT_SECONDS
        while not (record := self.find(job_id)).has_ended and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)
        return record

    def _record_and_log(self, job_id: str) -> tuple[JobRecord, str]:
        record = self.find(job_id)  # Asking first means that an ended job's log is whole.
        with self._translating_errors():
            return record, self._client.get_job_logs(job_id)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn the errors of Ray's client into ours, which say what to do."""
        try:
            with self._checking_connection():
                yield
        except AuthenticationError as error:
            raise UsageError(
                f"The token for {self.address} is missing or wrong. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to "
                "what `ray get-auth-token` prints on the head node. For a cluster without authentication, set "
                "RAY_AUTH_MODE=disabled."
            ) from error
        except OSError as error:  # The errors of `requests` are among these.
            raise _NoAnswerError(
                f"No Ray job server answers at {self.address} ({_root_cause(error)}). It listens on the "
                "dashboard's port, 8265 by default, of a head node that has ray[default] installed."
            ) from error
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise BuildError(
                f"{self.address} is not a Ray job server, or refused the request: {_last_line(str(error))}"
            ) from error

    @contextmanager
    def _checking_connection(self) -> Iterator[None]:
        """Report a server that does not answer as such. Ray's client blames a missing token before it connects."""
        try:
            yield
        except AuthenticationError:
            url = urlsplit(self.address)
            port = url.port or (443 if url.scheme == "https" else 80)
            try:
                socket.create_connection((url.hostname, port), _CONNECT_SECONDS).close()
            except OSError as error:
                raise ConnectionError(error.errno, error.strerror or str(error)) from None
            raise


def _parse_address(address: str | None) -> str:
    if not address:
        raise UsageError(f"Name the cluster's job server with --address http://HOST:8265, or in {ADDRESS_VARIABLE}.")
    if re.fullmatch(rf"{_HOST}:\d{{1,5}}/?", address):
        address = f"http://{address}"
    # Given any other form, Ray's client would join the cluster, or import a module named after the scheme.
    parts = re.fullmatch(rf"https?://{_HOST}(:(?P<port>\d{{1,5}}))?(/[^\s?#]*)?", address)
    if not parts or int(parts["port"] or 0) >= 2**16:
        given = "one with a user's name" if "@" in address else repr(address)
        raise UsageError(f"The address of a job server is http://HOST:PORT, https://... or HOST:PORT, not {given}.")
    return address.rstrip("/")


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = cause
    return _last_line(str(getattr(error, "strerror", None) or error))


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def _record(details: Any) -> JobRecord:
    notes, start = details.metadata or {}, details.start_time  # Ray counts in milliseconds.
    status = details.status.value.lower()
    is_unexplained = status == "pending" or (status == "failed" and details.driver_exit_code is None)
    return JobRecord(
        id=details.submission_id,
        status=status,
        exit_code=details.driver_exit_code,
        submitted=start and datetime.fromtimestamp(start / 1e3).astimezone().isoformat(timespec="seconds"),
        seconds=start and round(max(0, (details.end_time or time.time() * 1e3) - start) / 1e3, 1),
        models=notes.get("models", "").splitlines(),
        targets=notes.get("targets", "").splitlines(),
        db=notes.get("db", ""),
        message=(details.message or "") if is_unexplained else "",
    )
