"""Runs llmx as a user would, and makes small models with transformers to hold it against."""

import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from dev.test.python.llama_server import LLAMA_SERVER, llama_server

ROOT = Path(__file__).resolve().parents[3]
ENGINE = os.environ.get("LLMX_TEST_ENGINE", "llmx-cpu")
END = "<|endoftext|>"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PROMPTS = [
    "The meaning of life is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):\n    if n < 2:\n",
    "Q: What is 1234 + 56789?\nA:",
    "I'LL say it's   fine,\t\tand they've\n\n\ngone",
    "Le café de l'hôtel était fermé, alors",
    "東京は日本の首都です。",
    "Emoji 🙂🚀 and a cafe\u0301 walk into",
    "The end.<|endoftext|>A new story",
    "<|im_start|>user\nName three rivers.<|im_end|>\n<|im_start|>assistant\n",
    "A",
    " leading and trailing spaces  ",
    "ROMEO:\nBut soft, what light",
    "In 1969, astronauts",
    '{"name": "Ada", "born":',
    "Москва — столица",
    "1, 2, 3, 5, 8, 13,",
    "Dear Sir or Madam,\r\n\r\nI am writing to",
    "Photosynthesis is the process by which plants turn light into chemical energy. " * 3 + "In short,",
    "https://example.org/search?q=",
]

needs_llama_cpp = pytest.mark.skipif(not LLAMA_SERVER, reason="llama-server is not on PATH or in LLMX_LLAMA_CPP")


def llmc_fixtures():
    """Their folder. Without it the running test skips."""
    if "LLMX_TEST_DATA" not in os.environ:
        pytest.skip("LLMX_TEST_DATA is not set")
    if not (folder := ROOT / os.environ["LLMX_TEST_DATA"] / "compat/fixtures").exists():
        pytest.skip("LLMX_TEST_DATA has no compat/fixtures")
    return folder


def llmx(*arguments, fails=False, env=None, program=ENGINE, **options):
    """The engine, with no way to reach a hub unless `env` gives one."""
    command = [ROOT / program, *map(str, arguments)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"} if env is None else env
    done = subprocess.run(command, capture_output=True, env=environment, timeout=7200, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == int(fails), done.stderr
    return done


def front(*arguments, text="", env=None):
    """The llmx command itself, which has `prepare` and `tokenize`."""
    return llmx(*arguments, input=text.encode(), env=env, program="llmx")


def refusal(*arguments, **options):
    done = llmx(*arguments, fails=True, **options)
    assert done.stdout == ""
    return done.stderr


def generate_rows(model, rows, *flags, **options):
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    done = llmx("generate", "--model", model, "--prompts", "-", "--ids", *flags, input=lines, **options)
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def load_theirs(name):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def assert_continues_with(completion, tokenizer, ids):
    """A completion keeps a first space, which a SentencePiece-style tokenizer drops from the start of a text."""
    opened = [tokenizer.eos_token_id, *ids]
    text = tokenizer.decode(opened, clean_up_tokenization_spaces=False).removeprefix(tokenizer.eos_token)
    if "\ufffd" in text and tokenizer.backend_tokenizer.model.byte_fallback:
        assert "\ufffd" in completion  # tokenizers gives up on a whole run of byte tokens, and we on the broken ones
    else:
        assert completion == text


@torch.no_grad()
def logits_of_the_same_text(ours, theirs, prompts, tokens, scratch):
    """Asserts the same prompt ids, greedy tokens and text as transformers. Returns our logits and its own."""
    model, tokenizer = load_theirs(theirs)
    flags = ["--temperature", 0, "--max-tokens", tokens, "--ignore-eot", "--logits", scratch / "logits.npy"]
    rows = generate_rows(ours, prompts, *flags)
    logits = torch.from_numpy(np.load(scratch / "logits.npy"))
    expected = []
    for prompt, row in zip(prompts, rows, strict=True):
        assert row["prompt_ids"] == tokenizer(prompt).input_ids
        # Agreeing at every position of our sequence is agreeing on the whole greedy continuation.
        their_logits = model(torch.tensor([row["prompt_ids"] + row["ids"][:-1]]), logits_to_keep=tokens).logits[0]
        assert row["ids"] == their_logits.argmax(-1).tolist()
        assert_continues_with(row["completion"], tokenizer, row["ids"])
        expected.append(their_logits)
    return logits, torch.cat(expected)


def assert_generates_like(ours, theirs, prompts, tokens, scratch, tolerance):
    """The same, and logits within the tolerance. Returns their largest gap."""
    logits, expected = logits_of_the_same_text(ours, theirs, prompts, tokens, scratch)
    worst = (logits - expected).abs().max().item()
    assert worst < tolerance
    return worst


def assert_generates_like_gpt2(ours, theirs, prompts, tokens, scratch):
    """For OpenAI's 124M and its fine-tunes. At a few positions fp32's rounding shifts a whole row of their logits,
    which changes no probability: PyTorch's own are up to 8e-3 from float64's there. So log-probabilities must be within
    1e-3, as must the logits of nine rows in ten. The shifted rows may differ by 2e-2, as each side has such an error.
    """
    logits, expected = logits_of_the_same_text(ours, theirs, prompts, tokens, scratch)
    unshifted = (logits.log_softmax(1) - expected.log_softmax(1)).abs().max().item()
    gaps = (logits - expected).abs().amax(1)
    print(f"\n{theirs}: the same text; log-probabilities within {unshifted:.1e}, logits within {gaps.max():.1e}")
    print(f"{(gaps < 1e-3).sum()} of {len(gaps)} rows of logits within 1e-3; first rows {gaps[::tokens].max():.1e}")
    assert unshifted < 1e-3
    assert (gaps < 1e-3).float().mean() >= 0.9
    assert gaps.max() < 2e-2


def assert_same_probabilities_in_llama_cpp(folder, prompts, scratch, tolerance):
    """Of a random model's GGUF export, whose head this changes. Returns what converting it said."""
    model, tokenizer = load_theirs(folder)
    for token, row in enumerate(model.lm_head.weight.data):  # llama.cpp refuses to return text that is not UTF-8
        row *= (
            token < len(tokenizer) and token not in tokenizer.added_tokens_decoder and tokenizer.decode(token).isascii()
        )
    model.save_pretrained(folder)
    said = llmx("convert", folder, scratch / "model.gguf").stderr
    rows = generate_rows(folder, prompts, "-n", 1, "--logits", scratch / "logits.npy")
    ours = torch.from_numpy(np.load(scratch / "logits.npy")).log_softmax(1)
    with llama_server(scratch / "model.gguf") as ask:
        for row, expected in zip(rows, ours, strict=True):
            assert ask("/tokenize", content=row["prompt"], add_special=True)["tokens"] == row["prompt_ids"]
            answer = ask("/completion", prompt=row["prompt"], n_predict=1, temperature=0, n_probs=20)
            top = answer["completion_probabilities"][0]["top_logprobs"]
            assert len(top) == 20
            assert max(abs(token["logprob"] - expected[token["id"]]) for token in top) < tolerance
    return said


def corpus(sentences):
    """Text with rules that a tiny model learns in a few steps."""
    chooser = random.Random(0)
    facts = [
        "The café on the corner sells 1250 cakes a day.",
        "A quick brown fox jumps over the lazy dog, and it's gone.",
        "Rivers run down to the sea;\nclouds carry them back.",
        "In 1969 three people flew to the Moon 🚀 and home again.",
    ]
    return "".join(chooser.choice(facts) + "\n" for _ in range(sentences))


def make_sentencepiece(texts, size, words=True):
    """Laid out as Llama 2's tokenizer.json is, with the normalizers of its older form. Merges may cross spaces unless
    `words`. As in a file that was converted from SentencePiece's own, every way to cut a token in two is a merge.
    """
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=words)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, limit_alphabet=size // 3, show_progress=False)
    trained.train_from_iterator(texts, trainer)
    special = ["<unk>", "<s>", "</s>"]
    pieces = [piece for piece in sorted(trained.get_vocab(), key=trained.token_to_id) if "<" not in piece[:-1]]
    vocab = {piece: i for i, piece in enumerate([*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])}
    halves = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [pair for pair in halves if pair[0] in vocab and pair[1] in vocab]
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.add_special_tokens(special)
    return made


def make_tokenizer(style):
    """A small BPE that splits text as `style`'s publisher does."""
    if style == "llama2":
        roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=make_sentencepiece([corpus(50)], 120), **roles)
    split = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=style in ("llama3", "tekken")))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    steps = [split.ByteLevel(add_prefix_space=False, use_regex=style in ("gpt2", "smollm"))]
    if style == "smollm":
        steps.insert(0, split.Digits(individual_digits=True))
    if pattern := {
        "llama3": LLAMA3_PATTERN,
        "qwen2": LLAMA3_PATTERN.replace("{1,3}", ""),
        "tekken": TEKKEN_PATTERN,
    }.get(style):
        steps.insert(0, split.Split(tokenizers.Regex(pattern), "isolated"))
    if style == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = steps[0] if len(steps) == 1 else split.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=split.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([corpus(50)], trainer)
    tokenizer.add_special_tokens([END, "<|begin|>"])
    if style == "llama3":
        begin = ("<|begin|>", tokenizer.token_to_id("<|begin|>"))
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<|begin|> $A", special_tokens=[begin])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 256}
# name: the model type, its options, and the tokenizer's style
SHAPES = {
    "gpt2": ("gpt2", GPT2, "gpt2"),
    "gpt2-untied": ("gpt2", {**GPT2, "n_inner": 40, "layer_norm_epsilon": 0.01, "tie_word_embeddings": False}, "gpt2"),
    "llama": ("llama", {**LLAMA, "tie_word_embeddings": True}, "smollm"),
    "llama3": ("llama", {**LLAMA, "head_dim": 16, "rope_parameters": LLAMA3_ROPE}, "llama3"),
    "llama-biased": ("llama", {**LLAMA, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}, "gpt2"),
    "qwen2": ("qwen2", {**LLAMA, "num_key_value_heads": 1}, "qwen2"),
    "qwen3": ("qwen3", {**LLAMA, "head_dim": 16, "tie_word_embeddings": True}, "qwen2"),
    "apertus": (
        "apertus",
        {**LLAMA, "hidden_act": "relu2", "rope_parameters": PLAIN_ROPE, "pad_token_id": None},
        "gpt2",
    ),
}


def make_folder(folder, shape, dtype=torch.float32, **saving):
    """A random model as transformers saves it. No tensor is trivial, and the vocabulary has spare rows.

    `shape` is a name in SHAPES, or a value like theirs.
    """
    model_type, options, style = SHAPES[shape] if isinstance(shape, str) else shape
    tokenizer = make_tokenizer(style)
    ids = {"vocab_size": len(tokenizer) + 3, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **options, **ids)
    )
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.2)
    model.to(dtype).save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    """A change to ... removes the key."""
    edited = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in edited.items() if value is not ...}))
