//! The runtime's elementary functions, as instructions.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use cranelift_codegen::ir::{InstBuilder, Value};
use tenfuse_ir::{BinaryOp, CompareOp, DType, UnaryOp};
use tenfuse_runtime_cpu::{Real, elementary};

use super::builder::Builder;

/// The bits of an f32's fraction.
const FRACTION: i64 = 23;

/// An f32 or a vector of them, whose arithmetic adds instructions.
#[derive(Clone, Copy)]
struct Term<'a, 'b>(&'a RefCell<&'b mut Builder>, Value);

/// Whether [`Builder::inline`] can compute an operation on f32.
pub fn can_inline(op: UnaryOp) -> bool {
    elementary::<Term<'_, '_>>(op).is_some()
}

impl Builder {
    pub fn inline(&mut self, op: UnaryOp, x: Value) -> Option<Value> {
        let builder = RefCell::new(self);
        elementary(op).map(|function| function(Term(&builder, x)).1)
    }
}

impl Term<'_, '_> {
    fn make(self, step: impl FnOnce(&mut Builder, Value) -> Value) -> Self {
        Self(self.0, step(&mut self.0.borrow_mut(), self.1))
    }

    fn on_bits(self, other: Self, step: impl FnOnce(&mut Builder, Value, Value) -> Value) -> Self {
        self.make(|b, x| {
            let int = b.shaped(x, DType::I32);
            let (first, second) = (b.reinterpret(int, x), b.reinterpret(int, other.1));
            let bits = step(b, first, second);
            b.reinterpret(b.ty(x), bits)
        })
    }

    fn bound(self, op: BinaryOp, bound: f32) -> Self {
        let bound = self.like(bound);
        self.make(|b, x| b.bound(op, x, bound.1))
    }

    fn choose(self, op: CompareOp, other: Self, then: Self, otherwise: Self) -> Self {
        self.make(|b, x| {
            let holds = b.compare(op, DType::F32, x, other.1);
            b.choose(holds, then.1, otherwise.1)
        })
    }
}

macro_rules! operators {
    ($($name:ident::$method:ident),+) => {$(
        impl $name for Term<'_, '_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.make(|b, x| b.binary(BinaryOp::$name, DType::F32, x, other.1))
            }
        }
    )+};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl Neg for Term<'_, '_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.make(|b, x| b.ins().fneg(x))
    }
}

impl Real for Term<'_, '_> {
    fn like(self, value: f32) -> Self {
        self.make(|b, x| b.like(x, value.to_bits().into()))
    }

    fn mul_add(self, factor: Self, term: Self) -> Self {
        self.make(|b, x| b.ins().fma(x, factor.1, term.1))
    }

    fn abs(self) -> Self {
        self.make(|b, x| b.ins().fabs(x))
    }

    fn copysign(self, other: Self) -> Self {
        let sign = other.on_bits(self.like(-0.0), |b, x, sign| b.ins().band(x, sign));
        self.abs().on_bits(sign, |b, size, sign| b.ins().bor(size, sign))
    }

    fn at_least(self, bound: f32) -> Self {
        self.bound(BinaryOp::Max, bound)
    }

    fn at_most(self, bound: f32) -> Self {
        self.bound(BinaryOp::Min, bound)
    }

    fn if_below(self, limit: f32, then: Self, otherwise: Self) -> Self {
        self.choose(CompareOp::Lt, self.like(limit), then, otherwise)
    }

    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        self.choose(CompareOp::Eq, other, then, otherwise)
    }

    fn bits_minus(self, other: Self) -> Self {
        self.on_bits(other, |b, x, other| b.ins().isub(x, other))
    }

    fn bits_up(self) -> Self {
        self.on_bits(self, |b, x, _| b.shift_left(x, FRACTION))
    }

    fn bits_down(self) -> Self {
        self.on_bits(self, |b, x, _| {
            let count = b.int(FRACTION);
            b.ins().sshr(x, count)
        })
    }

    fn bits_value(self) -> Self {
        self.on_bits(self, |b, x, _| b.cast(DType::I32, DType::F32, x))
    }
}
