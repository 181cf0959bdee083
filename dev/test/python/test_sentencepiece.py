"""SentencePiece-style tokenizers, in each form that Llama 2, TinyLlama and Mistral publish, against transformers."""

import json
import random

import numpy as np
import pytest
import transformers

from dev.test.python.inference_support import front, llmx, make_sentencepiece

FRAGMENTS = [
    *" \n\t\r\0▁'.,!<>0719aeisé你好한😀\u0301\xa0",
    *[" ", "  ", "   ", "\n\n", " the", "the", "ing", " a", "2024", "<0x41>", "<s>", "</s>", "<unk>", "[X]", "<tool>"],
]
UNSEEN = "жщ𝒳🚀"  # no token has these


def awkward_text(seed, count, fragments=(*FRAGMENTS, *UNSEEN)):
    return "".join(random.Random(seed).choices(fragments, k=count))


# Short ones, since what comes first matters.
TEXTS = ["", " ", "▁a", "<s>", "</s> a", "<tool>a", *(awkward_text(seed, 1 + seed % 30) for seed in range(300))]


def metaspace(scheme, split=False):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return {"normalizer": None, "pre_tokenizer": step}


REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
OLD_METASPACE = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", **ROLES}
LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False, **ROLES}
# name: changes to tokenizer.json, tokenizer_config.json, and the model's type
FORMS = {
    "llama2": ({}, {**LLAMA, "legacy": False}, "llama"),
    "llama-legacy": ({}, {**LLAMA, "legacy": True, "tokenizer_class": "LlamaTokenizerFast"}, "llama"),
    "llama-no-space": (metaspace("first"), {**LLAMA, "add_prefix_space": False}, "llama"),
    "llama-no-roles": ({}, {"tokenizer_class": "LlamaTokenizer", "legacy": None, "add_prefix_space": None}, None),
    "mistral-normalizers": ({}, {**LLAMA, "legacy": False}, "mistral"),
    "mistral-metaspace": (metaspace("first"), {**LLAMA, "legacy": True}, "mistral"),
    "always": (metaspace("always"), GENERIC, "llama"),
    "never": ({**metaspace("never", split=True), "post_processor": None}, GENERIC, None),
    "old-metaspace": ({"normalizer": None, "pre_tokenizer": OLD_METASPACE}, GENERIC, None),
    "replace-alone": ({"normalizer": REPLACE}, GENERIC, None),
}


@pytest.fixture(scope="module")
def described():
    made = make_sentencepiece([awkward_text(seed, 10, FRAGMENTS) for seed in range(2000)], 900, words=False)
    made.add_special_tokens([transformers.AddedToken("[X]", rstrip=True, normalized=False)])
    made.add_tokens([transformers.AddedToken("<tool>", normalized=True)])
    return made.to_str()


def write_folder(folder, described, changes, settings, model_type=None):
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps({**json.loads(described), **changes}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def prepared_ids(tokenizer, rows, out, *flags):
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    front("prepare", "-", "--format", "jsonl", "--tokenizer", tokenizer, "--out", out, *flags, text=lines)
    shards = [out / "val_000000.bin", out / "train_000000.bin"]
    return [i for path in shards for i in np.fromfile(path, "<u2")[512:][: np.fromfile(path, "<i4", 3)[2]].tolist()]


@pytest.mark.parametrize("form", FORMS)
def test_form_gives_the_ids_of_transformers(form, described, tmp_path):
    folder = write_folder(tmp_path / "theirs", described, *FORMS[form])
    theirs = transformers.AutoTokenizer.from_pretrained(folder)

    # Each row is a text of its own. Those are left out whose ends `prepare` would take for its own separators.
    texts = [text for text in TEXTS if text and not text.startswith(("<s>", "</s>")) and not text.endswith("</s>")]
    for flags, as_text in [(["--special"], False), ([], True)]:
        expected = [i for ids in theirs(texts, split_special_tokens=as_text).input_ids for i in [2, *ids]]
        assert prepared_ids(folder, [{"text": text} for text in texts], tmp_path / "out", *flags) == expected

    copy = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert copy(TEXTS).input_ids == theirs(TEXTS).input_ids
    assert (copy.special_tokens_map, copy.padding_side) == (theirs.special_tokens_map, theirs.padding_side)
    for text in ["</s> a<s>b", " " + awkward_text(1, 3000).replace("<tool>", "")]:
        ids = theirs(text, add_special_tokens=False).input_ids
        for source in (folder, tmp_path / "out"):
            assert front("tokenize", "--tokenizer", source, "--special", text=text).stdout.split() == [*map(str, ids)]
        assert front("tokenize", "--tokenizer", folder, "--decode", text=str(ids)).stdout == copy.decode(ids)


def test_a_long_text_gets_one_space_in_front(described, tmp_path):
    """It is encoded in parts of about a MiB."""
    folder = write_folder(tmp_path / "theirs", described, *FORMS["mistral-normalizers"])
    (tmp_path / "long.txt").write_text(text := awkward_text(2, 1000, "你好한😀жщ.") * 1000)
    ids = front("tokenize", "--tokenizer", folder, tmp_path / "long.txt").stdout
    assert front("tokenize", "--tokenizer", folder, "--decode", text=ids).stdout == text
    front("prepare", tmp_path / "long.txt", "--tokenizer", folder, "--out", tmp_path / "out")
    count = sum(np.fromfile(path, "<i4", 3)[2] for path in (tmp_path / "out").glob("*_0*.bin"))
    assert count == 2 + ids.count(" ") + 1


def test_a_completion_continues_its_prompt(described, tmp_path):
    folder = write_folder(tmp_path / "theirs", described, *FORMS["mistral-normalizers"])
    rows = [{"prompt": "the 7=", "completion": completion} for completion in ["7", " the"] * 20]
    ids = prepared_ids(folder, rows, tmp_path / "out")
    text = transformers.AutoTokenizer.from_pretrained(folder).decode(ids)
    assert sorted(text.split("</s><s> ")) == ["", *["the 7= the"] * 20, *["the 7=7"] * 20]


def added(content, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}
    return {"added_tokens": [{"id": 2000, "content": content, **usual, **flags}]}


@pytest.mark.parametrize(
    ("changes", "settings", "named"),
    [
        ({"normalizer": {"type": "Precompiled"}}, GENERIC, "normalizer.type"),
        ({"normalizer": {"type": "Prepend", "prepend": "▁"}}, GENERIC, "without Replace"),
        ({"normalizer": {**REPLACE, "content": "_"}}, GENERIC, "normalizer.content"),
        ({"normalizer": None}, GENERIC, "Metaspace alone"),
        ({"pre_tokenizer": OLD_METASPACE}, GENERIC, "Metaspace alone"),
        ({"normalizer": None, "pre_tokenizer": {"type": "Whitespace"}}, GENERIC, "pre_tokenizer.type"),
        (metaspace("twice"), GENERIC, "prepend_scheme"),
        ({"decoder": {"type": "WordPiece"}}, GENERIC, "decoder.type"),
        (added("▁<PRE>"), GENERIC, "holds U+2581"),
        (added("<0x0A>"), GENERIC, "no token <0x0A>"),
        (added("<left>", normalized=True, lstrip=True), GENERIC, "strips white space"),
        (added("ж", normalized=True), GENERIC, "one character"),
        ({}, {**LLAMA, "tokenizer_class": "CodeLlamaTokenizer"}, "CodeLlamaTokenizer"),
        ({}, {**LLAMA, "added_tokens_decoder": {}}, "added tokens"),
    ],
)
def test_what_could_give_other_ids_is_refused(changes, settings, named, described, tmp_path):
    folder = write_folder(tmp_path / "theirs", described, changes, settings)
    assert named in llmx("tokenize", "--tokenizer", folder, input=b"a", program="llmx", fails=True).stderr
