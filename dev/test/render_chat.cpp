// Renders chat templates in bulk, for dev/test/python/test_chat_templates.py to compare with transformers.
//
//     render_chat TOKENIZER < cases.json
//
// A case has the `path` of a template, `messages`, `tools`, `variables` and `add_generation_prompt`. The result is a
// list with an `error` for each, or its `text`, `ids` and generation `spans`.
#include "llmc/base/error.h"
#include "llmc/io/standard_streams.h"
#include "llmc/io/text_input.h"
#include "llmc/text/chat_template.h"

namespace llmc {
namespace {

Json result_of(const Json& asked, const Tokenizer& tokenizer) {
    try {
        const ChatTemplate chat(tokenizer, asked.at("path").string());
        const jinja::Text prompt = chat.render({asked.at("messages"), asked.at("tools"), asked.at("variables"),
                                                asked.at("add_generation_prompt").boolean()});
        Json spans = Json::array();
        for (const auto& [start, end] : generation_spans(prompt)) spans.push(Json::array().push(start).push(end));
        return Json::object()
            .set("text", prompt.bytes)
            .set("ids", Json::array(chat.encode(prompt)))
            .set("spans", spans);
    } catch (const Error& error) {
        return Json::object().set("error", error.what());
    }
}

}  // namespace
}  // namespace llmc

int main(int argc, char** argv) {
    using namespace llmc;
    return run_command([&] {
        if (argc != 2) fail("usage: render_chat TOKENIZER < cases.json");
        const Tokenizer tokenizer = Tokenizer::load(argv[1]);
        const Json cases = Json::parse(read_text("-"), "stdin");
        Json results = Json::array();
        for (const Json& asked : cases.elements()) results.push(result_of(asked, tokenizer));
        print(results.dump());
        return 0;
    });
}
