//! Composites as exporters spell them out, with [near misses](super::slips).

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tenfuse_ir::BinaryOp::{Add, Div, Max, Mul, Pow, Sub};
use tenfuse_ir::{Composite, ReduceOp, Result, UnaryOp, Value};

use super::Generator;

impl Generator {
    /// `x / divisor`, or `x * (1 / divisor)`.
    fn quotient(&mut self, x: Value, divisor: Value) -> Result<Value> {
        if self.rng.chance(2) {
            return self.near_binary(Div, x, divisor);
        }
        let one = self.near_number(x, 1.0);
        let reciprocal = self.near_binary(Div, one, divisor)?;
        self.near_binary(Mul, x, reciprocal)
    }

    fn square(&mut self, x: Value) -> Result<Value> {
        if self.rng.chance(2) { self.near_with(Pow, x, 2.0) } else { self.near_binary(Mul, x, x) }
    }

    fn at_least(&mut self, x: Value, floor: f64) -> Result<Value> {
        if self.rng.chance(2) {
            return self.near_with(Max, x, floor);
        }
        let high = if self.slips_plausibly() { 1.5 } else { f64::INFINITY };
        let (low, high) = (self.near_number(x, floor), self.b.number(x, high));
        self.b.composite(Composite::Clip, &[x, low, high])
    }

    pub(super) fn softmax_over(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let largest = self.near_reduce(ReduceOp::Max, x, axes)?;
        let shifted = self.near_binary(Sub, x, largest)?;
        let exp = self.near_unary(UnaryOp::Exp, shifted)?;
        let sum = self.near_reduce(ReduceOp::Sum, exp, axes)?;
        self.quotient(exp, sum)
    }

    pub(super) fn spelled_softmax(&mut self, x: Value) -> Result<Value> {
        let (x, axes) = (self.as_float(x)?, self.axes(x)?);
        self.softmax_over(x, &axes)
    }

    pub(super) fn spelled_norm(&mut self, x: Value) -> Result<Value> {
        let (mut x, axes, epsilon) = (self.as_float(x)?, self.axes(x)?, self.epsilon());
        let kind = self.rng.below(6);
        if kind < 2 {
            let mean = self.near_mean(x, &axes)?;
            x = self.near_binary(Sub, x, mean)?;
        }
        let square = self.square(x)?;
        let radicand = match kind {
            0..4 => {
                let variance = self.near_mean(square, &axes)?;
                self.near_with(Add, variance, epsilon)?
            }
            _ => self.near_reduce(ReduceOp::Sum, square, &axes)?,
        };
        // A floor of order 1 is one that some rows reach.
        let floor = self.rng.pick(&[epsilon, 2.0]);
        let radicand = if kind == 4 { self.at_least(radicand, floor)? } else { radicand };
        let root = self.near_unary(UnaryOp::Sqrt, radicand)?;
        let root = if kind == 5 { self.at_least(root, floor)? } else { root };
        self.quotient(x, root)
    }

    pub(super) fn spelled_gelu(&mut self, x: Value) -> Result<Value> {
        let x = self.as_float(x)?;
        let (mut function, argument) = if self.rng.chance(2) {
            (UnaryOp::Erf, self.near_scaled(x, FRAC_1_SQRT_2)?)
        } else {
            let cube = self.near_with(Pow, x, 3.0)?;
            let term = self.near_with(Mul, cube, 0.044715)?;
            let sum = self.near_binary(Add, x, term)?;
            (UnaryOp::Tanh, self.near_with(Mul, sum, FRAC_2_PI.sqrt())?)
        };
        if self.slips_plausibly() {
            function = if function == UnaryOp::Erf { UnaryOp::Tanh } else { UnaryOp::Erf };
        }
        let signed = self.near_unary(function, argument)?;
        let mut factors = [x, self.near_with(Add, signed, 1.0)?];
        let halved = self.rng.below(3);
        if let Some(factor) = factors.get_mut(halved) {
            *factor = self.near_scaled(*factor, 0.5)?;
        }
        let product = self.near_binary(Mul, factors[0], factors[1])?;
        if halved == 2 { self.near_scaled(product, 0.5) } else { Ok(product) }
    }
}
