"""The launch scripts, the recipes and torchrun start real ranks on loopback, and the build finds what is there."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dev.reference import llmc_files

ROOT = Path(__file__).resolve().parents[3]
TINY = "--layers 1 --channels 16 --context 8 --vocab-size 66 -t 8 -d 32 -v 0 -s 0 --threads 1 --rank-timeout 60".split()  # noqa: SIM905


def two_free_ports():
    """The first of them. They are below those that the system hands out by itself."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with socket.socket() as first, socket.socket() as second:
            try:
                first.bind(("127.0.0.1", port))
                second.bind(("127.0.0.1", port + 1))
            except OSError:
                continue
        return str(port)


@pytest.fixture
def start(tmp_path):
    (data := tmp_path / "fine [web]").mkdir()
    for name in ("fineweb_train_000001.bin", "fineweb_val_000000.bin"):
        llmc_files.write_shard(data / name, torch.randint(66, (999,), generator=torch.Generator().manual_seed(0)))
    own = {"TRAINER": str(ROOT / "train_gpt2"), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": two_free_ports()}
    started = []

    def recipe(launcher, flags, size="124M", **variables):
        command = [*launcher, ROOT / "scripts/gpt2_fineweb.sh", size, data, *TINY, *flags.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env={**os.environ, **own, **variables}, **pipes))
        return started[-1]

    yield recipe
    for process in started:
        process.terminate()
        process.communicate()


def output(process, exit_code=0):
    text = process.communicate(timeout=120)[0]
    assert process.returncode == exit_code, text
    return text


def losses(text):
    return [float(loss) for loss in re.findall(r"^step .*? loss (\S+)", text, re.M)]


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("size", "rate"), [("124M", 6e-4), ("350M", 3e-4), ("774M", 2.5e-4), ("1558M", 6e-4)])
def test_a_recipe_trains_and_resumes(start, size, rate):
    assert f"lr {rate / 700:.2e}" in output(start([], "-x 1", size))
    assert f"resuming log_gpt2_{size} from step 1" in output(start([], "-x 2", size))


def test_one_node_two_nodes_and_torchrun_train_as_one_rank_does(start):
    flags, launch = "-x 4 -u 0 -l 0.01 -o ", [ROOT / "scripts/launch_node.sh"]
    alone = losses(output(start([], flags + "alone")))
    assert len(alone) == 4
    texts = [output(start(launch, flags + "node", CUDA_VISIBLE_DEVICES="0,1"))]
    nodes = [start(launch, flags + "nodes", RANKS_PER_NODE="2", NODES="2", NODE_RANK=node) for node in "01"]
    texts.append(output(nodes[0]) + output(nodes[1]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", two_free_ports()]
    texts.append(output(start(torchrun, flags + "torchrun")))
    for text, ranks in zip(texts, (2, 4, 2), strict=True):
        assert f"| {ranks} with ZeRO-1" in text
        assert losses(text) == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_launcher_saves(start, tmp_path, ending):
    launcher = start([ROOT / "scripts/launch_node.sh"], "-x 1e9 -n 0 -o run", RANKS_PER_NODE="2")
    assert any(line.startswith("step") for line in launcher.stdout)
    launcher.send_signal(ending)
    assert f"stopped by {ending.name}" in output(launcher, 128 + ending)
    assert len(list(tmp_path.glob("run/DONE_*"))) == 1


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (128 + signal.SIGUSR1, True)])
def test_a_slurm_job_is_requeued_only_after_its_warning(tmp_path, status, requeued):
    program(tmp_path / "srun", 'exec "${@:2}"')
    program(tmp_path / "scontrol", 'echo "$@"')
    variables = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = [ROOT / "scripts/launch_slurm.sh", "sh", "-c", f"exit {status}"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == (("requeue 7\n", 0) if requeued else ("", status))


def make(folder, *arguments):
    """With a stub for nvcc, whose toolkit therefore holds nothing."""
    nvcc = program(folder / "toolkit/bin/nvcc", "exit 1")
    variables = {"PATH": f"{nvcc.parent}:{os.environ['PATH']}"}
    command = ["make", f"BUILD={folder}/build", f"NVCC={nvcc}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("cards", "chosen"),
    [
        ("exit 9", "sm_80 sm_89 sm_90 sm_100 sm_120 (no GPU found"),
        ("echo 8.9; echo 8.6; echo 8.9", "sm_86 sm_89 (the GPU in this"),
    ],
)
def test_the_build_says_which_cards_it_is_for(tmp_path, cards, chosen):
    program(tmp_path / "toolkit/bin/nvidia-smi", cards)
    assert chosen in make(tmp_path, "NO_USE_MPI=1", f"{tmp_path}/build/cuda-flags")


def test_nccl_and_mpi_are_used_only_if_they_compile_and_link(tmp_path):
    def linked(*variables):
        plan = make(tmp_path, "-n", f"NCCL_DIR={prefix}", f"OPENMPI_DIR={prefix}", *variables, "train_gpt2cu")
        (line,) = (line for line in plan.splitlines() if line.endswith("-o train_gpt2cu"))
        assert ("without_nccl.o" in line) != ("libnccl" in line)
        return "libnccl" in line, "-lmpi" in line, f"-rpath,{prefix}/lib" in line

    prefix = tmp_path / "private"
    calls = {"ncclGetVersion": "int* n", "ncclGetLastError": "void* comm", "MPI_Get_version": "int* n, int* m"}
    text = "".join(f"#define {name} private_{name}\nint {name}({takes}) BODY\n" for name, takes in calls.items())
    for header in ("nccl.h", "mpi.h"):
        program(prefix / "include" / header, "").write_text("#ifndef BODY\n#define BODY ;\n#endif\n" + text)
    assert linked() == (False, False, False)  # no library has the private names

    (prefix / "lib").mkdir()
    compile_library = ["c++", "-shared", "-x", "c", "-DBODY={ return 0; }", prefix / "include/mpi.h", "-o"]
    subprocess.run([*compile_library, prefix / "lib/libmpi.so"], check=True)
    (prefix / "lib/libnccl.so.2").symlink_to("libmpi.so")
    assert linked() == (True, True, True)
    assert linked("NO_MULTI_GPU=1", "NO_USE_MPI=1") == (False, False, False)
