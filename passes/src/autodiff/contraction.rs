//! The derivatives of contractions, which are contractions again.

use tenfuse_ir::graph::{ConvSpec, Span};
use tenfuse_ir::{BinaryOp, Builder, Composite, Op, Real, ReduceOp, Result, Scalar, Size, Value};
use tenfuse_ops::widened;
use tenfuse_ops::window::{AutoPad, Geometry};

use super::backward::{Backward, Cotangent};

impl Backward<'_> {
    pub(super) fn dot(&mut self, [left, right]: [Value; 2], g: Cotangent) -> Result<()> {
        // The right operand is usually a weight. With its gradient first, the other one's readers
        // can join its kernel.
        self.pass(right, |s| {
            let left = s.recall(left)?;
            // A weight that is stored transposed gets its gradient in the order that it is stored.
            let stored_transposed = s.b[right].op == Op::Permute(vec![1, 0]);
            let [first, second] = if stored_transposed { [g.value, left] } else { [left, g.value] };
            let first = s.b.transpose(first)?;
            let product = s.b.add(Op::Dot, &[first, second])?;
            dense(if stored_transposed { s.b.transpose(product)? } else { product })
        })?;
        self.pass(left, |s| {
            let right = s.recall(right)?;
            let right = s.b.transpose(right)?;
            dense(s.b.add(Op::Dot, &[g.value, right])?)
        })
    }

    pub(super) fn attention(
        &mut self,
        scale: Real,
        zero_nan: bool,
        inputs: &[Value],
        g: Cotangent,
    ) -> Result<()> {
        // The gradient of a mask is as large as the scores, so nothing is gained by hiding those.
        if inputs.get(3).is_some_and(|&mask| self.needs(mask)) {
            return self.decomposed(&Composite::Attention { scale, zero_nan }, inputs, g);
        }
        let mut operands: Vec<Value> =
            inputs.iter().map(|&x| self.recall(x)).collect::<Result<_>>()?;
        operands.insert(3, g.value);
        let all = self.b.composite(Composite::AttentionGradient { scale, zero_nan }, &operands)?;
        let (last, mut first) = (self.b[all].ty.rank() - 1, Size::ZERO);
        for &x in &inputs[..3] {
            let [rows, columns] = [last - 1, last].map(|axis| self.b.shape(x)[axis].clone());
            self.pass(x, |s| {
                let part = s.b.slice(all, last - 1, Span::new(&first, &rows))?;
                dense(s.b.slice(part, last, Span::new(0, columns))?)
            })?;
            first = first + rows;
        }
        Ok(())
    }

    pub(super) fn conv(
        &mut self,
        spec: &ConvSpec,
        [x, weights]: [Value; 2],
        g: Cotangent,
    ) -> Result<()> {
        let geometry = Geometry {
            image: self.b.shape(x)[2..].to_vec(),
            window: self.b.shape(weights)[2..].to_vec(),
            strides: spec.strides.clone(),
            dilations: spec.dilations.clone(),
            auto_pad: AutoPad::Explicit,
            pads: spec.padding.clone(),
        };
        self.pass(weights, |s| {
            let (x, filter) = (s.recall(x)?, s.b.shape(weights).to_vec());
            dense(of_weights(s.b, &geometry, spec.groups, &filter, [x, g.value])?)
        })?;
        self.pass(x, |s| {
            let weights = s.recall(weights)?;
            // No convolution gives an empty image, but one may take it if its padding holds a window.
            let spans = spec.padding.iter().enumerate().map(|(axis, (before, after))| {
                let (len, is_filled) =
                    (&geometry.image[axis], (before + after + 1).at_most(geometry.span(axis)));
                Span::new(before, if is_filled { len.clone() } else { len.maximum(1) })
            });
            let spans: Vec<Span> = spans.collect();
            let mut image = geometry.transposed(s.b, [g.value, weights], spec.groups, &spans)?;
            for (len, axis) in geometry.image.iter().zip(2..) {
                image = s.b.slice(image, axis, Span::new(0, len))?;
            }
            dense(image)
        })
    }
}

fn dense(value: Value) -> Result<Cotangent> {
    Ok(Cotangent { value, masked: false })
}

/// For each group, `[outputs, positions]` of the cotangent times `[positions, window, channels]`
/// of the image. That is the order in which both lie when their channels are last.
fn of_weights(
    b: &mut Builder,
    geometry: &Geometry,
    groups: usize,
    filter: &[Size],
    [x, g]: [Value; 2],
) -> Result<Value> {
    let rank = geometry.image.len();
    let (batch, places) = (b.shape(g)[0].clone(), b.shape(g)[2..].to_vec());
    let (outputs, channels) = (filter[0].floor_div(groups), filter[1].clone());
    let lead = |within: &Size| [batch.clone(), groups.into(), within.clone()];
    let windows = geometry.windows(b, x, &geometry.pads, Scalar::from_int(b.dtype(x), 0))?;
    let windows = b.reshape(windows, &[&lead(&channels), &places[..], &filter[2..]].concat())?;

    if channels == 1 && groups > 1 {
        // Depthwise products are too thin for a matrix routine.
        let g = b.reshape(g, &[&lead(&outputs), &places[..], &vec![Size::ONE; rank]].concat())?;
        let summed: Vec<usize> = [0].into_iter().chain(3..3 + rank).collect();
        let sums = widened(b, windows, |b, windows| {
            let g = b.cast(g, b.dtype(windows))?;
            let products = b.binary(BinaryOp::Mul, windows, g)?;
            b.reduce(ReduceOp::Sum, products, &summed)
        })?;
        return b.reshape(sums, filter);
    }
    let positions = &batch * places.iter().product::<Size>();
    let order: Vec<usize> = [1, 0].into_iter().chain(3..3 + 2 * rank).chain([2]).collect();
    let windows = b.permute(windows, &order)?;
    let columns: Size = filter[1..].iter().product();
    let windows = b.reshape(windows, &[groups.into(), positions.clone(), columns])?;

    let g = b.reshape(g, &[&lead(&outputs), &places[..]].concat())?;
    let order: Vec<usize> = [1, 0].into_iter().chain(3..3 + rank).chain([2]).collect();
    let g = b.permute(g, &order)?;
    let g = b.reshape(g, &[groups.into(), positions, outputs])?;
    let g = b.transpose(g)?;

    let product = b.add(Op::Dot, &[g, windows])?;
    let product = b.reshape(product, &[&filter[..1], &filter[2..], &filter[1..2]].concat())?;
    let order: Vec<usize> = [0, rank + 1].into_iter().chain(1..=rank).collect();
    b.permute(product, &order)
}
