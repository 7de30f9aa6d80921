//! Reverse-mode differentiation, as a pass from graph to graph.
//!
//! The result is the graph with more nodes and outputs, so it is simplified, fused and compiled like
//! any other, and can be differentiated again. `backward` walks the nodes backwards, and the other
//! files hold the rules.

mod backward;
mod composite;
mod contraction;
mod control;
mod elementwise;
mod movement;
mod reduction;
mod tape;
mod totals;
mod weights;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{
    Atom, Builder, Composite, Error, Graph, Op, Result, Scalar, Size, TensorType, Value, bail,
    ensure, error, list,
};

use self::control::Library;
pub(crate) use self::weights::lift_weights;
pub use self::weights::{lineages, trainable_weights};
use crate::contractions::shape_contractions;
use crate::loops::collect_appends;
use crate::rewrite::rewrite;
use crate::simplify::{
    algebra, common_subexpressions, cut_views, dead_code, equal_sizes, recognize,
    recognize_attention,
};

/// A graph that has been given gradients, and is still open to more nodes.
#[non_exhaustive]
pub struct Differentiated {
    /// The graph, with its original inputs and outputs.
    pub builder: Builder,
    /// For each name, its value and the gradient with respect to it.
    pub gradients: Vec<(Value, Value)>,
}

/// Adds the gradient of the output `of` with respect to each named input or weight.
///
/// The output is summed, unless `cotangent` names a new input to weigh its elements by.
///
/// ```text
/// y = tanh x   =>   y = tanh x; dx = 1 * (1 - y * y)
/// ```
pub fn differentiate(
    graph: &Graph,
    of: &str,
    wrt: &[&str],
    cotangent: Option<&str>,
) -> Result<Differentiated> {
    let known = graph.weights()?;
    let by_name: FxHashMap<&str, _> = known.iter().map(|weight| (&*weight.0, weight)).collect();
    let inputs: FxHashSet<&str> = graph.inputs().iter().map(|input| input.name.as_str()).collect();
    let mut lifted = Vec::new();
    for &name in wrt.iter().filter(|&name| !inputs.contains(name)) {
        let Some(&weight) = by_name.get(name) else {
            let inputs = graph.inputs().iter().map(|input| input.name.as_str());
            let names = inputs.chain(known.iter().map(|(name, _)| &**name));
            return Err(no_such("input or weight", name, names));
        };
        lifted.push(weight.clone());
    }
    let mut b = Builder::from(lift_weights(&prepare(graph)?, &lifted)?);

    let Some(output) = b.outputs().iter().find(|output| output.name == of) else {
        let names = b.outputs().iter().map(|output| output.name.as_str());
        return Err(no_such("output", of, names));
    };
    let (output, ty) = (output.value, b[output.value].ty.clone());
    let origin = b[output].origin.clone();
    let dtype = ty.dtype;
    ensure!(dtype.is_float(), Input, "output '{of}' has no derivative: {origin} gives {dtype}");
    b.set_origin(origin);
    let seed = match cotangent {
        Some(name) => input_like(&mut b, name, &ty)?,
        None => b.full(&ty.shape, Scalar::from_f64(dtype, 1.0))?,
    };

    let sources = sources(&b, wrt)?;
    let mut library = Library::new(b.functions().clone());
    let seed = backward::Cotangent { value: seed, masked: false };
    let gradients = backward::backward(&mut b, &mut library, &[(output, seed)], &sources)?;
    let gradients = gradients.into_iter().map(|gradient| gradient.value);
    library.define_in(&mut b)?;
    Ok(Differentiated { builder: b, gradients: sources.into_iter().zip(gradients).collect() })
}

/// The value of each input or weight. A weight that no output depends on is still there.
fn sources(b: &Builder, names: &[&str]) -> Result<Vec<Value>> {
    let weights = b.nodes().filter_map(|(value, node)| match &node.op {
        Op::Weight { name, .. } => Some((&**name, value)),
        _ => None,
    });
    let inputs = b.inputs().iter().map(|input| (input.name.as_str(), input.value));
    let values: FxHashMap<&str, Value> = weights.chain(inputs).collect();
    let found = names.iter().map(|name| match values.get(name) {
        Some(&value) => Ok(value),
        None => bail!(Internal, "weight '{name}' was not lifted"),
    });
    found.collect()
}

/// Finds the composites, whose rules are stable, and gives contractions the shapes in which their
/// gradients are single products.
fn prepare(graph: &Graph) -> Result<Graph> {
    let passes: [fn(&Graph) -> Result<Graph>; 9] = [
        cut_views,
        split_layers,
        equal_sizes,
        algebra,
        common_subexpressions,
        recognize,
        recognize_attention,
        shape_contractions,
        dead_code,
    ];
    let graph = passes.iter().try_fold(graph.clone(), |graph, pass| graph.map_functions(pass))?;
    // A value that grows cannot be kept for each iteration, and its pieces can.
    collect_appends(&graph, |_, _| true)
}

/// Exposes the bare normalisation within each layer, whose result its gradient needs.
fn split_layers(graph: &Graph) -> Result<Graph> {
    use Composite::{GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
    rewrite(graph, |b, site| match &site.node.op {
        Op::Composite(layer @ (LayerNorm(..) | RmsNorm(..) | InstanceNorm(_) | GroupNorm(..))) => {
            layer.expand(b, site.inputs).map(Some)
        }
        _ => Ok(None),
    })
}

/// Adds an input of a type whose sizes may depend on data. Those are checked once they are known.
fn input_like(b: &mut Builder, name: &str, ty: &TensorType) -> Result<Value> {
    let binders = b.binders();
    let measured: Vec<Arc<str>> =
        binders.into_iter().filter_map(|(name, by)| by.map(|_| name.clone())).collect();
    let is_late = |size: &Size| {
        size.any(&mut |atom| matches!(atom, Atom::Symbol(symbol) if measured.contains(symbol)))
    };
    let declared = loosened(b, ty, |_, size| is_late(size));
    let input = b.input(name, declared, None)?;
    b.conform(input, &ty.shape, "the cotangent does not have the shape of its output")
}

/// A type with new symbols in place of the chosen sizes.
fn loosened(b: &mut Builder, ty: &TensorType, chosen: impl Fn(usize, &Size) -> bool) -> TensorType {
    let shape = ty.shape.iter().enumerate().map(|(axis, size)| match chosen(axis, size) {
        true => Size::symbol(&b.fresh_symbol()),
        false => size.clone(),
    });
    TensorType::new(ty.dtype, shape)
}

/// A tensor of zeros with the type of a value.
fn zeros_like(b: &mut Builder, value: Value) -> Result<Value> {
    let ty = b[value].ty.clone();
    b.full(&ty.shape, Scalar::from_int(ty.dtype, 0))
}

/// The error for a name that is not among those of its kind, of which it shows the first.
pub fn no_such<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    const SHOWN: usize = 12;
    let known: Vec<String> = known.map(|name| format!("'{name}'")).collect();
    let known = match known.len() {
        0 => "none".into(),
        1..=SHOWN => list(known),
        count => format!("{} and {} more", list(&known[..SHOWN]), count - SHOWN),
    };
    error!(Input, "the model has no {kind} '{name}'; it has {known}")
}
