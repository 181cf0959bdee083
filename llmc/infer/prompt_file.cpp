#include "llmc/infer/prompt_file.h"

#include <algorithm>
#include <optional>

#include "llmc/data/input.h"
#include "llmc/io/table_input.h"

namespace llmc {
namespace {

// The fields of a row that mean something to `generate`.
struct RowFields {
    const Json& row;
    InputFormat format;

    // Null if it is absent or null. An empty cell of CSV is too, and a table's header may spell the name loosely.
    const Json* find(const char* name) const {
        const Json* value = row.find(name);
        if (format == InputFormat::kJson) return value;
        for (const Json& cell : row.members()) {
            if (!value && !cell.is_null() && is_column_for(cell.key(), name)) value = &cell;
        }
        return value && format == InputFormat::kCsv && value->string().empty() ? nullptr : value;
    }

    // A number or a list.
    std::optional<Json> setting(const char* name) const {
        const Json* value = find(name);
        if (!value) return std::nullopt;
        return format == InputFormat::kCsv ? unquoted(*value) : *value;
    }
};

std::vector<int> read_prompt(const RowFields& fields, const LoadedModel& model) {
    if (const Json* text = fields.find("prompt")) return model.encode_prompt(text->string());
    const std::optional<Json> listed = fields.setting("prompt_ids");
    if (!listed) fields.row.at("prompt").refuse("expected some text");
    std::vector<int> ids;
    for (const Json& id : listed->elements())
        ids.push_back(static_cast<int>(id.integer(0, model.config().vocab_size - 1)));
    return ids;
}

std::vector<std::string> processor_names() {
    std::vector<std::string> names{"logit_bias"};
    for (const ProcessorField& field : kProcessorFields) names.emplace_back(field.name);
    return names;
}

void read_settings(const RowFields& fields, int vocab_size, Request& request) {
    SamplingRule& rule = request.rule;
    if (const auto most = fields.setting("max_tokens"))
        request.max_tokens = static_cast<int>(most->integer(0, INT32_MAX));
    if (const auto value = fields.setting("temperature")) rule.temperature = static_cast<float>(value->number());
    if (const auto k = fields.setting("top_k")) rule.top_k = static_cast<int>(k->integer(0, INT32_MAX));
    if (const auto p = fields.setting("top_p")) rule.top_p = static_cast<float>(p->number());
    if (const auto seed = fields.setting("seed")) rule.rng = rng_from_seed(seed->integer(0));
    for (const std::string& name : processor_names()) {
        if (const auto value = fields.setting(name.c_str())) request.processors.read(name, *value, vocab_size);
    }
    const Json* stop = fields.find("stop");
    if (!stop) return;
    request.stop_strings.clear();
    for (const Json& one : stop->is_array() ? stop->elements() : std::vector<Json>{*stop}) {
        request.stop_strings.push_back(one.string());
    }
}

const Json* member(const Json& object, const std::string& key) {
    const auto& members = object.members();
    const auto found = std::find_if(members.begin(), members.end(), [&](const Json& m) { return m.key() == key; });
    return found == members.end() ? nullptr : &*found;
}

}  // namespace

std::vector<PromptRow> read_prompt_file(const std::string& path, const InputOptions& options, const LoadedModel& model,
                                        const Request& defaults) {
    Columns columns{{"prompt", "prompt_ids", "max_tokens", "temperature", "top_k", "top_p", "seed", "stop"}, true, ""};
    for (const std::string& name : processor_names()) columns.names.push_back(name);
    std::vector<PromptRow> rows;
    const auto read_row = [&](const Json& line, InputFormat format) {
        PromptRow row{line.is_string() ? Json::object().set("prompt", line.string()) : line, defaults};
        const RowFields fields{row.fields, format};
        row.request.prompt = read_prompt(fields, model);
        read_settings(fields, model.config().vocab_size, row.request);
        for (const std::string& name : columns.names) {
            if (fields.find(name.c_str())) row.own_settings.insert(name);
        }
        try {
            check_request(row.request, model.config(), model.config().max_seq_len);
        } catch (const Error& error) {
            fail("%s: %s", line.where().c_str(), error.what());
        }
        rows.push_back(std::move(row));
    };
    read_rows(path, options, columns, read_row);
    if (rows.empty()) fail("%s holds no prompts", path.c_str());
    return rows;
}

std::string result_line(const PromptRow& row, const Update& whole, bool with_ids) {
    Json ours = Json::object().set("completion", whole.text).set("finish", name_of(whole.finish));
    if (with_ids) {
        const Json ids = Json::array(row.request.prompt), *given = row.fields.find("prompt_ids");
        if (!given || given->dump() != ids.dump()) ours.set("prompt_ids", ids);
        ours.set("ids", Json::array(whole.tokens));
    }
    Json result = Json::object();
    for (const Json& field : row.fields.members()) {
        std::string key = field.key();
        if (member(ours, key)) {
            while (member(row.fields, key)) key.insert(0, "given_");
        }
        result.append(key, field);
    }
    for (const Json& field : ours.members()) result.append(field.key(), field);
    return result.dump() + "\n";
}

}  // namespace llmc
