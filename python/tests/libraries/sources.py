"""The jobs' models: downloaded where they can be, and otherwise seeded, with the same signature.

Each is made in the current folder by the first engine to ask, so both engines run the same file.
"""

from pathlib import Path

import numpy as np


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    folder = Path("minilm")
    if not folder.exists():
        folder.mkdir()
        texts = ["config", "special_tokens_map", "tokenizer", "tokenizer_config"]
        for name in ["onnx/model.onnx", *(f"{text}.json" for text in texts)]:
            file = hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
            (folder / Path(name).name).symlink_to(file)
    return folder


def kokoro() -> tuple[str, str]:
    """The real model, and a file with one seeded voice."""
    from huggingface_hub import hf_hub_download

    style = np.random.default_rng(0).normal(0, 0.1, (1, 1, 256)).astype(np.float32)
    np.savez("voices.npz", seeded=style.repeat(510, 0))
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), "voices.npz"


def without_phase(kokoro: str) -> Path:
    """Kokoro, with zeros for the phases that its vocoder takes from an STFT.

    Many of those are angles of rounding errors, so ONNX Runtime's own audio changes by half with
    its optimisation level. All the rest of the model can be compared.
    """
    path = Path("kokoro.onnx")
    if not path.exists():
        import onnx

        model = onnx.load(kokoro)
        phase = "/decoder/decoder/generator/Where_1_output_0"
        (node,) = (node for node in model.graph.node if phase in node.output)
        real = "/decoder/decoder/generator/Gather_4_output_0"
        node.CopyFrom(onnx.helper.make_node("Sub", [real, real], [phase]))
        onnx.save(model, path)
    return path


def language_model() -> Path:
    """A small Llama, from Optimum's own exporter."""
    folder = Path("llama")
    if not folder.exists():
        import torch
        from optimum.exporters.onnx import onnx_export_from_model
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            initializer_range=0.3,
        )
        model = LlamaForCausalLM(config).eval()
        onnx_export_from_model(model, folder, task="text-generation-with-past")
    return folder


def yolo() -> Path:
    """YOLO11n, from the library's own exporter."""
    path = Path("yolo11n.onnx")
    if not path.exists():
        import cv2
        import torch
        from ultralytics import ASSETS, YOLO
        from ultralytics.data.augment import LetterBox

        torch.manual_seed(0)
        model = YOLO("yolo11n.yaml")
        # With their initial statistics, the normalisations would let the image fade to nothing.
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                torch.nn.init.constant_(layer.weight, 0.5)
                # Around 1, SiLU is nearly linear, so layers do not amplify each other's rounding.
                torch.nn.init.constant_(layer.bias, 1.0)
        images = [
            LetterBox(320)(image=cv2.imread(str(it)))[..., ::-1] for it in ASSETS.glob("*.jpg")
        ]
        with torch.no_grad():
            model.model.train()(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255)
        model.export(format="onnx", imgsz=320, dynamic=True, simplify=False)
    return path


def face_models() -> Path:
    """A detector with the signature of SCRFD, and a recogniser with that of ArcFace."""
    folder = Path("faces")
    if not folder.exists():
        folder.mkdir()
        _save(folder / "detector.onnx", *_detector())
        recogniser = """(float["None", 3, 112, 112] image) => (float[1, 512] embedding) {
            a = Conv<strides = [8, 8]>(image, filters)
            b = PRelu(a, slopes)
            c = Flatten(b)
            embedding = Gemm<transB = 1>(c, dense)
        }"""
        shapes = {"filters": (8, 3, 8, 8), "slopes": (8, 1, 1), "dense": (512, 8 * 14 * 14)}
        _save(folder / "recogniser.onnx", recogniser, shapes)
    return folder


def _detector() -> tuple[str, dict[str, tuple[int, ...]]]:
    nodes, outputs, shapes = [], [], {}
    for stride, source, channels, step in [
        (8, "image", 3, 8),
        (16, "f8", 16, 2),
        (32, "f16", 16, 2),
    ]:
        shapes[f"w{stride}"] = (16, channels, step, step)
        nodes.append(f"c{stride} = Conv<strides = [{step}, {step}]>({source}, w{stride})")
        nodes.append(f"f{stride} = Relu(c{stride})")
    # Each head gives two anchors for each cell. Few scores pass a half, and boxes are not empty.
    for head, width, last in [
        ("score", 1, "{0}_low = Sub({0}_rows, threshold) {0} = Sigmoid({0}_low)"),
        ("box", 4, "{0} = Exp({0}_rows)"),
        ("points", 10, "{0} = Identity({0}_rows)"),
    ]:
        for stride in (8, 16, 32):
            name = f"{head}{stride}"
            shapes[f"{name}_w"] = (2 * width, 16, 3, 3)
            outputs.append(f"float[?, {width}] {name}")
            nodes.append(f"""
                {name}_map = Conv<pads = [1, 1, 1, 1]>(f{stride}, {name}_w)
                {name}_last = Transpose<perm = [2, 3, 0, 1]>({name}_map)
                {name}_shape = Constant<value_ints = [-1, {width}]>()
                {name}_rows = Reshape({name}_last, {name}_shape)
                {last.format(name)}
            """)
    head = f'(float[1, 3, "?", "?"] image) => ({", ".join(outputs)}) <float threshold = {{0.9}}>'
    return f"{head} {{ {' '.join(nodes)} }}", shapes


def _save(path: Path, graph: str, shapes: dict[str, tuple[int, ...]]) -> None:
    import onnx.parser

    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 13]> main ' + graph)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)
