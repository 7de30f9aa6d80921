"""Small, seeded models from four libraries against eager mode, with no fallback."""

import warnings

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import tenfuse

with warnings.catch_warnings(action="ignore"):
    import diffusers
    import timm
    import torchvision
    import transformers

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 8}
TWO_SIDED = {
    "d_model": 32,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 48)]
    },
}
BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
BATCH, BATCH_AND_LENGTH = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


def tokens(step):
    ids = torch.randint(3, 90, (2 + step, 7 + 4 * step))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def both_sides(step):
    return tokens(step) | {"decoder_input_ids": torch.randint(3, 90, (2 + step, 4 + step))}


def language(kind, inputs=tokens, **settings):
    def build():
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=100, pad_token_id=0, use_cache=False, **settings
        )
        return transformers.AutoModel.from_config(config, dtype=torch.float32)

    return build, inputs, BATCH_AND_LENGTH


def images(build, name="x", side=32, varies=False):
    def inputs(step):
        return {name: torch.randn(4 + step, 3, *[side + 32 * step * varies] * 2)}

    return build, inputs, BATCH | ({2: Dim.AUTO, 3: Dim.AUTO} if varies else {})


def from_timm(name, side=32, varies=False, **settings):
    return images(lambda: timm.create_model(name, num_classes=5, **settings), "x", side, varies)


def from_torchvision(name, side=64, **settings):
    return images(lambda: torchvision.models.get_model(name, num_classes=5, **settings), "x", side)


def vision(kind, **settings):
    def build():
        config = transformers.AutoConfig.for_model(kind, image_size=32, **settings)
        return transformers.AutoModel.from_config(config, dtype=torch.float32)

    return images(build, "pixel_values")


def denoiser(build, channels, **more):
    def inputs(step):
        given = {name: torch.randn(2 + step, *shape) for name, shape in more.items()}
        noisy = torch.randn(2 + step, channels, 8, 8)
        return {"sample": noisy, "timestep": torch.arange(2 + step) * 90, **given}

    return build, inputs, BATCH


MODELS = {
    "bert": language("bert", **SMALL),
    "roberta": language("roberta", **SMALL),
    "albert": language("albert", embedding_size=16, **SMALL),
    "distilbert": language("distilbert", dim=32, hidden_dim=48, n_heads=4, n_layers=2),
    "modernbert": language("modernbert", local_attention=4, **SMALL),
    "gpt2": language("gpt2", n_embd=32, n_head=4, n_layer=2),
    "gpt_neox": language("gpt_neox", **SMALL),
    "llama": language("llama", **GROUPED),
    "mistral": language("mistral", sliding_window=4, **GROUPED),
    "qwen3": language("qwen3", **GROUPED),
    "gemma2": language("gemma2", sliding_window=4, **GROUPED),
    "phi": language("phi", **SMALL),
    "t5": language("t5", both_sides, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4),
    "bart": language("bart", both_sides, **TWO_SIDED),
    "clip_vision": vision("clip_vision_model", patch_size=8, **SMALL),
    "dinov2": vision("dinov2", patch_size=8, **SMALL),
    "vit": from_timm("vit_tiny_patch16_224", img_size=32, depth=2),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        embed_dim=12,
        depths=(2, 2),
        num_heads=(2, 4),
        window_size=4,
    ),
    "convnext": from_timm("convnext_atto", 64, True, depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "mixer": images(lambda: timm.models.MlpMixer(5, 32, patch_size=8, num_blocks=2, embed_dim=32)),
    "efficientnet": from_timm("test_efficientnet", 64, True),
    "nfnet": from_timm("test_nfnet", 64),
    "mobilenet_v3": from_timm("mobilenetv3_small_050", 64),
    "resnet": images(
        lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 5),
        side=64,
        varies=True,
    ),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "shufflenet": images(
        lambda: torchvision.models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 32, 32], 5), side=64
    ),
    "densenet": images(lambda: torchvision.models.DenseNet(4, (2, 2), 8, num_classes=5)),
    "unet": denoiser(
        lambda: diffusers.UNet2DModel(
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
            **BLOCKS,
        ),
        3,
    ),
    "conditional_unet": denoiser(
        lambda: diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
            **BLOCKS,
        ),
        4,
        encoder_hidden_states=(5, 8),
    ),
    "autoencoder": images(
        lambda: diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            **BLOCKS,
        ),
        "sample",
        16,
    ),
}


def near(got, wanted, tolerance):
    got, wanted = (torch.cat([torch.as_tensor(x).flatten() for x in xs]) for xs in (got, wanted))
    assert (got - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("name", MODELS)
def test_as_a_file_with_dynamic_sizes(name, tmp_path):
    build, inputs, varying = MODELS[name]
    model, example = build().eval(), inputs(0)
    program = torch.export.export(
        model, (), example, dynamic_shapes=dict.fromkeys(example, varying)
    )
    torch.export.save(program, tmp_path / "model.pt2")
    module = tenfuse.compile(tmp_path / "model.pt2", "cpu")
    for given in (example, inputs(1)):
        with torch.no_grad():
            near(module.run(given).values(), tree_leaves(model(**given)), 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_through_the_back_end_with_gradients(name):
    build, inputs, _ = MODELS[name]
    model, given = build().eval(), inputs(0)
    # Batch norms train, and nothing is random.
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.train()

    def results(call):
        y = tree_leaves(call(**given))[0]
        weights = torch.arange(y.numel()).cos().view_as(y)
        parameters = [x for x in model.parameters() if x.requires_grad]
        return [y.detach()], torch.autograd.grad(y, parameters, weights, materialize_grads=True)

    compiled = torch.compile(model, backend="tenfuse", options={"fallback": False})
    (y, gradients), (wanted, wanted_gradients) = results(compiled), results(model)
    near(y, wanted, 1e-4)
    if any(isinstance(part, torch.nn.ReLU) for part in model.modules()) and "x" in given:
        # Eager mode's own rounding can put a ReLU on the other side of 0.
        given["x"] = given["x"].double()
        wanted_gradients = results(model.double())[1]
    near(gradients, wanted_gradients, 2e-3)
