//! The nodes and weights that a user exempts.

use std::iter::successors;

use tenfuse_ir::{Graph, Op, Result, Value, ensure};
use wildmatch::WildMatch;

use super::parts;

/// Patterns of names, in which `*` stands for any text and `?` for any character.
pub(super) struct Keep(Vec<WildMatch>);

impl Keep {
    /// Fails if a pattern names nothing in the graph, since that is most likely a slip.
    pub fn new(graph: &Graph, patterns: &[String]) -> Result<Self> {
        let checked = patterns.iter().map(|text| {
            let pattern = WildMatch::new(text);
            let mut nodes = parts(graph).flat_map(|part| part.nodes().map(move |(x, _)| (part, x)));
            ensure!(
                nodes.any(|(part, x)| names(part, x).any(|name| pattern.matches(name))),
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
        self.0.iter().any(|pattern| names(graph, value).any(|name| pattern.matches(name)))
    }
}

/// All that a node answers to. A traced node is called `module@file:line`, and answers to
/// each module that it lies within. A weight answers to those that an exporter computed it from.
fn names(graph: &Graph, value: Value) -> impl Iterator<Item = &str> {
    let sources = graph[value].origin.sources().iter().map(|source| &*source.name);
    let modules = sources.clone().filter_map(|name| Some(name.split_once('@')?.0));
    let modules = modules.flat_map(|path| successors(Some(path), |x| Some(x.rsplit_once('.')?.0)));
    let own = match &graph[value].op {
        Op::Weight { name, lineage, .. } => Some((&**name, lineage)),
        &Op::Input(at) => Some((&*graph.inputs()[at].name, &graph.inputs()[at].lineage)),
        _ => None,
    };
    let own = own.into_iter().flat_map(|(name, lineage)| {
        lineage.folded_from.iter().map(|source| &**source).chain([name])
    });
    sources.chain(modules).chain(own)
}
