//! One integer algebra for shapes and for indices.
//!
//! A [`Size`] is a polynomial over [`Atom`]s, kept in a canonical form, so `==` proves equality.
//! Every atom carries its own range, so simplifying needs no context.

mod atom;
mod divide;
mod order;
mod print;

use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::atom::Atom;
use crate::limits::{SIZE_DEPTH, SIZE_PARTS};
use crate::{Result, ensure};

/// An integer expression. Cloning is cheap.
///
/// Arithmetic never wraps. A result that overflows 64 bits, or whose expression would have
/// thousands of parts, is a size that cannot be evaluated.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size {
    /// Sorted by [`Term::key`], with distinct factors and no zero coefficient; never empty.
    terms: Option<Arc<[Term]>>,
    constant: i64,
}

/// A product of atoms and a coefficient.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Term {
    /// Sorted, with repeats for powers.
    pub factors: Vec<Atom>,
    /// Never zero.
    pub coefficient: i64,
}

impl Term {
    /// A graded monomial order, which long division needs in order to end.
    fn key(&self) -> (usize, &[Atom]) {
        (self.factors.len(), &self.factors)
    }
}

impl Size {
    /// The constant 0.
    pub const ZERO: Self = Self { terms: None, constant: 0 };
    /// The constant 1.
    pub const ONE: Self = Self { terms: None, constant: 1 };

    /// A named size.
    pub fn symbol(name: &str) -> Self {
        Atom::Symbol(name.into()).into()
    }

    /// The position along an axis of a kernel. Along an axis of extent 1 it is 0.
    #[doc(hidden)]
    pub fn axis(index: u32, extent: Size) -> Self {
        if extent == 1 { Self::ZERO } else { Atom::Axis { index, extent }.into() }
    }

    /// The value, if it is a constant.
    pub fn as_const(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// The value, if it is a constant and not negative.
    pub fn as_usize(&self) -> Option<usize> {
        self.as_const()?.try_into().ok()
    }

    /// The name, if this is just a symbol.
    pub fn as_symbol(&self) -> Option<&Arc<str>> {
        match self.as_atom()? {
            Atom::Symbol(name) => Some(name),
            _ => None,
        }
    }

    /// The atom, if this is just one.
    #[doc(hidden)]
    pub fn as_atom(&self) -> Option<&Atom> {
        match (self.terms(), self.constant) {
            ([Term { factors, coefficient: 1 }], 0) if factors.len() == 1 => Some(&factors[0]),
            _ => None,
        }
    }

    /// The terms, without the constant one.
    pub fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The constant term.
    pub fn offset(&self) -> i64 {
        self.constant
    }

    /// Whether `test` holds for any atom, nested ones included.
    #[doc(hidden)]
    pub fn any(&self, test: &mut dyn FnMut(&Atom) -> bool) -> bool {
        self.atoms().any(|atom| atom.any(test))
    }

    /// Calls `visit` on every atom, nested ones included.
    pub fn visit(&self, visit: &mut dyn FnMut(&Atom)) {
        self.any(&mut |atom| {
            visit(atom);
            false
        });
    }

    /// Whether this depends on the position along an axis.
    #[doc(hidden)]
    pub fn uses_axis(&self, axis: u32) -> bool {
        self.any(&mut |atom| matches!(atom, Atom::Axis { index, .. } if *index == axis))
    }

    /// This index where every axis is at 0.
    #[doc(hidden)]
    #[must_use]
    pub fn at_start(&self) -> Size {
        self.substitute(&mut |atom| matches!(atom, Atom::Axis { .. }).then_some(Size::ZERO))
    }

    /// How much this grows per step along an axis, if that is the same at every position.
    pub fn stride(&self, axis: u32) -> Option<Size> {
        let is_axis = |atom: &Atom| matches!(atom, Atom::Axis { index, .. } if *index == axis);
        let mut stride = Vec::new();
        for term in self.terms() {
            if !term.factors.iter().any(|atom| atom.any(&mut |atom| is_axis(atom))) {
                continue;
            }
            let mut term = term.clone();
            term.factors.remove(term.factors.iter().position(is_axis)?);
            stride.push(term);
        }
        let stride = Self::from_terms(stride, 0);
        (!stride.any(&mut |atom| atom.is_position())).then_some(stride)
    }

    /// Computes the value from those of symbols, parameters and positions, which `leaf` gives.
    /// There is none if `leaf` has none or the arithmetic overflows.
    pub fn evaluate(&self, leaf: &dyn Fn(&Atom) -> Option<i64>) -> Option<i64> {
        self.terms().iter().try_fold(self.constant, |sum, term| {
            let mut product = term.coefficient;
            for atom in &term.factors {
                product = product.checked_mul(atom.evaluate(leaf)?)?;
            }
            sum.checked_add(product)
        })
    }

    /// Computes the value from a kernel's size arguments.
    #[doc(hidden)]
    pub fn evaluate_params(&self, params: &[i64]) -> Option<i64> {
        self.evaluate(&|atom| match atom {
            Atom::Param { index, .. } => params.get(*index as usize).copied(),
            _ => None,
        })
    }

    /// Replaces the atoms for which `with` has a replacement, outermost first, and simplifies.
    #[doc(hidden)]
    #[must_use]
    pub fn substitute(&self, with: &mut dyn FnMut(&Atom) -> Option<Size>) -> Size {
        let terms = self.terms().iter().map(|term| {
            let coefficient = Size::from(term.coefficient);
            term.factors.iter().fold(coefficient, |all, atom| all * atom.substitute(with))
        });
        terms.sum::<Size>() + self.constant
    }

    /// Whether arithmetic overflowed on the way to this size.
    #[doc(hidden)]
    pub fn overflowed(&self) -> bool {
        self.any(&mut |atom| *atom == Atom::Overflow)
    }

    /// Refuses a size that has overflowed.
    #[doc(hidden)]
    pub fn check_limits(&self) -> Result<()> {
        ensure!(
            !self.overflowed(),
            Memory,
            "a size is too large for 64 bits, or its expression is over the limit of {SIZE_PARTS} \
             parts or {SIZE_DEPTH} levels"
        );
        Ok(())
    }

    fn parts(&self) -> usize {
        self.atoms().map(Atom::parts).sum()
    }

    fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.terms().iter().flat_map(|term| &term.factors)
    }

    /// Sums terms in any order, those without factors included.
    fn from_terms(terms: Vec<Term>, constant: i64) -> Self {
        Self::checked_sum(terms, constant).unwrap_or_else(|| Atom::Overflow.into())
    }

    fn checked_sum(mut terms: Vec<Term>, mut constant: i64) -> Option<Self> {
        terms.sort_unstable_by(|a, b| a.key().cmp(&b.key()));
        let mut merged: Vec<Term> = Vec::with_capacity(terms.len());
        for term in terms {
            match merged.last_mut() {
                _ if term.factors.last() == Some(&Atom::Overflow) => return None,
                _ if term.factors.is_empty() => {
                    constant = constant.checked_add(term.coefficient)?
                }
                Some(last) if last.factors == term.factors => {
                    last.coefficient = last.coefficient.checked_add(term.coefficient)?;
                }
                _ => merged.push(term),
            }
        }
        merged.retain(|term| term.coefficient != 0);
        let sum = Self { terms: (!merged.is_empty()).then(|| merged.into()), constant };
        (sum.parts() <= SIZE_PARTS).then_some(sum)
    }

    fn checked_add(&self, other: &Self) -> Option<Self> {
        let constant = self.constant.checked_add(other.constant)?;
        match (&self.terms, &other.terms) {
            (terms, None) | (None, terms) => Some(Self { terms: terms.clone(), constant }),
            _ => Self::checked_sum([self.terms(), other.terms()].concat(), constant),
        }
    }

    fn checked_mul(&self, other: &Self) -> Option<Self> {
        match (self.as_const(), other.as_const()) {
            (Some(a), Some(b)) => return Some(a.checked_mul(b)?.into()),
            (Some(1), _) => return Some(other.clone()),
            (_, Some(1)) => return Some(self.clone()),
            _ => {}
        }
        let repeated = |a: &Self, b: &Self| a.parts() * b.monomials().count();
        if repeated(self, other) + repeated(other, self) > SIZE_PARTS {
            return None;
        }
        let mut terms = Vec::new();
        for (a, x) in self.monomials() {
            for (b, y) in other.monomials() {
                let mut factors = [a, b].concat();
                factors.sort_unstable();
                terms.push(Term { factors, coefficient: x.checked_mul(y)? });
            }
        }
        Self::checked_sum(terms, 0)
    }

    /// The terms in rising order, the constant one included.
    fn monomials(&self) -> impl DoubleEndedIterator<Item = (&[Atom], i64)> {
        let constant = (self.constant != 0).then_some((&[][..], self.constant));
        constant.into_iter().chain(self.terms().iter().map(|t| (&t.factors[..], t.coefficient)))
    }
}

impl From<Atom> for Size {
    fn from(atom: Atom) -> Self {
        let fits = atom.parts() <= SIZE_PARTS && atom.depth() <= SIZE_DEPTH;
        let atom = if fits { atom } else { Atom::Overflow };
        Self { terms: Some(Arc::new([Term { factors: vec![atom], coefficient: 1 }])), constant: 0 }
    }
}

impl From<i64> for Size {
    fn from(constant: i64) -> Self {
        Self { terms: None, constant }
    }
}

impl From<i32> for Size {
    fn from(constant: i32) -> Self {
        i64::from(constant).into()
    }
}

impl From<usize> for Size {
    fn from(constant: usize) -> Self {
        i64::try_from(constant).map_or_else(|_| Atom::Overflow.into(), Self::from)
    }
}

impl From<&str> for Size {
    fn from(name: &str) -> Self {
        Self::symbol(name)
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Self {
        size.clone()
    }
}

impl PartialEq<i64> for Size {
    fn eq(&self, other: &i64) -> bool {
        self.as_const() == Some(*other)
    }
}

macro_rules! operators {
    ($($left:ty),+) => {$(
        impl<T: Into<Size>> Add<T> for $left {
            type Output = Size;
            fn add(self, other: T) -> Size {
                self.checked_add(&other.into()).unwrap_or_else(|| Atom::Overflow.into())
            }
        }

        impl<T: Into<Size>> Mul<T> for $left {
            type Output = Size;
            fn mul(self, other: T) -> Size {
                self.checked_mul(&other.into()).unwrap_or_else(|| Atom::Overflow.into())
            }
        }

        impl<T: Into<Size>> Sub<T> for $left {
            type Output = Size;
            fn sub(self, other: T) -> Size {
                self.add(other.into().neg())
            }
        }

        impl Neg for $left {
            type Output = Size;
            fn neg(self) -> Size {
                self.mul(-1)
            }
        }
    )+};
}
operators!(Size, &Size);

impl<T: Into<Size>> Sum<T> for Size {
    fn sum<I: Iterator<Item = T>>(sizes: I) -> Self {
        // Sorting once keeps a long sum from taking quadratic time.
        let (mut constant, mut terms) = (Self::ZERO, Vec::new());
        for size in sizes.map(Into::into) {
            constant = constant + size.constant;
            terms.extend_from_slice(size.terms());
            if terms.len() > 2 * SIZE_PARTS {
                terms = Self::from_terms(terms, 0).terms().to_vec();
            }
        }
        Self::from_terms(terms, 0) + constant
    }
}

impl<T: Into<Size>> Product<T> for Size {
    fn product<I: Iterator<Item = T>>(sizes: I) -> Self {
        sizes.fold(Self::ONE, |product, size| product * size)
    }
}
