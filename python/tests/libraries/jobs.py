"""Each library's main job, as its own documentation would have it. `compare.py` runs this.

Usage: jobs.py LIBRARY ENGINE. The results go to ENGINE.npz. Both engines run in one folder, where
the first leaves the models. Libraries are imported late, so that tenfuse can take its place first.
"""

import pickle
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sources

Results = dict[str, np.ndarray]

# Ends the name of a result that ONNX Runtime gives a second time, at another optimisation level.
AGAIN = ", again"

TEXTS = ["A compiler turns a model into a program.", "Rain.", "Two cats sleep on a warm wall."]


def insightface() -> Results:
    from insightface.app import FaceAnalysis
    from insightface.data import get_image

    app = FaceAnalysis(str(sources.face_models()))
    app.prepare(ctx_id=-1, det_size=(320, 320))
    image = get_image("t1")
    faces = app.get(image)
    results = {key: [face[key] for face in faces] for key in ("bbox", "kps", "embedding")}
    recogniser = pickle.loads(pickle.dumps(app.models["recognition"]))
    return results | {"embedding after pickling": recogniser.get(image, faces[0])}


def fastembed() -> Results:
    from fastembed import TextEmbedding

    folder = str(sources.minilm())
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
    return {"texts": list(model.embed(TEXTS)), "query": list(model.query_embed("weather"))}


def optimum() -> Results:
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction
    from sentence_transformers import SentenceTransformer
    from transformers import AutoTokenizer

    folder = str(sources.minilm())
    results = {"sentences": SentenceTransformer(folder, backend="onnx", device="cpu").encode(TEXTS)}
    tokens = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    encoder = ORTModelForFeatureExtraction.from_pretrained(folder)
    decoder = ORTModelForCausalLM.from_pretrained(sources.language_model())
    prompt = tokens["input_ids"][:1] % decoder.config.vocab_size
    for way in ("run", "bound"):
        encoder.use_io_binding = decoder.use_io_binding = way == "bound"
        results[f"features, {way}"] = encoder(**tokens).last_hidden_state.numpy()
        results[f"generated, {way}"] = decoder.generate(prompt, max_new_tokens=8).numpy()
    return results


def spectrogram(audio: np.ndarray) -> np.ndarray:
    """Magnitudes by time and frequency, compressed roughly as the ear does."""
    frames = np.lib.stride_tricks.sliding_window_view(audio, 1024)[::256]
    return abs(np.fft.rfft(frames * np.hanning(1024))) ** 0.3


def kokoro() -> Results:
    import onnxruntime
    from kokoro_onnx import Kokoro

    model, voices = sources.kokoro()

    def speak(speaker: Kokoro, *texts: str) -> np.ndarray:
        return np.concatenate([speaker.create(it, voice="seeded", trim=False)[0] for it in texts])

    texts = "Hi.", "Rain.", "Hello from a compiler."
    results = {"spectrogram": spectrogram(speak(Kokoro(model, voices), *texts))}
    if onnxruntime.InferenceSession.__module__.startswith("onnxruntime"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        speaker = Kokoro.from_session(onnxruntime.InferenceSession(model, options), voices)
        results["spectrogram" + AGAIN] = spectrogram(speak(speaker, *texts))
    session = onnxruntime.InferenceSession(sources.without_phase(model))
    return results | {"audio without phase": speak(Kokoro.from_session(session, voices), texts[2])}


def ultralytics() -> Results:
    from ultralytics import ASSETS, YOLO

    model = YOLO(sources.yolo(), task="detect")
    found = model.predict(
        [ASSETS / "bus.jpg", ASSETS / "zidane.jpg"], imgsz=320, conf=1e-6, max_det=10
    )
    boxes = np.concatenate([each.boxes.data.numpy() for each in found])
    return {"boxes": boxes[:, :4], "scores": boxes[:, 4], "classes": boxes[:, 5]}


class Job(NamedTuple):
    run: Callable[[], Results]
    tolerance: float = 1e-4


JOBS = {
    # A face is cropped to bytes, so the last bit of a key point can change some pixels by one.
    "insightface": Job(insightface, 5e-3),
    "fastembed": Job(fastembed),
    "optimum": Job(optimum),
    # The model takes sines of thousands of radians, which f32 holds to about 1e-3.
    "kokoro-onnx": Job(kokoro, 2e-2),
    "ultralytics": Job(ultralytics, 1e-3),
}

if __name__ == "__main__":
    library, engine = sys.argv[1:]
    if engine == "tenfuse":
        import tenfuse

        tenfuse.install_as_onnxruntime()
    np.savez(f"{engine}.npz", **JOBS[library].run())
    assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith(engine)
