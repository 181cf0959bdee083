#!/usr/bin/env bash
# Checks the format of all code and lints it. Every tool runs, and the script fails if any of them objects.
#
# usage: scripts/lint.sh [format] [layers] [names] [tidy] [ruff] [mypy]     (all of them by default)
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Files that git tracks or would offer to track.
sources() { git ls-files --cached --others --exclude-standard -- "$@" | while read -r f; do [[ ! -e $f ]] || echo "$f"; done; }

# Other versions of clang-format break some lines differently.
lint_format() { sources '*.h' '*.cpp' '*.cuh' '*.cu' '*.c' | xargs "$(command -v clang-format-14 || echo clang-format)" -n -Werror; }
lint_layers() { sources '*.h' '*.cpp' '*.cuh' '*.cu' '*.c' | xargs python3 dev/lint/layers.py; }
lint_names() { sources '*.h' '*.cpp' '*.cuh' '*.cu' | xargs python3 dev/lint/type_names.py; }
lint_tidy() { sources '*.cpp' '*.cu' | xargs python3 dev/lint/tidy.py --jobs "$JOBS"; }
lint_ruff() { "$VENV/bin/ruff" check --quiet && "$VENV/bin/ruff" format --quiet --diff; }
lint_mypy() { sources '*.py' | grep -vE '(^|/)(tests?/|test_|conftest)' | xargs "$VENV/bin/mypy"; }

tools=("$@")
(($# > 0)) || tools=(format layers names tidy ruff mypy)
for tool in "${tools[@]}"; do
    [[ $tool != -h && $tool != --help ]] || { print_usage && exit; }
    declare -F "lint_$tool" > /dev/null || die "unknown tool '$tool'; see scripts/lint.sh --help"
done
scripts/setup.sh lint python
[[ -x $VENV/bin/ruff && -x $VENV/bin/mypy || ! ${tools[*]} =~ ruff|mypy ]] || scripts/setup.sh venv

objections=()
for tool in "${tools[@]}"; do
    say "$tool"
    "lint_$tool" || objections+=("$tool")
done
((${#objections[@]} == 0)) || die "lint failed: ${objections[*]}"
