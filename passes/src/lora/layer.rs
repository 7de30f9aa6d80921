//! Products with one fixed matrix, and their names in PyTorch.

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use tenfuse_ir::{Graph, Op, Value};

use crate::fixed::{ancestry, beneath, matrix_beneath};

/// `x W`, or `W x`.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub x: Value,
    /// Whether the weights are the left operand.
    pub is_left: bool,
    /// The value beneath the weights' transposes and batch axes, or else their codes.
    pub matrix: Value,
    pub inputs: usize,
    pub outputs: usize,
}

impl Layer {
    /// `is_fixed` says whether a value depends on no input.
    pub fn of(graph: &Graph, value: Value, is_fixed: &dyn Fn(Value) -> bool) -> Option<Self> {
        let node =
            Some(&graph[value]).filter(|node| node.ty.dtype.is_float() && !is_fixed(value))?;
        match &node.op {
            Op::Dot => {
                let (is_left, found) = [false, true].into_iter().find_map(|is_left| {
                    let found =
                        matrix_beneath(graph, node.inputs[usize::from(!is_left)], !is_left)?;
                    is_fixed(found.value).then_some((is_left, found))
                })?;
                let x = node.inputs[usize::from(is_left)];
                let (matrix, inputs, outputs) = (found.value, found.depth, found.rows);
                Some(Self { x, is_left, matrix, inputs, outputs })
            }
            Op::Composite(product) if product.blocks().is_some() && is_fixed(node.inputs[1]) => {
                // The last block of each row may have been filled with zeros.
                let mut x = node.inputs[0];
                if let Op::Pad(padding) = &graph[x].op
                    && padding[0] == Default::default()
                    && padding[1].0 == 0
                    && graph.splat(graph[x].inputs[1]).is_some_and(|fill| fill.bits() == 0)
                {
                    x = graph[x].inputs[0];
                }
                let (inputs, outputs) =
                    (graph.shape(x)[1].as_usize()?, node.ty.shape[1].as_usize()?);
                let matrix = beneath(graph, node.inputs[1]);
                Some(Self { x, is_left: false, matrix, inputs, outputs })
            }
            _ => None,
        }
    }

    /// The largest named weight that the matrix comes from.
    pub fn leaf(&self, graph: &Graph) -> Option<Value> {
        let leaves = ancestry(graph, self.matrix).into_iter().filter_map(|x| match &graph[x].op {
            Op::Weight { tensor, .. } => Some((tensor.len(), x)),
            _ => None,
        });
        leaves.max().map(|(_, leaf)| leaf)
    }
}

/// Finds what users know the layers of a graph by.
pub(super) struct Names<'a> {
    graph: &'a Graph,
    /// The weights that are also looked up, as an embedding that is tied to the last layer is.
    tables: FxHashSet<&'a str>,
}

impl<'a> Names<'a> {
    pub fn new(graph: &'a Graph, fixed: &SecondaryMap<Value, bool>) -> Self {
        let gathers = graph.nodes().filter(|(_, node)| matches!(node.op, Op::Gather(_)));
        let data = gathers.map(|(_, node)| node.inputs[0]).filter(|&data| fixed[data]);
        let leaves = data.flat_map(|data| ancestry(graph, data));
        Self { graph, tables: leaves.flat_map(|leaf| weight_names(graph, leaf)).collect() }
    }

    /// The path of a layer's module, such as `model.layers.0.mlp.up_proj`, and all else that it
    /// answers to: its weight's names, and its node's.
    pub fn of(&self, value: Value, leaf: Value) -> (String, Vec<&'a str>) {
        let weights = weight_names(self.graph, leaf);
        let nodes = self.graph[value].origin.sources().iter().map(|source| &*source.name);
        let by_weight = |name: &&str| name.rfind(".weight").map(|end| name[..end].to_owned());
        // Exporters write `/model/layers.0/mlp/up_proj/MatMul`, and tracing `layers.0.up@model.py:7`.
        let by_node = nodes.clone().find_map(|name| match name.strip_prefix('/') {
            Some(path) => Some(path.rsplit_once('/')?.0.replace('/', ".")),
            None => Some(name.split_once('@')?.0.to_owned()).filter(|path| !path.is_empty()),
        });
        let is_tied = weights.iter().any(|name| self.tables.contains(name));
        let module = match (weights.iter().find_map(by_weight), by_node) {
            (_, Some(path)) if is_tied => path,
            (Some(path), _) | (None, Some(path)) => path,
            (None, None) => weights[0].to_owned(),
        };
        (module, weights.into_iter().chain(nodes).collect())
    }
}

/// A weight's name, after that of the one parameter which an exporter folded it from.
fn weight_names(graph: &Graph, value: Value) -> Vec<&str> {
    let Op::Weight { name, lineage, .. } = &graph[value].op else { return Vec::new() };
    let original = lineage.folded_from.iter().filter(|_| lineage.folded_from.len() == 1);
    original.chain([name]).map(|name| &**name).collect()
}
