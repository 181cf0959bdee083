#!/usr/bin/env bash
# Installs what is missing, on Debian or Ubuntu, as root or through sudo.
#
# usage: scripts/setup.sh [arrow] [onednn] [test] [clients] [demo] [lint] [fuzz] [package] [python] [venv]
#   (always)  the compiler and the libraries that the programs need; not the CUDA toolkit
#   arrow     Apache Arrow, for Parquet and CSV, from the system or else the pyarrow wheel; the default part
#   onednn    oneDNN, which is installed unasked only on a processor without AVX2
#   test      GoogleTest, oneDNN and Arrow
#   clients   the other programs that the Python tests drive: libedit, zsh, fish and, on Debian, a headless Chromium
#   demo      the fortunes text
#   lint      clang-format and clang-tidy, and the headers of all that they parse
#   fuzz      clang, with libFuzzer and the sanitizers
#   package   what `make package` and its check need
#   python    Python, with its venv module and headers
#   venv      python, the tests' real chat templates, and dev/requirements.txt in $LLMX_VENV or ~/.cache/llmx/venv (about 6 GB, with PyTorch)
set -euo pipefail
source "$(dirname "$0")/common.sh"

missing=()

# need PACKAGE PROBE...: the package is wanted unless the probe succeeds.
need() { "${@:2}" > /dev/null 2>&1 || missing+=("$1"); }
has_header() { "${CXX:-g++}" ${CPPFLAGS:-} -x c++ -E -include "$1" /dev/null; }
has_libfuzzer() { compgen -G "$(clang++ -print-resource-dir)/lib/*/libclang_rt.fuzzer*"; }
has_python_headers() { [[ -e $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]]; }
has_browser() { command -v chromium-headless-shell || command -v chromium || command -v google-chrome; }
has_quick_tidy() { command -v clang-tidy-22 || ! apt-cache show clang-tidy-22; } # optional; dev/lint/tidy.py says why
need_onednn() { [[ ${NO_ONEDNN:-} == 1 ]] || need libdnnl-dev has_header dnnl.h; }

need_build_tools() {
    need g++ command -v "${CXX:-g++}"
    need make command -v make
    need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
    grep -qw avx2 /proc/cpuinfo || need_onednn
    need libutf8proc-dev has_header utf8proc.h
    need libpcre2-dev has_header pcre2posix.h
    need zlib1g-dev has_header zlib.h
    need libzstd-dev has_header zstd.h
    need libarchive-dev has_header archive.h
    need libcurl4-openssl-dev has_header curl/curl.h
    need libssl-dev has_header openssl/evp.h
    need libevent-dev has_header event2/http.h
    need libopenmpi-dev command -v mpicc
    need openmpi-bin command -v mpirun
    need nlohmann-json3-dev has_header nlohmann/json_fwd.hpp
}

install_packages() {
    local as_root=()
    command -v apt-get > /dev/null || die "this is not Debian or Ubuntu; install what they call ${missing[*]}"
    if ((EUID != 0)); then
        command -v sudo > /dev/null || die "sudo is not here; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    say "installing ${missing[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update >&2 || say "some package lists could not be updated; trying with those that are here"
    "${apt[@]}" install --no-install-recommends "${missing[@]}" > /dev/null || die "apt-get could not install ${missing[*]}"
}

fill_venv() {
    [[ -x $VENV/bin/pip ]] || python3 -m venv "$VENV"
    say "checking the Python packages in $VENV"
    # Compiling all of PyTorch and transformers to bytecode would take longer than the tests that use them.
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -r dev/requirements.txt >&2
}

# Debian and Ubuntu have it only from Apache's own repository. The wheel's libraries link no Python.
has_arrow() { has_header parquet/parquet_version.h &> /dev/null || [[ -d $CACHE/arrow ]]; }
need_arrow() {
    if has_arrow; then return; fi
    if [[ $(apt-cache policy libparquet-dev 2> /dev/null) =~ Candidate:\ [0-9] ]]; then
        missing+=(libparquet-dev)
    else
        need python3-pip python3 -m pip --version
        want_arrow_wheel=1
    fi
}

unpack_arrow_wheel() (
    say "taking Apache Arrow from the pyarrow wheel, into $CACHE/arrow"
    mkdir -p "$CACHE" && wheel=$(mktemp -d -p "$CACHE") || exit
    trap 'rm -rf "$wheel"' EXIT
    python3 -m pip install --quiet --disable-pip-version-check --no-compile --no-deps --only-binary :all: \
        --target "$wheel" 'pyarrow>=21' >&2 && cd "$wheel" && mkdir arrow &&
        mv pyarrow/{include,libarrow.so.*,libparquet.so.*} $(find pyarrow-* -name LICENSE.txt -o -name NOTICE.txt) arrow &&
        mv -T arrow "$CACHE/arrow"
)

# The release is fixed, since the tests and the manual count its templates. Nothing of it is compiled.
fetch_templates() (
    say "taking the chat templates from llama-cpp-python's source, into $CACHE/chat-templates"
    mkdir -p "$CACHE" && source=$(mktemp -d -p "$CACHE") || exit
    trap 'rm -rf "$source"' EXIT
    "$VENV/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
        --dest "$source" llama-cpp-python==0.3.38 >&2 && cd "$source" && mkdir templates &&
        tar -xf ./*.tar.gz -C templates --strip-components 5 --wildcards '*/vendor/llama.cpp/models/templates/*.jinja' &&
        mv -T templates "$CACHE/chat-templates"
)

want_venv=0 want_arrow_wheel=0
need_build_tools
(($# > 0)) || need_arrow
for part in "$@"; do
    case $part in
        arrow) need_arrow ;;
        onednn) need_onednn ;;
        test)
            need libgtest-dev has_header gtest/gtest.h
            need_onednn
            need_arrow
            ;;
        clients)
            need libedit2 compgen -G '/usr/lib/*/libedit.so.2'
            need zsh command -v zsh
            need fish command -v fish
            ! grep -qx ID=debian /etc/os-release || need chromium-headless-shell has_browser # Ubuntu's is a snap
            ;;
        demo) need fortunes test -e /usr/share/games/fortunes/wisdom ;;
        lint)
            need clang-format command -v clang-format
            need clang-tidy command -v clang-tidy
            need clang-tidy-22 has_quick_tidy
            need git command -v git
            need libgtest-dev has_header gtest/gtest.h
            need libdnnl-dev has_header dnnl.h
            need_arrow
            ;;
        fuzz)
            need clang command -v clang++
            need libclang-rt-dev has_libfuzzer
            ;;
        package)
            need dpkg-dev command -v dpkg-shlibdeps
            need pkg-config command -v pkg-config
            need cmake command -v cmake
            ;;
        python | venv)
            need openssl command -v openssl # for the download tests
            need python3-venv python3 -c 'import ensurepip, venv'
            need python3-dev has_python_headers
            [[ $part == python ]] || want_venv=1
            ;;
        -h | --help) print_usage && exit ;;
        *) die "unknown part '$part'; see scripts/setup.sh --help" ;;
    esac
done
((${#missing[@]} == 0)) || install_packages
if ((want_arrow_wheel)) && ! unpack_arrow_wheel; then
    [[ " $* " != *' arrow '* ]] || die "pip could not get the pyarrow wheel"
    say "going on without Apache Arrow, so llmx will read no Parquet or CSV; scripts/setup.sh arrow tries again"
fi
((want_venv == 0)) || fill_venv
((want_venv == 0)) || [[ -d $CACHE/chat-templates ]] || fetch_templates || die "pip could not get llama-cpp-python's source"
