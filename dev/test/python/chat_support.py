"""Small chat models: a random one, and one that recites."""

import itertools

import torch
import transformers
from inference_support import edit_json, make_folder, make_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|begin|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|begin|>assistant\n{{ opening }}{% endif %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def make_chat_folder(folder):
    make_folder(folder, "llama3")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def make_reciter(folder, template, scripts):
    """A model whose next token depends on its last alone. Each script is a list of texts, each of which becomes a token
    that is followed by the next, and the last by end-of-text. One whose last two are the same never ends."""
    tokenizer = make_tokenizer("gpt2")
    tokenizer.add_tokens([piece for script in scripts for piece in script])
    tokenizer.chat_template = template
    size = len(tokenizer) + len(tokenizer) % 2
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16, "intermediate_size": 8}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    config = transformers.LlamaConfig(vocab_size=size, hidden_size=size, max_position_embeddings=4096, **shape, **ids)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(parameter.dim() == 1)
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    model.lm_head.weight[tokenizer.eos_token_id] = 2
    for script in scripts:
        for token, following in itertools.pairwise(tokenizer.convert_tokens_to_ids(script)):
            model.lm_head.weight[following, token] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
