"""Transformers' loops and PyTorch's distributed training, on compiled models."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

EXAMPLE = Path(__file__).parents[3] / "examples/torch_ddp.py"


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=60,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def test_the_trainer_follows_eager_mode(tmp_path):
    import transformers

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 60, (12, 9))]

    def losses(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            num_train_epochs=2,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        return torch.tensor([x["loss"] for x in trainer.state.log_history if "loss" in x])

    model = llama()
    wanted = losses(copy.deepcopy(model))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    model.compile(backend="tenfuse", options={"fallback": False})
    assert_close(losses(model), wanted, rtol=1e-3, atol=1e-3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_follows_eager_mode(cache):
    model, prompt = llama().eval(), torch.randint(3, 60, (2, 5))
    settings = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": cache}
    wanted = model.generate(prompt, **settings)
    options = {"fallback": False, "freeze": True}
    model.forward = torch.compile(model.forward, backend="tenfuse", options=options)
    assert_close(model.generate(prompt, **settings), wanted)


def test_two_workers_follow_one_process():
    def losses(*command):
        printed = subprocess.run([sys.executable, *command], check=True, stdout=subprocess.PIPE)
        return torch.tensor(json.loads(printed.stdout))

    run = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    wanted = losses(EXAMPLE, "--backend=eager")
    assert wanted[-1] < wanted[0] / 2
    assert_close(losses(*run, EXAMPLE), wanted, rtol=1e-4, atol=1e-4)


def test_rust_fine_tunes_an_encoder_for_pytorch_to_load(tmp_path):
    import transformers
    from safetensors.torch import load_file, save_file

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=60, num_hidden_layers=2, **sizes, **still)
    model, ids = transformers.BertModel(config).eval(), torch.randint(1, 60, (3, 7))
    inputs, target = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, torch.randn(3, 32)
    files = [tmp_path / name for name in ("model.pt2", "batch.safetensors", "tuned.safetensors")]
    torch.export.save(torch.export.export(model, (), inputs), files[0])
    save_file(inputs | {"target": target}, files[1])
    run = ["cargo", "run", "--locked", "--quiet", "--package", "finetune", "--", *files]
    subprocess.run([*run, "--steps=5"], check=True, cwd=EXAMPLE.parent)

    twin = copy.deepcopy(model)
    optimiser = torch.optim.Adam(twin.parameters(), lr=1e-4)
    for _ in range(5):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(twin(**inputs)[0].mean(1), target).backward()
        optimiser.step()
    before = model(**inputs)[0]
    assert not model.load_state_dict(load_file(files[2]), strict=False).unexpected_keys
    assert_close(model(**inputs)[0], twin(**inputs)[0], rtol=1e-3, atol=1e-3)
    assert (model(**inputs)[0] - before).abs().max() > 0.02
