"""Runs clang-tidy on C++ and CUDA sources, from the checkout's root. CUDA is parsed as the emulator compiles it.

Most of clang-tidy's time goes on the standard headers, so the files of a folder are checked as one unit, with
private names that they share renamed. Those that draw any complaint there are checked again apart, and only that
verdict counts.

clang-tidy 22 skips the standard headers, and takes little more than half the time. Where it is installed it looks
first, and only a unit that it objects to goes on to `clang-tidy`, so that its newer rules fail nothing.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EMULATOR = Path("dev/test/emulator")
QUICK_TIDY = shutil.which("clang-tidy-22")
COMPLAINT = re.compile(r"^(\S+?):\d+:\d+: (?:error|warning):", re.MULTILINE)
# The name that a line at the margin defines: a type or alias, or else a function or variable.
DEFINED = re.compile(
    r"^(?:(?:struct|class|enum class|enum|using) (\w+) [:={]|\w[^(={;\n]* \**(\w+)(?:\(|\[| =|\{|;))", re.M
)
# A macro that renamed one of these would also rename its namesake in a header's type or namespace.
QUALIFIED = re.compile(r"(?:::|\.|->)(\w+)")
# These cannot share a unit with their neighbours: they define the same functions, or their headers' names clash.
APART = re.compile(r".*/(without_nccl\.cpp|left_out\.cpp)|llmc/cuda/(decode|fused_decoder|inference_matmul)\.cu")
INCLUDE = re.compile(r'^#include ["<].*', re.MULTILINE)


def cuda_includes() -> list[str]:
    root = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    return [f"-isystem{folder}" for folder in (root / "include", *root.glob("targets/*/include")) if folder.is_dir()]


def mpi_includes() -> list[str]:
    words = subprocess.getoutput("mpicc -show").split()
    return [f"-isystem{word[2:]}" for word in words if word.startswith("-I")]


def needs_toolkit(source: Path) -> bool:
    """Host code that the emulator replaces, and so cannot parse."""
    in_back_end = source.suffix == ".cpp" and source.parent.name == "cuda" and EMULATOR not in source.parents
    return in_back_end or source.name == "nccl.cpp"


def flags_for(source: Path) -> tuple[str, ...]:
    flags = ["-x", "c++", "-std=c++17", "-ferror-limit=0", "-Wno-unknown-pragmas"]
    if source.name == "mpi_world.cpp":
        flags += [*mpi_includes(), "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]
    elif source.parent.name == "arrow":
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        flags += ["-std=c++20", f"-isystem{cache}/llmx/arrow/include"]
    elif needs_toolkit(source):
        flags += [*cuda_includes(), "-DENABLE_BF16"]
    elif source.suffix == ".cu" or re.search("cuda|launches", str(source)) or EMULATOR in source.parents:
        flags += [f"-I{EMULATOR}", "-DENABLE_BF16"]
        if {Path("dev/cuda"), Path("dev/bench")} & set(source.parents):
            flags += ["-include", "dev/lint/runtime_declarations.h"]
    elif "simd" in str(source):
        x86 = platform.machine() == "x86_64"
        flags += ["-DLLMC_ISA=avx2", "-mavx2", "-mfma", "-mf16c"] if x86 else ["-DLLMC_ISA=portable"]
    return (*flags, "-I.", "-DLLMC_HAS_UTF8PROC", "-DLLMC_HAS_PCRE2", "-DLLMC_HAS_ONEDNN")


def finds_headers(source: Path) -> bool:
    command = ["c++", "-M", "-I.", *mpi_includes(), *cuda_includes(), str(source)]
    return subprocess.run(command, capture_output=True).returncode == 0


def tidy(source: Path, flags: tuple[str, ...], program: str = "clang-tidy") -> str:
    """What clang-tidy objects to, or an empty string."""
    command = [program, "--quiet", "--config-file=.clang-tidy", str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return "" if result.returncode == 0 else result.stdout or f"{source}: clang-tidy failed\n{result.stderr}"


def private_names(text: str) -> set[str]:
    """Those of its unnamed namespaces, and main."""
    hidden = "".join(re.findall(r"^namespace \{$(.*?)^\}  // namespace$", text, re.M | re.S))
    names = {kind or value for kind, value in DEFINED.findall(hidden)}
    enumerators = re.findall(r"(?:^|,)\s*(\w+)", ",".join(re.findall(r"^enum \w+ [^{]*\{([^}]*)", hidden, re.M)))
    constants = re.findall(r", (\w+) = ", "".join(re.findall(r"^constexpr .*", hidden, re.M)))
    return {*names, *enumerators, *constants, *re.findall(r"^int (main)\(", text, re.M)}


def joined(sources: list[Path]) -> str:
    """One unit. Headers come first, so that the renaming does not reach them."""
    texts = [source.read_text() for source in sources]
    names = [private_names(text) for text in texts]
    shared = {name for name, count in Counter(name for own in names for name in own).items() if count > 1}
    lines = [line for text in texts for line in INCLUDE.findall(re.split(r"\n#(?:if|define)", text)[0])]
    for number, (source, text, own) in enumerate(zip(sources, texts, names, strict=True)):
        renamed = (own & shared) - set(QUALIFIED.findall(text))
        lines += [f"#define {name} {name}_{number}" for name in renamed]
        lines += [f'#include "{source}"', *(f"#undef {name}" for name in renamed)]
    return "\n".join(lines) + "\n"


def tidy_as_one(sources: list[Path], flags: tuple[str, ...], program: str = "clang-tidy") -> str:
    if len(sources) == 1:
        return tidy(sources[0], flags, program)
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.write(joined(sources))
        unit.flush()
        return tidy(Path(unit.name), flags, program)


def tidy_together(sources: list[Path], flags: tuple[str, ...]) -> str:
    report = tidy_as_one(sources, flags)
    if not report or len(sources) == 1:
        return report
    if "[clang-diagnostic-error]" in report:
        print(f"{sources[0].parent}: its files do not compile as one unit, which is slow", file=sys.stderr)
    blamed = {Path(os.path.relpath(path)) for path in COMPLAINT.findall(report)}
    # A complaint in a header may come from any of them. Compile errors also mute some checks for the whole unit.
    suspects = [source for source in sources if source in blamed]
    if not 0 < len(suspects) < len(sources):
        suspects = sources[::2]
    others = [source for source in sources if source not in suspects]
    return tidy_together(suspects, flags) + tidy_together(others, flags)


def tidy_unit(sources: list[Path], flags: tuple[str, ...]) -> str:
    if QUICK_TIDY and not tidy_as_one(sources, flags, QUICK_TIDY):
        return ""
    return tidy_together(sources, flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse_args()

    units: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
    for source in args.sources:
        if needs_toolkit(source) and not cuda_includes():
            print(f"{source}: not checked, since the CUDA toolkit is not here", file=sys.stderr)
            continue
        if source.name in ("mpi_world.cpp", "nccl.cpp") and not finds_headers(source):
            print(f"{source}: not checked, since its library is not here", file=sys.stderr)
            continue
        # .clang-tidy reports on included files only in the source folders.
        alone = source.parent == Path() or APART.fullmatch(str(source))
        units[source if alone else source.parent, flags_for(source)].append(source)
    with ThreadPoolExecutor(args.jobs) as pool:
        largest_first = sorted(units, key=lambda key: -len(units[key]))
        report = "".join(pool.map(lambda key: tidy_unit(units[key], key[1]), largest_first))
    print(report, end="")
    sys.exit(1 if report else 0)


if __name__ == "__main__":
    main()
