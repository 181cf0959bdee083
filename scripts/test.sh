#!/usr/bin/env bash
# Installs what is missing, builds, and runs the tests, with the GPU's where there is one.
# Ends with "N passed, N failed, N skipped", and fails unless the second is 0.
#
# usage: scripts/test.sh [--python | --no-python]
#   --python     also install PyTorch and the other Python tools, and test against them
#   --no-python  leave those tests out; by default they run if the tools are already there
set -euo pipefail
source "$(dirname "$0")/common.sh"
source scripts/tally.sh

python_tests=if-there
case ${1:-} in
    '') ;;
    --python) python_tests=install ;;
    --no-python) python_tests=never ;;
    -h | --help) print_usage && exit ;;
    *) die "unknown flag '$1'; see scripts/test.sh --help" ;;
esac
(($# <= 1)) || die "give one flag at most; see scripts/test.sh --help"

if [[ $python_tests == install ]]; then
    scripts/setup.sh test python clients
    scripts/setup.sh venv &
    downloads=$!
else
    scripts/setup.sh test
fi

# Of a GPU's program, which can list them without its GPU. It prints nothing for one that has not been built.
count_tests() {
    [[ $1 == */tests/* ]] || { echo 1 && return; }
    [[ ! -x $1 ]] || "$1" --gtest_list_tests | grep -c '^  '
}

say "building with $JOBS jobs"
programs=(./test_gpt2 $(make -s list-tests))
gpu_programs=($(make -s list-gpu-tests) ./test_gpt2cu ./test_gpt2fp32cu)
if can_use_gpu; then
    make_here tests gpu-tests >&2
else
    # One test needs the toolkit's headers. All else then goes as on a machine that has no toolkit.
    has_nvcc && { make -s -j"$JOBS" "$BUILD"/tests/card-info{,-FP16} >&2 || die "card-info did not build"; }
    has_nvcc || skip card-info "needs the CUDA toolkit"
    export NVCC=
    make_here tests >&2
    has_card && say "there is a GPU but no nvcc; install the CUDA toolkit to test on it"
    for program in "${gpu_programs[@]}"; do skip "$(basename "$program")" "needs a GPU" "$(count_tests "$program")"; done
    gpu_programs=()
fi

python=
if [[ $python_tests == install ]]; then
    wait "$downloads" || die "the Python packages could not be installed"
    python=$VENV/bin/python
elif [[ $python_tests == if-there ]]; then
    has_tools='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))'
    for candidate in python3 "$VENV/bin/python"; do
        "$candidate" -c "$has_tools" pytest torch transformers tiktoken onnx 2> /dev/null && python=$candidate
    done
fi

say "testing; the logs are in $LOGS"
export OMP_WAIT_POLICY=passive # programs share the cores
# Many tests start Python anew, and without bytecode each would compile PyTorch again. It is kept out of the checkout.
export PYTHONPYCACHEPREFIX=$CACHE/bytecode PYTHONDONTWRITEBYTECODE=
if [[ -n $python ]]; then
    start pytest "$python" -m pytest -q -rfEs --durations=10
else
    skip pytest "run with --python"
fi
for program in "${programs[@]}"; do start "$(basename "$program")" "$program"; done
# The ops whose kernels or launches depend on the card, with the limits of two that are not Hopper.
for card in a100 rtx4090; do
    start "ops-emulator-$card" env LLMX_CARD=$card "$BUILD/tests/ops-emulator-BF16" \
        --gtest_filter='Attention.*HS64*:Attention.*HS128*:Fused*:Classifier*:ModelDecoding*Speedrun*:ModelRecompute*Llama*'
done
start ops-emulator-t4 env LLMX_CARD=t4 "$BUILD/tests/ops-emulator-FP16-part" \
    --gtest_filter='Attention.B1_T130*:Attention.B1_T65*:Attention.*Window[17]*:Muon.*:PyTorch*'
for program in "${gpu_programs[@]}"; do
    wait # one at a time, since some cases take gigabytes
    start "$(basename "$program")" "$program"
done
finish
