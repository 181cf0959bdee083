// A template's tokens, and the tree that they are parsed into. Errors here start with "line N: ".
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "llmc/text/jinja/value.h"

namespace llmc::jinja {

// The brackets are {{ }} around a Print and {% %} around a Statement; TagEnd closes either.
enum class TokenKind { Text, Print, Statement, TagEnd, Name, String, Integer, Float, Operator, End };

struct Token {
    TokenKind kind;
    std::string text;  // a string's escapes are resolved
    int line;
};

// The last is End. Comments are gone, and so is the white space that tags trim.
std::vector<Token> tokenize(std::string_view source);

// The comments give `text` and then the children. One in brackets may be null.
enum class NodeKind {
    Constant,     // none, a boolean or a number, in `constant`
    String,       // its bytes
    Name,         // the name
    List,         // the items
    Tuple,        // the items
    Dict,         // key, value, key, value...
    Attribute,    // the name; the owner
    Item,         // the owner, the key
    Slice,        // the owner, [start], [stop], [step]
    Call,         // the callee, the arguments
    Filter,       // the name; the subject, the arguments
    Test,         // the name; the subject, the arguments
    Labelled,     // an argument's or parameter's name, or a comparison's operator; [the value]
    Not,          // the operand
    Sign,         // + or -; the operand
    Logical,      // "and" or "or"; both operands
    Arithmetic,   // the operator; both operands
    Comparison,   // the first operand, then the others Labelled
    Conditional,  // the condition, then, [else]
    Capture,      // "generation" if it is that; a Block, whose output is the value

    Block,  // the statements. An expression among them is printed
    If,     // condition, Block, condition, Block..., and an odd one for else
    For,    // the target, the sequence, [the condition], the Block, [the else Block]
    Set,    // the target, the value
    Macro,  // the name; the parameters Labelled, the Block
    Break,
    Continue,
};

struct Node {
    NodeKind kind;
    int line;
    std::string text;
    std::vector<const Node*> children;
    Value constant;
};

// The nodes do not own each other, so freeing a long chain of operators takes no recursion.
struct Syntax {
    std::deque<Node> nodes;
    const Node* root = nullptr;
};

void parse(const std::vector<Token>& tokens, Syntax& syntax);

}  // namespace llmc::jinja
