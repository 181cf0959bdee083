"""Checks that each file includes only what its layer may (docs/architecture.md).

usage: layers.py FILE...     from the checkout's root
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The first pattern that matches a path names its layer.
LAYERS = {
    "base": r"llmc/(dtype|error|fastdiv|floatx|fp8|noise|rand|rows|version)\.h",
    "model's contract": r"llmc/(fp8_network|gpt2|position_tables)\.h",
    "contracts": r"llmc/\w+\.h",
    "CPU back end": r"llmc/cpu/.*",
    "CUDA back end": r"llmc/(\w+\.cuh|(attention|cuda|decode|fp8|hopper|layernorm|matmul)/.*)",
    "communication": r"llmc/comm/.*",
    "services": r"llmc/(infer|io|serve|text|train|watch)/.*",
    "programs": r"(train|test)_gpt2\.cu|tools/.*",
    "bindings": r"bindings/.*",
    "dev": r"dev/.*",
}
BELOW_THE_MODEL = {"base", "contracts"}
SERVICES = BELOW_THE_MODEL | {"model's contract", "services"}
# Besides its own. None: anything.
MAY_INCLUDE: dict[str, set[str] | None] = {
    "base": set(),
    "contracts": {"base"},
    "model's contract": BELOW_THE_MODEL,
    "CPU back end": BELOW_THE_MODEL,
    "CUDA back end": BELOW_THE_MODEL,
    "communication": BELOW_THE_MODEL,
    "services": SERVICES,
    "programs": SERVICES,
    "bindings": BELOW_THE_MODEL | {"CPU back end", "CUDA back end"},
    "dev": None,
}
STANDARD_LIBRARY_ONLY = {"base", "contracts", "model's contract"}
# A vendor's headers, and the layers that may see them.
VENDORS = {
    r"cu(da|blas|b/|pti).*|nv(tx|ml).*|cooperative_groups.*": {"CUDA back end", "communication", "bindings"},
    r"(oneapi/)?dnnl.*|omp\.h|\w+intrin\.h|arm_neon\.h": {"CPU back end"},
    r"(mpi|nccl)\.h": {"communication"},
}


def layer_of(path: str) -> str | None:
    return next((layer for layer, pattern in LAYERS.items() if re.fullmatch(pattern, path)), None)


def objection(path: str, layer: str, included: str) -> str | None:
    """Why a file of this layer may not include that, if it may not."""
    allowed = MAY_INCLUDE[layer]
    if allowed is None:
        return None
    beside = os.path.normpath(Path(path).parent / included)
    own_file = beside if Path(beside).is_file() else included
    if other := layer_of(own_file):
        if own_file.endswith((".cu", ".cpp")):
            return "a source file is linked, not included"
        return None if other == layer or other in allowed else f"the {layer} may not include the {other}"
    if layer in STANDARD_LIBRARY_ONLY and not re.fullmatch(r"\w+", included):
        return f"the {layer} may include no library but the standard one"
    for pattern, layers in VENDORS.items():
        if re.fullmatch(pattern, included) and layer not in layers:
            return f"the {layer} may not see a back end's library"
    return None


def findings(path: str) -> Iterator[str]:
    layer = layer_of(path)
    if layer is None:
        yield f"{path}: it is in no layer; give its folder one in dev/lint/layers.py and docs/architecture.md"
        return
    for number, line in enumerate(Path(path).read_text().splitlines(), 1):
        include = re.match(r'\s*#\s*include\s*[<"](.+?)[>"]', line)
        if include and (reason := objection(path, layer, include[1])):
            yield f"{path}:{number}: {include[1]}: {reason}"
        if path == "train_gpt2.cu" and re.search(r"^\s*#\s*if|__global__|<<<", line):
            yield f"{path}:{number}: the one model for every back end holds no #if and no kernel"


if __name__ == "__main__":
    found = [finding for path in sys.argv[1:] for finding in findings(path)]
    sys.exit("\n".join(found) if found else 0)
