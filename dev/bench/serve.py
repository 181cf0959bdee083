"""Times llmx serve through OpenAI's client: greedy requests one at a time, then all at once.

    python -m dev.bench.serve --model openai-community/gpt2

Flags that it does not know, such as --device or --weights, go to the server. It fails if any answer differs.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import openai

from dev.bench.server import KEY, running_server

SUBJECTS = ["The old lighthouse", "My neighbour's dog", "A new theory", "Our city council"]
ENDINGS = ["is", "was never", "had, until last winter,", "will", "seems to", "and", "once", "could not explain why"]


def prompts(count: int) -> list[str]:
    return [f"{i + 1}. {SUBJECTS[i % 4]} {ENDINGS[i // 4 % 8]}" for i in range(count)]


def timed_round(client: openai.OpenAI, texts: list[str], tokens: int, at_once: int) -> tuple[float, list[str]]:
    """Tokens a second, and the answers."""

    def complete(prompt: str) -> str:
        answer = client.completions.create(
            model="timed", prompt=prompt, max_tokens=tokens, temperature=0, extra_body={"ignore_eos": True}
        )
        return answer.choices[0].text

    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        answers = list(pool.map(complete, texts))
    return len(texts) * tokens / (time.perf_counter() - began), answers


def compare(client: openai.OpenAI, requests: int, tokens: int, rounds: int) -> bool:
    texts = prompts(requests)
    timed_round(client, texts, 2, requests)  # opens the connections and touches every slot
    results: dict[int, list[tuple[float, list[str]]]] = {1: [], requests: []}
    for _ in range(rounds):
        for at_once, found in results.items():
            found.append(timed_round(client, texts, tokens, at_once))
    medians = {}
    for at_once, found in results.items():
        speeds = [speed for speed, _ in found]
        medians[at_once] = statistics.median(speeds)
        print(f"{at_once:3} at once: {medians[at_once]:8.1f} tok/s ({min(speeds):.1f} to {max(speeds):.1f})")
    answers = [answers for found in results.values() for _, answers in found]
    same = sum(len(set(versions)) == 1 for versions in zip(*answers, strict=True))
    print(f"{medians[requests] / medians[1]:.1f} times the throughput; {same} of {requests} answers are the same")
    return same == requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=32, help="of each completion")
    parser.add_argument("--rounds", type=int, default=3)
    options, server_flags = parser.parse_known_args()
    with running_server(options.model, server_flags) as (url, _):
        client = openai.OpenAI(base_url=url, api_key=KEY, http_client=openai.DefaultHttpxClient(trust_env=False))
        all_same = compare(client, options.requests, options.tokens, options.rounds)
    raise SystemExit(0 if all_same else 1)


if __name__ == "__main__":
    main()
