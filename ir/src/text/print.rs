//! Printing a graph.

use std::cell::Cell;
use std::fmt;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;

use super::VERSION;
use crate::graph::{BlockSpec, Control, ConvSpec, Lineage, Lookup, WindowSpec};
use crate::{Composite, Graph, Node, Op, Origin, Size, Tensor, Value, list};

/// Tensors with more elements are printed by name only.
const MOST_INLINE: usize = 16;

/// Who the text is for.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Readable,
    /// See [`exact`].
    Exact,
}

impl Form {
    fn is_external(self, tensor: &Tensor) -> bool {
        // Every NaN is printed alike.
        let has_nan = || tensor.scalars().any(|x| x.to_f64().is_nan());
        tensor.len() > MOST_INLINE || (self == Self::Exact && has_nan())
    }
}

/// Text that loses nothing, and its external tensors. It has `source` lines, and numbers all its
/// values, so that no two tensors have the same name.
pub fn exact(graph: &Graph) -> (String, Vec<(String, Tensor)>) {
    (fmt::from_fn(|f| whole(graph, Form::Exact, f)).to_string(), external(graph, Form::Exact))
}

/// The tensors that the text of a graph only names, under the names that parsing it asks for.
pub fn external_tensors(root: &Graph) -> Vec<(String, Tensor)> {
    external(root, Form::Readable)
}

fn external(root: &Graph, form: Form) -> Vec<(String, Tensor)> {
    let functions = root.functions().iter().map(|(name, graph)| (Some(&**name), graph));
    let mut external = Vec::new();
    for (function, graph) in [(None, root)].into_iter().chain(functions) {
        let names = names(root, function, form);
        external.extend(in_order(graph).filter_map(|(value, node)| {
            let tensor = data(graph, node).filter(|tensor| form.is_external(tensor))?;
            Some((external_name(function, &names[value]), tensor.clone()))
        }));
    }
    external
}

/// The name that a value's tensor has in the file of weights.
pub(super) fn external_name(function: Option<&str>, value: &str) -> String {
    function.map_or_else(|| value.into(), |function| format!("{function}::{value}"))
}

/// The text form. The alternate form, `{:#}`, adds each node's origin as a comment.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        whole(self, Form::Readable, f)
    }
}

fn whole(graph: &Graph, form: Form, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    // A formatter's error has no message. This text has one, and does not parse.
    if let Err(refusal) = graph.require_specialized() {
        return writeln!(f, "{refusal}");
    }
    // The oldest version that can say it all, so that earlier releases read what they could.
    let mut parts = [graph].into_iter().chain(graph.functions().values());
    let is_plain = parts.all(|part| {
        part.nodes().all(|(_, node)| {
            lineage(part, node).is_empty()
                && !matches!(
                    node.op,
                    Op::Composite(Composite::CodedDot(_) | Composite::IntegerConv(_))
                        | Op::Control(Control::CustomGradient(_), _)
                )
        })
    });
    writeln!(f, "tfir {}", if is_plain { 1 } else { VERSION })?;
    body(graph, None, form, f)?;
    for (name, function) in graph.functions() {
        let sizes = bracketed(function.inherited().iter().map(|symbol| Size::symbol(symbol)));
        writeln!(f, "\nfunction {} {sizes}", Name(name))?;
        body(graph, Some(name), form, f)?;
    }
    Ok(())
}

/// The function with this name, or else the outermost graph.
fn part<'a>(root: &'a Graph, function: Option<&str>) -> &'a Graph {
    function.map_or(root, |name| &root.functions()[name])
}

fn body(
    root: &Graph,
    function: Option<&str>,
    form: Form,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let graph = part(root, function);
    let (names, guards) = (names(root, function, form), graph.staged_guards());
    let stated = Cell::new(None::<Origin>);
    let state = |f: &mut fmt::Formatter<'_>, origin: &Origin| {
        if form == Form::Readable || stated.replace(Some(origin.clone())).as_ref() == Some(origin) {
            return Ok(());
        }
        let sources = origin.sources().iter().map(|x| format!("{:?} = {:?}", x.name, x.op));
        writeln!(f, "source {}", list(sources))
    };
    // The guards precede the nodes that imply them, so that parsing keeps their order.
    let guards_after = |f: &mut fmt::Formatter<'_>, stage: Option<Value>| {
        let mut guards = guards.get(&stage).into_iter().flatten();
        guards.try_for_each(|guard| {
            state(f, &guard.origin)?;
            writeln!(f, "guard {}, {:?}", guard.condition, guard.complaint)
        })
    };
    let line = |f: &mut fmt::Formatter<'_>, (value, node): (Value, &Node)| {
        state(f, &node.origin)?;
        let mut arguments: Vec<String> =
            node.inputs.iter().map(|&input| format!("%{}", Name(&names[input]))).collect();
        arguments.extend(data(graph, node).map(|tensor| contents(tensor, form)));
        // The default of an input has a shape of its own if the input's is symbolic.
        let fixed = data(graph, node).filter(|tensor| tensor.ty() != node.ty);
        arguments.extend(fixed.map(|tensor| format!("shape={}", bracketed(tensor.shape()))));
        let renamed = own_name(graph, node).filter(|&name| name != names[value]);
        arguments.extend(renamed.map(|name| format!("name={name:?}")));
        arguments.extend(attributes(&node.op));
        arguments.extend(lineage(graph, node));
        let gap = if arguments.is_empty() { "" } else { " " };
        write!(f, "%{} = {}{gap}{}", Name(&names[value]), node.op.name(), list(arguments))?;
        match &node.op {
            Op::Control(_, results) if !results.is_empty() => write!(f, " : {}", list(results))?,
            op if op.is_barrier() => {}
            _ => write!(f, " : {}", node.ty)?,
        }
        if f.alternate() && !node.origin.sources().is_empty() {
            let sources = node.origin.sources().iter().map(|source| source.name.escape_debug());
            write!(f, "  # {}", list(sources))?;
        }
        writeln!(f)?;
        guards_after(f, Some(value))
    };
    in_order(graph).take(graph.inputs().len()).try_for_each(|node| line(f, node))?;
    guards_after(f, None)?;
    in_order(graph).skip(graph.inputs().len()).try_for_each(|node| line(f, node))?;
    let mut outputs = graph.outputs().iter();
    outputs.try_for_each(|out| {
        writeln!(f, "output {} = %{}", Name(&out.name), Name(&names[out.value]))
    })
}

/// A name, which is quoted if it has to be.
struct Name<'a>(&'a str);

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = !self.0.is_empty() && self.0.chars().all(is_name_char);
        if plain { f.write_str(self.0) } else { write!(f, "{:?}", self.0) }
    }
}

/// Whether a character may be in the name of a value or an output without quotes.
pub(super) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '.'
}

/// The inputs, and then the other nodes.
fn in_order(graph: &Graph) -> impl Iterator<Item = (Value, &Node)> {
    let inputs = graph.inputs().iter().map(|input| (input.value, &graph[input.value]));
    inputs.chain(graph.nodes().filter(|(_, node)| !matches!(node.op, Op::Input(_))))
}

/// A different name for each value: its own if it has one that is free, and otherwise a number.
fn names(root: &Graph, function: Option<&str>, form: Form) -> SecondaryMap<Value, String> {
    let graph = part(root, function);
    // In the file of weights, a name must not pass for another function's, or for the file's notes.
    let is_reserved = |name: &str| {
        let (external, own) = (external_name(function, name), function.map(str::len));
        let mut colons = external.match_indices(':').map(|(at, _)| at);
        external == "__metadata__"
            || colons.any(|at| Some(at) > own && root.functions().contains_key(&external[..at]))
    };
    let (mut names, mut taken) = (SecondaryMap::new(), FxHashSet::default());
    for (position, (value, node)) in in_order(graph).enumerate() {
        let own = own_name(graph, node)
            .filter(|name| form == Form::Readable && !is_reserved(name))
            .filter(|name| !name.chars().all(|c| c.is_ascii_digit()) && taken.insert(*name));
        names[value] = own.map_or_else(|| position.to_string(), str::to_owned);
    }
    names
}

fn own_name<'a>(graph: &'a Graph, node: &'a Node) -> Option<&'a str> {
    match &node.op {
        Op::Input(position) => Some(&graph.inputs()[*position].name),
        Op::Weight { name, .. } => Some(name),
        _ => None,
    }
}

fn data<'a>(graph: &'a Graph, node: &'a Node) -> Option<&'a Tensor> {
    match &node.op {
        Op::Input(position) => graph.inputs()[*position].default.as_ref(),
        Op::Constant(tensor) | Op::Weight { tensor, .. } => Some(tensor),
        _ => None,
    }
}

/// The attributes that say where a weight or a default came from.
fn lineage(graph: &Graph, node: &Node) -> Vec<String> {
    let Lineage { buffer, folded_from } = match &node.op {
        Op::Input(position) if data(graph, node).is_some() => &graph.inputs()[*position].lineage,
        Op::Weight { lineage, .. } => lineage,
        _ => return Vec::new(),
    };
    let names = folded_from.iter().map(|name| format!("{name:?}"));
    let sources = (!folded_from.is_empty()).then(|| format!("folded_from={}", bracketed(names)));
    buffer.then(|| "buffer=true".into()).into_iter().chain(sources).collect()
}

fn contents(tensor: &Tensor, form: Form) -> String {
    match tensor.shape() {
        _ if form.is_external(tensor) => "external".into(),
        [] => list(tensor.scalars()),
        _ => bracketed(tensor.scalars()),
    }
}

fn bracketed<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    format!("[{}]", list(items))
}

/// `key=[items]`, or nothing if every item is `default`.
fn unless_all<T: Into<Size>>(
    default: i64,
    key: &str,
    items: impl IntoIterator<Item = T>,
) -> Option<String> {
    let items: Vec<Size> = items.into_iter().map(Into::into).collect();
    items.iter().any(|item| *item != default).then(|| format!("{key}={}", bracketed(items)))
}

fn padding(padding: &[(Size, Size)]) -> impl Iterator<Item = String> + use<> {
    let before = unless_all(0, "before", padding.iter().map(|(before, _)| before));
    before.into_iter().chain(unless_all(0, "after", padding.iter().map(|(_, after)| after)))
}

fn lookups(lookups: &[Lookup]) -> String {
    bracketed(lookups.iter().map(|lookup| match lookup {
        Lookup::Indexed => "index".into(),
        Lookup::Along(axis) => axis.to_string(),
    }))
}

fn attributes(op: &Op) -> Vec<String> {
    match op {
        Op::Weight { trainable: false, .. } => vec!["trainable=false".into()],
        Op::Input(_) | Op::Constant(_) | Op::Weight { .. } | Op::Dot | Op::Suppress => vec![],
        Op::Measure(symbols) => vec![bracketed(symbols.iter().map(|symbol| Size::symbol(symbol)))],
        Op::Result(position) => vec![position.to_string()],
        Op::Control(Control::Loop { body, carried }, _) => {
            vec![Name(body).to_string(), format!("carried={carried}")]
        }
        Op::Control(control, _) => {
            control.functions().iter().map(|f| Name(f).to_string()).collect()
        }
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Recall => vec![],
        Op::Sizes(sizes) | Op::Reshape(sizes) | Op::Broadcast(sizes) => vec![bracketed(sizes)],
        Op::Iota(len) => vec![len.to_string()],
        Op::Cast(dtype) => vec![dtype.to_string()],
        Op::Permute(order) => vec![bracketed(order)],
        Op::Slice(spans) => {
            let start = unless_all(0, "start", spans.iter().map(|span| &span.start));
            let len = format!("len={}", bracketed(spans.iter().map(|span| &span.len)));
            let step = unless_all(1, "step", spans.iter().map(|span| span.step));
            start.into_iter().chain([len]).chain(step).collect()
        }
        Op::Window(WindowSpec { axis, size, stride, dilation }) => {
            let steps = [("stride", stride), ("dilation", dilation)].into_iter();
            let steps =
                steps.filter(|(_, step)| **step != 1).map(|(k, step)| format!("{k}={step}"));
            [format!("axis={axis}"), format!("size={size}")].into_iter().chain(steps).collect()
        }
        Op::Pad(amounts) => padding(amounts).collect(),
        Op::Concat(axis) => vec![format!("axis={axis}")],
        Op::Gather(each) | Op::Scatter(each, None) => vec![lookups(each)],
        Op::Scatter(each, Some(op)) => vec![lookups(each), op.to_string()],
        Op::Reduce(op, axes) => vec![op.to_string(), format!("axes={}", bracketed(axes))],
        Op::Scan(op, axis) => vec![op.to_string(), format!("axis={axis}")],
        Op::Argsort { axis, descending } => {
            vec![format!("axis={axis}"), format!("descending={descending}")]
        }
        Op::Conv(spec) => conv_attributes(spec),
        Op::Composite(composite) => composite_attributes(composite),
    }
}

fn conv_attributes(spec: &ConvSpec) -> Vec<String> {
    padding(&spec.padding)
        .chain(unless_all(1, "strides", spec.strides.iter().copied()))
        .chain(unless_all(1, "dilations", spec.dilations.iter().copied()))
        .chain((spec.groups != 1).then(|| format!("groups={}", spec.groups)))
        .collect()
}

fn composite_attributes(composite: &Composite) -> Vec<String> {
    use Composite::*;
    match composite {
        Relu | Clip | Gelu | GeluTanh | StopGradient => vec![],
        Dropout(ratio) => vec![format!("ratio={ratio}")],
        Softmax(axes) | LogSoftmax(axes) | FirstMax(axes) => {
            vec![format!("axes={}", bracketed(axes))]
        }
        Standardize(axes, epsilon)
        | RmsNormalize(axes, epsilon)
        | L2Normalize(axes, epsilon)
        | LayerNorm(axes, epsilon)
        | RmsNorm(axes, epsilon) => {
            vec![format!("axes={}", bracketed(axes)), format!("epsilon={epsilon}")]
        }
        Attention { scale, zero_nan } | AttentionGradient { scale, zero_nan } => {
            vec![format!("scale={scale}"), format!("zero_nan={zero_nan}")]
        }
        BatchNorm { epsilon, momentum } => {
            vec![format!("epsilon={epsilon}"), format!("momentum={momentum}")]
        }
        IntegerDot => Vec::new(),
        IntegerConv(spec) => conv_attributes(spec),
        BlockDot(block) => vec![format!("block={block}")],
        CodedDot(BlockSpec { bits, block, rounds }) => {
            vec![format!("bits={bits}"), format!("block={block}"), format!("rounds={rounds}")]
        }
        InstanceNorm(epsilon) => vec![format!("epsilon={epsilon}")],
        GroupNorm(groups, epsilon) => {
            vec![format!("groups={groups}"), format!("epsilon={epsilon}")]
        }
    }
}
