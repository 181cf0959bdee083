"""A Hugging Face hub on loopback. Like the real one, it redirects weights to a second host."""

import hashlib
import http.server
import threading
import urllib.parse

REPOSITORY = "some-owner/tiny.model"
OTHER_NAMES = ("old/name", "tiny", "gpt2", "openai-community/gpt2")  # which redirect to it


class Server:
    def __init__(self, respond, tls=None):
        requests = self.requests = []  # (method, path, headers)

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append((self.command, self.path, self.headers))
                status, headers, body = respond(self)
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    if value is not None:
                        self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()


class MockHub:
    def __init__(self, folder, tls=None):
        self.commits = {}
        self.publish({path.name: path.read_bytes() for path in folder.iterdir()})
        self.token = None  # what the hub insists on
        self.trouble = lambda method, name: None  # may give a status and headers to answer with instead
        self.headers = {}  # replace its own
        self.alter = lambda body: body  # what the storage host makes of a body
        self.honour_ranges = True
        self.front, self.storage = Server(self.resolve, tls), Server(self.store, tls)

    def publish(self, files):
        self.files = files
        self.commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.commit] = files

    def downloads(self):
        return [path.rsplit("/", 1)[1] for method, path, _ in self.front.requests if method == "GET"]

    def resolve(self, request):
        path = urllib.parse.urlsplit(request.path).path
        if trouble := self.trouble(request.command, path.rsplit("/", 1)[1]):
            return *trouble, b""
        if (asked := path.split("/resolve/")[0][1:]) in OTHER_NAMES:
            return 307, {"Location": path.replace(asked, REPOSITORY, 1)}, b""
        allowed = self.token is None or request.headers["Authorization"] == f"Bearer {self.token}"
        if not allowed or not path.startswith(f"/{REPOSITORY}/resolve/"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision, name = path.split("/")[-2:]
        commit = self.commit if revision == "main" else revision
        body = self.commits.get(commit, {}).get(name)
        if body is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if not name.endswith(".safetensors"):
            return 200, {"X-Repo-Commit": commit, "ETag": f'W/"{hashlib.sha1(body).hexdigest()}"', **self.headers}, body
        linked = {"X-Linked-Etag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Linked-Size": len(body)}
        return (
            302,
            {"X-Repo-Commit": commit, "Location": f"{self.storage.url}/{commit}/{name}", **linked, **self.headers},
            b"moved",
        )

    def store(self, request):
        _, commit, name = request.path.split("/")
        ranged = self.honour_ranges and request.headers["Range"]
        body = self.commits[commit][name][int(ranged.removeprefix("bytes=").split("-")[0]) if ranged else 0 :]
        sent = self.alter(body)
        return 206 if ranged else 200, {"Content-Length": max(len(body), len(sent))}, sent

    def close(self):
        self.front.close()
        self.storage.close()
