//! The nodes and weights that a user exempts.

use tenfuse_ir::{Graph, Op, Result, Value, ensure};

use super::parts;
use crate::names::NamePattern;

pub(super) struct Keep(Vec<NamePattern>);

impl Keep {
    /// Fails if a pattern names nothing in the graph, since that is most likely a slip.
    pub fn new(graph: &Graph, patterns: &[String]) -> Result<Self> {
        let checked = patterns.iter().map(|text| {
            let pattern = NamePattern::new(text);
            let mut nodes = parts(graph).flat_map(|part| part.nodes().map(move |(x, _)| (part, x)));
            ensure!(
                nodes.any(|(part, x)| names(part, x).any(|name| pattern.means(name))),
                Input,
                "no node or weight matches '{text}', which is to be kept; \
                 a pattern must match a whole name, and * stands for any text"
            );
            Ok(pattern)
        });
        checked.collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a pattern names this node.
    pub fn holds(&self, graph: &Graph, value: Value) -> bool {
        self.0.iter().any(|pattern| names(graph, value).any(|name| pattern.means(name)))
    }
}

/// All that a node answers to. A weight answers to those that an exporter computed it from.
fn names(graph: &Graph, value: Value) -> impl Iterator<Item = &str> {
    let sources = graph[value].origin.sources().iter().map(|source| &*source.name);
    let own = match &graph[value].op {
        Op::Weight { name, lineage, .. } => Some((&**name, lineage)),
        &Op::Input(at) => Some((&*graph.inputs()[at].name, &graph.inputs()[at].lineage)),
        _ => None,
    };
    let own = own.into_iter().flat_map(|(name, lineage)| {
        lineage.folded_from.iter().map(|source| &**source).chain([name])
    });
    sources.chain(own)
}
