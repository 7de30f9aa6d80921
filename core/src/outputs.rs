//! The results of a call, and finding inputs and outputs by name.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tenfuse_ir::{Graph, Port, Result, Tensor, bail, error, list};

/// The inputs or the outputs, which can be found by name.
pub(crate) struct Ports {
    kind: &'static str,
    pub all: Vec<Port>,
    positions: FxHashMap<String, usize>,
}

impl Ports {
    pub fn new(kind: &'static str, all: Vec<Port>) -> Self {
        Self { kind, positions: all.iter().map(|port| port.name.clone()).zip(0..).collect(), all }
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        let Some(&position) = self.positions.get(name) else {
            let names = list(self.all.iter().map(|port| format!("'{}'", port.name)));
            let names = if names.is_empty() { "none" } else { &names };
            bail!(Input, "the model has no {} '{name}'; it has {names}", self.kind);
        };
        Ok(position)
    }
}

/// The results of one call. Those that a [`State`](crate::State) carries are not among them.
#[derive(Clone)]
pub struct Outputs<T = Tensor> {
    pub(crate) ports: Arc<Ports>,
    pub(crate) tensors: Vec<Option<T>>,
}

impl<T> Outputs<T> {
    /// The output with this name.
    pub fn get(&self, name: &str) -> Result<&T> {
        let tensor = self.tensors[self.ports.position(name)?].as_ref();
        tensor.ok_or_else(|| error!(Input, "output '{name}' is carried: ask the state for it"))
    }

    /// Each output with its name, in the model's order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        let named = self.ports.all.iter().zip(&self.tensors);
        named.filter_map(|(port, tensor)| Some((port.name.as_str(), tensor.as_ref()?)))
    }

    pub(crate) fn try_map<U>(self, convert: impl Fn(T) -> Result<U>) -> Result<Outputs<U>> {
        let tensors = self.tensors.into_iter().map(|tensor| tensor.map(&convert).transpose());
        Ok(Outputs { ports: self.ports, tensors: tensors.collect::<Result<_>>()? })
    }
}

impl Outputs {
    /// Gives each output whose rank depends on data the shape that came beside it.
    pub(crate) fn with_real_shapes(mut self) -> Result<Self> {
        let mut shapes = Vec::new();
        for (at, port) in self.ports.all.iter().enumerate() {
            let Some(&beside) = self.ports.positions.get(&Graph::shape_output(&port.name)) else {
                continue;
            };
            if let (Some(flat), Some(shape)) = (&self.tensors[at], &self.tensors[beside]) {
                let shape = Vec::from_iter(shape.values::<i64>()?.iter().map(|&x| x as usize));
                self.tensors[at] = Some(flat.reshape(&shape)?);
                shapes.push(beside);
            }
        }
        if shapes.is_empty() {
            return Ok(self);
        }
        let all = self.ports.all.iter().cloned().zip(self.tensors).enumerate();
        let (ports, tensors) = all.filter(|(at, _)| !shapes.contains(at)).map(|(_, x)| x).unzip();
        Ok(Self { ports: Ports::new("output", ports).into(), tensors })
    }
}

impl<T: fmt::Debug> fmt::Debug for Outputs<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
