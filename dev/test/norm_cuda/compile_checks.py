"""Compiles kernels with other toolkits and for other GPUs, and reads their machine code. Needs no GPU.

The tools come from conda-forge (through micromamba) and PyPI, and are kept in ~/.cache/llmx.
"""

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "llmx"

# The kernels have three paths: before sm_80, from sm_80, and from sm_90. By default each is compiled once or more.
ARCHITECTURES = ["75", "80", "86", "89", "90a", "100", "120"]
QUICK = {"installed": ["75", "120"], "12": ["80", "90a"], "11.8": ["75", "90"]}
THOROUGH = {"installed": ARCHITECTURES, "12": ARCHITECTURES, "11.8": ["75", "80", "86", "89", "90"]}


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    if done.returncode != 0:
        sys.exit(f"error: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def conda_tools(name: str, program: str, *packages: str) -> Path:
    if not (CACHE / name / "bin" / program).exists():
        if shutil.which("micromamba") is None:
            sys.exit(f"error: micromamba is needed to fetch {' '.join(packages)} from conda-forge")
        output_of("micromamba", "create", "-q", "-y", "-p", CACHE / name, "-c", "conda-forge", *packages)
    return CACHE / name / "bin"


def disassembler_tools() -> Path:
    return conda_tools("cuda-13-tools", "nvdisasm", "cuda-version=13.0", "cuda-cuobjdump", "cuda-nvdisasm")


def cuobjdump(flag: str, binary: Path) -> str:
    tools = disassembler_tools()
    return output_of(tools / "cuobjdump", flag, binary, env={**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"})


def machine_code(binary: Path) -> dict[str, str]:
    """By mangled kernel name."""
    _, *parts = re.split(r"Function : (\S+)", cuobjdump("-sass", binary))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def expect(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"error: it is not so that {what}")


def check_machine_code(binary: Path, packed: str, scalar: str | None = None) -> None:
    """`packed` and `scalar` are patterns for kernel names."""
    kernels = machine_code(binary)
    for pattern in filter(None, (packed, scalar)):
        expect(any(re.search(pattern, name) for name in kernels), f"{binary} has a kernel like {pattern}")
    for name, code in kernels.items():
        loads_packs, stores_packs = (re.search(rf"\b{op}\S*\.128", code) is not None for op in ("LDG", "STG"))
        if re.search(packed, name):
            expect(loads_packs and stores_packs, f"{name} has 128-bit loads and stores")
            expect(not re.search(r"\b(LDG|STG)\S*\.[US]16", code), f"{name} is free of 16-bit accesses")
        elif scalar and re.search(scalar, name):
            expect(not loads_packs and not stores_packs, f"{name} is free of 128-bit accesses")
        else:
            continue
        expect(not re.search(r"\b(LDL|STL)\b", code), f"{name} is free of spills")
    print(f"{binary}: 128-bit accesses, no spills")


def check_lab(folder: Path) -> None:
    """Kernel 8 is vectorised and kernel 6 is not, as their comments say. No program takes an unlisted number."""
    # A whole program also holds the shipped norms, which take seven times as long to disassemble.
    objects = folder / (ROOT / "build/lab-choice").read_text().strip() / "dev/cuda"
    for name in ("layernorm_forward", "rmsnorm_forward", "fused_residual_forward"):
        check_machine_code(objects / f"{name}.o", rf"{name}_kernel8I.*bf16", rf"{name}_kernel6I.*bf16")
    for source in sorted(folder.glob("*.cu")):
        if not re.search(r"run_lab|run_named_entry", text := source.read_text()):
            continue
        entry = ["forward"] if "run_named_entry" in text else []
        done = subprocess.run([source.with_suffix(""), *entry, "99"], capture_output=True, text=True, check=False)
        expect(done.returncode == 1 and "has no variant 99" in done.stderr, f"{source.stem} refuses variant 99")
        expect("no_kernel(" in text, f"{source.name} calls no_kernel for a number that it does not know")


def compile_with(nvcc: str | Path, architectures: list[str], quick: bool) -> None:
    """The trainer's bf16 kernels. Each architecture must get the same ones, since the host chooses among them."""
    kernel_lists = set()
    with tempfile.TemporaryDirectory() as folder:
        for architecture in architectures:
            cubin = Path(folder) / "norms.cubin"
            flags = ["-std=c++17", "--expt-relaxed-constexpr", "-Werror", "all-warnings", "-DENABLE_BF16", "-cubin"]
            flags += ["--Ofast-compile=max"] if quick else []
            output_of(
                nvcc, *flags, f"-I{ROOT}", f"-arch=sm_{architecture}", ROOT / "llmc/cuda/layernorm.cu", "-o", cubin
            )
            # Of the functions, only kernels have parameters in constant bank 0.
            kernels = re.findall(r"Function (\S+):\n.*CONSTANT\[0\]", cuobjdump("-res-usage", cubin))
            kernel_lists.add(frozenset(kernels))
    expect(len(kernel_lists) == 1 and all(kernel_lists), "every architecture has the same kernels")
    release = re.findall(r"release ([\d.]+)", output_of(nvcc, "--version"))[0]
    print(f"nvcc {release}: sm_{', sm_'.join(architectures)}")


def check_t4_attention(nvcc: str) -> None:
    """Each kernel multiplies on Turing's tensor cores, and has none of the traps that stand for later instructions."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "attention.cubin"
        flags = ["-std=c++17", "--expt-relaxed-constexpr", "-Werror", "all-warnings", "-DENABLE_FP16", "-cubin"]
        output_of(nvcc, *flags, f"-I{ROOT}", "-arch=sm_75", ROOT / "dev/test/cuda/t4_attention.cu", "-o", cubin)
        kernels = {name: code for name, code in machine_code(cubin).items() if "sm80_attention" in name}
    expect(len(kernels) == 3, "attention has a forward kernel and two backward ones")
    for name, code in kernels.items():
        expect("HMMA.1688.F32" in code and "LDSM" in code, f"{name} has HMMA and LDSM")
        expect(not re.search(r"\b(BPT|LDL|STL)\b", code), f"{name} is free of traps and spills")
    print(f"attention for sm_75: {sum(code.count('HMMA') for code in kernels.values())} HMMA, no spills")


# NVRTC compiles device code alone and has no standard library, so these stand for the headers that the kernels name.
NVRTC_HEADERS = {
    "cmath": "#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fc00000)",
    "cstddef": "",
    "cstring": "",
    "cuda_runtime.h": "",
    "cstdint": "using uint16_t = unsigned short; using uint32_t = unsigned; using int64_t = long;"
    "using uint8_t = unsigned char; using uint64_t = unsigned long; using uintptr_t = unsigned long;",
    "llmc/cuda/common/launch.cuh": """#pragma once
        namespace llmc::cuda {
        struct Launch { unsigned grid, block; size_t shared_bytes; cudaStream_t stream; bool pdl; };
        template <class T> T* dynamic_shared() { extern __shared__ uint4 memory[]; return (T*)memory; }
        }""",
}
NVRTC_SOURCE = "#include <cstdint>\n" + "".join(
    f'#include "llmc/cuda/layernorm/{name}.cuh"\n'
    for name in ("backward", "column_sums", "few_rows", "forward", "general")
)
NVRTC_KERNELS = [
    "forward_kernel<llmc::bf16, 3>",
    "forward_kernel<llmc::fp16, 2>",
    "few_rows_kernel<float, 2>",
    "backward_kernel<llmc::bf16, 2, llmc::cuda::norm::BackwardForm::Any, false>",
    "column_sums_kernel<llmc::fp16>",
    "general_forward_kernel<llmc::bf16>",
    "gradient_means_kernel<float>",
    "general_backward_kernel<llmc::fp16>",
]


def load_old_nvrtc() -> ctypes.CDLL:
    folder = CACHE / "nvrtc-11.8"
    libraries = folder / "nvidia/cuda_nvrtc/lib"
    if not libraries.exists():
        output_of(sys.executable, "-m", "pip", "install", "-q", "--target", folder, "nvidia-cuda-nvrtc-cu11==11.8.89")
    ctypes.CDLL(str(libraries / "libnvrtc-builtins.so.11.8"))
    return ctypes.CDLL(str(libraries / "libnvrtc.so.11.2"))


def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_with_old_nvrtc(architectures: list[str]) -> None:
    nvrtc = load_old_nvrtc()
    for architecture in architectures:
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        headers, names = strings(list(NVRTC_HEADERS.values())), strings(list(NVRTC_HEADERS))
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), NVRTC_SOURCE.encode(), b"norms.cu", len(names), headers, names)
        for kernel in NVRTC_KERNELS:
            nvrtc.nvrtcAddNameExpression(program, f"llmc::cuda::norm::{kernel}".encode())
        flags = strings(["-std=c++17", "-default-device", f"-I{ROOT}", f"-arch=sm_{architecture}"])
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags) != 0:
            nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
            log = ctypes.create_string_buffer(size.value)
            nvrtc.nvrtcGetProgramLog(program, log)
            sys.exit(f"error: NVRTC 11.8 for sm_{architecture}:\n{log.value.decode()}")
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        cubin = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetCUBIN(program, cubin)
        expect(all(kernel.split("<")[0].encode() in cubin.raw for kernel in NVRTC_KERNELS), "NVRTC made every kernel")
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    print(f"NVRTC 11.8: sm_{', sm_'.join(architectures)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    checks = parser.add_subparsers(dest="check", required=True)
    toolkits = checks.add_parser("toolkits")
    toolkits.add_argument("nvcc")
    toolkits.add_argument("--thorough", action="store_true", help="every architecture with every toolkit")
    toolkits.add_argument("--quick", action="store_true", help="without optimising, which needs nvcc 12.9")
    checks.add_parser("fetch", help="the disassembler, which the other checks may then use at the same time")
    checks.add_parser("t4").add_argument("nvcc")
    checks.add_parser("family").add_argument("binary", type=Path)
    checks.add_parser("lab").add_argument("folder", type=Path, help="dev/cuda, with its programs built")
    options = parser.parse_args()
    if options.check == "fetch":
        disassembler_tools()
    elif options.check == "family":
        check_machine_code(options.binary, r"4norm\d+(forward|few_rows|backward)_kernel")
    elif options.check == "t4":
        check_t4_attention(options.nvcc)
    elif options.check == "lab":
        check_lab(options.folder)
    else:
        plan = THOROUGH if options.thorough else QUICK
        compile_with_old_nvrtc(plan["11.8"])
        compile_with(options.nvcc, plan["installed"], options.quick)
        cuda_12 = conda_tools("cuda-12", "nvcc", "cuda-version=12.9", "cuda-nvcc-impl", "cuda-cudart-dev")
        compile_with(cuda_12 / "nvcc", plan["12"], options.quick)


if __name__ == "__main__":
    main()
