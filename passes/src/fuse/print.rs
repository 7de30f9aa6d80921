//! Showing a plan: as a listing, and as a Graphviz graph.

use std::fmt::{self, Write};

use cranelift_entity::EntityRef;
use tenfuse_ir::{Value, list};

use super::{Kind, Plan, Refusal, is_given};

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherElements => "it also reads other elements of that group's results",
            Self::Order => "it needs a later group, and that one cannot wait",
            Self::OtherRows => "it does not reduce the rows of that group",
            Self::Full => "that group is full",
            Self::SplitsColumns => "it would divide the column index in an epilogue",
            Self::Recomputes => "each stage would repeat a costly function",
            Self::Serial => "a single row would serialise that group",
        })
    }
}

impl Plan<'_> {
    fn label(&self, value: Value) -> String {
        let node = &self.graph[value];
        format!("{value}: {} = {} {}", node.ty, node.op.name(), list(&node.inputs))
    }

    /// The graph in Graphviz's language, with a box round each group.
    pub fn to_dot(&self) -> String {
        let quoted =
            |text: String| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ");
        let mut dot = String::from("digraph {\n  node [shape=box];\n");
        for (value, node) in self.graph.nodes() {
            let label = quoted(format!("{} {}", node.op.name(), node.ty));
            let style = if is_given(&node.op) { "rounded" } else { "solid" };
            let tooltip = quoted(node.origin.to_string());
            let id = value.index();
            let _ =
                writeln!(dot, "  n{id} [label=\"{label}\" tooltip=\"{tooltip}\" style={style}];");
            for input in &node.inputs {
                let _ = writeln!(dot, "  n{} -> n{id};", input.index());
            }
        }
        for (id, group) in &self.groups {
            let members: String =
                group.members.iter().map(|(m, _)| format!(" n{};", m.index())).collect();
            let _ = writeln!(dot, "  subgraph cluster_{id} {{ label=\"{id}\";{members} }}");
        }
        dot + "}\n"
    }
}

impl fmt::Display for Plan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for id in self.schedule() {
            let group = &self.groups[id];
            let kind = match group.kind {
                Kind::Pointwise => "pointwise",
                Kind::Reduction => "reduction",
                Kind::Epilogue => "contraction",
                Kind::Alone => "alone",
            };
            let axes = group.axes.iter().map(|axis| {
                format!("{}{}", if axis.reduced { "reduce " } else { "" }, axis.extent)
            });
            writeln!(f, "{id}: {kind} over [{}]", list(axes))?;
            let mut shown = Vec::new();
            let mut pending: Vec<Value> = group.members.iter().map(|(member, _)| *member).collect();
            while let Some(value) = pending.pop() {
                let inside = self.home[value].expand().is_none_or(|home| home == id);
                if inside && !is_given(&self.graph[value].op) && !shown.contains(&value) {
                    shown.push(value);
                    pending.extend(&self.graph[value].inputs);
                }
            }
            shown.retain(|&value| !self.graph[value].op.is_view());
            shown.sort_unstable();
            for value in shown {
                let note = match self.home[value].is_some() {
                    true if self.stored[value] => "  # stored",
                    true => "",
                    false => "  # inlined",
                };
                writeln!(f, "  {}{note}", self.label(value).trim_end())?;
                for (_, other, refusal) in self.refusals.iter().filter(|entry| entry.0 == value) {
                    writeln!(f, "    # not in {other}: {refusal}")?;
                }
            }
        }
        Ok(())
    }
}
