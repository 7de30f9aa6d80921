//! The parts of a size that are not sums or products.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Size;

/// A part of a [`Size`] that polynomial arithmetic cannot look into.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Atom {
    /// A named size of a graph. It is never negative.
    Symbol(Arc<str>),
    /// A size argument of a kernel.
    Param {
        /// Its position among the size arguments.
        index: u32,
        /// Whether it may be negative.
        signed: bool,
    },
    /// The position along an axis of a kernel, in `0..extent`.
    Axis {
        /// The axis.
        index: u32,
        /// Its extent.
        extent: Size,
    },
    /// The result of a kernel's `Check` instruction, in `0..extent`.
    Checked {
        /// The instruction.
        reg: u32,
        /// The extent that it checks against.
        extent: Size,
    },
    /// Division rounding down. A divisor below 1 counts as 1.
    Div(Size, Size),
    /// The remainder of [`Atom::Div`], which is never negative.
    Mod(Size, Size),
    /// The smaller of two. A constant comes second.
    Min(Size, Size),
    /// The larger of two. A constant comes second.
    Max(Size, Size),
    /// The size that several broadcast to: the first that is not 1, or else 1.
    Broadcast(Arc<[Size]>),
    /// The result of arithmetic that overflowed 64 bits, or the limits on parts or depth.
    Overflow,
}

impl Atom {
    /// The expressions that this atom computes from. Extents are not among them.
    pub fn operands(&self) -> impl Iterator<Item = &Size> {
        let (pair, rest) = match self {
            Self::Div(a, b) | Self::Mod(a, b) | Self::Min(a, b) | Self::Max(a, b) => {
                (Some([a, b]), &[][..])
            }
            Self::Broadcast(sizes) => (None, &sizes[..]),
            _ => (None, &[][..]),
        };
        pair.into_iter().flatten().chain(rest)
    }

    /// Whether `test` holds for this atom or one inside it.
    #[doc(hidden)]
    pub fn any(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        test(self) || self.operands().any(|operand| operand.any(test))
    }

    /// Whether this is a position within a kernel's loops, as opposed to a size.
    #[doc(hidden)]
    pub fn is_position(&self) -> bool {
        matches!(self, Self::Axis { .. } | Self::Checked { .. })
    }

    /// How many atoms this is made of, itself included.
    pub(super) fn parts(&self) -> usize {
        1 + self.operands().map(Size::parts).sum::<usize>()
    }

    /// How deeply atoms nest within this one.
    pub(super) fn depth(&self) -> usize {
        let within = |size: &Size| size.atoms().map(Self::depth).max().unwrap_or(0);
        self.operands().map(|size| 1 + within(size)).max().unwrap_or(0)
    }

    pub(super) fn evaluate(&self, leaf: &dyn Fn(&Atom) -> Option<i64>) -> Option<i64> {
        Some(match self {
            Self::Div(a, b) => a.evaluate(leaf)?.div_euclid(b.evaluate(leaf)?.max(1)),
            Self::Mod(a, b) => a.evaluate(leaf)?.rem_euclid(b.evaluate(leaf)?.max(1)),
            Self::Min(a, b) => a.evaluate(leaf)?.min(b.evaluate(leaf)?),
            Self::Max(a, b) => a.evaluate(leaf)?.max(b.evaluate(leaf)?),
            Self::Broadcast(sizes) => {
                let mut values = sizes.iter().map(|size| size.evaluate(leaf));
                values.find(|&value| value != Some(1)).unwrap_or(Some(1))?
            }
            Self::Overflow => return None,
            _ => leaf(self)?,
        })
    }

    pub(super) fn substitute(&self, with: &mut dyn FnMut(&Atom) -> Option<Size>) -> Size {
        if let Some(replacement) = with(self) {
            return replacement;
        }
        match self {
            Self::Axis { index, extent } => Size::axis(*index, extent.substitute(with)),
            Self::Checked { reg, extent } => {
                Self::Checked { reg: *reg, extent: extent.substitute(with) }.into()
            }
            Self::Div(a, b) => a.substitute(with).floor_div(b.substitute(with)),
            Self::Mod(a, b) => a.substitute(with).modulo(b.substitute(with)),
            Self::Min(a, b) => a.substitute(with).minimum(b.substitute(with)),
            Self::Max(a, b) => a.substitute(with).maximum(b.substitute(with)),
            Self::Broadcast(sizes) => {
                sizes.iter().fold(Size::ONE, |all, size| all.broadcast(&size.substitute(with)))
            }
            _ => self.clone().into(),
        }
    }
}
