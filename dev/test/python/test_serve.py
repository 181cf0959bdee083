"""llmx serve, through OpenAI's own client and through bare HTTP, against transformers and llmx generate."""

import contextlib
import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from inference_support import PROMPTS, edit_json, generate_rows, load_theirs, make_folder, refusal
from serve_support import Server, answer_of, needs_server, openai

pytestmark = [
    needs_server,
    pytest.mark.filterwarnings("ignore:deprecated"),  # what the client calls the completions API
]
LONG = {"prompt": "A", "max_tokens": 250, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("model"), "llama3")


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(model, tmp_path_factory.mktemp("server") / "log", "--batch", 8) as running:
        yield running


@pytest.fixture(scope="module")
def complete(server):
    client = server.client()
    return lambda **options: client.completions.create(model="own/tiny", **options)


def test_it_lists_its_model_on_loopback(server):
    assert server.host == "127.0.0.1"
    client = server.client()
    assert [entry.id for entry in client.models.list()] == ["own/tiny"]
    assert client.models.retrieve("own/tiny").id == "own/tiny"
    with pytest.raises(openai.NotFoundError, match="own/tiny"):
        client.completions.create(model="other", prompt="A")


def test_concurrent_requests_get_what_each_gets_alone(model, complete):
    chooser = random.Random(0)
    rows = [
        {"prompt": chooser.choice(PROMPTS[:18]), "max_tokens": chooser.randint(1, 60), "temperature": i % 2, "seed": i}
        for i in range(32)
    ]
    alone = generate_rows(model, rows, "--batch", 1)
    with ThreadPoolExecutor(len(rows)) as pool:
        answers = list(pool.map(lambda row: complete(**row), rows))
    assert len({row["completion"] for row in alone}) > 16
    for answer, row in zip(answers, alone, strict=True):
        assert answer.choices[0].text == row["completion"]
        assert answer.choices[0].finish_reason == ("length" if row["finish"] == "max_tokens" else "stop")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(row["prompt_ids"]), len(row["ids"]))


def test_a_stream_adds_up_to_the_whole_answer(complete):
    options = {"prompt": PROMPTS[5:8], "n": 2, "seed": 3, "max_tokens": 30, "echo": True, "logprobs": 1}
    whole = complete(**options)
    *chunks, last = complete(**options, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage and not last.choices
    assert len({choice.text for choice in whole.choices}) == 6
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert choice.text.startswith(options["prompt"][choice.index // 2])
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            assert [x for piece in pieces for x in getattr(piece.logprobs, field)] == getattr(choice.logprobs, field)


@torch.no_grad()
def test_logprobs_are_those_of_transformers(model, complete):
    theirs, tokenizer = load_theirs(model)
    prompt = "The café sells 🙂 cakes"
    (row,) = generate_rows(model, [{"prompt": prompt, "temperature": 0, "max_tokens": 12}], "--ignore-eot")
    ids = tokenizer(prompt).input_ids + row["ids"]
    expected = theirs(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    for given, new in ((prompt, 12), (ids, 0)):
        options = {"temperature": 0, "echo": True, "logprobs": 3, "extra_body": {"ignore_eos": True}}
        found = complete(prompt=given, max_tokens=new, **options).choices[0].logprobs
        assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
        for top, logprobs in zip(found.top_logprobs[1:], expected, strict=True):
            assert list(top.values())[:3] == pytest.approx(logprobs.topk(3).values.tolist(), abs=1e-4)

    found = complete(prompt=prompt, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs
    assert "bytes:\\x82" in found.tokens
    for token, offset in zip(found.tokens[1:], found.text_offset[1:], strict=True):
        assert token.startswith("bytes:") or prompt[offset:].startswith(token)


def test_a_drawn_end_of_text_is_scored_too(model, tmp_path):
    """lm-evaluation-harness drops the last entry unseen, as that of the one token that it asked for."""
    options = {"temperature": 0, "echo": True, "logprobs": 1, "max_tokens": 1}
    (row,) = generate_rows(model, [{"prompt": "The", "temperature": 0, "max_tokens": 1}])
    options["prompt"] = row["prompt_ids"]
    ending = shutil.copytree(model, tmp_path / "ending")
    edit_json(ending / "generation_config.json", eos_token_id=row["ids"])
    with Server(ending, tmp_path / "log") as server:
        stopped, going_on = (server.ask({**options, "ignore_eos": ignore})[1] for ignore in (False, True))
    assert [answer["choices"][0]["finish_reason"] for answer in (stopped, going_on)] == ["stop", "length"]
    assert stopped["choices"][0]["text"] == going_on["choices"][0]["text"].removesuffix(row["completion"])
    assert stopped["choices"][0]["logprobs"] == going_on["choices"][0]["logprobs"]
    assert len(stopped["choices"][0]["logprobs"]["tokens"]) == stopped["usage"]["total_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_answer_takes_little_memory_and_shuts_nobody_out(model, tmp_path, stream):
    large = {"prompt": [5] * 254, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 2, "stream": stream}
    with Server(model, tmp_path / "log") as server:
        server.limit_growth(12 << 20)
        with contextlib.closing(server.send(large)) as connection:
            response = connection.getresponse()
            assert server.ask({"prompt": "A"})[0] == 200  # while the large one is not being read
            assert "254 + " not in server.log.read_text()
            body = response.read()
    assert response.status == 200 and len(body) > 12 << 20
    assert body.count(b'"finish_reason":"') == 128
    assert body.endswith(b"[DONE]\n\n") if stream else len(json.loads(body)["choices"]) == 128


def test_the_context_is_the_models_as_far_as_memory_goes(model, tmp_path):
    def context():
        return server.ask(path="/v1/models")[1]["data"][0]["max_model_len"]

    roomy = shutil.copytree(model, tmp_path / "roomy")
    edit_json(roomy / "config.json", max_position_embeddings=1 << 16)  # 32 MiB of cache for each slot
    with Server(roomy, tmp_path / "log", launcher=["prlimit", f"--as={600 << 20}"]) as server:
        assert (context(), server.ask(path="/health")[1]["slots"]) == (1 << 16, 32)
        assert server.ask({"n": 16})[0] == 200
        pages = int(re.search(rb"\nllmx_pages (\d+)", server.ask(path="/metrics")[1])[1])
        assert 2 < pages * 32 / context() < 16
        resident = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
        assert int(resident[1]) < 64 << 10  # KiB, and so less than that cache
    with Server(roomy, tmp_path / "log", "--cache-tokens", 90) as server:
        assert context() == 96 and "context of 65536 tokens does not fit" in server.log.read_text()
    assert "less than --context" in refusal("serve", "-m", roomy, "--port", 0, "--context", 99, "--cache-tokens", 90)


def test_a_small_cache_and_budget_change_no_answer(model, server, tmp_path):
    chooser = random.Random(1)
    stem = chooser.choices(range(300), k=100)
    bodies = [
        {**LONG, "prompt": stem + [i] * i, "max_tokens": 100, "seed": i, "n": 2, "logprobs": 1, "echo": i == 3}
        for i in range(8)
    ]
    with Server(model, tmp_path / "log", "--cache-tokens", 320, "--batch-tokens", 20) as small:
        with small.paused():
            sent = [small.send(body) for body in bodies]
        answers = [answer_of(connection)[1] for connection in sent]
        for connection in sent:
            connection.close()
        assert int(re.search(rb"\nllmx_preemptions_total (\d+)", small.ask(path="/metrics")[1])[1]) > 0
    assert [answer["choices"] for answer in answers] == [server.ask(body)[1]["choices"] for body in bodies]
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert cached == [0, 96, 96, 0, 96, 96, 96, 96]  # a prompt that is scored is computed in full


def test_a_request_that_runs_out_of_memory_fails_alone(model, tmp_path):
    with Server(model, tmp_path / "log") as server:
        expected = server.ask({**LONG, "seed": 1})[1]["choices"]
        server.limit_growth(12 << 20)
        with server.paused():
            other = server.send({**LONG, "seed": 1})
        status, answer = server.ask(b'{"prompt": [' + b"1," * 500_000 + b"1]}")
        assert status == 503 and "out of memory" in answer["error"]["message"]
        assert answer_of(other)[1]["choices"] == expected
        other.close()


def test_stops_and_seeds(complete):
    options = {"prompt": "A", "max_tokens": 60, "extra_body": {"ignore_eos": True}}
    text = complete(**options, seed=1).choices[0].text
    stop = re.findall(r"[a-z]{2}", text)[-1]
    (stopped,) = complete(**options, seed=1, stop=["never", stop]).choices
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert complete(**options).choices[0].text != complete(**options).choices[0].text
    assert complete(**options, top_p=0).choices[0].text == complete(**options, temperature=0).choices[0].text


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"prompt": "A", "max_tokens": 256}, 400, "context of 256"),
        ({"prompt": "A" * 300_000}, 400, "context of 256"),
        ({"prompt": [5, 342]}, 400, "prompt[1] is 342"),
        ({"prompt": []}, 400, "expected a text"),
        ({"prompt": ["A"] * 65, "n": 2}, 400, "the most is 128"),
        ({"max_tokens": -1}, 400, "max_tokens is -1"),
        ({"temperature": "hot"}, 400, "expected a number"),
        ({"logprobs": 21}, 400, "0 to 20"),
        ({"stop": list("abcdefghijklmnopq")}, 400, "at most 16"),
        ({"best_of": 3}, 400, "does not implement"),
        ({"frequency_penalty": 3}, 400, "expected -2 to 2"),
        ({"logit_bias": {"cat": 1}}, 400, "must be a token id"),
        ({"logit_bias": {"99999": 1}}, 400, "must be a token id"),
        ({"messages": []}, 400, "no such field"),
        (b'{"prompt": "A"', 400, "the request"),
        (b'{"prompt": "\xff"}', 400, "the request"),
        (b"[" * 5000, 400, "the request"),
        (b"[1]", 400, "expected an object"),
        (b" " * (2**20 + 1), 413, "the most is 1048576"),
        (None, 405, "takes POST"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, (dict, str, int)) else "body",
)
def test_bad_requests_are_refused_by_name(server, body, status, words):
    found, answer = server.ask(body)
    assert found == status and words in answer["error"]["message"]


def test_other_refusals_leave_it_serving(server):
    assert server.ask(b" " * 2**23)[0] == 413
    assert server.ask({}, Padding="x" * 20_000)[0] in (400, 413)
    assert server.ask({}, path="/v1/chat/completions%1b%5b31m")[0] == 404
    assert server.ask({}, Host="example.org")[0] == 403
    assert server.ask({}, Origin="https://localhost.example.org")[0] == 403
    assert server.ask({"suffix": None, "logit_bias": {}, "best_of": 1}, Origin="http://localhost:3000")[0] == 200
    assert "\x1b" not in server.log.read_text()


def test_a_full_queue_refuses_and_a_hang_up_frees_its_slot(model, tmp_path):
    with Server(model, tmp_path / "log", "--batch", 1, "--queue", 127) as server:
        with server.paused():
            rivals = [server.send({**LONG, "n": 128, "stream": True}) for _ in range(2)]
        refused, accepted = sorted((rival.getresponse() for rival in rivals), key=lambda response: -response.status)
        with server.paused():
            assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
            assert accepted.readline().startswith(b"data: ")
            accepted.close()
            for rival in rivals:
                rival.close()
        assert server.ask(path="/health") == (200, {"slots": 1, "running": 0, "waiting": 0})
        with server.paused():
            server.send({**LONG, "n": 128}).close()
        server.ask(path="/health")
        assert server.ask({"max_tokens": 1, "n": 128})[0] == 200
    dropped = re.findall(r"\+ (\d+) tokens; the client hung up", server.log.read_text())
    assert len(dropped) == 2 and all(int(tokens) < 128 * 250 for tokens in dropped)


def test_stopping_answers_what_is_under_way(model, tmp_path):
    with Server(model, tmp_path / "log", "--batch", 1) as server:
        stream = server.client().completions.create(model="own/tiny", prompt="A", max_tokens=250, n=128, stream=True)
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
        server.process.wait(30)


def test_a_key_is_needed_beyond_loopback_and_then_checked(model, tmp_path, server):
    keyless = {"HF_HUB_OFFLINE": "1"}
    assert "needs a key" in refusal("serve", "-m", model, "--host", "0.0.0.0", "--port", 0, env=keyless)
    assert "choose another --port" in refusal("serve", "-m", model, "--port", server.port, env=keyless)
    with Server(model, tmp_path / "log", LLMX_API_KEY="sesame") as guarded:
        for wrong in ("sesam", "sesamesesame", "Sesame"):
            with pytest.raises(openai.AuthenticationError):
                guarded.client(wrong).models.list()
        assert guarded.ask({})[0] == 401
        assert guarded.client("sesame").completions.create(model="own/tiny", prompt="A").usage.total_tokens > 2
        assert guarded.ask({}, Host="example.org", Authorization="Bearer sesame")[0] == 200
    assert "sesame" not in guarded.log.read_text()
