//! Writing one function: which of its values are wanted, and who writes each.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenfuse_ir::{Builder, DType, Graph, Op, Result, Scalar, Size, Value, bail, limits};

use super::net::{Id, Sheet};

/// Something that a node reads.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Want {
    Full(Value),
    /// An elementwise value in its [compact shape](Scope::compact_shape).
    Compact(Value),
    /// A symbol's value, as an i64 vector of one element.
    Symbol(Arc<str>),
}

pub(super) struct Scope<'a> {
    /// The graph that has the functions.
    pub root: &'a Graph,
    function: &'a Graph,
    /// The function, and after it the nodes that spell what ONNX lacks.
    pub b: Builder,
    pub n: Sheet<'a>,
    /// The functions that this one runs within, and itself.
    pub callers: Vec<Arc<str>>,
    pub binders: FxHashMap<&'a Arc<str>, Option<Value>>,
    /// The results of the control nodes so far.
    pub results: FxHashMap<Value, Vec<Id>>,
    /// Values of one element that an operator gives with rank 0.
    pub singles: FxHashMap<Value, Id>,
    readers: FxHashMap<Value, usize>,
    wanted: RefCell<FxHashMap<Want, Id>>,
    pending: RefCell<Vec<(Want, Id)>>,
    compact_shapes: RefCell<Vec<Vec<Size>>>,
}

impl<'a> Scope<'a> {
    pub fn new(root: &'a Graph, function: &'a Graph, n: Sheet<'a>, callers: Vec<Arc<str>>) -> Self {
        let (live, mut readers) = (function.live(), FxHashMap::default());
        let operands =
            function.nodes().filter(|&(value, _)| live[value]).flat_map(|(_, x)| &x.inputs);
        for &value in operands.chain(function.outputs().iter().map(|output| &output.value)) {
            *readers.entry(value).or_default() += 1;
        }
        let (b, binders) = (Builder::from(function.clone()), function.binders());
        let (results, singles, wanted, pending, compact_shapes) = Default::default();
        Self {
            root,
            function,
            b,
            n,
            callers,
            binders,
            results,
            singles,
            readers,
            wanted,
            pending,
            compact_shapes,
        }
    }

    /// Writes the function, given its inputs and the sizes that it inherits, and gives its outputs.
    pub fn write(mut self, arguments: &[Id], inherited: &[Id]) -> Result<Vec<Id>> {
        let function = self.function;
        for (symbol, &id) in function.inherited().iter().zip(inherited) {
            self.give(Want::Symbol(symbol.clone()), id);
        }
        for (input, &id) in function.inputs().iter().zip(arguments) {
            self.adopt(input.value, id);
        }
        for (value, _) in function.nodes() {
            self.dynamic_quantization(value);
        }
        let outputs = function.outputs().iter().map(|output| self.full(output.value)).collect();
        while let Some((want, awaited)) = self.pending.get_mut().pop() {
            let id = match want {
                Want::Full(value) => self.at(value, Self::value),
                Want::Compact(value) => self.at(value, Self::elementwise),
                Want::Symbol(symbol) => self.symbol(&symbol),
            };
            self.n.settle(awaited, id?);
        }
        Ok(outputs)
    }

    /// Does something on behalf of a node.
    pub fn at<T>(
        &mut self,
        value: Value,
        work: impl FnOnce(&mut Self, Value) -> Result<T>,
    ) -> Result<T> {
        let node = &self.b[value];
        let author = if let Op::Result(_) = node.op { &self.b[node.inputs[0]] } else { node };
        let origin = author.origin.clone();
        let outer = std::mem::replace(&mut self.n.origin, origin.clone());
        self.b.set_origin(origin.clone());
        let count = self.n.net.borrow().nodes.len();
        let result = limits::check_nodes(count).and_then(|()| work(self, value));
        self.b.set_origin(outer.clone());
        self.n.origin = outer;
        result.map_err(|error| error.at(&origin))
    }

    /// Says what something is, unless that is known.
    pub fn give(&self, want: Want, id: Id) {
        self.wanted.borrow_mut().entry(want).or_insert(id);
    }

    /// Says what an input is, which gives its symbols their values.
    pub fn adopt(&self, input: Value, id: Id) {
        self.give(Want::Full(input), id);
        for (axis, size) in self.b.shape(input).iter().enumerate() {
            if let Some(symbol) = size.as_symbol() {
                self.give(Want::Symbol(symbol.clone()), self.dimension(id, axis));
            }
        }
    }

    /// Asks for something, which is written later. A queue keeps a deep graph off the stack.
    pub fn want(&self, want: Want, dtype: DType) -> Id {
        *self.wanted.borrow_mut().entry(want).or_insert_with_key(|want| {
            let id = self.n.argument(dtype);
            self.pending.borrow_mut().push((want.clone(), id));
            id
        })
    }

    pub fn full(&self, value: Value) -> Id {
        self.want(Want::Full(value), self.b.dtype(value))
    }

    /// Something that broadcasts to the value.
    pub fn compact(&self, value: Value) -> Id {
        let value = self.beneath_broadcasts(value);
        if self.compact_shape(value) == self.b.shape(value) {
            return self.full(value);
        }
        self.want(Want::Compact(value), self.b.dtype(value))
    }

    /// The shape that a value has if no broadcast on the way to it is made.
    pub fn compact_shape(&self, value: Value) -> Vec<Size> {
        let mut shapes = self.compact_shapes.borrow_mut();
        for value in (shapes.len() as u32..=value.as_u32()).map(Value::from_u32) {
            let (node, of) = (&self.b[value], |x: Value| &shapes[x.as_u32() as usize][..]);
            let shape = match &node.op {
                Op::Broadcast(_) => of(self.beneath_broadcasts(value)).to_vec(),
                op if op.is_elementwise() => {
                    joined(node.inputs.iter().map(|&x| of(x)), &node.ty.shape)
                }
                _ => node.ty.shape.clone(),
            };
            shapes.push(shape);
        }
        shapes[value.as_u32() as usize].clone()
    }

    /// Whether just one node reads a value, so that nothing is computed twice if that one absorbs it.
    pub fn is_read_once(&self, value: Value) -> bool {
        self.readers.get(&value).is_none_or(|&count| count == 1)
    }

    pub fn is_empty(&self, value: Value) -> bool {
        self.b.shape(value).contains(&Size::ZERO)
    }

    /// A value's shape, filled with one element.
    pub fn filled(&self, value: Value, fill: Scalar) -> Result<Id> {
        Ok(self.n.op("Expand", &[self.n.scalar(fill), self.sizes(self.b.shape(value))?]))
    }

    /// Writes what `spell` builds, in place of a node.
    pub fn spelled(&mut self, spell: impl FnOnce(&mut Builder) -> Result<Value>) -> Result<Id> {
        spell(&mut self.b).map(|value| self.full(value))
    }

    fn value(&mut self, value: Value) -> Result<Id> {
        let node = self.b[value].clone();
        let inputs = &node.inputs[..];
        match &node.op {
            Op::Constant(tensor) => Ok(self.n.constant(tensor)),
            Op::Weight { name, tensor, lineage, .. } => Ok(self.n.weight(name, tensor, lineage)),
            _ if self.is_empty(value) => self.filled(value, Scalar::from_int(node.ty.dtype, 0)),
            Op::Sizes(sizes) => self.sizes(sizes),
            Op::Iota(len) => self.iota(len),
            Op::Broadcast(_) => self.expand(value),
            op if op.is_elementwise() && self.compact_shape(value) != node.ty.shape => {
                self.expand(value)
            }
            op if op.is_elementwise() => match self.recognize(value)? {
                Some(id) => Ok(id),
                None => self.elementwise(value),
            },
            Op::Reshape(_) => self.reshape(value),
            Op::Permute(order) => Ok(self.permute(self.full(inputs[0]), order)),
            Op::Slice(spans) => self.slice(inputs[0], spans),
            Op::Window(spec) => self.windows(value, spec),
            Op::Recall => Ok(self.full(inputs[0])),
            Op::Pad(padding) => self.pad(value, padding),
            Op::Concat(axis) => Ok(self.concat(inputs, *axis)),
            Op::Gather(lookups) => self.gather(lookups, inputs[0], &inputs[1..]),
            Op::Scatter(lookups, op) => {
                self.scatter(lookups, *op, [inputs[0], inputs[1]], &inputs[2..])
            }
            Op::Reduce(op, axes) => self.reduce(value, *op, axes),
            Op::Scan(op, axis) => self.scan(inputs[0], *op, *axis),
            Op::Argsort { axis, descending } => {
                self.top(inputs[0], *axis, *descending, &node.ty.shape[*axis])
            }
            Op::Suppress => self.suppress(inputs),
            Op::Dot => self.dot(value),
            Op::Conv(spec) => self.conv(value, spec, None),
            Op::Composite(composite) => self.composite(value, composite),
            Op::Result(position) => self.result(inputs[0], *position),
            op => bail!(Unsupported, "ONNX cannot express this {}", op.name()),
        }
    }
}

/// The shape that these broadcast to. Each of them broadcasts to `whole`.
pub(super) fn joined<'s>(
    shapes: impl IntoIterator<Item = &'s [Size]>,
    whole: &[Size],
) -> Vec<Size> {
    let (mut sizes, mut rank) = (vec![Size::ONE; whole.len()], 0);
    for shape in shapes {
        rank = rank.max(shape.len());
        for ((size, own), whole) in
            sizes.iter_mut().rev().zip(shape.iter().rev()).zip(whole.iter().rev())
        {
            *size = if own == whole || size == whole { whole.clone() } else { size.broadcast(own) };
        }
    }
    sizes.split_off(whole.len() - rank)
}
