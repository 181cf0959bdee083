"""Makes the corpus of the time-to-quality benchmark: real text that every machine with PyTorch has.

It is every UTF-8 .py file under site-packages, one document each. Exact copies are dropped, the rest are put in the
order of the SHA-256 of their text, which mixes the packages, and every 50th is held out. Each split is one shard.
usage: python -m dev.bench.python_corpus --tokenizer GPT2_FOLDER --out DIR
"""

from __future__ import annotations

import argparse
import hashlib
import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HELD_OUT_EVERY = 50
HEADER_BYTES = 1024


def site_packages() -> Path:
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit("error: PyTorch is not installed, and its site-packages folder is the corpus")
    return Path(torch.origin).parents[1]


def text_of(path: str) -> str | None:
    try:
        return Path(path).read_text(encoding="utf-8")
    except (UnicodeDecodeError, OSError):
        return None


def documents(folder: Path) -> list[str]:
    with ThreadPoolExecutor(32) as pool:
        texts = pool.map(text_of, sorted(map(str, folder.rglob("*.py"))))
    distinct = {text for text in texts if text is not None}
    return sorted(distinct, key=lambda text: hashlib.sha256(text.encode()).digest())


def prepare(texts: list[str], tokenizer: Path, out: Path) -> list[Path]:
    command = [
        str(ROOT / "llmx"),
        "prepare",
        "-",
        "--format=jsonl",
        "--raw",
        "--val-tokens=0",
        "--shard-tokens=2000000000",
    ]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    subprocess.run(
        [*command, "--tokenizer", tokenizer, "--out", out], input=lines.encode(), stdout=subprocess.DEVNULL, check=True
    )
    return sorted(out.glob("train_*.bin"))


def make(tokenizer: Path, out: Path, folder: Path) -> str:
    """Writes the shards, and says what they hold."""
    texts = documents(folder)
    training = prepare([text for i, text in enumerate(texts) if i % HELD_OUT_EVERY], tokenizer, out)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        shards = prepare(texts[::HELD_OUT_EVERY], tokenizer, Path(scratch))
        validation = [shard.rename(out / shard.name.replace("train", "val")) for shard in shards]
    counts = [sum(shard.stat().st_size - HEADER_BYTES for shard in split) // 2 for split in (training, validation)]
    return f"{len(texts):,} files, {counts[0]:,} training and {counts[1]:,} validation tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", type=Path, required=True, help="GPT-2's, in any form that `llmx prepare` takes")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sources", type=Path, help="another folder of Python files")
    args = parser.parse_args()
    print(make(args.tokenizer, args.out, args.sources or site_packages()))


if __name__ == "__main__":
    main()
