"""Runs llmx serve on a free port of loopback, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from inference_support import ROOT, llmx

openai = pytest.importorskip("openai")
needs_server = pytest.mark.skipif("no libevent" in llmx("--libraries").stdout, reason="built without libevent")


class Server:
    def __init__(self, model, log, *flags, launcher=(), **environment):
        self.log = log
        command = [ROOT / "llmx-cpu", "serve", "-m", model, "--name", "own/tiny", "--port", 0, "--threads", 1, *flags]
        inherited = {name: value for name, value in os.environ.items() if name != "LLMX_API_KEY"}
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                list(map(str, [*launcher, *command])),
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**inherited, **environment},
            )
        found = re.search(r"http://(.+):(\d+)/v1", self.process.stdout.readline().decode())
        assert found, log.read_text()
        self.host, self.port = found[1], int(found[2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log.read_text()

    def client(self, key="none"):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0, http_client=direct
        )

    def send(self, body=None, path="/v1/completions", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *arguments, **options):
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            return answer_of(connection)

    def limit_growth(self, more_bytes):
        """From here on an allocation fails if the server would have grown by more than this."""
        size = int(re.search(r"VmSize:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * 1024
        resource.prlimit(self.process.pid, resource.RLIMIT_AS, (size + more_bytes, resource.RLIM_INFINITY))

    @contextlib.contextmanager
    def paused(self):
        """What is sent meanwhile arrives all at once."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def answer_of(connection):
    response = connection.getresponse()
    body = response.read()
    return response.status, json.loads(body) if response.getheader("Content-Type") == "application/json" else body
