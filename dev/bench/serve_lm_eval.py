"""Compares the log-likelihoods that lm-evaluation-harness gets from llmx serve with transformers' own.

    pip install 'lm-eval[api]'
    python -m dev.bench.serve_lm_eval --model HuggingFaceTB/SmolLM2-135M-Instruct

Flags that it does not know go to the server. It fails if any is more than 1e-3 apart.
"""

import argparse
import os

import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

from dev.bench.serve import ENDINGS, SUBJECTS
from dev.bench.server import KEY, running_server

TOLERANCE = 1e-3
QUESTIONS = ["Is the sea salty?", "Is 7 an even number? Answer yes or no.", "Where is the Louvre?", "¿Qué hora es?"]
ANSWERS = ["Yes.", "No.", "The Louvre is in Paris, France.", "I'm sorry, I don't know. 🙂"]


def pairs(tokenizer: transformers.PreTrainedTokenizerBase) -> list[tuple[str, str]]:
    """Contexts and continuations. After a short answer in a chat, the likeliest token is the one that ends the turn."""
    plain = [(subject, f" {ending}") for subject in SUBJECTS for ending in ENDINGS[:4]]
    plain.append(("Rivers run down to the sea, and clouds carry them back. " * 12 + "So", " rivers never run dry."))
    for question in QUESTIONS:
        context = f"Q: {question}\nA:\n"
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": question}]
            context = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        plain += [(context, answer) for answer in ANSWERS]
    return plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options, server_flags = parser.parse_known_args()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    os.environ.update(OPENAI_API_KEY=KEY, NO_PROXY="127.0.0.1")

    with running_server(options.model, server_flags) as (url, _):
        harness = LocalCompletionsAPI(
            base_url=f"{url}/completions",
            model="timed",
            tokenizer=options.model,
            tokenizer_backend="huggingface",
            batch_size=8,
        )
        requests = pairs(harness.tokenizer)
        scores = harness.loglikelihood(
            [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(requests)], True
        )

    worst, same_verdicts, endings = 0.0, 0, 0
    for pair, (score, is_greedy) in zip(requests, scores, strict=True):
        context, continuation = harness._encode_pair(*pair)  # where the harness cuts the ids
        with torch.no_grad():
            logprobs = theirs(torch.tensor([context + continuation])).logits[0, len(context) - 1 :].log_softmax(-1)
        likeliest = logprobs.argmax(-1).tolist()
        worst = max(worst, abs(score - logprobs[range(len(continuation)), continuation].sum().item()))
        same_verdicts += is_greedy == (likeliest[:-1] == continuation)
        endings += likeliest[-1] == harness.eot_token_id
    print(f"{len(requests)} requests, {endings} of which draw end-of-text: log-likelihoods within {worst:.1e}")
    print(f"{same_verdicts} agree on whether the continuation is the greedy one")
    raise SystemExit(0 if worst <= TOLERANCE and same_verdicts == len(requests) else 1)


if __name__ == "__main__":
    main()
