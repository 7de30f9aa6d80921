//! Composites, as their own operators where opset 21 has one that ONNX Runtime runs.

use tenfuse_ir::{
    BinaryOp, Builder, Composite, DType, Op, Real, Result, Scalar, Size, UnaryOp, Value,
};

use super::net::{Attribute, Id};
use super::scope::Scope;

impl Scope<'_> {
    pub fn composite(&mut self, value: Value, composite: &Composite) -> Result<Id> {
        let inputs = self.b[value].inputs.clone();
        let own = match composite.blocks() {
            Some(_) => self.block_dot(value, value)?,
            None => self.operator(composite, &inputs)?,
        };
        match (own, self.pool(value)) {
            (Some(id), _) => Ok(id),
            (_, Some(pool)) => self.reshaped(self.pooled(&pool)?, &pool.shape, self.b.shape(value)),
            _ => self.spelled(|b| composite.expand(b, &inputs)),
        }
    }

    fn operator(&mut self, composite: &Composite, inputs: &[Value]) -> Result<Option<Id>> {
        let (x, ty) = (inputs[0], self.b[inputs[0]].ty.clone());
        if !ty.dtype.is_float()
            || inputs.iter().any(|&x| self.b.dtype(x) != ty.dtype || self.is_empty(x))
        {
            return Ok(None);
        }
        // For f64 these operators have no kernel, or keep their statistics or their epsilon in f32.
        let (shape, is_single) = (&ty.shape[..], ty.dtype != DType::F64);
        let are_last = |axes: &[usize]| {
            !axes.is_empty()
                && axes.iter().copied().eq(shape.len().saturating_sub(axes.len())..shape.len())
        };
        let per_channel =
            shape.len() > 1 && inputs[1..].iter().all(|&x| *self.b.shape(x) == shape[1..2]);
        // ONNX Runtime's LayerNormalization fails on an empty axis.
        let are_fixed = |axes: &[usize]| axes.iter().all(|&axis| shape[axis].as_const().is_some());
        let epsilon = |x| ("epsilon", Attribute::Float(x));
        let from_end = |at: usize| ("axis", Attribute::Int(at as i64 - shape.len() as i64));
        let mut operands = inputs.to_vec();
        let (op, attributes) = match composite {
            Composite::Relu => ("Relu", vec![]),
            Composite::Clip if inputs[1..].iter().all(|&x| self.is_bound(x, shape.len())) => {
                for bound in &mut operands[1..] {
                    *bound = self.b.reshape(*bound, &[])?;
                }
                ("Clip", vec![])
            }
            Composite::Gelu if is_single => ("Gelu", vec![]),
            Composite::GeluTanh if is_single => {
                ("Gelu", vec![("approximate", Attribute::Text("tanh"))])
            }
            Composite::Softmax(axes) if axes.len() == 1 => ("Softmax", vec![from_end(axes[0])]),
            Composite::LogSoftmax(axes) if axes.len() == 1 => {
                ("LogSoftmax", vec![from_end(axes[0])])
            }
            &Composite::Dropout(Real(ratio)) if (ratio as f32) < 1.0 => {
                operands.push(self.b.scalar(Scalar::from_f64(DType::F32, ratio)));
                ("Dropout", vec![])
            }
            &Composite::BatchNorm { epsilon: added, momentum } if is_single && per_channel => {
                let momentum = ("momentum", Attribute::Float(Real(1.0 - momentum.0)));
                ("BatchNormalization", vec![epsilon(added), momentum])
            }
            &Composite::InstanceNorm(added) if is_single && per_channel && shape.len() > 2 => {
                ("InstanceNormalization", vec![epsilon(added)])
            }
            Composite::LayerNorm(axes, added)
                if is_single
                    && are_last(axes)
                    && are_fixed(axes)
                    && inputs[1..]
                        .iter()
                        .all(|&x| *self.b.shape(self.peeled(x)) == shape[axes[0]..]) =>
            {
                operands[1..].iter_mut().for_each(|x| *x = self.peeled(*x));
                ("LayerNormalization", vec![from_end(axes[0]), epsilon(*added)])
            }
            Composite::Standardize(axes, added) if is_single && are_last(axes) => {
                let mut full =
                    |sizes: &[Size], x| self.b.full(sizes, Scalar::from_f64(ty.dtype, x));
                if are_fixed(axes) {
                    operands.push(full(&shape[axes[0]..], 1.0)?);
                    ("LayerNormalization", vec![from_end(axes[0]), epsilon(*added)])
                } else if axes[0] == 2 {
                    operands.extend([full(&shape[1..2], 1.0)?, full(&shape[1..2], 0.0)?]);
                    ("InstanceNormalization", vec![epsilon(*added)])
                } else {
                    return Ok(None);
                }
            }
            Composite::RmsNormalize(axes, added) if ty.dtype == DType::F32 => {
                return self.spelled(|b| rms_normalize(b, x, axes, added.0)).map(Some);
            }
            _ => return Ok(None),
        };
        let operands = Vec::from_iter(operands.into_iter().map(|x| self.full(x)));
        Ok(Some(self.n.op_with(op, &operands, &attributes)))
    }

    /// Whether a value is one fixed number of at most this rank. Clip passes over a bound of NaN.
    fn is_bound(&self, value: Value, rank: usize) -> bool {
        let (Op::Constant(tensor) | Op::Weight { tensor, .. }) = &self.b[self.base(value)].op
        else {
            return false;
        };
        let ty = &self.b[value].ty;
        ty.count() == 1 && ty.rank() <= rank && tensor.scalars().all(|x| !x.to_f64().is_nan())
    }
}

/// The spelling that ONNX Runtime fuses. RMSNormalization came only with opset 23.
fn rms_normalize(b: &mut Builder, x: Value, axes: &[usize], epsilon: f64) -> Result<Value> {
    let square = b.binary_with(BinaryOp::Pow, x, 2.0)?;
    let mean = b.mean(square, axes)?;
    let padded = b.binary_with(BinaryOp::Add, mean, epsilon)?;
    let root = b.unary(UnaryOp::Sqrt, padded)?;
    b.binary(BinaryOp::Div, x, root)
}
