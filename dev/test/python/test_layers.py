"""The check of the layers must object to each kind of wrong include."""

from pathlib import Path

import pytest

from dev.lint.layers import findings


@pytest.mark.parametrize(
    ("path", "line", "words"),
    [
        ("llmc/base/error.h", '#include "llmc/ops.h"', "the base may not include the contracts"),
        ("llmc/ops.h", "#include <cuda_runtime.h>", "no library but the standard one"),
        ("llmc/cpu/a.cpp", '#include "llmc/gpt2.h"', "the model's contract"),
        ("llmc/cpu/a.cpp", '#include "llmc/rope.cuh"', "the CUDA back end"),
        ("llmc/cuda/a.cu", '# include "llmc/io/file.h"', "the services"),
        ("llmc/train/a.cpp", '#include "../cpu/threads.h"', "the CPU back end"),
        ("llmc/train/a.cpp", "#include <mpi.h>", "a back end's library"),
        ("llmc/train/a.cpp", '#include "dev/test/a.h"', "the dev"),
        ("tools/a.cpp", '#include "train_gpt2.cu"', "linked, not included"),
        ("train_gpt2.cu", "#ifdef ENABLE_BF16", "no #if"),
        ("llmc/unheard_of/a.h", "", "in no layer"),
        ("llmc/train/a.cpp", '#include "llmc/gpt2.h"\n#include <zlib.h>', None),
    ],
)
def test_layers(tmp_path, monkeypatch, path, line, words):
    monkeypatch.chdir(tmp_path)
    for name, text in (("llmc/cpu/threads.h", ""), (path, line)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert [words in finding for finding in findings(path)] == ([True] if words else [])
