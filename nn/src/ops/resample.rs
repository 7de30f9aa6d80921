//! Padding and interpolation.

use tenfuse_ops::pad::{self, pad_from_within, pad_or_crop};
use tenfuse_ops::resize::{Mapping, Method, Mode, Rounding, Stretch};
use tenfuse_ops::scale::{Factor, scaled_sizes};

use super::cast;
use super::prelude::*;

/// What [`pad()`] adds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This value.
    Constant(f64),
    /// The mirror image, in which the edge is not repeated.
    Reflect,
    /// The element at the edge.
    Replicate,
    /// The elements at the other end.
    Circular,
}

/// Pads as PyTorch does: `amounts` holds what to add before and after the last axis, then the one
/// before it, and so on. A negative amount crops.
#[track_caller]
pub fn pad(x: impl Into<Var>, amounts: &[Size], mode: PadMode) -> Var {
    step("pad", [x.into()], |[x]| {
        let (rank, (pairs, odd)) = (x.rank()?, amounts.as_chunks::<2>());
        let fits = odd.is_empty() && pairs.len() <= rank;
        ensure!(fits, Model, "{amounts:?} is not two amounts for each of its last axes");
        let mut padding = vec![(Size::ZERO, Size::ZERO); rank - pairs.len()];
        padding.extend(pairs.iter().rev().map(|pair| pair.clone().into()));
        let mode = match mode {
            PadMode::Constant(value) => {
                let operands = [x, &cast(value, x.dtype()?)];
                return build(operands, |b, [x, fill]| pad_or_crop(b, x, fill, &padding));
            }
            PadMode::Reflect => pad::Mode::Reflect,
            PadMode::Replicate => pad::Mode::Edge,
            PadMode::Circular => pad::Mode::Wrap,
        };
        build([x], |b, [x]| pad_from_within(b, x, &padding, mode))
    })
}

/// How [`interpolate`] samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The element at `floor(i / scale)`.
    Nearest,
    /// The element at `floor((i + 0.5) / scale)`.
    NearestExact,
    /// Linear along each axis.
    Linear,
    /// Cubic along each axis.
    Cubic,
}

/// The size that [`interpolate`] gives each image axis.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Resize {
    /// These sizes.
    To(Vec<Size>),
    /// Its own times a factor, in f64 as in PyTorch, rounded down. One factor serves all axes.
    By(Vec<f64>),
}

options! {
    /// The method of [`interpolate`].
    InterpolateOptions {
        /// The kernel.
        mode: Interpolation = Interpolation::Nearest,
        /// Whether the centres of the corner elements stay in place, and not their outer edges.
        align_corners: bool = false,
        /// Whether the kernel widens when shrinking.
        antialias: bool = false,
    }
}

/// Resizes the axes after the batch and the channels.
#[track_caller]
pub fn interpolate(x: impl Into<Var>, resize: &Resize, options: &InterpolateOptions) -> Var {
    step("interpolate", [x.into()], |[x]| {
        let &InterpolateOptions { mode, align_corners, antialias } = options;
        let centres = if align_corners { Mapping::AlignCorners } else { Mapping::HalfPixel };
        let (mode, mapping) = match mode {
            Interpolation::Nearest => (Mode::Nearest, Mapping::Asymmetric),
            Interpolation::NearestExact => (Mode::Nearest, Mapping::TfHalfPixel),
            Interpolation::Linear => (Mode::Linear, centres),
            Interpolation::Cubic => (Mode::Cubic, centres),
        };
        let applies = mode != Mode::Nearest || !(align_corners || antialias);
        ensure!(applies, Model, "align_corners and antialias do not apply to the nearest modes");
        ensure!(!(align_corners && antialias), Unsupported, "antialias cannot align the corners");
        let method = Method {
            mode,
            mapping,
            rounding: Rounding::Down,
            cubic: if antialias { -0.5 } else { -0.75 },
            exclude_outside: antialias,
            antialias,
            extrapolation: 0.0,
        };

        let quotient = |factor: f64| Factor::of(factor).map(|factor| factor.quotient);
        let image: Vec<Size> = x.shape()?.into_iter().skip(2).collect();
        let scales: Vec<(Size, Size)> = match resize {
            Resize::To(sizes) if sizes.len() == image.len() => {
                sizes.iter().cloned().zip(image.iter().cloned()).collect()
            }
            Resize::By(factors) if factors.len() == 1 => vec![quotient(factors[0])?; image.len()],
            Resize::By(factors) => factors.iter().map(|&x| quotient(x)).collect::<Result<_>>()?,
            Resize::To(_) => Vec::new(),
        };
        let fits = !image.is_empty() && scales.len() == image.len();
        ensure!(fits, Model, "{resize:?} does not fit the axes after the batch and the channels");
        build([x], |b, [x]| {
            for from in &image {
                b.require(Condition::at_most(1, from), "the image is empty")?;
            }
            let sizes = match resize {
                Resize::To(sizes) => sizes.clone(),
                Resize::By(factors) => {
                    let floats = factors.iter().cycle().map(|&x| Scalar::from_f64(DType::F64, x));
                    let factors = scales.iter().cloned().zip(floats);
                    let factors = factors.map(|(quotient, x)| Factor { quotient, float: Some(x) });
                    scaled_sizes(b, &image.iter().cloned().zip(factors).collect::<Vec<_>>())?
                }
            };
            let axes = (2..).zip(sizes).zip(scales);
            let stretches =
                axes.map(|((at, to), scale)| Stretch { scale, ..Stretch::to_size(b, x, at, to) });
            let stretches = stretches.collect();
            method.apply(b, x, stretches)
        })
    })
}
