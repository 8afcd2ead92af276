"""A local HTTP server with the part of the Hugging Face Hub's API that downloads use."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants

REPOSITORY = "owner/name"
_ROUTE = re.compile(rf"/(?:api/models/)?{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?")


class MockHub(ThreadingHTTPServer):
    """Serves one repository.

    Attributes:
        revisions: Maps a branch to the contents of its files, by path.
        downloads: The path of each file that was requested.
        cut_files: The paths whose downloads end before their first byte.
        token: If set, the token without which the repository does not exist.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.downloads, self.cut_files, self.token = {}, [], set(), None

    def publish(self, directory, revision="main", prefix=""):
        files = self.revisions.setdefault(revision, {})
        files |= {prefix + path.name: path.read_bytes() for path in directory.iterdir()}
        return files


def _compute_hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or (hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}"):
            return self._respond(b"{}", {"X-Error-Code": "RepoNotFound"}, 404)
        commits = {_compute_hash(repr(files).encode()): name for name, files in hub.revisions.items()}
        kind, revision, path = route[1], route[2] or "main", route[3]
        if not (commit := next((key for key, name in commits.items() if revision in (key, name)), None)):
            return self._respond(b"{}", {"X-Error-Code": "RevisionNotFound"}, 404)
        files = hub.revisions[commits[commit]]
        if kind == "tree":
            entries = [{"type": "file", "path": x, "size": len(y), "oid": _compute_hash(y)} for x, y in files.items()]
            return self._respond(json.dumps(entries).encode())
        if kind != "resolve":
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self._respond(json.dumps(info).encode())
        if path not in files:
            return self._respond(b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, 404)
        if self.command == "GET":
            hub.downloads.append(path)
        headers = {"X-Repo-Commit": commit, "ETag": _compute_hash(files[path])}
        return self._respond(files[path], headers, is_cut=path in hub.cut_files)

    do_HEAD = do_GET

    def _respond(self, body, headers=None, status=200, is_cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and not is_cut:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_mock_hub(monkeypatch, cache_directory):
    """Points the client at a new server and an empty cache, with no stored token."""
    with MockHub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
