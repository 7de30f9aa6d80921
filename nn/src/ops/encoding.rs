//! Sinusoidal encodings of time and position.
//!
//! Their angles reach the thousands, where a half type has steps of 0.5 or more. So they are never
//! computed in one.

use tenfuse_ir::{DType, Result, Size, Tensor, ensure, error};

use super::promote::real;
use super::{PadMode, cast, concat, cos, flatten, narrow, pad, sin, unflatten, unsqueeze};
use crate::options::options;
use crate::step::step;
use crate::var::Var;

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

/// `scale * base^(-i / steps)` for `i` in `0..count`.
fn frequencies(count: usize, base: f64, steps: f64, scale: f64, dtype: DType) -> Result<Var> {
    ensure!(base > 0.0, Model, "the frequencies cannot have a base of {base}");
    let each = (0..count).map(|i| scale * base.powf(-(i as f64) / steps));
    let each = each.map(|frequency| tenfuse_ir::Scalar::from_f64(dtype, frequency));
    Ok(Tensor::from_scalars(dtype, &[count], each)?.into())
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
        let frequencies = frequencies(half, max_period, steps, scale, DType::F32)?;
        let angles = unsqueeze(cast(t, DType::F32), 1) * frequencies;
        let mut halves = [sin(&angles), cos(&angles)];
        halves.rotate_left(options.flip_sin_to_cos.into());
        let odd = [Size::ZERO, (dim % 2).into()];
        Ok(cast(pad(concat(&halves, 1), &odd, PadMode::Constant(0.0)), dtype))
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
        let (wide, half) = (dtype.computed(), dim / 2);
        let mut angles = unsqueeze(cast(positions, wide), -1);
        while (3..rank).contains(&angles.rank()?) {
            angles = unsqueeze(angles, 1);
        }
        let angles = angles * frequencies(half, options.base, half as f64, 1.0, wide)?;

        let mut pairs = [2.into(), half.into()];
        pairs.rotate_left(options.interleaved.into());
        let axis = if options.interleaved { -1 } else { -2 };
        let pairs = unflatten(cast(narrow(x, -1, 0, dim), wide), -1, &pairs);
        let [a, b] = [0, 1].map(|at| narrow(&pairs, axis, at, 1));
        let [sin, cos] = [sin(&angles), cos(&angles)].map(|part| unsqueeze(part, axis));
        let turned = concat(&[&a * &cos - &b * &sin, &b * &cos + &a * &sin], axis);
        let turned = cast(flatten(turned, -2, -1), dtype);
        if depth == Size::from(dim) {
            return Ok(turned);
        }
        Ok(concat(&[turned, narrow(x, -1, dim, depth - dim)], -1))
    })
}
