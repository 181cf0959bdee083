// Replies in each model family's form, cut into pieces in every way.
#include "llmc/text/reply_parser.h"

#include <gtest/gtest.h>

#include <random>

namespace llmc::test {
namespace {

const Json kTools = Json::parse(R"([{"function": {"name": "f", "parameters": {"properties": {
    "s": {"type": "string"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "n": {"type": "integer"}}}}}])",
                                "tools");

// "reasoning|content|name arguments|...", from pieces of up to `most` bytes.
std::string parsed(const std::string& reply, const Json& tools, bool in_reasoning, size_t most, std::mt19937& random) {
    ReplyParser parser(tools, in_reasoning);
    std::string reasoning, content, calls;
    for (size_t at = 0, size; at <= reply.size(); at += size) {
        size = 1 + random() % most;
        const ReplyPart part = parser.push(reply.substr(at, size), at + size > reply.size());
        reasoning += part.reasoning, content += part.content;
        for (const ToolCall& call : part.calls) calls += "|" + call.name + " " + call.arguments.dump();
    }
    return reasoning + "|" + content + calls;
}

void expect_parts(const std::string& reply, const std::string& expected, const Json& tools = kTools,
                  bool in_reasoning = false) {
    std::mt19937 random(1);
    for (const size_t most : {1, 2, 3, 5, 9, 30, 1 << 20}) {
        EXPECT_EQ(parsed(reply, tools, in_reasoning, most, random), expected) << "in pieces of " << most;
    }
}

TEST(ReplyParser, LeavesAPlainAnswerAsItIs) {
    for (const std::string reply : {"", " \n", " a <b> \n", "<thin", "a <think>b</think>", "a <tool_", "{\"a\": 1} ",
                                    "<|python_tag|>print(1)", R"({"name": "Ada", "parameters": {}})"}) {
        expect_parts(reply, "|" + reply);
        expect_parts(reply, "|" + reply, Json());
    }
}

TEST(ReplyParser, TakesReasoningApart) {
    expect_parts("\n<think>\nso <b> \n then\n</think>\n\nYes. ", "so <b> \n then|Yes. ");
    expect_parts("<think>\n\n</think>\n\nYes", "|Yes", Json());
    expect_parts("so\n</think> Yes", "so|Yes", kTools, true);
    expect_parts("<think>cut short </thi", "cut short </thi|");
    expect_parts(R"(<think><tool_call>{"name":"f"}</tool_call></think>)", R"(<tool_call>{"name":"f"}</tool_call>|)");
}

TEST(ReplyParser, FindsCalls) {
    const std::string call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1.50}}\n</tool_call>";
    expect_parts(call + "\n" + call + "\n", R"(||f {"n":1.50}|f {"n":1.50})");
    expect_parts("<think>a</think>\nWait.\n" + call + "\nDone.\n", "a|Wait.\nDone.|f {\"n\":1.50}");
    expect_parts(call, "|" + call, Json());
    expect_parts(R"(<tool_call>{"name": "g", "arguments": {"s": "</tool_call>"}})", R"(||g {"s":"</tool_call>"})");
    expect_parts(R"( {"name": "f", "parameters": {"n": 2}})", R"(||f {"n":2})");
    expect_parts(R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {}} )", "||f {}");
    expect_parts(
        "<tool_call>\n<function=f>\n<parameter=s>\n7\n\n</parameter>\n<parameter=maybe>\n8\n</parameter>\n"
        "<parameter=n>\n9\n</parameter><parameter=o>True</parameter><parameter=p>[a</parameter>\n</function>\n</"
        "tool_call>",
        R"(||f {"s":"7\n","maybe":"8","n":9,"o":true,"p":"[a"})");
}

TEST(ReplyParser, KeepsABrokenCallAsText) {
    for (const std::string reply :
         {"a\n<tool_call>{\"name\": \"f\", \"argu", "<tool_call>[]</tool_call> b", "<tool_call></tool_call>",
          R"(<tool_call>{"name": "f", "arguments": 3}</tool_call>)",
          "<tool_call><function=f><parameter=s>1</tool_call>"}) {
        expect_parts(reply, "|" + reply);
    }
}

TEST(ReplyParser, GivesTheSamePartsForAnyPieces) {
    const std::vector<std::string> words = {
        "<think>", "</think>", "<tool_call>", "</tool_call>", R"({"name":"f"})", "<|python_tag|>", " ",
        "\n",      "<",        "a",           "<function=f>", "</function>"};
    std::mt19937 random(2);
    for (int i = 0; i < 2000; i++) {
        std::string reply;
        for (size_t count = random() % 9; count > 0; count--) reply += words[random() % words.size()];
        ASSERT_EQ(parsed(reply, kTools, i % 5 == 0, 4, random), parsed(reply, kTools, i % 5 == 0, 1 << 30, random))
            << reply;
    }
}

}  // namespace
}  // namespace llmc::test
