//! Resizing, one axis at a time, as weighted gathers.
//!
//! Coordinates are computed in f32 and in the order of ONNX's formulas, because which
//! neighbour is nearest can hang on their last bit.

use crate::prelude::*;

/// How many neighbours contribute along an axis.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// One.
    Nearest,
    /// Two.
    Linear,
    /// Four.
    Cubic,
}

impl Mode {
    /// Where the neighbours lie, from the coordinate rounded down.
    pub(crate) fn offsets(self) -> &'static [f64] {
        match self {
            Self::Nearest => &[0.0],
            Self::Linear => &[0.0, 1.0],
            Self::Cubic => &[-1.0, 0.0, 1.0, 2.0],
        }
    }

    /// A neighbour's weight at a distance. `a` is the coefficient of the cubic.
    pub(crate) fn weight(self, distance: Term, a: f64) -> Term {
        let d = distance;
        match self {
            Self::Nearest => d.like(1.0),
            Self::Linear => (-d + 1.0).max(0.0),
            Self::Cubic => {
                let near = (d * (a + 2.0) - (a + 3.0)) * d * d + 1.0;
                let far = (((d - 5.0) * d + 8.0) * d - 4.0) * a;
                near.unless(d.above(1.0), far).unless(d.at_least(2.0), 0.0)
            }
        }
    }
}

/// How a position in the result maps to a coordinate in the source.
#[derive(Clone, Copy, PartialEq)]
pub enum Mapping {
    /// `(i + 0.5) / scale - 0.5`.
    HalfPixel,
    /// The same, centred on the source if the size was rounded down.
    HalfPixelSymmetric,
    /// As `HalfPixel`, but 0 in a result of size 1.
    PytorchHalfPixel,
    /// The first and last positions of both coincide.
    AlignCorners,
    /// `i / scale`.
    Asymmetric,
    /// `(i + 0.5) / scale`.
    TfHalfPixel,
    /// As `AlignCorners`, within a region of the source.
    Crop,
}

/// Which neighbour counts as the nearest.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// The nearer, or else the lower.
    HalfDown,
    /// The nearer, or else the higher.
    HalfUp,
    /// The lower.
    Down,
    /// The higher.
    Up,
    /// Down when enlarging, and up when shrinking.
    ByScale,
}

/// A way to resize.
pub struct Method {
    /// The kernel.
    pub mode: Mode,
    /// Where it samples.
    pub mapping: Mapping,
    /// The rounding, for [`Mode::Nearest`].
    pub rounding: Rounding,
    /// The coefficient of the cubic.
    pub cubic: f64,
    /// Whether neighbours beyond the edge get no weight, or else repeat the edge.
    pub exclude_outside: bool,
    /// Whether the kernel widens as the result shrinks.
    pub antialias: bool,
    /// The value outside the source, for [`Mapping::Crop`].
    pub extrapolation: f64,
}

/// What becomes of one axis.
pub struct Stretch {
    /// The axis.
    pub axis: usize,
    /// Its size before.
    pub from: Size,
    /// Its size after.
    pub to: Size,
    /// The scale as a quotient, which is `to / from` unless a given scale was rounded down.
    pub scale: (Size, Size),
    /// A scale that depends on data. The quotient is then `to / from`, and only approximates it.
    pub given: Option<Value>,
    /// The start and end of the region to crop, as fractions of the axis, unless it is all of it.
    pub region: Option<[Value; 2]>,
}

impl Method {
    /// Whether enlarging by a whole factor just repeats each element.
    fn repeats(&self) -> bool {
        use {Mapping::*, Rounding::*};
        self.mode == Mode::Nearest
            && matches!(
                (self.mapping, self.rounding),
                (Asymmetric | TfHalfPixel, Down | ByScale)
                    | (HalfPixel | HalfPixelSymmetric | PytorchHalfPixel, HalfDown | HalfUp)
            )
    }

    /// Resizes `x`.
    pub fn apply(&self, b: &mut Builder, x: Value, mut stretches: Vec<Stretch>) -> Result {
        let mut factors = vec![Size::ONE; rank(b, x)];
        stretches.retain(|Stretch { axis, scale: (p, q), region, .. }| match p.exact_div(q) {
            Some(factor) if region.is_none() && (factor == 1 || self.repeats()) => {
                factors[*axis] = factor;
                false
            }
            _ => true,
        });
        let dtype = b.dtype(x);
        let mut x = repeat(b, x, &factors, Repeated::EachElement)?;
        let blends = self.mode != Mode::Nearest && !stretches.is_empty();
        if blends {
            let fits = dtype == DType::F32 || dtype.bytes() < 4;
            x = b.cast(x, if fits { DType::F32 } else { DType::F64 })?;
        }
        // The last axis goes first, so that the largest step moves whole rows.
        for stretch in stretches.iter().rev() {
            let coordinates = self.coordinates(b, stretch)?;
            x = match self.mode {
                Mode::Nearest => self.nearest(b, x, stretch, coordinates)?,
                _ if self.antialias && !stretch.scale.1.at_most(&stretch.scale.0) => {
                    self.filter(b, x, stretch, coordinates)?
                }
                Mode::Linear | Mode::Cubic => self.interpolate(b, x, stretch, coordinates)?,
            };
            if self.mapping == Mapping::Crop {
                let (inside, rank) = (stretch.contains(b, coordinates)?, rank(b, x));
                let inside = b.along(inside, stretch.axis, rank)?;
                let outside = b.number(x, self.extrapolation);
                x = b.select(inside, x, outside)?;
            }
        }
        // Weights add up to 1 only nearly, so truncating would darken even a flat image.
        if blends && dtype.is_integer() {
            x = b.unary(UnaryOp::Round, x)?;
        }
        b.cast(x, dtype)
    }

    /// The coordinate in the source of each position along an axis of the result.
    fn coordinates(&self, b: &mut Builder, stretch: &Stretch) -> Result {
        let Stretch { from, to, region, scale: (p, q), given, .. } = stretch;
        let (operands, steps) = ([iota(b, to)?, stretch.scale(b)?], &(to - 1).maximum(1));
        formula(b, operands, |[at, scale]| {
            let (at, last) = (at.cast(DType::F32), &(from - 1));
            let centre = || (at + 0.5) / scale;
            match self.mapping {
                Mapping::Asymmetric => at / scale,
                Mapping::AlignCorners => at * last / steps,
                // An axis of scale 1 stays as it is, also if only the call shows that it is one.
                Mapping::TfHalfPixel => centre().unless(scale.equals(1.0), at),
                Mapping::HalfPixel => centre() - 0.5,
                Mapping::PytorchHalfPixel => (centre() - 0.5) * &Size::ONE.less(to),
                // The offset is half of what rounding the size down has cut off the source.
                Mapping::HalfPixelSymmetric => match given {
                    None => centre() - 0.5 + at.like(&(from * p - to * q)) / &(p * 2),
                    Some(_) => centre() - 0.5 + (at.like(to) / scale - from) * -0.5,
                },
                Mapping::Crop => {
                    let whole = || [at.like(0.0), at.like(1.0)];
                    let [start, end] = region.map_or_else(whole, |ends| ends.map(|x| at.like(x)));
                    // A single position lies in the middle of the region.
                    let at = at + at.like(&to.less(2)) * 0.5;
                    at.like(last) * start + at * (end - start) * last / steps
                }
            }
        })
    }

    fn nearest(&self, b: &mut Builder, x: Value, stretch: &Stretch, at: Value) -> Result {
        let mut round = |shift, op| {
            let shifted = if shift == 0.0 { at } else { b.binary_with(Add, at, shift)? };
            b.unary(op, shifted)
        };
        let rounded = match self.rounding {
            Rounding::HalfDown => round(-0.5, UnaryOp::Ceil)?,
            Rounding::HalfUp => round(0.5, UnaryOp::Floor)?,
            Rounding::Down => round(0.0, UnaryOp::Floor)?,
            Rounding::Up => round(0.0, UnaryOp::Ceil)?,
            Rounding::ByScale => {
                let (down, up) = (round(0.0, UnaryOp::Floor)?, round(0.0, UnaryOp::Ceil)?);
                let shrinks = b.size_value(&stretch.scale.0.less(&stretch.scale.1), DType::Bool)?;
                b.select(shrinks, up, down)?
            }
        };
        stretch.sample(b, x, rounded)
    }

    /// The weight of the neighbours at whole coordinates.
    fn weight(&self, b: &mut Builder, stretch: &Stretch, at: Value, distance: Value) -> Result {
        let inside = stretch.contains(b, at)?;
        formula(b, [distance, inside], |[distance, inside]| {
            let weight = self.mode.weight(distance, self.cubic);
            if self.exclude_outside { weight.unless(!inside, 0.0) } else { weight }
        })
    }

    /// Interpolates with a kernel that is as much wider as the result is smaller.
    fn filter(&self, b: &mut Builder, x: Value, stretch: &Stretch, at: Value) -> Result {
        let (Stretch { axis, scale: (p, q), .. }, dtype) = (stretch, b.dtype(x));
        let support = if self.mode == Mode::Cubic { 2 } else { 1 };
        let reach = (q * support).ceil_div(p.maximum(1)).maximum(support);
        let (at, taps) = (b.along(at, 0, 2)?, b.add(Op::Iota(&reach * 2), &[])?);
        let neighbours = formula(b, [at, taps], |[at, taps]| {
            at.map(UnaryOp::Floor) + (taps + 1.0 - &reach).cast(DType::F32)
        })?;
        let scale = stretch.scale(b)?;
        let distances = formula(b, [neighbours, scale], |[neighbour, scale]| {
            (neighbour - at).map(UnaryOp::Abs) * scale.min(1.0)
        })?;
        let weights = self.weight(b, stretch, neighbours, distances)?;
        let weights = b.cast(weights, dtype)?;
        let weights = formula(b, [weights], |[x]| x / x.reduce(ReduceOp::Sum, &[1]))?;
        let shape = [b.shape(weights), &vec![Size::ONE; rank(b, x) - axis - 1]].concat();
        let (samples, weights) = (stretch.sample(b, x, neighbours)?, b.reshape(weights, &shape)?);
        let products = b.binary(Mul, samples, weights)?;
        reduced(b, ReduceOp::Sum, products, &[axis + 1])
    }

    fn interpolate(&self, b: &mut Builder, x: Value, stretch: &Stretch, at: Value) -> Result {
        let at = b.cast(at, b.dtype(x))?;
        let floor = b.unary(UnaryOp::Floor, at)?;
        let fraction = b.binary(Sub, at, floor)?;
        let (mut neighbours, mut weights) = (Vec::new(), Vec::new());
        for &offset in self.mode.offsets() {
            let neighbour = b.binary_with(Add, floor, offset)?;
            let distance = formula(b, [fraction], |[x]| (x - offset).map(UnaryOp::Abs))?;
            weights.push(self.weight(b, stretch, neighbour, distance)?);
            neighbours.push(neighbour);
        }
        let total = self.exclude_outside.then(|| combined(b, Add, &weights)).transpose()?;
        let (rank, mut terms) = (rank(b, x), Vec::new());
        for (neighbour, weight) in neighbours.into_iter().zip(weights) {
            let weight = total.map_or(Ok(weight), |total| b.binary(Div, weight, total))?;
            let weight = b.along(weight, stretch.axis, rank)?;
            let samples = stretch.sample(b, x, neighbour)?;
            terms.push(b.binary(Mul, samples, weight)?);
        }
        combined(b, Add, &terms)
    }
}

/// The `largest` of the scales, or else the smallest, as a quotient.
pub fn common_scale(b: &mut Builder, stretches: &[Stretch], largest: bool) -> Result<(Size, Size)> {
    let scales = stretches.iter().map(|stretch| stretch.scale.clone());
    let varies = |(p, q): &(Size, Size)| p.as_const().is_none() || q.as_const().is_none();
    if stretches.len() <= 2 || !scales.clone().any(|scale| varies(&scale)) {
        let chosen = scales.reduce(|(p, q), (to, from)| {
            let (own, so_far) = (&to * &q, &p * &from);
            let takes_over = if largest { so_far.less(own) } else { own.less(so_far) };
            (&p + &takes_over * (to - &p), &q + &takes_over * (from - &q))
        });
        return Ok(chosen.unwrap_or((Size::ONE, Size::ONE)));
    }
    // As an expression, the choice would double in length with each axis, so it is measured.
    let pairs =
        scales.map(|(p, q)| Ok([b.size_value(&p, DType::I64)?, b.size_value(&q, DType::I64)?]));
    let pairs: Vec<[Value; 2]> = pairs.collect::<Result<_>>()?;
    let [mut p, mut q] = pairs[0];
    for &[to, from] in &pairs[1..] {
        let takes_over = formula(b, [p, q, to, from], |[p, q, to, from]| {
            if largest { (p * from).below(to * q) } else { (to * q).below(p * from) }
        })?;
        (p, q) = (b.select(takes_over, to, p)?, b.select(takes_over, from, q)?);
    }
    let measured = measure_all(b, &[p, q])?;
    Ok((measured[0].clone(), measured[1].clone()))
}

impl Stretch {
    /// An axis of `x` that comes to have this size.
    pub fn to_size(b: &Builder, x: Value, axis: usize, to: Size) -> Self {
        let from = b.shape(x)[axis].clone();
        Self { axis, scale: (to.clone(), from.clone()), from, to, given: None, region: None }
    }

    /// An axis of `x` that is multiplied by a rank-0 scale which depends on data.
    pub fn by_value(b: &mut Builder, x: Value, axis: usize, scale: Value) -> Result<Self> {
        let (from, scale) = (b.shape(x)[axis].clone(), b.cast(scale, DType::F32)?);
        let to = formula(b, [scale], |[scale]| (scale * &from).max(0.0))?;
        let is_valid = formula(b, [scale], |[scale]| scale.above(0.0))?;
        let sizes = measure_all(b, &[to, is_valid])?;
        b.require(Condition::at_most(1, &sizes[1]), "a scale is not positive")?;
        Ok(Self { given: Some(scale), ..Self::to_size(b, x, axis, sizes[0].clone()) })
    }

    fn scale(&self, b: &mut Builder) -> Result {
        if let Some(scale) = self.given {
            return Ok(scale);
        }
        let (p, q) = &self.scale;
        if let (Some(p), Some(q)) = (p.as_const(), q.as_const()) {
            return Ok(b.scalar(Scalar::from_f64(DType::F32, p as f64 / q as f64)));
        }
        let p = b.size_value(p, DType::F32)?;
        with_size(b, Div, p, q)
    }

    /// Whether each coordinate lies within the source.
    fn contains(&self, b: &mut Builder, coordinates: Value) -> Result {
        formula(b, [coordinates], |[at]| at.at_least(0.0) & at.at_most(&(&self.from - 1)))
    }

    /// The slices of `x` at whole coordinates, or at the nearer edge for those outside it.
    fn sample(&self, b: &mut Builder, x: Value, coordinates: Value) -> Result {
        let last = &(&self.from - 1);
        let indices = formula(b, [coordinates], |[at]| at.cast(DType::I64).max(0.0).min(last))?;
        b.take(x, indices, self.axis)
    }
}
