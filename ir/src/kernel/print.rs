//! The listing of a kernel.

use std::fmt;

use super::{Access, Anchor, Expr, Kernel, Operand, Reg, StoreMode};
use crate::list;

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offset = if self.offset == 0 { String::new() } else { format!(" + {}", self.offset) };
        write!(f, "b{}{offset} by [{}]", self.buffer, list(&self.strides))
    }
}

impl fmt::Display for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.name(), list(self.operands()))?;
        match self {
            Self::MatMul(matmul) => write!(f, " depth={}", matmul.depth),
            Self::Conv(conv) => write!(
                f,
                " image={:?} channels={} window={:?} padding={:?} strides={:?} dilations={:?} \
                 groups={}",
                conv.image,
                conv.channels,
                conv.window,
                conv.padding,
                conv.strides,
                conv.dilations,
                conv.groups
            ),
            Self::Attention(attention) => attributes(f, attention),
            Self::AttentionGradient(it) => {
                write!(f, " queries={} width={}", it.queries, it.width)?;
                attributes(f, &it.forward)
            }
            Self::Scan(scan) => write!(f, " op={}", scan.op),
            Self::Sort(sort) => write!(f, " length={} descending={}", sort.length, sort.descending),
        }
    }
}

fn attributes(f: &mut fmt::Formatter<'_>, attention: &super::Attention) -> fmt::Result {
    let super::Attention { keys, depth, scale, zero_nan, .. } = attention;
    write!(f, " keys={keys} depth={depth} scale={scale} zero_nan={zero_nan}")
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let condition = |when: &Option<Reg>| when.map(|r| format!(" when {r}")).unwrap_or_default();
        match self {
            Self::Const(value) => write!(f, "{value}"),
            Self::Index(index) => write!(f, "index {index}"),
            Self::Within { index, extent } => write!(f, "0 <= {index} < {extent}"),
            Self::Load { buffer, index, when } => {
                write!(f, "b{buffer}[{index}]{}", condition(when))
            }
            Self::Check { index, extent, when } => {
                write!(f, "check {index} < {extent}{}", condition(when))
            }
            Self::Unary(op, a) => write!(f, "{op} {a}"),
            Self::Binary(op, a, b) => write!(f, "{op} {a}, {b}"),
            Self::Compare(op, a, b) => write!(f, "{op} {a}, {b}"),
            Self::Select(a, b, c) => write!(f, "select {a}, {b}, {c}"),
            Self::Cast(a) => write!(f, "cast {a}"),
            Self::Narrow(dtype, a) => write!(f, "narrow {dtype} {a}"),
            Self::Reduce(op, a) => write!(f, "reduce {op} {a}"),
            Self::Anchor => f.write_str("anchor"),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffers = self.buffers.iter().enumerate().map(|(index, buffer)| {
            let access = match buffer.access {
                Access::Read => "",
                Access::Write => "out ",
                Access::Packed => "packed ",
            };
            format!("b{index}: {access}{}", buffer.dtype)
        });
        writeln!(f, "({}) {{", list(buffers.chain((0..self.params).map(|p| format!("p{p}")))))?;
        for (index, axis) in self.axes.iter().enumerate() {
            let kind = if axis.reduced { "reduce" } else { "for" };
            writeln!(f, "  {kind} i{index} < {}", axis.extent)?;
        }
        if let Some(anchor) = &self.anchor {
            writeln!(f, "  {anchor}")?;
        }
        for choice in &self.choices {
            let sizes = list(choice.sizes.iter().map(|(at, size)| format!("p{at} = {size}")));
            let near = if sizes.is_empty() { "" } else { " near " };
            let candidate = choice.candidate.as_deref().unwrap_or("default");
            writeln!(f, "  tuned {candidate}{near}{sizes}")?;
        }
        for (reg, inst) in self.body.iter() {
            writeln!(f, "  {reg}: {} = {}", inst.dtype, inst.expr)?;
        }
        for store in &self.stores {
            let assign = match store.mode {
                StoreMode::Unique => "=".into(),
                StoreMode::Replace => "scatter=".into(),
                StoreMode::Combine(op) => format!("{op}="),
            };
            writeln!(f, "  b{}[{}] {assign} {}", store.buffer, store.index, store.value)?;
        }
        f.write_str("}")
    }
}
