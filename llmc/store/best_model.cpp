#include "llmc/store/best_model.h"

#include <cmath>

#include "llmc/base/notice.h"
#include "llmc/formats/adapter_file.h"
#include "llmc/formats/native_model.h"
#include "llmc/io/json.h"
#include "llmc/io/output_check.h"

namespace llmc {
namespace {

constexpr const char* kScoreKey = "llmx.best";

// A damaged file counts as one. A whole one without a score is a model that the user put there.
bool is_a_runs(const std::string& path) {
    try {
        return SafetensorsFile(path).metadata().count(kScoreKey) > 0;
    } catch (const Error&) {
        return true;
    }
}

}  // namespace

std::optional<BestScore> read_best_score(const std::string& folder) {
    const std::string path = join_path(folder, kBestModelName);
    if (!path_exists(path)) return std::nullopt;
    const SafetensorsFile file(path);
    const auto stored = file.metadata().find(kScoreKey);
    if (stored == file.metadata().end()) fail("%s was not written by a run: it records no loss", path.c_str());
    const Json score = Json::parse(stored->second, path);
    return BestScore{static_cast<int>(score.at("step").integer(0, INT32_MAX)),
                     static_cast<float>(score.at("val_loss").number()), score.at("measure").string()};
}

BestModel::BestModel(std::string folder, std::string measure, std::string tokenizer_fingerprint)
    : folder_(std::move(folder)),
      measure_(std::move(measure)),
      tokenizer_fingerprint_(std::move(tokenizer_fingerprint)) {
    OutputCheck().replacement("-o", join_path(folder_, kBestModelName), is_a_runs);
    try {
        best_ = read_best_score(folder_);
    } catch (const Error& error) {
        notice("%s; the next validation replaces it", error.what());
    }
    if (!best_ || best_->measure == measure_) return;
    notice("the validation has changed, so the next one replaces %s", join_path(folder_, kBestModelName).c_str());
    best_.reset();
}

void BestModel::consider(const Model& model, int step, float loss) {
    if (step == 0) first_loss_ = loss;
    if (step == 0 || !std::isfinite(loss) || (best_ && loss >= best_->loss)) return;
    const Json score = Json::object().set("step", step).set("val_loss", double{loss}).set("measure", measure_);
    Metadata metadata = {{kScoreKey, score.dump()}};
    if (!tokenizer_fingerprint_.empty()) metadata[kFingerprintKey] = tokenizer_fingerprint_;
    OutputFile file(join_path(folder_, kBestModelName));
    if (model.adapter.empty()) {
        write_native_model(file, weights_of(model), metadata);
    } else {
        write_adapter_file(file, adapter_of(model), metadata);
    }
    file.commit();
    best_ = {step, loss, measure_};
}

std::string BestModel::summary() const {
    if (!best_) return "";
    const std::string kept = format("the best validation loss, %.4f at step %d, is kept in %s", best_->loss,
                                    best_->step, join_path(folder_, kBestModelName).c_str());
    if (!first_loss_ || best_->loss < *first_loss_) return kept;
    return kept + format("; the model began at %.4f, so try a lower -l or more text", *first_loss_);
}

}  // namespace llmc
