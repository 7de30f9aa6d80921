//! Sinusoidal encodings of time and position.
//!
//! Their angles reach the thousands, where a half type has steps of 0.5 or more. So they are never
//! computed in one.

use tenfuse_ir::Tensor;

use crate::prelude::*;

/// The frequencies `scale * base^(-i / steps)`, for `i` in `0..count`.
pub struct Frequencies {
    /// How many there are.
    pub count: usize,
    /// What they fall by over `steps` of them.
    pub base: f64,
    /// See `base`.
    pub steps: f64,
    /// The first.
    pub scale: f64,
}

impl Frequencies {
    /// The cosines and the sines of each position times each frequency, along a new last axis.
    pub fn waves(&self, b: &mut Builder, positions: Value, dtype: DType) -> Result<[Value; 2]> {
        let &Self { count, base, steps, scale } = self;
        ensure!(base > 0.0, Model, "the frequencies cannot have a base of {base}");
        let each =
            (0..count).map(|i| Scalar::from_f64(dtype, scale * base.powf(-(i as f64) / steps)));
        let each = b.add(Op::Constant(Tensor::from_scalars(dtype, &[count], each)?), &[])?;
        let column = with_axis(b, positions, rank(b, positions))?;
        let angles = formula(b, [column], |[at]| at.cast(dtype) * each)?;
        Ok([b.unary(Cos, angles)?, b.unary(Sin, angles)?])
    }
}

/// Turns pairs among the first `width` elements of the last axis. A pair is two neighbours if
/// `interleaved`, and else one from each half. The cosines and sines broadcast to `[.., width / 2]`.
pub fn rotate(
    b: &mut Builder,
    x: Value,
    [cos, sin]: [Value; 2],
    width: &Size,
    interleaved: bool,
) -> Result {
    let (shape, last) = (b.shape(x).to_vec(), axis(-1, rank(b, x))?);
    b.require(Condition::equal(width.modulo(2), 0), "an odd number of elements cannot pair up")?;
    let (half, dtype) = (width.floor_div(2), b.dtype(x));
    let ending = |size: &Size| [&shape[..last], std::slice::from_ref(size)].concat();
    let (cos, sin) = (b.broadcast_to(cos, &ending(&half))?, b.broadcast_to(sin, &ending(&half))?);
    let (step, second) = if interleaved { (2, Size::ONE) } else { (1, half.clone()) };
    let mut part = |start| b.slice(x, last, Span::new(start, half.clone()).step_by(step));
    let (operands, mut parts) = ([part(Size::ZERO)?, part(second)?, cos, sin], Vec::new());
    for is_first in [true, false] {
        parts.push(formula(b, operands, |terms| {
            let [x, y, cos, sin] = terms.map(|term| term.cast(dtype.computed()));
            if is_first { x * cos - y * sin } else { x * sin + y * cos }.cast(dtype)
        })?);
    }
    if interleaved {
        let pairs = stack(b, &parts, last + 1)?;
        parts = vec![b.reshape(pairs, &ending(width))?];
    }
    if shape[last] != *width {
        parts.push(b.slice(x, last, Span::new(width, &shape[last] - width))?);
    }
    let joined = b.concat(&parts, last)?;
    b.reshape(joined, &shape)
}

/// The `[batch, length]` positions that follow one start, or one for each sample.
pub fn counted_from(b: &mut Builder, starts: Value, length: &Size) -> Result {
    let (starts, steps) = (b.along(starts, 0, 2)?, iota(b, length)?);
    b.binary(Add, starts, steps)
}

/// Picks each frequency of `[3, .., count]` waves from the stream of time, height or width. The streams
/// have these numbers of frequencies: in runs, or else in turns, with time taking what is left.
pub fn by_stream(b: &mut Builder, waves: Value, counts: [usize; 3], in_turns: bool) -> Result {
    let [time, height, width] = [0, 1, 2].map(|at| b.slice(waves, 0, Span::new(at, 1)));
    let (at, [t, h, w]) = (iota(b, counts.iter().sum::<usize>())?, counts.map(|x| x as f64));
    let picked = formula(b, [time?, height?, width?, at], |[time, height, width, at]| {
        let [is_height, is_width] = match in_turns {
            true => {
                [(1.0, h), (2.0, w)].map(|(turn, n)| (at % 3.0).equals(turn) & at.below(3.0 * n))
            }
            false => [at.at_least(t), at.at_least(t + h)],
        };
        time.unless(is_height, height).unless(is_width, width)
    })?;
    without_axes(b, picked, &[0])
}
