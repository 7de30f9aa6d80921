//! Showing the groups that fusion made: as a listing, and as a Graphviz graph.

use std::fmt::{self, Write};

use cranelift_entity::EntityRef;
use tenfuse_ir::{Value, list};

use super::{Fused, Fusion, Kind, Refusal, is_given};

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherElements => "it also reads other elements of that group's results",
            Self::Order => "it needs a later group, and that one cannot wait",
            Self::Barrier => "control flow or a measured size comes between",
            Self::OtherRows => "it does not reduce the rows of that group",
            Self::Full => "that group is full",
            Self::SplitsColumns => "it would divide the column index in an epilogue",
            Self::Recomputes => "each round would repeat a costly function",
            Self::Serial => "a single row would serialise that group",
        })
    }
}

impl Fusion<'_> {
    fn label(&self, value: Value) -> String {
        let node = &self.graph[value];
        format!("{value}: {} = {} {}", node.ty, node.op.name(), list(&node.inputs))
    }

    /// The statements for one function, whose nodes' names start with `prefix`.
    fn write_dot(&self, prefix: &str, dot: &mut String) -> fmt::Result {
        let id = |value: Value| format!("{prefix}n{}", value.index());
        for (value, node) in self.graph.nodes() {
            let label = quoted(&format!("{} {}", node.op.name(), node.ty));
            let style = if is_given(self.graph, value) { "rounded" } else { "solid" };
            let tooltip = quoted(&node.origin.to_string());
            writeln!(dot, "  {} [label={label} tooltip={tooltip} style={style}];", id(value))?;
            node.inputs.iter().try_for_each(|&x| writeln!(dot, "  {} -> {};", id(x), id(value)))?;
        }
        self.groups.iter().try_for_each(|(name, group)| {
            let members: String =
                group.members.iter().map(|(m, _)| format!(" {};", id(*m))).collect();
            writeln!(dot, "  subgraph cluster_{prefix}{name} {{ label=\"{name}\";{members} }}")
        })
    }
}

/// A string in which Graphviz finds no escape and no HTML entity.
fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
    format!("\"{}\"", escaped.replace(char::is_control, " "))
}

impl Fused<'_> {
    /// The graph in Graphviz's language, with a box round each group and each function.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph {\n  node [shape=box];\n");
        // Writing to a string cannot fail.
        let _ = self.main.write_dot("", &mut dot);
        for (position, (name, fusion)) in self.functions.iter().enumerate() {
            dot += &format!("  subgraph cluster_f{position} {{ label={};\n", quoted(name));
            let _ = fusion.write_dot(&format!("f{position}"), &mut dot);
            dot += "  }\n";
        }
        dot + "}\n"
    }
}

impl fmt::Display for Fused<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.main)?;
        self.functions
            .iter()
            .try_for_each(|(name, fusion)| write!(f, "\nfunction {name:?}\n{fusion}"))
    }
}

impl fmt::Display for Fusion<'_> {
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
                if inside && !is_given(self.graph, value) && !shown.contains(&value) {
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
                let mut refusals: Vec<_> = self.refusals.iter().filter(|r| r.0 == value).collect();
                refusals.dedup();
                for (_, other, refusal) in refusals {
                    writeln!(f, "    # not in {other}: {refusal}")?;
                }
            }
        }
        Ok(())
    }
}
