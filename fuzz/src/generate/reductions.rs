//! Reductions, scans, orders and the composites made of them.

use tenfuse_ir::graph::Lookup;
use tenfuse_ir::{
    BinaryOp, Composite, DType, Op, Real, ReduceOp, Result, Scalar, Size, UnaryOp, Value,
};

use super::Generator;

impl Generator {
    /// A way to combine elements along axes, and the elements to combine.
    fn combination(&mut self, x: Value, axes: &[usize]) -> Result<(ReduceOp, Value)> {
        use ReduceOp::{Max, Min, Prod, Sum};
        let (op, dtype) = (self.rng.pick(&[Sum, Sum, Sum, Max, Max, Min, Prod]), self.b.dtype(x));
        if op != Prod || !dtype.is_float() {
            return Ok((op, x));
        }
        // Whether a product overflows on the way depends on its order, so the factors are near 1.
        let count: Size = axes.iter().map(|&axis| &self.b.shape(x)[axis]).product();
        let bounded = self.b.unary(UnaryOp::Tanh, x)?;
        let small = self.b.binary_with(BinaryOp::Div, bounded, self.bound(&count).max(2) as f64)?;
        Ok((op, self.b.binary_with(BinaryOp::Add, small, 1.0)?))
    }

    pub(super) fn reduce(&mut self, x: Value) -> Result<Value> {
        let (shape, everything) = (self.shape(x), self.rng.chance(8));
        let axes = if everything { (0..shape.len()).collect() } else { self.axes(x)? };
        let (op, operand) = self.combination(x, &axes)?;
        let mut reduced = self.b.reduce(op, operand, &axes)?;
        if self.is_smooth {
            // The maximum of nothing is infinite, and a long sum is large.
            let (low, high) = (self.b.number(x, -64.0), self.b.number(x, 64.0));
            let clipped = self.b.composite(Composite::Clip, &[reduced, low, high])?;
            reduced = self.b.binary_with(BinaryOp::Mul, clipped, 0.125)?;
        }
        match self.rng.below(4) {
            0 => {
                let kept = shape.iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
                self.b.reshape(reduced, &kept.map(|(_, size)| size.clone()).collect::<Vec<_>>())
            }
            1 => self.b.binary(self.rng.pick(&[BinaryOp::Sub, BinaryOp::Min]), x, reduced),
            _ => Ok(reduced),
        }
    }

    pub(super) fn scan(&mut self, x: Value) -> Result<Value> {
        let axis = self.axis(x)?;
        let (op, x) = self.combination(x, &[axis])?;
        self.b.add(Op::Scan(op, axis), &[x])
    }

    /// An order, its first few, or the elements in that order.
    pub(super) fn sort(&mut self, x: Value) -> Result<Value> {
        let (axis, descending, shape) = (self.axis(x)?, self.rng.chance(2), self.shape(x));
        let mut order = self.b.add(Op::Argsort { axis, descending }, &[x])?;
        if self.rng.chance(2) {
            order = self.stepped(order, axis, Size::ZERO, 1, shape[axis].minimum(2))?;
        }
        let lookup = |other| if other == axis { Lookup::Indexed } else { Lookup::Along(other) };
        let sorted = Op::Gather((0..shape.len()).map(lookup).collect());
        if self.rng.chance(2) { Ok(order) } else { self.b.add(sorted, &[x, order]) }
    }

    pub(super) fn pool(&mut self, x: Value) -> Result<Value> {
        let (rank, op) = (self.b.shape(x).len(), self.rng.pick(&[ReduceOp::Max, ReduceOp::Sum]));
        let axes: Vec<usize> = (rank.saturating_sub(1 + self.rng.below(2))..rank).collect();
        let (shape, fill) = (self.shape(x), self.b.scalar(op.identity(self.b.dtype(x))));
        let padded = self.padded(x, &axes, fill)?;
        let windows = axes.iter().try_fold(padded, |x, &axis| self.window(x, axis))?;
        let within: Vec<usize> = (rank..rank + axes.len()).collect();
        let pooled = match op == ReduceOp::Max && self.rng.chance(2) {
            true => self.b.composite(Composite::FirstMax(within), &[windows])?,
            false => self.b.reduce(op, windows, &within)?,
        };
        self.b.reshape(pooled, &self.shape(pooled)[..shape.len()])
    }

    pub(super) fn epsilon(&mut self) -> f64 {
        if self.is_smooth { 0.25 } else { self.rng.pick(&[0.25, 1e-3, 1e-5, 1e-5, 1e-12]) }
    }

    pub(super) fn normalization(&mut self, x: Value) -> Result<Value> {
        let (x, axes, epsilon) = (self.as_float(x)?, self.axes(x)?, Real(self.epsilon()));
        let composite = match self.rng.below(6) {
            0 | 1 => Composite::Softmax(axes),
            2 => Composite::LogSoftmax(axes),
            3 => Composite::Standardize(axes, epsilon),
            4 => Composite::RmsNormalize(axes, epsilon),
            _ => Composite::L2Normalize(axes, epsilon),
        };
        self.b.composite(composite, &[x])
    }

    pub(super) fn batch_norm(&mut self, x: Value) -> Result<Value> {
        let channels = self.shape(x).get(1).cloned().unwrap_or_default();
        let mut inputs = vec![x];
        for _ in 0..4 {
            inputs.push(self.fresh(self.b.dtype(x), std::slice::from_ref(&channels))?);
        }
        inputs[4] = self.b.unary(UnaryOp::Abs, inputs[4])?;
        let (epsilon, momentum) = (Real(self.epsilon()), Real(0.1));
        self.b.composite(Composite::BatchNorm { epsilon, momentum }, &inputs)
    }

    /// One of the layers that inference simplifies.
    pub(super) fn layer(&mut self, x: Value) -> Result<Value> {
        let (x, axes, epsilon) = (self.as_float(x)?, self.axes(x)?, Real(self.epsilon()));
        let (dtype, shape) = (self.b.dtype(x), self.shape(x));
        let channels = shape.get(1..2).unwrap_or_default();
        let (composite, parameters, count) = match self.rng.below(7) {
            0 => return self.batch_norm(x),
            1 => (
                self.rng.pick(&[Composite::Dropout(Real(0.5)), Composite::StopGradient]),
                channels,
                0,
            ),
            2 => (Composite::InstanceNorm(epsilon), channels, 2),
            3 => (Composite::GroupNorm(self.rng.pick(&[1, 2, 2, 4]), epsilon), channels, 2),
            4 => (Composite::RmsNorm(axes.clone(), epsilon), &shape[axes[0]..], 1),
            _ => (
                Composite::LayerNorm(axes.clone(), epsilon),
                &shape[axes[0]..],
                1 + self.rng.below(2),
            ),
        };
        let mut inputs = vec![x];
        for _ in 0..count {
            inputs.push(self.fresh(dtype, parameters)?);
        }
        self.b.composite(composite, &inputs)
    }

    /// Non-maximum suppression, with `x` as the scores.
    pub(super) fn suppress(&mut self, x: Value) -> Result<Value> {
        let scores = self.with_rank(x, 3)?;
        let (scores, shape) = (self.b.cast(scores, DType::F32)?, self.shape(scores));
        let low = self.fresh(DType::F32, &[shape[0].clone(), shape[2].clone(), 2.into()])?;
        let high = self.b.binary_with(BinaryOp::Add, low, 1.5)?;
        let boxes = self.b.concat(&[low, high], 2)?;
        let most = self.count_up_to(&5.into())?;
        let [overlap, floor] = [0.3, -1.1].map(|x| self.b.scalar(Scalar::from_f64(DType::F32, x)));
        self.b.add(Op::Suppress, &[boxes, scores, most, overlap, floor])
    }
}
