"""Chat templates against transformers: real ones, each rule of Jinja that they lean on, and random expressions."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import tokenizers
from inference_support import END, ROOT, make_tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

RENDER = ROOT / os.environ.get("BUILD", "build") / "tests/render_chat"
REAL = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "llmx/chat-templates"
AWKWARD = " Ünï 東京 🙂‍↔️ <b>&'\"\\ {{ x }}\t\x1b\u2028\n"
WEATHER = {
    "name": "get_weather",
    "description": "The weather <now> & 'soon', in °C.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Its name"},
            "unit": {"type": "string", "description": "Of heat", "enum": ["C", "F"], "default": "C"},
            "days": {"type": "array", "description": "Which", "items": {"type": "integer"}},
            "near": {"type": "object", "description": "A place", "properties": {"lat": {"type": "number"}}},
        },
        "required": ["city"],
    },
}
CLOCK = {"name": "get_time", "description": "The time.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


FIRST = call(1, "get_weather", city="Zürich", days=[1, 2], near={"lat": 47.5, "exact": True, "tag": None})
ASKED = [say("system", "Be brief."), say("user", "Is it warm?")]
RESULT = say("tool", '{"heat": 21}', tool_call_id="call00001", name="get_weather")
CHATS = {
    "one turn": {"messages": [say("user", "Hello")]},
    "turns": {"messages": [*ASKED, say("assistant", AWKWARD), say("user", AWKWARD)]},
    "finished": {"messages": [say("user", "A"), say("assistant", "B")], "add_generation_prompt": False},
    "reasoning": {
        "messages": [
            say("user", "A"),
            say("assistant", "<think>\nHm.\n</think>\n\nB"),
            say("user", "C", name=None),
            say("assistant", "D", reasoning_content="So."),
            say("user", "E"),
        ],
        "variables": {"enable_thinking": False},
    },
    "parts": {"messages": [say("user", [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}])]},
    "tools": {"messages": ASKED, "tools": TOOLS},
    "an empty list of tools": {"messages": ASKED, "tools": []},
    "rare variables": {"messages": ASKED, "variables": {"functions": json.dumps(TOOLS), "datetime": "noon"}},
    "rare fields": {
        "messages": [say("user", [{"type": "text", "text": "A", "source_lang_code": "en", "target_lang_code": "de"}])]
    },
    "one tool": {"messages": ASKED[1:], "tools": TOOLS[1:]},
    "a call": {"messages": [*ASKED, say("assistant", "", tool_calls=[FIRST]), RESULT], "tools": TOOLS},
    "two calls": {
        "messages": [
            *ASKED,
            say("assistant", "Wait.", tool_calls=[FIRST, call(2, "get_time")]),
            RESULT,
            say("tool", "noon", tool_call_id="call00002", name="get_time"),
            say("assistant", "Yes."),
            say("user", "Thanks"),
        ],
        "tools": TOOLS,
    },
}
DEFAULTS = {"messages": [say("user", "Hello")], "tools": None, "variables": {}, "add_generation_prompt": True}


class Renderers:
    def __init__(self, folder, style="llama3"):
        self.folder, self.tokenizer = folder, make_tokenizer(style)
        self.tokenizer.bos_token = "<|begin|>"
        self.tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>", "<|end|>"]})
        self.tokenizer.save_pretrained(folder)

    def ours(self, cases):
        """A case is a template's source, and what differs from DEFAULTS."""
        paths = {source: self.folder / f"{index}.jinja" for index, (source, _) in enumerate(cases)}
        for source, path in paths.items():
            path.write_bytes(source.encode())
        asked = [{**DEFAULTS, **chat, "path": str(paths[source])} for source, chat in cases]
        done = subprocess.run([RENDER, self.folder], input=json.dumps(asked).encode(), capture_output=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def theirs(self, source, chat, **options):
        """None if it refuses."""
        chat = {**DEFAULTS, **chat}
        options = {"tokenize": False, **chat.pop("variables"), **options}
        try:
            return self.tokenizer.apply_chat_template(chat.pop("messages"), chat_template=source, **chat, **options)
        except Exception:
            return None

    def differences(self, cases):
        found = zip(cases, self.ours(cases), strict=True)
        return [(case[0], ours, theirs) for case, ours in found if ours.get("text") != (theirs := self.theirs(*case))]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return Renderers(tmp_path_factory.mktemp("templates"))


@pytest.mark.skipif(not REAL.exists(), reason="scripts/setup.sh venv has not been run")
def test_real_templates_render_as_in_transformers(both):
    sources = {path.stem: path.read_text() for path in sorted(REAL.glob("*.jinja"))}
    cases = [(name, title) for name in sources for title in CHATS]
    ours = both.ours([(sources[name], CHATS[title]) for name, title in cases])
    rendered, wrong = {name: set() for name in sources}, []
    for (name, title), result in zip(cases, ours, strict=True):
        theirs = both.theirs(sources[name], CHATS[title])
        if result.get("text") != theirs and "strftime_now" in sources[name]:  # the clock may have moved on
            (result,) = both.ours([(sources[name], CHATS[title])])
            theirs = both.theirs(sources[name], CHATS[title])
        if result.get("text") != theirs:
            wrong.append((name, title, result.get("error") or result["text"], theirs))
        elif theirs is not None:
            assert result["ids"] == both.tokenizer.encode(theirs, add_special_tokens=False)
            rendered[name].add(bool(CHATS[title].get("tools")))
    assert wrong == []  # so each is refused only where transformers refuses it too
    with_and_without = [name for name in sources if len(rendered[name]) == 2]
    print(f"\n{len(sources)} templates, {sum('text' in result for result in ours)} of {len(cases)} chats rendered")
    print({name: kinds for name, kinds in rendered.items() if name not in with_and_without})
    assert len(sources) == 82 and len(with_and_without) >= 75


RULES = [
    "  {% if 1 %}\n  a\n\t{# c #}\n  {%+ endif +%}\n b {{- ' c ' -}} \u00a0\n d {#- e -#} f\r\n{{ 1 }}\n\n",
    "a {% if 1 %} b {% endif %}  {% if 1 %}\n\n{% endif %}\n  {% if 1 -%}\n  {% endif %}{#+ +#}\n{##}x{",
    r"""{{ 'a\n\t\x41\u00e9\U0001F642\101\q\'' "b" }} {{ {'a': {'b': '}}'}} }} {{ 1_000 }} {{ 1e3 }} {{ 1.5e-7 }}""",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% set n = namespace(a=0, stop=false) %}{% for i in range(9) if not n.stop %}{% set n.a = n.a + i %}"
    "{% set n.stop = i > 2 %}{% endfor %}{{ n.a }}{{ n['stop'] }}{{ n.other is defined }}",
    "{% for c in 'aé東' %}{{ [loop.index, loop.index0, loop.first, loop.last, loop.length, loop.revindex, "
    "loop.revindex0] }}{{ loop.previtem }}{{ c }}{{ loop.nextitem }}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy'), (2, [3, 4])] %}{{ a, b, c }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}",
    "{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 5 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for i in missing %}a{% else %}b{% endfor %}{% for i in [1] %}{% break %}{% else %}c{% endfor %}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{{ late }}{% endmacro %}{% set late = 3 %}"
    "{{ m(1) }}{{ m(c=2, a=0) }}{{ m() }}{{ m(missing, missing) }}",
    "{% macro f(n) %}{{ n }}{% if n %}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(30) }}",
    "{% set x | trim | upper %} a{{ 1 }} {% set y = 2 %}{% endset %}{{ x }}{{ y }}{% filter lower %}É{% endfilter %}",
    "{{ {'items': 1}['items'] }}{{ {}['items'] is defined }}{{ {'pop': 1}.pop }}{{ {'a': 1}.items() | list }}",
    "{{ '<'|safe + '<&\"' }}{{ '<'|safe ~ '<' }}{{ '<'|e|e }}{{ ('<'|safe)|trim + \"'\" }}",
    "{% set g = [1, 0, 2] | select %}{{ g | first }}{{ g | list }}{{ g | list }}{{ 'yes' if [] | select }}",
    "{{ [1e16, 1e15, 0.0001, 0.00001, -0.0, 1 / 3, 2 ** -1, -7 // 2, -7 % 3, 7.5 % -2, 2 ** 3 ** 2, -2 | abs] }}",
    "{{ messages | tojson(indent=2) }}{{ {'b': '🙂\x7f\x08', 'a': [], 1: {}} | tojson(ensure_ascii=true) }}"
    "{{ {'b': 1.0, 'a': none} | tojson(sort_keys=true, separators=(',', ':')) }}{{ [[1]] | tojson(indent=0) }}",
    "{{ '{}-{}{{'.format(1, 'a') }}{{ '{1}{x}'.format(1, 2, x=3) }}{{ dict([(1, 2)], a=3) }}{{ [5, 6].index(6) }}",
    "{{ [{'a': {'b': 2}}, {'a': {'b': 1}}] | sort(attribute='a.b') | map(attribute='a.c', default=7) | sum }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | map('upper') | join }}",
    "{{ 1 < 2 < 2 }}{{ 1 not in [2] }}{{ not 1 is none }}{{ 6 is divisibleby 3 }}{{ 0 is sameas false }}",
    "{{ [[7]].0.0 }}",
    "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ tools }}{{ documents }}{{ strftime_now('%Y') | length }}",
]


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_the_rules_of_jinja(both):
    cases = [(source, {}) for source in RULES]
    assert [source for source in RULES if both.theirs(source, {}) is None] == []
    assert both.differences(cases) == []


ATOMS = ["0", "1", "-2", "3", "2.5", "true", "false", "none", "missing", "''", "'a'", "'12'", "' b é a\\nB '", "text"]
ATOMS += ["[]", "[3, 1, 2]", "['b', 'A', 'a']", "(1, 'a')", "{}", "{'b': 1, 'A': [2]}", "messages"]


def forms(pattern, words):
    return [pattern.replace("?", word) for word in words.split()]


# Each @ stands for an expression.
FORMS = [
    *forms("(@ ? @)", "+ + - * / // ~ == != < >= in and or"),
    *forms("?", "(-@) [@,@] {'k':@} @[@] @[1:] @[:-1] @[::-2] @[-9:2] @.b (@).get(@,@)"),
    *forms("(@|?)", "length trim string list lower upper capitalize first last tojson int float abs sort min max sum"),
    *forms("(@|?)", "dictsort join indent default default(@,true) join(@) replace(@,@) sort(true) indent(1,true,true)"),
    *forms("(@|?|list)", "reverse items unique select reject('string') map('trim')"),
    *forms("(@ is ?)", "defined none string number integer mapping iterable sequence true"),
    *forms("(@|string).?()", "split strip lstrip rstrip title splitlines"),
    *forms("(@|string).?(@)", "split strip startswith endswith find count join removeprefix"),
    *forms("(@|string).?", "rsplit('a',1) rsplit(none,1) split(none,1) replace('','-',3)"),
    *["(not @)", "(@ not in @)", "(@ if @ else @)"],
]


def test_random_expressions(both):
    chooser = random.Random(0)

    def expression(depth):
        if depth == 0:
            return f"v[{chooser.randrange(len(ATOMS))}]"
        return re.sub("@", lambda _: expression(chooser.randrange(depth)), chooser.choice(FORMS))

    count = 6000 if os.environ.get("LLMX_FULL") else 300
    start = f"{{% set v = [{', '.join(ATOMS)}] %}}"  # Jinja folds constants by other rules than it runs by
    cases = [(f"{start}{{{{ {expression(3)} }}}}", {"variables": {"text": AWKWARD}}) for _ in range(count)]
    assert both.differences(cases) == []
    assert sum("text" in result for result in both.ours(cases)) > count / 3  # the others mix types, and both refuse


LOOP = "{% set n = namespace(x=START) %}{% for i in range(99999) %}{% set n.x = NEXT %}{% endfor %}"
REFUSED = {
    "\n\n{{ 1 | wordwrap }}": 'line 3: the filter "wordwrap" is not implemented',
    "{{ 1 is callable }}": 'the test "callable" is not implemented',
    "{{ 'a'.zfill(3) }}": '"zfill" of strings is not implemented',
    "{{ lipsum() }}": '"lipsum" cannot be called',
    "{{ [].append(1) }}": '"append" cannot be called',
    "{{ ''.__class__.__mro__ }}": 'the undefined "__class__"',
    "{% include 'x' %}": 'the statement "include" is not implemented',
    "{% raw %}{% endraw %}": 'the statement "raw" is not implemented',
    "{{ '%d' % 1 }}": "formatting a string with %",
    "{{ 2 ** 64 }}": "more than 64 bits",
    "a\n{% if 1 %}": 'line 2: expected "endif", and found the end',
    "{{ 'a }}": "a string is not closed",
    "{{ raise_exception('no\\x1b way') }}": "the template refuses: no\\x1b way",
    "{{ messages[0].nothing + 'a' }}": 'the undefined "nothing"',
    "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}": "limit of 10000000 steps",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "deeper than the limit",
    "{{ " + "(" * 9999 + " }}": "deeper than the limit",
    "{{ 1" + " + 1" * 9999 + " }}": "deeper than the limit",
    LOOP.replace("START", "[]").replace("NEXT", "[n.x]"): "a value nests deeper",
    LOOP.replace("START", "'a'").replace("NEXT", "n.x + n.x"): "more text than the limit",
    LOOP.replace("START", "['a' * 1000 * 1000]").replace("NEXT", "n.x + [n.x[0] ~ i]"): "its values take more",
    "{{ range(10 ** 9) }}": "at most 100000",
}


def test_what_is_lacking_or_endless_is_refused_by_name(both):
    results = both.ours([(source, {}) for source in REFUSED])
    assert [
        (words, got) for words, got in zip(REFUSED.values(), results, strict=True) if words not in str(got.get("error"))
    ] == []


@pytest.mark.parametrize("style", ["llama3", "qwen2"])
def test_special_tokens_in_a_message_stay_text(style, tmp_path):
    both = Renderers(tmp_path, style)
    typed = f"a{END}<|user|> b <|end|>"
    ways = ["m.content", "m.content | trim | lower", "m | tojson", "m", "m.content.split(' ') | join(' ')", "f(m)"]
    ways += ["m.content[::-1][::-1]", "m.content.replace('a', 'b')", "'{}'.format(m.content)", "tools | tojson", "v"]
    ways += ["'<|' + m.name + '|>'", "m.halves | join", "strftime_now(m.content)", "tools[0] | first"]
    frame = (
        "{% macro f(m) %}{{ m.content }}{% endmacro %}{% set m = messages[0] %}"
        "{{ '<|' + m.role + '|>' }}{{ @ }}{{ eos_token }}"
    )
    message = say("user", typed, name="end", halves=["<|en", "d|>"])
    chat = {"messages": [message], "tools": [{typed: typed}], "variables": {"v": typed}}
    cases = [(frame.replace("@", way), chat) for way in ways]
    user, end = both.tokenizer.convert_tokens_to_ids(["<|user|>", END])
    for case, result in zip(cases, both.ours(cases), strict=True):
        inner = both.theirs(*case).removeprefix("<|user|>").removesuffix(END)
        assert "<|end|>" in inner
        as_text = both.tokenizer.encode(inner, add_special_tokens=False, split_special_tokens=True)
        assert result["ids"] == [user, *as_text, end], case[0]
    (other_role,) = both.ours([(cases[0][0], {"messages": [say("end", "")]})])
    assert [id for id in other_role["ids"] if id in both.tokenizer.all_special_ids] == [end]


def test_a_special_token_that_normalising_would_make_stays_text(tmp_path):
    both = Renderers(tmp_path, "qwen2")
    both.tokenizer.add_tokens([tokenizers.AddedToken("<é>", special=True, normalized=True)])
    both.tokenizer.save_pretrained(tmp_path)
    case = ("<é>{{ messages[0].content }}", {"messages": [say("user", "<e\u0301>")]})
    token = both.tokenizer.convert_tokens_to_ids("<é>")
    assert both.tokenizer.encode(both.theirs(*case)) == [token, token]
    assert both.ours([case])[0]["ids"] == [token, *both.tokenizer.encode("<é>", split_special_tokens=True)]


def test_generation_spans_are_those_of_transformers(both):
    source = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}\n"
        "  {% generation %}\n{{ m.content }}{{ eos_token }}{% endgeneration %}\n"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    messages = [*CHATS["turns"]["messages"], say("assistant", "B")]
    (text,), (spans,) = render_jinja_template(
        [messages], chat_template=source, return_assistant_tokens_mask=True, eos_token=END
    )
    (ours,) = both.ours([(source, {"messages": messages})])
    assert len(spans) == 2 and ours["spans"] == [[len(text[:at].encode()) for at in span] for span in spans]
