#!/usr/bin/env bash
# Trains a GPT-2 on FineWeb shards, with the settings of llm.c's published runs. Run it again to resume.
# It is one rank: put scripts/launch_node.sh, scripts/launch_slurm.sh, mpirun or torchrun before it for more.
#
# usage: scripts/gpt2_fineweb.sh SIZE DATA [FLAG...]
#   SIZE   124M (10B tokens), 350M (31B), 774M (150B) or 1558M (34B, on FineWeb-Edu)
#   DATA   a folder of GPT-2 token shards, *train_*.bin and *val_*.bin
#   FLAG   for the trainer; these win over the recipe's
# TRAINER names the program, the checkout's train_gpt2cu by default. The run goes to log_gpt2_SIZE.
set -euo pipefail

case ${1:-} in
    124M) recipe=(-e d12 -d 524288 -x 18865 -l 6e-4 -q 0 -n 1000) ;;
    350M) recipe=(-e d24 -d 524288 -x 60000 -l 3e-4 -q 0 -n 1000) ;;
    774M) recipe=(-e d36 -d 524288 -x 286102 -l 2.5e-4 -q 0 -n 1000) ;;
    1558M) recipe=(-e d48 -d 1048576 -x 32000 -l 6e-4 -q 0.1 -n 500) ;;
    *) sed -n '2,/^[^#]/s/^# \?//p' "$0" && [[ ${1:-} == --help ]]; exit ;;
esac
[[ -d ${2:-} ]] || { echo "error: DATA must be a folder of token shards, and is '${2:-}'" >&2 && exit 1; }
data=$(sed 's/[][*?\\]/\\&/g' <<< "$2") # the trainer reads it as a pattern

exec "${TRAINER:-$(dirname "$0")/../train_gpt2cu}" -i "$data/*train_*.bin" -j "$data/*val_*.bin" "${recipe[@]}" \
    -t 1024 -b auto -r 0 -z 1 --data-order global -u 700 -c 0.1 -v 250 -h 1 -s 20000 -g 144 \
    -o "log_gpt2_$1" -nk 3 -y 1 "${@:3}"
