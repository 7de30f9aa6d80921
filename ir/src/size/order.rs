//! Proving one size no larger than another, and the operations that rest on that.

use std::cell::Cell;

use super::{Atom, Size, Term};

/// How many atoms a proof may replace by their bounds before it gives up.
const PROOF_DEPTH: u32 = 8;
/// How many parts of sizes a proof may look at before it gives up, since each step branches.
const PROOF_PARTS: usize = 1 << 14;

type Interval = (i128, i128);

impl Atom {
    fn interval(&self) -> Interval {
        match self {
            Self::Symbol(_) | Self::Param { signed: false, .. } => (0, Size::LARGEST_SYMBOL.into()),
            Self::Param { signed: true, .. } | Self::Overflow => (i64::MIN.into(), i64::MAX.into()),
            Self::Axis { extent, .. } | Self::Checked { extent, .. } | Self::Mod(_, extent) => {
                (0, (extent.interval().1 - 1).max(0))
            }
            Self::Div(a, b) => {
                let ((low, high), (least, most)) = (a.interval(), b.interval());
                let (least, most) = (least.max(1), most.max(1));
                (
                    low.div_euclid(if low < 0 { least } else { most }),
                    high.div_euclid(if high < 0 { most } else { least }),
                )
            }
            Self::Min(a, b) => {
                let (a, b) = (a.interval(), b.interval());
                (a.0.min(b.0), a.1.min(b.1))
            }
            Self::Max(a, b) => {
                let (a, b) = (a.interval(), b.interval());
                (a.0.max(b.0), a.1.max(b.1))
            }
            Self::Broadcast(sizes) => {
                let each = sizes.iter().map(Size::interval);
                each.fold((1, 1), |(low, high), (a, b)| (low.min(a.max(0)), high.max(b)))
            }
        }
    }
}

impl Size {
    /// No symbol is larger, which lets `min(n, i64::MAX)` simplify to `n`.
    pub(crate) const LARGEST_SYMBOL: i64 = 1 << 62;

    /// Bounds on the value. They stay within 64 bits, since a larger value fails to evaluate.
    fn interval(&self) -> Interval {
        let (mut low, mut high) = (i128::from(self.constant), i128::from(self.constant));
        let narrow = |value: i128| value.clamp(i64::MIN.into(), i64::MAX.into());
        for term in self.terms() {
            let start = (term.coefficient.into(), term.coefficient.into());
            let (a, b) = term.factors.iter().fold(start, |(a, b): Interval, atom| {
                let (c, d) = atom.interval();
                let corners = [a * c, a * d, b * c, b * d].map(narrow);
                corners.iter().fold((corners[0], corners[0]), |(x, y), &z| (x.min(z), y.max(z)))
            });
            (low, high) = (low + a, high + b);
        }
        (narrow(low), narrow(high))
    }

    /// Whether this is provably at least 0.
    pub fn is_nonnegative(&self) -> bool {
        self.prove_nonnegative(PROOF_DEPTH, &Cell::new(PROOF_PARTS))
    }

    /// Whether this is provably no larger than `other`.
    pub fn at_most(&self, other: impl Into<Size>) -> bool {
        let other = other.into();
        self.interval().1 <= other.interval().0 || (other - self).is_nonnegative()
    }

    /// Replaces one atom at a time by whichever of its bounds makes the whole smaller.
    fn prove_nonnegative(&self, depth: u32, left: &Cell<usize>) -> bool {
        let (low, high) = self.interval();
        left.set(left.get().saturating_sub(self.parts()));
        if low >= 0 || high < 0 || depth == 0 || left.get() == 0 {
            return low >= 0;
        }
        // Compound atoms are replaced first, since their bounds mention the simpler ones. They sort
        // last, so the largest atom is the one to take.
        let Some(atom) = self.atoms().max() else { return false };
        if matches!(atom, Atom::Symbol(_) | Atom::Param { .. } | Atom::Overflow) {
            return false;
        }
        let Some((weight, rest)) = self.split_linear(atom) else { return false };
        let proves = |size: Size| size.prove_nonnegative(depth - 1, left);
        let with = |bound: &Size| left.get() > 0 && proves(&rest + &weight * bound);
        let rising = proves(weight.clone());
        if !rising && !proves(-&weight) {
            return false;
        }
        match (atom, rising) {
            (Atom::Min(a, b), true) | (Atom::Max(a, b), false) => with(a) && with(b),
            (Atom::Min(a, b) | Atom::Max(a, b), _) => with(a) || with(b),
            (Atom::Broadcast(sizes), _) => sizes.iter().all(with),
            (Atom::Div(a, b), _) => {
                // Multiplied through by b, with a - b + 1 <= b * (a / b) <= a. An integer is at
                // least 0 when b times it exceeds -b.
                let bound = if rising { a - b + 1 } else { a.clone() };
                (rising && proves(a.clone()) && with(&Size::ZERO))
                    || (proves(b.clone()) && proves(&rest * b + &weight * bound + b - 1))
            }
            (
                Atom::Axis { extent, .. } | Atom::Checked { extent, .. } | Atom::Mod(_, extent),
                _,
            ) => with(&if rising { Size::ZERO } else { extent - 1 }),
            _ => false,
        }
    }

    /// Writes this as `weight * atom + rest`, unless it has a higher power of `atom`.
    fn split_linear(&self, atom: &Atom) -> Option<(Size, Size)> {
        let (mut weight, rest): (Vec<Term>, Vec<Term>) =
            self.terms().iter().cloned().partition(|term| term.factors.contains(atom));
        for term in &mut weight {
            let before = term.factors.len();
            term.factors.retain(|factor| factor != atom);
            if term.factors.len() + 1 != before {
                return None;
            }
        }
        Some((Self::from_terms(weight, 0), Self::from_terms(rest, self.constant)))
    }

    /// The smaller of two sizes.
    #[must_use]
    pub fn minimum(&self, other: impl Into<Size>) -> Size {
        self.extreme(other.into(), false)
    }

    /// The larger of two sizes.
    #[must_use]
    pub fn maximum(&self, other: impl Into<Size>) -> Size {
        self.extreme(other.into(), true)
    }

    fn extreme(&self, other: Size, largest: bool) -> Size {
        if self.overflowed() || other.overflowed() {
            return Atom::Overflow.into();
        }
        let (a, b) = if *self > other { (self.clone(), other) } else { (other, self.clone()) };
        if a.at_most(&b) {
            if largest { b } else { a }
        } else if b.at_most(&a) {
            if largest { a } else { b }
        } else if let Some(flat) = a.clamped_again(&b, largest).or(b.clamped_again(&a, largest)) {
            flat
        } else {
            if largest { Atom::Max(a, b) } else { Atom::Min(a, b) }.into()
        }
    }

    /// `max(max(x, c) + k, limit)` as `max(x + k, max(c + k, limit))`, and likewise for minima, so
    /// that a chain of slices does not nest.
    fn clamped_again(&self, limit: &Size, largest: bool) -> Option<Size> {
        limit.as_const()?;
        let [Term { coefficient: 1, factors, .. }] = self.terms() else { return None };
        let (([Atom::Max(a, b)], true) | ([Atom::Min(a, b)], false)) = (&factors[..], largest)
        else {
            return None;
        };
        let (x, c) = if b.as_const().is_some() { (a, b) } else { a.as_const().map(|_| (b, a))? };
        let limit = (c + self.constant).extreme(limit.clone(), largest);
        Some((x + self.constant).extreme(limit, largest)).filter(|size| !size.overflowed())
    }

    /// 1 if this is less than `other`, and otherwise 0.
    #[doc(hidden)]
    #[must_use]
    pub fn less(&self, other: impl Into<Size>) -> Size {
        let other = other.into();
        match (self.as_const(), other.as_const()) {
            (Some(a), Some(b)) => i64::from(a < b).into(),
            _ if other.at_most(self) => Size::ZERO,
            _ => (other - self).maximum(0).minimum(1),
        }
    }

    /// The size that two sizes broadcast to, provided that they are equal or one is 1.
    #[doc(hidden)]
    #[must_use]
    pub fn broadcast(&self, other: &Size) -> Size {
        match (self.as_const(), other.as_const()) {
            _ if self == other => return self.clone(),
            (Some(1), _) => return other.clone(),
            (Some(_), _) | (_, Some(1)) => return self.clone(),
            (_, Some(_)) => return other.clone(),
            _ => {}
        }
        let parts = |size: &Size| match size.as_atom() {
            Some(Atom::Broadcast(sizes)) => sizes.to_vec(),
            _ => vec![size.clone()],
        };
        let mut sizes = [parts(self), parts(other)].concat();
        sizes.sort_unstable();
        sizes.dedup();
        Atom::Broadcast(sizes.into()).into()
    }
}
