"""Times builds of llmx serve under load: streaming clients, each of which asks again as soon as it has its answer.

    python -m dev.bench.serve_load --model llama-1b --llmx ./llmx --llmx ../older/llmx --context 8192

The model is a Hugging Face folder, such as dev.bench.random_llama writes. Requests are greedy, and their prompts are
random ids, the same for each build. Flags that it does not know go to the servers. The clients are bare sockets in
several processes, since an HTTP library cannot read as fast as a GPU writes.
"""

import argparse
import json
import multiprocessing
import random
import re
import selectors
import socket
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from dev.bench.server import KEY, LLMX, running_server

LAST_CHUNK = b"\r\n0\r\n\r\n"
Address = tuple[str, int]


@dataclass(frozen=True)
class Load:
    common: int  # tokens that all prompts start with
    own: int
    new: int
    requests: int

    @staticmethod
    def parse(text: str) -> "Load":
        return Load(*map(int, text.split(",")))

    def __str__(self) -> str:
        return (f"{self.common} in common + " if self.common else "") + f"{self.own} / {self.new}"


LOADS = [Load(0, 128, 128, 512), Load(0, 1024, 128, 256), Load(4000, 32, 64, 128)]
LONE = Load(0, 32, 64, 21)


@dataclass
class Stream:
    """One answer. The times are on the monotonic clock, which all processes share."""

    sent: float
    first: float = 0
    last: float = 0
    longest_gap: float = 0
    tail: bytes = b""
    tokens: int = 0
    cached: int = 0

    def receive(self, data: bytes) -> bool:
        """Whether the answer is complete."""
        now = time.monotonic()
        if not data or not (self.tail or data.startswith(b"HTTP/1.1 200")):
            raise RuntimeError(f"the server did not answer in full: {self.tail + data!r}")
        self.tail = self.tail[-600:] + data
        if b"data: " in self.tail:
            self.longest_gap = max(self.longest_gap, now - (self.last or now))
            self.first, self.last = self.first or now, now
        if not self.tail.endswith(LAST_CHUNK):
            return False
        usage = dict(re.findall(rb'"(completion|cached)_tokens":(\d+)', self.tail))
        self.tokens, self.cached, self.tail = int(usage[b"completion"]), int(usage.get(b"cached", 0)), b""
        return True


def make_requests(load: Load, vocabulary: int, seed: str) -> list[bytes]:
    chooser = random.Random(seed)
    common = chooser.choices(range(vocabulary), k=load.common)
    settings = {"max_tokens": load.new, "temperature": 0, "ignore_eos": True, "stream": True}
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    requests = []
    for _ in range(load.requests):
        prompt = common + chooser.choices(range(vocabulary), k=load.own)
        body = json.dumps({"prompt": prompt, "stream_options": {"include_usage": True}, **settings})
        requests.append(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return requests


def run_clients(address: Address, queues: list[list[bytes]], start: float) -> list[Stream]:
    """Each queue of requests is one client, with a connection of its own."""
    streams = []
    with selectors.DefaultSelector() as selector:

        def ask(connection: socket.socket, queue: list[bytes]) -> None:
            streams.append(Stream(time.monotonic()))
            connection.sendall(queue[0])
            selector.register(connection, selectors.EVENT_READ, (streams[-1], queue[1:]))

        connections = [socket.create_connection(address) for _ in queues]
        time.sleep(max(start - time.monotonic(), 0))
        for connection, queue in zip(connections, queues, strict=True):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ask(connection, queue)
        by_number = {connection.fileno(): connection for connection in connections}
        while selector.get_map():
            for key, _ in selector.select():
                connection, (stream, queue) = by_number[key.fd], key.data
                if stream.receive(connection.recv(1 << 16)):
                    selector.unregister(connection)
                    ask(connection, queue) if queue else connection.close()
    return streams


def run_load(address: Address, requests: list[bytes], clients: int, processes: int) -> list[Stream]:
    queues = [requests[i::clients] for i in range(min(clients, len(requests)))]
    processes = min(processes, len(queues))
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        start = time.monotonic() + 0.3  # by when every process has its requests and its connections
        shares = pool.starmap(run_clients, [(address, queues[i::processes], start) for i in range(processes)], 1)
    return [stream for share in shares for stream in share]


def describe(streams: list[Stream]) -> str:
    seconds = max(stream.last for stream in streams) - min(stream.sent for stream in streams)
    return (
        f"{sum(stream.tokens for stream in streams) / seconds:9,.0f} output tok/s,"
        f" median first token {1000 * statistics.median(stream.first - stream.sent for stream in streams):6.1f} ms,"
        f" longest gap {1000 * max(stream.longest_gap for stream in streams):6.1f} ms,"
        f" {sum(stream.cached for stream in streams):,} tokens cached"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--llmx", type=Path, action="append", help="a build to time; may be repeated")
    parser.add_argument("--load", type=Load.parse, action="append", help="COMMON,OWN,NEW,REQUESTS; may be repeated")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--processes", type=int, default=8, help="that share the clients")
    parser.add_argument("--rounds", type=int, default=2, help="each has new prompts, so none gains from the last")
    options, server_flags = parser.parse_known_args()
    vocabulary = json.loads((options.model / "config.json").read_text())["vocab_size"]
    for program in options.llmx or [LLMX]:
        began = time.monotonic()
        with running_server(str(options.model), server_flags, program=program.resolve()) as (url, _):
            print(f"{program}, ready after {time.monotonic() - began:.1f} s", flush=True)
            address = ("127.0.0.1", urlsplit(url).port or 0)
            loads = [(LONE, 1)] + [(load, options.clients) for load in options.load or LOADS]
            for load, clients in loads:
                for turn in range(options.rounds):
                    requests = make_requests(load, vocabulary, f"{load} {clients} {turn}")
                    streams = run_load(address, requests, clients, options.processes)
                    if any(stream.tokens != load.new for stream in streams):
                        raise SystemExit(f"error: an answer has not {load.new} tokens")
                    print(f"{load!s:>26}, {clients:3} at once: {describe(streams)}", flush=True)


if __name__ == "__main__":
    main()
