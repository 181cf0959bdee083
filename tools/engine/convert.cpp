// llmx convert: a model and its tokenizer in another format. It uses no device.
#include <filesystem>
#include <optional>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/data/prepared_folder.h"
#include "llmc/formats/hf_weights.h"
#include "llmc/formats/llmc_header.h"
#include "llmc/formats/model_file.h"
#include "llmc/formats/native_model.h"
#include "llmc/formats/peft.h"
#include "llmc/io/command_line.h"
#include "llmc/io/output_check.h"
#include "llmc/model/config.h"
#include "llmc/store/best_model.h"
#include "llmc/store/checkpoint.h"
#include "llmc/store/export.h"
#include "llmc/text/tokenizer_lookup.h"
#include "tools/engine/commands.h"

namespace llmc {
namespace {

constexpr const char* kUsage = R"(usage: llmx convert IN OUT --to hf|peft|llmc|gguf|llmx [options]

IN is an llm.c .bin, a run's folder, a Hugging Face or PEFT folder, or a hub name. OUT becomes:
  hf    a folder for transformers
  peft  a folder with the adapter of a --lora run; the other formats merge an adapter into its model
  llmc  llm.c's model file, with its tokenizer beside it
  gguf  one file for llama.cpp
  llmx  one .safetensors file that holds any model, with its tokenizer beside it)";

enum class Format { Unknown, Hf, Peft, Llmc, Gguf, Llmx };

struct Options {
    std::string in, out, tokenizer;
    std::string target;  // of a single file: the end of any link at `out`
    Format format = Format::Unknown;
    std::optional<DType> dtype;
    bool force = false, no_tokenizer = false;

    bool writes_folder() const { return format == Format::Hf || format == Format::Peft; }
};

Format format_by_extension(const std::string& path) {
    const std::string extension = std::filesystem::path(path).extension().string();
    if (extension == ".safetensors") return Format::Llmx;
    return extension == ".bin" ? Format::Llmc : extension == ".gguf" ? Format::Gguf : Format::Unknown;
}

bool parse_flags(const std::vector<std::string>& arguments, Options& o) {
    CommandLine flags(kUsage);
    std::vector<std::string> names;
    flags.positionals(names, 2);
    flags.choice<Format>("--to", "the format; without it, OUT's extension tells", o.format,
                         {{"hf", Format::Hf},
                          {"peft", Format::Peft},
                          {"llmc", Format::Llmc},
                          {"gguf", Format::Gguf},
                          {"llmx", Format::Llmx}});
    flags.choice<std::optional<DType>>(
        "--dtype", "the precision to write", o.dtype,
        {{"same", std::nullopt}, {"fp32", DType::FP32}, {"bf16", DType::BF16}, {"fp16", DType::FP16}});
    flags.text("--tokenizer", "NAME", "a tokenizer to use instead of the model's own", o.tokenizer);
    flags.toggle("--no-tokenizer", "write the weights alone", o.no_tokenizer);
    flags.toggle("--force", "replace what is at OUT", o.force);
    flags.on_repeat(CommandLine::Repeat::kRefused, {"--tokenizer"});
    if (!flags.parse(arguments)) return false;

    if (names.size() != 2 || names[1].empty())
        fail("convert needs the model and where to write it: llmx convert IN OUT --to FORMAT");
    o.in = names[0];
    o.out = names[1];
    const Format named = format_by_extension(o.out);
    if (o.format == Format::Unknown) o.format = named;
    if (o.format == Format::Unknown) fail("--to is needed: hf, peft, llmc, gguf or llmx");
    // A pipe or a device with a name such as /dev/stdout has no place beside it.
    const bool is_alone = named == Format::Unknown && is_stream(o.out);
    if (is_alone && (o.format == Format::Llmc || o.format == Format::Llmx) && !o.no_tokenizer) {
        if (!o.tokenizer.empty()) fail("%s takes the weights alone; leave out --tokenizer", o.out.c_str());
        notice("%s takes the weights alone, so no tokenizer is written", o.out.c_str());
        o.no_tokenizer = true;
    }
    if (o.format == Format::Llmx && named != Format::Llmx && !is_alone)
        fail("with --to llmx, OUT must end in .safetensors");
    if (named != Format::Unknown && named != o.format)
        fail("the extension of %s is that of another format than --to names", o.out.c_str());
    if (o.no_tokenizer && o.format == Format::Gguf) fail("a GGUF file must hold a tokenizer; leave out --no-tokenizer");
    if (o.no_tokenizer && !o.tokenizer.empty()) fail("give only one of --tokenizer and --no-tokenizer");
    return true;
}

std::string sidecar(const Options& o, const char* extension) {
    return std::filesystem::path(o.out).replace_extension().string() + "_tokenizer" + extension;
}

std::string file_name(const std::string& path) { return std::filesystem::path(path).filename().string(); }

bool is_same_file(const std::string& a, const std::string& b) {
    std::error_code absent;
    return std::filesystem::equivalent(a, b, absent);
}

// What an earlier conversion may have left in the model's own folder, as opposed to a part of the model.
bool is_conversion(const std::string& path) {
    const std::string name = file_name(path);
    if (is_checkpoint_file(name) || name == kBestModelName) return false;
    if (first_bytes(path, 4) == "GGUF" || is_file_of_kind(path, FileKind::kModel)) return true;
    try {
        open_native_model(path);
        return true;
    } catch (const Error&) {
        return false;
    }
}

// --force lifts only the refusal to replace a file: what is being read or is in use stays.
void require_force(const Options& o, const std::string& path) {
    if (!o.force && path_exists(path) && !is_stream(path)) fail("%s exists; pass --force to replace it", path.c_str());
}

void check_folder(const Options& o, const OutputCheck& check, const Tokenizer* tokenizer) {
    const bool is_peft = o.format == Format::Peft;
    const std::vector<std::string>& files = is_peft ? peft_export_files() : hf_export_files();
    const auto in_folder = [&](const std::string& name) { return join_path(o.out, name); };
    if (path_exists(o.out) && !is_directory(o.out))
        fail("%s is a file; --to %s writes a folder", o.out.c_str(), is_peft ? "peft" : "hf");
    if (path_exists(in_folder(is_peft ? "config.json" : kPeftConfigFile)) && (is_peft || !o.force))
        fail("%s holds a%s, and would then hold two models; choose another OUT", o.out.c_str(),
             is_peft ? " model" : "n adapter");
    check.folder("OUT", o.out);
    if (!checkpoint_steps(o.out).empty() || path_exists(in_folder(kBestModelName))) {
        fail("%s holds a run, and would then hold two models; choose another OUT", o.out.c_str());
    }
    const std::string held = in_folder("tokenizer.json");
    if (path_exists(in_folder(kPreparedManifest)) && path_exists(held) &&
        (tokenizer == nullptr || Tokenizer::load(held) != *tokenizer)) {
        fail("the token shards in %s would lose their tokenizer; choose another OUT", o.out.c_str());
    }
    for (const std::string& name : files) {
        check.replacement("OUT", in_folder(name), nullptr, true);
        require_force(o, in_folder(name));
    }
    check_shared_tokenizer("OUT", o.out, files, tokenizer, [&](const std::string& name) {
        return name == (is_peft ? kPeftWeightsFile : kHfWeightsFile);
    });
}

// Returns where to write it.
std::string check_file(const Options& o, const OutputCheck& check, const Tokenizer* tokenizer) {
    if (is_directory(o.out)) fail("%s is a folder; name the file to write", o.out.c_str());
    std::string target = check.file("OUT", o.out, is_conversion, true);
    require_force(o, target);
    if (tokenizer == nullptr || o.format == Format::Gguf) return target;
    check_shared_tokenizer("OUT", parent_directory(o.out),
                           {file_name(sidecar(o, ".json")), file_name(sidecar(o, ".bin"))}, tokenizer,
                           [&](const std::string& name) { return name == file_name(o.out); });
    for (const std::string& path : {sidecar(o, ".json"), sidecar(o, ".bin")}) {
        // One that is being read has the tokens that would be written, and is left as it is.
        if (!is_same_file(path, tokenizer->source()))
            check.replacement("OUT", path, [](const std::string&) { return true; });
    }
    return target;
}

void check_outputs(Options& o, const ModelSource& source, const Tokenizer* tokenizer) {
    if (is_same_file(o.out, source.path) || is_same_file(o.out, o.in)) {
        fail("%s is the model that is being read; choose another OUT", o.out.c_str());
    }
    OutputCheck check;
    for (const std::string& input : {o.in, source.path, source.tokenizer_path}) check.add_input(input);
    if (tokenizer != nullptr) check.add_input(tokenizer->source());
    for (const std::string& base : source.bases) {
        if (is_same_file(o.out, base)) fail("%s is the adapter's base model; choose another OUT", o.out.c_str());
        check.add_input(base);
    }
    if (o.writes_folder()) return check_folder(o, check, tokenizer);
    o.target = check_file(o, check, tokenizer);
}

// The same tokenizer may be there already, as when one model is written in two formats.
std::string plan_sidecar(const Options& o, const Tokenizer& tokenizer) {
    const bool bin = o.format == Format::Llmc && tokenizer.fits_bin();
    for (const std::string& path : {sidecar(o, ".json"), sidecar(o, ".bin")}) {
        if (!o.force && path_exists(path) &&
            Tokenizer::load(path).encoding_fingerprint() != tokenizer.encoding_fingerprint()) {
            fail("%s exists; pass --force to replace it", path.c_str());
        }
    }
    if (o.format == Format::Llmc && !bin) {
        std::fputs("llm.c's tokenizer file cannot hold this tokenizer, so it is written as JSON\n", stderr);
    }
    return sidecar(o, bin ? ".bin" : ".json");
}

void write_sidecar(const Options& o, const std::string& path, const Tokenizer& tokenizer) {
    const std::string json = sidecar(o, ".json");
    // One that is there without --force has the same tokens, and may be the user's.
    const auto stays = [&](const std::string& held) {
        return path_exists(held) && (!o.force || is_same_file(held, tokenizer.source()));
    };
    // The JSON is found first, so it must not go stale.
    if (path != json && path_exists(json) && !stays(json)) tokenizer.save_json(json);
    if (stays(path)) return notice("%s already holds the tokenizer", path.c_str());
    path == json ? tokenizer.save_json(path) : tokenizer.save_bin(path);
    notice("wrote %s", path.c_str());
}

// llm.c has no fp16 files, and fp32 holds those values exactly.
DType choose_dtype(const Options& o, DType stored) {
    if (o.format != Format::Llmc) return o.dtype.value_or(stored);
    if (o.dtype == DType::FP16) fail("llm.c's format cannot hold fp16; choose --dtype fp32 or bf16");
    return o.dtype.value_or(stored == DType::FP16 ? DType::FP32 : stored);
}

void write_one_file(const Options& o, const ModelSource& source, const Tokenizer* tokenizer) {
    const Weights& weights = source.weights;
    if (const std::string beyond = beyond_model_file(weights.config); o.format == Format::Llmc && !beyond.empty()) {
        fail("llm.c's format cannot hold %s. --to llmx holds any model", beyond.c_str());
    }
    const std::string tokenizer_path = tokenizer != nullptr ? plan_sidecar(o, *tokenizer) : "";
    const auto configs = o.no_tokenizer ? std::vector<ConfigSidecar>() : config_sidecars(o.out, source, tokenizer);
    for (const auto& [path, text] : configs) {
        if (!path_exists(path) || read_file(path, kMaxJsonBytes) == text) continue;
        require_force(o, path);
        const std::string twin =
            std::filesystem::path(o.out).replace_extension(o.format == Format::Llmc ? ".safetensors" : ".bin").string();
        if (path_exists(twin)) fail("%s belongs to %s too; choose another OUT", path.c_str(), twin.c_str());
    }
    if (o.format == Format::Llmc) {
        write_model_file(o.target, weights, weights.dtype);
    } else {
        OutputFile file(o.target);
        write_native_model(file, weights);
        file.commit();
    }
    if (tokenizer != nullptr) write_sidecar(o, tokenizer_path, *tokenizer);
    for (const auto& [path, text] : configs) {
        if (text.empty()) {
            std::filesystem::remove(path);
        } else {
            write_file(path, text);
        }
    }
}

std::optional<Tokenizer> choose_tokenizer(const Options& o, const ModelSource& source) {
    if (o.no_tokenizer) return std::nullopt;
    const bool findable =
        !o.tokenizer.empty() || !source.tokenizer_path.empty() || source.weights.config.vocab_size == kGpt2VocabSize;
    if (findable || o.format == Format::Gguf) return model_tokenizer(source, o.tokenizer);
    notice("no tokenizer comes with %s, so none is written; --tokenizer names one", source.path.c_str());
    return std::nullopt;
}

}  // namespace

int convert_command(const std::vector<std::string>& arguments) {
    Options o;
    if (!parse_flags(arguments, o)) return 0;
    ModelSource source = open_model(o.in);
    source.weights = requiring_finite(source.weights, source.path);
    const bool adapter_alone = o.format == Format::Peft && source.adapter;
    const DType dtype =
        choose_dtype(o, adapter_alone ? source.adapter->dtype : source.base_dtype.value_or(source.weights.dtype));
    source.weights = stored_as(requiring_range(source.weights, dtype, "choose --dtype bf16 or fp32"), dtype);
    const std::optional<Tokenizer> tokenizer = choose_tokenizer(o, source);
    check_outputs(o, source, tokenizer ? &*tokenizer : nullptr);
    if (!o.tokenizer.empty()) source.hf_folder.clear();  // its files describe the other tokenizer

    if (!o.writes_folder()) make_directories(parent_directory(o.out));
    if (o.format == Format::Hf) {
        export_hf(o.out, source, tokenizer ? &*tokenizer : nullptr);
    } else if (o.format == Format::Peft) {
        export_peft(o.out, source, tokenizer ? &*tokenizer : nullptr, dtype);
    } else if (o.format == Format::Gguf) {
        export_gguf(o.target, source, *tokenizer);
    } else {
        write_one_file(o, source, tokenizer ? &*tokenizer : nullptr);
    }
    notice("wrote %s in %s from %s", o.out.c_str(), name_of(dtype), source.path.c_str());
    return 0;
}

}  // namespace llmc
