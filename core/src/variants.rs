//! Serving the calls that a graph's own nodes do not, each with a variant of the graph.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tenfuse_ir::graph::{Given, Scope};
use tenfuse_ir::{Error, ErrorKind, Graph, Result, Tensor, ensure, error, list};

use crate::load::reading;

/// Each variant packs the weights for itself, so few are kept.
const MOST_VARIANTS: usize = 8;

/// What has been compiled from the variants of one graph.
pub(crate) struct Variants<T> {
    /// The one that was used last comes last.
    recent: Mutex<Vec<(Graph, T)>>,
    /// Held while compiling, so that threads which want the same variant compile it once, and those
    /// whose variant is ready do not wait.
    compiling: Mutex<()>,
}

impl<T> Default for Variants<T> {
    fn default() -> Self {
        Self { recent: Mutex::default(), compiling: Mutex::default() }
    }
}

/// The inputs of a whole call.
pub(crate) fn call(inputs: &[(impl AsRef<str>, Tensor)]) -> Given<'_> {
    let tensors = inputs.iter().map(|(name, tensor)| (name.as_ref(), tensor)).collect();
    Given { tensors, scope: Scope::Call }
}

/// Whether a graph may have failed only for what it presumed of the data.
fn excuses(graph: &Graph, error: &Error) -> bool {
    error.kind() == ErrorKind::Input && graph.source().is_some_and(|source| source.excuses(error))
}

impl<T: Clone> Variants<T> {
    pub fn all(&self) -> Vec<T> {
        lock(&self.recent).iter().map(|(_, compiled)| compiled.clone()).collect()
    }

    /// Makes a call on a variant. `failure` is how it ended on the graph itself, if that was tried,
    /// and is the result if no variant could do better.
    pub fn serve<R>(
        &self,
        (graph, failure): (&Graph, Option<Error>),
        mut given: Given<'_>,
        compile: impl Fn(&Graph) -> Result<T>,
        mut run: impl FnMut(&T) -> Result<R>,
    ) -> Result<R> {
        match failure {
            Some(error) if error.kind() != ErrorKind::Input => return Err(error),
            Some(error) if graph.serves(&given) && !excuses(graph, &error) => return Err(error),
            Some(_) if graph.serves(&given) => given.scope = Scope::Exact,
            _ => {}
        }
        let ports = graph.input_ports();
        let missing = ports
            .iter()
            .filter(|x| !x.optional && x.name != Graph::DRAW && given.tensor(&x.name).is_none());
        let missing = list(missing.map(|port| format!("'{}' ({})", port.name, port.ty)));
        ensure!(missing.is_empty(), Input, "missing input {missing}");
        let error = loop {
            let (variant, compiled) = match self.select(graph, &given, &compile) {
                Ok(selected) => selected,
                Err(error) => break error,
            };
            match compiled.and_then(|compiled| run(&compiled)) {
                Err(error) if given.scope == Scope::Call && excuses(&variant, &error) => {
                    given.scope = Scope::Exact;
                }
                Err(error) => break error,
                done => return done,
            }
        };
        // A call that breaks the declared shapes and then fails has most likely been given wrong inputs.
        let is_of_shapes = matches!(error.kind(), ErrorKind::Input | ErrorKind::Model);
        match graph.check_types(&given) {
            Err(breach) if is_of_shapes && breach.to_string() != error.to_string() => {
                Err(error!(Input, "{breach}; taken as it is, it fails: {error}"))
            }
            _ => Err(error),
        }
    }

    /// The variant for a call, and what it compiles to unless the call is sure to fail.
    fn select(
        &self,
        graph: &Graph,
        given: &Given<'_>,
        compile: &impl Fn(&Graph) -> Result<T>,
    ) -> Result<(Graph, Result<T>)> {
        let find = || self.find(given).map(|(variant, compiled)| (variant, Ok(compiled)));
        if let Some(found) = find() {
            return Ok(found);
        }
        let _turn = lock(&self.compiling);
        if let Some(found) = find() {
            return Ok(found);
        }
        let variant = reading(graph, || graph.settle(given))?;
        variant.require_specialized()?;
        let compiled = variant.check_inputs(given).and_then(|()| compile(&variant));
        if let Ok(compiled) = &compiled {
            let mut recent = lock(&self.recent);
            if recent.len() == MOST_VARIANTS {
                recent.remove(0);
            }
            recent.push((variant.clone(), compiled.clone()));
        }
        Ok((variant, compiled))
    }

    fn find(&self, given: &Given<'_>) -> Option<(Graph, T)> {
        let mut recent = lock(&self.recent);
        let position = recent.iter().rposition(|(variant, _)| variant.serves(given))?;
        recent[position..].rotate_left(1);
        recent.last().cloned()
    }
}

/// A panic in the compiler leaves the list whole.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
