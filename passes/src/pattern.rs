//! Small questions about the structure of a graph, which patterns are written with.

use tenfuse_ir::{BinaryOp, Graph, Op, Origin, Tensor, UnaryOp, Value};

/// Matching on a graph.
pub(crate) trait Pattern {
    /// The operand, if the value is this function of one.
    fn unary_of(&self, value: Value, op: UnaryOp) -> Option<Value>;
    /// The operands, if the value is this function of two.
    fn binary_of(&self, value: Value, op: BinaryOp) -> Option<(Value, Value)>;
    /// The operands in both orders, if the value is this commutative function of two.
    fn either_way(&self, value: Value, op: BinaryOp) -> impl Iterator<Item = (Value, Value)>;
    /// The number that fills a float value.
    fn float(&self, value: Value) -> Option<f64>;
    /// The other operand and the number, if the value is this commutative function of a number.
    fn with_number(&self, value: Value, op: BinaryOp) -> Option<(Value, f64)>;
    /// `x` and `factor`, if the value is `x * factor` or `x / (1 / factor)`.
    fn scaled(&self, value: Value) -> Option<(Value, f64)>;
    /// The operand of a broadcast, or else the value itself.
    fn unbroadcast(&self, value: Value) -> Value;
    /// The value beneath any views.
    fn base(&self, value: Value) -> Value;
    /// The constant that the value is a view of.
    fn viewed_constant(&self, value: Value) -> Option<&Tensor>;
    /// The origins of `result` and of the nodes that lead to it from `operands`.
    fn origin_between(&self, operands: &[Value], result: Value) -> Origin;
}

impl Pattern for Graph {
    fn unary_of(&self, value: Value, op: UnaryOp) -> Option<Value> {
        (self[value].op == Op::Unary(op)).then(|| self[value].inputs[0])
    }

    fn binary_of(&self, value: Value, op: BinaryOp) -> Option<(Value, Value)> {
        let node = &self[value];
        (node.op == Op::Binary(op)).then(|| (node.inputs[0], node.inputs[1]))
    }

    fn either_way(&self, value: Value, op: BinaryOp) -> impl Iterator<Item = (Value, Value)> {
        self.binary_of(value, op).into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
    }

    fn float(&self, value: Value) -> Option<f64> {
        self.splat(value).filter(|scalar| scalar.dtype().is_float()).map(|scalar| scalar.to_f64())
    }

    fn with_number(&self, value: Value, op: BinaryOp) -> Option<(Value, f64)> {
        self.either_way(value, op).find_map(|(x, number)| Some((x, self.float(number)?)))
    }

    fn scaled(&self, value: Value) -> Option<(Value, f64)> {
        let divided = || {
            let (x, divisor) = self.binary_of(value, BinaryOp::Div)?;
            Some((x, self.float(divisor)?.recip()))
        };
        self.with_number(value, BinaryOp::Mul).or_else(divided).filter(|(_, by)| by.is_normal())
    }

    fn unbroadcast(&self, value: Value) -> Value {
        if matches!(self[value].op, Op::Broadcast(_)) { self[value].inputs[0] } else { value }
    }

    fn base(&self, mut value: Value) -> Value {
        while self[value].op.is_view() {
            value = self[value].inputs[0];
        }
        value
    }

    fn viewed_constant(&self, value: Value) -> Option<&Tensor> {
        match &self[self.base(value)].op {
            Op::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    fn origin_between(&self, operands: &[Value], result: Value) -> Origin {
        let (mut found, mut next) = (vec![result], 0);
        while let Some(&value) = found.get(next) {
            for input in &self[value].inputs {
                let outside = operands.contains(input) || self.viewed_constant(*input).is_some();
                if !outside && !found.contains(input) {
                    found.push(*input);
                }
            }
            next += 1;
        }
        found.sort_unstable();
        Origin::merge(found.iter().map(|&value| &self[value].origin))
    }
}
