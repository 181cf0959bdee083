#include "llmc/infer/prompt_file.h"

#include "llmc/base/error.h"

namespace llmc {
namespace {

std::vector<int> read_prompt(const Json& row, const LoadedModel& model) {
    const Json* listed = row.find("prompt_ids");
    if (listed == nullptr || row.find("prompt") != nullptr) return model.encode_prompt(row.at("prompt").string());
    std::vector<int> ids;
    for (const Json& id : listed->elements())
        ids.push_back(static_cast<int>(id.integer(0, model.config().vocab_size - 1)));
    return ids;
}

void read_settings(const Json& row, Request& request) {
    SamplingRule& rule = request.rule;
    request.max_tokens = static_cast<int>(row.integer_or("max_tokens", request.max_tokens, 0, INT32_MAX));
    rule.temperature = static_cast<float>(row.number_or("temperature", rule.temperature));
    rule.top_k = static_cast<int>(row.integer_or("top_k", rule.top_k, 0, INT32_MAX));
    rule.top_p = static_cast<float>(row.number_or("top_p", rule.top_p));
    if (const Json* seed = row.find("seed")) rule.rng = rng_from_seed(seed->integer(0));
    if (const Json* stop = row.find("stop")) {
        request.stop_strings.clear();
        for (const Json& one : stop->is_array() ? stop->elements() : std::vector<Json>{*stop}) {
            request.stop_strings.push_back(one.string());
        }
    }
}

}  // namespace

std::vector<PromptRow> read_prompt_file(const std::string& path, const TextOptions& options, const LoadedModel& model,
                                        const Request& defaults) {
    std::vector<PromptRow> rows;
    const auto read_row = [&](const Json& line) {
        PromptRow row{line.is_string() ? Json::object().set("prompt", line.string()) : line, defaults};
        row.request.prompt = read_prompt(row.fields, model);
        read_settings(row.fields, row.request);
        try {
            check_request(row.request, model.config(), model.config().max_seq_len);
        } catch (const Error& error) {
            fail("%s: %s", line.where().c_str(), error.what());
        }
        rows.push_back(std::move(row));
    };
    read_json_lines(path, read_row, options);
    if (rows.empty()) fail("%s holds no prompts", path.c_str());
    return rows;
}

std::string result_line(const PromptRow& row, const Update& whole, bool with_ids) {
    Json result = row.fields;
    // A data set's own completion is kept, under a name that says whose it is.
    if (const Json* given = row.fields.find("completion")) result.set("given_completion", *given);
    result.set("completion", whole.text).set("finish", name_of(whole.finish));
    if (with_ids) result.set("prompt_ids", Json::array(row.request.prompt)).set("ids", Json::array(whole.tokens));
    return result.dump() + "\n";
}

}  // namespace llmc
