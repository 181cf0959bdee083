"""Conversations as data: the forms of rows, and the ids and the loss mask that transformers would give them."""

import csv
import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from chat_support import TEMPLATE, make_chat_folder, say
from inference_support import END, ROOT, front, generate_rows, llmx, make_folder, refusal
from tuning_support import MARKED, WORDS, examples_in, random_chat, write_rows

ASKED, ANSWERED = [say("system", "Be brief."), say("user", "Add\n\n1 and 2")], [say("assistant", "It's 3")]
SHAREGPT = [{"from": "human", "value": "Add\n\n1 and 2"}, {"from": "gpt", "value": "It's 3"}]
FORMS = [
    {"messages": ASKED + ANSWERED, "prompt": "Add", "id": 7},
    {"conversations": SHAREGPT, "system": "Be brief."},
    {"instruction": "Add", "input": "1 and 2", "output": "It's 3", "system": "Be brief."},
    {"prompt": ASKED, "completion": ANSWERED},
    {"instruction": "", "input": "Add\n\n1 and 2", "output": "It's 3", "system": "Be brief."},
]
SHOWN = f"<|begin|>system\nBe brief.{END}\n<|begin|>user\nAdd\n\n1 and 2{END}\n<|begin|>assistant\n⟦It's 3{END}⟧"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_folder(tmp_path_factory.mktemp("model"))


def shown(path, model, *flags):
    words = ["--tokenizer", model, "--val-tokens", 0, "--show", 99, "-o", path.parent / "data"]
    return re.split(r"\n--- example.*\n", front("prepare", path, *words, *flags).stdout.removesuffix("\n"))[1:]


def with_template(tmp_path, source):
    (tmp_path / "template.jinja").write_text(source)
    return "--chat-template", tmp_path / "template.jinja"


@pytest.mark.parametrize("source", [MARKED, TEMPLATE], ids=["marked", "unmarked"])
@pytest.mark.parametrize("shape", ["llama3", "qwen2"])
def test_the_trained_tokens_are_those_of_transformers_assistant_mask(tmp_path, shape, source):
    folder, chooser = make_folder(tmp_path / "model", shape), random.Random(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [random_chat(chooser, [*WORDS, "\n", "  ", "cafe\u0301", "東京"], most_turns=4) for _ in range(60)]
    shown(
        write_rows(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats]),
        folder,
        *with_template(tmp_path, source),
    )
    for chat, (ids, trained) in zip(chats, examples_in(tmp_path / "data/train_000000.bin"), strict=True):
        theirs = tokenizer.apply_chat_template(chat, chat_template=MARKED, return_assistant_tokens_mask=True)
        # Ours lack the last newline, from which nothing is learned.
        assert (ids, [*trained, 0]) == (theirs["input_ids"][:-1], theirs["assistant_masks"])


def test_every_form_in_every_kind_of_file_is_the_same_conversation(tmp_path, model):
    assert shown(write_rows(tmp_path / "rows.jsonl", FORMS), model) == [SHOWN] * len(FORMS)
    for row in FORMS:
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
        assert shown(tmp_path / "rows.parquet", model) == [SHOWN]
        with open(tmp_path / "rows.csv", "w", newline="") as file:
            csv.writer(file).writerows([row, [json.dumps(v) if isinstance(v, list) else v for v in row.values()]])
        assert shown(tmp_path / "rows.csv", model, "--conversations") == [SHOWN]


def test_texts_and_pairs_stay_what_they_were_unless_asked(tmp_path, model):
    rows = [{**FORMS[2], "text": "Plain"}, {"prompt": "Add\n\n1 and 2", "completion": "It's 3", "system": "Be brief."}]
    path = write_rows(tmp_path / "rows.jsonl", [*rows, FORMS[0]])
    assert shown(path, model) == [f"{END}⟦<|begin|>Plain{END}⟧", f"<|begin|>Add\n\n1 and 2⟦It's 3{END}⟧", SHOWN]
    assert shown(path, model, "--conversations") == [SHOWN] * 3
    write_rows(path, rows)
    shown(path, model)
    assert np.fromfile(tmp_path / "data/train_000000.bin", np.int32, 2)[1] == 101


def test_only_the_turns_that_a_row_asks_for_are_trained(tmp_path, model):
    first, second = [say("user", "A"), say("assistant", "B")], [say("user", "C"), say("assistant", "D")]
    rows = [
        {"messages": [*first, *second, say("user", "E")]},
        {"prompt": [*first, second[0]], "completion": second[1:]},
        {"messages": [first[0], {**first[1], "weight": 0}, *second]},
        {"messages": [say("assistant", "Hello"), *second]},
        {"chosen": first + second, "rejected": [*first, second[0], say("assistant", "F")], "prompt": "A"},
        {"prompt": second[:1], "chosen": second[1:], "rejected": [say("assistant", "F")]},
        {
            "conversations": SHAREGPT[:1],
            "chosen": {"from": "gpt", "value": "D"},
            "rejected": {"from": "gpt", "value": "F"},
        },
        {"prompt": "C", "chosen": "D", "rejected": "F"},
        {"chosen": "C\nD", "rejected": "C\nF"},
    ]
    for flags in ((), with_template(tmp_path, MARKED)):
        texts = shown(write_rows(tmp_path / "rows.jsonl", rows[:4]), model, *flags)
        texts += shown(write_rows(tmp_path / "rows.jsonl", rows[4:7] if flags else rows[4:]), model, *flags)
        assert ["".join(re.findall(rf"⟦(\w){re.escape(END)}⟧", text)) for text in texts] == ["BD", "D", "D", "D"] + [
            "DF"
        ] * (3 if flags else 5)
        assert sum(text.count("⟦") for text in texts) == (11 if flags else 15)


def test_templates_that_rewrite_earlier_turns_or_have_no_end_token(tmp_path, model):
    chat = [say("user", "A"), say("assistant", "Hm.</think>B"), say("user", "C"), say("assistant", "So.</think>D")]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": chat}])
    forgets = "{% for m in messages %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    forgets += "{{ eos_token }}{% endfor %}"
    assert shown(path, model, *with_template(tmp_path, forgets)) == [
        f"A{END}⟦Hm.</think>B{END}⟧",
        f"A{END}B{END}C{END}⟦So.</think>D{END}⟧",
    ]
    moves = (
        "{% for m in messages if m.role != 'system' %}{{ messages[0].content if loop.last and m.role == 'user' "
        "and messages[0].role == 'system' }}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    system = write_rows(tmp_path / "system.jsonl", [{"messages": chat[:2], "system": "Be brief. "}])
    assert shown(system, model, *with_template(tmp_path, moves)) == [f"Be brief. A{END}⟦Hm.</think>B{END}⟧"]
    endless = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    assert shown(path, model, *with_template(tmp_path, endless)) == [f"A\n⟦Hm.</think>B\n⟧C\n⟦So.</think>D\n{END}⟧"]


def test_a_special_token_in_a_message_stays_text(tmp_path, model):
    shown(write_rows(tmp_path / "rows.jsonl", [{"messages": [say("user", END), say("assistant", END)]}]), model)
    ((ids, trained),) = examples_in(tmp_path / "data/train_000000.bin")
    assert ids.count(ids[-1]) == 2 and sum(trained) > 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": ASKED}, "has no reply of the assistant"),
        ({"messages": []}, "has no messages"),
        ({"messages": ["Hello"]}, "expected a message"),
        ({"messages": [{"role": "user", "text": "A"}, *ANSWERED]}, '"content"'),
        ({"conversations": [{"from": "robot", "value": "A"}]}, "expected human, gpt"),
        ({"instruction": "Add"}, "output"),
        ({"prompt": ASKED, "chosen": ANSWERED}, "rejected"),
        ({"messages": [say("narrator", "A"), *ANSWERED]}, "No narrators"),
    ],
)
def test_a_bad_row_is_named_and_may_be_skipped(tmp_path, model, row, cause):
    flags = with_template(
        tmp_path, "{{ raise_exception('No narrators') if messages[0].role == 'narrator' }}" + TEMPLATE
    )
    path = write_rows(tmp_path / "rows.jsonl", [FORMS[0], row])
    said = refusal("prepare", path, "--tokenizer", model, "-o", tmp_path / "data", *flags, program="llmx")
    assert cause in said and "rows.jsonl line 2" in said
    assert shown(path, model, "--skip-bad-rows", *flags) == [SHOWN]


def test_a_base_model_is_given_a_template_and_learns_to_answer_and_stop(tmp_path):
    base, run, answers = make_folder(tmp_path / "base", "llama"), tmp_path / "run", {"cat": "meows", "dog": "barks"}
    rows = [{"messages": [say("user", name), say("assistant", answer)]} for name, answer in answers.items()]
    words = ["train", "--model", base, "--text", write_rows(tmp_path / "rows.jsonl", rows * 40), "--out", run]
    assert "--chat-template FILE gives it one" in refusal(*words, "--skip-bad-rows")
    source = TEMPLATE.replace("<|begin|>", "# ").replace("{{ eos_token }}", "<|begin|>")  # not the model's end token
    done = llmx(*words, *with_template(tmp_path, source), "--lora", 8, "-x", 80, "-l", 0.01, "-d", 128, "--threads", 1)
    assert re.findall(r"after:  (.*)", done.stdout) == ["meows<|begin|>", "barks<|begin|>"]
    assert "before: meows" not in done.stdout and "next: llmx chat --model" in done.stderr
    assert generate_rows(run, ["# user\ndog<|begin|>\n# assistant\n"], "--temperature", 0)[0]["completion"] == "barks"

    llmx("convert", run, tmp_path / "merged", "--to", "hf")
    theirs = transformers.pipeline("text-generation", str(tmp_path / "merged"))
    assert theirs([say("user", "cat")], do_sample=False)[0]["generated_text"][-1]["content"] == "meows"


def test_a_given_template_replaces_the_models_own_in_its_exports(tmp_path, model):
    rows, flags = write_rows(tmp_path / "rows.jsonl", FORMS * 4), with_template(tmp_path, "Mine: " + TEMPLATE)
    front("prepare", rows, "--tokenizer", model, "-o", tmp_path / "data", *flags)
    llmx("train", "-e", model, "--data", tmp_path / "data", "-o", tmp_path / "run", "--lora", 1, "-x", 1, "-s", 0)
    for kind in ("hf", "peft"):
        llmx("convert", tmp_path / "run", tmp_path / kind, "--to", kind)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / kind).chat_template == "Mine: " + TEMPLATE


def test_the_first_files_of_these_formats_open(tmp_path):
    """Users hold such files, so never write these again."""
    kept = ROOT / "dev/test/text/released"
    (tmp_path / "base").symlink_to(kept / "llama.safetensors")
    (tmp_path / "adapter.safetensors").write_bytes((kept / "adapter.safetensors").read_bytes())
    flags = ["--tokenizer", kept / "prepared"]
    steps = ["-a", 1, "-j", kept / "conversations_201.bin", "-b", 1, "-t", 48, "-x", 1, "-s", 0]
    printed = llmx("train", "--model", tmp_path / "adapter.safetensors", *flags, *steps).stdout
    assert float(re.search(r"val loss (\S+)", printed)[1]) == pytest.approx(1.408391, abs=1e-5)  # the base has 7.77
