"""Adapters, beside PEFT's."""

import numpy as np
import peft
import pytest
import torch
import transformers

import tenfuse

SIZES = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
HEADS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": (HEADS | {"intermediate_size": 48, "num_key_value_heads": 2}, ["q_proj", "down_proj"]),
    "gpt2": (HEADS | {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, ["c_attn"]),
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", MODELS)
def test_adapters_follow_peft_and_pass_both_ways(kind, tmp_path):
    def base():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    settings, targets = MODELS[kind]
    ids = torch.randint(50, (20, 2, 9), generator=torch.Generator().manual_seed(1))
    batches = [{"input_ids": each, "labels": each.clone()} for each in ids]
    torch.export.save(torch.export.export(base(), (), batches[0]), tmp_path / "model.pt2")
    theirs = peft.get_peft_model(base(), peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    theirs.save_pretrained(tmp_path / "first")

    graph = tenfuse.load_lora(tmp_path / "model.pt2", tmp_path / "first")
    names = {port.name for port in tenfuse.lora(tmp_path / "model.pt2", targets).weights}
    assert names == {port.name for port in graph.weights}
    schedule = tenfuse.optim.Cosine(20, warmup=3)
    trainer = tenfuse.Trainer(graph, tenfuse.optim.AdamW(lr=0.02), schedule=schedule)
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=0.02)
    scheduler, losses = transformers.get_cosine_schedule_with_warmup(optimizer, 3, 20), []
    for batch in batches:
        loss = theirs(**batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    np.testing.assert_allclose(trainer.fit(batches), losses, atol=1e-4)

    tenfuse.save_lora(trainer.graph(), tmp_path / "last")
    with torch.no_grad():
        want = peft.PeftModel.from_pretrained(base(), tmp_path / "last")(**batches[0]).logits
    merged = tenfuse.compile(tenfuse.merge_lora(trainer.graph()))
    np.testing.assert_allclose(merged.run(batches[0])["logits"], want, atol=1e-5)


def test_whole_weights_that_peft_saves_are_loaded(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    x = torch.randn(3, 4)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["2"], use_rslora=True)
    theirs = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, theirs.parameters()):
            parameter.normal_(std=0.1)
        theirs.save_pretrained(tmp_path)
        ours = tenfuse.compile(tenfuse.load_lora(tmp_path / "model.pt2", tmp_path))
        np.testing.assert_allclose(ours.run({"input": x})["output"], theirs(x), atol=1e-6)
