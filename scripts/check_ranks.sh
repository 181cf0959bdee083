#!/usr/bin/env bash
# Checks NCCL with two ranks that share one GPU and talk over loopback. It shows logic, not speed.
#
# usage: scripts/check_ranks.sh DATA [match] [bf16] [sums] [d12] [kill] [hold-up]     (all of them by default)
#   DATA     a folder of GPT-2 token shards, from `llmx prepare`
#   match    in FP32, two ranks end within 1e-5 of one, with -z 0 and -z 1, under mpi, tcp and fs
#   bf16     Muon on a Llama: -z 0 and -z 1 give the same bits, and so does a resumed run
#   sums     NCCL is given reduce-scatters and all-gathers; with --bf16-gradients, in bf16, and a resumed run keeps that
#   d12      the same losses as one rank at a real size, in bf16 and, on a GPU that has it, in FP8
#   kill     killing one rank ends the other, and a stalled one is named
#   hold-up  prints how long a checkpoint of d12 holds up one rank
# FP32_TRAINER and TRAINER name the programs, ./train_gpt2fp32cu and ./train_gpt2cu by default.
set -uo pipefail
[[ -d ${1:-} ]] || { sed -n '2,/^[^#]/s/^# \?//p' "$0" && exit 1; }
data=$(realpath "$1")
fp32=$(realpath "${FP32_TRAINER:-./train_gpt2fp32cu}") bf16=$(realpath "${TRAINER:-./train_gpt2cu}")
limit=${RUN_LIMIT:-120} # seconds for any one program
cd "$(mktemp -d)" && trap 'rm -rf "$PWD"' EXIT || exit

# NCCL refuses two ranks on one GPU unless they seem to be on two hosts.
export NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_MNNVL_ENABLE=0 NCCL_RAS_ENABLE=0 NCCL_DEBUG=WARN
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
cat > rank <<'END'
#!/bin/sh
r=${R:-$OMPI_COMM_WORLD_RANK}
echo $$ > "$NAME.pid$r"
NCCL_HOSTID=$NAME-$r exec "$@"
END
chmod +x rank
shards=(-i "$data/train_*.bin" -j "$data/val_*.bin" -s 0 --gpu 0)
small=("${shards[@]}" --layers 2 --channels 64 --context 64 -b 2 -d 512 -x 6 -v 0 --data-order global)
port=$((20000 + $$ % 10000))

# two NAME RENDEZVOUS PORT PROGRAM FLAG...: leaves the output in NAME.0 and NAME.1, and the exit codes in NAME.exit*.
two() {
    local -x NAME=$1
    local how=$2 port=$3 r ranks=()
    if [[ $how == mpi ]]; then
        timeout -k 1 "$limit" mpirun -np 2 --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader \
            --mca oob_tcp_if_include lo -x NAME ./rank "${@:4}" > "$NAME.0" 2>&1 < /dev/null
        echo $? | tee "$NAME.exit0" > "$NAME.exit1"
        return
    fi
    for r in 0 1; do
        {
            R=$r timeout -k 1 "$limit" ./rank "${@:4}" -pn 2 -pr $r -pi "$how" -ps 127.0.0.1 --rendezvous-port "$port" \
                -pf "$NAME.meet" > "$NAME.$r" 2>&1
            echo $? > "$NAME.exit$r"
        } 2> /dev/null &
        ranks+=($!)
    done
    wait "${ranks[@]}"
}

failures=0
# verdict NAME WHAT COMMAND...
verdict() {
    "${@:3}" && echo "ok      $1: $2" && return
    echo "FAILED  $1: $2; exit codes $(cat "$1".exit* 2> /dev/null | xargs)"
    for log in "$1".[01]; do grep -v '^[|+]' "$log" | tail -n 5 | cut -c 1-240; done
    failures=$((failures + 1))
}
succeeded() { [[ $(cat "$1".exit[01] | xargs) == "0 0" ]]; }
losses() { awk '/^step/ { for (i = 1; i < NF; i++) if ($i == "loss") print $(i + 1) }' "$1"; }
loss_gap() {
    paste <(losses "$1") <(losses "$2") |
        awk '{ d = NF == 2 && $0 !~ /n/ ? $1 - $2 : 9; if (d < 0) d = -d; if (d > m) m = d } END { print NR ? m + 0 : 9 }'
}
within() { succeeded "$1" && awk "BEGIN { exit !($2 <= $3) }"; }
same_files() { succeeded "$1" && cmp -s "$1/$3" "$2/$3"; }

check_match() {
    local how z gap
    timeout "$limit" "$fp32" "${small[@]}" -f 0 -l 0.003 > one.0 2>&1 &
    for how in mpi tcp fs; do
        for z in 0 1; do two "$how-z$z" $how $port "$fp32" "${small[@]}" -f 0 -l 0.003 -z $z & port=$((port + 1)); done
    done
    wait
    for name in {mpi,tcp,fs}-z{0,1}; do
        gap=$(loss_gap one.0 "$name.0")
        verdict "$name" "the losses are within $gap of one rank's" within "$name" "$gap" 1e-5
    done
    grep -h '^| ranks' mpi-z1.0
}

# Without clipping, the norm's last bit, which depends on the stage, reaches no weight.
check_bf16() {
    local flags=("$bf16" "${small[@]}" --arch llama --tied-head 0 --optimizer muon --grad-clip 0 -n 3) gap
    timeout "$limit" "${flags[@]}" -o one > one.0 2>&1 &
    two z0 tcp $((port + 10)) "${flags[@]}" -z 0 -o z0 &
    two z1 tcp $((port + 11)) "${flags[@]}" -z 1 -o z1
    wait
    gap=$(loss_gap one.0 z1.0)
    verdict z1 "bf16 losses are within $gap of one rank's" within z1 "$gap" 0.01
    verdict z0 "-z 0 ends with the weights of -z 1" same_files z0 z1 model_00000006.safetensors
    for name in again alone; do cp -r z1 $name && rm -f $name/*_00000006*; done
    timeout "$limit" "$bf16" --resume alone > alone.0 2>&1 &
    two again fs 1 "$bf16" --resume again --gpu 0
    wait $!
    echo $? | tee alone.exit0 > alone.exit1
    verdict again "a resumed run ends with the same state" same_files again z1 state_00000006_00001.bin
    gap=$(loss_gap <(grep '^step' z1.0 | tail -n 3) alone.0)
    verdict alone "resumed on one rank, the losses are within $gap" within alone "$gap" 0.01
}

# Whether NCCL's own log of that run has a large call whose type has that number: 7 is fp32, 9 is bf16, and 0 is bytes.
called() { grep -Eqs "INFO $2: opCount .* count [0-9]{5,} datatype $3 " "$1".nccl.*; }
logged() { NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL NCCL_DEBUG_FILE=$1.nccl.%p two "$@"; }

check_sums() {
    local flags=("$bf16" "${small[@]}" -l 0.003 --grad-clip 0 -n 3) gap
    logged full tcp $((port + 30)) "${flags[@]}" -z 1 -o full &
    logged half0 tcp $((port + 31)) "${flags[@]}" -z 0 --bf16-gradients -o half0 &
    logged half1 tcp $((port + 32)) "${flags[@]}" -z 1 --bf16-gradients -o half1
    wait
    verdict full "-z 1 calls ncclReduceScatter in fp32" called full ReduceScatter 7
    verdict full "-z 1 calls ncclAllGather" called full AllGather 0
    verdict half0 "--bf16-gradients calls ncclAllReduce in bf16" called half0 AllReduce 9
    verdict half1 "--bf16-gradients calls ncclReduceScatter in bf16" called half1 ReduceScatter 9
    gap=$(loss_gap full.0 half1.0)
    verdict half1 "the losses are within $gap of those with fp32 gradients" within half1 "$gap" 0.01
    verdict half0 "-z 0 ends with the weights of -z 1" same_files half0 half1 model_00000006.bin
    cp -r half1 kept && rm -f kept/*_00000006*
    two kept fs 1 "$bf16" --resume kept --gpu 0
    verdict kept "a resumed run ends with the same state" same_files kept half1 state_00000006_00001.bin
}

check_d12() {
    local flags=("$bf16" "${shards[@]}" -e d12 -b 8 -d 32768 -x 4 -v 0 -z 1 --data-order global) fp8 gap
    for fp8 in 0 1; do
        timeout "$limit" "${flags[@]}" --fp8=$fp8 > one.0 2>&1
        ! grep '^error: --fp8' one.0 || continue
        two d12-fp8-$fp8 tcp $((port + 15)) "${flags[@]}" --fp8=$fp8
        gap=$(loss_gap one.0 d12-fp8-$fp8.0)
        verdict d12-fp8-$fp8 "the losses are within $gap of one rank's" within d12-fp8-$fp8 "$gap" 0.01
    done
}

# harm NAME RENDEZVOUS PORT SIGNAL FLAG...: sends it to rank 1 in the midst of training, and times rank 0's end.
harm() {
    two "$1" "$2" "$3" "$bf16" "${small[@]}" -x 1e9 -z 1 "${@:5}" &
    until grep -qs '^step    3/' "$1.0" || [[ -e $1.exit0 ]]; do sleep 0.05; done
    [[ -e $1.exit0 ]] || kill -s "$4" "$(< "$1.pid1")"
    local began=$EPOCHREALTIME
    until [[ -e $1.exit0 ]]; do sleep 0.05; done
    awk "BEGIN { printf \"%.1f\", $EPOCHREALTIME - $began }" > "$1.took"
    [[ -e $1.exit1 || $4 != STOP ]] || kill -s KILL "$(< "$1.pid1")"
    wait
}
ended_with() { [[ $(< "$1.exit0") != @(0|124) ]] && grep -q '^step    3/' "$1.0" && grep -q "$2" "$1.0"; }

check_kill() {
    harm kill-mpi mpi 1 KILL &
    harm kill-tcp tcp $((port + 20)) KILL &
    harm kill-fs fs 1 KILL &
    harm stall tcp $((port + 21)) STOP --rank-timeout 15 &
    wait
    verdict kill-mpi "the job ended after $(< kill-mpi.took) s" ended_with kill-mpi 'rank 1.*signal 9'
    for name in kill-tcp kill-fs; do
        verdict $name "rank 0 ended after $(< $name.took) s" ended_with $name 'rank 1 was killed'
    done
    verdict stall "with a timeout of 15 s, rank 0 ended after $(< stall.took) s" ended_with stall 'rank 1 stalled'
}

# The period leaves the disk time to finish each checkpoint before the next is due.
check_hold-up() {
    timeout "$limit" "$bf16" "${shards[@]}" -e d12 -b 64 -r 0 -v 0 -x 185 -n 90 -nk 1 -o d12 > d12.0 2>&1
    echo $? | tee d12.exit0 > d12.exit1
    verdict d12 "$(grep -h 'held training up' d12.0)" succeeded d12
    grep -E '^step +(89|90|91|92|100|181)/|will wait' d12.0
}

parts=("${@:2}")
((${#parts[@]} > 0)) || parts=(match bf16 sums d12 kill hold-up)
for part in "${parts[@]}"; do
    declare -F "check_$part" > /dev/null || { echo "error: unknown part '$part'" >&2 && exit 1; }
    "check_$part"
done
echo "$failures failed, in $SECONDS s"
((failures == 0))
