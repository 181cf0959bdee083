"""llama.cpp's server on a socket file. Its command-line programs can lose the end of their output."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

LLAMA_SERVER = shutil.which("llama-server", path=os.environ.get("LLMX_LLAMA_CPP"))
FLAGS = "-c 256 -t 1 -np 1 -fa off -ctk f32 -ctv f32 --special --no-warmup --offline"


@contextlib.contextmanager
def llama_server(gguf):
    """Yields a function that posts JSON to an endpoint and returns the answer."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "wb") as log:
        address = f"{folder}/server.sock"
        server = subprocess.Popen([LLAMA_SERVER, "-m", gguf, "--host", address, *FLAGS.split()], stdout=log, stderr=log)

        def ask(endpoint, **body):
            for _ in range(1200):
                assert server.poll() is None, Path(log.name).read_text(errors="replace")
                with socket.socket(socket.AF_UNIX) as channel:
                    if channel.connect_ex(address) == 0:
                        connection = http.client.HTTPConnection("localhost")
                        connection.sock = channel
                        channel.settimeout(300)
                        connection.request("POST", endpoint, json.dumps(body), {"Content-Type": "application/json"})
                        response = connection.getresponse()
                        answer = response.read().decode(errors="replace")
                        if response.status != 503:  # still loading
                            assert response.status == 200, answer
                            return json.loads(answer)
                time.sleep(0.05)
            raise TimeoutError("llama-server did not start")

        try:
            yield ask
        finally:
            server.kill()
            server.wait()
