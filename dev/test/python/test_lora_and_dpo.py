"""Packing, LoRA and DPO against PyTorch and peft, which see each example alone; and adapters' files."""

import copy
import json
import random
import re
import shutil
import subprocess

import numpy as np
import peft
import pytest
import torch
import transformers
from chat_support import say
from inference_support import PROMPTS, ROOT, edit_json, front, generate_rows, llmx, load_theirs, make_folder, refusal
from safetensors.torch import load_file
from tuning_support import MARKED, examples_in, random_chat, write_rows

STEPS, RATE, BETA = 10, 0.003, 0.2
# The modules in the order of our flat vector, in which those of one tensor's layer have all their As and then their Bs.
STACKS = [
    ["q_proj", "k_proj", "v_proj", "c_attn"],
    ["o_proj", "attn.c_proj"],
    ["gate_proj", "up_proj", "c_fc"],
    ["down_proj", "mlp.c_proj"],
]
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def figures(output, label):
    return [float(figure) for figure in re.findall(rf"{label} (\d+\.\d+)", output)]


def prepare(tmp_path, shape, dpo=False):
    """A model, and nine examples for it."""
    folder, chooser = make_folder(tmp_path / "model", shape), random.Random(1)
    edit_json(folder / "tokenizer_config.json", chat_template=MARKED)
    chats = [random_chat(chooser, most_turns=1 if dpo else 2) for _ in range(9)]
    rows = [
        {"chosen": chat, "rejected": [chat[0], say("assistant", "No" * (1 + len(chat[0]["content"]) % 3))]}
        if dpo
        else {"messages": chat}
        for chat in chats
    ]
    front(
        "prepare",
        write_rows(tmp_path / "rows.jsonl", rows),
        "--tokenizer",
        folder,
        "--val-tokens",
        0,
        "-o",
        tmp_path / "data",
    )
    return folder, tmp_path / "data/train_000000.bin"


def train(folder, shard, out, *flags):
    """Each step takes all the examples, packed, in micro-batches of two rows."""
    fixed = f"-a 1 -b 2 -t 256 -k constant -l {RATE} -s 0 -m -1 --threads 1 -f 0 --adam-eps 1e-6".split()
    words = ["train", "-e", folder, "-j", shard, *fixed, *flags]
    tokens = re.search(r"train tokens +\| (\d+)", llmx(*words, "-x", 0, "-v", 0).stdout)[1]
    assert int(tokens) <= 4 * 256  # so that rows hold several
    return llmx(*words, "-d", tokens, "-o", out).stdout


def summed_losses(model, examples):
    sums = []
    for ids, trained in examples:
        losses = torch.nn.functional.cross_entropy(
            model(torch.tensor([ids[:-1]])).logits[0], torch.tensor(ids[1:]), reduction="none"
        )
        sums.append(losses @ torch.tensor(trained[1:], dtype=torch.float32))
    return torch.stack(sums)


def flat_adapter(model, value_of):
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    order = [
        rf"\.{layer}\..*\b{module}\.lora_{matrix}"
        for stack in STACKS
        for layer in range(2)
        for matrix in "AB"
        for module in stack
    ]
    return torch.cat([value_of(p).flatten() for pattern in order for name, p in named if re.search(pattern, name)])


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("gpt2", ""),
        ("gpt2", "--lora 4"),
        ("llama3", "--lora 4 --lora-alpha 6"),
        ("qwen3", "--lora 3 --lora-targets q,v,up -r 3"),
        ("gpt2", "--dpo"),
        ("llama", "--dpo"),
        ("gpt2", "--dpo --lora 4"),
        ("qwen2", "--dpo --lora 4 -r 2"),
    ],
)
def test_ten_steps_are_those_of_pytorch(tmp_path, shape, flags):
    dpo, lora = "--dpo" in flags, "--lora" in flags
    flags = [*flags.split(), *(["--dpo-beta", BETA] if dpo else [])]
    folder, shard = prepare(tmp_path, shape, dpo)
    output = train(folder, shard, tmp_path / "run", *flags, "-x", STEPS)

    model, examples = load_theirs(folder)[0], examples_in(shard)
    with torch.no_grad():
        reference = summed_losses(model, examples)
    if lora:
        train(folder, shard, tmp_path / "start", *flags, "-x", 0)
        llmx("convert", tmp_path / "start", tmp_path / "adapter", "--to", "peft")
        model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True).eval()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, betas=(0.9, 0.95), eps=1e-6, weight_decay=0)

    def loss_now():
        sums = summed_losses(model, examples)
        if not dpo:
            return sums.sum() / sum(sum(marks) for _, marks in examples)
        gains = reference - sums
        return -torch.nn.functional.logsigmoid(BETA * (gains[0::2] - gains[1::2])).mean()

    losses, norms = [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_now()).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.2
    assert figures(output, r"\| loss") == pytest.approx(losses, abs=1e-4)
    assert figures(output, "norm") == pytest.approx(norms, abs=1e-3)
    assert figures(output, "val loss") == pytest.approx([losses[0], loss_now().item()], abs=1e-4)
    if lora:
        # The state has the adapter's alone. Adam's first moment is a weighted sum of all ten gradients.
        ours = torch.from_numpy(np.fromfile(tmp_path / f"run/state_{STEPS:08}_00000.bin", np.float32, offset=1024))
        moment, _, weights = ours.view(3, -1)
        theirs = flat_adapter(model, lambda p: optimizer.state[p]["exp_avg"])
        assert (moment - theirs).abs().max() < 1e-3 * theirs.abs().max()
        assert (weights - flat_adapter(model, lambda p: p.detach())).abs().max() < 1e-4


def test_quantised_weights_learn_an_adapter_for_the_whole_model(tmp_path):
    folder, shard = prepare(tmp_path, "llama3")
    examples, exact = examples_in(shard), train(folder, shard, tmp_path / "run", "--lora", 4, "-x", STEPS)
    for kind, tolerance in (("int8", 0.01), ("int4", 0.15)):
        output = train(folder, shard, tmp_path / kind, "--lora", 4, "-x", STEPS, "--weights", kind)
        assert figures(output, r"\| loss") != figures(exact, r"\| loss")
        assert figures(output, r"\| loss") == pytest.approx(figures(exact, r"\| loss"), abs=tolerance)
        llmx("convert", tmp_path / kind, tmp_path / f"{kind}-peft", "--to", "peft")
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / f"{kind}-peft").eval()
        with torch.no_grad():
            loss = summed_losses(theirs, examples).sum().item() / sum(sum(marks) for _, marks in examples)
        before, after = figures(output, "val loss")
        assert loss == pytest.approx(after, abs=tolerance)
        assert after < before - 3 * tolerance
        assert logits_gap(tmp_path / kind, theirs, tmp_path) < 1e-4
    assert "--weights was int4" in refusal("train", "--resume", tmp_path / "int4", "--weights", "int8")

    folder, shard = prepare(tmp_path, "llama3", dpo=True)
    output = train(folder, shard, tmp_path / "dpo", "--dpo", "--lora", 4, "--weights", "int4", "-x", 1)
    assert figures(output, r"\| loss") == pytest.approx([np.log(2)], abs=1e-5)  # the reference is quantised too


def test_an_example_longer_than_a_row_has_each_target_once(tmp_path):
    folder, shard = prepare(tmp_path, "llama")
    words = ["train", "-e", folder, "-j", shard, "-a", 1, "-b", 1, "-t", 16, "-x", 0, "-s", 0, "-m", -1]
    done = llmx(*words)
    share, tokens = (
        float(re.search(rf"{name} +\| ([\d.]+)", done.stdout)[1]) for name in ("in completions", "train tokens")
    )
    assert round(share / 100 * tokens) == sum(sum(marks) for _, marks in examples_in(shard))
    assert "learned in pieces" in done.stderr


def logits_gap(ours, model, tmp_path):
    rows = generate_rows(ours, PROMPTS[:3], "--max-tokens", 1, "--logits", tmp_path / "logits.npy")
    with torch.no_grad():
        theirs = torch.stack([model(torch.tensor([row["prompt_ids"]])).logits[0, -1] for row in rows])
    return (torch.from_numpy(np.load(tmp_path / "logits.npy")) - theirs).abs().max()


@pytest.mark.parametrize("shape", ["gpt2", "llama3"])
def test_adapters_give_the_same_logits_both_ways(tmp_path, shape):
    folder, shard = prepare(tmp_path, shape)
    base = load_theirs(folder)[0]
    train(folder, shard, tmp_path / "run", "--lora", 4, "-x", 5)
    for kind in ("peft", "hf"):
        llmx("convert", tmp_path / "run", tmp_path / kind, "--to", kind)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft").eval()
    for name in ("run", "peft", "hf"):
        assert logits_gap(tmp_path / name, theirs, tmp_path) < 1e-4
    assert logits_gap(tmp_path / "run", base, tmp_path) > 0.1
    assert all("lora" in name for name in load_file(tmp_path / "run/model_00000005.safetensors"))

    some = {"target_modules": ["c_fc", "k_proj", "down_proj"], "layers_to_transform": [1], "use_rslora": True}
    for options in ({"target_modules": "all-linear"}, some):
        config = peft.LoraConfig(r=5, lora_alpha=3, init_lora_weights=False, **options)
        theirs = peft.get_peft_model(copy.deepcopy(base), config).eval()
        theirs.save_pretrained(tmp_path / "theirs")
        assert logits_gap(tmp_path / "theirs", theirs, tmp_path) < 1e-4 < 0.1 < logits_gap(folder, theirs, tmp_path)
    for change, cause in (
        ({"use_dora": True}, "use_dora"),
        ({"r": 4}, "lora_A"),
        ({"base_model_name_or_path": str(tmp_path / "bad")}, "its own base"),
    ):
        shutil.copytree(tmp_path / "theirs", tmp_path / "bad", dirs_exist_ok=True)
        edit_json(tmp_path / "bad/adapter_config.json", **change)
        assert cause in refusal("generate", "--model", tmp_path / "bad", "--prompt", "A")


@pytest.mark.parametrize("flags", ["--lora 4 --dropout 0.1", "--dpo", "--dpo --lora 2", "--lora 4 --weights int8"])
def test_a_run_resumes_to_the_same_bits_whatever_it_samples(tmp_path, flags):
    folder, shard = prepare(tmp_path, "llama", "--dpo" in flags)
    words = [
        "train",
        "-e",
        folder,
        "-i",
        shard,
        "-v",
        0,
        "-b",
        1,
        "-t",
        256,
        "-k",
        "constant",
        "-l",
        RATE,
        "-g",
        9,
        *flags.split(),
    ]
    llmx(*words, "-x", 6, "-o", tmp_path / "whole", "-s", 0)
    sampled = llmx(
        *words, "-x", 3, "-o", tmp_path / "halves", "-s", 1, "-n", 1, "--temperature", 0, "--prompt", "The"
    ).stdout
    generated = generate_rows(
        tmp_path / "halves", ["<|endoftext|>The"], "--temperature", 0, "--max-tokens", 8, "--ignore-eot"
    )
    llmx("train", "--resume", tmp_path / "halves", "-x", 6)
    for name in ("model_00000006.safetensors", "state_00000006_00000.bin"):
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "halves" / name).read_bytes()
    letters = [
        re.sub(r"\\x..|[^a-z]", "", text)
        for text in (sampled.split("generating:")[-1].split("---")[1], "The" + generated[0]["completion"])
    ]
    assert letters[0] == letters[1]
    assert "--lora was" in refusal("train", "--resume", tmp_path / "halves", "--lora", 8)


@pytest.mark.parametrize("zero", [0, 1])
def test_two_ranks_take_the_steps_of_one(tmp_path, zero):
    folder, shard = prepare(tmp_path, "llama")
    words = [
        "train",
        "-e",
        folder,
        "-i",
        shard,
        *f"-v 0 -s 0 -b 1 -t 128 -d 256 -k constant -l {RATE} --lora 4 --lora-targets mlp --threads 1".split(),
    ]
    alone = llmx(*words, "-x", 6).stdout
    (meeting := tmp_path / "meeting").mkdir()
    shared = [*words, "-x", 3, "-o", tmp_path / "run", "-z", zero, "-pn", 2, "-pi", "fs", "-pf", meeting]
    with subprocess.Popen([ROOT / "llmx-cpu", *map(str, shared), "-pr", "1"]) as other:
        together = llmx(*shared, "-pr", 0).stdout
    assert other.returncode == 0
    together += llmx("train", "--resume", tmp_path / "run", "-x", 6).stdout
    assert figures(together, r"\| loss") == pytest.approx(figures(alone, r"\| loss"), abs=1e-5)


def test_a_change_below_the_last_bit_of_bf16_survives_merging(tmp_path):
    folder = make_folder(tmp_path / "model", "llama", torch.bfloat16)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=1, lora_alpha=0.005, init_lora_weights=False, target_modules="all-linear")
    peft.get_peft_model(load_theirs(folder)[0], config).save_pretrained(tmp_path / "adapter")
    base, changes = load_file(folder / "model.safetensors"), []
    for dtype in ("fp32", "same"):
        llmx("convert", tmp_path / "adapter", tmp_path / dtype, "--to", "hf", "--dtype", dtype)
        merged = load_file(tmp_path / dtype / "model.safetensors")
        changes.append(torch.cat([(merged[name].float() - base[name].float()).flatten() for name in base]))
    exact, ours = changes
    before = torch.cat([values.float().flatten() for values in base.values()])
    nearest = (before + exact).bfloat16().float() - before
    assert {values.dtype for values in merged.values()} == {torch.bfloat16}
    assert nearest @ exact / (exact @ exact) < 0.8
    assert ours @ exact / (exact @ exact) == pytest.approx(1, abs=0.05)


def test_an_adapter_knows_its_base_model(tmp_path):
    folder, shard = prepare(tmp_path, "llama")
    run = tmp_path / "run"
    words = ["train", "-i", shard, "-v", 0, "-s", 0, "-b", 1, "-x", 1, "--lora", 2]
    llmx(*words, "-e", folder, "-o", run, "--context", 512, "-t", 300)
    llmx("convert", run, tmp_path / "merged", "--to", "hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "merged").max_position_embeddings == 512
    assert "choose another --out" in refusal(*words, "-e", run, "-o", run)
    assert "base model" in refusal("convert", run, folder, "--to", "hf", "--force")
    assert "is not one" in refusal("convert", folder, tmp_path / "adapter", "--to", "peft")

    before = generate_rows(run, ["The"])
    folder.rename(tmp_path / "moved")
    assert f"make {run}/base a link" in refusal("generate", "--model", run, "--prompt", "A")
    (run / "base").symlink_to(tmp_path / "merged")
    assert "other weights" in refusal("generate", "--model", run, "--prompt", "A")
    (run / "base").unlink()
    (run / "base").symlink_to("../moved")
    assert generate_rows(run, ["The"]) == before


def test_what_cannot_go_together_is_refused_by_name(tmp_path):
    folder, shard = prepare(tmp_path, "gpt2")
    words = ["train", "-e", folder, "-i", shard, "-v", 0, "-x", 1, "-t", 64]
    for flags, cause in {
        "--lora 2 --lora-targets q,v": "one matrix for q, k and v",
        "--lora 2 --lora-targets query": '"query" is not one of',
        "--lora 2 --optimizer muon": "AdamW",
        "--lora-alpha 4": "need --lora",
        "--dpo": '"chosen"',
        "--context 512": "learned embedding",
    }.items():
        assert cause in refusal(*words, *flags.split())
    prepare(tmp_path, "gpt2", dpo=True)
    assert "--dpo trains on those" in refusal(*words, "-t", 256)
    assert "raise -t" in refusal(*words, "--dpo", "-t", 16)
    assert json.loads((shard.parent / "prepared.json").read_text())["chat_template"] == MARKED
