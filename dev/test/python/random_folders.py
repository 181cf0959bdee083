"""Hugging Face folders as people publish them: the same facts, in any of the files and spellings that may hold them."""

import functools
import json

import torch
import transformers

from dev.test.python.inference_support import END, make_tokenizer

SPELLINGS = [
    "<|im_start|>",
    "<|im_end|>",
    "<s>",
    "</s>",
    "[PAD]",
    "<tool call>",
    "<｜stop▁here｜>",
    "@@",
    "<é>",
    "\t\t",
]
ROLES = ["bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "image_token"]
TEXTS = [
    "The café sells 1250 cakes.",
    "x".join(SPELLINGS) + END,
    "a  " + "  b  ".join(SPELLINGS) + f" {END} cafe\u0301\n\n12",
]
CHAT = [{"role": "user", "content": "The café?"}, {"role": "assistant", "content": "It's gone."}]
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.0, "min_p": 0.01}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
STYLES = {"GPT2Tokenizer": ["gpt2"], "Qwen2Tokenizer": ["qwen2"]}


def save_json(path, value):
    path.write_text(json.dumps(value))


@functools.cache
def vocabulary_text(style):
    return make_tokenizer(style).backend_tokenizer.to_str()


def some(chooser, items, least=0):
    return chooser.sample(items, chooser.randint(least, len(items)))


def flagged(chooser, content):
    flags = {name: chooser.random() < 0.2 for name in ("lstrip", "rstrip", "normalized")}
    return {"content": content, "single_word": False, **flags}


def write_templates(chooser, folder, settings):
    def template(name):
        mark = chooser.choice(SPELLINGS)
        turn = "{{ m.role }} «" + name + '» "\\ {{ m.content }}' + mark + "{{ eos_token }}\n"
        return "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}{{ pad_token }}{{ image_token }}"

    names = ["default", *some(chooser, ["tool_use", "rag"])]
    place = chooser.choice(["nowhere", "text", "list", "files", "files over text"])
    if "text" in place:
        settings["chat_template"] = template("text")
    if place == "list":
        settings["chat_template"] = [{"name": name, "template": template(name)} for name in names]
    for name in names if "files" in place else []:
        path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(template(name), newline=chooser.choice(["\n", "\r\n"]))


def write_tokenizer(chooser, folder, model_type):
    """Its files agree on how text is split, so transformers and tokenizers do."""
    implied = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer"}.get(model_type)
    stated = chooser.choice([None, "PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizer"])
    used = implied if model_type == "qwen2" or not stated else stated.removesuffix("Fast")
    style = chooser.choice(STYLES.get(used, ["gpt2", "smollm", "llama3", "qwen2"]))
    whole = json.loads(vocabulary_text(style))
    vocab, added = whole["model"]["vocab"], whole["added_tokens"]
    has_json = used not in STYLES or chooser.random() < 0.6
    if not has_json or chooser.random() < 0.5:
        vocab.update({token["content"]: token["id"] for token in added})

    if chooser.random() < 0.3:
        whole["post_processor"] = json.loads(vocabulary_text("llama3"))["post_processor"]
        whole["post_processor"]["special_tokens"]["<|begin|>"]["ids"] = [added[1]["id"]]
    contents = some(chooser, SPELLINGS, 2)
    if chooser.random() < 0.2:
        padding = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0}
        whole["padding"] = {**padding, "pad_token": chooser.choice(contents)}
    numbered = contents[: chooser.randint(0, len(contents))]  # the others are added only if a role names them
    for content in numbered:
        added.append({"id": added[-1]["id"] + 1, **flagged(chooser, content), "special": chooser.random() < 0.7})
    settings = {"tokenizer_class": stated} if stated else {}
    settings.update(some(chooser, [("model_max_length", int(1e30)), ("padding_side", "left"), ("legacy", True)]))
    settings.update(some(chooser, [("add_bos_token", True), ("add_eos_token", has_json)]))
    in_json = chooser.randint(2, len(added)) if has_json else 2
    if chooser.random() < 0.5:
        settings["added_tokens_decoder"] = {
            str(token["id"]): {**flagged(chooser, token["content"]), "special": token["special"]} for token in added
        }
    else:
        save_json(folder / "added_tokens.json", {token["content"]: token["id"] for token in added[in_json:]})

    special_map = {}
    for role in some(chooser, ROLES):
        for file in some(chooser, [settings, special_map], 1):
            content = chooser.choice([*contents, END])
            if role == "bos_token" and content.split() != [content]:
                content = END  # transformers cannot put a token with white space before a text
            entry = {**flagged(chooser, content), **({"__type": "AddedToken"} if file is settings else {})}
            file[role] = chooser.choice([content, entry]) if role != "image_token" else content
    for file in some(chooser, [settings, special_map]):
        file[chooser.choice(["additional_special_tokens", "extra_special_tokens"])] = some(chooser, contents)
    write_templates(chooser, folder, settings)

    save_json(folder / "tokenizer_config.json", settings)
    save_json(folder / "special_tokens_map.json", special_map)
    if has_json:
        save_json(folder / "tokenizer.json", {**whole, "added_tokens": added[:in_json]})
    else:
        save_json(folder / "vocab.json", vocab)
        merges = "".join(" ".join(pair) + "\n" for pair in whole["model"]["merges"])
        (folder / "merges.txt").write_text("#version: 0.2\n" + merges)


def write_tokenizer_folder(chooser, folder):
    """Returns the model's type, which has a say in the tokenizer's class."""
    folder.mkdir()
    model_type = chooser.choice(["gpt2", "llama", "qwen2"])
    save_json(folder / "config.json", {"model_type": model_type})
    write_tokenizer(chooser, folder, model_type)
    return model_type


def greedy(model, ids, **settings):
    prompt = torch.tensor([ids])
    drawn = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, max_new_tokens=8, **settings
    )
    return drawn[0, len(ids) :].tolist()


def write_model_folder(chooser, folder):
    """A tiny model, one of whose end tokens is among its first greedy ones after TEXTS[0]."""
    model_type = write_tokenizer_folder(chooser, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {**SIZES, "vocab_size": len(tokenizer) + chooser.choice([0, 5]), "initializer_range": 0.5}
    if model_type != "gpt2":
        sizes.update(intermediate_size=16, num_key_value_heads=1)
    torch.manual_seed(chooser.getrandbits(32))
    config = transformers.AutoConfig.for_model(model_type, **sizes, bos_token_id=None, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)

    added = list(tokenizer.added_tokens_decoder)
    stops = [chooser.choice(greedy(model, tokenizer(TEXTS[0]).input_ids)), *some(chooser, added)[:3]]
    chooser.shuffle(stops)
    generation = dict(some(chooser, list(SAMPLING.items())), eos_token_id=stops if len(stops) > 1 else stops[0])
    generation.update({key: chooser.choice(added) for key in some(chooser, ["bos_token_id", "pad_token_id"])})
    if generation.keys() & SAMPLING.keys():
        generation["do_sample"] = True
    config = json.loads((folder / "config.json").read_text())
    if chooser.random() < 0.7:
        save_json(folder / "generation_config.json", generation)
        config.update({key: chooser.choice(added) for key in some(chooser, ["bos_token_id", "eos_token_id"])})
    else:
        (folder / "generation_config.json").unlink()
        config.update(generation)
    save_json(folder / "config.json", config)
    return model_type
