// Recursive descent over Jinja's grammar. The functions for expressions go from the loosest binding to the tightest.
#include <charconv>
#include <cstdlib>
#include <utility>

#include "llmc/text/jinja/characters.h"
#include "llmc/text/jinja/syntax.h"

namespace llmc::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

class Parser {
  public:
    Parser(const std::vector<Token>& tokens, Syntax& syntax) : next_(tokens.data()), syntax_(syntax) {}

    void run() {
        try {
            syntax_.root = block({});
        } catch (const Error& error) {
            fail("line %d: %s", next_->line, error.what());
        }
    }

  private:
    // ---- Tokens

    bool sees(TokenKind kind) const { return next_->kind == kind; }
    bool sees(Words words) const {
        return (sees(TokenKind::Name) || sees(TokenKind::Operator)) && is_one_of(next_->text, words);
    }
    bool then_comes(std::string_view word) const {
        return !sees(TokenKind::End) && next_[1].kind != TokenKind::String && next_[1].text == word;
    }
    const std::string& take() { return (next_++)->text; }
    bool accept(std::string_view word) { return sees({word}) && (take(), true); }

    [[noreturn]] void refuse(const std::string& expected) const {
        fail("expected %s, and found %s", expected.c_str(),
             sees(TokenKind::End) ? "the end" : quote(next_->text).c_str());
    }
    void expect(std::string_view word) {
        if (!accept(word)) refuse(quote(word));
    }
    const std::string& expect(TokenKind kind, const char* name) {
        if (!sees(kind)) refuse(name);
        return take();
    }
    const std::string& name() { return expect(TokenKind::Name, "a name"); }
    void end_tag() { expect(TokenKind::TagEnd, "the end of the tag"); }

    Node* make(NodeKind kind, std::string_view text = "", std::initializer_list<const Node*> children = {}) {
        return &syntax_.nodes.emplace_back(Node{kind, next_->line, std::string(text), children, {}});
    }

    // Whether another item comes before `closer`. A comma may follow the last.
    bool has_item(std::string_view closer, bool is_first) {
        if (!is_first && !sees({closer})) expect(",");
        return !accept(closer);
    }

    // ---- Statements

    // Up to a statement that starts with one of `enders`, which is the next token afterwards.
    const Node* block(Words enders) {
        const Descent descent(depth_);
        Node* node = make(NodeKind::Block);
        while (!sees(TokenKind::End)) {
            const Token& token = *next_++;
            if (token.kind == TokenKind::Text) {
                node->children.push_back(make(NodeKind::String, token.text));
                continue;
            }
            if (token.kind == TokenKind::Statement && sees(enders)) return node;
            node->children.push_back(token.kind == TokenKind::Print ? tuple() : statement());
            end_tag();
        }
        if (enders.size() > 0) refuse(quote(enders.end()[-1]));
        return node;
    }

    const Node* body(Words enders) {
        accept(":");
        end_tag();
        return block(enders);
    }

    // One that break and continue cannot leave.
    const Node* closed_body(std::string_view ender) {
        const bool in_loop = std::exchange(in_loop_, false);
        const Node* node = body({ender});
        in_loop_ = in_loop;
        take();
        return node;
    }

    const Node* statement() {
        const std::string& word = name();
        if (word == "if") return if_statement();
        if (word == "for") return for_statement();
        if (word == "macro") return macro();
        if (word == "generation") return make(NodeKind::Capture, word, {closed_body("endgeneration")});
        if (word == "filter") return filtered_capture(true, "endfilter");
        if (word == "set") {
            const Node* to = target();
            return make(NodeKind::Set, "", {to, accept("=") ? tuple() : filtered_capture(accept("|"), "endset")});
        }
        if (word == "break" || word == "continue") {
            if (!in_loop_) fail("%s is not directly in a loop", quote(word).c_str());
            return make(word == "break" ? NodeKind::Break : NodeKind::Continue);
        }
        const bool ends_a_block = starts_with(word, "end") || word == "else" || word == "elif";
        fail("the statement %s is %s", quote(word).c_str(), ends_a_block ? "out of place" : "not implemented");
    }

    const Node* if_statement() {
        Node* node = make(NodeKind::If);
        do {
            node->children.push_back(logical("or"));
            node->children.push_back(body({"elif", "else", "endif"}));
        } while (accept("elif"));
        if (accept("else")) node->children.push_back(body({"endif"}));
        take();
        return node;
    }

    const Node* for_statement() {
        Node* node = make(NodeKind::For, "", {target()});
        expect("in");
        node->children.push_back(tuple(false));
        node->children.push_back(accept("if") ? expression() : nullptr);
        if (sees({"recursive"})) fail("a \"recursive\" loop is not implemented");
        const bool in_loop = std::exchange(in_loop_, true);
        node->children.push_back(body({"else", "endfor"}));
        in_loop_ = in_loop;
        node->children.push_back(accept("else") ? body({"endfor"}) : nullptr);
        take();
        return node;
    }

    const Node* macro() {
        Node* node = make(NodeKind::Macro, name());
        expect("(");
        while (has_item(")", node->children.empty())) {
            const std::string& parameter = name();
            node->children.push_back(make(NodeKind::Labelled, parameter, {accept("=") ? expression() : nullptr}));
        }
        const bool in_macro = std::exchange(in_macro_, true);
        node->children.push_back(closed_body("endmacro"));
        in_macro_ = in_macro;
        return node;
    }

    const Node* filtered_capture(bool has_filter, std::string_view ender) {
        Node* capture = make(NodeKind::Capture);
        const Node* node = capture;
        for (; has_filter; has_filter = accept("|")) node = filter(node);
        capture->children.push_back(closed_body(ender));
        return node;
    }

    // A name, a namespace's attribute, or a tuple of targets.
    const Node* target() {
        const Descent descent(depth_);
        Node* all = make(NodeKind::Tuple);
        do {
            if (!all->children.empty() && sees({"in", "=", ")"})) return all;
            const bool is_nested = accept("(");
            const Node* one = is_nested ? target() : make(NodeKind::Name, name());
            if (is_nested) expect(")");
            all->children.push_back(!is_nested && accept(".") ? make(NodeKind::Attribute, name(), {one}) : one);
        } while (accept(","));
        return all->children.size() == 1 ? all->children[0] : all;
    }

    // ---- Expressions

    // One expression, or several with commas. The `if` after a loop's sequence is not a conditional.
    const Node* tuple(bool with_conditional = true) {
        const auto item = [&] { return with_conditional ? expression() : logical("or"); };
        const Node* first = item();
        if (!sees({","})) return first;
        Node* node = make(NodeKind::Tuple, "", {first});
        while (accept(",") && !sees({")"}) && !sees(TokenKind::TagEnd)) node->children.push_back(item());
        return node;
    }

    const Node* expression() {
        const Descent descent(depth_);
        const Node* node = logical("or");
        while (accept("if")) {
            node = make(NodeKind::Conditional, "", {logical("or"), node, accept("else") ? expression() : nullptr});
        }
        return node;
    }

    const Node* logical(std::string_view word) {
        const auto operand = [&] { return word == "or" ? logical("and") : negation(); };
        const Node* node = operand();
        while (accept(word)) node = make(NodeKind::Logical, word, {node, operand()});
        return node;
    }

    const Node* negation() {
        const Descent descent(depth_);
        return accept("not") ? make(NodeKind::Not, "", {negation()}) : comparison();
    }

    const Node* comparison() {
        const Node* first = binary(0);
        Node* node = nullptr;
        while (sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && then_comes("in"))) {
            const std::string op = accept("not") ? "not " + take() : take();
            if (!node) node = make(NodeKind::Comparison, "", {first});
            node->children.push_back(make(NodeKind::Labelled, op, {binary(0)}));
        }
        return node ? node : first;
    }

    // All of them group from the left, ** too.
    const Node* binary(int level) {
        if (level == 4) return filters_and_tests(signed_operand());
        const Node* node = binary(level + 1);
        while (level == 0   ? sees({"+", "-"})
               : level == 1 ? sees({"~"})
               : level == 2 ? sees({"*", "/", "//", "%"})
                            : sees({"**"})) {
            const std::string& op = take();
            node = make(NodeKind::Arithmetic, op, {node, binary(level + 1)});
        }
        return node;
    }

    const Node* filters_and_tests(const Node* node) {
        while (sees({"|", "is"})) node = take() == "|" ? filter(node) : test(node);
        return node;
    }

    const Node* filter(const Node* subject) {
        Node* node = make(NodeKind::Filter, name(), {subject});
        return accept("(") ? with_arguments(node) : node;
    }

    // A test's one argument needs no brackets.
    const Node* test(const Node* subject) {
        const bool negated = accept("not");
        Node* node = make(NodeKind::Test, name(), {subject});
        const bool sees_literal = sees(TokenKind::String) || sees(TokenKind::Integer) || sees(TokenKind::Float);
        if (accept("(")) {
            with_arguments(node);
        } else if (sees_literal || sees({"[", "{"}) || (sees(TokenKind::Name) && !sees({"else", "or", "and"}))) {
            node->children.push_back(postfix(primary()));
        }
        return negated ? make(NodeKind::Not, "", {node}) : node;
    }

    const Node* with_arguments(Node* node) {
        while (has_item(")", node->children.size() == 1)) {
            if (sees({"*", "**"})) fail("unpacking arguments with %s is not implemented", next_->text.c_str());
            const bool is_named = sees(TokenKind::Name) && then_comes("=");
            const std::string label = is_named ? take() : "";
            if (is_named) take();
            node->children.push_back(is_named ? make(NodeKind::Labelled, label, {expression()}) : expression());
        }
        return node;
    }

    const Node* signed_operand() {
        const Descent descent(depth_);
        if (!sees({"+", "-"})) return postfix(primary());
        const std::string& sign = take();
        return make(NodeKind::Sign, sign, {signed_operand()});
    }

    const Node* postfix(const Node* node) {
        while (sees({".", "[", "("})) {
            const std::string& opener = take();
            if (opener == "(") {
                node = with_arguments(make(NodeKind::Call, "", {node}));
            } else if (opener == "[") {
                node = subscript(node);
            } else {
                node = sees(TokenKind::Integer) ? make(NodeKind::Item, "", {node, number()})
                                                : make(NodeKind::Attribute, name(), {node});
            }
        }
        return node;
    }

    const Node* subscript(const Node* owner) {
        const auto bound = [&] { return sees({":", "]"}) ? nullptr : expression(); };
        const Node* first = sees({":"}) ? nullptr : expression();
        const Node* node = accept(":")
                               ? make(NodeKind::Slice, "", {owner, first, bound(), accept(":") ? bound() : nullptr})
                               : make(NodeKind::Item, "", {owner, first});
        expect("]");
        return node;
    }

    const Node* constant(Value value) {
        Node* node = make(NodeKind::Constant);
        node->constant = std::move(value);
        return node;
    }

    const Node* number() {
        if (sees(TokenKind::Float)) return constant(Value::real(std::strtod(take().c_str(), nullptr)));
        const std::string& digits = take();
        int64_t value = 0;
        if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc()) {
            fail("integers of more than 64 bits are not implemented");
        }
        return constant(Value::integer(value));
    }

    const Node* primary() {
        if (sees(TokenKind::Integer) || sees(TokenKind::Float)) return number();
        if (sees({"true", "True", "false", "False"})) return constant(Value::boolean(take().size() == 4));
        if (accept("none") || accept("None")) return constant(Value::none());
        if (in_macro_ && sees({"varargs", "caller"})) fail("%s is not implemented", quote(next_->text).c_str());
        if (sees(TokenKind::Name)) return make(NodeKind::Name, take());
        if (sees(TokenKind::String)) {
            Node* node = make(NodeKind::String);
            while (sees(TokenKind::String)) node->text += take();
            return node;
        }
        if (accept("(")) {
            const Node* node = sees({")"}) ? make(NodeKind::Tuple) : tuple();
            expect(")");
            return node;
        }
        if (!sees({"[", "{"})) refuse("an expression");
        const bool is_dict = take() == "{";
        Node* node = make(is_dict ? NodeKind::Dict : NodeKind::List);
        while (has_item(is_dict ? "}" : "]", node->children.empty())) {
            node->children.push_back(expression());
            if (is_dict) expect(":"), node->children.push_back(expression());
        }
        return node;
    }

    const Token* next_;
    Syntax& syntax_;
    int depth_ = 0;
    bool in_loop_ = false, in_macro_ = false;
};

}  // namespace

void parse(const std::vector<Token>& tokens, Syntax& syntax) { Parser(tokens, syntax).run(); }

}  // namespace llmc::jinja
