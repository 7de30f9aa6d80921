//! Adding rows up.

use std::cmp::Reverse;
use std::str::FromStr;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Error, Result, Source, bail};

use super::{Profile, Row, RowKind};

/// The operators that only name or view a tensor, as ONNX or text IR spells them in any case.
const PASSIVE: &str = "broadcast constant expand flatten identity initializer input output permute \
    reshape slice split squeeze transpose unsqueeze weight";

/// What the rows that are added up have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupBy {
    /// The kind of kernel, such as `matmul`, `reduction` or `elementwise`.
    Kind,
    /// The model's operators. A fused kernel counts under all of its own together: `Conv+Relu`.
    Operator,
    /// The innermost module that holds all of a kernel's nodes, going by their names.
    Module,
}

impl FromStr for GroupBy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "kind" => Self::Kind,
            "operator" => Self::Operator,
            "module" => Self::Module,
            _ => bail!(Input, "cannot group by '{name}'; choose kind, operator or module"),
        })
    }
}

impl Profile {
    /// The same call with a row for each group on each device, slowest first. Steps that are no
    /// kernels are added up by their kind. A group lists no shapes.
    #[must_use]
    pub fn group_by(&self, by: GroupBy) -> Self {
        let (mut groups, mut positions) = (Vec::<Row>::new(), FxHashMap::default());
        let mut group_of = Vec::new();
        for row in &self.rows {
            let key = (group_name(row, by), row.kind.name(), &row.device);
            let (name, fresh) = (key.0.clone(), groups.len());
            let position = *positions.entry(key).or_insert(fresh);
            match groups.get_mut(position) {
                Some(group) => group.add(row),
                None => groups.push(Row { name, shapes: Vec::new(), ..row.clone() }),
            }
            group_of.push(position);
        }
        for group in &mut groups {
            let mut seen = FxHashSet::default();
            group.nodes.retain(|node| seen.insert(node.clone()));
        }
        let mut order: Vec<usize> = (0..groups.len()).collect();
        order.sort_by_key(|&group| Reverse(groups[group].total));
        let mut rank = vec![0; order.len()];
        order.iter().enumerate().for_each(|(position, &group)| rank[group] = position);
        groups.sort_by_key(|group| Reverse(group.total));
        let events = self.timeline.iter();
        let timeline =
            events.map(|&(row, start, time)| (rank[group_of[row]], start, time)).collect();
        let (counters, device) = (self.counters.clone(), self.device.clone());
        Self { rows: groups, timeline, counters, device, ..*self }.marked()
    }
}

impl Row {
    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.total += other.total;
        self.flops = self.flops.saturating_add(other.flops);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.nodes.extend_from_slice(&other.nodes);
        self.counters.iter_mut().zip(&other.counters).for_each(|(total, rise)| *total += rise);
    }
}

fn group_name(row: &Row, by: GroupBy) -> String {
    let is_active =
        |node: &&Source| !PASSIVE.split(' ').any(|op| op.eq_ignore_ascii_case(&node.op));
    let mut nodes: Vec<&Source> = row.origin.sources().iter().filter(is_active).collect();
    if nodes.is_empty() {
        nodes.extend(row.origin.sources());
    }
    match by {
        _ if row.kind != RowKind::Kernel => row.kind.name().into(),
        GroupBy::Operator if !nodes.is_empty() => {
            let mut seen = FxHashSet::default();
            let operators = nodes.iter().map(|node| &*node.op).filter(|&op| seen.insert(op));
            operators.collect::<Vec<_>>().join("+")
        }
        GroupBy::Kind | GroupBy::Operator => row.class.into(),
        GroupBy::Module => {
            let modules = nodes.iter().filter_map(|node| module(&node.name));
            modules.reduce(enclosing).filter(|path| !path.is_empty()).unwrap_or("(model)").into()
        }
    }
}

/// What separates the parts of a path. In one with slashes, a dot is part of a name: `/layer.0/Add`.
fn separator(path: &str) -> char {
    if path.contains('/') { '/' } else { '.' }
}

/// The module of a node. A traced one is named `path@file:line`, or `file:line` outside any module.
fn module(node: &str) -> Option<&str> {
    match node.rsplit_once(':') {
        Some((site, line)) if !site.contains('/') && line.parse::<u32>().is_ok() => {
            site.split_once('@').map(|(path, _)| path)
        }
        _ => parent(node),
    }
}

fn parent(path: &str) -> Option<&str> {
    path.rsplit_once(separator(path)).map(|(parent, _)| parent)
}

/// The longest path that both start with.
fn enclosing<'a>(one: &'a str, other: &'a str) -> &'a str {
    let holds = |path: &&str| {
        other
            .strip_prefix(path)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(separator(other)))
    };
    std::iter::successors(Some(one), |path| parent(path)).find(holds).unwrap_or("")
}
