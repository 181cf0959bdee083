"""llmx chat, from a pipe, a file and a terminal, against transformers."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import termios
import time

import pytest
import torch
import transformers
from chat_support import TEMPLATE, make_chat_folder, make_reciter, say
from inference_support import END, LLAMA, ROOT, edit_json, llmx, load_theirs, make_folder, refusal
from test_sentencepiece import FORMS

GREEDY = ["--temperature", 0, "--ids"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """It answers the last word of the last message, and shows whether there were others."""
    template = "{{ messages[-1].content }}{{ '[again]' if messages | length > 1 and 'count' in messages[-1].content }}"
    scripts = [
        ["[think]", "<think>", "\nHm.\n", "</think>", "\n\nYes\x1b[31m."],
        ["[café]", "Open."],
        ["[count]", "First."],
        ["[again]", "Later."],
        ["[on]", "and on " * 99, "and on " * 99],
    ]
    return make_reciter(tmp_path_factory.mktemp("reciter"), template, scripts)


def chat(model, lines, *flags, **options):
    return llmx("chat", "-m", model, *flags, input="".join(line + "\n" for line in lines).encode(), **options)


def answer(model, messages, *flags, **options):
    return llmx("chat", "-m", model, "--messages", "-", *flags, input=json.dumps(messages).encode(), **options)


@torch.no_grad()
def assert_chats_like_transformers(name, system, questions, tokens):
    """Returns the conversation, and the tokens that came from the cache."""
    model, tokenizer = load_theirs(name)
    done = chat(name, questions, "--system", system, "-n", tokens, *GREEDY)
    messages = [say("system", system)]
    for question, line in zip(questions, done.stdout.splitlines(), strict=True):
        messages.append(say("user", question))
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        ids = [int(word) for word in line.split()]
        # Agreeing at every position of our reply is agreeing on the whole greedy reply.
        assert ids == model(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids)).logits[0].argmax(-1).tolist()
        assert len(ids) == tokens or ids[-1] == tokenizer.eos_token_id
        messages.append(say("assistant", tokenizer.decode(ids, skip_special_tokens=True)))
    cached = re.search(r"(\d+) prompt tokens came from the cache", done.stderr)
    return messages, int(cached[1]) if cached else 0


def test_the_real_smollm2_holds_three_turns_with_transformers_tokens():
    system = "You are a tutor who answers in one short sentence. " * 11  # long enough for the cache to be worth keeping
    questions = ["What is the capital of France?", "And of Italy?", "Why?"]
    messages, cached = assert_chats_like_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", system, questions, 12)
    print(f"\n{messages[1:]}, {cached} tokens from the cache")
    assert "Paris" in messages[2]["content"] and "Rome" in messages[4]["content"] and cached > 0


def test_a_file_of_messages_is_answered_or_shown(model, tmp_path):
    _, tokenizer = load_theirs(model)
    messages = [say("system", "Be brief."), say("user", "The café?"), say("assistant", "Open."), say("user", "When?")]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, opening="So")
    flags = ["--show-prompt", "--template-kwargs", '{"opening": "So"}']
    assert answer(model, messages, *flags).stdout == expected
    assert answer(model, [say("developer", "Old."), *messages[1:]], *flags, "--system", "Be brief.").stdout == expected
    as_request = {"model": "any", "messages": messages, "chat_template_kwargs": {"opening": "So"}}
    (tmp_path / "chat.json").write_text(json.dumps(as_request, indent=1), encoding="utf-16", newline="\r\n")
    assert llmx("chat", "-m", model, "--messages", tmp_path / "chat.json", "--show-prompt").stdout == expected
    ids = answer(model, messages, *flags, "--ids").stdout.split()
    assert list(map(int, ids)) == tokenizer.encode(expected, add_special_tokens=False)

    continued = llmx("generate", "-m", model, "-p", expected, "-n", 9, *GREEDY)
    assert answer(model, messages, *flags[1:], "-n", 9, *GREEDY).stdout == continued.stdout
    assert "llmx chat" not in continued.stderr and "llmx chat" in llmx("generate", "-m", model, "-p", "Hi").stderr
    typed = answer(model, [say("user", END)], "--show-prompt", "--ids").stdout.split()
    assert typed.count(str(tokenizer.eos_token_id)) == 1


@pytest.mark.parametrize("form", ["llama2", "llama-legacy", "mistral-normalizers", "mistral-metaspace"])
def test_sentencepiece_prompts_and_replies_are_those_of_transformers(form, tmp_path):
    changes, settings, model_type = FORMS[form]
    folder = make_folder(tmp_path, (model_type, LLAMA, "llama2"))
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{{ eos_token }}{% endfor %}So"
    edit_json(folder / "tokenizer.json", **changes)
    edit_json(folder / "tokenizer_config.json", **settings, chat_template=template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ids_of(first):
        messages = [say("user", first), say("user", "The café?")]
        ours = answer(folder, messages, "--show-prompt", "--ids").stdout.split()
        return list(map(int, ours)), tokenizer.apply_chat_template(messages, return_dict=False)

    plain, theirs = ids_of("a")
    typed, _ = ids_of("a </s> b")
    end = tokenizer.eos_token_id
    assert plain == theirs and typed.count(end) == 2 and typed[typed.index(end) :] == plain[plain.index(end) :]
    word = max(
        (piece for piece in tokenizer.get_vocab() if piece.startswith("▁")), key=lambda piece: (len(piece), piece)
    )
    token = tokenizer.convert_tokens_to_ids(word)
    reply = chat(folder, ["Hi"], "-n", 2, "--logit-bias", f"{token}=100").stdout
    assert reply == tokenizer.decode([token, token]) + "\n" == f"{word[1:]} {word[1:]}\n"


def test_sampling_follows_the_model_unless_a_flag_is_given(model, tmp_path):
    def reply(folder, *flags):
        return chat(folder, ["Hello"], "-n", 12, "--ids", *flags).stdout

    settled = shutil.copytree(model, tmp_path / "settled")
    edit_json(settled / "generation_config.json", do_sample=True, temperature=1.5, top_p=0.9)
    assert reply(model) == reply(model, "--temperature", 0.7, "--top-k", 40) != reply(model, "--seed", 2)
    assert reply(settled) == reply(model, "--temperature", 1.5, "--top-k", 0, "--top-p", 0.9) != reply(model)
    assert reply(settled, "--top-k", 1) == reply(model, "--temperature", 0)


def test_the_oldest_turns_make_room(model):
    done = chat(model, ["The café on the corner sells cakes."] * 5, "--context", 100, "-n", 5, *GREEDY)
    assert len(done.stdout.splitlines()) == 5 and "forgot the 2 oldest messages" in done.stderr
    assert "context of 40 tokens is full" in chat(model, ["Hi"], "--context", 40, *GREEDY).stderr
    assert "--context holds 40" in chat(model, ["Hi " * 40], "--context", 40, fails=True).stderr


def test_lines_commands_and_reasoning(reciter):
    done = chat(reciter, ["\ufeff[count]\r", "", "[count]", "/clear", "[count]", "two\\", "[think]", "/exit", "[café]"])
    assert done.stdout == "First.\nLater.\nFirst.\nYes\x1b[31m.\n" and done.stderr.startswith("Hm.\n\n")


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "expected at least one message"),
        ({"prompt": "A"}, 'has no "messages"'),
        ([{"content": "A"}], '[0] has no "role"'),
        ([{"role": "user", "text": "A"}], 'expected it to have a "content"'),
        ([say("user", 3)], "[0].content is 3"),
        ([say("user", [{"type": "image_url"}])], "take only text"),
        (
            [say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": "{"}}])],
            "arguments is not valid",
        ),
        ([say("user", "A " * 300)], "--context holds 256"),
    ],
)
def test_bad_messages_are_refused_by_name(model, messages, words):
    assert words in answer(model, messages, fails=True).stderr


def test_a_base_model_needs_a_template(model, tmp_path):
    base = make_folder(tmp_path / "base", "llama3")
    assert "not a chat model; --chat-template" in refusal("chat", "-m", base, input=b"")
    assert "goes with --messages" in refusal("chat", "-m", model, "--show-prompt")
    assert "not UTF-8" in refusal("chat", "-m", model, input=b"caf\xe9\n")
    (tmp_path / "own.jinja").touch()
    assert "own.jinja is empty" in refusal("chat", "-m", base, "--chat-template", tmp_path / "own.jinja", input=b"")
    (tmp_path / "own.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    given = chat(base, ["Hi"], "-n", 5, "--chat-template", tmp_path / "own.jinja")
    assert given.stdout == chat(model, ["Hi"], "-n", 5).stdout


def test_a_terminal_edits_lines_and_survives_a_bad_one_and_ctrl_c(reciter):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", ROOT / "llmx-cpu", "chat", "-m", reciter, "--context", "900"]
    environment = {**os.environ, "TERM": "xterm", "LC_ALL": "C"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:

        def type_keys(keys, expected):
            """Returns what the terminal shows, up to the next prompt."""
            os.write(ours, keys.encode())
            shown = ""
            while not re.search(re.escape(expected) + ".*\n> ", shown, re.S):
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 4096).decode(errors="replace")
            # libedit prints its prompt before it takes the terminal, and a Ctrl-D typed in between is lost.
            while termios.tcgetattr(theirs)[3] & termios.ICANON and process.poll() is None:
                time.sleep(0.001)
            return shown

        try:
            type_keys("", "Ctrl-D ends")
            type_keys("café]\x01[\n", "Open.")  # Ctrl-A goes to the line's start
            type_keys("\x1b[A\n", "Open.")  # the up arrow
            type_keys("x " * 460 + "\n", "--context holds 900")
            os.write(ours, b"[on]\n")
            while b"and on and on" not in os.read(ours, 4096):  # the rest waits for the terminal to be read
                pass
            assert "is full" not in type_keys("\x03", "")  # Ctrl-C
            type_keys("[count]\n", "Later.")
            assert "\x1b[31m" not in type_keys("[think]\n", "Yes\\x1b[31m.")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
