"""A time-conditioned residual block, as in a diffusion U-Net, in three precisions.

    python examples/diffusion_block.py

Its weights are seeded. Those of `block` have the names of diffusers' `ResnetBlock2D`.
"""

from __future__ import annotations

import numpy as np

import tenfuse
from tenfuse import Spec, Var, nn, ops


class ResidualBlock(nn.Module):
    """Two convolutions, with a shift between them that depends on the time."""

    def __init__(self, channels: int, time_width: int) -> None:
        self.norm1 = nn.GroupNorm(8, channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.time_emb_proj = nn.Linear(time_width, channels)
        self.norm2 = nn.GroupNorm(8, channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Var, time: Var) -> Var:
        hidden = self.conv1(ops.silu(self.norm1(x)))
        hidden = hidden + self.time_emb_proj(ops.silu(time))[:, :, None, None]
        change: Var = self.conv2(ops.silu(self.norm2(hidden)))
        return x + change


class Denoiser(nn.Module):
    """The block with its timestep path."""

    def __init__(self, channels: int) -> None:
        self.time_proj = nn.Timesteps(320, flip_sin_to_cos=True, downscale_freq_shift=0)
        self.time_embedding = nn.TimestepEmbedding(320, 4 * channels)
        self.block = ResidualBlock(channels, 4 * channels)

    def forward(self, x: Var, t: Var) -> dict[str, Var]:
        sinusoids = self.time_proj(t)
        return {"y": self.block(x, self.time_embedding(sinusoids)), "sinusoids": sinusoids}


def errors() -> dict[str, dict[str, float]]:
    """The largest difference from float32 of each output, in each half type."""
    x = np.random.default_rng(0).standard_normal((2, 32, 12, 16))
    t = np.array([981, 12.5], np.float32)
    results = {}
    for dtype in ("float32", "float16", "bfloat16"):
        nn.manual_seed(0)
        image = Spec(("batch", 32, "height", "width"), dtype)
        # The timesteps stay in float32: in bfloat16, 981 would be 980.
        graph = tenfuse.trace(Denoiser(32).to(dtype), x=image, t=Spec(("batch",), "float32"))
        results[dtype] = tenfuse.compile(graph).run({"x": x.astype(image.dtype), "t": t})
    exact = results.pop("float32")
    return {
        dtype: {name: float(abs(y.astype("float32") - exact[name]).max()) for name, y in ys.items()}
        for dtype, ys in results.items()
    }


if __name__ == "__main__":
    for dtype, outputs in errors().items():
        print(dtype, *(f"{name} within {error:.1e}" for name, error in outputs.items()), sep="  ")
