// Unicode's composed normal form, by utf8proc.
#pragma once

#include <string>
#include <string_view>

namespace llmc {

// False in a build without utf8proc, where `to_nfc` refuses text that might need a change.
bool can_normalise();

// Gives `text` itself if it is plainly normal already, or else a view of `storage`. Bytes that are not UTF-8 are kept.
std::string_view to_nfc(std::string_view text, std::string& storage);

}  // namespace llmc
