"""llmx_model.h from a C program, and llmx.load over it, against transformers and the llmx command."""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from chat_support import make_chat_folder, make_reciter, say
from inference_support import END, PROMPTS, ROOT, edit_json, generate_rows, load_theirs, make_folder

import llmx

MESSAGES = [say("system", "Be brief."), say("user", "Où est la mer? 🙂")]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eot": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_chat_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    with llmx.load(folder, device="cpu", threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def theirs(folder):
    return load_theirs(folder)


def chat_prompt(theirs, messages):
    return theirs[1].apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@torch.no_grad()
def assert_greedy(theirs, prompt, ids, count):
    assert ids == theirs[0](torch.tensor([prompt + ids[:-1]]), logits_to_keep=count).logits[0].argmax(-1).tolist()


def python(code, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "bindings/python")}
    done = subprocess.run([sys.executable, *arguments, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_c_program_gets_transformers_tokens(folder, theirs):
    command = [ROOT / "build/tests/model-library", folder, PROMPTS[5], json.dumps(MESSAGES)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    prompt, continued, answered = ([int(word) for word in line.split()] for line in done.stdout.splitlines())
    assert prompt == theirs[1](PROMPTS[5]).input_ids
    assert_greedy(theirs, prompt, continued, 40)
    assert_greedy(theirs, chat_prompt(theirs, MESSAGES), answered, 40)


def test_only_the_headers_functions_are_exported():
    path = ROOT / "build/lib/libllmx_model_cpu.so"
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", path], text=True).split()
    header = (ROOT / "bindings/c/llmx_model.h").read_text()
    assert symbols and [symbol for symbol in symbols if f" {symbol}(" not in header] == []


def test_tokens_and_continuations_are_transformers(model, theirs):
    tokenizer = theirs[1]
    for text in [*PROMPTS[4:10], "a\0b"]:
        plain, prompt = model.tokenize(text), model.tokenize(text, as_prompt=True)
        assert plain == tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        assert prompt == tokenizer(text).input_ids and model.detokenize(plain) == text
        reply = model.generate(text, **GREEDY)
        assert_greedy(theirs, prompt, reply.tokens, 12)
        assert str(reply) == tokenizer.decode(reply.tokens, clean_up_tokenization_spaces=False)
        assert reply.finish == "max_tokens"
    assert model.tokenize("") == [] and model.detokenize([]) == ""


def test_three_turns_are_transformers(model, theirs):
    messages = MESSAGES[:1]
    for question in ("One?", "Two?", "Three?"):
        messages = [*messages, say("user", question)]
        reply = model.chat(messages, **GREEDY)
        assert_greedy(theirs, chat_prompt(theirs, messages), reply.tokens, 12)
        messages.append(reply.message)


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 3},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {7: 100}},
        {"stop": ["e", "a"]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_means_what_it_does_to_the_command(model, folder, setting):
    usual = {"seed": 5, "max_tokens": 60}
    (row,) = generate_rows(folder, [{"prompt": "The sea", **usual, **setting}], "--ignore-eot")
    reply = model.generate("The sea", ignore_eot=True, **usual, **setting)
    assert (reply.tokens, reply.text) == (row["ids"], row["completion"])
    assert reply.tokens != model.generate("The sea", ignore_eot=True, **usual).tokens


def test_the_models_own_settings_fill_the_gaps(tmp_path):
    folder = make_chat_folder(tmp_path)
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1)
    model = llmx.load(folder, device="cpu", context=30)
    assert model.generate("A") == model.generate("A", temperature=0) != model.generate("A", top_k=0, seed=1)
    assert model.generate("A", ignore_eot=True).finish == "context_full"


def test_a_stream_is_the_reply_in_pieces_until_a_later_call(model):
    whole, pieces = model.chat(MESSAGES, **GREEDY), list(model.chat(MESSAGES, stream=True, **GREEDY))
    assert [piece.tokens for piece in pieces] == [[token] for token in whole.tokens]
    assert "".join(map(str, pieces)) == whole.text and [piece.finish for piece in pieces[-2:]] == [None, "max_tokens"]
    stream = model.generate("A", stream=True, **GREEDY)
    next(stream)
    assert model.chat(MESSAGES, **GREEDY) == whole
    with pytest.raises(RuntimeError, match="later call"):
        next(stream)


def test_threads_share_models(model, folder):
    models = [model, llmx.load(folder, device="cpu", threads=2)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda n: models[n % 2].generate(PROMPTS[n], **GREEDY), range(8)))
    assert replies == [model.generate(prompt, **GREEDY) for prompt in PROMPTS[:8]]


def test_reasoning_and_calls_come_apart(tmp_path):
    call = {"name": "add", "arguments": {"x": 1}}
    scripts = [["[go]", "<think>Hm.</think>", "So.", f"<tool_call>{json.dumps(call)}</tool_call>"], ["[done]", "Two."]]
    template = "{{ '[done]' if messages[-1].role == 'tool' and messages[-2].tool_calls else opening }}"
    model = llmx.load(make_reciter(tmp_path, template, scripts), device="cpu")
    tools = [{"type": "function", "function": {"name": "add"}}]
    reply = model.chat("Add.", tools=tools, chat_template_kwargs={"opening": "[go]"}, temperature=0)
    assert (reply.reasoning, reply.text, reply.tool_calls, reply.finish) == ("Hm.", "So.", [call], "end_of_text")
    assert model.chat([say("user", "Add."), reply.message, say("tool", "2")], temperature=0).text == "Two."


def test_bad_input_is_named(model, folder, tmp_path):
    plain = llmx.load(make_folder(tmp_path / "plain", "gpt2"), device="cpu")
    closed = llmx.load(folder, device="cpu")
    closed.close()
    for named, call in {
        "absent": lambda: llmx.load(tmp_path / "absent", device="cpu"),
        "zero byte": lambda: llmx.load(f"{folder}\0x", device="cpu"),
        "tpu": lambda: llmx.load(folder, device="tpu"),
        "context is 99999": lambda: llmx.load(folder, device="cpu", context=99999),
        "template": lambda: plain.chat("Hello"),
        "content": lambda: model.chat([{"role": "user"}]),
        "context holds": lambda: model.generate(END * 9999),
        "top-p": lambda: model.generate("A", top_p=0),
        "temperature": lambda: model.generate("A", temperature=math.nan),
        "max_tokens": lambda: model.generate("A", max_tokens=2**32 + 1),
        "99999": lambda: model.generate("A", logit_bias={99999: 1}),
        "88888": lambda: model.detokenize([88888]),
        "closed": lambda: closed.generate("A"),
    }.items():
        with pytest.raises(ValueError, match=named):
            call()
    with pytest.raises(TypeError, match="temprature"):
        model.generate("A", temprature=0)


def test_it_runs_on_the_standard_library_alone(model, folder):
    code = f"""
import llmx
print(llmx.load({str(folder)!r}, device="cpu").generate("A", **{GREEDY}).tokens)
try:
    llmx.rms_norm
except ImportError as error:
    print(error)
"""
    tokens, message = python(code, "-S").splitlines()  # without site-packages
    assert json.loads(tokens) == model.generate("A", **GREEDY).tokens and "needs PyTorch" in message


def test_importing_llmx_before_pytorch_registers_the_norm():
    assert python("import llmx, torch; print(torch.ops.llmx.norm)") == "llmx.norm\n"
