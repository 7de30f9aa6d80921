//! Matrix products and convolutions.

use tenfuse_ir::graph::ConvSpec;
use tenfuse_ir::{BinaryOp, Builder, DType, Op, Result, Scalar, Size, Value};
use tenfuse_ops::window::{AutoPad, Geometry};

use super::net::{Attribute, Id};
use super::scope::{Scope, joined};
use super::views::edges;

impl Scope<'_> {
    pub fn dot(&mut self, value: Value) -> Result<Id> {
        let (node, rank) = (&self.b[value], self.b[value].ty.rank());
        if self.is_empty(node.inputs[0]) {
            return self.filled(value, Scalar::from_int(node.ty.dtype, 0));
        }
        // MatMul broadcasts the batch itself, and a runtime packs weights only if they have none.
        let [mut left, right] = [0, 1].map(|at| {
            let (whole, own) = (node.inputs[at], self.peeled(node.inputs[at]));
            if self.b.shape(own).ends_with(&self.b.shape(whole)[rank - 2..]) { own } else { whole }
        });
        let (batch, batches) = (&node.ty.shape[..rank - 2], [left, right].map(|x| self.b.shape(x)));
        if joined(batches.map(|shape| &shape[..shape.len() - 2]), batch) != batch {
            left = node.inputs[0];
        }
        let product = self.integer_dot(left, right)?;
        Ok(product.unwrap_or_else(|| self.n.op("MatMul", &[self.full(left), self.full(right)])))
    }

    /// A convolution plus one value for each channel.
    pub fn biased_conv(&mut self, value: Value) -> Result<Option<Id>> {
        let Some([conv, bias]) = self.binary_of(value, BinaryOp::Add) else { return Ok(None) };
        let Op::Conv(spec) = self.b[conv].op.clone() else { return Ok(None) };
        let mut sizes = self.b.shape(self.unbroadcast(bias)).iter().enumerate();
        let fits = sizes.all(|(axis, size)| axis == 1 || *size == 1) && self.is_read_once(conv);
        if !fits || !self.has_operator(conv) || !self.b.dtype(conv).is_float() {
            return Ok(None);
        }
        let bias = self.within(bias, 1..2)?;
        self.at(conv, |this, conv| this.conv(conv, &spec, Some(bias))).map(Some)
    }

    /// Whether Conv or ConvInteger could take a convolution. ONNX Runtime has neither for f64.
    fn has_operator(&self, conv: Value) -> bool {
        let node = &self.b[conv];
        node.ty.rank() > 2
            && node.ty.dtype != DType::F64
            && !node.inputs.iter().any(|&x| self.is_empty(x))
    }

    pub fn conv(&mut self, value: Value, spec: &ConvSpec, bias: Option<Value>) -> Result<Id> {
        let node = self.b[value].clone();
        let (mut x, weights) = (node.inputs[0], node.inputs[1]);
        let mut attributes = vec![
            ("strides", Attribute::ints(&spec.strides)),
            ("dilations", Attribute::ints(&spec.dilations)),
            ("group", Attribute::int(spec.groups)),
        ];
        let fixed = |sizes: &[Size]| sizes.iter().map(Size::as_const).collect::<Option<Vec<_>>>();
        let (window, pads) = (fixed(&self.b.shape(weights)[2..]), fixed(&edges(&spec.padding)));
        attributes.extend(window.map(|window| ("kernel_shape", Attribute::Ints(window))));
        if let Some(pads) = pads {
            attributes.push(("pads", Attribute::Ints(pads)));
        } else {
            let padding = [&[Default::default(), Default::default()], &spec.padding[..]].concat();
            let zero = self.b.number(x, 0.0);
            x = self.b.add(Op::Pad(padding), &[x, zero])?;
        }
        if self.has_operator(value) {
            if node.ty.dtype.is_float() {
                let operands = [x, weights].into_iter().chain(bias).map(|x| self.full(x));
                return Ok(self.n.op_with("Conv", &Vec::from_iter(operands), &attributes));
            }
            if let Some(id) = self.integer_conv([x, weights], &attributes)? {
                return Ok(id);
            }
        }
        self.spelled(|b| by_windows(b, spec, [node.inputs[0], weights], &node.ty.shape))
    }
}

/// A convolution as the product of each group's weights with a copy of its windows.
fn by_windows(
    b: &mut Builder,
    spec: &ConvSpec,
    [x, weights]: [Value; 2],
    shape: &[Size],
) -> Result<Value> {
    let (filter, rank) = (b.shape(weights).to_vec(), spec.strides.len());
    let geometry = Geometry {
        image: b.shape(x)[2..].to_vec(),
        window: filter[2..].to_vec(),
        strides: spec.strides.clone(),
        dilations: spec.dilations.clone(),
        auto_pad: AutoPad::Explicit,
        pads: spec.padding.clone(),
    };
    let windows = geometry.windows(b, x, &spec.padding, Scalar::from_int(b.dtype(x), 0))?;
    let order = (0..2).chain(geometry.window_axes()).chain(2..2 + rank);
    let windows = b.permute(windows, &Vec::from_iter(order))?;
    let [terms, pixels]: [Size; 2] =
        [&filter[1..], &shape[2..]].map(|sizes| sizes.iter().product());
    let groups = Size::from(spec.groups);
    let windows = b.reshape(windows, &[shape[0].clone(), groups.clone(), terms.clone(), pixels])?;
    let weights = b.reshape(weights, &[groups.clone(), filter[0].floor_div(groups), terms])?;
    let product = b.matmul(weights, windows)?;
    b.reshape(product, shape)
}
