"""A stand-in for the Hub on loopback: enough of its HTTP API to push and to load. Repos live in memory."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

READ_ONLY_TOKEN = "hf_READ_ONLY"


class Hub(BaseHTTPRequestHandler):
    """`server.repos` maps a repo's id to its commits, oldest first: `{sha: {path: bytes}}`.

    `server.private` holds the ids of the private repos, and `server.failing` the file names that get a 503.
    """

    @property
    def private(self):
        return vars(self.server).setdefault("private", set())

    @property
    def may_write(self):
        return self.headers["Authorization"] not in (None, f"Bearer {READ_ONLY_TOKEN}")

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def snapshot(self, repo, revision):
        """The commit and its files. If there is none, the error has been sent."""
        if repo.endswith("/gated"):
            return self.reply(403, X_Error_Code="GatedRepo")
        if repo.endswith("/forbidden"):  # for a fine-grained token without the permission
            return self.reply(403, X_Error_Message="Please enable access to public gated repositories.")
        if repo not in self.server.repos or (repo in self.private and not self.headers["Authorization"]):
            return self.reply(404, X_Error_Code="RepoNotFound")
        commits = self.server.repos[repo]
        sha = list(commits)[-1] if revision in (None, "main") else revision
        return (sha, commits[sha]) if sha in commits else self.reply(404, X_Error_Code="RevisionNotFound")

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if path == "/api/whoami-v2":
            self.reply(200, {"name": "user", "type": "user", "orgs": []})
        elif path.rpartition("/")[2] in getattr(self.server, "failing", ()):
            self.reply(503)
        elif match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/auth-check/write", path):
            if self.snapshot(match[1], None):
                self.reply(200 if self.may_write else 403)
        elif match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            if found := self.snapshot(match[1], match[2]):
                sha, content = found[0], found[1].get(match[3])
                if content is None:
                    self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
                else:
                    self.reply(200, content, X_Repo_Commit=sha, ETag=f'"{blob_id(content)}"')
        elif match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?", path):
            if found := self.snapshot(match[1], match[3]):
                sha, files = found
                names = [name for name in files if name.startswith(match[4] or "")]
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": blob_id(files[n])} for n in names]
                info = {"id": match[1], "sha": sha, "tags": [], "siblings": [{"rfilename": name} for name in files]}
                self.reply(200, tree if match[2] == "tree" else info | {"private": match[1] in self.private})
        else:
            self.reply(404)

    do_HEAD = do_GET

    def do_POST(self):
        path, body = unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers["Content-Length"]))
        host = f"http://{self.headers['Host']}"
        if path != "/api/validate-yaml" and not self.may_write:
            self.reply(403)
        elif path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'user'}/{request['name']}"
            if is_new := repo not in self.server.repos:
                commit(self.server.repos, repo, {})
                if request.get("private") or request.get("visibility") == "private":
                    self.private.add(repo)
            self.reply(200 if is_new else 409, {"url": f"{host}/{repo}"})
        elif path == "/api/validate-yaml":
            self.reply(200, {})
        elif "/preupload/" in path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply(200, {"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]})
        elif match := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            lines = [(line["key"], line["value"]) for line in map(json.loads, body.splitlines())]
            added = {file["path"]: base64.b64decode(file["content"]) for key, file in lines if key == "file"}
            deleted = [file["path"] for key, file in lines if key == "deletedFile"]
            sha = commit(self.server.repos, match[1], added, deleted)
            self.reply(200, {"commitOid": sha, "commitUrl": f"{host}/{match[1]}/commit/{sha}"})
        else:
            self.reply(404)


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def commit(repos, repo, files, deleted=()):
    commits = repos.setdefault(repo, {})
    sha = hashlib.sha1(f"{repo} {len(commits)}".encode()).hexdigest()
    before = next(reversed(commits.values()), {})
    commits[sha] = {name: content for name, content in before.items() if name not in deleted} | files
    return sha
