"""A Hugging Face Hub on loopback, which tests make misbehave."""

import collections
import hashlib
import http.server
import json
import threading
import urllib.parse

COMMIT = "c0ffee" * 6 + "abcd"
MODEL = "owner/tiny"

Request = collections.namedtuple("Request", "method path name headers")
# A body that is shorter than its Content-Length breaks off.
Answer = collections.namedtuple("Answer", "status headers body", defaults=[{}, b""])


class Loopback:
    """An HTTP server that records its requests, and leaves each to `respond`. Use it in a `with`."""

    def __init__(self, respond):
        self.requests = requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                path = urllib.parse.urlsplit(self.path).path
                self.rfile.read(int(self.headers["Content-Length"] or 0))
                # The file's name, in /OWNER/MODEL/resolve/REVISION/NAME.
                request = Request(self.command, path, path.split("/", 5)[-1], self.headers)
                requests.append(request)
                status, headers, body = respond(request)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            do_HEAD = do_POST = do_GET

            def log_message(self, *_):
                pass

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def etag(name, content):
    """Weights are in Git LFS, which names them by SHA-256. The other files are git's own objects."""
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub(Loopback):
    """Has one model. `interfere` gets each request and the right answer, and may return another."""

    def __init__(self, files, home):
        super().__init__(self._respond)
        self.files = files
        self.interfere = lambda request, answer: None
        self.cache = home / "hub/models--owner--tiny"
        self.snapshot = self.cache / "snapshots" / COMMIT
        unset = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"]
        self.env = dict.fromkeys(unset, "") | {"HF_ENDPOINT": self.url, "HF_HOME": str(home)}

    def downloads(self, name):
        return [request for request in self.requests if (request.method, request.name) == ("GET", name)]

    def _respond(self, request):
        answer = self._answer(request)
        return self.interfere(request, answer) or answer

    def _answer(self, request):
        if request.path.startswith(f"/api/models/{MODEL}"):
            return Answer(200, body=json.dumps(self._describe(request.path)).encode())
        if not request.path.startswith(f"/{MODEL}/resolve/"):
            return Answer(404, {"X-Error-Code": "RepoNotFound"})
        if request.name not in self.files:
            return Answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = self.files[request.name]
        start = int((request.headers["Range"] or "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        headers = {"ETag": f'"{etag(request.name, content)}"', "X-Repo-Commit": COMMIT}
        return Answer(206 if start else 200, headers | {"Content-Length": len(content) - start}, content[start:])

    def _describe(self, path):
        if "/tree/" not in path:
            return {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in self.files]}
        return [
            {"type": "file", "path": name, "size": len(content), "oid": etag("", content)}
            for name, content in self.files.items()
        ]
