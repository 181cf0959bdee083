// The answer to one request on its way out, whole or as events. Its choices are held as numbers, and become JSON only
// as fast as the client reads, so an answer of any size takes the memory of a few choices.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "llmc/serve/api_request.h"
#include "llmc/serve/http_server.h"

namespace llmc {

class Answer {
  public:
    // `request` must outlive it.
    Answer(const ApiRequest& request, std::unique_ptr<HttpExchange> exchange);

    // A choice's updates, in order. Throws an ApiError if their log-probabilities are not finite.
    // The choices must be opened in order too.
    void open(int choice);
    void add(int choice, Update update);

    // Whether something is ready, and the client has room for it.
    bool can_write() const;
    // Writes while that holds, and ends the answer after the last choice.
    void write();
    // Ends it with the error. If a part of a whole answer has gone out, all that is left is to cut the connection.
    void refuse(const ApiError& error);

    const std::string& id() const { return id_; }
    int64_t new_tokens() const { return new_tokens_; }
    int held() const { return static_cast<int>(held_.size()); }  // choices that are open, and not all written
    int unwritten() const { return request_.choices() - written_; }
    const HttpExchange& exchange() const { return *exchange_; }

  private:
    bool client_is_behind() const;
    bool awaits_scores(const ChoicePart& part) const;
    void write_event(const ChoicePart& part);
    void write_first_choice();
    void end();

    const ApiRequest& request_;
    std::unique_ptr<HttpExchange> exchange_;
    std::string id_;
    std::string heading_;  // the JSON up to the first choice
    std::string body_;     // of a whole answer: what has been written, and not sent yet
    std::map<int, ChoicePart> held_;
    std::shared_ptr<const std::vector<Logprobs>> prompt_logprobs_;  // of the prompt whose choices are being opened
    int opened_ = 0, written_ = 0;
    int64_t new_tokens_ = 0, cached_tokens_ = 0;
};

}  // namespace llmc
