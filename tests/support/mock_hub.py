"""As much of the Hugging Face Hub as huggingface_hub needs to download files, on loopback."""

import hashlib
import http.server
import re
import threading
import urllib.parse


class MockHub:
    def __init__(self):
        self.requests = []  # The method, the path and the Authorization header of each.
        self.private = set()
        self.after_request = lambda: None
        self._commits, self._refs = {}, {}
        hub = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def respond(self):
                hub.requests.append((self.command, self.path, self.headers["Authorization"]))
                status, headers, body = hub._answer(urllib.parse.urlsplit(self.path).path)
                hub.after_request()
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_GET = do_HEAD = respond

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def push(self, repository, branch, files):
        """Points a branch at a new commit of these files, and returns the commit."""
        commit = hashlib.sha1(repr((files, len(self._commits))).encode()).hexdigest()
        self._commits[repository, commit] = files
        self._refs[repository, branch] = commit
        return commit

    def _answer(self, path):
        match = re.fullmatch("/kernels/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if match is None:
            return 404, {}, b""
        repository, revision, name = map(urllib.parse.unquote, match.groups())
        if repository in self.private or all(known != repository for known, _ in self._refs):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._refs.get((repository, revision), revision)
        if (repository, commit) not in self._commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        body = self._commits[repository, commit].get(name)
        if body is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body
