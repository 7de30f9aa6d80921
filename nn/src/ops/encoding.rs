//! Sinusoidal encodings of time and position.

use tenfuse_ops::encoding::{Frequencies, rotate};
use tenfuse_ops::pad::pad_axis;

use super::prelude::*;
use super::promote::real;
use super::{cast, unsqueeze};

options! {
    /// The form of [`timestep_embedding`].
    TimestepOptions {
        /// Whether the cosines come first.
        flip_sin_to_cos: bool = false,
        /// What is taken from half the width in the frequencies' exponent.
        downscale_freq_shift: f64 = 1.0,
        /// A factor on the angles.
        scale: f64 = 1.0,
        /// The period that the lowest frequency approaches, over 2π.
        max_period: f64 = 10000.0,
        /// The type of the result.
        dtype: DType = DType::F32,
    }
}

/// The `[n, dim]` sines and cosines of `n` diffusion timesteps, as in diffusers.
///
/// All of it is computed in f32, with one cast at the end. An odd `dim` ends with a column of zeros.
#[track_caller]
pub fn timestep_embedding(t: impl Into<Var>, dim: usize, options: &TimestepOptions) -> Var {
    step("timestep_embedding", [t.into()], |[t]| {
        let &TimestepOptions { downscale_freq_shift: shift, scale, max_period, dtype, .. } =
            options;
        ensure!(t.rank()? == 1, Model, "the timesteps must be a vector");
        ensure!(dtype.is_float(), Model, "the result must have a float type, not {dtype}");
        let half = dim / 2;
        let steps = half as f64 - shift;
        ensure!(steps != 0.0, Model, "half of {dim} less a shift of {shift} is a divisor of 0");
        build([t], |b, [t]| {
            let frequencies = Frequencies { count: half, base: max_period, steps, scale };
            let [cos, sin] = frequencies.waves(b, t, DType::F32)?;
            let both =
                b.concat(&if options.flip_sin_to_cos { [cos, sin] } else { [sin, cos] }, 1)?;
            let padded = pad_axis(b, both, 1, (Size::ZERO, (dim % 2).into()), 0.0)?;
            b.cast(padded, dtype)
        })
    })
}

options! {
    /// The form of [`rotary_embedding`].
    RotaryOptions {
        /// The base of the frequencies, often called theta.
        base: f64 = 10000.0,
        /// Whether a pair is two neighbours, as in GPT-J, and not one from each half, as in Llama.
        interleaved: bool = false,
        /// How many of the first features turn. By default all do.
        dim: Option<usize> = None,
    }
}

/// Turns pairs of the features of `[.., length, depth]` by angles that grow with the position.
///
/// The positions are `[length]`, or `[batch, length]` for a batch along the first axis.
#[track_caller]
pub fn rotary_embedding(
    x: impl Into<Var>,
    positions: impl Into<Var>,
    options: &RotaryOptions,
) -> Var {
    step("rotary_embedding", [x.into(), positions.into()], |[x, positions]| {
        let (depth, rank, dtype) = (x.size(-1), x.rank()?, real(x.dtype()?));
        let dim = options.dim.or(depth.as_usize());
        let dim = dim.ok_or_else(|| error!(Model, "the last size must be fixed"))?;
        ensure!(dim % 2 == 0, Model, "{dim} features do not make pairs");
        let fits = (1..rank.min(3)).contains(&positions.rank()?);
        ensure!(fits, Model, "the positions must be [length] or [batch, length]");
        let mut positions = positions.clone();
        while (2..rank - 1).contains(&positions.rank()?) {
            positions = unsqueeze(positions, 1);
        }
        let (count, base) = (dim / 2, options.base);
        build([&cast(x, dtype), &positions], |b, [x, positions]| {
            let frequencies = Frequencies { count, base, steps: count as f64, scale: 1.0 };
            let waves = frequencies.waves(b, positions, dtype.computed())?;
            rotate(b, x, waves, &dim.into(), options.interleaved)
        })
    })
}
