#!/usr/bin/env bash
# Fuzzes the file readers under sanitizers. It fails on a crash, a hang, a runaway allocation or an unclear refusal.
#
# usage: scripts/fuzz.sh [--seconds N | --runs N] [TARGET...]     (every file reader by default)
#   --seconds N  of processor time for each target, 600 by default, going on from the inputs that earlier runs kept
#   --runs N     inputs for each target, from a fixed seed and the built-in examples
set -euo pipefail
source "$(dirname "$0")/common.sh"

mode=--seconds amount=600
case ${1:-} in
    --seconds | --runs)
        [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || die "$1 needs a whole number above 0"
        mode=$1 amount=$2
        shift 2
        ;;
    -h | --help) print_usage && exit ;;
    -*) die "unknown flag '$1'; see scripts/fuzz.sh --help" ;;
esac

export FUZZ_O=${FUZZ_O:-1}
scripts/setup.sh fuzz
make_here -s fuzzer >&2
fuzzer=$BUILD/fuzz-O$FUZZ_O/fuzz
(($# > 0)) || set -- $("$fuzzer" --list)

# Every input is written to a file, which is quickest in memory.
TMPDIR=$(mktemp -d -p /dev/shm 2> /dev/null || mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

failures=()
for reader in "$@"; do
    corpus=$BUILD/fuzz/$reader limit=(--cpu-seconds="$amount")
    [[ $mode == --seconds ]] || corpus=$TMPDIR/$reader limit=(-runs="$amount" -seed=1)
    # No input is over 16 KiB. Only an archive may ask for much: zstd's window can be 128 MiB.
    [[ $reader =~ ^(text|tokenizer|chat)$ ]] && most_mb=260 || most_mb=16
    log=$BUILD/fuzz/$reader.log
    mkdir -p "$corpus" "$BUILD/fuzz"
    if "$fuzzer" --reader="$reader" --corpus="$corpus" "${limit[@]}" -max_len=16384 -timeout=60 -close_fd_mask=2 \
        -malloc_limit_mb=$most_mb -print_final_stats=1 -artifact_prefix="$BUILD/fuzz/$reader-" "$corpus" &> "$log"; then
        say "$reader: $(awk '/number_of_executed_units/ { print $2 }' "$log") inputs, no fault"
    else
        tail -n 60 "$log" >&2
        failures+=("$reader")
    fi
done
((${#failures[@]} == 0)) || die "faults in: ${failures[*]}. To repeat one: $fuzzer --reader=${failures[0]} FILE"
