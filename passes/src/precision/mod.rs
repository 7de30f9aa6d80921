//! Mixed precision: moving the f32 work that can bear it to a half type.

mod hazards;

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Lookup;
use tenfuse_ir::{
    BinaryOp, Builder, Composite, DType, Graph, Node, Op, Result, Target, UnaryOp, Value, ensure,
};

use self::hazards::Hazard;
use crate::legalize::is_claimed;
use crate::names::NamePattern;
use crate::pattern::Pattern;
use crate::rewrite::{Site, rewrite};
use crate::widened::{beneath_views, is_table};

/// A request for mixed precision, resolved against the graph that the user gave.
#[derive(Clone, Debug)]
pub struct Precision {
    half: DType,
    /// The source nodes that stay in f32.
    kept: FxHashSet<Arc<str>>,
    /// The addresses of the model's own tensors. A table that the model computes, as a rotary
    /// embedding does its sines, is not a weight, though constant folding makes it look like one.
    weights: FxHashSet<usize>,
}

impl Precision {
    /// Asks for `half`, if there is one, in all of `graph` but the source nodes named in `kept`.
    /// Naming a weight keeps what reads it.
    pub fn new(graph: &Graph, half: Option<DType>, kept: &[String]) -> Result<Option<Self>> {
        let functions = || graph.functions().values().chain([graph]);
        let nodes = || functions().flat_map(Graph::nodes).map(|(_, node)| node);
        let mut chosen = FxHashSet::<Arc<str>>::default();
        for wanted in kept {
            let pattern = NamePattern::new(wanted);
            let mut found = nodes().flat_map(names).filter(|name| pattern.means(name)).peekable();
            ensure!(
                found.peek().is_some(),
                Input,
                "the model has no node '{wanted}' to keep in f32"
            );
            chosen.extend(found.cloned());
        }
        let Some(half) = half else { return Ok(None) };
        ensure!(half.is_half(), Input, "the precision must be f16 or bf16, not {half}");
        let address = |node: &Node| match &node.op {
            Op::Constant(tensor) | Op::Weight { tensor, .. } => {
                Some(tensor.bytes().as_ptr().addr())
            }
            _ => None,
        };
        let (mut kept, mut readers) = (chosen, Vec::new());
        for function in functions() {
            // For each value: whether it is made of constants alone, and if so whether any of those
            // was named to be kept.
            let mut fixed = SecondaryMap::<Value, Option<bool>>::new();
            for (value, node) in function.nodes() {
                let reads_kept = node.inputs.iter().any(|&input| fixed[input] == Some(true));
                readers.extend(names(node).filter(|_| reads_kept).cloned());
                let is_made =
                    !node.inputs.is_empty() && node.inputs.iter().all(|&x| fixed[x].is_some());
                if is_made || address(node).is_some() {
                    fixed[value] = Some(reads_kept || is_named(node, &kept));
                }
            }
        }
        kept.extend(readers);
        Ok(Some(Self { half, kept, weights: nodes().filter_map(address).collect() }))
    }
}

fn names(node: &Node) -> impl Iterator<Item = &Arc<str>> {
    let own = if let Op::Weight { name, .. } = &node.op { Some(name) } else { None };
    node.origin.sources().iter().map(|source| &source.name).chain(own)
}

fn is_named(node: &Node, among: &FxHashSet<Arc<str>>) -> bool {
    names(node).any(|name| among.contains(name))
}

/// A node's operands, less the mask of an attention, which stays as it is.
fn operands(node: &Node) -> &[Value] {
    crate::anchors::split_mask(node).0
}

/// Whether an operation moves data or is cheap, and so may take the type of its operands.
fn follows(op: &Op) -> bool {
    use BinaryOp::{Add, Max, Min, Mul, Sub};
    op.is_view()
        || matches!(
            op,
            Op::Pad(_)
                | Op::Concat(_)
                | Op::Gather(_)
                | Op::Scatter(_, None)
                | Op::Select
                | Op::Unary(UnaryOp::Neg | UnaryOp::Abs)
                | Op::Binary(Add | Sub | Mul | Max | Min)
                | Op::Composite(Composite::Relu | Composite::Clip)
        )
}

/// Gives half operands to the contractions that the target has half routines for, and narrows the
/// cheap nodes between them. Where it only widens weights, just those are rounded.
///
/// Each narrowed node is followed by a cast back, which the next one looks through. So every value
/// keeps its type, and a cast that remains in an epilogue gives the unrounded sum.
///
/// ```text
/// y = dot(relu(dot(x, v)), w)   =>   y = f32(dot(relu(dot(f16(x), v16)), w16))
///                               or   y = dot(relu(dot(x, f32(v16))), f32(w16))
/// ```
pub(crate) fn mix_precision(graph: &Graph, request: &Precision, on: &dyn Target) -> Result<Graph> {
    let graph = graph.map_functions(|graph| {
        rewrite(graph, |b, site| {
            match &site.node.op {
                // Exporters leave casts that change nothing, which would hide weights when `algebra`
                // is off.
                Op::Cast(to) if b.dtype(site.inputs[0]) == *to => Ok(Some(site.inputs[0])),
                // Without a routine for the whole, each of its products may still be narrowed.
                Op::Composite(whole @ Composite::AttentionGradient { .. })
                    if !is_claimed(graph, site.value, DType::F32, on) =>
                {
                    whole.expand(b, site.inputs).map(Some)
                }
                _ => Ok(None),
            }
        })
    })?;
    let mut hazards = hazards::find(&graph, request.half).into_iter();
    graph.map_functions(|graph| {
        let hazards = hazards.next().unwrap_or_default();
        let mut mixer = Mixer {
            graph,
            request,
            target: on,
            hazards,
            from_sizes: from_sizes(graph),
            narrowed: FxHashMap::default(),
        };
        let wanted = mixer.wanted();
        rewrite(graph, |b, site| mixer.rewrite(b, site, wanted[site.value]))
    })
}

/// Whether each value is made of sizes or positions, with no data in it.
fn from_sizes(graph: &Graph) -> SecondaryMap<Value, bool> {
    let mut counted = SecondaryMap::new();
    for (value, node) in graph.nodes() {
        let is_fixed = |x: &Value| counted[*x] || graph.viewed_constant(*x).is_some();
        counted[value] = match node.op {
            Op::Sizes(_) | Op::Iota(_) => true,
            Op::Gather(_) => counted[node.inputs[0]],
            _ => node.inputs.iter().any(|&x| counted[x]) && node.inputs.iter().all(is_fixed),
        };
    }
    counted
}

struct Mixer<'a> {
    graph: &'a Graph,
    request: &'a Precision,
    target: &'a dyn Target,
    hazards: Vec<Hazard>,
    from_sizes: SecondaryMap<Value, bool>,
    /// The half copies of values of the new graph.
    narrowed: FxHashMap<Value, Value>,
}

impl Mixer<'_> {
    fn hazard(&self, value: Value) -> Hazard {
        self.hazards[value.as_u32() as usize]
    }

    /// Whether a half type can hold a value.
    fn fits(&self, value: Value) -> bool {
        let is_tiny = self.hazard(self.graph.base(value)).is_tiny;
        !self.hazard(value).is_huge && !is_tiny && !self.from_sizes[value]
    }

    fn may_change(&self, value: Value) -> bool {
        let node = &self.graph[value];
        node.ty.dtype == DType::F32
            && !self.hazard(value).is_angle
            && !is_named(node, &self.request.kept)
    }

    fn float_operands(&self, value: Value) -> impl Iterator<Item = Value> {
        let all = operands(&self.graph[value]).iter().copied();
        all.filter(|&operand| self.graph.dtype(operand) == DType::F32)
    }

    fn may_narrow(&self, value: Value) -> bool {
        self.may_change(value) && self.float_operands(value).all(|operand| self.fits(operand))
    }

    fn is_half_contraction(&self, value: Value) -> bool {
        is_claimed(self.graph, value, self.request.half, self.target) && self.may_narrow(value)
    }

    /// Whether each value leads to a half contraction through nodes that follow their operands.
    /// Narrowing any other would lose bits, and perhaps range, on the way to f32 work.
    fn wanted(&self) -> SecondaryMap<Value, bool> {
        let mut wanted = SecondaryMap::new();
        for (value, node) in self.graph.nodes().rev() {
            let passes_on = wanted[value] && follows(&node.op) && self.may_narrow(value);
            if passes_on || self.is_half_contraction(value) {
                self.float_operands(value).for_each(|operand| wanted[operand] = true);
            }
        }
        wanted
    }

    /// The position of the operand that holds a node's weights, if they are to be stored narrow.
    fn weights(&self, value: Value) -> Option<usize> {
        let (graph, node) = (self.graph, &self.graph[value]);
        let position = match &node.op {
            Op::Gather(lookups) if matches!(lookups[..], [Lookup::Indexed, Lookup::Along(_)]) => 0,
            // A depthwise filter has only a few values for each channel, so narrowing it would lose
            // accuracy and save next to nothing.
            Op::Conv(spec) if spec.groups > 1 && graph.shape(node.inputs[1])[1] == 1 => {
                return None;
            }
            Op::Dot | Op::Conv(_) if self.target.widens_weights() => 1,
            _ => return None,
        };
        let tensor = graph.viewed_constant(node.inputs[position])?;
        let is_weight =
            position == 1 || self.request.weights.contains(&tensor.bytes().as_ptr().addr());
        let may_round = self.may_change(value) && self.fits(node.inputs[position]);
        (is_weight && is_table(tensor) && may_round).then_some(position)
    }

    fn rewrite(&mut self, b: &mut Builder, site: &Site<'_>, wanted: bool) -> Result<Option<Value>> {
        let (value, op, mut inputs) = (site.value, &site.node.op, site.inputs.to_vec());
        let floats = || self.float_operands(value).map(|operand| site.copy_of(operand));
        let is_follower = wanted
            && follows(op)
            && !op.is_view()
            && self.may_narrow(value)
            && floats().any(|x| self.is_half(b, x))
            && floats().all(|x| self.is_half(b, x) || b.viewed_constant(x).is_some());
        if !is_follower && !self.is_half_contraction(value) {
            let Some(position) = self.weights(value) else { return Ok(None) };
            if position == 1 {
                let round = |b: &mut Builder, constant| {
                    let narrow = self.narrow(b, constant)?;
                    b.cast(narrow, DType::F32)
                };
                inputs[1] = beneath_views(b, inputs[1], |_| true, round)?;
                return Ok(Some(b.copy(site.node, &inputs)));
            }
        }
        for input in &mut inputs[..operands(site.node).len()] {
            if b.dtype(*input) == DType::F32 {
                *input = self.narrow(b, *input)?;
            }
        }
        let narrow = b.add(op.clone(), &inputs)?;
        b.cast(narrow, DType::F32).map(Some)
    }

    /// Whether a value of the new graph is a view of a widened half.
    fn is_half(&self, b: &Builder, value: Value) -> bool {
        let base = &b[b.base(value)];
        base.op == Op::Cast(DType::F32) && b.dtype(base.inputs[0]) == self.request.half
    }

    /// A value of the new graph in the half type. The cast goes beneath views, where it fuses with
    /// the producer and is done once for all readers; but not beneath a slice, which may be small.
    fn narrow(&mut self, b: &mut Builder, value: Value) -> Result<Value> {
        let is_free = self.is_half(b, value) || b.viewed_constant(value).is_some();
        let passes = |view: &Op| is_free || !matches!(view, Op::Slice(_));
        beneath_views(b, value, passes, |b, base| {
            if self.is_half(b, base) {
                return Ok(b[base].inputs[0]);
            }
            if let Some(&narrow) = self.narrowed.get(&base) {
                return Ok(narrow);
            }
            let narrow = if let Op::Constant(tensor) = &b[base].op {
                let rounded = tensor.cast(self.request.half)?;
                tensor.release_pages();
                b.add(Op::Constant(rounded), &[])?
            } else {
                b.cast(base, self.request.half)?
            };
            self.narrowed.insert(base, narrow);
            Ok(narrow)
        })
    }
}
