#include "llmc/io/table_input.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cinttypes>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <utility>

#include "llmc/io/file.h"
#include "llmc/io/utf8.h"

namespace llmc {
namespace {

constexpr size_t kBatchBytes = 1 << 20;
constexpr char kUnitSeparator = '\x1F';  // for a table of one column, in which a comma is text
constexpr const char* kHowToAddArrow = "run `scripts/setup.sh arrow && make llmx` in its source folder";

}  // namespace

bool is_column_for(std::string_view header, std::string_view field) {
    const auto letters = [](std::string_view name) {
        std::string kept;
        for (const unsigned char byte : name) {
            if (byte != ' ' && byte != '_' && byte != '-') kept += static_cast<char>(std::tolower(byte));
        }
        return kept;
    };
    return letters(header) == letters(field);
}

CsvCheck::CsvCheck(std::string name, std::string_view start, int64_t line, bool quoting)
    : name_(std::move(name)), line_(line), quoting_(quoting) {
    std::string header;  // without what is in quotes
    bool quoted = false;
    for (const char byte : start) {
        if (byte == '\n' && !quoted) break;
        quoted ^= quoting && byte == '"';
        if (!quoted) header += byte;
    }
    const auto count = [&](char byte) { return std::count(header.begin(), header.end(), byte); };
    // Spreadsheets write semicolons where the comma is the decimal mark.
    separator_ = count('\t') ? '\t' : count(';') > count(',') ? ';' : count(',') ? ',' : kUnitSeparator;
    if (header.find({separator_, ' '}) != std::string::npos) {
        fail("%s has a space after a separator in its header. In CSV such spaces are part of the cells; remove them",
             name_.c_str());
    }
}

void CsvCheck::refuse(const char* problem) const {
    fail("%s line %" PRId64
         " opens a quoted cell, and %s. A quotation mark inside one is written twice; --no-quoting reads a file in "
         "which the marks are ordinary characters",
         name_.c_str(), opened_at_, problem);
}

void CsvCheck::push(std::string_view text) {
    if (!quoting_) return;
    for (const char byte : text) {
        line_ += byte == '\n';
        if (state_ == State::kQuoted) {
            if (byte == '"') state_ = State::kAfterQuote;
        } else if (byte == separator_ || byte == '\n' || byte == '\r') {
            state_ = State::kCellStart;
        } else if (byte == '"' && state_ != State::kUnquoted) {
            if (state_ == State::kCellStart) opened_at_ = line_;
            state_ = State::kQuoted;
        } else {
            if (state_ == State::kAfterQuote) refuse("text follows its closing mark");
            state_ = State::kUnquoted;
        }
    }
}

void CsvCheck::finish() const {
    if (state_ == State::kQuoted) refuse("the file ends inside it");
}

std::string arrow_program() {
    return join_path(parent_directory(std::filesystem::read_symlink("/proc/self/exe").string()), "llmx-arrow");
}

TableInput::TableInput(ByteInput& bytes, InputFormat format, const InputOptions& options, const Columns& columns)
    : name_(bytes.name()), advice_(columns.advice) {
    std::vector<std::string> words;
    Descriptor file;
    if (format == InputFormat::kCsv) {
        csv_ = std::make_unique<TextInput>(bytes, options.text, TextInput::InvalidUtf8::kKeep);
        for (size_t header = std::string::npos; header == std::string::npos;) {
            if (!csv_->read(unsent_)) return;
            if (starts_with(unsent_, "\xEF\xBB\xBF")) unsent_.erase(0, 3);  // which --raw leaves in
            header = unsent_.find_first_not_of("\r\n");
            lines_before_header_ += count_lines(std::string_view(unsent_).substr(0, header));
            unsent_.erase(0, header);
        }
        advice_ += advice_.empty() ? "" : ". ";
        advice_ += "The header must be the first line, with commas, semicolons or tabs between the names";
        check_ = std::make_unique<CsvCheck>(name_, unsent_, lines_before_header_ + 1, !options.no_quoting);
        check_->push(unsent_);
        words = {options.no_quoting ? "unquoted-csv" : "csv", {check_->separator()}};
    } else {
        const bool is_parquet = format == InputFormat::kParquet;
        refuse_other_format(name_, bytes.peek(), is_parquet ? "a Parquet file" : "an Arrow file");
        words = {is_parquet ? "parquet" : starts_with(bytes.peek(), "ARROW1") ? "arrow-file" : "arrow-stream", ""};
    }
    if (!path_exists(arrow_program())) {
        fail("%s needs Apache Arrow, and this llmx was built without it: %s", name_.c_str(), kHowToAddArrow);
    }
    if (!csv_) file = bytes.as_regular_file();
    words.emplace_back(columns.others ? "all" : "only");
    words.insert(words.end(), columns.names.begin(), columns.names.end());
    start(std::move(words), file);
}

// Without `input`, the child reads from the socket too.
void TableInput::start(std::vector<std::string> words, const Descriptor& input) {
    int ends[2];
    errors_ = Descriptor(::memfd_create("errors", MFD_CLOEXEC));
    if (errors_.get() < 0 || ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        fail("cannot start reading %s: %s", name_.c_str(), std::strerror(errno));
    }
    socket_ = Descriptor(ends[0]);
    const Descriptor other_end(ends[1]);
    // Room for the next batch, which the child makes while this process tokenizes the last.
    const int room = kBatchBytes;
    for (const int end : ends) ::setsockopt(end, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input.get() < 0 ? ends[1] : input.get(), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, errors_.get(), STDERR_FILENO);
    std::string program = arrow_program();
    std::vector<char*> argv = {program.data()};
    for (std::string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);
    const int problem = ::posix_spawn(&child_, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (problem != 0) fail("cannot run %s to read %s: %s", argv[0], name_.c_str(), std::strerror(problem));
}

TableInput::~TableInput() {
    if (child_ == 0) return;
    ::kill(child_, SIGKILL);
    TEMP_FAILURE_RETRY(::waitpid(child_, nullptr, 0));
}

// As much as the socket has room for.
void TableInput::send_csv() {
    if (unsent_.empty() && csv_->read(unsent_)) check_->push(unsent_);
    if (unsent_.empty()) {
        check_->finish();
        ::shutdown(socket_.get(), SHUT_WR);
        return csv_.reset();
    }
    const ssize_t sent = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) unsent_.erase(0, sent);  // a child that has stopped is found by `read`
}

bool TableInput::read(std::string& lines) {
    const size_t start = lines.size();
    lines.append(std::exchange(lines_before_header_, 0), '\n');
    while (child_ != 0 && lines.size() - start < kBatchBytes) {
        pollfd ready{socket_.get(), static_cast<short>(POLLIN | (csv_ ? POLLOUT : 0)), 0};
        if (TEMP_FAILURE_RETRY(::poll(&ready, 1, -1)) < 0)
            fail("cannot read %s: %s", name_.c_str(), std::strerror(errno));
        if (ready.revents == POLLOUT) {
            send_csv();
            continue;
        }
        char block[1 << 16];
        const ssize_t got = TEMP_FAILURE_RETRY(::read(socket_.get(), block, sizeof block));
        got > 0 ? static_cast<void>(lines.append(block, got)) : check_exit();
    }
    return lines.size() > start;
}

void TableInput::check_exit() {
    int status = 0;
    const pid_t child = std::exchange(child_, 0);
    const bool waited = TEMP_FAILURE_RETRY(::waitpid(child, &status, 0)) == child;
    char said[1000] = {};
    const bool silent = ::pread(errors_.get(), said, sizeof said - 1, 0) <= 0;
    if (waited ? status == 0 : silent) return;  // a process that ignores SIGCHLD is told no status
    const std::string cause(said, std::strcspn(said, "\n"));
    if (WIFSIGNALED(status)) {
        fail("cannot read %s: llmx-arrow was ended by a signal (%s)", name_.c_str(), ::strsignal(WTERMSIG(status)));
    }
    constexpr int kLoaderFailed = 127;
    if (WEXITSTATUS(status) == kLoaderFailed)
        fail("cannot read %s: %s; %s", name_.c_str(), cause.c_str(), kHowToAddArrow);
    if (WEXITSTATUS(status) == kNoSuchColumn) {
        fail("%s %s%s%s", name_.c_str(), cause.c_str(), advice_.empty() ? "" : ". ", advice_.c_str());
    }
    fail("cannot read %s: %s", name_.c_str(), cause.c_str());
}

}  // namespace llmc
