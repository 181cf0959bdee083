#!/usr/bin/env bash
# Builds llmx, trains a small model on English text for about three minutes, and prints what it writes.
# It installs what is missing, and uses the GPU if there is one.
#
# usage: scripts/demo.sh [FLAGS OF `llmx train`]     for example: --time-budget 30s
set -euo pipefail
source "$(dirname "$0")/common.sh"
[[ ${1:-} != --help ]] || { print_usage && exit; }

folder=$BUILD/demo

# The sayings, stories and verse of the fortunes package, with a blank line between them.
write_corpus() {
    local file
    for file in /usr/share/games/fortunes/*; do
        [[ -f $file && ! ${file##*/} =~ \.|^ascii-art$ ]] || continue
        # Overstrikes and other control characters go. iconv reports the bytes that it drops as a failure.
        LC_ALL=C sed -e 's/.\x08//g' -e 's/[\x01-\x08\x0b-\x1f]//g' -e 's/^%$//' "$file" | { iconv -c -f UTF-8 -t UTF-8 || true; }
    done
}

scripts/setup.sh demo
say "building with $JOBS jobs"
make_here llmx >&2

mkdir -p "$folder"
write_corpus > "$folder/fortunes.txt"
[[ -s $folder/fortunes.txt ]] || die "/usr/share/games/fortunes holds no text; reinstall the fortunes package"

say "training on $folder/fortunes.txt"
./llmx train --text "$folder/fortunes.txt" --arch modern --out "$folder/model" "$@"

prompt='The secret of'
say "./llmx generate --model $folder/model --prompt '$prompt'"
sample=$(./llmx generate --model "$folder/model" --prompt "$prompt" --max-tokens 80)
printf '\n%s%s\n' "$prompt" "$sample"
