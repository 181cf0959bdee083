#include "llmc/io/line_input.h"

#include <dlfcn.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "llmc/base/notice.h"
#include "llmc/io/utf8.h"

namespace llmc {

// libedit draws on stdout, so it is left out if that is redirected.
LineInput::LineInput() : is_terminal_(::isatty(STDIN_FILENO) != 0) {
    if (!is_terminal_ || !::isatty(STDOUT_FILENO)) return;
    void* library = ::dlopen("libedit.so.2", RTLD_NOW);          // as Debian and Ubuntu number it
    if (!library) library = ::dlopen("libedit.so.0", RTLD_NOW);  // as its makers do
    if (!library) {
        notice("install libedit2 for line editing and history");
        return;
    }
    std::setlocale(LC_CTYPE, "C.UTF-8");  // or it drops all but ASCII
    readline_ = reinterpret_cast<decltype(readline_)>(::dlsym(library, "readline"));
    add_history_ = reinterpret_cast<decltype(add_history_)>(::dlsym(library, "add_history"));
}

std::optional<std::string> LineInput::read_line(const char* prompt) const {
    if (readline_ && add_history_) {
        const std::unique_ptr<char, void (*)(void*)> line(readline_(prompt), std::free);
        if (!line) return std::nullopt;
        if (*line) add_history_(line.get());
        return line.get();
    }
    if (is_terminal_) std::fputs(prompt, stderr);
    std::string line;
    int next;
    while ((next = std::getchar()) != EOF && next != '\n') line += static_cast<char>(next);
    if (next == EOF && line.empty()) return std::nullopt;
    if (ends_with(line, "\r")) line.pop_back();
    return starts_with(line, "\xEF\xBB\xBF") ? line.substr(3) : line;  // a file's byte-order mark
}

std::optional<std::string> LineInput::read() {
    std::optional<std::string> entry = read_line("> ");
    while (entry && ends_with(*entry, "\\")) {
        const std::optional<std::string> more = read_line(". ");
        if (!more) break;
        entry->back() = '\n';
        *entry += *more;
    }
    return entry;
}

}  // namespace llmc
