"""Tiny seeded language models, as folders, and a plain NumPy Llama to compare them with."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[Any]]

END, VOCABULARY = 256, 257
CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
    "tie_word_embeddings": True,
}
TEMPLATE = (
    "{% for x in messages %}{{ x.role.upper() }}: {{ x.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT: {% endif %}{{ hint }}"
)


def write_json(folder: Path, **files: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def write_tokenizer(folder: Path) -> None:
    """Each byte of a text is the token with that number."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": END}
    tokenizer = {
        "added_tokens": [{"id": END, "content": "</s>", "special": True, **flags}],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "ByteFallback"},
    }
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    write_json(folder, tokenizer=tokenizer, tokenizer_config=settings)


def write_safetensors(path: Path, weights: Weights) -> None:
    header, end = {}, 0
    for name, x in weights.items():
        dtype = {"float32": "F32", "bfloat16": "BF16"}[x.dtype.name]
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
        end += x.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # Only aligned weights can stay mapped.
    parts = [len(text).to_bytes(8, "little"), text, *(x.tobytes() for x in weights.values())]
    path.write_bytes(b"".join(parts))


def llama_weights() -> Weights:
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (VOCABULARY, 32),
        "model.norm": (32,),
    }
    for layer in range(2):
        own: dict[str, tuple[int, ...]] = {
            "input_layernorm": (32,),
            "post_attention_layernorm": (32,),
            **{f"self_attn.{x}_proj": (16 if x in "kv" else 32, 32) for x in "qkvo"},
            **{f"mlp.{x}_proj": (64, 32) for x in ("gate", "up")},
            "mlp.down_proj": (32, 64),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    draw = np.random.default_rng(0).standard_normal
    return {
        f"{name}.weight": draw(shape, np.float32) * (1 if len(shape) == 1 else 0.3)
        for name, shape in shapes.items()
    }


def write_llama(folder: Path, **config: object) -> Path:
    """It says only lower-case letters, and never ends."""
    others = [token for token in range(VOCABULARY) if not ord("a") <= token <= ord("z")]
    write_json(folder, config=CONFIG | config, generation_config={"suppress_tokens": others})
    write_tokenizer(folder)
    write_safetensors(folder / "model.safetensors", llama_weights())
    return folder


def llama_logits(weights: Weights, tokens: list[int]) -> Any:
    def weight(name: str) -> Any:
        return weights[f"model.{name}.weight"].astype(np.float64)

    def norm(x: Any, name: str) -> Any:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight(name)

    def heads(x: Any, name: str) -> Any:
        y = (x @ weight(name).T).reshape(len(tokens), -1, 8).swapaxes(0, 1)
        return y.repeat(4 // len(y), 0)

    turns = np.exp(1j * np.outer(range(len(tokens)), 1e4 ** (-np.arange(4) / 4)))
    x = weight("embed_tokens")[tokens]
    for at in ("layers.0", "layers.1"):
        y = norm(x, f"{at}.input_layernorm")
        q, k, v = (heads(y, f"{at}.self_attn.{part}_proj") for part in "qkv")
        q, k = ((z[..., :4] + 1j * z[..., 4:]) * turns for z in (q, k))
        scores = np.tril(np.exp((q @ k.conj().swapaxes(1, 2)).real / 8**0.5))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + mixed @ weight(f"{at}.self_attn.o_proj").T
        y = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (y @ weight(f"{at}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{at}.mlp.down_proj").T
    return norm(x, "norm") @ weight("embed_tokens").T


def greedy(prompt: str, count: int, weights: Weights | None = None) -> str:
    """What the model of `write_llama` adds to a prompt."""
    tokens, weights = list(prompt.encode().replace(b"</s>", b"\xff")), weights or llama_weights()
    tokens = [END if token == 0xFF else token for token in tokens]
    for _ in range(count):
        letters = llama_logits(weights, tokens)[-1, ord("a") : ord("z") + 1]
        tokens.append(ord("a") + int(letters.argmax()))
    return bytes(tokens[-count:]).decode()
