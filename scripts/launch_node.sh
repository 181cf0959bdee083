#!/usr/bin/env bash
# Starts a trainer once for each GPU of this node, with no need of MPI. Signals reach every rank, so Ctrl-C saves.
#
# usage: scripts/launch_node.sh COMMAND...
#   RANKS_PER_NODE   the number of GPUs by default
# For several nodes, run it on each, with:
#   NODES            how many there are
#   NODE_RANK        this one, from 0
#   MASTER_ADDR      node 0's address; rank 0 listens there, on MASTER_PORT + 1 or else on 12345
#   LLMX_JOB_TOKEN   a secret that they share
set -euo pipefail
die() { echo "error: $*" >&2 && exit 1; }
[[ $# -gt 0 && $1 != --help ]] || { sed -n '2,/^[^#]/s/^# \?//p' "$0" && exit $(($# == 0)); }

count_gpus() {
    if [[ -v CUDA_VISIBLE_DEVICES ]]; then tr , '\n' <<< "$CUDA_VISIBLE_DEVICES"; else nvidia-smi -L 2> /dev/null; fi | grep -c .
}
per_node=${RANKS_PER_NODE:-$(count_gpus || true)} nodes=${NODES:-1}
((per_node > 0)) || die "no GPU was found; RANKS_PER_NODE says how many ranks to start"
if ((nodes > 1)); then
    [[ -n ${NODE_RANK:-} && -n ${MASTER_ADDR:-} ]] || die "$nodes nodes need NODE_RANK and MASTER_ADDR"
else
    export MASTER_ADDR=${MASTER_ADDR:-127.0.0.1} LLMX_JOB_TOKEN=${LLMX_JOB_TOKEN:-$(< /proc/sys/kernel/random/uuid)}
fi

ranks=()
for ((local_rank = 0; local_rank < per_node; local_rank++)); do
    RANK=$((${NODE_RANK:-0} * per_node + local_rank)) WORLD_SIZE=$((nodes * per_node)) LOCAL_RANK=$local_rank \
        LOCAL_WORLD_SIZE=$per_node "$@" &
    ranks+=($!)
done
# What a script starts in the background ignores SIGINT, and SIGTERM asks the same of it.
trap 'kill -s TERM $(jobs -rp) 2> /dev/null || true' INT TERM HUP
trap 'kill -s USR1 $(jobs -rp) 2> /dev/null || true' USR1

# Ranks end together, so one that is left 30 s after the first is stuck.
running() { jobs -rp | wc -l; }
while (($(running) == per_node)); do sleep 0.2 || true; done
for ((ticks = 0; ticks < 150 && $(running) > 0; ticks++)); do sleep 0.2 || true; done
kill -s KILL $(jobs -rp) 2> /dev/null || true

status=0
for rank in "${ranks[@]}"; do wait "$rank" || status=$?; done
exit $status
