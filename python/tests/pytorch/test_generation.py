"""Generating text, against transformers. The real models are downloaded and exported once."""

import functools
import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from exports import export, snapshot

import tenfuse

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 64
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", **ORIGINAL}
TUNED = {"beta_fast": 2, "beta_slow": 0.1, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
SMALL = {
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "tuned yarn": ("llama", {"rope_parameters": YARN | TUNED}),
    "qwen3": ("qwen3", {"head_dim": 24}),
}


def small(folder, kind, settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for vector in (x for x in model.parameters() if x.ndim == 1):
            vector.add_(torch.randn_like(vector) * 0.2)
    model.save_pretrained(folder, max_shard_size="100KB")
    vocabulary = {f"w{at}": at for at in range(96)}
    tokenizer = {"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return model


def greedy(model, tokens, steps=STEPS, **options):
    tokens = torch.tensor([tokens])
    mask = torch.ones_like(tokens)
    all = model.generate(tokens, attention_mask=mask, max_new_tokens=steps, **options)[0].tolist()
    return all[1 if model.config.is_encoder_decoder else tokens.shape[1] :]


def assert_same(generator, prompts, wanted, steps=STEPS, **options):
    """Alone, and in a batch."""
    assert [generator.complete(x, steps, **options)[0].tokens for x in prompts] == wanted
    assert [one.tokens for one in generator.complete(prompts, steps, **options)] == wanted


@pytest.mark.parametrize("name", SMALL)
def test_the_llama_family(name, tmp_path):
    model = small(tmp_path, *SMALL[name])
    generator, tokens = tenfuse.Generator(tmp_path), torch.randint(96, (2, 60))
    logits = tenfuse.compile(generator.graph).run({"input_ids": tokens})["logits"]
    np.testing.assert_allclose(logits, model(tokens).logits.detach(), atol=2e-4)
    assert {x.name for x in generator.graph.weights} == dict(model.named_parameters()).keys()
    prompts = [tokens[0, :3].tolist(), tokens[1, :20].tolist()]
    assert_same(generator, prompts, [greedy(model, x, 24) for x in prompts], 24)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.3},
        {"temperature": 0.8, "top_k": 0},
        {"temperature": 1.5, "top_k": 0, "top_p": 0.7},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_sampling_has_the_same_distribution(options, tmp_path):
    model, prompt, draws = small(tmp_path, "llama", {}), list(range(0, 96, 8)), 20000
    report = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    scores = model.generate(torch.tensor([prompt]), max_new_tokens=1, **report, **options).scores
    means = scores[0][0].double().softmax(0).numpy() * draws
    done = tenfuse.Generator(tmp_path).complete([prompt] * draws, 1, seed=0, **options)
    counts = np.bincount([one.tokens[0] for one in done], minlength=96)
    assert not counts[means == 0].any()
    # The rare tokens share a cell.
    cells = [(x, y) for x, y in zip(counts, means, strict=True) if y >= 5]
    cells += [(counts[means < 5].sum(), rest)] if (rest := means[means < 5].sum()) else []
    statistic = sum((count - mean) ** 2 / mean for count, mean in cells)
    chance = torch.special.gammaincc(*torch.tensor([len(cells) - 1, statistic]) / 2)
    assert len(cells) > 5 and chance > 0.001


@functools.cache
def smollm():
    """Prompts, their tokens, and what follows them."""
    folder = snapshot(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Tell a long story about a 🦀."}]
    tokens = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]]
    tokens += tokenizer(["Once upon a time", "Gravity is"])["input_ids"]
    wanted = [greedy(model, x) for x in tokens]
    assert len(wanted[0]) == STEPS
    texts = tokenizer.batch_decode(wanted, skip_special_tokens=True)
    return [chat, "Once upon a time", "Gravity is"], tokens, wanted, texts


@pytest.mark.parametrize("form", ["safetensors", "onnx"])
def test_smollm(form):
    prompts, tokens, wanted, texts = smollm()
    folder = export(SMOL, "text-generation-with-past") if form == "onnx" else snapshot(SMOL)
    generator = tenfuse.Generator(folder)
    assert [generator.encode(x) for x in prompts] == tokens
    assert_same(generator, prompts, wanted)
    assert "".join(generator.stream(prompts[0], STEPS)) == texts[0]


def test_smollm_answers_in_four_bits():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in tenfuse.Generator(snapshot(SMOL), "int4").generate(question)


def test_t5():
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(snapshot(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot(name))
    story = (
        "The old house by the river has a red roof, and every morning the children who live there "
        "walk across the bridge to the school in the village, where their teacher, who came from "
        "the city many years ago, tells them about mountains, oceans, forests and deserts, and in "
        "the evening they come home, feed the chickens and help their parents in the garden."
    )
    prompts = [f"translate English to {x}" for x in (f"French: {story}", "German: Good morning.")]
    wanted = [greedy(model, x) for x in tokenizer(prompts)["input_ids"]]
    assert len(wanted[0]) == STEPS
    generator = tenfuse.Generator(export(name, "text2text-generation-with-past"))
    assert_same(generator, prompts, wanted)
    assert generator.generate(prompts[1]) == tokenizer.decode(wanted[1], skip_special_tokens=True)


@pytest.mark.parametrize("options", [{}, {"language": "de", "task": "translate"}], ids=str)
def test_whisper(options, tmp_path):
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(snapshot(name))
    time = np.arange(80000) / 16000
    sounds = [np.sin(2000 * time + 90 * np.sin(9 * time)), np.sin(900 * time**2) * (time % 1 < 0.5)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(snapshot(name))
    features = extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    # With no words to hear it would end at once, so both sides are told to go on.
    folder = export(name, "automatic-speech-recognition-with-past")
    shutil.copytree(folder, tmp_path, copy_function=os.symlink, dirs_exist_ok=True)
    path = tmp_path / "generation_config.json"
    config = json.loads(path.read_text()) | {"min_new_tokens": STEPS}
    path.unlink()
    path.write_text(json.dumps(config))
    lengths = {"min_new_tokens": STEPS, "max_new_tokens": STEPS}
    wanted = [model.generate(x[None], **lengths, **options)[0].tolist() for x in features]
    assert len(wanted[0]) == STEPS
    assert_same(tenfuse.Generator(tmp_path), list(features), wanted, **options)
