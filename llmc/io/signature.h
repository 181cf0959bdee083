// Recognises common files by their first bytes, so that an error can say what a file really is.
#pragma once

#include <string_view>

namespace llmc {

// "an xz archive", "a Parquet file", ...; nullptr for anything else.
const char* foreign_format(std::string_view first_bytes);

}  // namespace llmc
