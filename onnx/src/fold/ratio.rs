//! Numbers that are made from sizes, including the floats that a model scales sizes in.

use std::rc::Rc;

use tenfuse_ir::{Atom, Builder, Condition, DType, Result, Scalar, Size, Tensor, error};
use tenfuse_ops::scale::{float_product, is_short, same_floor_until};

use super::folder::Folder;

/// Every integer up to this is exact in f32.
const EXACT: i64 = 1 << 24;
/// The length beyond which an expression is left for the graph to compute.
const MOST_ATOMS: usize = 256;

/// The elements of a value.
#[derive(Clone)]
pub(crate) enum Known {
    Constant(Tensor),
    /// In row-major order. At least one depends on the sizes of the inputs.
    Symbolic(Rc<[Ratio]>),
}

impl Known {
    pub fn ratios(&self) -> Option<Vec<Ratio>> {
        match self {
            Self::Constant(tensor) => tensor.scalars().map(Ratio::from_scalar).collect(),
            Self::Symbolic(ratios) => Some(ratios.to_vec()),
        }
    }
}

pub(crate) fn whole(ratio: &Ratio) -> Result<Size> {
    ratio.whole().ok_or_else(|| error!(Model, "a size is not an integer"))
}

/// A quotient of sizes. Integers and bools have the denominator 1.
#[derive(Clone)]
pub(crate) struct Ratio {
    pub numerator: Size,
    /// Never negative.
    pub denominator: Size,
    /// For a float, how it relates to the quotient.
    fit: Fit,
}

#[derive(Clone, Copy, PartialEq)]
enum Fit {
    Exact,
    /// The float nearest to the quotient. It has the same floor and ceiling.
    Nearest,
    /// A float constant, for which the quotient is the simplest fraction that rounds to it.
    Constant(Scalar),
    /// The same floor, while the numerator is at most this.
    Floor(i64),
}

impl From<Size> for Ratio {
    fn from(size: Size) -> Self {
        Self { numerator: size, denominator: Size::ONE, fit: Fit::Exact }
    }
}

impl Ratio {
    pub fn from_scalar(scalar: Scalar) -> Option<Self> {
        if let Some(integer) = scalar.to_int() {
            return Some(Size::from(i64::try_from(integer).ok()?).into());
        }
        let (p, q) = simplest_fraction(scalar)?;
        let exact = q.count_ones() == 1 && p as f64 / q as f64 == scalar.to_f64();
        let fit = if exact { Fit::Exact } else { Fit::Constant(scalar) };
        Some(Self { numerator: p.into(), denominator: q.into(), fit })
    }

    /// The number, if it is a constant. A cast gives it its own type.
    pub fn to_scalar(&self) -> Option<Scalar> {
        Some(match (self.fit, self.numerator.as_const()?, self.denominator.as_const()?) {
            (Fit::Constant(scalar), ..) => scalar,
            (_, p, 1) => Scalar::from_int(DType::I64, p.into()),
            (_, p, q) => Scalar::from_f64(DType::F64, p as f64 / q as f64),
        })
    }

    /// The number, if it is provably an integer.
    pub fn whole(&self) -> Option<Size> {
        (self.denominator == 1 && self.fit == Fit::Exact).then(|| self.numerator.clone())
    }

    /// Whether it is short enough to go on calculating with, and has not overflowed. Each node of
    /// a chain can double an expression's length.
    pub(super) fn is_manageable(&self) -> bool {
        let mut atoms = 0;
        ![&self.numerator, &self.denominator].iter().any(|size| {
            size.any(&mut |atom| {
                atoms += 1;
                atoms > MOST_ATOMS || *atom == Atom::Overflow
            })
        })
    }

    fn reduced(numerator: Size, denominator: Size) -> Self {
        if let Some(quotient) = numerator.exact_div(&denominator) {
            return quotient.into();
        }
        let dyadic = denominator.as_const().is_some_and(|q| q.count_ones() == 1);
        Self { numerator, denominator, fit: if dyadic { Fit::Exact } else { Fit::Nearest } }
    }

    /// The quotient's parts, if no rounding has happened that further arithmetic would build on.
    fn exact(&self) -> Option<(&Size, &Size)> {
        (self.fit == Fit::Exact).then_some((&self.numerator, &self.denominator))
    }

    pub(super) fn negated(&self) -> Option<Self> {
        self.exact().map(|(p, q)| Self::reduced(-p, q.clone()))
    }

    pub(super) fn plus(&self, other: &Self) -> Option<Self> {
        let ((a, b), (c, d)) = (self.exact()?, other.exact()?);
        Some(Self::reduced(a * d + c * b, b * d))
    }

    pub(super) fn over(&self, other: &Self) -> Option<Self> {
        let ((a, b), (c, d)) = (self.exact()?, other.exact()?);
        (*c != 0 && c.is_nonnegative()).then(|| Self::reduced(a * d, b * c))
    }

    pub(super) fn times(&self, other: &Self) -> Option<Self> {
        match (self.fit, other.fit) {
            (Fit::Exact, Fit::Constant(factor)) => other.scale(factor, &self.whole()?),
            (Fit::Constant(factor), Fit::Exact) => self.scale(factor, &other.whole()?),
            _ => {
                let ((a, b), (c, d)) = (self.exact()?, other.exact()?);
                let rounds = |p: &Size, q: &Size| {
                    p.as_const().zip(q.as_const()).is_some_and(|(p, q)| !is_short(p, q))
                };
                (!rounds(a, b) && !rounds(c, d)).then(|| Self::reduced(a * c, b * d))
            }
        }
    }

    /// `size` times a `factor` such as 0.7, which `self` is the fraction for.
    ///
    /// The float product can fall just short of an integer that the fraction reaches. Unless the
    /// two have the same floor for axes of ordinary lengths, the graph has to compute it.
    fn scale(&self, factor: Scalar, size: &Size) -> Option<Self> {
        const LONG_AXIS: i64 = 1 << 16;
        if let Some(size) = size.as_const() {
            return Self::from_scalar(float_product(size, factor));
        }
        let (p, q) = (self.numerator.as_const().filter(|&p| p > 0)?, self.denominator.as_const()?);
        let limit = same_floor_until(factor, p, q).filter(|limit| limit / p >= LONG_AXIS)?;
        Some(Self { numerator: size * p, denominator: q.into(), fit: Fit::Floor(limit) })
    }

    /// Rounds a float to an integer, within the range where that is what floats do.
    pub(super) fn rounded(
        &self,
        b: &mut Builder,
        folder: &Folder,
        up: bool,
    ) -> Result<Option<Size>> {
        let Self { numerator, denominator, fit } = self;
        let limit = match *fit {
            Fit::Floor(_) if up || !numerator.is_nonnegative() => return Ok(None),
            Fit::Floor(limit) => limit,
            _ => EXACT,
        };
        if numerator.as_const().is_none() {
            for signed in [numerator.clone(), -numerator] {
                let complaint = "a size that is scaled as a float is too large to follow exactly";
                if folder.presume(b, Condition::at_most(signed, limit), complaint)? != Some(true) {
                    return Ok(None);
                }
            }
        }
        b.require(Condition::at_most(1, denominator), "a size is divided by zero")?;
        Ok(Some(if up {
            numerator.ceil_div(denominator)
        } else {
            numerator.floor_div(denominator)
        }))
    }
}

/// The first convergent of a float's continued fraction that rounds to it.
fn simplest_fraction(scalar: Scalar) -> Option<(i64, i64)> {
    let value = scalar.to_f64();
    let (mut rest, mut previous, mut current) = (value, (0, 1), (1, 0));
    loop {
        let whole = rest.floor();
        let next = (
            whole * current.0 as f64 + previous.0 as f64,
            whole * current.1 as f64 + previous.1 as f64,
        );
        if !(next.0.abs() < 2e12 && next.1 < 2e12) {
            return None;
        }
        (previous, current) = (current, (next.0 as i64, next.1 as i64));
        if Scalar::from_f64(scalar.dtype(), next.0 / next.1).to_f64() == value {
            return Some(current);
        }
        rest = 1.0 / (rest - whole);
    }
}
