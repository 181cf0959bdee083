"""Data as it is published: every format, written by Python's and Arrow's own writers, reads as JSON Lines does."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import shlex
import shutil
import struct
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROOT = Path(__file__).resolve().parents[3]
TINY = shlex.split("--layers 1 --channels 16 --heads 2 --context 32 -b 2 -x 1 -s 0 --threads 1")
PIECES = ["word ", "007", "1e3", '"', '""', ",", ";", "\t", "\n", "\\", "é", "語", "😀", "]", "}", "NULL", "=1+1", " "]


def llmx(*words, fails=False, stdin=None, program=ROOT / "llmx"):
    done = subprocess.run([program, "--device", "cpu", *map(str, words)], input=stdin, capture_output=True, timeout=60)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == int(fails), done.stderr
    return done


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A run's folder. Its tokens are the 256 bytes, and end-of-text."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "a.txt").write_text("some plain text.\n\n" * 200)
    llmx("train", "--text", folder / "a.txt", "--vocab-size", 257, "--out", folder / "run", *TINY)
    return folder / "run"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(model, *words, **how):
    return llmx("prepare", "--tokenizer", model / "tokens", "--out", "out", "--threads", 2, *words, **how)


def documents_in(shard):
    """GPT-2's order of the bytes puts the printable ones first."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = dict(enumerate(printable + [byte for byte in range(256) if byte not in printable]))
    ids = Path(shard).read_bytes()[1024:].decode("utf-16le")
    return [document.translate(letters).encode("latin1").decode() for document in ids.split(chr(256))[1:]]


def documents(model, *words, **how):
    prepare(model, "--val-tokens", 0, *words, **how)
    return documents_in("out/train_000000.bin")


def random_texts(seed, count=60):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 30))) + "." for _ in range(count)] + ["007", "1.50", "null"]


def rows_of(texts):
    """In FineWeb's layout."""
    return [{"text": text, "id": f"<urn:{i}>", "language_score": 0.5, "token_count": i} for i, text in enumerate(texts)]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows, encoding="utf-8", **dialect):
    writer = csv.DictWriter(text := io.StringIO(newline=""), sorted(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode(encoding)


def as_parquet(rows, text_type=None, **options):
    table = pa.Table.from_pylist(rows)
    if text_type:
        table = table.set_column(0, "text", table["text"].cast(text_type))
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def as_arrow(rows, new_writer):
    table = pa.Table.from_pylist(rows)
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=25)
    return file.getvalue()


def as_zip(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def as_tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


FORMATS = {
    "lines.jsonl": as_lines,
    "array.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "strings.json": lambda rows: json.dumps([row["text"] for row in rows]).encode(),
    "comma.csv": as_csv,
    "quoted.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "one_column.csv": lambda rows: as_csv([{"Text": row["text"]} for row in rows]),
    "semicolon.CSV": lambda rows: as_csv(rows, "utf-8-sig", delimiter=";"),
    "excel_unicode.tsv": lambda rows: as_csv(rows, "utf-16", delimiter="\t"),
    "fineweb.parquet": lambda rows: as_parquet(rows, row_group_size=25),
    "large.parquet": lambda rows: as_parquet(rows, pa.large_string(), compression="zstd", use_dictionary=False),
    "categories.parquet": lambda rows: as_parquet(rows, pa.dictionary(pa.int32(), pa.string())),
    "datasets.arrow": lambda rows: as_arrow(rows, pa.ipc.new_stream),
    "pandas.feather": lambda rows: as_arrow(rows, pa.ipc.new_file),
}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".bz2": bz2.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(FORMATS)))
def test_every_format_gives_the_texts_that_were_written(model, seed, name):
    texts = random_texts(seed)
    content = FORMATS[name](rows_of(texts))
    assert documents(model, write(name, content)) == texts

    ending, compress = list(COMPRESSORS.items())[seed % 4]
    beside = {"README.md": b"A data set.", "__MACOSX/._data": b"\0\5", "é/" + name: content}
    packed = [
        (name + ending, compress(content)),
        ("a.zip", as_zip(beside)),
        ("a.tar" + ending, compress(as_tar(beside))),
    ]
    assert documents(model, *(write(*file) for file in packed)) == texts * 3


@pytest.mark.parametrize("name", ["array.json", "comma.csv", "fineweb.parquet"])
def test_rows_that_cross_blocks_or_come_from_a_pipe(model, name):
    texts = [*random_texts(1), 'a "long", row\\\n' * 150_000, *random_texts(2)]
    content = FORMATS[name](rows_of(texts))
    same = documents(model, "-", "--format", name.split(".")[1], stdin=content) == texts
    assert same


@pytest.mark.parametrize("name", ["a.txt.gz", "a.txt.xz", "a.txt.bz2", "a.zip", "a.tar.gz", "a.parquet", "a.json"])
def test_a_damaged_file_is_refused_by_name(model, name):
    texts = random_texts(3, 200)
    text = "".join(texts).encode()
    content = {
        "a.zip": as_zip({"a.txt": text}),
        "a.tar.gz": gzip.compress(as_tar({"a.txt": text})),
        "a.parquet": as_parquet([{"text": text} for text in texts], write_page_checksum=True),
        "a.json": json.dumps(texts).encode(),
    }.get(name) or COMPRESSORS[Path(name).suffix](text)
    middle = len(content) // 2
    for damaged in (content[:middle], content[:middle] + bytes(8) + content[middle + 8 :]):
        assert name in prepare(model, write(name, damaged), fails=True).stderr
        assert not Path("out").exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,body\n1,a\n", 'no column "text" (its header names: "id", "body"). --field'),
        ("a.csv", "My table\nid,text\n1,a\n", 'its header names: "My table"'),
        ("a.csv", "id, text\n1, a\n", "a space after a separator"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,one, two\n', "a.csv line 4 has 3 cells, and the header names 2"),
        ("a.csv", "text,text\na,b\n", "text is given twice"),
        ("a.csv", "id;text\n1;café\n".encode("cp1252"), "a.csv line 2 is not UTF-8 (byte 0xE9)"),
        ("a.tsv", 'id\ttext\n1\t"Yes," he said\n', "a.tsv line 2 opens a quoted cell, and text follows"),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tnext\n', "the file ends inside it"),
        ("a.csv", as_zip({"xl/workbook.xml": "<a/>"}), ".xlsx"),
        ("a.json", '{"data": [{"text": "a"}]}', 'has no "text" (it has: data)'),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "has more after its JSON array"),
        ("a.parquet", as_parquet([{"text": ["a"]}]), "a.parquet row 1: text is"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", as_parquet([{"text": "a"}]), "is a Parquet file, not text"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_names_its_cause(model, name, content, cause):
    assert cause in prepare(model, write(name, content), fails=True).stderr


def test_the_flags_that_those_errors_name(model):
    assert documents(model, write("a.tsv", 'id\ttext\n1\t"Yes," he said\n'), "--no-quoting") == ['"Yes," he said']
    assert documents(model, write("a.csv", "n;text\n1;café\n".encode("cp1252")), "--encoding", "cp1252") == ["café"]
    assert documents(model, write("a.csv", "n,body\n1,a\n,\n\n"), "--field", "body") == ["a"]
    assert documents(model, "a.csv", "--format", "text") == ["n,body\n1,a\n,\n\n"]


def test_a_build_without_arrow_names_the_command_that_adds_it(model):
    alone = Path(shutil.copy(ROOT / "llmx", "llmx")).resolve()
    assert "scripts/setup.sh arrow" in prepare(model, write("a.csv", "text\na\n"), fails=True, program=alone).stderr
    assert documents(model, write("a.zip", as_zip({"a.json": '["a"]'})), program=alone) == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n{"text": "\\ud83d"}\n{"text": "\xe9"}\n{"text": "b"}', "line 2"),
        ("a.json", '[{"text": "a"}, 3, {"text": "x", "n": NaN}, {"prompt": "p"}, "b"]', "row 2"),
        ("a.csv", b"n,text\n1,a\n2\n3,x,y\n4,\xe9\n5,b\n", "line 3"),
        ("a.parquet", as_parquet([{"text": text} for text in (b"a", None, b"\xe9", None, b"b")]), "row 2"),
    ],
    ids=["lines", "array", "csv", "parquet"],
)
def test_bad_rows_are_refused_or_skipped_and_counted(model, name, content, first):
    refusal = prepare(model, write(name, content), fails=True).stderr
    assert f"{name} {first}" in refusal and "--skip-bad-rows" in refusal
    assert f"skipped 3 bad rows of 5 in {name}" in prepare(model, name, "--skip-bad-rows", "--val-tokens", 0).stderr
    assert documents_in("out/train_000000.bin") == ["a", "b"]
    assert json.loads(Path("out/prepared.json").read_text())["skipped_rows"] == 3
    assert score(model, "--text", name, "--skip-bad-rows")["skipped_rows"] == 3


def test_skipping_every_row_is_an_error(model):
    inputs = write("a.jsonl", '{"body": "a"}'), write("b.txt", "text")
    assert "every row of a.jsonl is bad" in prepare(model, *inputs, "--skip-bad-rows", fails=True).stderr


@pytest.mark.parametrize("encoding", [[], ["--encoding", "latin1"], ["--encoding", "windows-1252"]])
def test_a_folder_gives_only_its_data(model, encoding):
    shutil.copytree(model, "in/run")
    llmx("convert", model, "in/export", "--to", "hf")
    llmx("plot", model, "--out", "in/plot.html")
    write("in/photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + random.Random(0).randbytes(3000))
    write("in/ids.bin", struct.pack("<2000H", *range(300, 2300)))
    write("in/.git/config", "hidden")
    write("in/README.md", "about the data")
    assert "all the data in in was skipped" in prepare(model, "in", *encoding, fails=True).stderr
    write("in/a.txt", "plain")
    assert documents(model, "in", *encoding) == ["about the data", "plain"]
    write("in/data/train.parquet", as_parquet([{"text": "row"}]))
    assert documents(model, "in", *encoding) == ["plain", "row"]


def score(model, *words):
    return json.loads(llmx("eval", "--model", model, "--json", "--threads", 1, *words).stdout)


def test_eval_scores_each_document_as_it_would_alone(model):
    texts = ["short", "of a middling length, é", "longer than the context of the model, so that it takes two windows"]
    alone = [score(model, "--text", write(f"in/{i}.txt", text)) for i, text in enumerate(texts)]
    nats = sum(one["loss"] * one["tokens"] for one in alone)
    repeated = [word for i in range(3) for word in ("--text", f"in/{i}.txt")]
    for words in (["--text", "in"], repeated, ["--text", write("a.csv", as_csv(rows_of(texts)))]):
        together = score(model, *words)
        assert together["bytes"] == together["tokens"] == len("".join(texts).encode())
        assert together["loss"] * together["tokens"] == pytest.approx(nats, rel=1e-5)


def test_eval_scores_only_the_completion_of_a_pair(model):
    pair = score(model, "--text", write("a.jsonl", as_lines([{"prompt": "<|endoftext|>ask ", "completion": "reply"}])))
    whole, prompt = (score(model, "--text", write("a.txt", text)) for text in ("ask reply", "ask "))
    assert pair["bytes"] == pair["tokens"] == 5
    assert 5 * pair["loss"] == pytest.approx(9 * whole["loss"] - 4 * prompt["loss"], rel=1e-5)


def test_a_table_may_hold_both_texts_and_pairs(model):
    scored = score(model, "--text", write("a.csv", "text,prompt,completion\nfour,,\n,ask ,yes\n"))
    assert (scored["documents"], scored["bytes"]) == (2, 7)


def test_eval_reads_special_tokens_as_prepare_does(model):
    text = write("a.txt", "<|endoftext|>a<|endoftext|>b")
    assert "--special" in llmx("eval", "--model", model, "--text", text).stderr
    assert [score(model, "--text", text, *flag)["tokens"] for flag in ([], ["--special"])] == [28, 3]


def answers(model, name, content):
    return llmx("generate", "--model", model, "--prompts", write(name, content), "-n", 3, "--threads", 1).stdout


def test_the_fields_of_a_prompt_row_pass_through(model):
    own = '"id":123456789012345678901234567890,"price":1.10,"none":null,"deep":{"a":[1e3,"é"]},"prompt":"a"'
    answer = answers(model, "a.jsonl", "{" + own + ',"finish":"mine","given_finish":0}')
    exact = {"parse_float": str, "parse_int": str}
    expected = {**json.loads("{" + own + "}", **exact), "given_given_finish": "mine", "given_finish": "0"}
    assert list(json.loads(answer, **exact).items())[:-2] == list(expected.items())


def test_prompts_in_a_table_are_answered_as_in_json_lines(model):
    rows = [
        {"id": "007", "prompt": 'say, "a"\n', "seed": 5, "max_tokens": 2},
        {"id": "1.0", "prompt": "b", "seed": 6, "max_tokens": 4},
    ]
    expected = answers(model, "a.jsonl", as_lines(rows))
    assert answers(model, "a.parquet", as_parquet(rows)) == expected
    as_strings = [
        {**row, "seed": str(row["seed"]), "max_tokens": str(row["max_tokens"])}
        for row in map(json.loads, expected.splitlines())
    ]
    assert list(map(json.loads, answers(model, "a.csv", as_csv(rows)).splitlines())) == as_strings


def test_a_header_may_spell_a_name_loosely_and_keeps_its_spelling(model):
    (expected,) = map(json.loads, answers(model, "a.jsonl", '{"prompt": "a", "max_tokens": 1}').splitlines())
    answer = json.loads(answers(model, "a.csv", "Prompt,Max Tokens,Seed\na,1,\n"))
    assert answer == {
        "Prompt": "a",
        "Max Tokens": "1",
        "Seed": "",
        "completion": expected["completion"],
        "finish": "max_tokens",
    }
    totals = write("a.csv", "id,prompt\n1,a\nTotal,\n")
    assert 'a.csv line 3: prompt is ""' in llmx("generate", "--model", model, "--prompts", totals, fails=True).stderr


def test_val_text_is_all_validation_and_never_trained_on(model):
    for name in "abv":
        write(f"in/{name}.txt", name * 300)
    prepare(model, "in", "--val-text", "in/v.txt")
    assert documents_in("out/train_000000.bin") == ["a" * 300, "b" * 300]
    assert documents_in("out/val_000000.bin") == ["v" * 300]
    assert "--val-text" in prepare(model, "in/v.txt", "--val-text", "in", fails=True).stderr
    assert "--val-tokens" in prepare(model, "in/a.txt", "--val-text", "in/v.txt", "--val-tokens", 9, fails=True).stderr

    llmx("train", "--text", "in", "--val-text", "in/v.txt", "--vocab-size", 257, "--out", "run", *TINY)
    assert documents_in("run/tokens/val_000000.bin") == ["v" * 300]
    table = llmx("train", "--data", "out", "--val-text", "in/a.txt", "--out", "other", *TINY).stdout
    assert "other/val_tokens/val_*.bin" in table and documents_in("other/val_tokens/val_000000.bin") == ["a" * 300]


def test_a_short_validation_covers_all_the_files(model):
    prepare(model, write("a.txt", "a" * 3000), write("b.txt", "b" * 3000))
    words = ["train", "--data", "out", *TINY, "-m", 1]
    losses = [
        llmx(*words, *order).stdout.split("val loss")[1].split()[0]
        for order in ([], ["--val-order", "spread"], ["--val-order", "first"])
    ]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize(
    "words",
    [
        "generate -m MODEL -p a -p b",
        "generate -m MODEL --prompts a --prompts b",
        "generate -m MODEL --prompt-file a --prompt-file b",
        "eval -m MODEL --text a -m b",
        "eval -m MODEL --hellaswag a --hellaswag b",
        "prepare a --tokenizer MODEL --field a --field b",
        "tokenize --tokenizer a --tokenizer b",
        "train --data MODEL --data-weights 3 --data-weights 1",
    ],
)
def test_a_second_value_that_would_be_dropped_is_refused(model, words):
    words = [model if word == "MODEL" else word for word in words.split()]
    assert f"{words[-2]} is given twice" in llmx(*words, fails=True).stderr


def test_a_flag_that_is_overridden_or_does_nothing_draws_a_note(model):
    text, table = write("a.txt", "some text"), write("a.parquet", as_parquet([{"text": "some text"}]))
    assert prepare(model, text, "--val-tokens", 1, "--val-tokens", 1).stderr == ""
    assert "--val-tokens is given again" in prepare(model, text, "--val-tokens", 1, "--val-tokens", 2).stderr
    assert json.loads(Path("out/prepared.json").read_text())["val_tokens"] == 2
    for name, flags in (
        (text, ["--field=a", "--no-quoting", "--skip-bad-rows"]),
        (table, ["--split=line", "--encoding=latin1"]),
    ):
        notes = prepare(model, name, *flags).stderr
        assert [flag for flag in flags if f"{flag.split('=')[0]} does nothing" not in notes] == []
