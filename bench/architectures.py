"""Build 20 architectures that the zoo lacks, with seeded weights and in the zoo's layout.

    python architectures.py --out DIR [NAME...]
    python race.py --zoo DIR

Each has its published widths. Some have fewer layers, which repeat the same kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import zoo
from common import ZOO
from zoo import BATCH, TOKENS, Flat, Spec, images, randomise

OPSET = 18


def single(module: nn.Module, x: Tensor, axes: dict[int, str], call: Callable[..., Tensor]) -> Spec:
    """A model of one input and one output."""
    flat = Flat(module, lambda m, x: [call(m, x)])
    return Spec("legacy", {"a": {"x": x}}, flat, ["y"], {"x": axes}, {"x": x}, OPSET)


def vision(name: str, side: int = 224, **options: Any) -> Spec:
    import torchvision

    model = randomise(torchvision.models.get_model(name, weights=None, **options))

    def call(m: nn.Module, x: Tensor) -> Tensor:
        result: Tensor | dict[str, Tensor] = m(x)
        return result["out"] if isinstance(result, dict) else result

    return single(model, images(1, side, side), BATCH, call)


def transformer(kind: str, x: Callable[[], Tensor], axes: dict[int, str], **settings: Any) -> Spec:
    """The first output of a transformers class, from its default configuration and `settings`."""
    import transformers

    build = getattr(transformers, kind)
    model = build(build.config_class(**settings)).eval()
    return single(model, x(), axes, lambda m, x: m(x)[0])


def ids() -> Tensor:
    return torch.randint(5, 20_000, (1, 128))


def wave() -> Tensor:
    return torch.from_numpy(zoo.audio(2))[None] * 10


def picture(side: int) -> Callable[[], Tensor]:
    return partial(images, 1, side, side)


def retinanet() -> Spec:
    """The backbone, the pyramid and both heads, without the choice of boxes."""
    from torchvision.models.detection import retinanet_resnet50_fpn_v2

    model = retinanet_resnet50_fpn_v2(weights=None, weights_backbone=None, num_classes=20).eval()
    randomise(model.backbone)

    def call(m: Any, x: Tensor) -> Tensor:
        return torch.cat(list(m.head(list(m.backbone(x).values())).values()), -1)

    return single(model, images(1, 256, 256), BATCH, call)


def recurrent(kind: type[nn.LSTM | nn.GRU], width: int, layers: int, batch: int) -> Spec:
    """A bidirectional tagger."""
    parts = nn.ModuleList(
        [
            nn.Embedding(20_000, width),
            kind(width, width, layers, batch_first=True, bidirectional=True),
            nn.Linear(2 * width, 48),
        ]
    )
    x = ids().repeat(batch, 1)
    return single(parts, x, {1: "length"}, lambda m, x: m[2](m[1](m[0](x))[0]).log_softmax(-1))


FOUR = {"num_hidden_layers": 4}
BUILDERS: zoo.Builders = {
    "efficientnet_b0": partial(vision, "efficientnet_b0"),
    "convnext_tiny": partial(vision, "convnext_tiny"),
    "resnext50": partial(vision, "resnext50_32x4d"),
    "densenet121": partial(vision, "densenet121"),
    "shufflenet_v2": partial(vision, "shufflenet_v2_x1_0"),
    "regnet_y": partial(vision, "regnet_y_800mf"),
    "squeezenet": partial(vision, "squeezenet1_1"),
    "googlenet": partial(vision, "googlenet", aux_logits=False, init_weights=True),
    "swin_t": partial(vision, "swin_t"),
    "deeplab": partial(vision, "deeplabv3_mobilenet_v3_large", 320, weights_backbone=None),
    "segformer": partial(transformer, "SegformerForSemanticSegmentation", picture(256), BATCH),
    "retinanet": retinanet,
    "yolos": partial(
        transformer, "YolosForObjectDetection", picture(256), BATCH, image_size=[256, 256], **FOUR
    ),
    "wav2vec2": partial(transformer, "Wav2Vec2Model", wave, BATCH, **FOUR),
    "conformer": partial(transformer, "Wav2Vec2ConformerModel", wave, BATCH, num_hidden_layers=2),
    "t5_encoder": partial(transformer, "T5EncoderModel", ids, TOKENS),
    "deberta": partial(
        transformer,
        "DebertaV2Model",
        ids,
        TOKENS,
        vocab_size=20_000,
        hidden_size=768,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        **FOUR,
    ),
    "mobilebert": partial(transformer, "MobileBertModel", ids, TOKENS, num_hidden_layers=8),
    "lstm_tagger": partial(recurrent, nn.LSTM, 256, 2, 8),
    "gru_tagger": partial(recurrent, nn.GRU, 128, 1, 1),
}

if __name__ == "__main__":
    sys.exit(zoo.main(BUILDERS, ZOO.with_name("architectures")))
