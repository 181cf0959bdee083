"""The penalties, min-p and logit bias, against transformers' processors and OpenAI's formula, by every way in."""

import collections
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from chat_support import make_chat_folder, say
from inference_support import edit_json, generate_rows, llmx, load_theirs, refusal
from serve_support import Server, needs_server

PROMPT = "The café on the corner sells the cakes"
ALL = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.3, "min_p": 0.1}
BIAS = {"5": 4.0, "70": -100.0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_folder(tmp_path_factory.mktemp("model"))


def expected_scores(logits, prompt, answer, row):
    ids, scores = torch.tensor([prompt + answer]), logits[None].clone()
    if "logit_bias" in row:
        biases = [[[int(token)], bias] for token, bias in row["logit_bias"].items()]
        scores = transformers.SequenceBiasLogitsProcessor(biases)(ids, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(row.get("repetition_penalty", 1.0))(ids, scores)
    for token, times in collections.Counter(answer).items():
        scores[0, token] -= times * row.get("frequency_penalty", 0) + row.get("presence_penalty", 0)
    if row.get("temperature"):
        scores = transformers.TemperatureLogitsWarper(row["temperature"])(ids, scores)
        scores = transformers.TopKLogitsWarper(row.get("top_k", len(logits)))(ids, scores)
        scores = transformers.TopPLogitsWarper(row.get("top_p", 1.0))(ids, scores)
        scores = transformers.MinPLogitsWarper(row["min_p"])(ids, scores)
    return scores[0]


@torch.no_grad()
def test_greedy_tokens_are_those_of_transformers(model, tmp_path):
    theirs, _ = load_theirs(model)
    settings = [{}, {"repetition_penalty": 1.5}, {"repetition_penalty": 0.7}, {"presence_penalty": 2}]
    settings += [{"presence_penalty": -1}, {"frequency_penalty": -1}, {"logit_bias": BIAS}, {**ALL, "logit_bias": BIAS}]
    flags = ["--temperature", 0, "-n", 40, "--ignore-eot", "--logits", tmp_path / "logits.npy"]
    rows = generate_rows(model, [{"prompt": PROMPT, **one} for one in settings], *flags)
    assert len({tuple(row["ids"]) for row in rows}) == len(settings)
    for row, written in zip(rows, np.load(tmp_path / "logits.npy").reshape(len(rows), 40, -1), strict=True):
        prompt, ids = row["prompt_ids"], row["ids"]
        logits = theirs(torch.tensor([prompt + ids[:-1]]), logits_to_keep=40).logits[0]
        assert ids == [expected_scores(logits[i], prompt, ids[:i], row).argmax().item() for i in range(40)]
        assert np.abs(written - logits.numpy()).max() < 1e-4
    options = {"do_sample": False, "max_new_tokens": 40, "repetition_penalty": 1.5, "eos_token_id": None}
    assert theirs.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist() == rows[1]["ids"]


@pytest.mark.parametrize("more", [{"temperature": 0.8}, {"temperature": 1.5, "top_k": 30, "top_p": 0.6, "min_p": 0.5}])
@torch.no_grad()
def test_draws_follow_the_processed_distribution(model, more):
    settings, draws = {**ALL, "logit_bias": BIAS, **more}, 2000
    rows = generate_rows(model, [{"prompt": "The", "seed": seed, **settings} for seed in range(draws)], "-n", 1)
    prompt = rows[0]["prompt_ids"]
    logits = load_theirs(model)[0](torch.tensor([prompt])).logits[0, -1]
    expected = draws * expected_scores(logits, prompt, [], settings).softmax(0).numpy()
    found, kept = np.bincount([row["ids"][0] for row in rows], minlength=len(expected)), expected > 0
    assert 1 < kept.sum() < (expected_scores(logits, prompt, [], {**settings, "min_p": 0.0}) > -np.inf).sum()
    assert ((found > 0) == kept).all()
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected)).all()


@needs_server
def test_flags_rows_routes_and_the_models_settings_agree(model, tmp_path):
    messages = [say("user", PROMPT)]
    chat = ["chat", "--messages", "-", "--temperature", 1, "--top-k", 0, "--seed", 3, "-n", 20]
    given = {"input": json.dumps(messages).encode()}
    prompt = llmx(*chat, "-m", model, "--show-prompt", **given).stdout
    generate = ["generate", "-p", prompt, "--seed", 3, "-n", 20]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ALL.items()]
    flags += [f"--logit-bias={token}={bias}" for token, bias in BIAS.items()]
    fields = {**ALL, "logit_bias": BIAS, "seed": 3, "max_tokens": 20}

    expected = generate_rows(model, [{"prompt": prompt, **fields}])[0]["completion"]
    assert expected == llmx(*generate, "-m", model, *flags).stdout != llmx(*generate, "-m", model).stdout
    assert expected + "\n" == llmx(*chat, "-m", model, *flags, **given).stdout

    settled = shutil.copytree(model, tmp_path / "settled")
    edit_json(settled / "generation_config.json", repetition_penalty=1.3, min_p=0.9)
    assert expected == llmx(*generate, "-m", settled, *flags[1:], "--generation-config", "model").stdout
    assert expected != llmx(*generate, "-m", settled, *flags[1:]).stdout
    assert expected + "\n" == llmx(*chat, "-m", settled, *flags[1:], **given).stdout
    with Server(settled, tmp_path / "log", "--batch", 2) as server:
        assert server.ask({"prompt": prompt, **fields})[1]["choices"][0]["text"] == expected
        _, answer = server.ask({"messages": messages, **fields, "repetition_penalty": None}, "/v1/chat/completions")
        assert answer["choices"][0]["message"]["content"] == expected
        _, forced = server.ask({"prompt": "A", "max_tokens": 1, "logit_bias": {"70": 100}, "logprobs": 0})
        assert forced["choices"][0]["text"] == "g" and forced["choices"][0]["logprobs"]["token_logprobs"][0] < -1


def test_bad_values_are_refused_by_name(model):
    assert "expected ID=X" in refusal("generate", "-m", model, "--logit-bias", "5")
    assert "the id 9999" in refusal("chat", "-m", model, "--logit-bias", "9999=1", input=b"")
    assert "--min-p" in refusal("generate", "-m", model, "--min-p", 2)
    row = b'{"prompt": "A", "repetition_penalty": 0}\n'
    assert "repetition_penalty is 0; expected 0.01 to 100" in refusal(
        "generate", "-m", model, "--prompts", "-", input=row
    )
