"""A small Hugging Face Hub on loopback, for the real huggingface_hub client to talk to."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

from jaxinterp.loading import hub as client

REPO = "lab/model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions = {}  # name: {file: bytes}
        self.downloads = []  # (revision, file)
        self.drops = {}  # (revision, file): how many downloads to cut off halfway
        self.failure = None  # (status, error code) to give to every request
        self.hiccups = []  # statuses to give to the next requests, one each; None hangs up
        self.pushes = {}  # file: the files that "main" has once that one has been downloaded

    def add(self, revision, folder):
        self.revisions[revision] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def push(self, files):
        """Move "main" on. Its last commit can still be asked for, by its hash."""
        self.revisions[self.commit("main")] = self.revisions["main"]
        self.revisions["main"] = files

    def commit(self, revision):
        if len(revision) == 40:
            return revision
        return hashlib.sha1(repr((revision, self.revisions[revision])).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.failure:
            return self.fail(*hub.failure)
        if hub.hiccups:
            status = hub.hiccups.pop(0)
            return status and self.fail(status, "")
        _, found, rest = path.partition(f"/{REPO}")
        if not found or rest[:1] not in ("", "/"):
            return self.fail(404, "RepoNotFound")
        action, wanted, file = [*rest.split("/", 3)[1:], "", "", ""][:3]
        if action == "refs":
            branches = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": hub.commit(name)}
                for name in hub.revisions
            ]
            return self.reply(json.dumps({"branches": branches, "tags": [], "converts": []}))
        names = [name for name in hub.revisions if (wanted or "main") in (name, hub.commit(name))]
        if not names:
            return self.fail(404, "RevisionNotFound")
        files, commit = hub.revisions[names[0]], hub.commit(names[0])
        if action != "resolve":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.reply(json.dumps({"id": REPO, "sha": commit, "siblings": siblings}))
        if file not in files:
            return self.fail(404, "EntryNotFound")
        body, key, status = files[file], (names[0], file), 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if asked := self.headers.get("Range"):
            start = int(asked.removeprefix("bytes=").partition("-")[0])
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
            body, status = body[start:], 206
        sent = len(body)
        if self.command == "GET":
            hub.downloads.append(key)
            if hub.drops.get(key):
                hub.drops[key] -= 1
                sent = sent // 2 if status == 200 else 0
            if file in hub.pushes:
                hub.push(hub.pushes.pop(file))
        self.reply(body, status, headers, sent)

    do_HEAD = do_GET

    def fail(self, status, code):
        self.reply("{}", status, {"X-Error-Code": code})

    def reply(self, body, status=200, headers=None, sent=None):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])


@contextlib.contextmanager
def serve(monkeypatch, cache):
    """Point the client at a new, empty hub and cache."""
    hub = Hub()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(client, "WAITS", (0,) * len(client.WAITS))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
