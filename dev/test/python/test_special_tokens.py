"""Training and generation agree on begin-of-text, and special tokens in text are never read as text in silence."""

import json
import os
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

from dev.test.python.inference_support import (
    END,
    corpus,
    front,
    generate_rows,
    llmx,
    make_folder,
    make_tokenizer,
    refusal,
)
from dev.test.python.mock_hub import REPOSITORY, MockHub

BEGIN = "<|begin|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer puts BEGIN before every text."""
    return make_folder(tmp_path_factory.mktemp("model"), "llama3")


@pytest.fixture(scope="module")
def encode(model):
    theirs = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))

    def ids(text, special=True):
        theirs.encode_special_tokens = not special
        return theirs.encode(text, add_special_tokens=False).ids

    return ids


def prepare(tokenizer, rows, folder, *flags):
    """Returns the shard's ids, and what was said."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = folder / "data"
    done = front("prepare", folder / "rows.jsonl", "--tokenizer", tokenizer, "-o", out, "--val-tokens", 0, *flags)
    count = np.fromfile(out / "train_000000.bin", np.int32, 3)[2]
    return np.fromfile(out / "train_000000.bin", np.uint16, count, offset=1024).tolist(), done.stderr


def test_every_document_begins_once(model, encode, tmp_path):
    rows = [{"text": "a"}, {"text": f"{BEGIN}b{END}"}, {"text": f"{END}c"}]
    rows += [{"prompt": prompt, "completion": "e"} for prompt in ("d", f"{BEGIN}d")]
    ids, said = prepare(model, rows, tmp_path, "--special")
    assert ids == encode("".join(END + BEGIN + text for text in ("a", "b", "c", "de", "de")))
    assert said == ""
    answers = generate_rows(model, ["a", f"{BEGIN}a"], "-n", 1)
    assert [row["prompt_ids"] for row in answers] == [ids[1:3]] * 2
    score = ["eval", "--model", model, "--text", "-", "--json", "--special"]
    losses = [json.loads(llmx(*score, input=text.encode()).stdout)["loss"] for text in ("a b", f"{BEGIN}a b")]
    assert losses[0] == losses[1]


def test_a_separator_that_is_begin_of_text_is_not_repeated(encode, tmp_path):
    tokenizer = make_tokenizer("llama3")
    tokenizer.eos_token = BEGIN
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    ids, _ = prepare(tmp_path / "tokenizer", [{"text": "a"}, {"text": f"{BEGIN}b"}], tmp_path, "--special")
    assert ids == encode(f"{BEGIN}a{BEGIN}b")
    pairs = [{"prompt": prompt, "completion": "e"} for prompt in ("d", f"{BEGIN}d")]
    assert prepare(tmp_path / "tokenizer", pairs, tmp_path)[0] == encode(f"{BEGIN}de" * 2)


def test_spelled_tokens_stay_text_with_a_notice(model, encode, tmp_path):
    text = f"a{END}b"
    ids, said = prepare(model, [{"text": text}], tmp_path)
    assert ids == encode(END + BEGIN) + encode(text, special=False)
    tokenized = front("tokenize", "--tokenizer", model, text=text)
    assert list(map(int, tokenized.stdout.split())) == ids[2:]
    scored = llmx("eval", "--model", model, "--text", tmp_path / "rows.jsonl", "--json")
    assert json.loads(scored.stdout)["tokens"] == len(ids) - 2
    for notice in (said, tokenized.stderr, scored.stderr):
        assert END in notice and "--special" in notice
    assert prepare(model, [{"text": "a <| b"}], tmp_path)[1] == ""


def test_added_tokens_that_the_model_lacks_matter_only_in_a_text(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<tool {number}>" for number in range(5)])  # the model has three spare rows
    tokenizer.save_pretrained(folder)
    assert generate_rows(folder, ["a<tool 0>"], "-n", 1)[0]["prompt_ids"] == tokenizer("a<tool 0>").input_ids
    (tmp_path / "text.txt").write_text("a<tool 4>")
    for command in [("generate", "--prompt", "a<tool 4>"), ("eval", "--text", tmp_path / "text.txt")]:
        assert str(len(tokenizer) - 1) in refusal(*command, "--model", folder)


def test_tokenizer_may_be_a_hub_name(model, encode, tmp_path):
    hub = MockHub(model)
    env = {"PATH": os.environ["PATH"], "HF_HOME": str(tmp_path / "cache"), "HF_ENDPOINT": hub.front.url}
    (text := tmp_path / "text.txt").write_text(corpus(40))
    small = ["--layers", 1, "--channels", 16, "--context", 16, "-x", 1, "-s", 0, "--threads", 1]
    try:
        ids = front("tokenize", "--tokenizer", REPOSITORY, text="The café", env=env).stdout.split()
        assert list(map(int, ids)) == encode("The café")
        for command in [
            ("prepare", text, "--out", tmp_path / "data"),
            ("train", "--data", tmp_path / "data", "-v", 0, *small),
            ("train", "--text", text, "--out", tmp_path / "run", *small),
            ("eval", "--model", tmp_path / "run", "--text", text),
            ("convert", tmp_path / "run", tmp_path / "run.gguf"),
        ]:
            llmx(*command, "--tokenizer", REPOSITORY, env=env, program="llmx" if "prepare" in command else "llmx-cpu")
        assert "model.safetensors" not in hub.downloads()
    finally:
        hub.close()
