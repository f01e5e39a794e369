import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "c0de"


class Handler(BaseHTTPRequestHandler):
    """The hub's route for files. Each folder under the server's root is a repository of the owner `org`."""

    def do_HEAD(self):
        self.server.hub.requests.append(self.path)
        _, _, repository, _, revision, file = self.path.split("/", 5)
        folder = self.server.hub.root / repository
        faults = [
            (repository == "gated", 401, "GatedRepo"),
            (not folder.exists(), 401, "RepoNotFound"),
            (revision not in ("main", COMMIT), 404, "RevisionNotFound"),
            (not (folder / file).is_file(), 404, "EntryNotFound"),
        ]
        status, code = next(((status, code) for applies, status, code in faults if applies), (200, ""))
        data = b"" if code else (folder / file).read_bytes()
        self.send_response(status)
        headers = {"X-Error-Code": code} if code else {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        return data

    def do_GET(self):
        data = self.do_HEAD()
        self.wfile.write(data[: len(data) // 2] if self.path.endswith(self.server.hub.cut_off) else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback with an empty cache. It breaks off each file whose name is in `cut_off`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = SimpleNamespace(root=tmp_path / "hub", requests=[], cut_off=(), commit=COMMIT)
        server.hub.root.mkdir()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=lambda _: None))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.hub
        server.shutdown()
