//! The graph level: pure SSA on tensors.
//!
//! Each node gives one value and comes after its operands. A graph is made only by a [`Builder`],
//! which infers every type and turns what it cannot prove about sizes into guards. So a graph that
//! exists is well typed, and a call that passes its guards indexes nothing out of bounds.

mod attention;
mod blocks;
mod builder;
mod composite;
mod control;
mod extras;
mod infer;
mod lineage;
mod op;
mod random;
mod select;
mod shared;
mod source;
mod specialize;
mod sugar;
mod verify;

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use cranelift_entity::{EntityRef, SecondaryMap, entity_impl};

pub use self::blocks::{BlockMatrix, BlockSpec};
pub use self::builder::Builder;
pub use self::composite::Composite;
pub use self::control::Control;
pub use self::extras::{Binary, Extras, Numerics, Precompiled, Record};
pub use self::lineage::Lineage;
pub use self::op::{ConvSpec, Lookup, Op, Span, WindowSpec};
use self::shared::Shared;
pub use self::source::{Change, Declared, Given, Key, Scope, Source};
use crate::{DType, Guard, Origin, Port, Scalar, Size, Tensor, TensorType};

/// A node, and the tensor that it gives.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "%");

/// An operation applied to values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Node {
    /// What it does.
    pub op: Op,
    /// Its operands.
    pub inputs: Vec<Value>,
    /// The type of its result.
    pub ty: TensorType,
    /// The source nodes that it stands for.
    pub origin: Origin,
}

/// An input of a graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Input {
    /// Its name.
    pub name: String,
    /// Its [`Op::Input`] node.
    pub value: Value,
    /// What it is when a call leaves it out.
    pub default: Option<Tensor>,
    /// Where the default came from.
    #[doc(hidden)]
    pub lineage: Lineage,
}

/// An output of a graph.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// Its name, which no other output has.
    pub name: String,
    /// Its value, which may be any node and may be shared with other outputs.
    pub value: Value,
}

/// A function from tensors to tensors.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Shared<Node>,
    inputs: Shared<Input>,
    outputs: Shared<Output>,
    guards: Vec<Guard>,
    inherited: Vec<Arc<str>>,
    functions: Arc<BTreeMap<Arc<str>, Graph>>,
    declared: Option<Arc<Declared>>,
    source: Option<Arc<dyn Source>>,
    extras: Option<Arc<Extras>>,
}

impl Graph {
    /// The nodes, each after its operands.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(position, node)| (Value::new(position), node))
    }

    /// The inputs.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The outputs, of which a [deferred](Graph::is_deferred) graph has only the ports.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// What each call must meet, in the order to check it.
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    /// The name and type of each input.
    pub fn input_ports(&self) -> Vec<Port> {
        let optional = self.declared.as_ref().map_or(&[][..], |declared| &declared.optional);
        let port = |Input { name, value, default, .. }: &Input| Port {
            optional: default.is_some() || optional.contains(name),
            ..Port::new(name, self[*value].ty.clone())
        };
        self.inputs.iter().map(port).collect()
    }

    /// The name and type of each output.
    pub fn output_ports(&self) -> Vec<Port> {
        if let Some(declared) = &self.declared {
            return declared.outputs.clone();
        }
        self.outputs.iter().map(|out| Port::new(&out.name, self[out.value].ty.clone())).collect()
    }

    /// The named weights, those of functions included, in order of first appearance. They view
    /// the model's file, unless the graph owns them.
    pub fn weights(&self) -> crate::Result<Vec<(Arc<str>, Tensor)>> {
        crate::pager::current().check(self).map(|()| self.weight_views())
    }

    /// As [`Graph::weights`], for a caller that itself checks whether their files have changed.
    #[doc(hidden)]
    pub fn weight_views(&self) -> Vec<(Arc<str>, Tensor)> {
        let mut seen = rustc_hash::FxHashSet::default();
        let nodes = [self].into_iter().chain(self.functions.values()).flat_map(Self::nodes);
        let weights = nodes.filter_map(|(_, node)| match &node.op {
            Op::Weight { name, tensor: x, .. } if seen.insert(name) => {
                Some((name.clone(), x.clone()))
            }
            _ => None,
        });
        weights.collect()
    }

    /// The same graph with one value as its only output.
    #[doc(hidden)]
    pub fn with_output(&self, value: Value) -> Self {
        let outputs = vec![Output { name: value.to_string(), value }].into();
        Self { outputs, source: None, ..self.clone() }
    }

    /// The same graph, with what else its file held. A graph that is built from it has none of that.
    #[doc(hidden)]
    #[must_use]
    pub fn with_extras(self, extras: Extras) -> Self {
        Self { extras: Some(Arc::new(extras)), ..self }
    }

    /// What [`Graph::with_extras`] was given.
    #[doc(hidden)]
    pub fn extras(&self) -> Option<&Extras> {
        self.extras.as_deref()
    }

    /// A value's shape.
    pub fn shape(&self, value: Value) -> &[Size] {
        &self[value].ty.shape
    }

    /// A value's element type.
    pub fn dtype(&self, value: Value) -> DType {
        self[value].ty.dtype
    }

    /// The one element that fills a value, if it is a view of a one-element constant.
    pub fn splat(&self, mut value: Value) -> Option<Scalar> {
        loop {
            match &self[value].op {
                Op::Constant(tensor) if tensor.len() == 1 => return tensor.scalars().next(),
                op if op.is_view() => value = self[value].inputs[0],
                _ => return None,
            }
        }
    }

    /// Whether an output or a barrier depends on each value.
    #[doc(hidden)]
    pub fn live(&self) -> SecondaryMap<Value, bool> {
        let mut live = SecondaryMap::with_capacity(self.nodes.len());
        self.outputs.iter().for_each(|output| live[output.value] = true);
        for (value, node) in self.nodes().rev() {
            live[value] |= node.op.is_barrier();
            if live[value] {
                node.inputs.iter().for_each(|&input| live[input] = true);
            }
        }
        live
    }
}

impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.index()]
    }
}
