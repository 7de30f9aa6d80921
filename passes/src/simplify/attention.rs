//! Finding attention where an exporter has spelled it out.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::{BinaryOp, Builder, CompareOp, Composite, Graph, Op, Real, Result, Value};

use crate::pattern::Pattern;
use crate::rewrite::{Site, rewrite, users};

/// How many masks, scales and reshapes may lie between the scores and the softmax.
const LONGEST_CHAIN: u32 = 6;

/// Replaces two products with a softmax between them by one attention, so that the scores never
/// reach memory. The scale may be on the scores, the queries or the keys, any number of masks may be
/// added, and NaN weights may be replaced by 0. If the scores or weights have another user, it stays.
///
/// ```text
/// w = softmax(dot(q * a, k' * b) + mask); y = dot(select(w != w, 0, w), v)
///     =>   y = attention q, k, v, mask   scale = a * b, zero_nan
/// ```
pub(crate) fn recognize_attention(graph: &Graph) -> Result<Graph> {
    let matcher = Matcher { graph, users: users(graph) };
    rewrite(graph, |b, site| {
        matcher.attention(site.value).map(|found| found.build(b, graph, site)).transpose()
    })
}

struct Matcher<'a> {
    graph: &'a Graph,
    users: SecondaryMap<Value, u32>,
}

/// The parts of an attention, in the old graph.
struct Found {
    /// The product of the queries and the transposed keys.
    product: Value,
    masks: Vec<Value>,
    scale: f64,
    zero_nan: bool,
}

impl Matcher<'_> {
    fn attention(&self, value: Value) -> Option<Found> {
        let g = self.graph;
        let mut weights = *g[value].inputs.first().filter(|_| g[value].op == Op::Dot)?;
        while self.users[weights] == 1 && self.only_regroups_batches(weights) {
            weights = g[weights].inputs[0];
        }
        let guarded = self.nan_guarded(weights);
        let softmax = guarded.unwrap_or(weights);
        let last = g[softmax].ty.rank() - 1;
        let alone = self.users[weights] == 1 && guarded.is_none_or(|raw| self.users[raw] == 2);
        if !alone || g[softmax].op != Op::Composite(Composite::Softmax(vec![last])) {
            return None;
        }
        let found = self.scores(g[softmax].inputs[0], LONGEST_CHAIN)?;
        Some(Found { zero_nan: guarded.is_some(), ..found })
    }

    /// `w` in `select(w != w, 0, w)`.
    fn nan_guarded(&self, value: Value) -> Option<Value> {
        let g = self.graph;
        let (Op::Select, &[is_nan, zero, raw]) = (&g[value].op, &g[value].inputs[..]) else {
            return None;
        };
        let tests =
            g[is_nan].op == Op::Compare(CompareOp::Ne) && g[is_nan].inputs[..] == [raw, raw];
        (tests && self.users[is_nan] == 1 && g.float(zero)? == 0.0).then_some(raw)
    }

    fn scores(&self, value: Value, depth: u32) -> Option<Found> {
        let g = self.graph;
        let depth = depth.checked_sub(1).filter(|_| self.users[value] == 1)?;
        if g[value].op == Op::Dot {
            return Some(Found { product: value, masks: Vec::new(), scale: 1.0, zero_nan: false });
        }
        if self.only_regroups_batches(value) {
            return self.scores(g[value].inputs[0], depth);
        }
        if let Some((inner, factor)) = g.scaled(value) {
            let found = self.scores(inner, depth).filter(|found| found.masks.is_empty())?;
            return Some(Found { scale: found.scale * factor, ..found });
        }
        g.either_way(value, BinaryOp::Add).find_map(|(inner, mask)| {
            let mut found = self.scores(inner, depth)?;
            found.masks.push(mask);
            Some(found)
        })
    }

    /// Whether a value is a reshape that keeps the last two axes.
    fn only_regroups_batches(&self, value: Value) -> bool {
        let g = self.graph;
        let matrix = |value: Value| g.shape(value).last_chunk::<2>();
        matches!(g[value].op, Op::Reshape(_))
            && matrix(value).is_some_and(|last| Some(last) == matrix(g[value].inputs[0]))
    }
}

impl Found {
    fn build(&self, b: &mut Builder, graph: &Graph, site: &Site<'_>) -> Result<Value> {
        let mut scale = self.scale;
        let mut unscaled = |value: Value| {
            let (inner, factor) = graph.scaled(value).unwrap_or((value, 1.0));
            scale *= factor;
            inner
        };
        let factors = &graph[self.product].inputs;
        let (query, key) = (unscaled(factors[0]), unscaled(factors[1]));
        let operands = [&[query, key, site.node.inputs[1]], &self.masks[..]].concat();
        b.set_origin(graph.origin_between(&operands, site.value));

        // Masks tend to repeat along batch axes, so their batch shape is the one to keep.
        let scores = graph.shape(self.masks.first().copied().unwrap_or(self.product));
        let mut inputs = Vec::new();
        for &operand in &operands {
            let matrix = &graph.shape(operand)[graph[operand].ty.rank() - 2..];
            let shape = [&scores[..scores.len() - 2], matrix].concat();
            inputs.push(b.reshape(site.copy_of(operand), &shape)?);
        }
        inputs[1] = b.transpose(inputs[1])?;
        while let [_, _, _, .., first, second] = inputs[..] {
            inputs.truncate(inputs.len() - 2);
            inputs.push(b.binary(BinaryOp::Add, first, second)?);
        }
        let attention = Composite::Attention { scale: Real(scale), zero_nan: self.zero_nan };
        let result = b.composite(attention, &inputs)?;
        b.reshape(result, &site.node.ty.shape)
    }
}
