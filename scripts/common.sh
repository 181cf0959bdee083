# What the scripts share. Sourcing this moves to the checkout's root.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/llmx
VENV=${LLMX_VENV:-$CACHE/venv}
BUILD=${BUILD:-build}

# One job per core, as long as each has a gigabyte of memory.
JOBS=${JOBS:-$(awk -v cores="$(env -u OMP_NUM_THREADS nproc)" \
    '/^MemAvailable/ { gb = int($2 / 1048576); print (gb < 1 ? 1 : gb < cores ? gb : cores) }' /proc/meminfo)}

say() { printf '== %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# As in make, an empty NVCC means that there is none.
has_nvcc() { command -v "${NVCC-nvcc}" > /dev/null || [[ ! -v NVCC && -x ${CUDA_HOME:-/usr/local/cuda}/bin/nvcc ]]; }
has_card() { [[ $(nvidia-smi -L 2> /dev/null) == GPU* ]]; }
can_use_gpu() { has_nvcc && has_card; }

# Runs make for this machine: CUDA is left out unless there is a GPU to run it on.
make_here() {
    local no_cuda=()
    can_use_gpu || no_cuda=(NVCC=)
    make --no-print-directory -j"$JOBS" "${no_cuda[@]}" "$@"
}

# Prints the comment that opens the running script.
print_usage() { sed -n '2,/^[^#]/s/^# \?//p' "scripts/$(basename "$0")"; }
