"""Trains with DistributedDataParallel on the tenfuse back end, and prints each step's loss.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/torch_ddp.py
python examples/torch_ddp.py --backend=eager    # one process gives the same losses
"""

import argparse
import json
import os

import torch
from torch import distributed, nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tenfuse")
    backend = parser.parse_args().backend
    rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 512), nn.Linear(512, 4))
    x = torch.randn(64, 16)
    x, target = x[rank::workers], x[rank::workers, :4].sin()
    if workers > 1:
        if os.environ["MASTER_ADDR"] == "127.0.0.1":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo")
        # The graph is compiled in a piece for each bucket, so that sending overlaps computing.
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    model = torch.compile(model, backend=backend)

    losses = []
    for _ in range(20):
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimiser.step()
        total = loss.detach()
        if workers > 1:
            distributed.all_reduce(total)
        losses.append(total.item() / workers)
    if rank == 0:
        print(json.dumps(losses))
    if workers > 1:
        distributed.barrier()  # so that no thread of gloo is still at work when Python exits
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
