#include "llmc/text/config_files.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "llmc/base/error.h"
#include "llmc/formats/generation_config.h"
#include "llmc/formats/hf_config.h"
#include "llmc/io/file.h"
#include "llmc/io/text_input.h"
#include "llmc/io/utf8.h"
#include "llmc/text/tokenizer_files.h"

namespace llmc {
namespace {

constexpr size_t kMaxTemplateBytes = size_t{16} << 20;

Json load_if_there(const std::string& path) { return path_exists(path) ? Json::load(path) : Json::object(); }

// Null counts: it takes away a token that the class would name.
const Json* member_of(const Json& object, const std::string& key) {
    for (const Json& member : object.members()) {
        if (member.key() == key) return &member;
    }
    return nullptr;
}

int id_in_key(const Json& member) {
    const std::string& key = member.key();
    if (key.empty() || key.size() > 7 || key.find_first_not_of("0123456789") != std::string::npos ||
        std::stoi(key) >= kMaxTokens) {
        member.refuse("its key is not a token id");
    }
    return std::stoi(key);
}

// The choice of transformers' AutoTokenizer.
std::string class_of(const Json& settings, const Json& model, bool sentencepiece) {
    std::string name = settings.string_or("tokenizer_class", model.string_or("tokenizer_class", ""));
    const std::string type = model.string_or("model_type", "");
    if (ends_with(name, "Fast")) name.resize(name.size() - 4);
    if (type == "qwen2" || (name.empty() && type == "qwen3")) return kQwen2Class;
    if (name.empty() && type == "gpt2") return kGpt2Class;
    if (type == "mistral" || (name == kLlamaClass && !sentencepiece)) return "";
    return name == "PreTrainedTokenizer" || name == "TokenizersBackend" ? "" : name;
}

// The token that a class gives a role unless a file has a word on it; empty for none.
std::string implied_token(const std::string& tokenizer_class, const std::string& role) {
    if (tokenizer_class == kLlamaClass) {
        return role == "bos_token" ? "<s>" : role == "eos_token" ? "</s>" : role == "unk_token" ? "<unk>" : "";
    }
    if (tokenizer_class != kGpt2Class && tokenizer_class != kQwen2Class) return "";
    const char* own_role = tokenizer_class == kGpt2Class ? "bos_token" : "pad_token";
    return role == "eos_token" || role == "unk_token" || role == own_role ? std::string(kEndOfText) : "";
}

bool names_a_token(const Json& member) {
    return ends_with(member.key(), "_token") && (member.is_string() || member.is_object());
}

// In the order in which transformers numbers those that the vocabulary lacks. `map` is special_tokens_map.json.
std::vector<ListedToken> named_tokens(const Json& settings, const Json& map, const std::string& tokenizer_class) {
    std::vector<ListedToken> named;
    std::set<std::string> roles(std::begin(kTokenRoles), std::end(kTokenRoles));
    const auto add = [&](const Json& entry, const std::string& role) {
        const Json& spelling = entry.is_object() ? entry.at("content") : entry;
        if (spelling.string().empty()) return;  // an old way to say that there is none
        named.push_back(listed_token(entry, -1, true));
        named.back().role = role;
    };
    for (const char* role : kTokenRoles) {
        const Json* entry = member_of(map, role) != nullptr ? member_of(map, role) : member_of(settings, role);
        if (entry != nullptr && !entry->is_null()) add(*entry, role);
        const std::string implied = implied_token(tokenizer_class, role);
        if (entry != nullptr || implied.empty()) continue;
        add(implied, role);
        named.back().implied = true;
    }
    for (const Json* file : {&settings, &map}) {
        for (const Json& member : file->members()) {
            if (names_a_token(member) && roles.insert(member.key()).second) add(member, member.key());
        }
        for (const char* key : {"extra_special_tokens", "model_specific_special_tokens"}) {
            if (!file->find(key) || !file->at(key).is_object()) continue;
            for (const Json& member : file->at(key).members()) {
                if (!member.is_null() && roles.insert(member.key()).second) add(member, member.key());
            }
        }
    }
    // additional_special_tokens is the older name of the list. In tokenizer_config.json it counts where the newer is
    // empty, and in special_tokens_map.json only where there is no other list at all.
    const auto add_list = [&](const Json& file, const char* key) {
        const Json* list = file.find(key);
        if (list == nullptr || !list->is_array()) return false;
        for (const Json& entry : list->elements()) add(entry, "");
        return true;
    };
    const size_t with_roles = named.size();
    bool listed = add_list(settings, "extra_special_tokens");
    if (named.size() == with_roles) listed |= add_list(settings, "additional_special_tokens");
    if (!add_list(map, "extra_special_tokens") && !listed) add_list(map, "additional_special_tokens");
    return named;
}

// added_tokens.json has no flags: a token is special if it is named.
std::vector<ListedToken> legacy_added_tokens(const Json& file, const std::vector<ListedToken>& named) {
    std::set<std::string> special;
    for (const ListedToken& token : named) special.insert(token.content.string());
    std::vector<ListedToken> tokens;
    for (const Json& member : file.members()) {
        const int id = static_cast<int>(member.integer(0, kMaxTokens - 1));
        const Json content = Json::parse(Json(member.key()).dump(), format("a key of %s", file.where().c_str()));
        tokens.push_back(listed_token(content, id, special.count(member.key()) > 0));
    }
    return tokens;
}

// Files of their own replace all that tokenizer_config.json holds.
std::map<std::string, std::string> chat_templates(const std::string& prefix, const Json& settings) {
    std::map<std::string, std::string> templates;
    const auto read = [&](const std::string& name, const std::string& path) {
        if (InputFile(path).size() > kMaxTemplateBytes) fail("%s is over the limit of 16 MiB", path.c_str());
        templates[name] = read_text(path);
    };
    if (path_exists(prefix + kChatTemplateFile)) read(kDefaultTemplate, prefix + kChatTemplateFile);
    for (const std::string& path : matching_files(glob_literal(prefix + kChatTemplatesFolder) + "/*.jinja")) {
        read(std::filesystem::path(path).stem().string(), path);
    }
    const Json* held = settings.find("chat_template");
    if (!templates.empty() || held == nullptr) return templates;
    if (held->is_string()) return {{kDefaultTemplate, held->string()}};
    if (held->is_object()) {
        for (const Json& member : held->members()) templates[member.key()] = member.string();
    } else {
        for (const Json& entry : held->elements()) templates[entry.at("name").string()] = entry.at("template").string();
    }
    return templates;
}

// Without what the other fields of TokenizerConfig hold, and what speaks of files that a copy will not have.
Json other_settings(const Json& settings) {
    static const std::set<std::string> left_out = {"tokenizer_class",      "added_tokens_decoder",
                                                   "chat_template",        "additional_special_tokens",
                                                   "extra_special_tokens", "model_specific_special_tokens",
                                                   "add_prefix_space",     "auto_map",
                                                   "name_or_path",         "is_local",
                                                   "local_files_only",     "backend"};
    Json other = Json::object();
    for (const Json& member : settings.members()) {
        const std::string& key = member.key();
        // transformers writes "no limit" as an integer of 31 digits, which would come back as a float.
        const bool unlimited = key == "model_max_length" && member.is_number() && member.number() > 1e18;
        if (left_out.count(key) > 0 || ends_with(key, "_file") || names_a_token(member) || unlimited) continue;
        if (!member.is_null()) other.append(key, member);
    }
    return other;
}

}  // namespace

ListedToken listed_token(const Json& entry, int id, bool special_by_default) {
    ListedToken listed{entry.is_object() ? entry.at("content") : entry, {id, special_by_default, !special_by_default}};
    if (listed.content.string().empty()) listed.content.refuse("a token cannot be empty");
    listed.is_bare = !entry.is_object();
    if (listed.is_bare) return listed;
    require_off(entry, "single_word");
    const bool special = entry.boolean_or("special", special_by_default);
    listed.token = {id, special, entry.boolean_or("normalized", !special), entry.boolean_or("lstrip", false),
                    entry.boolean_or("rstrip", false)};
    return listed;
}

ConfigFiles read_config_files(const std::string& prefix, bool sentencepiece) {
    ConfigFiles files;
    const Json& settings = files.settings = load_if_there(prefix + kTokenizerConfigFile);
    for (const char* key : {"split_special_tokens", "fix_mistral_regex", "fast_tokenizer_files"})
        require_off(settings, key);
    TokenizerConfig& config = files.config;
    config.tokenizer_class = class_of(settings, Json::object(), sentencepiece);
    if (ends_with(prefix, "/") && path_exists(prefix + "config.json")) {
        try {
            const Json model = Json::load(prefix + "config.json", kMaxHfConfigBytes);
            config.tokenizer_class = class_of(settings, model, sentencepiece);
            const std::vector<int> stops = generation_from_hf(prefix, model).stop_tokens();
            if (!stops.empty()) files.model_end_of_text = stops[0];
        } catch (const Error&) {  // any program may have a config.json; a model's is reported when the model is opened
        }
    }
    if (!config.tokenizer_class.empty() && !sentencepiece) require_off(settings, "add_prefix_space");

    // The two older files count only where tokenizer_config.json does not list the added tokens.
    const Json* decoder = settings.find("added_tokens_decoder");
    files.numbered_is_whole = decoder != nullptr;
    const Json map = decoder != nullptr ? Json::object() : load_if_there(prefix + "special_tokens_map.json");
    files.named = named_tokens(settings, map, config.tokenizer_class);
    files.has_pad_key = member_of(settings, "pad_token") != nullptr || member_of(map, "pad_token") != nullptr;
    if (decoder == nullptr)
        files.numbered = legacy_added_tokens(load_if_there(prefix + "added_tokens.json"), files.named);
    for (size_t i = 0; decoder != nullptr && i < decoder->members().size(); i++) {
        files.numbered.push_back(listed_token(decoder->members()[i], id_in_key(decoder->members()[i]), false));
    }
    config.chat_templates = chat_templates(prefix, settings);
    config.other = other_settings(settings);
    return files;
}

}  // namespace llmc
