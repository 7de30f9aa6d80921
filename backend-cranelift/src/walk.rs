//! How an index moves from one lane of a vector to the next.

use tenfuse_ir::kernel::{Expr, Kernel, Reg};
use tenfuse_ir::{Atom, Size};

/// The lanes in one of Cranelift's vectors.
pub const NARROW: usize = 4;
/// The most lanes in a vector of the wide emitter.
pub const MOST_LANES: usize = 16;

/// How an index moves along an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Walk {
    /// By a constant, which may be 0.
    Even(i64),
    /// By a stride that only run time knows, and that is likely to be 1. Vector code assumes so,
    /// and is skipped otherwise.
    LikelyUnit(Size),
    /// By 0 or by 1 within each vector that starts at a multiple of its lanes.
    Piecewise(i64),
    /// In any other way.
    Scattered,
}

impl Walk {
    /// Classifies an index for vectors of `lanes` along an axis. `varies` says whether a register
    /// changes along it.
    pub fn of(
        index: &Size,
        kernel: &Kernel,
        (axis, lanes): (usize, usize),
        varies: &dyn Fn(Reg) -> bool,
    ) -> Self {
        let from_data =
            |atom: &Atom| matches!(atom, Atom::Checked { reg, .. } if varies(Reg::from_u32(*reg)));
        if index.any(&mut |atom| from_data(atom)) {
            return Self::Scattered;
        }
        let rank = kernel.axes.len() as u32;
        if let Some(stride) = index.stride(axis as u32) {
            return match stride.as_const() {
                Some(stride) => Self::Even(stride),
                None if common_multiple(&stride) > 1 => Self::Scattered,
                None if (0..rank).any(|other| index.stride(other) == Some(Size::ONE)) => {
                    Self::Scattered
                }
                None => Self::LikelyUnit(stride),
            };
        }
        let position = kernel.position(axis) * lanes + Size::axis(rank, lanes.into());
        let split = index.substitute(&mut |atom| {
            matches!(atom, Atom::Axis { index, .. } if *index as usize == axis)
                .then(|| position.clone())
        });
        match split.stride(rank).and_then(|stride| stride.as_const()) {
            Some(stride @ (0 | 1)) => Self::Piecewise(stride),
            _ => Self::Scattered,
        }
    }

    /// The distance between the elements of a vector, if it is constant.
    pub fn stride(&self) -> Option<i64> {
        match *self {
            Self::Even(stride) | Self::Piecewise(stride) => Some(stride),
            Self::LikelyUnit(_) => Some(1),
            Self::Scattered => None,
        }
    }
}

/// The index of every load and then every store, with whether it is a store's.
pub fn accesses(kernel: &Kernel) -> impl Iterator<Item = (&Size, bool)> {
    let loads = kernel.body.values().filter_map(|inst| match &inst.expr {
        Expr::Load { index, .. } => Some((index, false)),
        _ => None,
    });
    loads.chain(kernel.stores.iter().map(|store| (&store.index, true)))
}

/// The greatest common divisor.
pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A number that divides every value of `size`.
pub fn common_multiple(size: &Size) -> u64 {
    let coefficients = size.terms().iter().map(|term| term.coefficient.unsigned_abs());
    coefficients.fold(size.offset().unsigned_abs(), gcd)
}
