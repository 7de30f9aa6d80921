//! Choosing the weights that training changes.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenfuse_ir::graph::{Input, Lineage};
use tenfuse_ir::{Graph, Result, Tensor, ensure};
use tenfuse_passes::lora::adapters;
use tenfuse_passes::training::{
    defaults_to_weights, freeze_except, lineages, running_statistics, trainable_weights,
};
use tenfuse_passes::{NamePattern, no_such};

use super::TrainOptions;

type Weights = Vec<(Arc<str>, Tensor)>;

/// Whether a pattern fits a weight's own name, or that of a tensor which it was folded from.
fn matches(pattern: &str, name: &str, lineage: &Lineage) -> bool {
    let wildcards = NamePattern::new(pattern);
    let fits = |name: &str| pattern == name || wildcards.means(name);
    fits(name) || lineage.folded_from.iter().any(|source| fits(source))
}

fn is_among(patterns: &[String], name: &str, lineage: &Lineage) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name, lineage))
}

/// Makes weights of the inputs whose defaults may be trained, as when an ONNX file lists its
/// initializers as inputs. Buffers go with them, since running statistics are among those.
pub(super) fn adopt_defaults(graph: &Graph, options: &TrainOptions) -> Result<Graph> {
    defaults_to_weights(graph, &|Input { name, value, lineage, .. }| {
        let named = options.parameters.as_deref().map(|names| is_among(names, name, lineage));
        named.unwrap_or(graph[*value].ty.rank() > 0) && !is_among(&options.frozen, name, lineage)
    })
}

/// The parameters, and the running statistics that will be updated.
pub(super) fn choose(graph: &Graph, options: &TrainOptions) -> Result<(Weights, Weights)> {
    let (mut all, lineages) = (graph.weights()?, lineages(graph));
    let optional = graph.inputs().iter().filter(|input| input.default.is_some());
    let stays = |pattern: &String| {
        options.frozen.contains(pattern)
            && optional.clone().any(|x| matches(pattern, &x.name, &x.lineage))
    };
    for pattern in options.parameters.iter().flatten().chain(&options.frozen) {
        if !lineages.iter().any(|(name, lineage)| matches(pattern, name, lineage))
            && !stays(pattern)
        {
            let names = all.iter().flat_map(|(name, _)| {
                std::iter::once(name).chain(lineages[&**name].folded_from.iter())
            });
            return Err(no_such("weight", pattern, names.map(|name| &**name)));
        }
    }
    let is_frozen = |name: &str| is_among(&options.frozen, name, lineages[name]);
    let kept: FxHashSet<_> = running_statistics(graph).into_iter().map(|(name, _)| name).collect();
    let trainable = trainable_weights(graph);
    // A file may hold weights that no node reads, or that only decided a shape.
    let read = freeze_except(graph, &|_| true)?.weights()?;
    let read: FxHashSet<_> = read.into_iter().map(|(name, _)| name).collect();
    all.retain(|(name, _)| read.contains(name));
    all.retain(|(name, tensor)| {
        let lineage = lineages[&**name];
        let wanted = options.parameters.as_ref().map_or(trainable.contains(name), |patterns| {
            // A pattern for a whole layer does not choose its buffers, such as masks and tables.
            let mut patterns = patterns.iter().filter(|x| !(lineage.buffer && x.contains('*')));
            patterns.any(|pattern| matches(pattern, name, lineage))
        });
        wanted && tensor.dtype().is_float() && !is_frozen(name) && !kept.contains(name)
    });
    ensure!(!all.is_empty(), Input, "the model has no weight to train");
    // Adapters are saved alone, so nothing else may change beside them.
    if options.inference_mode || !adapters(graph).is_empty() {
        return Ok((all, Vec::new()));
    }
    Ok((all, running_statistics(&freeze_except(graph, &|name| !is_frozen(name))?)))
}

/// The position of the group that each parameter belongs to, if there is one.
pub(super) fn groups_of(
    graph: &Graph,
    parameters: &Weights,
    options: &TrainOptions,
) -> Result<Vec<Option<usize>>> {
    let (lineages, names) = (lineages(graph), parameters.iter().map(|(name, _)| &**name));
    for pattern in options.groups.iter().flat_map(|group| &group.parameters) {
        if !names.clone().any(|name| matches(pattern, name, lineages[name])) {
            return Err(no_such("trained weight", pattern, names));
        }
    }
    let group_of = |name| {
        options.groups.iter().position(|group| is_among(&group.parameters, name, lineages[name]))
    };
    Ok(names.map(group_of).collect())
}
