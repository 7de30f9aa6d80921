//! Graphs whose structure depends on a call, and fixing inputs to constants.
//!
//! Ranks and axes are static. Where a model takes one from its inputs, the front end gives a
//! *deferred* graph: it has inputs and declared outputs but no other node, and knows how to build the
//! rest from the values of its *keys*. What it builds may turn out to have further keys.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Builder, Graph, Op, Value};
use crate::{
    Atom, Bindings, Condition, DType, Guard, Port, Result, Scalar, Size, Tensor, TensorType, bail,
    ensure, error, list,
};

/// Something about a call that decides the structure of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    /// The elements of the input with this name.
    Input(String),
    /// An expression of the inputs' sizes. Its value is a rank-0 i64.
    Size(Size),
}

/// From the value of each key to a graph with the same inputs, which relies on those values.
type Build = dyn Fn(&[Tensor]) -> Result<Graph> + Send + Sync;

pub(super) struct Deferred {
    pub outputs: Vec<Port>,
    keys: Vec<Key>,
    pub build: Box<Build>,
}

impl fmt::Debug for Deferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deferred").field("keys", &self.keys).finish_non_exhaustive()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(name) => write!(f, "input '{name}'"),
            Self::Size(size) => write!(f, "the size {size}"),
        }
    }
}

/// Checked values for some of a graph's inputs, and the sizes that they imply.
pub struct Given<'a> {
    tensors: Vec<(&'a str, &'a Tensor)>,
    sizes: FxHashMap<Arc<str>, i64>,
}

impl<'a> Given<'a> {
    /// Checks named tensors against the ports of a graph.
    pub fn new(ports: &[Port], tensors: Vec<(&'a str, &'a Tensor)>) -> Result<Self> {
        let (mut own, mut sizes) = (Vec::<Port>::new(), FxHashMap::default());
        for &(name, tensor) in &tensors {
            let Some(port) = ports.iter().find(|port| port.name == name) else {
                let names = list(ports.iter().map(|port| format!("'{}'", port.name)));
                bail!(Input, "the model has no input '{name}'; it has [{names}]");
            };
            ensure!(!own.contains(port), Input, "input '{name}' is given twice");
            for (size, &value) in port.ty.shape.iter().zip(tensor.shape()) {
                sizes.extend(size.as_symbol().map(|symbol| (symbol.clone(), value as i64)));
            }
            own.push(port.clone());
        }
        let given = Self { tensors, sizes };
        // A size that other inputs decide cannot be checked yet.
        for (port, (_, tensor)) in own.iter_mut().zip(&given.tensors) {
            for (size, &value) in port.ty.shape.iter_mut().zip(tensor.shape()) {
                if given.size(size).as_const().is_none() {
                    *size = value.into();
                }
            }
        }
        let shapes = given.tensors.iter().map(|(_, tensor)| (tensor.dtype(), tensor.shape()));
        Bindings::default().bind(&own, shapes).map(|()| given)
    }

    /// The value of a key, if these inputs decide it.
    pub fn value(&self, key: &Key) -> Option<Tensor> {
        match key {
            Key::Input(name) => self.tensor(name).cloned(),
            Key::Size(size) => {
                Some(Scalar::from_int(DType::I64, self.size(size).as_const()?.into()).into())
            }
        }
    }

    fn tensor(&self, name: &str) -> Option<&'a Tensor> {
        self.tensors.iter().find(|(own, _)| *own == name).map(|&(_, tensor)| tensor)
    }

    fn size(&self, size: &Size) -> Size {
        size.substitute(&mut |atom| match atom {
            Atom::Symbol(name) => self.sizes.get(name).map(|&value| value.into()),
            _ => None,
        })
    }

    fn ty(&self, ty: &TensorType) -> TensorType {
        TensorType::new(ty.dtype, ty.shape.iter().map(|size| self.size(size)))
    }
}

impl Graph {
    /// Makes a graph of inputs alone into a deferred one. `build` takes the value of each key, and
    /// gives a graph with the same inputs.
    #[doc(hidden)]
    #[must_use]
    pub fn defer(
        self,
        outputs: Vec<Port>,
        keys: Vec<Key>,
        build: impl Fn(&[Tensor]) -> Result<Graph> + Send + Sync + 'static,
    ) -> Self {
        let deferred = Deferred { outputs, keys, build: Box::new(build) };
        Self { deferred: Some(Arc::new(deferred)), ..self }
    }

    /// What the graph's structure is known to wait for, which is nothing unless it is deferred.
    #[doc(hidden)]
    pub fn keys(&self) -> &[Key] {
        self.deferred.as_ref().map_or(&[], |deferred| &deferred.keys)
    }

    /// Whether the graph takes a rank or an axis from its inputs. Such a graph has no nodes yet,
    /// only its inputs and the outputs that the model declares. It can be compiled or specialised.
    pub fn is_deferred(&self) -> bool {
        self.deferred.is_some()
    }

    /// Refuses a deferred graph. Whatever reads the nodes of a user's graph starts with this.
    #[doc(hidden)]
    pub fn require_specialized(&self) -> Result<()> {
        let keys = list(self.keys());
        ensure!(
            !self.is_deferred(),
            Unsupported,
            "the model's ranks or axes depend on {keys}: specialise it to such inputs first"
        );
        Ok(())
    }

    /// Builds a deferred graph as far as `given` decides it, and lists the keys that it took. The
    /// result has the same inputs, but is right only for calls that give those keys the same values.
    #[doc(hidden)]
    pub fn settle(&self, given: &Given<'_>) -> Result<(Self, Vec<(Key, Tensor)>)> {
        let (mut graph, mut taken) = (self.clone(), Vec::new());
        while let Some(deferred) = graph.deferred.clone() {
            let values = deferred.keys.iter().map(|key| given.value(key));
            let Some(values) = values.collect::<Option<Vec<_>>>() else { break };
            // The new graph may keep these values, and the caller may only have lent their memory.
            let values: Vec<Tensor> = values.iter().map(Tensor::copied).collect::<Result<_>>()?;
            graph = (deferred.build)(&values)?;
            taken.extend(deferred.keys.iter().cloned().zip(values));
        }
        Ok((graph, taken))
    }

    /// The graph with these inputs replaced by copies of the tensors, and the symbols in their
    /// shapes by numbers. A deferred graph stays so until they cover all that it waits for.
    pub fn specialize(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Self> {
        let copies = inputs.iter().map(|(name, x)| Ok((name.as_ref().to_owned(), x.copied()?)));
        self.specialize_to(copies.collect::<Result<_>>()?)
    }

    fn specialize_to(&self, inputs: Arc<[(String, Tensor)]>) -> Result<Self> {
        let named = inputs.iter().map(|(name, tensor)| (name.as_str(), tensor));
        let given = Given::new(&self.input_ports(), named.collect())?;
        let (graph, _) = self.settle(&given)?;
        let fixed = graph.with_constants(&given)?;
        let Some(deferred) = graph.deferred else { return Ok(fixed) };
        let known: Vec<Option<Tensor>> = deferred.keys.iter().map(|key| given.value(key)).collect();
        let open = deferred.keys.iter().zip(&known).filter(|(_, value)| value.is_none());
        let open = open.map(|(key, _)| match key {
            Key::Size(size) => Key::Size(given.size(size)),
            input => input.clone(),
        });
        let outputs = deferred.outputs.iter().map(|port| Port::new(&port.name, given.ty(&port.ty)));
        let (outputs, open) = (outputs.collect(), open.collect());
        Ok(fixed.defer(outputs, open, move |rest| {
            let mut rest = rest.iter();
            let all = known.iter().filter_map(|value| value.as_ref().or_else(|| rest.next()));
            (deferred.build)(&all.cloned().collect::<Vec<_>>())?.specialize_to(inputs.clone())
        }))
    }

    fn with_constants(&self, given: &Given<'_>) -> Result<Self> {
        let (mut b, mut copies) = (Builder::new(), FxHashMap::<Value, Value>::default());
        let (fixed, free): (Vec<_>, Vec<_>) =
            self.inputs.iter().partition(|input| given.tensor(&input.name).is_some());
        for input in free {
            b.set_origin(self[input.value].origin.clone());
            let ty = given.ty(&self[input.value].ty);
            let (default, lineage) = (input.default.clone(), input.lineage.clone());
            copies.insert(input.value, b.input_with(&input.name, ty, default, lineage)?);
        }
        for (input, tensor) in fixed.iter().filter_map(|x| Some((x, given.tensor(&x.name)?))) {
            b.set_origin(self[input.value].origin.clone());
            let constant = b.add(Op::Constant(tensor.clone()), &[])?;
            let shape = given.ty(&self[input.value].ty).shape;
            copies.insert(input.value, b.conform(constant, &shape, "a fixed input does not fit")?);
        }
        // Functions stay as they are, so the symbols that they inherit must still have values.
        let inherited = self.functions.values().flat_map(|function| &function.inherited);
        let mut kept: Vec<Arc<str>> =
            inherited.filter(|&symbol| given.sizes.contains_key(symbol)).cloned().collect();
        kept.sort_unstable();
        kept.dedup();
        if !kept.is_empty() {
            let values = kept.iter().map(|symbol| given.sizes[symbol].into()).collect();
            let values = b.add(Op::Sizes(values), &[])?;
            b.add(Op::Measure(kept), &[values])?;
        }
        let guards = self.staged_guards();
        let guard_after = |b: &mut Builder, stage: Option<Value>| {
            guards.get(&stage).into_iter().flatten().try_for_each(|&guard| {
                let Condition { left, right, .. } = &guard.condition;
                let (left, right) = (given.size(left), given.size(right));
                let condition = Condition { left, right, ..guard.condition.clone() };
                let added = b.guard(Guard { condition, ..guard.clone() });
                added.map_err(|error| error!(Input, "{}: {error}", guard.origin))
            })
        };
        guard_after(&mut b, None)?;
        for (value, node) in self.nodes().filter(|(_, node)| !matches!(node.op, Op::Input(_))) {
            let mut op = node.op.clone();
            op.sizes_mut().into_iter().for_each(|size| *size = given.size(size));
            if let Op::Control(_, results) = &mut op {
                results.iter_mut().for_each(|ty| *ty = given.ty(ty));
            }
            let operands: Vec<Value> = node.inputs.iter().map(|input| copies[input]).collect();
            b.set_origin(node.origin.clone());
            let copy = b.add(op, &operands).and_then(|copy| {
                // Type inference and substitution may write the same size in different ways.
                b.conform(copy, &given.ty(&node.ty).shape, "a size has changed")
            });
            copies.insert(value, copy.map_err(|error| error.at(&node.origin))?);
            guard_after(&mut b, Some(value))?;
        }
        self.outputs.iter().try_for_each(|output| b.output(&output.name, copies[&output.value]))?;
        Ok(Self { functions: self.functions.clone(), ..b.finish_function()? })
    }
}
