//! Writing a formula with operators, where a call for each step would bury it.

use std::cell::RefCell;
use std::ops;

use crate::{
    BinaryOp, Builder, CompareOp, DType, Error, ReduceOp, Result, Size, UnaryOp, Value, error,
};

/// Adds the nodes of a formula, whose operands broadcast: `formula(b, [x, y], |[x, y]| x * y + 1.0)`.
pub fn formula<const N: usize>(
    b: &mut Builder,
    operands: [Value; N],
    write: impl for<'f> FnOnce([Term<'f>; N]) -> Term<'f>,
) -> Result<Value> {
    let context = RefCell::new(Context { builder: std::mem::take(b), failure: None });
    let value = write(operands.map(|value| Term { context: &context, value: Some(value) })).value;
    let Context { builder, failure } = context.into_inner();
    *b = builder;
    failure.map_or_else(|| present(value), Err)
}

struct Context {
    builder: Builder,
    /// The first step that failed. No later one is tried.
    failure: Option<Error>,
}

/// A value within a formula.
#[derive(Clone, Copy)]
pub struct Term<'f> {
    context: &'f RefCell<Context>,
    value: Option<Value>,
}

fn present(value: Option<Value>) -> Result<Value> {
    value.ok_or_else(|| error!(Internal, "a formula went on after a failure"))
}

/// What can stand beside a term. A number or a size takes the term's element type.
pub trait Operand {
    /// Its value, as the other operand of `term`.
    fn beside(&self, b: &mut Builder, term: Value) -> Result<Value>;
}

impl Operand for Term<'_> {
    fn beside(&self, _: &mut Builder, _: Value) -> Result<Value> {
        present(self.value)
    }
}

impl Operand for Value {
    fn beside(&self, _: &mut Builder, _: Value) -> Result<Value> {
        Ok(*self)
    }
}

impl Operand for f64 {
    fn beside(&self, b: &mut Builder, term: Value) -> Result<Value> {
        Ok(b.number(term, *self))
    }
}

impl Operand for &Size {
    fn beside(&self, b: &mut Builder, term: Value) -> Result<Value> {
        b.size_value(self, b.dtype(term))
    }
}

macro_rules! with_operand {
    ($($name:ident = $kind:ident($op:expr), $doc:literal;)+) => {$(
        #[doc = $doc]
        pub fn $name(self, other: impl Operand) -> Self {
            self.$kind($op, &other)
        }
    )+};
}

impl Term<'_> {
    fn then(self, step: &dyn Fn(&mut Builder, Value) -> Result<Value>) -> Self {
        let Context { builder, failure } = &mut *self.context.borrow_mut();
        let value = self.value.filter(|_| failure.is_none());
        let value = value.and_then(|x| step(builder, x).map_err(|e| *failure = Some(e)).ok());
        Self { value, ..self }
    }

    /// Applies any operator.
    pub fn with(self, step: impl Fn(&mut Builder, Value) -> Result<Value>) -> Self {
        self.then(&step)
    }

    /// Whether its elements have this type.
    pub fn is(self, dtype: DType) -> bool {
        self.value.is_some_and(|x| self.context.borrow().builder.dtype(x) == dtype)
    }

    fn binary(self, op: BinaryOp, other: &dyn Operand) -> Self {
        self.then(&|b, x| other.beside(b, x).and_then(|y| b.binary(op, x, y)))
    }

    fn compare(self, op: CompareOp, other: &dyn Operand) -> Self {
        self.then(&|b, x| other.beside(b, x).and_then(|y| b.compare(op, x, y)))
    }

    /// A number or a size as a term of this one's element type.
    pub fn like(self, other: impl Operand) -> Self {
        self.then(&|b, x| other.beside(b, x))
    }

    /// Applies a function to each element.
    pub fn map(self, op: UnaryOp) -> Self {
        self.then(&|b, x| b.unary(op, x))
    }

    /// Converts the elements.
    pub fn cast(self, dtype: DType) -> Self {
        self.then(&|b, x| b.cast(x, dtype))
    }

    /// The axes remain, with size 1.
    pub fn reduce(self, op: ReduceOp, axes: &[usize]) -> Self {
        self.then(&|b, x| b.reduce(op, x, axes))
    }

    /// This term, but `other` where the condition holds.
    pub fn unless(self, condition: impl Operand, other: impl Operand) -> Self {
        self.then(&|b, x| {
            let (condition, other) = (condition.beside(b, x)?, other.beside(b, x)?);
            b.select(condition, other, x)
        })
    }

    with_operand! {
        min = binary(BinaryOp::Min), "The smaller of the two.";
        max = binary(BinaryOp::Max), "The larger of the two.";
        pow = binary(BinaryOp::Pow), "This term to a power.";
        equals = compare(CompareOp::Eq), "`self == other`.";
        differs = compare(CompareOp::Ne), "`self != other`.";
        below = compare(CompareOp::Lt), "`self < other`.";
        at_most = compare(CompareOp::Le), "`self <= other`.";
    }

    /// `self > other`.
    pub fn above(self, other: impl Operand) -> Self {
        self.like(other).below(self)
    }

    /// `self >= other`.
    pub fn at_least(self, other: impl Operand) -> Self {
        self.like(other).at_most(self)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<T: Operand> ops::$name<T> for Term<'_> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, &other)
            }
        }

        impl<'f> ops::$name<Term<'f>> for f64 {
            type Output = Term<'f>;

            fn $method(self, other: Term<'f>) -> Term<'f> {
                other.like(self).binary(BinaryOp::$op, &other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

impl ops::Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(UnaryOp::Neg)
    }
}

impl ops::Not for Term<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.map(UnaryOp::Not)
    }
}
