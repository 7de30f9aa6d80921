//! Checking a call's inputs, and giving the symbolic sizes their values.
//!
//! The interpreter and the VM both go through this, so they refuse the same calls in the same
//! words.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{
    Atom, DType, Error, Guard, Origin, Result, Size, Tensor, TensorType, bail, ensure, error, list,
};

/// An input or output of a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type and shape.
    pub ty: TensorType,
    /// Whether it is an input that a call may leave out, as one with a default is.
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
pub struct Bindings {
    all: Vec<Binding>,
    /// The position of each symbol after the first [`SEARCHED`].
    later: FxHashMap<Arc<str>, usize>,
}

/// Most models have so few symbols that a search is quicker than a hash.
const SEARCHED: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
struct Binding {
    symbol: Arc<str>,
    value: i64,
    /// The input and the axis that gave the value.
    source: Option<(usize, usize)>,
}

impl Bindings {
    /// Forgets every value, and takes those of `symbols` from the caller's bindings.
    pub fn inherit(&mut self, caller: &Bindings, symbols: &[Arc<str>]) -> Result<()> {
        self.all.clear();
        self.later.clear();
        for symbol in symbols {
            let found = caller.find(symbol);
            let found = found.ok_or_else(|| error!(Model, "the caller has no size {symbol}"))?;
            self.push(Binding { source: None, ..found.clone() });
        }
        Ok(())
    }

    /// As [`Bindings::bind`], for tensors.
    pub fn bind_tensors(&mut self, ports: &[Port], tensors: &[Tensor]) -> Result<()> {
        self.bind(ports, tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape())))
    }

    /// Checks the arguments against `ports`, one for one, and takes new symbols' values from them.
    pub fn bind<'a>(
        &mut self,
        ports: &[Port],
        arguments: impl ExactSizeIterator<Item = (DType, &'a [usize])> + Clone,
    ) -> Result<()> {
        let (wanted, given) = (ports.len(), arguments.len());
        ensure!(wanted == given, Input, "the model takes {wanted} inputs, not {given}");
        let refusal = |port: &Port, dtype, shape: &[usize], sources: &str| {
            let (name, ty, given) =
                (&port.name, &port.ty, TensorType::new(dtype, shape.iter().copied()));
            Err(error!(Input, "input '{name}' must be {ty}, not {given}{sources}"))
        };
        for (input, (port, (dtype, shape))) in ports.iter().zip(arguments.clone()).enumerate() {
            if port.ty.dtype != dtype || port.ty.rank() != shape.len() {
                return refusal(port, dtype, shape, "");
            }
            self.take_from(&port.ty, shape, Some(input));
        }
        for (port, (dtype, shape)) in ports.iter().zip(arguments) {
            if let Some(size) = self.mismatch(&port.ty, shape)? {
                return refusal(port, dtype, shape, &self.explain(&[size], ports));
            }
        }
        Ok(())
    }

    /// Checks the shapes of a control node's results, and takes new symbols' values from them.
    pub fn bind_results<'a>(
        &mut self,
        results: impl Iterator<Item = (&'a TensorType, &'a [usize])> + Clone,
    ) -> Result<()> {
        results.clone().for_each(|(ty, shape)| self.take_from(ty, shape, None));
        for (position, (ty, shape)) in results.enumerate() {
            let fits = self.mismatch(ty, shape)?.is_none();
            ensure!(fits, Input, "result {position} must be {ty}, but its shape is {shape:?}");
        }
        Ok(())
    }

    fn take_from(&mut self, ty: &TensorType, shape: &[usize], input: Option<usize>) {
        for (axis, (size, &value)) in ty.shape.iter().zip(shape).enumerate() {
            if let Some(symbol) = size.as_symbol().filter(|symbol| self.find(symbol).is_none()) {
                let (symbol, source) = (symbol.clone(), input.map(|input| (input, axis)));
                self.push(Binding { symbol, value: value as i64, source });
            }
        }
    }

    /// The first size of a type that a shape does not have.
    fn mismatch<'a>(&self, ty: &'a TensorType, shape: &[usize]) -> Result<Option<&'a Size>> {
        for (size, &value) in ty.shape.iter().zip(shape) {
            if self.evaluate(size)? != value as i64 {
                return Ok(Some(size));
            }
        }
        Ok(None)
    }

    /// Gives symbols the values in the bytes of an i64 vector.
    pub fn measure(&mut self, symbols: &[Arc<str>], vector: &[u8]) -> Result<()> {
        for (symbol, &bytes) in symbols.iter().zip(vector.as_chunks().0) {
            let value = i64::from_le_bytes(bytes);
            ensure!(value >= 0, Input, "a size cannot be {value}");
            ensure!(value <= Size::LARGEST_SYMBOL, Memory, "a size of {value} is too large");
            self.set(symbol, value);
        }
        Ok(())
    }

    /// The shape of what a loop collects if it never runs. A size that only an iteration could
    /// decide is 0.
    pub fn empty_stack(&self, ty: &TensorType) -> Vec<usize> {
        let element = ty.shape[1..].iter().map(|size| self.count(size).unwrap_or(0));
        [0].into_iter().chain(element).collect()
    }

    /// Gives a value to a symbol that no input's shape fixes.
    pub fn set(&mut self, symbol: &Arc<str>, value: i64) {
        match self.position(symbol) {
            Some(position) => self.all[position].value = value,
            None => self.push(Binding { symbol: symbol.clone(), value, source: None }),
        }
    }

    fn push(&mut self, binding: Binding) {
        if self.all.len() >= SEARCHED {
            self.later.entry(binding.symbol.clone()).or_insert(self.all.len());
        }
        self.all.push(binding);
    }

    fn position(&self, symbol: &str) -> Option<usize> {
        let early = self.all.iter().take(SEARCHED).position(|binding| *binding.symbol == *symbol);
        early.or_else(|| self.later.get(symbol).copied())
    }

    fn find(&self, symbol: &str) -> Option<&Binding> {
        self.position(symbol).map(|position| &self.all[position])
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
        let used = self.all.iter().filter(|binding| {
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

/// Where an operator moves negative indices that must not count from the end. This is beyond any
/// axis that fits in memory, so they fail the call, and the error gives them as they were.
pub const REFUSED: std::ops::Range<i64> = -(1 << 62) - (1 << 48)..-(1 << 62);

/// The error for an index from data that lies outside an axis.
pub fn index_out_of_range(origin: &Origin, index: i64, extent: i64) -> Error {
    let index = if REFUSED.contains(&index) { index - REFUSED.end } else { index };
    error!(Input, "{origin}: index {index} is out of range for an axis of size {extent}")
}

/// Checks that a loop collects values of one shape.
pub fn check_collected(first: &[usize], later: &[usize]) -> Result<()> {
    ensure!(first == later, Input, "the loop collects shape {first:?} and later {later:?}");
    Ok(())
}
