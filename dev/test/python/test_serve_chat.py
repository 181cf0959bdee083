"""/v1/chat/completions and what comes with it, through OpenAI's client, LangChain, a metrics parser and a browser."""

import contextlib
import http.client
import json

import pytest
import torch
from browser import BROWSER, Browser
from chat_support import make_chat_folder, make_reciter, say
from inference_support import END, edit_json, llmx, load_theirs, make_folder, refusal
from prometheus_client.parser import text_string_to_metric_families
from serve_support import Server, needs_server, openai

pytestmark = needs_server
CHAT = "/v1/chat/completions"
MESSAGES = [say("system", "Be brief."), say("user", "The café?"), say("assistant", "Open."), say("user", "When? 🚀")]
HOSTILE = "<img src=x onerror=\"document.title='taken'\"></div><script>alert(1)</script> &amp; **bold**"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "time")]

# The reciter answers the prompt's last token. After a tool's result, that tells whether the call came back in shape.
RECITER = """{# It teaches calls as FORM #}{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}
{%- set last = messages[-1] %}
{%- if last.role == 'system' %}{{ raise_exception('the system cannot have the last word') }}
{%- elif last.role == 'tool' %}{% set call = messages[1].tool_calls[0] %}
    {{- '[thanks]' if call.function.arguments.city == 'Zürich' and call.id == messages[2].tool_call_id }}
{%- else %}{{ last.content }}{{ '[again]' if 'count' in last.content and messages | length > 1 }}{% endif %}"""
QWEN_FORM, LLAMA_FORM = '<tool_call>{"name": ..., "arguments": ...}', '{"name": ..., "parameters": ...}'
QWEN_SCRIPT = [
    "[qwen]",
    "Wait.\n<tool_",
    'call>\n{"name": "weather", ',
    '"arguments": {"city": "Zürich"}}\n</tool_call>',
]
QWEN_SCRIPT += ['\n<tool_call>{"name": "time"}</tool_call>']
SCRIPTS = [
    ["[think]", "<think>\nHm", "m.\n</thi", "nk>\n\n", "Yes."],
    ["[open]<think>", "Well.</think>", "No."],
    QWEN_SCRIPT,
    ["[llama]", '<|python_tag|>{"name": "weather"', ', "parameters": {"city": "Zürich"}}'],
    ['"arguments":', ' {"city": "Bern"}}\n</tool_call>'],
    ['"parameters":', ' {"city": "Chur"}}'],
    ['{"name":', ' "time"}</tool_call>'],
    ["[thanks]", "It is ", "warm."],
    ["[hostile]", "<think><b>so</b></think>", HOSTILE],
    ["[count]", "First."],
    ["[again]", "Later."],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(model, tmp_path_factory.mktemp("server") / "log", "--batch", 4) as running:
        yield running


@pytest.fixture(scope="module")
def reciting_model(tmp_path_factory):
    return make_reciter(tmp_path_factory.mktemp("reciter"), RECITER.replace("FORM", QWEN_FORM), SCRIPTS)


@pytest.fixture(scope="module")
def reciter(reciting_model, tmp_path_factory):
    with Server(reciting_model, tmp_path_factory.mktemp("server") / "log", "--batch", 2) as running:
        yield running


def both_ways(server, messages, **options):
    """The whole answer, after checking that the client's own merging of the stream gives the same."""
    completions = server.client().chat.completions
    messages = [say("user", messages)] if isinstance(messages, str) else messages
    options = {"model": "own/tiny", "messages": messages, "seed": 1, **options}
    whole = completions.create(**options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    chunks = list(completions.create(**options, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"} and whole.object == "chat.completion"
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices == []
    counts = chunks[-1].usage.model_dump(exclude={"prompt_tokens_details"})
    assert counts == whole.usage.model_dump(exclude={"prompt_tokens_details"})
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 32 * 32
    merged = state.current_completion_snapshot.choices
    assert [gist(choice) for choice in merged] == [gist(choice) for choice in whole.choices]
    assert [choice.logprobs for choice in merged] == [choice.logprobs for choice in whole.choices]
    return whole


def gist(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content or "", calls, choice.finish_reason


def recited(server, messages, **options):
    return gist(both_ways(server, messages, **options).choices[0])


@torch.no_grad()
def test_an_answer_has_transformers_tokens_and_log_probabilities(server, model):
    theirs, tokenizer = load_theirs(model)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False, opening="So")
    extra = {"chat_template_kwargs": {"opening": "So"}}
    options = {"temperature": 0, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3, "extra_body": extra}
    answer = both_ways(server, MESSAGES, **options)
    (choice,), start = answer.choices, len(ids)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, choice.finish_reason) == (start, 12, "length")
    for entry in choice.logprobs.content:
        top = theirs(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(3)
        ids.append(top.indices[0].item())
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(top.values.tolist(), abs=1e-4)
        assert (entry.logprob, entry.bytes) == (entry.top_logprobs[0].logprob, entry.top_logprobs[0].bytes)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(errors="replace")
    assert len(ids) == start + 12 and choice.message.content == spelled == tokenizer.decode(ids[start:])


def test_it_draws_what_llmx_chat_does_up_to_the_end_of_the_context(server, model):
    flags = ["--messages", "-", "--temperature", 1, "--top-k", 0, "--seed", 1, "-n", 9]
    expected = llmx("chat", "-m", model, *flags, input=json.dumps(MESSAGES).encode()).stdout
    in_parts = [say("developer", [{"type": "text", "text": "Be brief."}], name=None), *MESSAGES[1:]]
    first, second = both_ways(server, in_parts, max_tokens=9, n=2).choices
    assert first.message.content + "\n" == expected and second.message.content != first.message.content
    assert both_ways(server, MESSAGES, extra_body={"ignore_eos": True}).usage.total_tokens == 256
    plain, typed = (both_ways(server, text, max_tokens=0).usage.prompt_tokens for text in ("", END))
    assert typed > plain + 1


def test_reasoning_is_kept_apart(reciter):
    assert recited(reciter, "[think]") == ("Hmm.", "Yes.", [], "stop")
    assert recited(reciter, "[think]", max_tokens=1) == ("Hm", "", [], "length")
    assert recited(reciter, "[open]<think>") == (None, "Well.</think>No.", [], "stop")  # the user typed that


def test_calls_of_tools_go_out_and_come_back(reciter):
    weather = ("weather", {"city": "Zürich"})
    assert recited(reciter, "[qwen]", tools=TOOLS) == (None, "Wait.", [weather, ("time", {})], "tool_calls")
    assert recited(reciter, "[qwen]", tools=TOOLS, parallel_tool_calls=False)[2] == [weather]
    assert recited(reciter, "[qwen]", tools=TOOLS, max_tokens=2)[1:] == ("".join(QWEN_SCRIPT[1:3]), [], "length")
    assert recited(reciter, "[qwen]", tools=TOOLS, tool_choice="none")[1:] == ("".join(QWEN_SCRIPT[1:]), [], "stop")
    (choice,) = both_ways(reciter, "[llama]", tools=TOOLS).choices
    assert gist(choice) == (None, "", [weather], "tool_calls") and choice.message.content is None
    result = say("tool", "21", tool_call_id=choice.message.tool_calls[0].id)
    assert recited(reciter, [say("user", "[llama]"), choice.message, result], tools=TOOLS)[1] == "It is warm."


def test_a_tool_choice_starts_the_call(reciter, reciting_model, tmp_path):
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    assert recited(reciter, "[think]", **named) == (None, "", [("weather", {"city": "Bern"})], "tool_calls")
    assert recited(reciter, "[think]", tools=TOOLS, tool_choice="required")[2] == [("time", {})]
    (tmp_path / "llama.jinja").write_text(RECITER.replace("FORM", LLAMA_FORM) + "{{ '[open]<think>' if thinks }}")
    with Server(reciting_model, tmp_path / "log", "--batch", 1, "--chat-template", tmp_path / "llama.jinja") as llama:
        thinks = {"extra_body": {"chat_template_kwargs": {"thinks": True}}}
        assert recited(llama, "A", **thinks) == ("Well.", "No.", [], "stop")
        assert recited(llama, "A", **named, **thinks) == (None, "", [("weather", {"city": "Chur"})], "tool_calls")


def test_langchain_works_with_its_defaults(reciter, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return "21"

    chat = ChatOpenAI(model="own/tiny", base_url=f"http://127.0.0.1:{reciter.port}/v1", api_key="none")
    reply = chat.invoke("[thanks]")
    assert (reply.content, reply.usage_metadata["output_tokens"]) == ("It is warm.", 3)
    assert [chunk.content for chunk in chat.stream("[thanks]") if chunk.content] == ["It is ", "warm."]
    assert chat.bind(max_tokens=1).invoke("[thanks]").response_metadata["finish_reason"] == "length"
    agent, question = chat.bind_tools([weather]), HumanMessage("[llama]")
    first, *rest = agent.stream([question])
    for asked in (agent.invoke([question]), sum(rest, first)):
        (call,) = asked.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Zürich"})
        assert agent.invoke([question, asked, weather.invoke(call)]).content == "It is warm."
    structured = chat.with_structured_output({"title": "place", **SCHEMA}, method="function_calling")
    assert structured.invoke("Where?") == {"city": "Bern"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": None}, "messages", "has no messages"),
        ({"messages": [say("user", [{"type": "image_url"}])]}, "messages", "messages[0].content[0].type"),
        ({"messages": [say("user", "A " * 300)]}, "messages", "no room in the context of 256"),
        ({"max_completion_tokens": 250}, "max_tokens", "context of 256"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs", "0 to 20"),
        ({"response_format": {"type": "json_object"}}, "response_format", "does not implement"),
        ({"tools": [{"type": "function"}]}, "tools", 'has no "function"'),
        ({"tool_choice": "required"}, "tool_choice", "needs some tools"),
        ({"tool_choice": "always"}, "tool_choice", "expected auto"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, "tool_choice", "not among the tools"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice", "cannot be enforced"),
    ],
)
def test_bad_requests_are_refused_by_name(server, fields, param, words):
    status, answer = server.ask({"messages": MESSAGES, **fields}, path=CHAT)
    assert (status, answer["error"]["param"]) == (400, param) and words in answer["error"]["message"]


def test_a_template_that_refuses_or_is_broken_leaves_it_serving(reciter, tmp_path):
    status, answer = reciter.ask({"messages": [say("system", "A")]}, path=CHAT)
    assert status == 400 and "cannot have the last word" in answer["error"]["message"]
    folder = make_folder(tmp_path / "model", "gpt2")
    edit_json(folder / "tokenizer_config.json", chat_template="{% include 'other' %}")
    with Server(folder, tmp_path / "log", "--batch", 1) as server:
        status, answer = server.ask({"messages": MESSAGES}, path=CHAT)
        assert status == 400 and '"include" is not implemented' in answer["error"]["message"]
        assert server.ask({"prompt": "A"})[0] == 200


def test_unknown_fields_are_ignored_and_logged(server):
    assert server.ask({"messages": MESSAGES, "max_tokens": 1, "store": True, "\x1b[31m": 1}, path=CHAT)[0] == 200
    assert server.ask({"prompt": "A", "mirostat": 2, "unset": None})[0] == 200
    log = server.log.read_text()
    assert 'unknown fields "store", ' in log and 'unknown fields "mirostat"\n' in log and "\x1b" not in log


def test_metrics_count_what_happened(server):
    def read():
        families = text_string_to_metric_families(server.ask(path="/metrics")[1].decode())
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    before = read()
    usage = server.ask({"messages": MESSAGES, "max_tokens": 5, "ignore_eos": True}, path=CHAT)[1]["usage"]
    server.ask({"n": 0})
    with server.paused():
        server.send({"prompt": "A", "max_tokens": 250, "ignore_eos": True, "n": 100}).close()
    server.ask(path="/health")
    after = read()
    grown = {name: value - before[name] for name, value in after.items()}
    assert [grown["llmx_requests_total", how] for how in ("answered", "refused", "abandoned", "failed")] == [1, 1, 1, 0]
    assert grown["llmx_request_duration_seconds_count",] == grown["llmx_request_duration_seconds_bucket", "+Inf"] == 1
    assert (after["llmx_slots",], after["llmx_running",], after["llmx_waiting",]) == (4, 0, 0)
    server.ask({"messages": MESSAGES, "max_tokens": 5, "ignore_eos": True}, path=CHAT)
    grown = {name: value - after[name] for name, value in read().items()}
    assert (grown["llmx_generated_tokens_total",], grown["llmx_time_to_first_token_seconds_count",]) == (5, 1)
    cached, read_anew = divmod(usage["prompt_tokens"] - 1, 32)  # the last goes in with the first step
    assert (grown["llmx_cached_tokens_total",], grown["llmx_prefill_tokens_total",]) == (32 * cached, read_anew)
    assert after["llmx_pages_in_use",] == 0 < cached <= after["llmx_pages_cached",] <= after["llmx_pages",]


def test_only_named_origins_get_cors(model, tmp_path):
    def ask(method, origin, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
            connection.request(method, "/v1/models", headers={"Origin": origin, **headers})
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    app = "https://app.example"
    assert "expected one origin" in refusal("serve", "-m", model, "--port", 0, "--allow-origin", "*")
    with Server(model, tmp_path / "log", "--batch", 1, "--allow-origin", "HTTPS://app.example:443/") as server:
        assert (ask("GET", app), ask("OPTIONS", app)) == ((200, app), (204, app))
        assert ask("GET", app + ".other") == ask("OPTIONS", "http://app.example") == (403, None)
        assert ask("GET", "http://localhost:3000") == (200, None)
        assert ask("GET", app, Host="app.example")[0] == server.ask(path="/", Host="app.example")[0] == 403


@pytest.mark.skipif(not BROWSER, reason="neither Chromium nor Chrome is installed")
def test_a_browser_chats_on_the_page_and_across_origins(reciting_model, reciter, tmp_path):
    def texts(selector):
        return page.value(f"[...document.querySelectorAll('{selector}')].map(element => element.textContent)")

    def send(text, replies):
        page.type("message", text)
        page.wait_for(f"document.querySelectorAll('.content').length == {replies} && !running")

    other = f"http://127.0.0.1:{reciter.port}"
    flags = ["--batch", 1, "--api-key", "sesame", "--allow-origin", other]
    with Server(reciting_model, tmp_path / "log", *flags) as server, Browser(tmp_path / "browser") as page:
        assert server.ask(path="/metrics")[0] == 401
        page.open(f"http://127.0.0.1:{server.port}/")
        page.wait_for("!byId('key').hidden")
        send("[count]", 0)
        assert "Bearer KEY" in texts("#problem")[0] and page.value("byId('message').value") == "[count]"
        page.type("key", "sesame")
        page.wait_for("document.title == 'own/tiny'")
        send("", 1)
        send(HOSTILE + "[hostile]", 2)
        send("[count]", 3)
        assert texts(".content") == ["First.", HOSTILE, "Later."] and texts(".user")[1] == HOSTILE + "[hostile]"
        assert texts("main details:not([hidden])") == ["Reasoning<b>so</b>"]
        assert texts("main img, main script, main b") == [] and page.value("document.title") == "own/tiny"
        page.value("byId('clear').click()")
        send("[count]", 1)
        assert texts(".content") == ["First."]

        # /health is a document of the other origin, and has no policy that keeps it from sending.
        options = {"method": "POST", "headers": {"Authorization": "Bearer sesame", "X-Own": "1"}}
        options["body"] = json.dumps({"messages": [say("user", "[count]")]})
        fetch = f"fetch('http://127.0.0.1:{server.port}{CHAT}', {json.dumps(options)})"
        fetch += ".then(r => r.json()).then(r => r.choices[0].message.content, error => error.name)"
        page.open(f"{other}/health")
        assert page.value(fetch) == "First."
        page.open(f"http://localhost:{reciter.port}/health")
        assert page.value(fetch) == "TypeError"
