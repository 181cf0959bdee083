# Runs test programs side by side and sums their results. Source it after common.sh.
# LLMX_ALLOWED_SKIPS, if set, lists the reasons for which a test may skip, one a line. Any other skip is a failure.

LOGS=$BUILD/test-logs
rm -rf "$LOGS"
mkdir -p "$LOGS"

count_lines() { grep -acE "$1" "$2" || true; }

# Prints "PASSED FAILED SKIPPED" for a log and its program's exit status.
count_results() {
    local log=$1 status=$2 passed=0 failed=0 skipped=0 whole=1 summary number word
    if grep -aq '^\[==========\] Running' "$log"; then # GoogleTest
        passed=$(count_lines '\[       OK \] .* \([0-9]+ ms\)$' "$log")
        failed=$(count_lines '\[  FAILED  \] .* \([0-9]+ ms\)$' "$log")
        skipped=$(count_lines '\[  SKIPPED \] .* \([0-9]+ ms\)$' "$log")
        whole=$(count_lines '^\[==========\] .* ran\.' "$log")
    elif summary=$(tail -n 1 "$log" | grep -aE '^[0-9]+ [a-z]+.* in [0-9.]+s'); then # pytest
        while read -r number word; do
            case $word in
                passed) passed=$number ;;
                failed | error) failed=$((failed + number)) ;;
                *) skipped=$((skipped + number)) ;;
            esac
        done < <(grep -oE '[0-9]+ (passed|failed|error|skipped|xfailed)' <<< "$summary")
    else # any other program is one test
        passed=$((status == 0))
    fi
    # A crash, a timeout or an early exit is a failure that no line reports.
    if ((whole == 0 || (status != 0 && failed == 0))); then failed=$((failed + 1)); fi
    echo "$passed $failed $skipped"
}

# Prints a line for each test that a log says was skipped, with its reason. pytest needs -rs for that.
skip_reasons() {
    awk '/: Skipped$/ { getline; print }
        /^SKIPPED \[[0-9]+\] / { n = substr($2, 2) + 0; sub(/^[^:]*(:[0-9]+)?: /, ""); while (n--) print }' "$1"
}

# record NAME PASSED FAILED SKIPPED NOTE, once NAME.skips holds the reasons.
record() {
    local name=$1 passed=$2 failed=$3 skipped=$4 allowed
    if [[ -v LLMX_ALLOWED_SKIPS ]]; then
        allowed=$(grep . "$LOGS/$name.skips" | grep -cxFe "$LLMX_ALLOWED_SKIPS" || true)
        if ((skipped > allowed)); then # which also catches an expected failure, and a skip that gives no reason
            printf -- '---- %s skipped %d for a reason that is not allowed here:\n' "$name" $((skipped - allowed))
            grep -vxFe "$LLMX_ALLOWED_SKIPS" "$LOGS/$name.skips" | sort -u || true
            failed=$((failed + skipped - allowed)) skipped=$allowed
        fi
    fi
    echo "$passed $failed $skipped" > "$LOGS/$name.counts"
    # Not the words of the last line, which tools look for.
    printf '%-28s pass %4d  fail %3d  skip %3d  %s\n' "$name" "$passed" "$failed" "$skipped" "$5"
}

# skip NAME REASON [TESTS]: a whole program. Without the number of its tests, it counts as one.
skip() {
    local note=$2
    [[ -n ${3:-} ]] || note+=" (its tests were not counted)"
    for _ in $(seq "${3:-1}"); do echo "$2"; done > "$LOGS/$1.skips"
    record "$1" 0 0 "${3:-1}" "$note"
}

run_one() {
    local name=$1 log=$LOGS/$1.log status=0 began=$SECONDS counts
    echo "0 1 0" > "$LOGS/$name.counts" # stands if this job is killed
    GTEST_COLOR=no timeout --foreground -k 10 "${LLMX_TEST_TIMEOUT:-1200}" "${@:2}" < /dev/null > "$log" 2>&1 || status=$?
    counts=$(count_results "$log" "$status")
    if [[ $counts != *" 0 "* ]]; then
        printf -- '---- %s ended with status %d; from %s:\n%s\n' "$name" "$status" "$log" \
            "$(grep -avE '^$|^\[ *(OK|RUN|SKIPPED|-+) *\]' "$log" | tail -n 60)"
    fi
    skip_reasons "$log" > "$LOGS/$name.skips"
    record "$name" $counts "$((SECONDS - began)) s"
}

# start NAME COMMAND...: once fewer than $JOBS are running.
start() {
    while (($(jobs -rp | wc -l) >= JOBS)); do wait -n || true; done
    run_one "$@" &
}

finish() {
    wait
    sort "$LOGS"/*.skips | uniq -c | sed -E 's/^ *([0-9]+) /skip \1: /' || true
    cat "$LOGS"/*.counts |
        awk '{ p += $1; f += $2; s += $3 } END { print p " passed, " f " failed, " s " skipped"; exit f > 0 || p == 0 }'
}
