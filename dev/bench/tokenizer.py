"""Times `llmx tokenize` beside tiktoken on one thread, and checks that they give the same ids.

    python dev/bench/tokenizer.py GPT2_FOLDER TEXT_FILE...

Our time is the whole command's: starting, loading the tokenizer, reading, encoding and printing. tiktoken's is one
`encode_to_numpy` call on text in memory, its fastest form. Each is processor time (user and system), so that other
work on the machine counts less, and is the best of several rounds, taken in turn.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tiktoken
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str  # type: ignore[import-untyped]

LLMX = Path(__file__).parents[2] / "llmx"


def load_tiktoken(folder: Path) -> tiktoken.Encoding:
    names = ("vocab.bpe", "encoder.json") if (folder / "vocab.bpe").exists() else ("merges.txt", "vocab.json")
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # or it would keep copies of the files
    ranks = data_gym_to_mergeable_bpe_ranks(str(folder / names[0]), str(folder / names[1]))
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def processor_time() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds(work: Callable[[], object]) -> float:
    start = processor_time()
    work()
    return processor_time() - start


def race(folder: Path, rival: tiktoken.Encoding, path: Path, rounds: int) -> str:
    data = path.read_bytes()
    text = data.decode()
    command = [str(LLMX), "tokenize", "--threads", "1", "--tokenizer", str(folder), str(path)]
    ids = np.fromstring(subprocess.check_output(command), dtype=np.uint32, sep=" ")
    if not np.array_equal(ids, rival.encode_to_numpy(text, disallowed_special=())):
        sys.exit(f"{path}: the ids differ")
    ours = start_up = theirs = float("inf")
    for _ in range(rounds):
        ours = min(ours, seconds(lambda: subprocess.check_call(command, stdout=subprocess.DEVNULL)))
        start_up = min(start_up, seconds(lambda: subprocess.check_output([*command[:-1], os.devnull])))
        theirs = min(theirs, seconds(lambda: rival.encode_to_numpy(text, disallowed_special=())))
    megabytes = len(data) / 1e6
    return (
        f"{path.name:24} {megabytes:7.1f} {megabytes / ours:10.1f} {megabytes / theirs:14.1f} "
        f"{theirs / ours:6.1f} {start_up * 1e3:17.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", type=Path, help="a folder with GPT-2's vocabulary and merges")
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 files")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rival = load_tiktoken(arguments.tokenizer)
    print(f"{'text':24} {'MB':>7} {'llmx MB/s':>10} {'tiktoken MB/s':>14} {'ratio':>6} {'llmx start-up ms':>17}")
    for path in arguments.texts:
        print(race(arguments.tokenizer, rival, path, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
