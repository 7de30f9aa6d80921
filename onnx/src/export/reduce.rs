//! Reductions, scans and sorts.

use tenfuse_ir::graph::Span;
use tenfuse_ir::{
    BinaryOp, Builder, CompareOp, DType, Op, ReduceOp, Result, Scalar, Size, Value, limits,
};
use tenfuse_ops::pad::pad_axis;

use super::net::{Attribute, Id, Sheet};
use super::scope::Scope;

impl Scope<'_> {
    pub fn reduce(&mut self, value: Value, op: ReduceOp, axes: &[usize]) -> Result<Id> {
        let operand = self.b[value].inputs[0];
        let x = self.full(operand);
        if self.is_empty(operand) {
            return self.filled(value, op.identity(x.dtype));
        }
        if self.b.shape(operand) == self.b.shape(value) {
            return Ok(x);
        }
        if let Some(pool) = self.pool(value) {
            return self.reshaped(self.pooled(&pool)?, &pool.shape, self.b.shape(value));
        }
        // ONNX Runtime sums and multiplies integers in f64, which neither wraps nor is exact.
        if op == ReduceOp::Prod && x.dtype.is_integer() {
            return self.spelled(|b| axes.iter().try_fold(operand, |x, &axis| product(b, x, axis)));
        }
        let widest =
            self.cast_of(operand).map(|own| self.b.dtype(own)).filter(|own| !own.is_float());
        let is_wide = x.dtype.is_integer()
            && x.dtype.bytes() == 8
            && widest.is_none_or(|own| own.bytes() == 8);
        let (n, name) = (&self.n, if op == ReduceOp::Max { "ReduceMax" } else { "ReduceMin" });
        let axes = n.axes(axes);
        Ok(match op {
            ReduceOp::Sum if is_wide => sum_by_halves(n, x, axes),
            ReduceOp::Sum => n.op("ReduceSum", &[x, axes]),
            ReduceOp::Prod => n.op("ReduceProd", &[x, axes]),
            _ if x.dtype.is_float() => {
                keeping_nan(n, n.op(name, &[x, axes]), n.op("ReduceMax", &[nan_marks(n, x), axes]))
            }
            _ if x.dtype == DType::U64 => {
                flip(n, n.op(name, &[flip(n, x, DType::I64), axes]), x.dtype)
            }
            _ => n.op(name, &[x, axes]),
        })
    }

    /// A sum over the number of its terms.
    pub fn mean(&self, value: Value) -> Option<Id> {
        let [sum, divisor] = self.binary_of(value, BinaryOp::Div)?;
        let Op::Reduce(ReduceOp::Sum, axes) = &self.b[sum].op else { return None };
        let x = self.b[sum].inputs[0];
        let (shape, dtype) = (self.b.shape(x), self.b.dtype(x));
        let count: Size = axes.iter().map(|&axis| &shape[axis]).product();
        if !dtype.is_float() || self.is_empty(x) || self.size_of(divisor)? != count {
            return None;
        }
        if dtype == DType::F32 && shape.len() > 3 && axes.iter().copied().eq(2..shape.len()) {
            return Some(self.n.op("GlobalAveragePool", &[self.full(x)]));
        }
        // ONNX Runtime's fusions look for axes that count from the end. The mean of nothing is undefined.
        let axes = self.n.ints(axes.iter().map(|&axis| axis as i64 - shape.len() as i64));
        count
            .as_usize()
            .filter(|&count| count > 1)
            .map(|_| self.n.op("ReduceMean", &[self.full(x), axes]))
    }

    /// The size that fills a value.
    pub fn size_of(&self, value: Value) -> Option<Size> {
        if let Some(number) = self.b.splat(value).map(Scalar::to_f64) {
            return (number.fract() == 0.0).then(|| (number as i64).into());
        }
        match &self.b[self.base(self.cast_of(self.base(value))?)].op {
            Op::Sizes(sizes) if sizes.len() == 1 => Some(sizes[0].clone()),
            _ => None,
        }
    }

    pub fn scan(&mut self, mut x: Value, op: ReduceOp, axis: usize) -> Result<Id> {
        if op == ReduceOp::Sum {
            let axis = self.n.scalar(Scalar::from_int(DType::I64, axis as i128));
            return Ok(self.n.op("CumSum", &[self.full(x), axis]));
        }
        // Each step combines an element with the one that lies twice as far back as before.
        self.spelled(|b| {
            let (len, dtype) = (b.shape(x)[axis].clone(), b.dtype(x));
            let (fill, longest) = (b.scalar(op.identity(dtype.computed())), len.as_const());
            x = b.cast(x, dtype.computed())?;
            let (at, rank) = (b.add(Op::Iota(len), &[])?, b[x].ty.rank());
            let zero = b.number(at, 0.0);
            let shifts = (0..limits::TENSOR_BYTES.ilog2()).map(|step| 1_i64 << step);
            for shift in shifts.take_while(|&shift| longest.is_none_or(|len| shift < len)) {
                let back = b.binary_with(BinaryOp::Sub, at, shift as f64)?;
                let is_outside = b.compare(CompareOp::Lt, back, zero)?;
                let (is_outside, back) =
                    (b.along(is_outside, axis, rank)?, b.binary(BinaryOp::Max, back, zero)?);
                let earlier = b.take(x, back, axis)?;
                let earlier = b.select(is_outside, fill, earlier)?;
                x = b.binary(op.binary(), earlier, x)?;
            }
            b.cast(x, dtype)
        })
    }

    /// The positions of the first `count` elements in sorted order.
    pub fn top(&self, x: Value, axis: usize, descending: bool, count: &Size) -> Result<Id> {
        let (x, n) = (self.full(x), &self.n);
        let keys = match x.dtype {
            DType::U64 => flip(n, x, DType::I64),
            // TopK has no place for NaN, so infinity moves down to make one.
            dtype if dtype.is_float() => {
                let wide = n.by("Min", n.cast(x, DType::F64), f64::MAX);
                n.op("Where", &[n.op("IsNaN", &[x]), n.number(wide, f64::INFINITY), wide])
            }
            _ => n.cast(x, DType::I64),
        };
        let attributes =
            [("axis", Attribute::int(axis)), ("largest", Attribute::Int(descending.into()))];
        Ok(n.node("TopK", &[keys, self.size(count)?], &attributes, &[keys.dtype, DType::I64])[1])
    }
}

/// A u8 that is 1 for each NaN.
pub(super) fn nan_marks(n: &Sheet<'_>, x: Id) -> Id {
    n.cast(n.op("IsNaN", &[x]), DType::U8)
}

/// Puts NaN where it is marked. ONNX does not say what a maximum of many makes of it, and ONNX Runtime
/// mostly passes over it.
pub(super) fn keeping_nan(n: &Sheet<'_>, extremes: Id, marks: Id) -> Id {
    n.op("Where", &[n.cast(marks, DType::Bool), n.number(extremes, f64::NAN), extremes])
}

/// Sums the two halves of 64-bit integers apart, so that each sum is small.
fn sum_by_halves(n: &Sheet<'_>, x: Id, axes: Id) -> Id {
    let (signed, unit) = (n.cast(x, DType::I64), 2_f64.powi(32));
    let high = n.by("Div", signed, unit);
    let low = n.op("Sub", &[signed, n.by("Mul", high, unit)]);
    let [high, low] = [high, low].map(|half| n.op("ReduceSum", &[half, axes]));
    n.cast(n.op("Add", &[n.by("Mul", high, unit), low]), x.dtype)
}

/// The last of the running products along an axis, which may be empty.
fn product(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let (len, x) = (b.shape(x)[axis].clone(), pad_axis(b, x, axis, (Size::ONE, Size::ZERO), 1.0)?);
    let running = b.add(Op::Scan(ReduceOp::Prod, axis), &[x])?;
    b.slice(running, axis, Span::new(len, 1))
}

/// Goes between u64 and i64, keeping the order.
fn flip(n: &Sheet<'_>, x: Id, dtype: DType) -> Id {
    n.op("BitwiseXor", &[n.cast(x, dtype), n.scalar(Scalar::from_bits(dtype, 1 << 63))])
}
