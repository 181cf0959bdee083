"""Runs llmx serve for a benchmark, on a free port of loopback."""

import contextlib
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

LLMX = Path(__file__).resolve().parents[2] / "llmx"
KEY = "for-this-benchmark"


@contextlib.contextmanager
def running_server(
    model: str, flags: list[str], launcher: tuple[str, ...] = (), program: Path = LLMX
) -> Iterator[tuple[str, int]]:
    """Its address, up to /v1, and its process id. It calls the model "timed"."""
    command = [*launcher, str(program), "serve", "--model", model, "--name", "timed", "--port", "0", *flags]
    with subprocess.Popen([*command, "--api-key", KEY], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            found = re.search(r"http://\S+/v1", server.stdout.readline().decode() if server.stdout else "")
            if not found:
                raise SystemExit(f"error: the server did not start; try {' '.join(command)}")
            yield found[0], server.pid
        finally:
            server.terminate()
