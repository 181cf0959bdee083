// The folder that `prepare` writes. New files are made out of sight, then take the place of all of the earlier ones.
#pragma once

#include <string>

#include "llmc/io/output_check.h"
#include "llmc/text/tokenizer.h"

namespace llmc {

constexpr const char* kPreparedManifest = "prepared.json";
constexpr const char* kUsersTokenizerKey = "users_tokenizer";  // in it, as are the next two
constexpr const char *kChatTemplateKey = "chat_template", *kEndOfTurnKey = "end_of_turn";

// "train_000012.bin"
std::string shard_name(const std::string& split, size_t index);

// What a folder's manifest says about the ids in its shards.
struct PreparedRecord {
    std::string folder;
    std::string fingerprint;      // as Tokenizer::fingerprint_text gives it
    int document_start = -1;      // the id that opens every document, if it is recorded
    int64_t val_parts = 1;        // the places in the text that validation comes from, one after another
    std::string chat_template{};  // the Jinja that rendered its conversations; empty if it has none
    int end_of_turn = -1;         // the id that their replies end with
};
PreparedRecord read_prepared_record(const std::string& folder);
// The folder whose manifest describes this shard: the one that it lies in, or that a link to it does. Empty if neither.
std::string prepared_folder_of(const std::string& shard);

class PreparedFolder {
  public:
    // Refuses a folder that another `prepare` is writing, that holds shards or a tokenizer from somewhere else, or
    // whose files `check` would not have replaced. If `has_the_tokenizer`, the tokenizer's files there are the input,
    // and are left alone.
    PreparedFolder(std::string path, bool has_the_tokenizer, OutputCheck check = {});
    ~PreparedFolder();
    PreparedFolder(const PreparedFolder&) = delete;
    PreparedFolder& operator=(const PreparedFolder&) = delete;

    const std::string& staging() const { return staging_; }
    // Refuses one that would replace that of a model in the folder.
    void stage_tokenizer(const Tokenizer& tokenizer) const;
    // Whether the tokenizer there is to be recorded as the user's, so that no later `prepare` replaces it.
    bool keeps_users_tokenizer() const { return has_the_tokenizer_ && !wrote_the_tokenizer(); }
    // If this fails or is never called, the folder is as it was.
    void commit();

  private:
    bool is_output(const std::string& name) const;
    bool wrote_the_tokenizer() const;
    void refuse_foreign_files() const;
    void undo_unfinished_commit() const;

    std::string path_, staging_, replaced_;
    OutputCheck check_;
    bool has_the_tokenizer_, made_folder_;
    int lock_ = -1;
};

}  // namespace llmc
