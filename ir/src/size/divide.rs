//! Floor division and remainders, which are what make reshapes free in index expressions.
//!
//! The rules assume a positive divisor. A divisor is 0 only in the indices of an empty tensor,
//! which nothing evaluates, or where a guard refuses the call first.

use rustc_hash::FxHashSet;

use super::{Atom, Size, Term};

/// Long division by a sum can lengthen its remainder; this stops it on contrived operands.
const MOST_STEPS: usize = 64;
/// Each common factor that is tried takes two long divisions.
const MOST_FACTORS: usize = 32;

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// `factors` without `divisor`, if it has all of them.
fn without(factors: &[Atom], divisor: &[Atom]) -> Option<Vec<Atom>> {
    if factors.len() < divisor.len() || !divisor.iter().all(|atom| factors.contains(atom)) {
        return None;
    }
    let mut rest = factors.to_vec();
    for atom in divisor {
        rest.remove(rest.iter().position(|factor| factor == atom)?);
    }
    Some(rest)
}

impl Size {
    /// Division, rounding down. The divisor must be positive.
    #[must_use]
    pub fn floor_div(&self, divisor: impl Into<Size>) -> Size {
        let divisor = divisor.into();
        if divisor.as_const().is_some_and(|divisor| divisor <= 1) {
            return self.clone();
        }
        let (quotient, rest) = self.long_division(&divisor);
        if rest.is_below(&divisor) {
            return quotient;
        }
        if let Some((high, _, factor)) = rest.common_factor(&divisor) {
            return quotient + high.floor_div(divisor.long_division(&factor).0);
        }
        if let Some(Atom::Div(a, b)) = (&rest - rest.constant).as_atom() {
            return quotient + (a + b * rest.constant).floor_div(b * divisor);
        }
        // `(a % b) / d` becomes `(a / d) % (b / d)`, which is the form that splitting an index
        // gives, so that the two compare equal.
        if let Some(Atom::Mod(a, b)) = rest.as_atom()
            && let Some(period) = b.exact_div(&divisor)
        {
            return quotient + a.floor_div(divisor).modulo(period);
        }
        quotient + Atom::Div(rest, divisor)
    }

    /// Division, rounding up. The divisor must be positive.
    #[must_use]
    pub fn ceil_div(&self, divisor: impl Into<Size>) -> Size {
        let divisor = divisor.into();
        (self + &divisor - 1).floor_div(divisor)
    }

    /// The remainder of [`Size::floor_div`].
    #[must_use]
    pub fn modulo(&self, divisor: impl Into<Size>) -> Size {
        let divisor = divisor.into();
        if divisor.as_const().is_some_and(|divisor| divisor <= 1) {
            return Size::ZERO;
        }
        let rest = self.long_division(&divisor).1;
        if rest.is_below(&divisor) {
            return rest;
        }
        if let Some((high, low, factor)) = rest.common_factor(&divisor) {
            return high.modulo(divisor.long_division(&factor).0) * factor + low;
        }
        match rest.as_atom() {
            Some(Atom::Mod(a, b)) if b.exact_div(&divisor).is_some() => a.modulo(divisor),
            _ => Atom::Mod(rest, divisor).into(),
        }
    }

    /// The quotient, if the division provably leaves nothing over.
    pub fn exact_div(&self, divisor: &Size) -> Option<Size> {
        let (quotient, rest) = self.long_division(divisor);
        (rest == 0 && *divisor != 0).then_some(quotient)
    }

    /// Puts split positions together again: `x / n * n + x % n` becomes `x`.
    #[doc(hidden)]
    #[must_use]
    pub fn recombine(&self) -> Size {
        let divisions = |size: &Size| {
            let mut atoms: Vec<&Atom> = size.atoms().collect();
            atoms.retain(|atom| matches!(atom, Atom::Div(..) | Atom::Mod(..)));
            atoms.retain(|atom| atom.any(&mut |atom| atom.is_position()));
            atoms.sort_unstable();
            atoms.dedup();
            atoms.into_iter().cloned().collect::<Vec<_>>()
        };
        let before = divisions(self);
        for remainder in &before {
            let Atom::Mod(a, b) = remainder else { continue };
            let expanded = a - a.floor_div(b) * b;
            let after = self.substitute(&mut |atom| {
                Some(if atom == remainder { expanded.clone() } else { atom.clone().into() })
            });
            if divisions(&after).len() < before.len() {
                return after.recombine();
            }
        }
        self.clone()
    }

    fn is_below(&self, limit: &Size) -> bool {
        *self == 0 || (self.is_nonnegative() && (self + 1).at_most(limit))
    }

    /// Finds `quotient` and `rest` with `self == quotient * divisor + rest`.
    fn long_division(&self, divisor: &Size) -> (Size, Size) {
        let (mut quotient, mut rest) = (Size::ZERO, self.clone());
        let Some((lead, scale)) = divisor.monomials().next_back() else { return (quotient, rest) };
        for _ in 0..MOST_STEPS {
            let step = rest.monomials().rev().find_map(|(factors, coefficient)| {
                (coefficient.checked_rem(scale)? == 0).then_some(())?;
                Some(Term { factors: without(factors, lead)?, coefficient: coefficient / scale })
            });
            let Some(step) = step else { break };
            let step = Size::from_terms(vec![step], 0);
            rest = rest - &step * divisor;
            quotient = quotient + step;
        }
        if lead.is_empty() && scale > 0 {
            quotient = quotient + rest.constant.div_euclid(scale);
            rest.constant = rest.constant.rem_euclid(scale);
        }
        (quotient, rest)
    }

    /// Finds a proper `factor` of `divisor` with `self == high * factor + low` and
    /// `0 <= low < factor`, so that it cancels. Returns `(high, low, factor)`.
    fn common_factor(&self, divisor: &Size) -> Option<(Size, Size, Size)> {
        let mut candidates = Vec::new();
        for term in self.terms() {
            let mut shared = term.clone();
            shared.factors.retain(|atom| !atom.any(&mut |atom| atom.is_position()));
            shared.factors.dedup();
            let mut scale = term.coefficient.unsigned_abs();
            for (factors, coefficient) in divisor.monomials() {
                scale = gcd(scale, coefficient.unsigned_abs());
                shared.factors.retain(|atom| factors.contains(atom));
            }
            shared.coefficient = i64::try_from(scale).ok()?;
            candidates.push(Size::from_terms(vec![shared], 0));
        }
        candidates.extend(self.atoms().filter_map(|atom| match atom {
            Atom::Axis { extent, .. } | Atom::Mod(_, extent) => Some(extent.clone()),
            _ => None,
        }));
        let mut tried = FxHashSet::default();
        candidates
            .retain(|factor| *factor != 1 && factor != divisor && tried.insert(factor.clone()));
        candidates.into_iter().take(MOST_FACTORS).find_map(|factor| {
            if !factor.is_nonnegative() {
                return None;
            }
            divisor.exact_div(&factor)?;
            let (high, low) = self.long_division(&factor);
            low.is_below(&factor).then_some((high, low, factor))
        })
    }
}
