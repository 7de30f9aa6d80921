"""Fine-tune an imported MiniLM to tell praise from complaint, negations included.

    pip install . huggingface_hub tqdm
    python examples/finetune.py

The sentences are generated. Half of the test ones use adjectives that training never shows.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import trange

import tenfuse
from tenfuse import Spec, Var, nn, ops

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
THINGS = ["soup", "film", "hotel", "song", "novel", "train", "garden", "lecture"]
MANNERS = [["was"], ["was", "really"], ["was", "not"], ["was", "never", "very"]]
PRAISE = ["good", "great", "lovely", "pleasant", "superb", "nice", "wonderful", "excellent"]
COMPLAINT = ["bad", "awful", "dull", "poor", "nasty", "dreadful", "terrible", "horrible"]
SEEN, UNSEEN = slice(0, 6), slice(6, None)

Batch = dict[str, NDArray[np.int64]]


def sentences(rng: np.random.Generator, ids: dict[str, int], count: int, which: slice) -> Batch:
    """Draw labelled sentences, padded to the longest. Each word is one token."""
    rows, labels = [], []
    for _ in range(count):
        praising, manner = rng.integers(2), MANNERS[rng.integers(len(MANNERS))]
        adjective = rng.choice((PRAISE if praising else COMPLAINT)[which])
        words = ["[CLS]", "the", rng.choice(THINGS), *manner, adjective, "[SEP]"]
        rows.append([ids[word] for word in words])
        labels.append(praising ^ bool({"not", "never"} & set(manner)))
    length = max(map(len, rows))
    tokens = np.array([row + [0] * (length - len(row)) for row in rows])
    mask = np.array([[1] * len(row) + [0] * (length - len(row)) for row in rows])
    return {"tokens": tokens, "mask": mask, "labels": np.array(labels)}


def classifier(encoder: tenfuse.Graph) -> tenfuse.Graph:
    """Put a linear head and a loss on the mean of the encoder's last hidden states."""
    head = nn.Linear(int(encoder.outputs[0].shape[-1]), 2)

    def forward(tokens: Var, mask: Var, labels: Var) -> dict[str, Var]:
        types = ops.zeros_like(tokens)
        outputs = encoder(input_ids=tokens, attention_mask=mask, token_type_ids=types)
        shares = mask.to("float32")[:, :, None]
        logits = head((outputs["last_hidden_state"] * shares).sum(1) / shares.sum(1))
        return {"loss": ops.cross_entropy(logits, labels), "logits": logits}

    rows = Spec(("batch", "length"), "int64")
    return tenfuse.trace(forward, tokens=rows, mask=rows, labels=Spec(("batch",), "int64"))


def accuracy(graph: tenfuse.Graph, batch: Batch) -> float:
    """The share of a batch that a classifier gets right."""
    logits = tenfuse.compile(graph).run(batch)["logits"]
    return float(np.mean(logits.argmax(1) == batch["labels"]))


def download(name: str) -> Path:
    """Fetch a file of the model, once."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def main() -> None:
    """Train, and print the accuracy before and after."""
    parser = argparse.ArgumentParser(description="Fine-tune a BERT-like encoder.")
    parser.add_argument("--model", type=Path, help=f"the default is {REPOSITORY}")
    parser.add_argument("--vocabulary", type=Path, help="its vocab.txt")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rate", type=float, default=1e-4, help="the highest learning rate")
    parser.add_argument("--checkpoint", type=Path, help="a .safetensors file to resume and save")
    args = parser.parse_args()
    vocabulary = (args.vocabulary or download("vocab.txt")).read_text(encoding="utf-8")
    ids = {word: number for number, word in enumerate(vocabulary.split("\n"))}
    graph = classifier(tenfuse.load(args.model or download("onnx/model.onnx")))

    tests = [sentences(np.random.default_rng(0), ids, 256, which) for which in (SEEN, UNSEEN)]
    trainer = tenfuse.Trainer(graph, tenfuse.optim.AdamW(), clip_norm=1.0)
    if args.checkpoint and args.checkpoint.exists():
        trainer.load_checkpoint(args.checkpoint)
    progress = trange(trainer.steps, args.steps, desc=f"training on {trainer.device}")
    for step in progress:
        # The rate rises for a tenth of the run, and then falls to nothing.
        rate = args.rate * min((step + 1) * 10 / args.steps, 1 - step / args.steps)
        batch = sentences(np.random.default_rng(step + 1), ids, 16, SEEN)
        progress.set_postfix(loss=f"{trainer.step(batch, lr=rate)['loss']:.3f}", refresh=False)
    if args.checkpoint:
        trainer.save_checkpoint(args.checkpoint)
    trained = trainer.graph()
    for name, batch in zip(("seen", "unseen"), tests, strict=True):
        before, after = accuracy(graph, batch), accuracy(trained, batch)
        print(f"accuracy on {name} adjectives: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
