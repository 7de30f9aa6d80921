//! A mixture of experts: each token passes through the few networks that a router picks for it.

use tenfuse_ir::graph::BlockMatrix;
use tenfuse_ir::limits;

use crate::activation::swish;
use crate::index::Places;
use crate::prelude::*;
use crate::reduce::{running, top_k};

/// The experts of each token, and what their results are multiplied by. Both are `[tokens, k]`.
#[derive(Clone, Copy)]
pub struct Routes {
    chosen: Value,
    shares: Value,
    experts: usize,
}

impl Routes {
    /// The `k` best of `[tokens, experts]` logits. The later expert wins a tie. The shares come from
    /// `given`, where a negative one counts as 0, or else from the softmax of the logits. With
    /// `normalizes` those of a token add up to 1.
    pub fn best(
        b: &mut Builder,
        logits: Value,
        k: usize,
        given: Option<Value>,
        normalizes: bool,
    ) -> Result<Self> {
        let (shape, wide) = (dimensions::<2>(b, logits)?, b.dtype(logits).computed());
        let Some(experts) = shape[1].as_usize() else {
            bail!(Unsupported, "the number of experts must be fixed")
        };
        limits::check_list(experts)?;
        ensure!((1..=experts).contains(&k), Model, "cannot choose {k} of {experts} experts");
        let logits = b.cast(logits, wide)?;
        let backwards = reversed(b, logits, 1)?;
        let [_, from_end] = top_k(b, backwards, k.into(), 1, true)?;
        let chosen = formula(b, [from_end], |[at]| (experts - 1) as f64 - at)?;
        let all = match given {
            Some(given) => b.conform(given, &shape, "there is not one weight per logit")?,
            None => b.composite(Composite::Softmax(vec![1]), &[logits])?,
        };
        let shares = Places::along(b, all, 1, chosen)?.gather(b, all)?;
        let shares = formula(b, [shares], |[shares]| {
            let mut shares = shares.cast(wide);
            if normalizes {
                let sum = shares.reduce(ReduceOp::Sum, &[1]);
                shares = (shares / sum).unless(sum.equals(0.0), 0.0);
            }
            if given.is_some() { shares.max(0.0) } else { shares }
        })?;
        Ok(Self { chosen, shares, experts })
    }

    /// For each row of `x`, the sum of its experts' results times their shares. `expert` applies one
    /// of them, by its number, to some rows.
    ///
    /// The rows are sorted by expert, so that each has one product with just its own. Every expert is
    /// written out, since weights that a loop picked could not be packed in advance.
    pub fn mix(
        self,
        b: &mut Builder,
        x: Value,
        expert: &dyn Fn(&mut Builder, Value, usize) -> Result,
    ) -> Result {
        let ([tokens, k], [_, width]) = (dimensions(b, self.chosen)?, dimensions(b, x)?);
        let x = b.conform(x, &[tokens.clone(), width], "there is not a route for each token")?;
        let (chosen, routes) = (flat(b, self.chosen)?, &tokens * &k);
        let order = b.add(Op::Argsort { axis: 0, descending: false }, &[chosen])?;
        let bounds = self.bounds(b, chosen, &routes)?;
        let sources = with_size(b, Div, order, &k)?;
        let (rows, mut results) = (b.take(x, sources, 0)?, Vec::new());
        for (number, ends) in bounds.windows(2).enumerate() {
            let own = b.slice(rows, 0, Span::new(&ends[0], &ends[1] - &ends[0]))?;
            results.push(expert(b, own, number)?);
        }
        let (results, positions) = (b.concat(&results, 0)?, iota(b, routes)?);
        let places = Places::flat(order).scatter(b, [positions, positions], None)?;
        let places = b.reshape(places, &[tokens, k])?;
        let operands = [b.take(results, places, 0)?, with_axis(b, self.shares, 2)?];
        let sums = formula(b, operands, |[y, share]| (y * share).reduce(ReduceOp::Sum, &[1]))?;
        without_axes(b, sums, &[1])
    }

    /// Where each expert's routes start once they are sorted, and where the last one's end.
    fn bounds(self, b: &mut Builder, chosen: Value, routes: &Size) -> Result<Vec<Size>> {
        let none = zeros(b, DType::I64, &[self.experts.into()])?;
        let ones = b.full(std::slice::from_ref(routes), Scalar::from_int(DType::I64, 1))?;
        let counts = Places::flat(chosen).scatter(b, [none, ones], Some(ReduceOp::Sum))?;
        let (starts, mut bounds) = (running(b, counts, ReduceOp::Sum, 0, true)?, vec![Size::ZERO]);
        // One measurement takes only so many sizes.
        for first in (1..self.experts).step_by(4 * limits::AXES) {
            let count = (self.experts - first).min(4 * limits::AXES);
            let some = b.slice(starts, 0, Span::new(first, count))?;
            bounds.extend(b.measure(some)?);
        }
        bounds.push(routes.clone());
        Ok(bounds)
    }
}

/// The `[experts * outputs, inputs]` weights of one layer of all the experts.
#[derive(Clone, Copy)]
pub enum Weights {
    /// Floats.
    Plain(Value),
    /// Codes in blocks.
    Coded(BlockMatrix),
}

/// One linear layer of all the experts.
#[derive(Clone, Copy)]
pub struct Layer {
    /// How many results each expert has.
    pub outputs: usize,
    /// The weights.
    pub weights: Weights,
    /// `[experts * outputs]`.
    pub bias: Option<Value>,
}

impl Layer {
    /// Applies one expert's part of it, in the type of `x`.
    pub fn apply(&self, b: &mut Builder, x: Value, expert: usize) -> Result {
        let (span, dtype) = (Span::new(expert * self.outputs, self.outputs), b.dtype(x));
        let mut own = |all: Value| b.slice(all, 0, span.clone());
        let bias = self.bias.map(&mut own).transpose()?;
        let product = match self.weights {
            Weights::Plain(all) => {
                let weights = own(all)?;
                let weights = b.cast(weights, dtype)?;
                let weights = b.transpose(weights)?;
                b.matmul(x, weights)?
            }
            Weights::Coded(all) => {
                let (codes, scale) = (own(all.codes)?, own(all.scale)?);
                let zero = all.zero.map(own).transpose()?;
                BlockMatrix { codes, scale, zero, ..all }.product(b, x)?
            }
        };
        let bias = bias.map(|bias| b.cast(bias, dtype)).transpose()?;
        plus(b, product, bias)
    }
}

/// `swish(gate, alpha) * (value + beta)`, once the gate is at most `limit` and the value within it.
pub fn limited_swiglu(
    b: &mut Builder,
    operands: [Value; 2],
    [alpha, beta]: [f64; 2],
    limit: Option<f64>,
) -> Result {
    formula(b, operands, |[mut gate, mut value]| {
        if let Some(limit) = limit {
            (gate, value) = (gate.min(limit), value.max(-limit).min(limit));
        }
        gate.with(|b, gate| swish(b, gate, alpha)) * (value + beta)
    })
}
