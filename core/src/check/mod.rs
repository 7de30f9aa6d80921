//! Comparing a target with the interpreter, and finding where they part.

mod finite;
mod quantized;

use std::fmt;

use rustc_hash::FxHashSet;
use tenfuse_ir::text::printable;
use tenfuse_ir::{DType, Graph, Op, Result, Tensor, Value};

use self::finite::Suspects;
pub use self::quantized::{LayerLoss, Losses, check_quantized};
use crate::variants::{Variants, call};
use crate::{CompileOptions, Outputs, compile};

/// The outcome of [`check`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// Each output's name and error: the norm of the difference over the norm of the interpreter's
    /// value. It is infinite if a shape, an integer, an infinity or a NaN differs.
    pub errors: Vec<(String, f64)>,
    /// The largest error that counts as agreement, which follows from the model's float types
    /// and the precision.
    pub tolerance: f64,
    /// Where the results part, if they do.
    pub divergence: Option<Divergence>,
    /// The first node that makes a NaN or an infinity from finite values, in the interpreter.
    pub non_finite: Option<NonFinite>,
}

/// A node whose operands are finite, and whose result is not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NonFinite {
    /// The name of the source node.
    pub node: String,
    /// Its operator.
    pub op: String,
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (node, op) = (printable(&self.node), printable(&self.op));
        write!(
            f,
            "node '{node}' ({op}) is the first to make a NaN or an infinity from finite values"
        )
    }
}

/// A node whose operands agree with the interpreter's, and whose result does not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// The name of the source node.
    pub node: String,
    /// Its operator.
    pub op: String,
    /// The error in its result.
    pub error: f64,
    /// Whether it is wrong only when the model's other outputs are computed too. The fault is then
    /// in how they are combined, and the node is just the first output affected.
    pub only_with_others: bool,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, op, error, only_with_others } = self;
        let (node, op) = (printable(node), printable(op));
        let when = if *only_with_others { ", but only along with the other outputs" } else { "" };
        write!(f, "node '{node}' ({op}) is the first to diverge, by {error:.1e}{when}")
    }
}

/// Runs a graph on a target and on the interpreter, and names the first node at which they diverge.
/// It also names the first that makes a NaN or an infinity from finite values.
///
/// It bisects, compiling the part of the graph that leads to one node at a time. Making every
/// node an output instead would stop the very rewrites and fusions that are under suspicion.
pub fn check(
    graph: &Graph,
    inputs: &[(impl AsRef<str>, Tensor)],
    options: &CompileOptions,
) -> Result<Comparison> {
    on_variant(graph, inputs, |variant| check_whole(variant, inputs, &options.for_graph(graph)))
}

fn check_whole(
    graph: &Graph,
    inputs: &[(impl AsRef<str>, Tensor)],
    options: &CompileOptions,
) -> Result<Comparison> {
    let oracle = CompileOptions::new().target("interp");
    let interpret = |graph: &Graph| compile(graph, &oracle)?.run(inputs);
    let errors_from = |graph: &Graph, expected: &Outputs| {
        compare(&compile(graph, options)?.run(inputs)?, expected)
    };
    let errors_of = |graph: &Graph| errors_from(graph, &interpret(graph)?);
    let (errors, non_finite) = {
        let mut watched = Suspects::default();
        let expected = interpret(&watched.watch(graph)?)?;
        let culprit = expected.iter().last().and_then(|(_, verdict)| watched.culprit(verdict));
        (errors_from(graph, &expected)?, culprit)
    };
    let tolerance = tolerance(graph, options);
    let wrong = graph.outputs().iter().zip(&errors).filter(|(_, (_, error))| *error > tolerance);
    let Some((output, &(_, overall))) = wrong.min_by_key(|(output, _)| output.value) else {
        return Ok(Comparison { errors, tolerance, divergence: None, non_finite });
    };
    let error_at = |value: Value| errors_of(&graph.with_output(value)).map(|errors| errors[0].1);
    let (mut culprit, mut error) = (output.value, error_at(output.value)?);
    let only_with_others = error <= tolerance;
    let mut suspects = if only_with_others { Vec::new() } else { suspects(graph, culprit) };
    while let Some(&middle) = suspects.get(suspects.len() / 2) {
        let (found, upstream) = (error_at(middle)?, ancestors(graph, middle));
        let diverges = found > tolerance;
        suspects.retain(|&value| value != middle && upstream.contains(&value) == diverges);
        if diverges {
            (culprit, error) = (middle, found);
        }
    }
    let (node, op) = source_of(graph, culprit);
    let error = if only_with_others { overall } else { error };
    Ok(Comparison {
        errors,
        tolerance,
        divergence: Some(Divergence { node, op, error, only_with_others }),
        non_finite,
    })
}

/// The name and the operator of the source node that a value comes from.
fn source_of(graph: &Graph, value: Value) -> (String, String) {
    match graph[value].origin.sources() {
        [source, ..] => (source.name.to_string(), source.op.to_string()),
        [] => (value.to_string(), graph[value].op.name().into()),
    }
}

/// Does `work` on the graph that a call on these inputs runs: this one, or a variant.
pub(crate) fn on_variant<T>(
    graph: &Graph,
    inputs: &[(impl AsRef<str>, Tensor)],
    mut work: impl FnMut(&Graph) -> Result<T>,
) -> Result<T> {
    let given = call(inputs);
    match graph.serves(&given).then(|| work(graph)).transpose() {
        Ok(Some(done)) => Ok(done),
        other => Variants::default().serve((graph, other.err()), given, |x| Ok(x.clone()), work),
    }
}

fn tolerance(graph: &Graph, options: &CompileOptions) -> f64 {
    let precision = options.numerics.precision;
    let nodes = [graph].into_iter().chain(graph.functions().values()).flat_map(Graph::nodes);
    let each = nodes.map(|(_, node)| match node.ty.dtype {
        DType::F32 => precision.unwrap_or(DType::F32),
        dtype => dtype,
    });
    let each = each.map(|dtype| match dtype {
        DType::F64 => 1e-10,
        DType::F32 => 1e-4,
        DType::F16 => 1e-2,
        DType::BF16 => 5e-2,
        _ => 0.0,
    });
    each.fold(0.0, f64::max)
}

fn ancestors(graph: &Graph, value: Value) -> FxHashSet<Value> {
    let (mut found, mut pending) = (FxHashSet::default(), vec![value]);
    while let Some(next) = pending.pop() {
        pending.extend(graph[next].inputs.iter().filter(|&&input| found.insert(input)));
    }
    found
}

/// The ancestors that are worth computing, in graph order. A broadcast or window may be vast.
fn suspects(graph: &Graph, value: Value) -> Vec<Value> {
    let mut suspects: Vec<Value> = ancestors(graph, value).into_iter().collect();
    suspects.retain(|&value| {
        let node = &graph[value];
        let repeats = matches!(node.op, Op::Broadcast(_) | Op::Window(_));
        !node.inputs.is_empty() && !repeats && !node.op.is_barrier()
    });
    suspects.sort_unstable();
    suspects
}

fn compare(got: &Outputs, expected: &Outputs) -> Result<Vec<(String, f64)>> {
    got.iter()
        .map(|(name, got)| Ok((name.into(), relative_error(got, expected.get(name)?))))
        .collect()
}

fn relative_error(got: &Tensor, want: &Tensor) -> f64 {
    if got.ty() != want.ty() {
        return f64::INFINITY;
    }
    // Squares are taken relative to the largest value, since they could overflow.
    let finite = want.scalars().map(|x| x.to_f64().abs()).filter(|x| x.is_finite());
    let unit = finite.fold(f64::MIN_POSITIVE, f64::max);
    let (mut difference, mut norm) = (0.0, 0.0);
    for (got, want) in got.scalars().zip(want.scalars()) {
        let (a, b) = (got.to_f64(), want.to_f64());
        if want.dtype().is_float() && a.is_finite() && b.is_finite() {
            difference += (a / unit - b / unit).powi(2);
            norm += (b / unit).powi(2);
        } else if got != want && !(a.is_nan() && b.is_nan()) {
            return f64::INFINITY;
        }
    }
    if difference == 0.0 { 0.0 } else { (difference / norm).sqrt() }
}
