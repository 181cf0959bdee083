#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks as each class of card, on whatever newer card is here.
# It shows our own kernels and choices. cuBLASLt and the memory are still this card's, and so the speeds are too.
#
# usage: scripts/test_cards.sh [CARD...]     t4 a100 rtx3090 rtx4090 b200 rtx5090 ptx; by default all that this card can play
#   ptx  has no machine code at all, as a card runs a build that is older than itself
set -euo pipefail
source "$(dirname "$0")/common.sh"
source scripts/tally.sh
[[ ${1:-} != -* ]] || { print_usage && exit; }
can_use_gpu || die "this needs a GPU and nvcc"

own=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | head -n 1 | tr -d .)
# The code that each class runs. Hopper's plays Blackwell's, with wgmma switched off by LLMX_CARD.
newest=$((own < 90 ? 90 : own))
declare -A code=([t4]=75 [a100]=80 [rtx3090]=80 [rtx4090]=89 [b200]=$newest [rtx5090]=$newest [ptx]=80)
cards=("$@")
if ((${#cards[@]} == 0)); then
    for card in t4 a100 rtx3090 rtx4090 b200 rtx5090 ptx; do ((code[$card] > own)) || cards+=("$card"); done
fi

for card in "${cards[@]}"; do
    [[ -v code[$card] ]] || die "there is no card '$card'; see scripts/test_cards.sh --help"
    arch=${code[$card]} precision=BF16
    ((arch <= own)) || die "this GPU is sm_$own, and cannot run the code of $card"
    ((arch >= 80)) || precision=FP16
    folder=$BUILD/as-$arch variables=(GPU_COMPUTE_CAPABILITY="$arch" PRECISION=$precision)
    export LLMX_CARD=$card
    if [[ $card == ptx ]]; then
        folder=$BUILD/as-ptx LLMX_CARD= variables+=("GENCODE=-gencode arch=compute_80,code=compute_80")
    elif ((arch < own)); then
        variables+=("GENCODE=-gencode arch=compute_$arch,code=sm_$own")
    fi
    tests=("$folder/tests/ops-cuda-$precision" "$folder/tests/norm-cuda")
    say "building for $card"
    make_here BUILD="$folder" "${variables[@]}" "${tests[@]}" "$folder"/bench/{step_profile,decode_speed} >&2
    for program in "${tests[@]}"; do
        start "$card-$(basename "$program")" "$program"
        wait
    done
    say "timing as $card"
    "$folder/bench/step_profile" -e d12 --layers 0 -b 8 -x 10
    "$folder/bench/decode_speed" 124M 124Mx8 llama-1B
done
finish
