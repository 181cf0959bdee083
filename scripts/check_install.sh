#!/usr/bin/env bash
# Uses an installed llmx as a new user would, in a folder away from the checkout.
#
# usage: scripts/check_install.sh unpacked FILE.deb    from the package's files, without installing it
#        scripts/check_install.sh deb FILE.deb         installs it with apt, as root, and removes it again
#        scripts/check_install.sh pip SOURCE           a wheel, a source archive or a git URL, in a new environment
set -euo pipefail
what=${2:-}
[[ ! -e $what ]] || what=$(realpath "$what")
source "$(dirname "$0")/common.sh"
(($# == 2)) || { print_usage && exit 1; }

[[ $1 == pip ]] || scripts/setup.sh package
checkout=$PWD scratch=$(mktemp -d)
undo=:
trap '$undo; rm -rf "$scratch"' EXIT
cd "$scratch"

# expect TEXT COMMAND...: it succeeds, and prints that text.
expect() {
    "${@:2}" > output 2>&1 && grep -qF -- "$1" output || { cat output >&2 && die "'${*:2}' did not print '$1'"; }
}

check_command() {
    expect "$1/bin/llmx" command -v llmx
    # 41 bytes, so that rows of 64 start at every letter, and the model cannot go by position. 15 of 15 seeds learn it.
    printf 'Pack my box with five dozen liquor jugs.\n%.0s' {1..800} > text.txt
    expect 'tokens in data/train_000000.bin' llmx prepare text.txt --vocab-size 257 --out data
    expect 'Writing checkpoint at step 400' llmx train --data data --out run --layers 1 --channels 64 --heads 1 \
        --context 64 -b 4 -x 400 -n 400 -l 0.003 -u 20 -q 0 -s 0 -v 0 --threads 1
    expect 'with five dozen liq' llmx generate --model run --prompt 'Pack my box' --temperature 0 --max-tokens 20
    if [[ -e $checkout/llmx-arrow ]]; then
        printf 'id,text\n1,one\n2,two\n' > rows.csv
        expect 'in 2 documents' llmx prepare rows.csv --tokenizer data --out rows
    fi
    say "llmx prepares, trains and generates"
}

write_c_program() {
    cat > main.c << 'END'
#include <llmx_norm.h>
#include <stdio.h>

int main(void) {
    float x[2] = {3, -3}, y[2] = {0, 0};
    llmx_norm_forward_args args = llmx_norm_forward_defaults(LLMX_RMS_NORM, LLMX_FP32, 1, 2);
    args.inp = x, args.out = y;
    if (llmx_cpu_norm_forward(&args) != LLMX_OK) return 1;
    printf("%.3f %.3f\n", y[0], y[1]);
    return 0;
}
END
}

# It continues the text that check_command trained on.
write_model_program() {
    cat > model.c << 'END'
#include <llmx_model.h>
#include <stdio.h>

static int show(const llmx_piece* piece, void* file) { return fputs(piece->text, file) < 0; }

int main(void) {
    llmx_model* model;
    llmx_generate_options options = llmx_generate_defaults();
    options.temperature = 0, options.max_tokens = 20;
    return llmx_model_load("run", NULL, &model) || llmx_model_generate(model, "Pack my box", 11, &options, show, stdout);
}
END
}

check_prefix() {
    check_command "$1"
    expect 'usage: train_gpt2' train_gpt2 --help
    expect _llmx cat "$1/share/bash-completion/completions/llmx"
    write_c_program
    cc main.c $(pkg-config --cflags --libs llmx-cpu) -o by-pkg-config
    expect '1.000 -1.000' ./by-pkg-config
    write_model_program
    cc model.c $(pkg-config --cflags --libs llmx-model_cpu) -o by-pkg-config
    expect 'with five dozen liq' ./by-pkg-config
    printf '%s\n' 'cmake_minimum_required(VERSION 3.10)' 'project(use C)' 'find_package(llmx 0.1 REQUIRED COMPONENTS cpu model_cpu)' \
        'add_executable(by-cmake main.c)' 'target_link_libraries(by-cmake llmx::cpu)' \
        'add_executable(model model.c)' 'target_link_libraries(model llmx::model_cpu)' > CMakeLists.txt
    expect 'Generating done' cmake -B cmake
    expect 'Built target by-cmake' cmake --build cmake
    expect '1.000 -1.000' cmake/by-cmake
    expect 'with five dozen liq' cmake/model
    say "C programs use both libraries, through pkg-config and through CMake"
}

# A model with llmx's norms takes the steps of one with PyTorch's.
check_pytorch() {
    expect "$scratch/venv" python - << 'END'
import llmx, torch

def losses(norms):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), norms.LayerNorm(64), torch.nn.Linear(64, 64), norms.RMSNorm(64))
    optimizer, x, y = torch.optim.SGD(model.parameters(), lr=1), torch.randn(32, 8), torch.randn(32, 64)
    for _ in range(10):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
        optimizer.step()
        yield loss.detach()

torch.testing.assert_close(list(losses(llmx)), list(losses(torch.nn)))
print(llmx.__file__)
END
    say "a PyTorch model trains with the norm library"
}

case $1 in
    unpacked)
        for library in libcurl libzstd zlib1g libc6; do expect $library dpkg-deb --field "$what" Depends; done
        dpkg-deb --extract "$what" root
        prefix=$scratch/root/usr
        export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig CMAKE_PREFIX_PATH=$prefix LD_LIBRARY_PATH=$prefix/lib
        check_prefix "$prefix"
        make -s -C "$checkout" uninstall DESTDIR= PREFIX="$prefix"
        left=$(find root ! -type d ! -name _llmx) # which the package moves to Debian's place
        [[ -z $left ]] || die "make uninstall left $left"
        ;;
    deb)
        ! dpkg -s llmx &> /dev/null || die "llmx is installed already, and this check would remove it"
        undo='dpkg --purge llmx'
        apt-get install -qq --no-install-recommends "$what"
        PATH=/usr/bin:/bin check_prefix /usr
        ;;
    pip) # PyTorch is borrowed from the tests' environment, which saves fetching gigabytes.
        [[ -x $VENV/bin/python ]] || "$checkout/scripts/setup.sh" venv
        "$VENV/bin/python" -m venv venv
        site='import sysconfig; print(sysconfig.get_path("purelib"))'
        "$VENV/bin/python" -c "$site" > "$(venv/bin/python -c "$site")/tests.pth"
        source venv/bin/activate
        pip install --quiet --disable-pip-version-check "$what"
        check_command "$scratch/venv"
        expect 'with five dozen liq' python -c 'import llmx; print(llmx.load("run").generate("Pack my box", temperature=0))'
        check_pytorch
        write_c_program
        package=$(python -c "$site")/llmx
        cc main.c -I"$package" -L"$package" -lllmx_cpu -Wl,-rpath,"$package" -o from-the-wheel
        expect '1.000 -1.000' ./from-the-wheel
        say "a C program uses the wheel's library"
        ;;
    *) die "unknown kind '$1'; the kinds are unpacked, deb and pip" ;;
esac
