//! Resizing, one axis at a time, as weighted gathers.
//!
//! Coordinates are computed in f32 and in the order of ONNX's formulas, because which
//! neighbour is nearest can hang on their last bit.

use super::formula::{Term, formula};
use super::{Repeated, combined, rank, repeat, with_size, without_axes};
use crate::BinaryOp::{Add, And, Div, Max, Min, Mul, Sub};
use crate::{Builder, CompareOp, DType, Op, ReduceOp, Result, Scalar, Size, UnaryOp, Value};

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
    /// A neighbour's weight at a distance. `a` is the coefficient of the cubic.
    pub fn weight(self, distance: Term, a: f64) -> Term {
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
    pub fn apply(&self, b: &mut Builder, x: Value, mut stretches: Vec<Stretch>) -> Result<Value> {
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
    fn coordinates(&self, b: &mut Builder, stretch: &Stretch) -> Result<Value> {
        let Stretch { from, to, region, .. } = stretch;
        let positions = b.add(Op::Iota(to.clone()), &[])?;
        let positions = b.cast(positions, DType::F32)?;
        let (scale, steps) = (stretch.scale(b)?, (to - 1).maximum(1));
        match self.mapping {
            Mapping::Asymmetric => return b.binary(Div, positions, scale),
            Mapping::AlignCorners => {
                let stretched = with_size(b, Mul, positions, &(from - 1))?;
                return with_size(b, Div, stretched, &steps);
            }
            Mapping::Crop => {
                // A single position lies in the middle of the region.
                let alone = b.size_value(&to.less(2), DType::F32)?;
                let middle = b.binary_with(Mul, alone, 0.5)?;
                let positions = b.binary(Add, positions, middle)?;
                let last = b.size_value(&(from - 1), DType::F32)?;
                let [start, end] = region.unwrap_or_else(|| [0.0, 1.0].map(|x| b.number(last, x)));
                let width = b.binary(Sub, end, start)?;
                let offsets = b.binary(Mul, positions, width)?;
                let offsets = b.binary(Mul, offsets, last)?;
                let offsets = with_size(b, Div, offsets, &steps)?;
                let first = b.binary(Mul, last, start)?;
                return b.binary(Add, first, offsets);
            }
            _ => {}
        }
        let centres = b.binary_with(Add, positions, 0.5)?;
        let centres = b.binary(Div, centres, scale)?;
        let coordinates = b.binary_with(Sub, centres, 0.5)?;
        match self.mapping {
            Mapping::TfHalfPixel => Ok(centres),
            Mapping::PytorchHalfPixel => with_size(b, Mul, coordinates, &Size::ONE.less(to)),
            Mapping::HalfPixelSymmetric => {
                // Half of what rounding the size down has cut off the source.
                let offset = match (&stretch.scale, stretch.given) {
                    ((p, q), None) => {
                        let cut = b.size_value(&(from * p - to * q), DType::F32)?;
                        with_size(b, Div, cut, &(p * 2))?
                    }
                    (_, Some(scale)) => {
                        let to = b.size_value(to, DType::F32)?;
                        let covered = b.binary(Div, to, scale)?;
                        let excess = with_size(b, Sub, covered, from)?;
                        b.binary_with(Mul, excess, -0.5)?
                    }
                };
                b.binary(Add, coordinates, offset)
            }
            _ => Ok(coordinates),
        }
    }

    fn nearest(&self, b: &mut Builder, x: Value, stretch: &Stretch, at: Value) -> Result<Value> {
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

    /// Interpolates with a kernel that is as much wider as the result is smaller.
    fn filter(&self, b: &mut Builder, x: Value, stretch: &Stretch, at: Value) -> Result<Value> {
        let (Stretch { axis, scale: (p, q), .. }, dtype) = (stretch, b.dtype(x));
        let support = if self.mode == Mode::Cubic { 2 } else { 1 };
        let reach = (q * support).ceil_div(p.maximum(1)).maximum(support);
        let (at, taps) = (b.along(at, 0, 2)?, b.add(Op::Iota(&reach * 2), &[])?);
        let neighbours = formula(b, [at, taps], |[at, taps]| {
            at.map(UnaryOp::Floor) + (taps + 1.0 - &reach).cast(DType::F32)
        })?;
        let (scale, inside) = (stretch.scale(b)?, stretch.contains(b, neighbours)?);
        let weights =
            formula(b, [neighbours, at, scale, inside], |[neighbour, at, scale, inside]| {
                let distance = (neighbour - at).map(UnaryOp::Abs) * scale.min(1.0);
                let weight = self.mode.weight(distance, self.cubic);
                let weight =
                    if self.exclude_outside { weight.unless(!inside, 0.0) } else { weight };
                let weight = weight.cast(dtype);
                weight / weight.reduce(ReduceOp::Sum, &[1])
            })?;
        let shape = [b.shape(weights), &vec![Size::ONE; rank(b, x) - axis - 1]].concat();
        let (samples, weights) = (stretch.sample(b, x, neighbours)?, b.reshape(weights, &shape)?);
        let sums =
            formula(b, [samples, weights], |[x, w]| (x * w).reduce(ReduceOp::Sum, &[axis + 1]))?;
        without_axes(b, sums, &[axis + 1])
    }

    fn interpolate(
        &self,
        b: &mut Builder,
        x: Value,
        stretch: &Stretch,
        at: Value,
    ) -> Result<Value> {
        let at = b.cast(at, b.dtype(x))?;
        let floor = b.unary(UnaryOp::Floor, at)?;
        let fraction = b.binary(Sub, at, floor)?;
        let a = self.cubic;
        let (near, far) = ([a + 2.0, -(a + 3.0), 0.0, 1.0], [a, -5.0 * a, 8.0 * a, -4.0 * a]);
        // Each neighbour's offset from the floor, and its weight as a polynomial of its distance.
        let taps: &[(f64, &[f64])] = match self.mode {
            Mode::Cubic => &[(-1.0, &far), (0.0, &near), (1.0, &near), (2.0, &far)],
            _ => &[(0.0, &[-1.0, 1.0]), (1.0, &[-1.0, 1.0])],
        };
        let (mut neighbours, mut weights) = (Vec::new(), Vec::new());
        for &(offset, polynomial) in taps {
            let neighbour = b.binary_with(Add, floor, offset)?;
            let distance = b.binary_with(Sub, fraction, offset)?;
            let distance = b.unary(UnaryOp::Abs, distance)?;
            let mut weight = b.number(distance, polynomial[0]);
            for &coefficient in &polynomial[1..] {
                weight = b.binary(Mul, weight, distance)?;
                weight = b.binary_with(Add, weight, coefficient)?;
            }
            if self.exclude_outside {
                let (inside, zero) = (stretch.contains(b, neighbour)?, b.number(weight, 0.0));
                weight = b.select(inside, weight, zero)?;
            }
            neighbours.push(neighbour);
            weights.push(weight);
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

impl Stretch {
    fn scale(&self, b: &mut Builder) -> Result<Value> {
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
    fn contains(&self, b: &mut Builder, coordinates: Value) -> Result<Value> {
        let (first, last) =
            (b.number(coordinates, 0.0), b.size_value(&(&self.from - 1), b.dtype(coordinates))?);
        let after = b.compare(CompareOp::Le, first, coordinates)?;
        let before = b.compare(CompareOp::Le, coordinates, last)?;
        b.binary(And, after, before)
    }

    /// The slices of `x` at whole coordinates, or at the nearer edge for those outside it.
    fn sample(&self, b: &mut Builder, x: Value, coordinates: Value) -> Result<Value> {
        let indices = b.cast(coordinates, DType::I64)?;
        let indices = b.binary_with(Max, indices, 0.0)?;
        let indices = with_size(b, Min, indices, &(&self.from - 1))?;
        b.take(x, indices, self.axis)
    }
}
