// Which tokenizer a model file is read with, and the check that no command changes that.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "llmc/text/tokenizer.h"

namespace llmc {

// Where it may be, in order: beside the file under its own name, and then the folder's.
std::vector<std::string> tokenizer_candidates(const std::string& model_path);

// For a command that will write `next` to `folder` under some of `names`, or delete those if it is null. Refuses,
// naming `flag`, if that would take the place of another tokenizer that a model there is read with. `leaves` tells, by
// its name, a model that the command replaces or moves away. Returns whether any model is read with those files.
bool check_shared_tokenizer(const std::string& flag, const std::string& folder, const std::vector<std::string>& names,
                            const Tokenizer* next,
                            const std::function<bool(const std::string& name)>& leaves = nullptr);

}  // namespace llmc
