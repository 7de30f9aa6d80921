//! Naming the weights of a trace.
//!
//! A parameter has no name of its own. It takes its path in the largest module that the trace has
//! been told of, which is its *root*. Roots whose paths clash are told apart by their labels. All of
//! that is known only when the trace ends, so until then weights have stand-ins for names.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Graph, Op, Result, Tensor};

use tenfuse_ops::inline::renamed;

use crate::parameter::Parameter;

struct Root {
    label: String,
    members: Vec<(String, Parameter)>,
}

#[derive(Default)]
pub(crate) struct Names {
    roots: Vec<Root>,
    /// Each parameter's root, and its position there.
    homes: FxHashMap<Parameter, (usize, usize)>,
    /// The stand-in name and the value of each parameter that has been used.
    used: FxHashMap<Parameter, (Arc<str>, Tensor)>,
    /// The weights of the graphs that were called.
    imported: FxHashMap<String, Tensor>,
}

pub(crate) fn join(prefix: &str, name: &str) -> String {
    let dot = if prefix.is_empty() || name.is_empty() { "" } else { "." };
    format!("{prefix}{dot}{name}")
}

/// The first of `label`, `label_2`, .. that is free.
fn free_label(label: &str, is_free: impl Fn(&str) -> bool) -> String {
    let (mut candidate, mut count) = (label.to_string(), 1);
    while !is_free(&candidate) {
        count += 1;
        candidate = format!("{label}_{count}");
    }
    candidate
}

impl Names {
    /// Makes a module the root of those of its members that have no larger one.
    pub fn declare(&mut self, label: &str, members: &[(String, Parameter)]) {
        let root = self.roots.len();
        let mut is_home = false;
        for (position, (_, parameter)) in members.iter().enumerate() {
            let yields = |&(home, _): &(usize, usize)| {
                home != root && self.roots[home].members.len() < members.len()
            };
            if self.homes.get(parameter).is_none_or(yields) {
                self.homes.insert(parameter.clone(), (root, position));
                is_home = true;
            }
        }
        if is_home {
            self.roots.push(Root { label: label.into(), members: members.into() });
        }
    }

    /// The path of a declared module within its root, as far as its members tell.
    pub fn path(&self, members: &[(String, Parameter)]) -> Option<String> {
        let (own, parameter) = members.last()?;
        let &(root, position) = self.homes.get(parameter)?;
        let path = self.roots[root].members[position].0.strip_suffix(own)?;
        Some(path.trim_end_matches('.').into())
    }

    /// The stand-in name of a parameter, and the value that it had when the trace first used it.
    pub fn weight(&mut self, parameter: &Parameter) -> Result<(Arc<str>, Tensor)> {
        if !self.used.contains_key(parameter) {
            self.declare("parameter", &[(String::new(), parameter.clone())]);
            let name = format!("\0{}", self.used.len()).into();
            self.used.insert(parameter.clone(), (name, parameter.tensor()?));
        }
        Ok(self.used[parameter].clone())
    }

    /// Takes in the weights of a graph, and gives the prefix for their names. There is none unless
    /// another graph has different weights under the same names.
    pub fn import(&mut self, graph: &Graph) -> String {
        let nodes = [graph].into_iter().chain(graph.functions().values()).flat_map(Graph::nodes);
        let weights = nodes.filter_map(|(_, node)| match &node.op {
            Op::Weight { name, tensor, .. } => Some((name, tensor)),
            _ => None,
        });
        let weights: Vec<_> = weights.collect();
        // Weights that are merely equal stay apart, since they may be trained apart.
        let fits = |prefix: &str| {
            weights.iter().all(|(name, tensor)| {
                let known = self.imported.get(&join(prefix, name));
                known.is_none_or(|known| std::ptr::eq(known.bytes(), tensor.bytes()))
            })
        };
        let prefix = if fits("") { String::new() } else { free_label("graph", fits) };
        let named = weights.into_iter().map(|(name, tensor)| (join(&prefix, name), tensor.clone()));
        self.imported.extend(named);
        prefix
    }

    /// Gives the weights their names, and lists the parameters under them.
    pub fn settle(&self, graph: &Graph) -> Result<(Graph, Vec<(String, Parameter)>)> {
        let mut used: Vec<_> = self.used.keys().map(|parameter| self.homes[parameter]).collect();
        used.sort_unstable();
        let roots: Vec<&[(usize, usize)]> = used.chunk_by(|a, b| a.0 == b.0).collect();
        let paths = |root: usize| self.roots[root].members.iter().map(|(path, _)| path);

        let mut claims = FxHashMap::<&str, usize>::default();
        for name in roots.iter().flat_map(|homes| paths(homes[0].0)).chain(self.imported.keys()) {
            *claims.entry(name).or_default() += 1;
        }
        let mut taken: FxHashSet<String> = claims.keys().map(|&name| name.into()).collect();
        let (mut labels, mut parameters) = (FxHashSet::default(), Vec::new());
        for homes in roots {
            let (root, mut prefix) = (homes[0].0, String::new());
            if paths(root).any(|path| path.is_empty() || claims[path.as_str()] > 1) {
                prefix = free_label(&self.roots[root].label, |label| {
                    !labels.contains(label)
                        && paths(root).all(|path| !taken.contains(&join(label, path)))
                });
                taken.extend(paths(root).map(|path| join(&prefix, path)));
                labels.insert(prefix.clone());
            }
            let members = homes.iter().map(|&(_, position)| &self.roots[root].members[position]);
            parameters.extend(members.map(|(path, member)| (join(&prefix, path), member.clone())));
        }

        let names = parameters.iter().map(|(name, parameter)| (&self.used[parameter].0, name));
        let names: FxHashMap<_, _> = names.collect();
        let rename = |op: &mut Op| {
            if let Op::Weight { name, .. } = op
                && let Some(settled) = names.get(name)
            {
                *name = settled.as_str().into();
            }
        };
        Ok((graph.map_functions(|function| renamed(function, &rename))?, parameters))
    }
}
