"""The manual's commands run, its links lead somewhere, and the files and functions that it names exist.

The user's pages are run from top to bottom, on small inputs. Commands that would build, install or need a GPU are
checked against the Makefile, the tree and each program's help instead, as are those of the other pages.
"""

import contextlib
import functools
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_support import make_chat_folder, say
from inference_support import ROOT, corpus, make_folder
from tuning_support import write_rows

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "docs/colab.ipynb"]
LAB_GUIDE = ROOT / "dev/cuda/README.md"
SOURCE_PATH = r"(?:llmc|dev|tools|bindings|make|scripts)/[\w/.*-]*|\w+_gpt2\.cu"
RUN = ["README", "installing", "training", "fine-tuning", "watching", "text", "generating", "serving", "models"]
RUN += ["recipe", "chat", "data", "from-llmc", "library", "norm-library", "colab"]
OURS = re.compile(r"(?:^|[\s(])(?:\./)?(llmx [a-z]+|train_gpt2\w*)((?: +(?:\"[^\"]*\"|'[^']*'|[^\s|;)]+))*)")
NOT_RUN = r"(\w+=\S* +)*(make|git|sudo|pip|pytest|python|mpirun|srun|sbatch|tensorboard|scripts/\S+) "
# Later flags win, so these shrink whatever a page asks for.
SHRINK = """#!/bin/bash
[[ $0 == */llmx ]] || set -- train "$@"
if [[ $1 == train ]]; then
    small=(-x 2 -n 1 -m 1 -g 4 -t 16 -b 2 -d 32 --threads 1)
    [[ $* =~ --resume|/gpt2|-Instruct|--dpo ]] || small+=(--layers 1 --channels 36 --heads 3 --context 64)
    [[ ! $* =~ --dpo ]] || small+=(-t 64 -d 128)
    set -- "$@" "${small[@]}"
fi
exec "$REAL_LLMX" --device cpu "$@"
"""


def text_of(page):
    """As Markdown. A notebook's code is shell commands, but for its change of folder."""
    if page.suffix != ".ipynb":
        return page.read_text()
    parts = []
    for cell in json.loads(page.read_text())["cells"]:
        lines = "".join(cell["source"]).splitlines()
        if cell["cell_type"] == "code":
            assert all(line.startswith(("!", "%cd ")) for line in lines), lines
            lines = ["```sh", *(line[1:] for line in lines if line.startswith("!")), "```"]
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def blocks(page):
    """(language, text) of each fenced block. An indented one counts as shell."""
    pattern = r"^```(\w*)\n(.*?)^```|(?<=\n\n)((?: {4}[^\n]*\n)+)"
    return [(m[1], m[2]) if m[3] is None else ("sh", m[3]) for m in re.finditer(pattern, text_of(page), re.S | re.M)]


def commands(text):
    whole = re.findall(r"(?:[^\n]*[|\\]\n)*[^\n]+", text)
    return [re.sub(r"\s+# .*", "", command.replace("\\\n", " ")).strip() for command in whole]


@functools.cache
def flags_of(program):
    words = program.split() if program.startswith("llmx") else ["train_gpt2"]
    done = subprocess.run([ROOT / words[0], *words[1:], "--help"], capture_output=True, text=True, check=True)
    return {"--help", "--device", *re.findall(r"(?<![\w-])--?[a-z][\w-]*", done.stdout)}


@functools.cache
def make_targets(folder):
    """Those of a machine with the CUDA toolkit, whether or not this is one. Nothing is compiled."""
    command = ["make", "-pq", "NVCC=nvcc", "clean"]
    database = subprocess.run(command, cwd=ROOT / folder, capture_output=True, text=True).stdout
    return set(re.findall(r"^([\w./-]+):", database, re.M))


def commands_in_folders(page):
    """Each block starts in the checkout's root."""
    for language, text in blocks(page):
        folder = "."
        for command in commands(text) if language == "sh" else []:
            if moved := re.match(r"cd (dev/\w+)", command):
                folder = moved[1]
            yield command, folder


@pytest.mark.parametrize("page", [*PAGES, LAB_GUIDE], ids=lambda page: "lab-guide" if page == LAB_GUIDE else page.stem)
def test_what_a_page_names_exists(page):
    for path in re.findall(rf"`({SOURCE_PATH})`", text_of(page)):
        assert path == "dev/data/hellaswag" or any(ROOT.glob(path)), path  # the first is in llm.c's checkout
    for command, folder in commands_in_folders(page):
        for program, arguments in OURS.findall(command) if not command.startswith("make ") else []:
            used = {word.split("=")[0] for word in shlex.split(arguments) if re.match(r"--?[a-z]", word)}
            assert used <= flags_of(program), command
        for path in re.findall(r"(?<![\w/])(?:scripts|dev)/[\w/-]+\.(?:sh|py)\b", command):
            assert (ROOT / path).exists(), command
        for module in re.findall(r"-m (dev\.[\w.]+)", command):
            assert (ROOT / f"{module.replace('.', '/')}.py").exists(), command
        if (make := re.match(r"make ([^&;|]*)", command)) and "-C" not in make[1]:
            targets = {word for word in shlex.split(make[1]) if not re.match(r"-|\w+=", word)}
            assert targets <= make_targets(folder), command
    prose = re.sub(r"^```.*?^```", "", text_of(page), flags=re.S | re.M)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_code_that_a_guide_names_exists(name):
    """A name must be in the sources, and "`name` in `file`" in that very file."""
    text = (ROOT / name).read_text()
    sources = [path for folder in ("llmc", "tools", "make", "dev") for path in (ROOT / folder).rglob("*")]
    code = [path for path in sources if path.suffix in (".h", ".cpp", ".cuh", ".cu", ".py", ".mk")]
    words = {path: set(re.findall(r"\w+", path.read_text())) for path in [*code, ROOT / "train_gpt2.cu"]}
    anywhere = set().union(*words.values())
    assert [word for word in re.findall(r"`([\w:]+)`", text) if not set(word.split("::")) <= anywhere] == []
    placed = re.findall(r"`([\w:]+)`\s+in\s+`([\w/]+\.\w+)`", text)
    assert placed and [(word, path) for word, path in placed if not set(word.split("::")) <= words[ROOT / path]] == []


def test_the_architecture_has_every_folder_and_the_order_that_the_lint_checks():
    text = (ROOT / "docs/architecture.md").read_text()
    assert [path.name for path in ROOT.glob("llmc/*") if path.is_dir() and f"`llmc/{path.name}`" not in text] == []
    assert f"from the lowest: {', '.join(runpy.run_path(f'{ROOT}/dev/lint/layers.py')['SERVICES'])}." in text


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The files that the pages speak of. Local folders take the place of the hub's models."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(make_folder(home / "openai-community/gpt2", "gpt2"), home / "gpt2")
    make_chat_folder(home / "HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in ("book.txt", "held_out.txt", "corpus/one.txt"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(corpus(300))
    (home / "pairs.jsonl").write_text((json.dumps({"prompt": "the sea\n", "completion": "la mer"}) + "\n") * 50)
    asked, answered = [say("user", "The café?")], [say("assistant", "It's gone.")]
    write_rows(home / "chats.jsonl", [{"messages": asked + answered}] * 50)
    write_rows(home / "preferences.jsonl", [{"prompt": asked, "chosen": answered, "rejected": "No."}] * 50)
    (home / "reviews.csv").write_text('stars,review\n5,"Long, and worth it."\n')
    (home / "fineweb/sample/10BT").mkdir(parents=True)
    for name in ("000_00000", "001_00000"):
        pq.write_table(pa.table({"text": [corpus(30)] * 10}), home / f"fineweb/sample/10BT/{name}.parquet")
    # A zstd frame of one stored block.
    row = b'{"text": "A row."}\n'
    (home / "more.jsonl.zst").write_bytes(b"\x28\xb5\x2f\xfd\x20" + bytes([len(row), len(row) << 3 | 1, 0, 0]) + row)
    example = {"ctx": "A fox", "endings": ["jumps", "sells", "runs", "flew"], "label": 0}
    (home / "hellaswag_val.jsonl").write_text(json.dumps(example) + "\n")
    for name in ("llmx", "train_gpt2", "train_gpt2cu"):
        (home / name).write_text(SHRINK)
        (home / name).chmod(0o755)
    shell("llmx prepare book.txt --vocab-size 300 --out data && llmx train --data data --out run", home)
    return home


def environment(folder):
    own = {"PATH": f"{folder}:{os.environ['PATH']}", "REAL_LLMX": str(ROOT / "llmx"), "HF_HUB_OFFLINE": "1"}
    return {**os.environ, **own, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "no_proxy": "127.0.0.1"}


def shell(command, folder):
    words = ["bash", "-e", "-o", "pipefail", "-c", command]
    done = subprocess.run(
        words, cwd=folder, env=environment(folder), input="", capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done.stdout


def start_server(command, folder, stack):
    """On a free port of loopback, whatever the page says."""
    words = ["bash", "-c", re.sub(r"(\./)?llmx serve", "exec llmx serve", command) + " --host 127.0.0.1 --port 0"]
    server = stack.enter_context(subprocess.Popen(words, cwd=folder, env=environment(folder), stdout=subprocess.PIPE))
    stack.callback(server.terminate)
    return re.search(r"127\.0\.0\.1:\d+", server.stdout.readline().decode())[0]


@pytest.mark.parametrize("name", RUN)
def test_a_page_runs(name, home, tmp_path, monkeypatch):
    (page,) = (page for page in PAGES if page.stem == name)
    folder = Path(shutil.copytree(home, tmp_path / "home"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ran, address = 0, None
    with contextlib.ExitStack() as servers:
        for language, text in blocks(page):
            for piece in {"sh": commands(text), "python": [text]}.get(language, []):
                if language == "sh" and re.match(NOT_RUN, piece + " "):
                    continue
                ran += 1
                piece = re.sub(r"127\.0\.0\.1:8000", lambda _, address=address: address.strip(), piece)
                if language == "python":
                    exec(piece, {})
                elif "llmx serve" in piece:
                    address = start_server(piece, folder, servers)
                else:
                    output = shell(piece, folder)
                    assert not piece.startswith("curl") or json.loads(output)["choices"]
    assert ran > 0
