"""Generating text."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, overload

import numpy as np

from . import _native
from ._arrays import Array, kind, lend
from ._errors import InputError
from ._graph import Graph, as_path
from ._module import compile_options, is_within, terms
from ._tune import TuneOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

Chat: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Chat | Sequence[int] | Array
Prompts: TypeAlias = list[str] | Sequence[Chat] | Sequence[Sequence[int]] | Sequence[Array]


class Options(TypedDict, total=False):
    """The keywords of `Generator.generate`."""

    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    language: str | None
    task: str | None
    template_variables: Mapping[str, object] | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What was generated for one prompt."""

    text: str
    """Without the prompt, special tokens or a stop string."""
    tokens: list[int]
    """Every token that was chosen, with the one that ended the text."""
    finish: Literal["end", "stop", "length"]
    """Whether the model ended it, or a stop string, or `max_tokens` or the model's context."""


class Generator:
    """A language model with its tokenizer, chat template and defaults.

    It keeps the cache of its last single prompt, and reads only the part of the next one that is
    new. So a chat, which is given whole at each turn, costs only that turn. Any number of threads
    may generate at once.

    Args:
        model: A folder or "hf:OWNER/REPO", with an ONNX export that has a cache, or safetensors of
            the Llama family. To choose one export of several, name its file.
        quantize: "int8" or "int4".
        target, threads, precision, tune: As for `compile`.
        revision: The branch, tag or commit of a model on the hub.
        graph: What replaces the folder's weights or decoder. A graph with a cache runs as it is.
            One without, such as a trained `Generator.graph`, lends its weights by name to a model
            of the Llama family, with any adapters merged in.
        f32_weights: Widen safetensors weights to f32. They otherwise keep the file's type, which
            gives the same text in less memory. But training a half type rounds small updates away.
        progress: Whether to show bars, if standard error is a terminal.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        quantize: Literal["int8", "int4"] | None = None,
        target: str = "auto",
        threads: int | None = None,
        *,
        precision: str | None = None,
        revision: str | None = None,
        graph: Graph | None = None,
        f32_weights: bool = False,
        progress: bool = True,
        tune: bool | TuneOptions = False,
    ) -> None:
        if graph is not None and not isinstance(graph, Graph):
            raise InputError(f"graph must be a Graph or None, not {kind(graph)}")
        scheme, commit = _text("quantize", quantize), _text("revision", revision)
        self._native = _native.Generator(
            as_path(model),
            compile_options(target, threads, None, precision, tune=tune),
            None if graph is None else graph._native,
            (scheme, commit, bool(f32_weights), bool(progress)),
            terms(None),
        )

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return self._native.device

    @property
    def graph(self) -> Graph:
        """The decoder to train, before any quantising.

        From safetensors, it maps `input_ids` to the `logits` of every position, with no cache, and
        its weights have transformers' names. Pad its rows at the end. An export is as loaded.
        """
        return Graph(self._native.graph())

    @property
    def cached_graph(self) -> Graph:
        """The decoder with its cache, before any quantising."""
        return Graph(self._native.cached_graph())

    @overload
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: Prompts,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> list[str]: ...

    def generate(
        self,
        prompt: Prompt | Prompts,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> str | list[str]:
        """The text that follows a prompt, or a list of texts for a list of prompts.

        It runs without the GIL. What is None follows the model's `generation_config.json`.

        Args:
            prompt: Text; a list of messages such as `{"role": "user", "content": "Hi"}`; a list of
                tokens; or for Whisper an array of `[mels, frames]` features.
            max_tokens: The most new tokens. The usual default is 256.
            temperature: Sample, with the logits divided by this. At 0, take the likeliest token.
            seed: Makes sampling repeatable.
            top_k: Sample among this many tokens, or at 0 among all. The usual default is 50.
            top_p: Sample among the fewest tokens whose probabilities add up to this.
            min_p: Sample among the tokens that have at least this share of the best probability.
            repetition_penalty: Above 1, makes the tokens that have occurred less likely.
            stop: Strings that end the text, and are left out of it.
            language: For Whisper, a code such as "de". It otherwise detects the language.
            task: For Whisper, "transcribe" or "translate".
            template_variables: For the chat template, such as `tools` or `enable_thinking`.
        """
        done = self.complete(prompt, max_tokens, temperature, seed, **options)
        return [one.text for one in done] if _is_batch(prompt) else done[0].text

    def complete(
        self,
        prompt: Prompt | Prompts,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """As `generate`, with the tokens and the reason for ending too. It always gives a list."""
        prompts = [_asked(one) for one in (prompt if _is_batch(prompt) else [prompt])]
        settings = _settings(max_tokens, temperature, seed, options)
        done = self._native.complete(prompts, settings, terms(None))
        return [Completion(text=text, tokens=tokens, finish=why) for text, tokens, why in done]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """As `generate` for one prompt, in pieces of whole characters as they are made."""
        settings = _settings(max_tokens, temperature, seed, options)
        stream = self._native.stream(_asked(prompt), settings, terms(None))
        return iter(lambda: stream.next(terms(None)), None)

    def encode(
        self, prompt: str | Chat, *, template_variables: Mapping[str, object] | None = None
    ) -> list[int]:
        """The tokens that the model would be given.

        A chat that ends with the assistant's message gets no opening for a reply, and so is an
        example to train on.
        """
        settings = _settings(0, None, None, {"template_variables": template_variables})
        return self._native.encode(_asked(prompt), settings)

    def decode(self, tokens: Sequence[int] | Array) -> str:
        """The text of tokens, without the special ones."""
        return self._native.decode(_tokens(tokens))

    def release_memory(self) -> None:
        """Free the cache of the last prompt, and the working memory that is kept between calls."""
        self._native.release_memory()

    def __repr__(self) -> str:
        return f"<tenfuse.Generator on {self.device}>"


def _is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def _array(value: object) -> Array:
    return lend({"prompt": value})[0][3]


def _is_batch(prompt: object) -> bool:
    if _is_array(prompt):
        array = _array(prompt)
        return array.ndim == (2 if array.dtype.kind in "iu" else 3)
    items = prompt if isinstance(prompt, (list, tuple)) else []
    return any(isinstance(x, (str, list, tuple)) or _is_array(x) for x in items)


def _asked(prompt: object) -> _native._Asked:
    if _is_batch(prompt):
        raise InputError("expected one prompt, not a list of them")
    if isinstance(prompt, str):
        return _text("the prompt", prompt) or ""
    if _is_array(prompt):
        array = _array(prompt)
        if array.dtype.kind in "iu":
            return _tokens(array)
        return lend({"prompt": array.astype(np.float32, copy=False)})[0]
    if not isinstance(prompt, (list, tuple)):
        raise InputError(f"a prompt must be text, messages, tokens or features, not {kind(prompt)}")
    if all(isinstance(message, Mapping) for message in prompt):
        return [_json("a message", dict(message)) for message in prompt]
    return _tokens(prompt)


def _tokens(given: object) -> list[int]:
    tokens = _array(given).tolist() if _is_array(given) else given
    if not isinstance(tokens, (list, tuple)) or not all(is_within(x, 0, 2**32 - 1) for x in tokens):
        raise InputError("tokens must be a list of integers from 0 to 2**32 - 1")
    return [int(token) for token in tokens]


def _text(name: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{name} must be a str, not {kind(value)}")
    try:
        return value and value.encode().decode()
    except UnicodeError as error:
        raise InputError(f"{name} is not valid Unicode: {error}") from error


def _json(name: str, value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold only what JSON can: {error}") from error


def _settings(
    max_tokens: int | None, temperature: float | None, seed: int | None, options: Options
) -> dict[str, object]:
    """Check the types of the settings. The library checks their values."""
    for name in options.keys() - Options.__optional_keys__:
        known = ", ".join(sorted(Options.__optional_keys__))
        raise InputError(f"there is no option {name!r}; try max_tokens, temperature, seed, {known}")
    given: dict[str, Any] = dict.fromkeys(Options.__optional_keys__)
    given |= {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, **options}
    for name, most in [("max_tokens", sys.maxsize), ("top_k", sys.maxsize), ("seed", 2**64 - 1)]:
        if given[name] is not None and not is_within(given[name], 0, most):
            raise InputError(f"{name} must be an integer from 0 to {most}, not {given[name]!r}")
    for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
        if given[name] is not None and not isinstance(given[name], Real):
            raise InputError(f"{name} must be a number or None, not {given[name]!r}")
    stop, variables = given["stop"], given["template_variables"] or {}
    if not isinstance(variables, Mapping):
        raise InputError(f"template_variables must be a dict, not {kind(variables)}")
    stops = stop if isinstance(stop, (list, tuple)) else [] if stop is None else [stop]
    return given | {
        "stop": [_text("a stop string", one) or "" for one in stops],
        "language": _text("language", given["language"]),
        "task": _text("task", given["task"]),
        "template_variables": [(str(key), _json(key, x)) for key, x in variables.items()],
    }
