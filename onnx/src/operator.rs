//! What a node and its operator are called.

use std::borrow::Cow;

use tenfuse_ir::Origin;

use crate::proto;

pub(crate) fn origin(node: &proto::Node) -> Origin {
    let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
    Origin::new(name.unwrap_or(&node.name), &node.op_type)
}

pub(crate) fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// The name of a node's operator, after its domain unless that is the standard one.
pub(crate) fn operator(node: &proto::Node) -> Cow<'_, str> {
    match is_standard(&node.domain) {
        true => node.op_type.as_str().into(),
        false => format!("{}.{}", node.domain, node.op_type).into(),
    }
}

/// The version of the standard operators among these sets: the highest, if there are several.
pub(crate) fn opset(sets: &[proto::OperatorSet]) -> Option<i64> {
    sets.iter().filter(|set| is_standard(&set.domain)).map(|set| set.version).max()
}

/// Whether this is an operator with subgraphs.
pub(crate) fn is_control(operator: &str) -> bool {
    matches!(operator, "If" | "Loop" | "Scan" | "SequenceMap")
}
