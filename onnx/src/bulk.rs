//! How many nodes a part of a model counts as, each time that it is imported.
//!
//! Names and lists are copied for each use of a function or a subgraph, so long ones count too.
//! Raw and external data is shared.

use tenfuse_ir::Value;

use crate::item::{Item, Sequence};
use crate::proto::{Attribute, Function, Graph, Node, Tensor, ValueInfo};

/// This many entries of lists or bytes of names count as a node.
const ENTRIES: usize = 256;

fn names<'a>(names: impl IntoIterator<Item = &'a String>) -> usize {
    names.into_iter().map(|name| 1 + name.len()).sum()
}

fn values(values: &[ValueInfo]) -> usize {
    names(values.iter().map(|value| &value.name))
}

/// Attributes are looked up by going through them all.
fn searches(attributes: usize) -> usize {
    attributes.min(1 << 20).pow(2)
}

impl Item {
    /// Beyond the node that gives it. Each step in building a sequence keeps a list of its own.
    pub(crate) fn bulk(&self) -> usize {
        match self {
            Self::Sequence(Sequence::Listed(_, values)) => {
                values.len() * size_of::<Value>() / ENTRIES
            }
            Self::Optional(_, Some(inner)) => inner.bulk(),
            _ => 0,
        }
    }
}

impl Tensor {
    fn entries(&self) -> usize {
        let integers = self.int32_data.len() + self.int64_data.len() + self.uint64_data.len();
        self.name.len() + self.float_data.len() + self.double_data.len() + integers
    }
}

impl Attribute {
    fn entries(&self) -> usize {
        let tensor = self.tensors().map(Tensor::entries).sum::<usize>();
        1 + self.s.len() + self.floats.len() + self.ints.len() + self.strings.len() + tensor
    }
}

impl Node {
    /// Without its subgraphs.
    pub(crate) fn bulk(&self) -> usize {
        let named = names([&self.name].into_iter().chain(&self.input).chain(&self.output));
        let listed = self.attribute.iter().map(Attribute::entries).sum::<usize>();
        1 + (named + listed + searches(self.attribute.len())) / ENTRIES
    }
}

impl Function {
    /// Without its nodes.
    pub(crate) fn bulk(&self) -> usize {
        let named = names(self.input.iter().chain(&self.output).chain(&self.attribute));
        1 + (named + searches(self.attribute.len() + self.attribute_proto.len())) / ENTRIES
    }
}

impl Graph {
    /// Without its nodes.
    pub(crate) fn bulk(&self) -> usize {
        let listed = self.stored().map(Tensor::entries).sum::<usize>();
        let entries = listed + values(&self.input) + values(&self.output);
        1 + self.stored().count() + entries / ENTRIES
    }
}
