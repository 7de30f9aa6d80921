"""Time a quantised language model beside llama.cpp, and measure what each has lost.

Both run SmolLM2-135M on the same threads, in turns: a prompt of 512 tokens, of which each computes
only the last one's logits, and then 48 single tokens. The loss is the mean Kullback-Leibler
divergence from the f32 model over the zoo's prose. tenfuse quantises the zoo's file itself, unless
--onnx names one that is quantised already. pip builds llama.cpp for this processor.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import gguf
import llama_cpp as llama
import numpy as np
import tenfuse
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.torch import load_file
from tenfuse import Spec, Var

from common import ZOO
from zoo import SENTENCES, tokenizer

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, STEPS = 512, 48
FORMATS = {4: llama.LLAMA_FTYPE_MOSTLY_Q4_0, 8: llama.LLAMA_FTYPE_MOSTLY_Q8_0}
SILENT = llama.llama_log_callback(lambda *_: None)
# Long enough for the other side's idle threads to stop spinning.
PAUSE_SECONDS = 0.2


def write_gguf(path: Path) -> None:
    """Write the unquantised model in llama.cpp's format."""
    config = json.loads(Path(hf_hub_download(REPO, "config.json")).read_text())
    width = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(width)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, t in load_file(hf_hub_download(REPO, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, not halves.
            t = t.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), t.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Side(Protocol):
    """An engine with a model and its cache."""

    def reset(self) -> None:
        """Empty the cache."""

    def feed(self, tokens: list[int]) -> NDArray[Any]:
        """Give the logits after the last token."""


class Peer:
    """llama.cpp."""

    def __init__(self, bits: int, threads: int) -> None:
        llama.llama_log_set(SILENT, None)
        llama.llama_backend_init()
        path = ZOO / "smollm" / f"q{bits}.gguf"
        if not path.exists():
            write_gguf(whole := path.with_stem("f32"))
            recipe = llama.llama_model_quantize_default_params()
            recipe.ftype = FORMATS[bits]
            llama.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(recipe))
            whole.unlink()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 1024, threads, threads
        self.context = llama.llama_init_from_model(model, options)
        self.words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def reset(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self.context), True)

    def feed(self, tokens: list[int]) -> NDArray[Any]:
        ids = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(self.context, llama.llama_batch_get_one(ids, len(tokens))):
            raise SystemExit("llama.cpp failed")
        logits = llama.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.words,)).copy()


def with_last_logits(graph: tenfuse.Graph) -> tenfuse.Graph:
    """Slice the logits, which the compiler then computes for the last token alone."""

    def step(**inputs: Var) -> dict[str, Var]:
        outputs = dict(graph(**inputs))
        return outputs | {"logits": outputs["logits"][:, -1]}

    return tenfuse.trace(step, **{port.name: Spec(port.shape, port.dtype) for port in graph.inputs})


class Ours:
    """tenfuse."""

    def __init__(self, graph: tenfuse.Graph, threads: int) -> None:
        self.module = tenfuse.compile(with_last_logits(graph), "cpu", threads)
        names = [port.name for port in self.module.outputs[1:]]
        self.pairs = {name: name.replace("present", "past_key_values") for name in names}
        self.reset()

    def reset(self) -> None:
        self.state, self.seen = self.module.carry(self.pairs), 0

    def feed(self, tokens: list[int]) -> NDArray[Any]:
        caches = () if self.seen else self.pairs.values()
        inputs: dict[str, NDArray[Any]] = dict.fromkeys(caches, np.zeros((1, 3, 0, 64), "f4"))
        inputs["input_ids"] = np.array([tokens])
        inputs["position_ids"] = np.arange(self.seen, self.seen + len(tokens))[None]
        self.seen += len(tokens)
        inputs["attention_mask"] = np.ones((1, self.seen), np.int64)
        return np.asarray(self.state.run(inputs)["logits"][0])


def log_probabilities(side: Side, tokens: list[int]) -> NDArray[np.float64]:
    """Predict each next token."""
    side.reset()
    logits = np.array([side.feed([token]) for token in tokens], np.float64)
    return np.asarray(logits - np.logaddexp.reduce(logits, 1, keepdims=True))


def speeds(side: Side) -> tuple[float, float]:
    """Measure tokens a second, for the prompt and for decoding."""
    time.sleep(PAUSE_SECONDS)
    side.reset()
    start = time.perf_counter()
    side.feed(list(range(100, 100 + PROMPT)))
    middle = time.perf_counter()
    for token in range(STEPS):
        side.feed([100 + token])
    return PROMPT / (middle - start), STEPS / (time.perf_counter() - middle)


def main() -> int:
    parser = argparse.ArgumentParser(description="Time a language model beside llama.cpp.")
    parser.add_argument("--bits", type=int, default=4, choices=FORMATS)
    parser.add_argument("--onnx", type=Path, help="a file that is quantised already")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--prompt", type=float, default=0.0, help="fail below this ratio")
    parser.add_argument("--decode", type=float, default=0.0, help="fail below this ratio")
    args = parser.parse_args()
    exact = tenfuse.load(ZOO / "smollm/model.onnx")
    graph = tenfuse.load(args.onnx) if args.onnx else tenfuse.quantize(exact, f"int{args.bits}")
    sides: dict[str, Side] = {
        "tenfuse": Ours(graph, args.threads),
        "llama.cpp": Peer(args.bits, args.threads),
    }
    prose = tokenizer(REPO)(" ".join(SENTENCES)).input_ids[:192]
    truth = log_probabilities(Ours(exact, args.threads), prose)
    losses = [
        float((np.exp(truth) * (truth - log_probabilities(side, prose))).sum(1).mean())
        for side in sides.values()
    ]
    turns = np.array([[speeds(side) for side in sides.values()] for _ in range(args.turns)])
    for name, (prompt, decode), loss in zip(sides, np.median(turns, 0), losses, strict=True):
        print(f"{name:10} prompt {prompt:6.0f}/s   decode {decode:6.1f}/s   loss {loss:.4f}")
    prompt, decode = (median(turns[:, 0, i] / turns[:, 1, i]) for i in (0, 1))
    loss = losses[0] / losses[1]
    print(f"tenfuse / llama.cpp: prompt {prompt:.2f}, decode {decode:.2f}, loss {loss:.2f}")
    return int(prompt < args.prompt or decode < args.decode or not loss <= 1.1)


if __name__ == "__main__":
    sys.exit(main())
