"""Times fine-tuning of Llama 3.2 1B's shape on one 80 GB GPU, beside transformers and peft, on the same random tokens.

usage: python -m dev.bench.finetune [lora] [all]     after `make llmx` and `pip install peft liger-kernel`

Both sides start from random weights, and take four micro-batches of 8 x 2,048 tokens a step in bf16. LoRA has rank 16,
on every matrix of the blocks. The rival has Liger's fused head and loss, compiled layers and fused AdamW. Its memory is
the peak of its tensors, and ours is all that the process holds on the device, with CUDA's context.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from dev.bench.suite_report import markdown
from dev.reference import llmc_files

ROOT = Path(__file__).resolve().parents[2]
LAYERS, CHANNELS, HEADS, KV_HEADS, HIDDEN, VOCAB = 16, 2048, 32, 8, 8192, 128256
MICRO_BATCHES, BATCH, SEQ_LEN, RANK, RATE = 4, 8, 2048, 16, 1e-5
STEP_TOKENS = MICRO_BATCHES * BATCH * SEQ_LEN
WARM_UP_STEPS, TIMED_STEPS = 2, 3
# A trained model's head stays in bf16, so these random weights are given the same scope.
OURS = {
    "lora": [f"--lora {RANK} -r 1", f"--lora {RANK} -r 0 --fp8 --fp8-scope wide"],
    "all": ["-r 0"],
}
RIVALS = {"lora": "transformers and peft, LoRA", "all": "transformers, all weights"}


@dataclass(frozen=True)
class Outcome:
    tokens_per_second: float
    gibibytes: float

    def row(self, name: str, rival: Outcome) -> list[str]:
        ratio = self.tokens_per_second / rival.tokens_per_second
        return [name, f"{self.tokens_per_second:,.0f}", f"{ratio:.2f}", f"{self.gibibytes:.1f}"]


def be_rival(method: str, shard: Path) -> None:
    """Compiles and warms up, says so, and then waits for a line on standard input before it times its steps."""
    import peft
    import transformers
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    # torch.compile fuses the rest.
    apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False, fused_linear_cross_entropy=True)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=CHANNELS,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        tie_word_embeddings=True,
        max_position_embeddings=SEQ_LEN,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    layers = model.model.layers
    if method == "lora":
        adapter = peft.LoraConfig(r=RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    for layer in layers:
        layer.compile(dynamic=False)
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, fused=True)
    batches = llmc_files.read_shard(shard)[:STEP_TOKENS].view(MICRO_BATCHES, BATCH, SEQ_LEN).cuda()

    def step() -> float:
        start = time.perf_counter()
        for ids in batches:
            model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(WARM_UP_STEPS):
        step()
    print("ready", flush=True)
    input()
    seconds = statistics.median(step() for _ in range(TIMED_STEPS))
    print(STEP_TOKENS / seconds, torch.cuda.max_memory_allocated() / 2**30)


def time_rivals(methods: list[str], shard: Path) -> dict[str, Outcome]:
    """They compile side by side, which is most of their time, and then have the GPU in turn."""
    children = {
        method: subprocess.Popen(
            [sys.executable, "-m", "dev.bench.finetune", method, "--as-rival", str(shard)],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for method in methods
    }
    for child in children.values():
        any(line == "ready\n" for line in child.stdout or ())
    outcomes = {}
    for method, child in children.items():
        output = child.communicate("\n")[0]
        if child.returncode != 0:
            sys.exit(f"error: the rival failed: {RIVALS[method]}")
        outcomes[method] = Outcome(*map(float, output.split()[-2:]))
    return outcomes


def time_ours(flags: str, shard: Path) -> Outcome:
    shape = f"--layers {LAYERS} --channels {CHANNELS} --heads {HEADS} --kv-heads {KV_HEADS} --hidden {HIDDEN}"
    shape += f" --arch llama --vocab-size {VOCAB} --tied-head 1 --context {SEQ_LEN}"
    batch = f"-b {BATCH} -t {SEQ_LEN} -d {STEP_TOKENS} -x {WARM_UP_STEPS + TIMED_STEPS} -l {RATE} -a 1 -v 0 -s 0"
    command = [str(ROOT / "llmx"), "train", "--device", "cuda", "-j", str(shard), *f"{shape} {batch} {flags}".split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"error: llmx train {flags} failed:\n{done.stderr}")
    steps = [float(ms) for ms in re.findall(r"^step .*\| ([\d.]+) ms", done.stdout, re.M)]
    mebibytes = float(re.findall(r"device memory in use.*?(\d+) MiB", done.stderr)[0])
    outcome = Outcome(1000 * STEP_TOKENS / statistics.median(steps[WARM_UP_STEPS:]), mebibytes / 1024)
    print(flags, outcome, file=sys.stderr)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", help="lora, all, or by default both")
    parser.add_argument("--as-rival", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    methods = args.methods or list(OURS)
    if not set(methods) <= set(OURS):
        parser.error("the methods are lora and all")
    if args.as_rival:
        be_rival(methods[0], args.as_rival)
        return
    if importlib.util.find_spec("liger_kernel") is None:
        parser.error("the rival needs liger-kernel, without which its logits would be held whole")

    with tempfile.TemporaryDirectory() as folder:
        shard = Path(folder) / "tokens.bin"
        ids = torch.randint(VOCAB, (STEP_TOKENS + 1,), generator=torch.Generator().manual_seed(0))
        llmc_files.write_shard(shard, ids)
        ours = {flags: time_ours(flags, shard) for method in methods for flags in OURS[method]}
        rivals = time_rivals(methods, shard)
    rows = []
    for method, rival in rivals.items():
        rows.append(rival.row(RIVALS[method], rival))
        rows += [ours[flags].row(f"llmx `{flags}`", rival) for flags in OURS[method]]
    print(markdown(["Trainer", "tok/s", "Times the rival", "GiB"], rows))


if __name__ == "__main__":
    main()
