// Walks a template's tree: scopes, loops, macros and namespaces.
#include "llmc/text/jinja/template.h"

#include <functional>
#include <map>
#include <utility>

#include "llmc/text/jinja/characters.h"
#include "llmc/text/jinja/syntax.h"

namespace llmc::jinja {
namespace {

constexpr size_t kMaxSourceBytes = 1 << 20;

// Each turn of a loop has its own, as do a macro's call and a captured block. An `if` has none.
struct Scope {
    explicit Scope(const Scope* outer) : parent(outer) {}

    const Scope* parent;
    std::map<std::string, Value> variables;
    std::vector<std::shared_ptr<Object>> macros;  // that were defined here
};

// The one thing that a template can change, and so the way for a value to outlive a loop.
struct Namespace : Object {
    std::map<std::string, Value> attributes;

    Value attribute(const std::string& name) override {
        const auto found = attributes.find(name);
        return found == attributes.end() ? Value::undefined(name) : found->second;
    }
};

struct Macro : Object {
    std::function<Value(const Arguments&)> body;
    Value call(const Arguments& arguments) override { return body(arguments); }
};

// The variable `loop`. The condition sees what earlier turns did to a namespace, so it is asked as late as can be.
struct Loop : Object {
    Value candidates;
    std::function<bool(const Value&)> condition;
    size_t asked = 0, index = 0;
    std::vector<uint32_t> passed;

    bool has(size_t turn) {
        while (passed.size() <= turn && asked < candidates.items().size()) {
            const size_t candidate = asked++;
            if (condition(candidates.items()[candidate])) passed.push_back(candidate);
        }
        return turn < passed.size();
    }
    const Value& item(size_t turn) const { return candidates.items()[passed[turn]]; }

    Value attribute(const std::string& name) override {
        const auto turn = static_cast<int64_t>(index);
        if (name == "index0" || name == "index") return Value::integer(turn + (name == "index"));
        if (name == "first" || name == "last") return Value::boolean(name == "first" ? index == 0 : !has(index + 1));
        if (name == "previtem") return index > 0 ? item(index - 1) : Value::undefined(name);
        if (name == "nextitem") return has(index + 1) ? item(index + 1) : Value::undefined(name);
        if (!is_one_of(name, {"length", "revindex", "revindex0"})) {
            fail("the loop's attribute %s is not implemented", quote(name).c_str());
        }
        has(SIZE_MAX);
        const auto length = static_cast<int64_t>(passed.size());
        return Value::integer(name == "length" ? length : length - turn - (name == "revindex0"));
    }
};

class Renderer {
  public:
    Text run(const Node& root, const std::vector<Variable>& variables) {
        Scope scope(nullptr);
        for (const char* name : {"range", "dict", "namespace", "raise_exception", "strftime_now"}) {
            scope.variables[name] = Value::method(Value::none(), name);
        }
        for (const Variable& given : variables)
            scope.variables[given.name] = Value::from_json(given.value, given.trusts);
        Text out;
        execute(root, scope, out);
        return out;
    }

    int line() const { return line_; }

  private:
    enum class Flow { Next, Break, Continue };

    // ---- Statements

    Flow execute(const Node& node, Scope& scope, Text& out) {
        const Descent descent(depth_);
        Budget::spend();
        const std::vector<const Node*>& children = node.children;
        switch (node.kind) {
            case NodeKind::Block:
                for (const Node* statement : children) {
                    if (const Flow flow = execute(*statement, scope, out); flow != Flow::Next) return flow;
                }
                break;
            case NodeKind::If:
                for (size_t i = 0; i < children.size(); i += 2) {
                    if (i + 1 == children.size()) return execute(*children[i], scope, out);
                    if (evaluate(*children[i], scope).truth()) return execute(*children[i + 1], scope, out);
                }
                break;
            case NodeKind::For: return run_loop(node, scope, out);
            case NodeKind::Set: assign(*children[0], evaluate(*children[1], scope), scope); break;
            case NodeKind::Macro: define_macro(node, scope); break;
            case NodeKind::Break: return Flow::Break;
            case NodeKind::Continue: return Flow::Continue;
            default: out.append(to_text(evaluate(node, scope)));
        }
        return Flow::Next;
    }

    Flow run_loop(const Node& node, Scope& scope, Text& out) {
        const Node &target = *node.children[0], *condition = node.children[2], *otherwise = node.children[4];
        const auto loop = std::make_shared<Loop>();
        loop->candidates = Value::list(evaluate(*node.children[1], scope).iterate());
        loop->condition = [&](const Value& item) {
            if (!condition) return true;
            Scope inner(&scope);
            assign(target, item, inner);
            return evaluate(*condition, inner).truth();
        };
        const Value handle = Value::object(loop);
        bool finished_a_turn = false;  // Jinja runs the else block unless one did
        for (; loop->has(loop->index); loop->index++) {
            Scope turn(&scope);
            turn.variables["loop"] = handle;
            assign(target, loop->item(loop->index), turn);
            const Flow flow = execute(*node.children[3], turn, out);
            finished_a_turn |= flow == Flow::Next;
            if (flow == Flow::Break) break;
        }
        Scope inner(&scope);
        return otherwise && !finished_a_turn ? execute(*otherwise, inner, out) : Flow::Next;
    }

    void assign(const Node& target, const Value& value, Scope& scope) {
        Budget::spend_bytes(target.text.size());
        if (target.kind == NodeKind::Name) {
            scope.variables[target.text] = value;
        } else if (target.kind == NodeKind::Attribute) {
            const Value owner = evaluate(*target.children[0], scope);
            auto* attributes = owner.is(Kind::Object) ? dynamic_cast<Namespace*>(owner.object().get()) : nullptr;
            if (!attributes) owner.refuse("a namespace, whose attributes alone can be set");
            set_attribute(*attributes, target.text, value);
        } else {
            const Values parts = value.iterate();
            if (parts.size() != target.children.size()) {
                fail("%zu values cannot be unpacked into %zu names", parts.size(), target.children.size());
            }
            for (size_t i = 0; i < parts.size(); i++) assign(*target.children[i], parts[i], scope);
        }
    }

    // A namespace lives to the end, so its memory is not given back.
    static void set_attribute(Namespace& owner, const std::string& name, const Value& value) {
        if (owner.attributes.insert_or_assign(name, value).second) {
            Budget::hold(static_cast<int64_t>(2 * sizeof(Value) + name.size()));
        }
    }

    void define_macro(const Node& node, Scope& scope) {
        const auto macro = std::make_shared<Macro>();
        macro->body = [this, &node, &scope](const Arguments& arguments) {
            Budget::spend(node.children.size());
            std::vector<std::string_view> names;
            for (size_t i = 0; i + 1 < node.children.size(); i++) names.push_back(node.children[i]->text);
            const Values bound = arguments.bind(node.text, names);
            Scope inner(&scope);
            for (size_t i = 0; i < names.size(); i++) {
                const Node& parameter = *node.children[i];
                const Node* fallback = parameter.children[0];
                const Value value = bound[i].is_given() ? bound[i]
                                    : fallback          ? evaluate(*fallback, inner)
                                                        : Value::undefined(names[i]);
                Budget::spend_bytes(parameter.text.size());
                inner.variables[parameter.text] = value;
            }
            return Value::string(capture(*node.children.back(), inner));
        };
        Budget::spend_bytes(node.text.size());
        scope.macros.push_back(macro);
        scope.variables[node.text] = Value::object(macro);
    }

    // The output that waits for this one is in no value yet. It is charged, or recursion could pile one up at each
    // level.
    Text capture(const Node& block, Scope& outer) {
        Scope scope(&outer);
        Text out;
        const auto waiting = static_cast<int64_t>(growing_ ? 2 * growing_->size() : 0);
        Budget::hold(waiting);
        const Text* const earlier = std::exchange(growing_, &out);
        execute(block, scope, out);
        growing_ = earlier;
        Budget::hold(-waiting);
        return out;
    }

    // ---- Expressions

    Value evaluate(const Node& node, Scope& scope) {
        const Descent descent(depth_);
        Budget::spend_bytes(node.text.size());
        line_ = node.line;
        const auto child = [&](size_t i) {
            return node.children[i] ? evaluate(*node.children[i], scope) : Value::none();
        };
        switch (node.kind) {
            case NodeKind::Constant: return node.constant;
            case NodeKind::String: return Value::string(node.text);
            case NodeKind::Name: return look_up(node.text, scope);
            case NodeKind::List:
            case NodeKind::Tuple:
            case NodeKind::Dict: return container(node, scope);
            case NodeKind::Attribute: return attribute_of(child(0), node.text);
            case NodeKind::Not: return Value::boolean(!child(0).truth());
            case NodeKind::Comparison: return Value::boolean(holds(node, scope));
            case NodeKind::Conditional:
                return child(0).truth() ? child(1) : node.children[2] ? child(2) : Value::undefined("else");
            case NodeKind::Capture: {
                Text text = capture(*node.children[0], scope);
                for (char& mark : text.marks) mark |= node.text.empty() ? 0 : kGenerated;
                return Value::string(std::move(text));
            }
            default: return operate(node, child(0), scope);
        }
    }

    // The operations whose first operand is evaluated before anything else.
    Value operate(const Node& node, const Value& first, Scope& scope) {
        if (node.kind == NodeKind::Logical) {
            return first.truth() == (node.text == "or") ? first : evaluate(*node.children[1], scope);
        }
        const Arguments rest = arguments_of(node, 1, scope);
        const Values& operands = rest.positional;
        line_ = node.line;
        switch (node.kind) {
            case NodeKind::Item: return item_of(first, operands[0]);
            case NodeKind::Slice: return slice_of(first, operands[0], operands[1], operands[2]);
            case NodeKind::Filter: return apply_filter(node.text, first, rest);
            case NodeKind::Test: return Value::boolean(apply_test(node.text, first, rest));
            case NodeKind::Arithmetic: return arithmetic(node.text, first, operands[0]);
            case NodeKind::Sign:
                if (!first.is_number()) first.refuse("a number");
                return arithmetic("*", first, Value::integer(node.text == "-" ? -1 : 1));
            default: return call(first, rest);
        }
    }

    Arguments arguments_of(const Node& node, size_t first, Scope& scope) {
        Arguments arguments;
        for (size_t i = first; i < node.children.size(); i++) {
            const Node* child = node.children[i];
            if (child && child->kind == NodeKind::Labelled) {
                Budget::spend_bytes(child->text.size());
                arguments.named.emplace_back(child->text, evaluate(*child->children[0], scope));
            } else {
                arguments.positional.push_back(child ? evaluate(*child, scope) : Value::none());
            }
        }
        return arguments;
    }

    static Value look_up(const std::string& name, const Scope& innermost) {
        for (const Scope* scope = &innermost; scope; scope = scope->parent) {
            Budget::spend();
            if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
        }
        return Value::undefined(name);
    }

    Value container(const Node& node, Scope& scope) {
        Values all = arguments_of(node, 0, scope).positional, keys, items;
        if (node.kind != NodeKind::Dict) {
            return Value::sequence(node.kind == NodeKind::List ? Kind::List : Kind::Tuple, std::move(all));
        }
        for (size_t i = 0; i < all.size(); i++) (i % 2 == 0 ? keys : items).push_back(all[i]);
        return dict_of(keys, items);
    }

    bool holds(const Node& comparison, Scope& scope) {
        Value left = evaluate(*comparison.children[0], scope);
        for (size_t i = 1; i < comparison.children.size(); i++) {
            const Value right = evaluate(*comparison.children[i]->children[0], scope);
            if (!compare(comparison.children[i]->text, left, right)) return false;
            left = right;
        }
        return true;
    }

    Value call(const Value& callee, const Arguments& arguments) {
        if (callee.is(Kind::Undefined)) fail("%s cannot be called: it is not implemented", callee.describe().c_str());
        if (!callee.is(Kind::Method)) return callee.object()->call(arguments);
        if (callee.name() != "namespace") return call_method(callee.items()[0], callee.name(), arguments);
        const Value initial = call_method(Value::none(), "dict", arguments);
        Budget::hold(2 * sizeof(Namespace));
        const auto made = namespaces_.emplace_back(std::make_shared<Namespace>());
        for (size_t i = 0; i < initial.keys().size(); i++) {
            Budget::spend_bytes(initial.keys()[i].text().size());
            set_attribute(*made, initial.keys()[i].bytes(), initial.items()[i]);
        }
        return Value::object(made);
    }

    std::vector<std::shared_ptr<Namespace>> namespaces_;
    const Text* growing_ = nullptr;  // the innermost capture's output
    int depth_ = 0, line_ = 1;
};

}  // namespace

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
    if (source.size() > kMaxSourceBytes) fail("%s is over the limit of 1 MiB for a template", name_.c_str());
    if (valid_utf8_length(source) != source.size()) fail("%s is not UTF-8", name_.c_str());
    const auto syntax = std::make_shared<Syntax>();
    try {
        parse(tokenize(source), *syntax);
    } catch (const Error& error) {
        fail("%s, %s", name_.c_str(), error.what());
    }
    syntax_ = syntax;
}

Text Template::render(const std::vector<Variable>& variables, const Limits& limits) const {
    const Budget budget(limits);
    Renderer renderer;
    try {
        return renderer.run(*syntax_->root, variables);
    } catch (const Error& error) {
        fail("%s, line %d: %s", name_.c_str(), renderer.line(), error.what());
    }
}

}  // namespace llmc::jinja
