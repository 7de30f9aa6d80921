//! Moving constant factors into the weights of convolutions and matrix products.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::BinaryOp::{Add, Mul};
use tenfuse_ir::{Builder, DType, Graph, Op, Origin, Result, Tensor, Value};

use crate::pattern::Pattern;
use crate::rewrite::{Site, rewrite, users};

/// Folds a constant factor per output channel, as a batch norm leaves, into the weights and bias.
/// Constant folding then does the arithmetic. Weights that are exact in a half type are left alone,
/// since a target can store those in half the space.
///
/// ```text
/// y = (conv(x, w) + b) * k + c   =>   y = conv(x, w * k) + (b * k + c)
/// ```
pub(crate) fn fold_scales(graph: &Graph) -> Result<Graph> {
    let matcher = Matcher { graph, users: users(graph) };
    rewrite(graph, |b, site| {
        if let Some(found) = matcher.scaled(site.value) {
            return found.build(b, graph, site, None).map(Some);
        }
        let shifted = graph.either_way(site.value, Add).find_map(|(scaled, shift)| {
            let found = matcher.scaled(scaled).filter(|_| matcher.users[scaled] == 1)?;
            matcher.is_per_channel(shift, found.axis).then_some((found, shift))
        });
        shifted.map(|(found, shift)| found.build(b, graph, site, Some(shift))).transpose()
    })
}

struct Matcher<'a> {
    graph: &'a Graph,
    users: SecondaryMap<Value, u32>,
}

/// `(contraction + bias) * factor`, in the old graph.
struct Scaled {
    value: Value,
    contraction: Value,
    bias: Option<Value>,
    factor: Value,
    /// The axis of the output channels.
    axis: usize,
}

impl Matcher<'_> {
    fn scaled(&self, value: Value) -> Option<Scaled> {
        let g = self.graph;
        g.either_way(value, Mul).find_map(|(x, factor)| {
            let biased = g.either_way(x, Add).map(|(contraction, bias)| (contraction, Some(bias)));
            biased.chain([(x, None)]).find_map(|(contraction, bias)| {
                let axis = match g[contraction].op {
                    Op::Conv(_) => 1,
                    Op::Dot => g[contraction].ty.rank() - 1,
                    _ => return None,
                };
                let weights = g.viewed_constant(g[contraction].inputs[1])?;
                let foldable = self.users[x] == 1
                    && self.users[contraction] == 1
                    && bias.into_iter().chain([factor]).all(|c| self.is_per_channel(c, axis))
                    && takes_a_scale(weights);
                foldable.then_some(Scaled { value, contraction, bias, factor, axis })
            })
        })
    }

    /// Whether a value is a finite constant that changes along `axis` at most.
    fn is_per_channel(&self, value: Value, axis: usize) -> bool {
        let g = self.graph;
        let mut shape = g.shape(g.unbroadcast(value)).iter().enumerate();
        shape.all(|(other, size)| *size == 1 || (other == axis && size.as_const().is_some()))
            && g.viewed_constant(value).is_some_and(|c| c.scalars().all(|x| x.to_f64().is_finite()))
    }
}

fn takes_a_scale(weights: &Tensor) -> bool {
    match weights.dtype() {
        DType::F32 => Tensor::exact_half(std::slice::from_ref(weights)).is_none(),
        dtype => dtype == DType::F64,
    }
}

impl Scaled {
    fn build(
        &self,
        b: &mut Builder,
        g: &Graph,
        site: &Site,
        shift: Option<Value>,
    ) -> Result<Value> {
        let node = &g[self.contraction];
        let folded = g.origin_between(&[self.contraction], self.value);
        b.set_origin(Origin::merge([&node.origin, &folded]));
        let narrow = |value: Value| site.copy_of(g.unbroadcast(value));
        let (factor, rank) = (narrow(self.factor), node.ty.rank());
        let aligned = if node.op == Op::Dot { factor } else { b.along(factor, 0, rank)? };
        let weights = b.binary(Mul, narrow(node.inputs[1]), aligned)?;
        let weights = b.broadcast_to(weights, g.shape(node.inputs[1]))?;
        let result = b.add(node.op.clone(), &[site.copy_of(node.inputs[0]), weights])?;

        b.set_origin(site.node.origin.clone());
        let bias = self.bias.map(|bias| b.binary(Mul, narrow(bias), factor)).transpose()?;
        let offset = match (bias, shift.map(narrow)) {
            (Some(bias), Some(shift)) => Some(b.binary(Add, bias, shift)?),
            (bias, shift) => bias.or(shift),
        };
        offset.map_or(Ok(result), |offset| b.binary(Add, result, offset))
    }
}
