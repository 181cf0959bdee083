"""A contributor who adds to the model and forgets a consumer is told so, by the compiler or by a refusal.

Each test makes such a half-finished change to a copy of the sources.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EMULATOR = [f"-I{ROOT}/dev/test/emulator", f"-idirafter{ROOT}"]
CONSUMERS = ["fused decoder", "llm.c", "hf", "gguf"]
# One unit, of which the linker keeps only what main reaches.
PROGRAM = r"""
#include <cstdio>
#include "llmc/formats/hf_config.cpp"
#include "llmc/formats/model_file.cpp"
#include "llmc/formats/tensor_parts.cpp"
#include "llmc/model/config.cpp"
#include "llmc/model/config_fields.cpp"
#include "llmc/store/export_gguf.cpp"
using namespace llmc;
int main(int, char** argv) {
    ModelConfig config = config_from_json(argv[1], "test");
    const auto architecture = config.positions == Positions::Rope ? HfArchitecture::Llama : HfArchitecture::Gpt2;
    for (const std::string& line : {beyond_fused_decoder(config), beyond_model_file(config),
                                    beyond_hf(config, architecture), beyond_gguf(config), config_to_json(config)}) {
        std::puts(line.c_str());
    }
}
"""
# As 0.1 wrote it.
RELEASED = (
    '{"version":1,"max_seq_len":8,"vocab_size":9,"padded_vocab_size":128,"num_layers":1,"channels":8,"num_heads":2,'
    '"num_kv_heads":2,"head_size":4,"hidden":32,"norm":"layer","norm_eps":1e-05,"activation":"gelu",'
    '"positions":"learned","rope_theta":10000.0,"rope_factor":1.0,"rope_low_freq_factor":1.0,'
    '"rope_high_freq_factor":4.0,"rope_original_seq_len":8192,"qkv_bias":true,"attproj_bias":true,"mlp_bias":true,'
    '"tied_head":true}'
)
MEMBER = ("llmc/gpt2.h", "    int document_token = 0;\n", "    int planted = 0;\n")
ROW = ("llmc/model/config_fields.cpp", "    const Row rows[] = {\n", 'FIELD("planted", planted).when_absent(0),')
VALUE = ("llmc/ops/activation.h", "enum class Activation { Gelu, SwiGlu", ", Planted")
TRAITS = (
    "llmc/ops/activation.h",
    "struct ActivationTraits;\n",
    "template <> struct ActivationTraits<Activation::Planted> : UsualActivation {"
    " static constexpr Activation kind = Activation::Planted;"
    ' static constexpr const char* name = "planted"; };',
)
CASE = (
    "llmc/ops/activation.h",
    "    switch (activation) {\n",
    "case Activation::Planted: return body(ActivationTraits<Activation::Planted>{});",
)
WORD = (
    "llmc/model/config_fields.cpp",
    "    switch (activation) {\n",
    'case Activation::Planted: return {"planted", "a planted activation"};',
)


def plant(folder, *additions):
    shutil.copytree(ROOT / "llmc", folder / "llmc")
    for path, after, text in additions:
        source = (folder / path).read_text()
        assert source.count(after) == 1, (path, after)
        (folder / path).write_text(source.replace(after, after + text))


def compile_in(folder, *words):
    command = ["g++", "-std=c++17", "-Werror=switch", "-fmax-errors=1", *words, "-I."]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("additions", "words", "complaint"),
    [
        ([MEMBER], ["llmc/model/config_fields.cpp"], "needs a row"),
        ([VALUE], ["-xc++", "llmc/ops/activation.h"], "not handled in switch"),
        ([VALUE, TRAITS, CASE], ["llmc/model/config_fields.cpp"], "not handled in switch"),
        ([VALUE, TRAITS, CASE], ["-DLLMC_ISA=portable", "llmc/cpu/simd/elementwise.cpp"], "Planted"),
        ([VALUE, TRAITS, CASE], [*EMULATOR, "-xc++", "llmc/cuda/mlp.cu"], "Planted"),
        ([VALUE, TRAITS, CASE], [*EMULATOR, "-xc++", "llmc/cuda/fused_decoder.cu"], "Planted"),
    ],
    ids=["table", "dispatch", "flags and files", "cpu", "cuda", "fused decoder"],
)
def test_what_is_left_out_does_not_compile(additions, words, complaint, tmp_path):
    plant(tmp_path, *additions)
    done = compile_in(tmp_path, "-fsyntax-only", "-DENABLE_BF16" if "cuda" in words[-1] else "-O0", *words)
    assert done.returncode != 0 and complaint in done.stderr, done.stderr


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """What each consumer says of a config, in a build that has a new field and a new activation."""
    folder = tmp_path_factory.mktemp("planted")
    plant(folder, MEMBER, ROW, VALUE, TRAITS, CASE, WORD)
    (folder / "main.cpp").write_text(PROGRAM)
    services = ROOT / "build/host/services.a"  # for JSON, which no config's layout reaches
    done = compile_in(folder, "main.cpp", services, "-ffunction-sections", "-Wl,--gc-sections", "-o", "main")
    assert done.returncode == 0, done.stderr

    def ask(config):
        lines = subprocess.run([folder / "main", config], capture_output=True, text=True, check=True).stdout
        return dict(zip([*CONSUMERS, "written"], lines.splitlines(), strict=True))

    return ask


def test_a_file_from_before_a_field_keeps_its_meaning_and_its_text(answers):
    assert answers(RELEASED) == {**dict.fromkeys(CONSUMERS, ""), "written": RELEASED}


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_what_a_consumer_was_not_taught_is_refused_by_name(answers, consumer, family):
    config, activation = RELEASED, '"gelu"'
    if family == "llama" and consumer != "llm.c":
        config = config.replace('"layer"', '"rms"').replace("gelu", "swiglu").replace("learned", "rope")
        activation = '"swiglu"'
    assert answers(config)[consumer] == ""
    assert "planted is 1" in answers(config.replace("}", ',"planted":1}'))[consumer]
    assert "a planted activation (activation is planted)" in answers(config.replace(activation, '"planted"'))[consumer]
