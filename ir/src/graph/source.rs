//! Graphs whose structure depends on a call.
//!
//! Ranks and axes are static, but a model may take them from its inputs or its data. A front end
//! then leaves a [`Source`] in the graph, which builds a *variant* for any call that the graph does
//! not serve. A *deferred* graph serves none: it has only inputs, weights and declared outputs.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Builder, Graph, Op};
use crate::{Error, Guard, Port, Result, Size, Tensor, ensure, list};

/// Something about a call that decides the structure of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    /// The elements of the input with this name.
    Input(String),
    /// The rank of an input that declares none.
    Rank(String),
    /// Whether an optional input is given.
    Presence(String),
    /// An expression of sizes.
    Size(Size),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(name) => write!(f, "input '{name}'"),
            Self::Rank(name) => write!(f, "the rank of input '{name}'"),
            Self::Presence(name) => write!(f, "the presence of input '{name}'"),
            Self::Size(size) => write!(f, "the size {size}"),
        }
    }
}

/// What a graph is wanted for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// Calls that give these inputs, and others that are not known yet.
    #[default]
    Partial,
    /// A call that gives just these inputs. The graph may presume what is usual of its data.
    Call,
    /// The same, with nothing presumed. An output whose rank depends on data is then flat, and its
    /// shape is the further output that [`Graph::shape_output`] names.
    Exact,
}

/// Values for a graph's inputs.
#[derive(Clone, Default)]
pub struct Given<'a> {
    /// Each with its name. They have not been checked.
    pub tensors: Vec<(&'a str, &'a Tensor)>,
    /// What they are for.
    pub scope: Scope,
}

impl<'a> Given<'a> {
    /// The input with this name.
    pub fn tensor(&self, name: &str) -> Option<&'a Tensor> {
        self.tensors.iter().find(|(own, _)| *own == name).map(|&(_, tensor)| tensor)
    }

    /// The values that the inputs give to the symbols of these ports.
    pub fn sizes(&self, ports: &[Port]) -> FxHashMap<Arc<str>, i64> {
        let mut sizes = FxHashMap::default();
        for (port, tensor) in ports.iter().filter_map(|x| Some((x, self.tensor(&x.name)?))) {
            for (size, &value) in port.ty.shape.iter().zip(tensor.shape()) {
                if let Some(symbol) = size.as_symbol() {
                    sizes.entry(symbol.clone()).or_insert(value as i64);
                }
            }
        }
        sizes
    }

    /// These inputs and some more.
    #[must_use]
    pub fn with(&self, more: &'a [(String, Tensor)]) -> Self {
        let more = more.iter().map(|(name, tensor)| (name.as_str(), tensor));
        Self { tensors: self.tensors.iter().copied().chain(more).collect(), scope: self.scope }
    }
}

/// The model that a graph was built from, and what that graph relies on.
pub trait Source: Send + Sync {
    /// Whether the graph is right for these inputs, as far as they can tell without a run.
    fn serves(&self, given: &Given<'_>) -> bool;

    /// Whether a call may have failed only because the graph presumed something of its data.
    fn excuses(&self, error: &Error) -> bool;

    /// Whether it relies on ranks that ordinary calls may not have.
    fn presumes_ranks(&self) -> bool;

    /// Whether a guard of the graph is only presumed, so that a call which breaks it gets a variant.
    fn presumes(&self, guard: &Guard) -> bool;

    /// Whether an output may rely on a presumption that only the graph's nodes can check.
    fn needs_checks(&self, output: &str) -> bool;

    /// A graph that serves these inputs. It is deferred if they leave a key open.
    fn build(&self, given: &Given<'_>) -> Result<Graph>;
}

impl fmt::Debug for dyn Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Source")
    }
}

/// What a deferred graph has in place of nodes.
#[derive(Clone, Debug)]
pub struct Declared {
    /// The outputs, as the model declares them.
    pub outputs: Vec<Port>,
    /// The inputs that have no default but may be left out.
    pub optional: Vec<String>,
    /// What its structure is known to wait for.
    pub keys: Vec<Key>,
}

/// A way to make one graph from another, which is repeated on each variant.
pub trait Change: Send + Sync + 'static {
    /// Changes a graph that has nodes.
    fn whole(&self, graph: &Graph) -> Result<Graph>;

    /// Changes a deferred graph, of which `stub` has the inputs, and the weights as its outputs.
    fn deferred(&self, stub: &Graph, _declared: &mut Declared) -> Result<Graph> {
        self.whole(stub)
    }

    /// The inputs that it replaces by constants.
    fn fixed(&self) -> &[(String, Tensor)] {
        &[]
    }

    /// The change to make for a call, if that is another than this.
    fn fitted(&self, _given: &Given<'_>) -> Option<Arc<dyn Change>> {
        None
    }

    /// Whether what it makes is right for these inputs.
    fn serves(&self, _given: &Given<'_>) -> bool {
        true
    }
}

impl<F: Fn(&Graph) -> Result<Graph> + Send + Sync + 'static> Change for F {
    fn whole(&self, graph: &Graph) -> Result<Graph> {
        self(graph)
    }
}

struct Changed {
    source: Arc<dyn Source>,
    change: Arc<dyn Change>,
}

impl Source for Changed {
    fn serves(&self, given: &Given<'_>) -> bool {
        self.change.serves(given) && self.source.serves(&given.with(self.change.fixed()))
    }

    fn excuses(&self, error: &Error) -> bool {
        self.source.excuses(error)
    }

    fn presumes_ranks(&self) -> bool {
        self.source.presumes_ranks()
    }

    fn presumes(&self, guard: &Guard) -> bool {
        self.source.presumes(guard)
    }

    /// The change may have made the output from any other.
    fn needs_checks(&self, _output: &str) -> bool {
        true
    }

    fn build(&self, given: &Given<'_>) -> Result<Graph> {
        let change = self.change.fitted(given).unwrap_or_else(|| self.change.clone());
        self.source.build(&given.with(change.fixed()))?.changed(change)
    }
}

impl Graph {
    /// The one size in the shape of a port whose rank is not declared.
    #[doc(hidden)]
    pub const ANY_RANK: &str = "...";

    /// The name of the output that holds the shape of another: see [`Scope::Exact`].
    #[doc(hidden)]
    pub fn shape_output(of: &str) -> String {
        format!("tenfuse.shape.{of}")
    }

    /// The same graph with a source. A graph that is built from it has none, unless
    /// [`Graph::changed`] builds it.
    #[doc(hidden)]
    #[must_use]
    pub fn with_source(self, source: Arc<dyn Source>) -> Self {
        Self { source: Some(source), ..self }
    }

    /// What builds the graph's variants.
    #[doc(hidden)]
    pub fn source(&self) -> Option<&dyn Source> {
        self.source.as_deref()
    }

    /// Whether a call that breaks this guard, of the graph or of a function, gets a variant.
    #[doc(hidden)]
    pub fn presumes(&self, guard: &Guard) -> bool {
        self.source().is_some_and(|source| source.presumes(guard))
    }

    /// Makes a graph of inputs and weights into a deferred one, which must then get a source.
    #[doc(hidden)]
    #[must_use]
    pub fn defer(self, declared: Declared) -> Self {
        Self { declared: Some(Arc::new(declared)), outputs: Default::default(), ..self }
    }

    /// What the graph's structure is known to wait for, which is nothing unless it is deferred.
    #[doc(hidden)]
    pub fn keys(&self) -> &[Key] {
        self.declared.as_ref().map_or(&[], |declared| &declared.keys)
    }

    /// Whether the graph takes a rank or an axis from its inputs. Such a graph has no operations yet,
    /// only its inputs, its weights and the outputs that the model declares. It can be compiled,
    /// differentiated, trained or specialised.
    pub fn is_deferred(&self) -> bool {
        self.declared.is_some()
    }

    /// Refuses a deferred graph. Whatever reads the nodes of a user's graph starts with this.
    #[doc(hidden)]
    pub fn require_specialized(&self) -> Result<()> {
        ensure!(
            !self.is_deferred(),
            Unsupported,
            "the model's ranks or axes depend on {}: specialise it to such inputs first",
            list(self.keys())
        );
        Ok(())
    }

    /// Whether the graph has nodes, and they are right for these inputs as far as those can tell.
    #[doc(hidden)]
    pub fn serves(&self, given: &Given<'_>) -> bool {
        !self.is_deferred() && self.source().is_none_or(|source| source.serves(given))
    }

    /// This graph if it serves these inputs, or else its variant for them.
    #[doc(hidden)]
    pub fn settle(&self, given: &Given<'_>) -> Result<Self> {
        match self.source() {
            Some(source) if !self.serves(given) => source.build(given),
            _ => Ok(self.clone()),
        }
    }

    /// Makes another graph from this one, whose variants are made from this one's in the same way.
    #[doc(hidden)]
    pub fn changed(&self, change: Arc<dyn Change>) -> Result<Self> {
        let graph = match self.declared.as_deref().cloned() {
            None => change.whole(self)?,
            Some(mut declared) => {
                let mut stub = Builder::from(Self { declared: None, ..self.clone() });
                for (value, node) in self.nodes() {
                    if let Op::Weight { name, .. } = &node.op {
                        stub.output(name, value)?;
                    }
                }
                change.deferred(&stub.finish()?, &mut declared)?.defer(declared)
            }
        };
        let source = self.source.clone().map(|source| Arc::new(Changed { source, change }) as _);
        Ok(Self { source, ..graph })
    }
}
