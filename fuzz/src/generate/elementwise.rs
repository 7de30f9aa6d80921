//! Functions of single elements, in every type.

use tenfuse_ir::{BinaryOp, CompareOp, Composite, Op, Result, UnaryOp, Value};

use super::Generator;

impl Generator {
    pub(super) fn unary(&mut self, x: Value) -> Result<Value> {
        if self.rng.chance(4) {
            return self.activation(x);
        }
        let dtype = self.b.dtype(x);
        let ops: Vec<_> = UnaryOp::ALL.iter().copied().filter(|op| op.accepts(dtype)).collect();
        let op = self.rng.pick(&ops);
        // Otherwise half of the elements would be NaN, and soon all of them.
        let needs_sign = matches!(op, UnaryOp::Sqrt | UnaryOp::Log | UnaryOp::Log1p);
        let x = if needs_sign && !self.rng.chance(8) { self.b.unary(UnaryOp::Abs, x)? } else { x };
        let once = self.b.unary(op, x)?;
        if self.rng.chance(8) { self.b.unary(op, once) } else { Ok(once) }
    }

    pub(super) fn activation(&mut self, x: Value) -> Result<Value> {
        let dtype = self.b.dtype(x);
        match self.rng.below(6) {
            0 => self.b.composite(Composite::Gelu, &[x]),
            1 => self.b.composite(Composite::GeluTanh, &[x]),
            2 => {
                let gate = self.b.unary(UnaryOp::Sigmoid, x)?;
                self.b.binary(BinaryOp::Mul, x, gate)
            }
            3 => {
                let (low, high) = (self.notable(dtype), self.notable(dtype));
                self.b.composite(Composite::Clip, &[x, low, high])
            }
            _ => self.b.composite(Composite::Relu, &[x]),
        }
    }

    fn operation(&mut self, x: Value) -> BinaryOp {
        let usual = [BinaryOp::Add, BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul];
        let ops = BinaryOp::ALL.iter().copied().chain(usual);
        self.rng.pick(&ops.filter(|op| op.accepts(self.b.dtype(x))).collect::<Vec<_>>())
    }

    pub(super) fn binary(&mut self, x: Value) -> Result<Value> {
        let (op, y) = (self.operation(x), self.partner(x)?);
        let (a, b) = if self.rng.chance(2) { (x, y) } else { (y, x) };
        let needs_sign = op == BinaryOp::Pow && self.b.dtype(x).is_float() && !self.rng.chance(6);
        let a = if needs_sign { self.b.unary(UnaryOp::Abs, a)? } else { a };
        self.b.binary(op, a, b)
    }

    /// The identities of algebra, and their neighbours.
    pub(super) fn with_number(&mut self, x: Value) -> Result<Value> {
        let (op, dtype) = (self.operation(x), self.b.dtype(x));
        let number = match self.rng.below(8) {
            0 => {
                let size = self.size();
                self.b.size_value(&size, dtype)?
            }
            _ => self.notable(dtype),
        };
        if self.rng.chance(4) { self.b.binary(op, number, x) } else { self.b.binary(op, x, number) }
    }

    pub(super) fn choice(&mut self, x: Value) -> Result<Value> {
        let (op, y) = (self.rng.pick(CompareOp::ALL), self.partner(x)?);
        let condition = match self.rng.below(6) {
            0 => self.notable(tenfuse_ir::DType::Bool),
            1 => self.triangle(x)?,
            _ => self.b.compare(op, x, y)?,
        };
        let other =
            if self.rng.chance(2) { self.partner(x)? } else { self.notable(self.b.dtype(x)) };
        match self.rng.below(5) {
            0 => Ok(condition),
            1 | 2 => self.b.select(condition, other, x),
            _ => self.b.select(condition, x, other),
        }
    }

    /// A comparison of the positions along the last two axes, like a causal mask.
    pub(super) fn triangle(&mut self, x: Value) -> Result<Value> {
        let shape = self.shape(x);
        let matrix = &shape[shape.len().saturating_sub(2)..];
        let (row, column) = (self.b.positions(matrix, 0)?, self.b.positions(matrix, 1)?);
        self.b.compare(self.rng.pick(&[CompareOp::Le, CompareOp::Le, CompareOp::Lt]), column, row)
    }

    pub(super) fn cast(&mut self, x: Value) -> Result<Value> {
        let (from, to) = (self.b.dtype(x), self.dtype());
        let spread = from.is_float() && to.is_integer() && self.rng.chance(2);
        let x = if spread { self.b.binary_with(BinaryOp::Mul, x, 100.0)? } else { x };
        let cast = self.b.add(Op::Cast(to), &[x])?;
        if self.rng.chance(2) { self.b.cast(cast, from) } else { Ok(cast) }
    }

    /// Combines `x` with the same node built again, exactly or nearly, for the sake of CSE.
    pub(super) fn near_twin(&mut self, x: Value) -> Result<Value> {
        let (op, mut inputs) = (self.b[x].op.clone(), self.b[x].inputs.to_vec());
        match self.rng.below(3) {
            0 => inputs.reverse(),
            1 if !inputs.is_empty() && self.b[x].op.is_elementwise() => {
                inputs[0] = self.partner(inputs[0])?;
            }
            _ => {}
        }
        // Reversed operands could make indices of data, or lengthen a loop.
        let is_safe = op.is_elementwise() || op.is_view() || matches!(op, Op::Concat(_) | Op::Dot);
        let twin = if is_safe { self.b.add(op, &inputs)? } else { x };
        let op = self.operation(x);
        self.b.binary(op, x, twin)
    }

    /// Something bounded that has a derivative.
    pub(super) fn smooth(&mut self, x: Value) -> Result<Value> {
        use BinaryOp::{Add, Max, Min, Mul, Sub};
        use UnaryOp::{Abs, Erf, Neg, Sigmoid, Sin, Tanh};
        let y = self.partner(x)?;
        match self.rng.below(7) {
            0 | 1 => self.b.unary(self.rng.pick(&[Neg, Abs, Tanh, Erf, Sigmoid, Sin]), x),
            2 => self.b.composite(self.rng.pick(&[Composite::Relu, Composite::Gelu]), &[x]),
            3 => {
                let bounded = self.b.unary(Tanh, y)?;
                self.b.binary(Mul, x, bounded)
            }
            _ => self.b.binary(self.rng.pick(&[Add, Add, Sub, Max, Min]), y, x),
        }
    }
}
