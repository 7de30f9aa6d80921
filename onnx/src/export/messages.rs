//! ONNX's messages for graphs, nodes and types. The numbers are those of the fields in `onnx.proto`.

use tenfuse_ir::Size;

use super::layout::Layout;
use super::net::{Attribute, Net, Port};
use super::stored::Stored;
use super::wire::{Message, entry, message};
use crate::lineage::{FOLDED_FROM, KIND};
use crate::{proto, tensor};

/// A `GraphProto`, without initializers.
pub(super) fn graph(net: &Net, layout: &Layout, block: usize) -> Message {
    let nodes = layout.orders[block].iter().map(|&position| {
        let node = &net.nodes[position];
        let attributes = node.call.attributes.iter();
        message()
            .each(1, node.call.inputs.iter().map(|&id| layout.name(net, id)))
            .each(2, node.outputs.iter().map(|&id| layout.name(net, id)))
            .with(3, &layout.node_names[&position])
            .with(4, node.call.op)
            .each(5, attributes.map(|(name, value)| attribute(net, layout, name, value)))
    });
    // ONNX has one set of dimension names, while each function here has its own.
    let port = |Port { id, shape, .. }: &Port| {
        value_info(layout.name(net, *id), tensor::code(id.dtype), shape, block == 0)
    };
    message()
        .each(1, nodes)
        .with(2, if block == 0 { "main".into() } else { format!("block{block}") })
        .each(11, net.blocks[block].inputs.iter().map(port))
        .each(12, net.blocks[block].outputs.iter().map(port))
}

fn attribute(net: &Net, layout: &Layout, name: &str, value: &Attribute) -> Message {
    let named = message().with(1, name);
    let (kind, message) = match value {
        Attribute::Float(value) => (proto::Attribute::FLOAT, named.float(2, value.0 as f32)),
        Attribute::Int(value) => (proto::Attribute::INT, named.int(3, *value)),
        Attribute::Text(value) => (proto::Attribute::STRING, named.with(4, value)),
        Attribute::Tensor(value) => {
            let value =
                described(value.shape(), tensor::code(value.dtype())).with(9, value.bytes());
            (proto::Attribute::TENSOR, named.with(5, value))
        }
        Attribute::Block(block) => {
            (proto::Attribute::GRAPH, named.with(6, graph(net, layout, *block)))
        }
        Attribute::Ints(values) => (proto::Attribute::INTS, named.ints(8, values.iter().copied())),
    };
    message.int(20, kind.into())
}

/// A `TensorProto`, without a name or elements.
pub(super) fn described(shape: &[usize], code: i64) -> Message {
    message().ints(1, shape.iter().map(|&size| size as i64)).int(2, code)
}

fn value_info(name: &str, code: i64, shape: &[Size], names_sizes: bool) -> Message {
    let dimensions = shape.iter().map(|size| match (size.as_const(), size.as_symbol()) {
        (Some(size), _) => message().int(1, size),
        _ if !names_sizes => message(),
        (_, Some(symbol)) => message().with(2, &**symbol),
        _ => message().with(2, size.to_string()),
    });
    let ty = message().int(1, code).with(2, message().each(1, dimensions));
    message().with(1, name).with(2, message().with(1, ty))
}

/// The `ValueInfoProto` that records an initializer's lineage, as PyTorch's exporter does.
pub(super) fn lineage(name: &str, stored: &Stored) -> Option<Message> {
    let record = match &*stored.lineage.folded_from {
        _ if stored.lineage.buffer => entry(KIND, "BUFFER"),
        [] => return None,
        names => entry(FOLDED_FROM, &format!("{names:?}")),
    };
    let shape = Vec::from_iter(stored.shape().iter().copied().map(Size::from));
    Some(value_info(name, stored.code(), &shape, false).with(4, record))
}
