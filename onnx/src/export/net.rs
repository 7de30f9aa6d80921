//! ONNX nodes that have no names and no order yet.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Lineage;
use tenfuse_ir::{DType, Origin, Real, Scalar, Size, Tensor};

use super::kernels::stand_in;
use super::stored::Stored;
use crate::tensor;

/// A constant of more bytes than this is an initializer, so that it can be external data.
pub(super) const SMALL: usize = 1024;

/// An ONNX value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Id {
    pub index: usize,
    pub dtype: DType,
}

impl Id {
    /// An optional operand that is left out.
    pub const ABSENT: Self = Self { index: 0, dtype: DType::Bool };
}

/// Where a value comes from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// It is an input of a graph, or is yet to be [settled](Sheet::settle).
    Argument,
    Same(Id),
    Node(usize),
    Stored(usize),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(Real),
    Text(&'static str),
    Tensor(Tensor),
    Block(usize),
}

impl Attribute {
    pub fn int(value: usize) -> Self {
        Self::Int(value as i64)
    }

    pub fn ints(values: &[usize]) -> Self {
        Self::Ints(values.iter().map(|&value| value as i64).collect())
    }
}

pub(super) type Attributes<'a> = &'a [(&'static str, Attribute)];

/// What a node computes. Nodes that agree in this are one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Call {
    pub block: usize,
    pub op: &'static str,
    pub inputs: Vec<Id>,
    pub attributes: Vec<(&'static str, Attribute)>,
}

pub(super) struct Node {
    pub call: Call,
    pub outputs: Vec<Id>,
    pub origin: Origin,
}

/// An input or output of a block. Only those of the main graph have names.
pub(super) struct Port {
    pub name: String,
    pub id: Id,
    pub shape: Vec<Size>,
}

/// The main graph, which comes first, or a subgraph.
#[derive(Default)]
pub(super) struct Block {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

#[derive(Default)]
pub(super) struct Net {
    pub sources: Vec<Source>,
    pub nodes: Vec<Node>,
    pub blocks: Vec<Block>,
    pub stored: Vec<Stored>,
    calls: FxHashMap<Call, usize>,
    initializers: FxHashMap<Stored, Id>,
}

impl Net {
    pub fn new() -> Self {
        Self { sources: vec![Source::Argument], ..Self::default() }
    }

    fn value(&mut self, source: Source, dtype: DType) -> Id {
        self.sources.push(source);
        Id { index: self.sources.len() - 1, dtype }
    }

    /// Adds a node, even if there is one like it.
    pub fn push(&mut self, call: Call, results: &[DType], origin: Origin) -> Vec<Id> {
        let source = Source::Node(self.nodes.len());
        let outputs = Vec::from_iter(results.iter().map(|&dtype| self.value(source, dtype)));
        self.nodes.push(Node { call, outputs: outputs.clone(), origin });
        outputs
    }

    /// The value that this one is another name for, or else itself.
    pub fn resolve(&self, mut id: Id) -> Id {
        while let Source::Same(other) = self.sources[id.index] {
            id = other;
        }
        id
    }
}

/// Adds nodes to one block. It takes `&self`, so that calls can nest.
#[derive(Clone)]
pub(super) struct Sheet<'a> {
    pub net: &'a RefCell<Net>,
    pub block: usize,
    /// What the next nodes stand for.
    pub origin: Origin,
}

impl<'a> Sheet<'a> {
    /// Starts a block.
    pub fn open(net: &'a RefCell<Net>) -> Self {
        let block = net.borrow().blocks.len();
        net.borrow_mut().blocks.push(Block::default());
        Self { net, block, origin: Origin::default() }
    }

    pub fn close(self, block: Block) -> Attribute {
        self.net.borrow_mut().blocks[self.block] = block;
        Attribute::Block(self.block)
    }

    /// An input, or a value that can be read before it is [settled](Self::settle).
    pub fn argument(&self, dtype: DType) -> Id {
        self.net.borrow_mut().value(Source::Argument, dtype)
    }

    pub fn settle(&self, awaited: Id, value: Id) {
        self.net.borrow_mut().sources[awaited.index] = Source::Same(value);
    }

    /// A node exactly as it is given, with results of these types.
    pub fn node(
        &self,
        op: &'static str,
        inputs: &[Id],
        attributes: Attributes<'_>,
        results: &[DType],
    ) -> Vec<Id> {
        let mut net = self.net.borrow_mut();
        let (inputs, attributes) = (inputs.to_vec(), attributes.to_vec());
        let call = Call { block: self.block, op, inputs, attributes };
        if let Some(&known) = net.calls.get(&call) {
            return net.nodes[known].outputs.clone();
        }
        let position = net.nodes.len();
        net.calls.insert(call.clone(), position);
        net.push(call, results, self.origin.clone())
    }

    /// An operator with one result. If it lacks its operands' type, it works in a wider one.
    pub fn op_with(&self, op: &'static str, inputs: &[Id], attributes: Attributes<'_>) -> Id {
        let first = usize::from(op == "Where");
        let dtype = inputs[first].dtype;
        let wide = stand_in(op, dtype);
        let inputs = Vec::from_iter(inputs.iter().enumerate().map(|(position, &x)| {
            if position >= first && x.dtype == dtype { self.cast(x, wide) } else { x }
        }));
        if matches!(op, "Equal" | "Less" | "LessOrEqual" | "IsNaN") {
            return self.node(op, &inputs, attributes, &[DType::Bool])[0];
        }
        self.cast(self.node(op, &inputs, attributes, &[wide])[0], dtype)
    }

    pub fn op(&self, op: &'static str, inputs: &[Id]) -> Id {
        self.op_with(op, inputs, &[])
    }

    /// An operator of a value and a number.
    pub fn by(&self, op: &'static str, x: Id, number: f64) -> Id {
        self.op(op, &[x, self.number(x, number)])
    }

    /// ONNX's cast, which leaves undefined what a float beyond an integer type becomes.
    pub fn cast(&self, x: Id, dtype: DType) -> Id {
        if x.dtype == dtype {
            return x;
        }
        self.node("Cast", &[x], &[("to", Attribute::Int(tensor::code(dtype)))], &[dtype])[0]
    }

    pub fn constant(&self, tensor: &Tensor) -> Id {
        if tensor.bytes().len() > SMALL {
            return self.weight("constant", tensor, &Lineage::new(true, [""; 0]));
        }
        self.node(
            "Constant",
            &[],
            &[("value", Attribute::Tensor(tensor.clone()))],
            &[tensor.dtype()],
        )[0]
    }

    pub fn scalar(&self, value: Scalar) -> Id {
        self.constant(&value.into())
    }

    /// A rank-0 constant of the type that `like` has.
    pub fn number(&self, like: Id, value: f64) -> Id {
        self.scalar(Scalar::from_f64(like.dtype, value))
    }

    pub fn ints(&self, values: impl IntoIterator<Item = i64>) -> Id {
        let values = Vec::from_iter(values);
        self.constant(&Tensor::new(&[values.len()], values).expect("a vector has its own length"))
    }

    pub fn axes(&self, axes: &[usize]) -> Id {
        self.ints(axes.iter().map(|&axis| axis as i64))
    }

    pub fn weight(&self, name: &str, tensor: &Tensor, lineage: &Lineage) -> Id {
        let (name, tensor, lineage) = (Arc::from(name), tensor.clone(), lineage.clone());
        self.store(Stored { name, tensor, lineage, recoding: None })
    }

    pub fn store(&self, stored: Stored) -> Id {
        let mut net = self.net.borrow_mut();
        if let Some(&known) = net.initializers.get(&stored) {
            return known;
        }
        let source = Source::Stored(net.stored.len());
        let id = net.value(source, stored.tensor.dtype());
        net.stored.push(stored.clone());
        net.initializers.insert(stored, id);
        id
    }
}
