"""Prints llmc/text/unicode_ranges.h from the Unicode version of the installed `unicodedata2` package."""

import importlib
import itertools
import sys
import textwrap

DATABASE = importlib.import_module("unicodedata2")


def table(name: str, category: str) -> str:
    ranges = []
    for inside, run in itertools.groupby(
        range(sys.maxunicode + 1), key=lambda code: DATABASE.category(chr(code)).startswith(category)
    ):
        if inside:
            codes = list(run)
            ranges.append(f"{{0x{codes[0]:X},0x{codes[-1]:X}}},")
    rows = textwrap.fill(" ".join(ranges), width=120, initial_indent="    ", subsequent_indent="    ")
    return f"constexpr CodeRange {name}[] = {{\n{rows}\n}};"


def main() -> None:
    print(f"""\
// The letters and numbers of Unicode {DATABASE.unidata_version}. Written by dev/generate/unicode_ranges.py.
#pragma once

namespace llmc {{

struct CodeRange {{
    char32_t first, last;
}};

// clang-format off
{table("kLetterRanges", "L")}

{table("kNumberRanges", "N")}
// clang-format on

}}  // namespace llmc""")


if __name__ == "__main__":
    main()
