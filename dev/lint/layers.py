"""Checks that each file includes only what its layer may (docs/architecture.md), so that no folders form a cycle.

usage: layers.py FILE...     from the checkout's root
"""

import graphlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

# Each may include those before it.
SERVICES = ["io", "watch", "model", "formats", "text", "data", "store", "infer", "train", "serve"]
# Likewise within the CUDA back end. An op family is its header in llmc/ and its folder in llmc/cuda/.
CUDA_PARTS = {
    "cuda/common": r"llmc/(cuda_utils\.cuh|cuda/common/.*)",
    "cuda/sm90": r"llmc/cuda/sm90/.*",
    "small op families": r"llmc/(?!(attention|layernorm|matmul)\.)\w+\.cuh",
    **{f"cuda/{op}": rf"llmc/({op}\.cuh|cuda/{op}/.*)" for op in ("layernorm", "fp8", "attention", "matmul", "decode")},
    "cuda": r"llmc/cuda/\w+\.(cu|cpp)",
}
# The first pattern that matches a path names its layer.
LAYERS = {
    "base": r"llmc/base/.*",
    "gpt2.h": r"llmc/gpt2\.h",
    "contracts": r"llmc/(\w+\.h|ops/.*)",
    "cpu": r"llmc/cpu/.*",
    **CUDA_PARTS,
    "comm": r"llmc/comm/.*",
    **{folder: f"llmc/{folder}/.*" for folder in SERVICES},
    "programs": r"train_gpt2\.cu|tools/.*",
    "model library": r"bindings/c/model\.cpp",
    "bindings": r"bindings/.*",
    "dev": r"test_gpt2\.cu|dev/.*|make/.*",
}
BELOW_THE_MODEL = {"base", "contracts"}


def in_order(layers: list[str], beneath: set[str]) -> dict[str, set[str]]:
    return {layer: beneath | set(layers[:index]) for index, layer in enumerate(layers)}


# Besides its own.
MAY_INCLUDE = {
    "base": set(),
    "contracts": {"base"},
    "gpt2.h": BELOW_THE_MODEL,
    "cpu": BELOW_THE_MODEL,
    "comm": BELOW_THE_MODEL,
    **in_order(list(CUDA_PARTS), BELOW_THE_MODEL),
    **in_order([*SERVICES, "programs"], BELOW_THE_MODEL | {"gpt2.h"}),
    "io": {"base"},
    "model library": BELOW_THE_MODEL | {"gpt2.h", "bindings", *SERVICES},
    "bindings": BELOW_THE_MODEL | {"cpu", *CUDA_PARTS},
}
STANDARD_LIBRARY_ONLY = {"base", "contracts", "gpt2.h"}
# A vendor's headers, and the layers that may see them.
VENDORS = {
    r"cu(da|blas|b/|pti).*|nv(tx|ml).*|cooperative_groups.*": {*CUDA_PARTS, "comm", "bindings"},
    r"(oneapi/)?dnnl.*|omp\.h|\w+intrin\.h|arm_neon\.h": {"cpu"},
    r"(mpi|nccl)\.h": {"comm"},
}
MAX_LOOSE_FILES = 20  # directly in llmc/
MAX_TRAINER_LINES = 1000


def layer_of(path: str) -> str | None:
    return next((layer for layer, pattern in LAYERS.items() if re.fullmatch(pattern, path)), None)


def includes(path: str) -> Iterator[tuple[int, str]]:
    """Line numbers and headers, the project's own by their paths from the root."""
    for number, line in enumerate(Path(path).read_text().splitlines(), 1):
        if include := re.match(r'\s*#\s*include\s*[<"](.+?)[>"]', line):
            beside = os.path.normpath(Path(path).parent / include[1])
            yield number, beside if Path(beside).is_file() else include[1]


def objection(layer: str, included: str) -> str | None:
    """Why a file of this layer may not include that, if it may not."""
    if layer == "dev":
        return None
    if other := layer_of(included):
        if included.endswith((".cu", ".cpp")):
            return "a source file is linked, not included"
        return None if other == layer or other in MAY_INCLUDE[layer] else f"{layer} may not include {other}"
    if layer in STANDARD_LIBRARY_ONLY and not re.fullmatch(r"\w+", included):
        return f"{layer} may include no library but the standard one"
    for pattern, layers in VENDORS.items():
        if re.fullmatch(pattern, included) and layer not in layers:
            return f"{layer} may not see a back end's library"
    return None


def trainer_findings(path: str) -> Iterator[str]:
    lines = Path(path).read_text().splitlines()
    if len(lines) > MAX_TRAINER_LINES:
        yield f"{path}: it has {len(lines)} lines, and is to be read in {MAX_TRAINER_LINES} at most"
    for number, line in enumerate(lines, 1):
        if re.search(r"^\s*#\s*if|__global__|<<<", line):
            yield f"{path}:{number}: the one model for every back end holds no #if and no kernel"


def findings(path: str) -> Iterator[str]:
    layer = layer_of(path)
    if layer is None:
        yield f"{path}: it is in no layer; give its folder one in dev/lint/layers.py and docs/architecture.md"
        return
    for number, included in includes(path):
        if reason := objection(layer, included):
            yield f"{path}:{number}: {included}: {reason}"
    if path == "train_gpt2.cu":
        yield from trainer_findings(path)


def tree_findings(paths: Iterable[str]) -> Iterator[str]:
    """What no one file shows: headers of one layer that include each other, and a crowded llmc/."""
    graph = {path: [included for _, included in includes(path)] for path in paths}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these include one another in a cycle: {', '.join(error.args[1][1:])}"
    loose = [path for path in graph if Path(path).parent == Path("llmc")]
    if len(loose) > MAX_LOOSE_FILES:
        yield f"llmc/ has {len(loose)} loose files, and may have {MAX_LOOSE_FILES}; put the new one in a folder"


if __name__ == "__main__":
    found = [finding for path in sys.argv[1:] for finding in findings(path)] + list(tree_findings(sys.argv[1:]))
    sys.exit("\n".join(found) if found else 0)
