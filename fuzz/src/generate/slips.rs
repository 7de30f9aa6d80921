//! Near misses. A pattern is spelled with these methods, and one of them may slip: to another
//! operation, constant, axis or operand, or to a second user. A pass that still matches the result,
//! when it should not, gives a wrong answer. Two slips would hide a missing check behind another.

use tenfuse_ir::{BinaryOp, ReduceOp, Result, Size, UnaryOp, Value};

use super::Generator;

/// The mistake that the step under way has yet to make.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slip {
    None,
    /// Any, after this many chances have gone by.
    After(usize),
    /// One of the few that give another well-formed pattern, and so are the likeliest to be matched.
    Plausible,
}

impl Generator {
    pub(super) fn plan_slip(&mut self) {
        let chances = self.rng.pick(&[8, 16, 32]);
        let slips = [Slip::None, Slip::After(self.rng.below(chances)), Slip::Plausible];
        self.slip = if self.is_smooth { Slip::None } else { self.rng.pick(&slips) };
    }

    pub(super) fn slips(&mut self) -> bool {
        let Slip::After(left) = self.slip else { return false };
        self.slip = left.checked_sub(1).map_or(Slip::None, Slip::After);
        left == 0
    }

    pub(super) fn slips_plausibly(&mut self) -> bool {
        let slips = self.slip == Slip::Plausible && self.rng.chance(4);
        if slips {
            self.slip = Slip::None;
        }
        slips
    }

    /// `x`, or else something that resembles it.
    pub(super) fn near(&mut self, x: Value) -> Result<Value> {
        if !self.slips() {
            return Ok(x);
        }
        let shape = self.shape(x);
        match self.rng.below(6) {
            0 | 1 => {
                self.scope.exposed.push(x);
                Ok(x)
            }
            2 => self.partner(x),
            3 => {
                let axis = self.axis(x)?;
                self.stepped(x, axis, &shape[axis] - 1, -1, shape[axis].clone())
            }
            4 => {
                let order = self.rng.order(shape.len());
                let shuffled = self.b.permute(x, &order)?;
                self.b.reshape(shuffled, &shape)
            }
            _ => {
                let (dtype, through) = (self.b.dtype(x), self.dtype());
                let narrowed = self.b.cast(x, through)?;
                self.b.cast(narrowed, dtype)
            }
        }
    }

    pub(super) fn near_unary(&mut self, op: UnaryOp, x: Value) -> Result<Value> {
        let others = [UnaryOp::Erf, UnaryOp::Tanh, UnaryOp::Sigmoid, UnaryOp::Abs, UnaryOp::Expm1];
        let op = if self.slips() { self.rng.pick(&others) } else { op };
        let made = self.b.unary(op, x)?;
        self.near(made)
    }

    /// The operands of a commutative operation come in either order, slip or no slip.
    pub(super) fn near_binary(&mut self, mut op: BinaryOp, a: Value, b: Value) -> Result<Value> {
        use BinaryOp::{Add, Div, Max, Min, Mul, Sub};
        let mut swapped = matches!(op, Add | Mul | Max | Min) && self.rng.chance(3);
        let (mut a, b) = (a, b);
        if self.slips() {
            match self.rng.below(3) {
                0 => swapped = true,
                1 => op = self.rng.pick(&[Add, Sub, Mul, Div, Max, Min]),
                _ => a = self.partner(a)?,
            }
        }
        let made = if swapped { self.b.binary(op, b, a) } else { self.b.binary(op, a, b) }?;
        self.near(made)
    }

    pub(super) fn near_number(&mut self, like: Value, number: f64) -> Value {
        let wrong = [number * 1.001, number * 0.9, -number, number + 1.0, 0.0, f64::INFINITY];
        let number = if self.slips() { self.rng.pick(&wrong) } else { number };
        let number = if self.rng.chance(2) && self.slips_plausibly() { wrong[0] } else { number };
        self.b.number(like, number)
    }

    pub(super) fn near_with(&mut self, op: BinaryOp, x: Value, number: f64) -> Result<Value> {
        let number = self.near_number(x, number);
        self.near_binary(op, x, number)
    }

    /// `x * factor`, as a product or as a quotient.
    pub(super) fn near_scaled(&mut self, x: Value, factor: f64) -> Result<Value> {
        match self.rng.chance(2) {
            true => self.near_with(BinaryOp::Mul, x, factor),
            false => self.near_with(BinaryOp::Div, x, factor.recip()),
        }
    }

    pub(super) fn near_axes(&mut self, x: Value, axes: &[usize]) -> Result<Vec<usize>> {
        if self.slips_plausibly() { Ok(vec![self.axis(x)?]) } else { Ok(axes.into()) }
    }

    pub(super) fn near_reduce(&mut self, op: ReduceOp, x: Value, axes: &[usize]) -> Result<Value> {
        let others = [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min];
        let op = if self.slips() { self.rng.pick(&others) } else { op };
        let axes = self.near_axes(x, axes)?;
        let made = self.b.reduce(op, x, &axes)?;
        self.near(made)
    }

    pub(super) fn near_mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let axes = self.near_axes(x, axes)?;
        let sum = self.near_reduce(ReduceOp::Sum, x, &axes)?;
        let count: Size = axes.iter().map(|&axis| &self.b.shape(x)[axis]).product();
        // The unbiased variance is the usual impostor.
        let count = if self.slips_plausibly() { count - 1 } else { count };
        match count.as_const().filter(|_| self.rng.chance(2)) {
            Some(count) => self.near_scaled(sum, (count as f64).recip()),
            None => {
                let count = self.b.size_value(&count, self.b.dtype(x))?;
                self.near_binary(BinaryOp::Div, sum, count)
            }
        }
    }
}
