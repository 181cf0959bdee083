"""Conversations for the tests of fine-tuning, and a reader of their shards that follows docs/formats.md."""

import json

import numpy as np
from chat_support import TEMPLATE, say

TURN = "{{ m.content }}{{ eos_token }}"
# The same text as TEMPLATE's, with the marks from which transformers makes its assistant mask.
MARKED = TEMPLATE.replace(
    TURN + "\n",
    "{% if m.role == 'assistant' %}{% generation %}"
    + TURN
    + "{% endgeneration %}{% else %}"
    + TURN
    + "{% endif %}{{ '\\n' }}",
)
WORDS = ["The", " café", " sells", " 1250", " cakes", ".", " Rivers", " run", " 🚀", "it's"]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def random_chat(chooser, words=WORDS, most_turns=2):
    roles = ["user", "assistant"] * chooser.randint(1, most_turns)
    return [say(role, "".join(chooser.choices(words, k=chooser.randint(1, 5)))) for role in roles]


def examples_in(shard):
    """Of a shard of conversations alone: each one's ids, and for each id 1 if it is trained."""
    header = np.fromfile(shard, np.int32, 256)
    assert header[1] == 201
    count = header[2]
    ids = np.fromfile(shard, np.uint16, count, offset=1024)
    bits = np.unpackbits(np.fromfile(shard, np.uint8, offset=1024 + 2 * count), bitorder="little")
    prompt, inside = bits.reshape(2, -1)[:, :count]
    runs = np.split(np.arange(count), np.flatnonzero(inside == 0))[1:]
    return [(ids[run[1:]].tolist(), (1 - prompt[run[1:]]).tolist()) for run in runs]
