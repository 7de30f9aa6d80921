//! Products with weights in blocks, as DequantizeLinear before MatMul, which ONNX Runtime fuses.

use std::sync::Arc;

use tenfuse_ir::graph::{BlockSpec, Lineage};
use tenfuse_ir::{Builder, DType, Op, Result, Tensor, Value, interp};

use super::net::{Attribute, Id};
use super::scope::Scope;
use super::stored::{Recoding, Stored};

/// How many nodes may lead to zero points that are still worked out here.
const STEPS: usize = 32;

impl Scope<'_> {
    /// The product that a value is, or that it reshapes to give the rows their axes again. It does not
    /// say that the other operand is rounded: standard ONNX leaves that to the runtime.
    pub fn block_dot(&self, value: Value, product: Value) -> Result<Option<Id>> {
        let node = &self.b[product];
        let Op::Composite(composite) = &node.op else { return Ok(None) };
        let (Some(spec), mut x) = (composite.blocks(), node.inputs[0]) else { return Ok(None) };
        if value != product {
            let (Op::Reshape(rows), Some((width, outer))) =
                (&self.b[x].op, self.b.shape(value).split_last())
            else {
                return Ok(None);
            };
            x = self.b[x].inputs[0];
            if *width != node.ty.shape[1] || self.b.shape(x) != [outer, &rows[1..]].concat() {
                return Ok(None);
            }
        }
        Ok(self
            .decoded(spec, &node.inputs)?
            .map(|weights| self.n.op("MatMul", &[self.full(x), weights])))
    }

    /// A product's weights, if the codes are fixed and the zero points are codes too.
    fn decoded(&self, spec: BlockSpec, inputs: &[Value]) -> Result<Option<Id>> {
        let (Some((name, tensor, is_transposed)), Some(&[rows, columns])) =
            (self.matrix(inputs[1]), self.b[inputs[1]].ty.static_shape().as_deref())
        else {
            return Ok(None);
        };
        let (is_narrow, lineage) = (spec.bits <= 4, Lineage::default());
        let mut operands = vec![self.full(inputs[2])];
        if let Some(&zero) = inputs.get(3) {
            let Some(tensor) = self.zero_codes(zero, spec)? else { return Ok(None) };
            let shape = [tensor.shape()[0], columns];
            let recoding =
                Some(Recoding { shape, bits: 8, strides: [columns, 1], zero: None, is_narrow });
            let (name, lineage) = (format!("{name}.zero_points").into(), lineage.clone());
            operands.push(self.n.store(Stored { name, tensor, lineage, recoding }));
        }
        let recoding = Some(Recoding {
            shape: [rows * 8 / spec.bits, columns],
            bits: spec.bits,
            strides: if is_transposed { [1, rows] } else { [columns, 1] },
            zero: (inputs.len() == 3).then(|| spec.middle()),
            is_narrow,
        });
        operands.insert(0, self.n.store(Stored { name, tensor, lineage, recoding }));
        let attributes = [("axis", Attribute::Int(0)), ("block_size", Attribute::int(spec.block))];
        Ok(Some(self.n.node("DequantizeLinear", &operands, &attributes, &[DType::F32])[0]))
    }

    /// The name and the elements of a fixed matrix, and whether those are of its transpose.
    fn matrix(&self, mut value: Value) -> Option<(Arc<str>, Tensor, bool)> {
        let is_transposed = self.b[value].op == Op::Permute(vec![1, 0]);
        if is_transposed {
            value = self.b[value].inputs[0];
        }
        while let Op::Reshape(_) = self.b[value].op {
            value = self.b[value].inputs[0];
        }
        match &self.b[value].op {
            _ if self.is_empty(value) => None,
            Op::Constant(tensor) => Some(("codes".into(), tensor.clone(), is_transposed)),
            Op::Weight { name, tensor, .. } => Some((name.clone(), tensor.clone(), is_transposed)),
            _ => None,
        }
    }

    /// Zero points as u8, if they are fixed and each is a code.
    fn zero_codes(&self, zero: Value, spec: BlockSpec) -> Result<Option<Tensor>> {
        let (mut b, mut steps) = (Builder::new(), STEPS);
        let Some(copy) = self.copy_fixed(&mut b, zero, &mut steps) else { return Ok(None) };
        b.output("zero", copy)?;
        let points = interp::run(&b.finish()?, &[])?.remove(0);
        let codes = 0.0..f64::from(1 << spec.bits);
        let fits =
            points.scalars().map(|x| x.to_f64()).all(|x| x.fract() == 0.0 && codes.contains(&x));
        fits.then(|| Tensor::from_scalars(DType::U8, points.shape(), points.scalars())).transpose()
    }

    /// Copies a value that depends on no input and no size.
    fn copy_fixed(&self, b: &mut Builder, value: Value, steps: &mut usize) -> Option<Value> {
        let node = &self.b[value];
        *steps = steps.checked_sub(1)?;
        if matches!(node.op, Op::Input(_) | Op::Result(_)) {
            return None;
        }
        let inputs: Option<Vec<Value>> =
            node.inputs.iter().map(|&x| self.copy_fixed(b, x, steps)).collect();
        b.add(node.op.clone(), &inputs?).ok()
    }
}
