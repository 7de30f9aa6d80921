//! Checking a call's inputs, and giving the symbolic sizes their values.
//!
//! The interpreter and the VM both go through this, so they refuse the same calls in the same
//! words.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Atom, Error, Guard, Origin, Result, Size, Tensor, TensorType, bail, ensure, error, list,
};

/// An input or output of a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type and shape.
    pub ty: TensorType,
    /// Whether it is an input with a default, which a call may leave out.
    pub optional: bool,
}

impl Port {
    /// Makes a port that is not optional.
    pub fn new(name: impl Into<String>, ty: TensorType) -> Self {
        Self { name: name.into(), ty, optional: false }
    }
}

/// The value of each symbolic size in one call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bindings(Vec<Binding>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Binding {
    symbol: Arc<str>,
    value: i64,
    /// The input and the axis that gave the value.
    source: Option<(usize, usize)>,
}

impl Bindings {
    /// Checks `tensors` against `ports`, one for one, and takes the symbols' values from them.
    pub fn bind(&mut self, ports: &[Port], tensors: &[Tensor]) -> Result<()> {
        self.0.clear();
        let (wanted, given) = (ports.len(), tensors.len());
        ensure!(wanted == given, Input, "the model takes {wanted} inputs, not {given}");
        for (input, (port, tensor)) in ports.iter().zip(tensors).enumerate() {
            let fits = port.ty.dtype == tensor.dtype() && port.ty.rank() == tensor.shape().len();
            ensure!(fits, Input, "input '{}' must be {}, not {}", port.name, port.ty, tensor.ty());
            for (axis, (size, &value)) in port.ty.shape.iter().zip(tensor.shape()).enumerate() {
                if let Some(symbol) = size.as_symbol().filter(|symbol| self.find(symbol).is_none())
                {
                    let (symbol, source) = (symbol.clone(), Some((input, axis)));
                    self.0.push(Binding { symbol, value: value as i64, source });
                }
            }
        }
        for (port, tensor) in ports.iter().zip(tensors) {
            for (size, &value) in port.ty.shape.iter().zip(tensor.shape()) {
                if self.evaluate(size)? != value as i64 {
                    let (name, ty, sources) = (&port.name, &port.ty, self.explain(&[size], ports));
                    bail!(Input, "input '{name}' must be {ty}, not {}{sources}", tensor.ty());
                }
            }
        }
        Ok(())
    }

    /// Gives a value to a symbol that no input's shape fixes.
    pub fn set(&mut self, symbol: &Arc<str>, value: i64) {
        match self.0.iter_mut().find(|binding| binding.symbol == *symbol) {
            Some(binding) => binding.value = value,
            None => self.0.push(Binding { symbol: symbol.clone(), value, source: None }),
        }
    }

    fn find(&self, symbol: &str) -> Option<&Binding> {
        self.0.iter().find(|binding| *binding.symbol == *symbol)
    }

    /// The value of a size in this call.
    pub fn evaluate(&self, size: &Size) -> Result<i64> {
        let value = size.evaluate(&|atom| match atom {
            Atom::Symbol(symbol) => self.find(symbol).map(|binding| binding.value),
            _ => None,
        });
        value.ok_or_else(|| error!(Memory, "the size {size} is too large"))
    }

    /// The value of a size that counts something.
    pub fn count(&self, size: &Size) -> Result<usize> {
        let value = self.evaluate(size)?;
        value.try_into().map_err(|_| error!(Input, "the size {size} comes to {value}"))
    }

    /// The value of each size of a shape.
    pub fn shape(&self, shape: &[Size]) -> Result<Vec<usize>> {
        shape.iter().map(|size| self.count(size)).collect()
    }

    /// Checks a guard. The error names the node, and the inputs in `ports` that the sizes are from.
    pub fn check(&self, guard: &Guard, ports: &[Port]) -> Result<()> {
        let Guard { condition, complaint, origin } = guard;
        let value = |size| self.evaluate(size).map_err(|error| error.at(origin));
        let (left, right) = (value(&condition.left)?, value(&condition.right)?);
        if !condition.relation.holds(left, right) {
            let denial = condition.relation.denial();
            let sources = self.explain(&[&condition.left, &condition.right], ports);
            bail!(Input, "{origin}: {complaint}: {left} {denial} {right}{sources}");
        }
        Ok(())
    }

    /// A clause that says where the symbols in `sizes` got their values.
    fn explain(&self, sizes: &[&Size], ports: &[Port]) -> String {
        let used = self.0.iter().filter(|binding| {
            let is_it = |atom: &Atom| matches!(atom, Atom::Symbol(name) if *name == binding.symbol);
            sizes.iter().any(|size| size.any(&mut |atom| is_it(atom)))
        });
        let clauses = list(used.map(|Binding { symbol, value, source }| match *source {
            Some((input, axis)) => {
                format!("{symbol} = {value} from axis {axis} of input '{}'", ports[input].name)
            }
            None => format!("{symbol} = {value}"),
        }));
        if clauses.is_empty() { clauses } else { format!(", where {clauses}") }
    }
}

/// The error for an index from data that lies outside an axis.
pub fn index_out_of_range(origin: &Origin, index: i64, extent: i64) -> Error {
    error!(Input, "{origin}: index {index} is out of range for an axis of size {extent}")
}
