"""As much of the Hugging Face Hub as uploading and downloading small files takes, on loopback."""

import base64
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def commit_of(files):
    return hashlib.sha1(b"".join(files.values())).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.repos, self.refuses = f"http://127.0.0.1:{self.server_port}", {}, False
        self.is_public, self.commits = {}, {}


class Handler(BaseHTTPRequestHandler):
    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        repo_id = "/".join(self.path.split("/")[3:5])
        if hub.refuses:
            self.answer({}, 403)
        elif self.path == "/api/repos/create":
            hub.repos.setdefault(repo_id := "{organization}/{name}".format(**json.loads(body)), {})
            asked = json.loads(body)
            hub.is_public.setdefault(repo_id, not (asked.get("private") or asked.get("visibility") == "private"))
            self.answer({"url": f"{hub.address}/{repo_id}"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"]} | mode for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.repos[repo_id] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            hub.commits[commit := commit_of(hub.repos[repo_id])] = dict(hub.repos[repo_id])
            self.answer({"commitUrl": f"{hub.address}/{repo_id}/commit/{commit}", "commitOid": commit})
        else:
            self.answer({})

    def do_GET(self):
        repo_id, _, name = self.path.lstrip("/").partition("/resolve/")
        revision, _, name = name.partition("/")
        files = self.server.repos.get(repo_id, {}) if revision == "main" else self.server.commits.get(revision, {})
        if "whoami" in self.path:
            self.answer({"name": "me"})
        elif (repo_id := self.path.removeprefix("/api/models/").partition("?")[0]) in self.server.repos:
            self.answer({"id": repo_id, "private": not self.server.is_public[repo_id]})
        elif (contents := files.get(name)) is None:
            self.answer({}, 404)
        else:
            self.answer(contents, ETag=hashlib.sha256(contents).hexdigest(), X_Repo_Commit=commit_of(files))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
