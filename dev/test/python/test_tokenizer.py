"""`llmx tokenize` and `llmx prepare` against tiktoken, tokenizers and transformers."""

import functools
import gzip
import hashlib
import json
import lzma
import os
import random
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from dev.test.python.inference_support import TEKKEN_PATTERN

LLMX = Path(__file__).parents[3] / "llmx"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
FRAGMENTS = [
    *" \n\t\r\v\f\x1c\x85\xa0\u2003\u2028\u3000\u180e\u200b\ufeff\0\x04'.,!-_<|>0719²½٣aeIKsSdMtſßé@[`{",
    *"你好世界。，、かが한국\u1112\u1161\u11abшибкаक़ि्😀👍🏽\u200d\u0301\u0323\u0338\u212b\u0958\u2000",
    *["  ", "   ", "\n\n", "\r\n", " the", "ing", "'s", "'LL", "'ll", "'Re", "'ve", "2024", "internationalisation"],
    *["<|endoftext|>", "<|im_start|>", "<tool>", "<tool> x", "<left>", "<right>", "<é>", "<e\u0301>"],
]


def llmx(*arguments, stdin=b""):
    done = subprocess.run([LLMX, *map(str, arguments)], input=stdin, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def encode(tokenizer, text, *flags):
    return [int(word) for word in llmx("tokenize", "--tokenizer", tokenizer, *flags, stdin=text.encode()).split()]


def assert_same(ours, theirs):
    """Shows the first difference; pytest's own report on long lists takes minutes."""
    if ours != theirs:
        at = next(
            (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs))
        )
        pytest.fail(f"at {at}: {ours[max(at - 3, 0) : at + 5]} != {theirs[max(at - 3, 0) : at + 5]}")


def awkward_text(seed, fragments):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=fragments))


def shard_ids(folder, split):
    return [
        token for path in sorted(folder.glob(f"{split}_*.bin")) for token in np.fromfile(path, "<u2")[512:].tolist()
    ]


def download(model, *names):
    return [Path(hf_hub_download(model, name)) for name in names]


@pytest.fixture(scope="module")
def data():
    if "LLMX_TEST_DATA" not in os.environ:
        pytest.skip("LLMX_TEST_DATA is not set")
    return Path(os.environ["LLMX_TEST_DATA"]) / "data"


@pytest.fixture(scope="module")
def gpt2_files():
    return download("openai-community/gpt2", "tokenizer.json", "merges.txt", "vocab.json")


@pytest.fixture(scope="module")
def gpt2(gpt2_files):
    return gpt2_files[0]


@pytest.fixture(scope="module")
def rival(gpt2_files):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        ranks = data_gym_to_mergeable_bpe_ranks(str(gpt2_files[1]), str(gpt2_files[2]))
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def test_public_data_gives_tiktokens_ids(data, rival):
    paths = [path for path in sorted(data.rglob("*")) if path.is_file()]
    assert len(paths) >= 4
    for path in paths:
        text = (lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()).decode()
        assert_same(encode(data / "gpt2", text), rival.encode_ordinary(text))


def test_random_unicode_gives_tiktokens_ids_and_decodes_back(gpt2, rival):
    text = awkward_text(1, 800_000) + "".join(random.Random(2).choices(CHARACTERS, k=100_000))
    ids = llmx("tokenize", "--tokenizer", gpt2, stdin=text.encode())
    assert_same([int(word) for word in ids.split()], rival.encode_ordinary(text))
    assert_same(llmx("tokenize", "--tokenizer", gpt2, "--decode", stdin=ids), text.encode())


def test_long_words_give_tiktokens_ids(gpt2, rival):
    letters = random.Random(3)
    words = ["".join(letters.choices("aeinrst", k=length)) for length in [*range(120, 140), 5000, 100_000]]
    text = " ".join([*words, "A" * 1_000_000, "\n" * 100_000, "=" * 9999, "你好" * 5000, "9" * 1001])
    assert_same(encode(gpt2, text), rival.encode_ordinary(text))


def test_every_code_point_has_tiktokens_class(tmp_path):
    """With a token for a probe and any next byte, ids show whether a character joins a letter, a digit or a sign."""
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [bytes([probe, byte]) for probe in b"a1!" for byte in range(256)]
    header = np.zeros(256, "<i4")
    header[:4] = 20240328, 2, len(tokens) + 1, len(tokens)
    path = tmp_path / "probe.bin"
    path.write_bytes(header.tobytes() + b"".join(bytes([len(token)]) + token for token in [*tokens, b"<|endoftext|>"]))
    ranks = {token: rank for rank, token in enumerate(tokens)}
    probe = tiktoken.Encoding("probe", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    for start in range(0, len(CHARACTERS), 1 << 17):
        text = "".join(f"a{char}\n1{char}\n!{char}\n" for char in CHARACTERS[start : start + (1 << 17)])
        assert_same(encode(path, text), probe.encode_ordinary(text))


def split(pattern, behavior="isolated"):
    return [
        pre_tokenizers.Split(Regex(pattern), behavior, invert=behavior == "removed"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]


@functools.cache
def trained_bytes():
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.decoder = tokenizers.decoders.ByteLevel()
    made.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    made.train_from_iterator((awkward_text(seed, 10) for seed in range(4000)), trainer)
    return made.to_str()


def train_family(family):
    """A tokenizer with the settings of a family's published one. Its merges cross whatever its pattern lets them."""
    made = tokenizers.Tokenizer.from_str(trained_bytes())
    made.model.ignore_merges = family == "llama3"
    steps = {
        "llama3": split(LLAMA3),
        "qwen2": split(QWEN2),
        "smollm2": [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)],
        "numbers": [pre_tokenizers.Digits(False), *split(LLAMA3)],
        # These go to PCRE2.
        "tekken": split(TEKKEN_PATTERN),
        "stages": [split(r"\p{N}{1,3}")[0], split(r"[一-龥\u3040-ゟ]+|\p{Hangul}+")[0], *split(r"[^\S\n]?\P{Z}+|\s+$")],
        "gaps": split(r"(?<=[a-z])\d+|^\p{Lu}|(?i:'s|'ll)| ?(?>\p{L}+)|[\x21-\x2f\]]{2}|\p{Han}\z", "removed"),
    }
    made.pre_tokenizer = pre_tokenizers.Sequence(steps[family])
    made.add_special_tokens(["<|endoftext|>", "<|im_start|>"])
    made.add_tokens([AddedToken(text, normalized=False) for text in ["<tool>", "<tool> x"]])
    made.add_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True), AddedToken("<é>")])
    if family == "qwen2":
        made.normalizer = normalizers.NFC()
    if family == "llama3":
        begin = [("<|im_start|>", made.token_to_id("<|im_start|>"))]
        template = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=begin)
        made.post_processor = processors.Sequence([processors.ByteLevel(), template])
        # Without these merges, only `ignore_merges` can reach their tokens.
        described = json.loads(made.to_str())
        del described["model"]["merges"][2000:]
        made = tokenizers.Tokenizer.from_str(json.dumps(described))
    return made


def assert_encodes_like(folder, theirs, text):
    assert_same(encode(folder, text, "--special"), theirs.encode(text, add_special_tokens=False).ids)
    theirs.encode_special_tokens = True
    assert_same(encode(folder, text), theirs.encode(text, add_special_tokens=False).ids)
    theirs.encode_special_tokens = False


def assert_saved_copy_loads_in_transformers(folder, theirs, out):
    from transformers import AutoTokenizer

    text = awkward_text(6, 20_000)
    llmx("prepare", "-", "--tokenizer", folder, "--out", out, stdin=b"Some text to go with it.")
    assert_same(AutoTokenizer.from_pretrained(out)(text)["input_ids"], theirs.encode(text).ids)
    assert_same(encode(out, text), encode(folder, text))


@pytest.mark.parametrize("family", ["llama3", "qwen2", "smollm2", "numbers", "tekken", "stages", "gaps"])
def test_families_give_the_ids_of_tokenizers(family, tmp_path):
    theirs = train_family(family)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert_encodes_like(tmp_path, theirs, awkward_text(5, 100_000))
    assert_saved_copy_loads_in_transformers(tmp_path, theirs, tmp_path / "out")


def test_pcre2_tells_of_a_character_that_its_unicode_lacks(tmp_path):
    train_family("tekken").save(str(tmp_path / "tokenizer.json"))
    command = [LLMX, "tokenize", "--tokenizer", tmp_path]
    for text, said in [("a\U000e1234b\U000e1235", b"U+E1234"), ("a你b", b"")]:
        lines = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stderr.splitlines()
        assert [said in line for line in lines] == [True] * bool(said)


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers_give_the_ids_of_tokenizers(model, tmp_path):
    path, _ = download(model, "tokenizer.json", "tokenizer_config.json")
    theirs = tokenizers.Tokenizer.from_file(str(path))
    assert_encodes_like(path.parent, theirs, awkward_text(7, 100_000))
    assert_saved_copy_loads_in_transformers(path.parent, theirs, tmp_path)


def test_nfc_is_pythons(tmp_path):
    train_family("qwen2").save(str(tmp_path / "tokenizer.json"))
    changing = [char for char in CHARACTERS if unicodedata.ucd_3_2_0.decomposition(char)]
    marks = [char for char in CHARACTERS if unicodedata.ucd_3_2_0.combining(char)]
    text = "".join(random.Random(8).choices([*changing, *marks * 10, *"aeo \u1100\u1161\u11a8" * 500], k=200_000))
    text += unicodedata.normalize("NFD", "".join(changing) + "한국어")
    ids = llmx("tokenize", "--tokenizer", tmp_path, stdin=text.encode())
    decoded = llmx("tokenize", "--tokenizer", tmp_path, "--decode", stdin=ids).decode()
    assert_same(decoded, unicodedata.normalize("NFC", text))


def test_training_learns_the_merges_that_tokenizers_learns(tmp_path):
    text = (Path(__file__).read_text() + awkward_text(9, 30_000)).replace("\r", "")
    (tmp_path / "text.txt").write_bytes(text.encode())
    llmx("prepare", tmp_path / "text.txt", "--raw", "--split", "file", "--vocab-size", 2000, "--out", tmp_path / "out")
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1999, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    theirs.train_from_iterator([text], trainer)
    ours = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    assert_same(json.loads(ours.to_str())["model"]["merges"], json.loads(theirs.to_str())["model"]["merges"])
    assert_same(
        shard_ids(tmp_path / "out", "val") + shard_ids(tmp_path / "out", "train"), [1999, *theirs.encode(text).ids]
    )


def test_json_lines_give_end_of_text_then_tiktokens_ids(gpt2, rival, tmp_path):
    documents = [awkward_text(seed, seed % 200) for seed in range(6000)]
    rows = "".join(
        json.dumps({"id": i, "text": text}, ensure_ascii=i % 2 == 0) + "\n" for i, text in enumerate(documents)
    )
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(rows.encode(), 1))
    llmx("prepare", tmp_path / "rows.jsonl.gz", "--tokenizer", gpt2, "--shard-tokens", 200_000, "--out", tmp_path)
    expected = [token for text in documents for token in [50256, *rival.encode_ordinary(text)]]
    assert_same(shard_ids(tmp_path, "val") + shard_ids(tmp_path, "train"), expected)


def test_tiny_shakespeare_gives_the_shards_of_llmc(data, tmp_path):
    llmx("prepare", data / "tinyshakespeare" / "input.txt", "--tokenizer", data / "gpt2", "--out", tmp_path)
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.glob("*_0*.bin")} == {
        "val_000000.bin": "fe99db720dc7c83e694806d4e047a952909411da1daccde4ccc2e55f40882a62",
        "train_000000.bin": "8a70606be574040c26d225694f5f9759973b419852d22f7fe5c118e1b359dcc8",
    }
