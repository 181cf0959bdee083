"""Asks llmx serve for the largest answer that it permits, under a cap on memory, and for small ones meanwhile.

    python -m dev.bench.serve_memory --model HuggingFaceTB/SmolLM2-135M-Instruct

Flags that it does not know go to the server. It fails unless every request is answered in full.
"""

import argparse
import http.client
import json
import re
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from dev.bench.server import KEY, running_server

CHOICES, LOGPROBS = 128, 20  # the server's limits


def ask(url: str, path: str, body: dict[str, Any] | None = None) -> bytes:
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
    text = None if body is None else json.dumps(body, separators=(",", ":"))
    connection.request("GET" if body is None else "POST", f"/v1/{path}", text, {"Authorization": f"Bearer {KEY}"})
    response = connection.getresponse()
    answer = response.read()
    connection.close()
    if response.status != 200:
        raise SystemExit(f"error: status {response.status}: {answer.decode()}")
    return answer


def peak_megabytes(pid: int, key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--cap", type=float, default=1e9, help="bytes of address space, as with ulimit -v")
    parser.add_argument("--prompts", type=int, default=1, help="different ones, among which the choices are shared")
    parser.add_argument("--new-tokens", type=int, default=0, help="of each choice; the prompt fills the context")
    options, server_flags = parser.parse_known_args()

    launcher = ("prlimit", f"--as={int(options.cap)}")
    with running_server(options.model, ["--device", "cpu", *server_flags], launcher) as (url, pid):
        length = json.loads(ask(url, "models"))["data"][0]["max_model_len"] - options.new_tokens
        large = {
            "prompt": [[(first + 7 * i) % 100 for i in range(length)] for first in range(options.prompts)],
            "n": CHOICES // options.prompts,
            "echo": True,
            "logprobs": LOGPROBS,
            "max_tokens": options.new_tokens,
            "ignore_eos": True,
        }
        before, began, waits = peak_megabytes(pid, "VmHWM"), time.perf_counter(), []
        with ThreadPoolExecutor() as pool:
            pending = pool.submit(ask, url, "completions", large)
            while wait([pending], timeout=0.5).not_done:
                asked = time.perf_counter()
                ask(url, "completions", {"prompt": "Once upon a time", "max_tokens": 1})
                waits.append(time.perf_counter() - asked)
        answer = pending.result()
        choices = answer.count(b'"finish_reason":"length"')
        print(f"{choices} choices of {length} + {options.new_tokens} tokens: ", end="")
        print(f"{len(answer) / 1e6:.0f} MB of JSON in {time.perf_counter() - began:.0f} s")
        print(f"{len(waits)} small requests meanwhile, of which the slowest took {max(waits, default=0):.1f} s")
        print(f"resident memory: {before:.0f} MB before, {peak_megabytes(pid, 'VmHWM'):.0f} MB at the peak")
        print(f"address space: {peak_megabytes(pid, 'VmPeak'):.0f} MB at the peak, of {options.cap / 1e6:.0f} MB")
    raise SystemExit(0 if choices == CHOICES // options.prompts * options.prompts else 1)


if __name__ == "__main__":
    main()
