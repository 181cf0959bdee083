// Reads a conversation as OpenAI's clients write it, into the form that chat templates expect. Errors name the field.
#pragma once

#include "llmc/text/chat_template.h"

namespace llmc {

// Takes `messages`, `tools` or `chat_template_kwargs` into the conversation, and returns false for any other field.
bool read_conversation_field(const Json& field, Conversation& conversation);

// A list of messages, or an object with those fields, such as the body of a request.
Conversation read_conversation(const Json& given);
Conversation read_conversation_file(const std::string& path);  // "-" is stdin

}  // namespace llmc
