"""Training steps, against PyTorch's."""

from __future__ import annotations

import torch

import tenfuse

from .measure import Bench, agreement
from .models import bert_loss
from .results import Found

RATE, STEPS = 0.01, 3


def steps(bench: Bench) -> Found:
    model = bert_loss(1, 1, 8, 20) if bench.rehearsal else bert_loss(4, 12, 512, 1000)
    trainer = tenfuse.Trainer(bench.graph(model), tenfuse.optim.SGD(lr=RATE), target="cuda")
    before = {name: x.clone() for name, x in model.weights.items()}
    eager = bench.module(model)
    weights = {name: eager.get_buffer(name).requires_grad_() for name in before}
    optimizer = torch.optim.SGD(weights.values(), RATE)

    def eager_step() -> torch.Tensor:
        with torch.enable_grad():
            loss = eager(*bench.upload(model.inputs.values()))
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        return loss.detach().cpu()

    def own_step() -> torch.Tensor:
        return torch.from_numpy(trainer.step(model.inputs)["y"]).reshape(())

    def outcome(losses: list[torch.Tensor], after: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        changes = [(after[name].cpu() - x).flatten() for name, x in before.items()]
        return [torch.stack(losses), torch.cat(changes)]

    expected = outcome([eager_step() for _ in range(STEPS)], weights)
    losses = [own_step() for _ in range(STEPS)]
    got = outcome(losses, {name: torch.tensor(x) for name, x in trainer.weights().items()})
    # A change is a small difference of weights that were rounded.
    record = agreement(got, expected, 1e-2)
    times = {"us": bench.wall_time(own_step), "eager_us": bench.wall_time(eager_step)}
    yield "a training step", {**record, **times}
