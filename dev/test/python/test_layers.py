"""The checks of the tree must object to each kind of wrong include, and to two types of one name."""

from pathlib import Path

import pytest

from dev.lint import type_names
from dev.lint.layers import findings, tree_findings


@pytest.mark.parametrize(
    ("path", "line", "words"),
    [
        ("llmc/base/error.h", '#include "llmc/ops.h"', "base may not include contracts"),
        ("llmc/ops.h", "#include <cuda_runtime.h>", "no library but the standard one"),
        ("llmc/cpu/a.cpp", '#include "llmc/gpt2.h"', "cpu may not include gpt2.h"),
        ("llmc/cpu/a.cpp", '#include "llmc/rope.cuh"', "cpu may not include small op families"),
        ("llmc/cuda/a.cu", '# include "llmc/io/file.h"', "cuda may not include io"),
        ("llmc/cuda/sm90/a.cuh", '#include "llmc/cuda/attention/job.cuh"', "sm90 may not include cuda/attention"),
        ("llmc/io/a.cpp", '#include "llmc/gpt2.h"', "io may not include gpt2.h"),
        ("llmc/formats/a.cpp", '#include "llmc/text/tokenizer.h"', "formats may not include text"),
        ("llmc/infer/a.cpp", '#include "llmc/train/run.h"', "infer may not include train"),
        ("llmc/train/a.cpp", '#include "../cpu/threads.h"', "train may not include cpu"),
        ("llmc/train/a.cpp", "#include <mpi.h>", "a back end's library"),
        ("llmc/train/a.cpp", '#include "dev/test/a.h"', "train may not include dev"),
        ("tools/a.cpp", '#include "train_gpt2.cu"', "linked, not included"),
        ("train_gpt2.cu", "#ifdef ENABLE_BF16", "no #if"),
        pytest.param("train_gpt2.cu", "\n" * 1001, "1001 lines", id="long trainer"),
        ("llmc/unheard_of/a.h", "", "in no layer"),
        ("llmc/train/a.cpp", '#include "llmc/gpt2.h"\n#include "llmc/infer/generator.h"\n#include <zlib.h>', None),
    ],
)
def test_layers(tmp_path, monkeypatch, path, line, words):
    monkeypatch.chdir(tmp_path)
    for name, text in (("llmc/cpu/threads.h", ""), (path, line)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert [words in finding for finding in findings(path)] == ([True] if words else [])


def test_a_cycle_within_a_layer_and_a_crowded_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("llmc").mkdir()
    paths = [f"llmc/{number}.h" for number in range(21)]
    for number, path in enumerate(paths):
        Path(path).write_text(f'#include "llmc/{number + 1}.h"')
    assert list(tree_findings(paths[:20])) == []
    assert ["21 loose files" in finding for finding in tree_findings(paths)] == [True]
    Path(paths[2]).write_text(f'#include "{paths[0]}"')
    assert ["cycle" in finding for finding in tree_findings(paths[:20])] == [True]


@pytest.mark.parametrize(
    ("first", "second", "text", "clash"),
    [
        ("llmc/train/a.h", "llmc/serve/b.h", "class Exchange {", True),
        ("llmc/train/a.h", "tools/b.cpp", "struct alignas(16) Exchange final : Base {", True),
        ("llmc/train/a.h", "llmc/cpu/b.cpp", "template <class T>\nstruct Exchange {", True),
        ("llmc/train/a.h", "dev/test/b.cpp", "enum class Exchange : int { One };", True),
        ("llmc/train/a.h", "llmc/serve/b.h", "namespace http {\n}  // namespace http\nclass Exchange {", True),
        ("llmc/train/a.h", "llmc/serve/b.h", "namespace http {\nclass Exchange {", False),
        ("llmc/train/a.h", "llmc/serve/b.cpp", "namespace {\nclass Exchange {", False),
        ("llmc/train/a.h", "llmc/serve/b.h", "class Exchange;\nstruct Outer {\n    class Exchange {", False),
        ("llmc/cpu/a.cpp", "llmc/cuda/b.cu", "class Exchange {", False),
        ("llmc/cuda/a.cuh", "dev/test/emulator/llmc/cuda/a.cuh", "class Exchange {", False),
        ("llmc/cuda/a.cuh", "dev/test/emulator/llmc/cuda/b.cuh", "class Exchange {", True),
    ],
)
def test_two_types_of_one_name(tmp_path, monkeypatch, first, second, text, clash):
    monkeypatch.chdir(tmp_path)
    for name, definition in ((first, "class Exchange {"), (second, text)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"namespace llmc {{\n{definition}\n")
    assert ["llmc::Exchange" in finding for finding in type_names.findings([first, second])] == [True] * clash
