"""Finds types of one name in two files that can be linked into one program.

That breaks C++'s one-definition rule, and neither the compiler nor the linker says so: the linker keeps one class's
inline destructor, say, and runs it on the other class's objects. It relies on clang-format's layout, in which
namespaces and what is directly in them start at the margin.

usage: type_names.py FILE...     from the checkout's root
"""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

OPENS_NAMESPACE = re.compile(r"(?:inline )?namespace ?([\w:]*) \{\s*(?://.*)?$")
# Not a declaration alone, and not a template's specialisation, whose name is followed by "<".
DEFINES_TYPE = re.compile(
    r"(?:template <.*> )?(?:class|struct|union|enum class|enum struct|enum) "
    r"(?:(?:alignas|__align__)\(.*?\) |\[\[.*?\]\] )*([\w:]+)(?: final)?(?: : [^;{]*)?(?: \{| ?$)"
)
# The linker takes one back end, so each may define the types that the contracts only declare. Each has a lab too.
BACK_ENDS = {"cpu": r"(llmc|dev)/cpu/.*", "cuda": r"(llmc|dev)/cuda/.*|llmc/\w+\.cuh"}
EMULATOR = "dev/test/emulator/"


def defined_types(path: str) -> Iterator[tuple[str, int]]:
    """The full name and the line of each, but for those in an unnamed namespace, which no other file can see."""
    namespaces: list[str] = []
    for number, line in enumerate(Path(path).read_text().splitlines(), 1):
        if opened := OPENS_NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (defined := DEFINES_TYPE.match(line)) and all(namespaces):
            yield "::".join([*namespaces, defined[1]]), number


def back_end(path: str) -> str | None:
    if path.startswith(EMULATOR):
        return "cuda"
    return next((name for name, pattern in BACK_ENDS.items() if re.fullmatch(pattern, path)), None)


def can_be_linked_together(one: str, other: str) -> bool:
    if Path(one.removeprefix(EMULATOR)).with_suffix("") == Path(other.removeprefix(EMULATOR)).with_suffix(""):
        return False  # a file with its #if and #else, or the emulator's file and the one whose place it takes
    return {back_end(one), back_end(other)} != set(BACK_ENDS)


def findings(paths: Iterable[str]) -> Iterator[str]:
    places = defaultdict(list)
    for path in paths:
        for name, line in defined_types(path):
            places[name].append((path, line))
    for name, found in places.items():
        for (one, line), (other, other_line) in itertools.combinations(found, 2):
            if can_be_linked_together(one, other):
                yield f"{one}:{line}: {name} is defined at {other}:{other_line} too; rename one, or hide it in its file"


if __name__ == "__main__":
    sys.exit("\n".join(findings(sys.argv[1:])) or 0)
