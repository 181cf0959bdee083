"""Running a language model, over llmx_model.h. It needs only the standard library."""

from __future__ import annotations

import ctypes
import json
import math
import os
import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_size_t, c_void_p, sizeof
from dataclasses import dataclass, field
from typing import Any, Literal, overload

from llmx._model_library import REAL_SETTINGS, GenerateOptions, LoadOptions, Piece, library_for

Name = str | os.PathLike[str]
Objects = Sequence[Mapping[str, Any]]


@dataclass
class Reply:
    """What a model wrote, or one piece of that. As a string it is its text."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each has a "name" and "arguments"
    finish: str | None = None  # why it ended; None in all pieces but the last

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        calls = [{"type": "function", "function": call} for call in self.tool_calls]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


def _joined(pieces: Iterable[Reply]) -> Reply:
    whole = Reply()
    for piece in pieces:
        whole.text += piece.text
        whole.tokens += piece.tokens
        whole.reasoning += piece.reasoning
        whole.tool_calls += piece.tool_calls
        whole.finish = piece.finish
    return whole


# ctypes would wrap a large number around, and C would end a string at a zero byte.
def _whole(name: str, value: int, least: int = 0, most: int = 2**31 - 1) -> int:
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; expected {least} to {most}")
    return value


def _c_string(name: str, value: Name | None) -> bytes | None:
    if value is None:
        return None
    if "\0" in (text := os.fspath(value)):
        raise ValueError(f"{name} holds a zero byte")
    return text.encode(errors="surrogateescape")


def _ids(name: str, ids: Iterable[int]) -> ctypes.Array[c_int32]:
    checked = [_whole(name, token) for token in ids]
    return (c_int32 * len(checked))(*checked)


def _options(
    max_tokens: int | None = None,
    seed: int | None = None,
    top_k: int | None = None,
    stop: str | Sequence[str] | None = None,
    logit_bias: Mapping[int, float] | None = None,
    ignore_eot: bool = False,
    **reals: float | None,
) -> GenerateOptions:
    options = GenerateOptions(size=sizeof(GenerateOptions), ignore_eot=bool(ignore_eot))
    options.max_tokens = 0 if max_tokens is None else _whole("max_tokens", max_tokens, 1)
    options.seed = secrets.randbits(64) if seed is None else _whole("seed", seed, 0, 2**64 - 1)
    options.top_k = -1 if top_k is None else _whole("top_k", top_k)
    for name in REAL_SETTINGS:
        value = reals.pop(name, None)
        if value is not None and math.isnan(value):
            raise ValueError(f"{name} is not a number")
        setattr(options, name, math.nan if value is None else value)
    if reals:
        raise TypeError(f"there is no setting called {', '.join(reals)}")
    if stop is not None:
        stops = [_c_string("stop", text) for text in ([stop] if isinstance(stop, str) else stop)]
        options.stop_count, options.stop = len(stops), (c_char_p * len(stops))(*stops)
    if logit_bias:
        options.bias_count, options.bias_ids = len(logit_bias), _ids("an id of logit_bias", logit_bias)
        options.bias_values = (c_float * len(logit_bias))(*logit_bias.values())
    return options


class Model:
    """A loaded model. It writes one reply at a time: a call waits for other threads' and ends any open stream.

    `generate` and `chat` take the settings max_tokens, temperature, top_k, top_p, min_p, repetition_penalty,
    presence_penalty, frequency_penalty, logit_bias, seed, stop and ignore_eot, which mean what the flags of
    `llmx generate` do. The model's own settings stand in for those left out, and without a seed each reply differs.
    """

    def __init__(self, name: Name, device: str, options: LoadOptions) -> None:
        self._library = library_for(device)
        self._handle = c_void_p()
        self._library.call("load", _c_string("name", name), byref(options), byref(self._handle))
        self._free = weakref.finalize(self, self._library.functions.llmx_model_free, self._handle)
        self._free.atexit = False  # a daemon thread may still be using it then
        self._lock = threading.RLock()
        self._replies = 0

    @property
    def device(self) -> str:
        return self._library.device

    def close(self) -> None:
        """Frees its memory now, rather than when it is collected."""
        with self._lock:
            self._free()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def tokenize(self, text: str, *, as_prompt: bool = False) -> list[int]:
        """With `as_prompt`, the ids that `generate` continues: special tokens count, and begin-of-text is added."""
        data, ids, count = text.encode(), POINTER(c_int32)(), c_size_t()
        with self._lock:
            self._call("tokenize", data, len(data), bool(as_prompt), byref(ids), byref(count))
            return list(ids[: count.value])

    def detokenize(self, ids: Iterable[int]) -> str:
        array, text, length = _ids("an id", ids), c_void_p(), c_size_t()
        with self._lock:
            self._call("detokenize", array, len(array), byref(text), byref(length))
            return ctypes.string_at(text, length.value).decode(errors="replace")

    @overload
    def generate(self, prompt: str, *, stream: Literal[False] = False, **settings: Any) -> Reply: ...
    @overload
    def generate(self, prompt: str, *, stream: Literal[True], **settings: Any) -> Iterator[Reply]: ...
    def generate(self, prompt: str, *, stream: bool = False, **settings: Any) -> Reply | Iterator[Reply]:
        """Continues the text as it is. With `stream`, gives the pieces as they are made."""
        data = prompt.encode()
        return self._reply(stream, "generate", data, len(data), byref(_options(**settings)))

    @overload
    def chat(self, messages: str | Objects, *, stream: Literal[False] = False, **settings: Any) -> Reply: ...
    @overload
    def chat(self, messages: str | Objects, *, stream: Literal[True], **settings: Any) -> Iterator[Reply]: ...
    def chat(self, messages: str | Objects, *, stream: bool = False, **settings: Any) -> Reply | Iterator[Reply]:
        """Answers one text, or messages as OpenAI's clients write them. Also takes tools and chat_template_kwargs."""
        request = {key: settings.pop(key, None) for key in ("tools", "chat_template_kwargs")}
        request["messages"] = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._reply(stream, "chat", json.dumps(request).encode(), byref(_options(**settings)))

    def _call(self, name: str, *arguments: object) -> None:
        if not self._free.alive:
            raise ValueError("the model is closed")
        self._library.call(name, self._handle, *arguments)

    # Pieces are pulled rather than called back, so that Ctrl-C and a loop's `break` work as usual.
    def _reply(self, stream: bool, name: str, *arguments: object) -> Reply | Iterator[Reply]:
        with self._lock:
            self._call(name, *arguments, None, None)
            self._replies += 1
            pieces = self._pieces(self._replies)
            return pieces if stream else _joined(pieces)

    def _pieces(self, reply: int) -> Iterator[Reply]:
        while (piece := self._next(reply)).finish is None:
            yield piece
        yield piece

    def _next(self, reply: int) -> Reply:
        with self._lock:
            if reply != self._replies:
                raise RuntimeError("a later call of this model has ended the stream")
            pointer = POINTER(Piece)()
            self._call("next", byref(pointer))
            piece = pointer.contents
            return Reply(
                ctypes.string_at(piece.text, piece.text_bytes).decode(),
                piece.tokens[: piece.token_count],
                ctypes.string_at(piece.reasoning, piece.reasoning_bytes).decode(),
                json.loads(piece.tool_calls or "[]"),
                piece.finish and piece.finish.decode(),
            )


def load(
    name: Name,
    *,
    device: str = "auto",
    weights: str = "native",
    context: int = 0,
    threads: int = 0,
    tokenizer: Name | None = None,
    chat_template: Name | None = None,
) -> Model:
    """Loads a file, a folder or a model of the hub. The arguments mean what the flags of `llmx chat` do."""
    texts = {"weights": weights, "tokenizer": tokenizer, "chat_template": chat_template}
    strings = [_c_string(key, value) for key, value in texts.items()]
    options = LoadOptions(sizeof(LoadOptions), *strings, _whole("context", context), _whole("threads", threads))
    return Model(name, device, options)
