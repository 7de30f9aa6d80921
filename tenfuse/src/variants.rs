//! Compiling a deferred graph, once for each value of its keys.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tenfuse_ir::graph::{Given, Key};
use tenfuse_ir::{Graph, Port, Result, Tensor};

use crate::{CompileOptions, Module, compile};

/// Each variant packs the weights for itself, so few are kept.
const MOST_VARIANTS: usize = 8;

/// The modules that a deferred graph has been compiled to.
pub(crate) struct Variants {
    graph: Graph,
    options: CompileOptions,
    /// The one that was used last comes last.
    recent: Mutex<Vec<Variant>>,
    /// Held while compiling, so that threads which want the same variant compile it once, and those
    /// whose variant is ready do not wait.
    compiling: Mutex<()>,
}

struct Variant {
    keys: Vec<(Key, Tensor)>,
    module: Module,
}

impl Variants {
    pub fn new(graph: &Graph, options: &CompileOptions) -> Self {
        let (graph, options) = (graph.clone(), options.clone());
        Self { graph, options, recent: Mutex::default(), compiling: Mutex::default() }
    }

    pub fn kernel_count(&self) -> usize {
        lock(&self.recent).iter().map(|variant| variant.module.kernel_count()).sum()
    }

    pub fn release_memory(&self) {
        lock(&self.recent).iter().for_each(|variant| variant.module.release_memory());
    }

    /// The module for a call, which takes the same inputs.
    pub fn select(&self, ports: &[Port], inputs: &[Option<&Tensor>]) -> Result<Module> {
        let named = ports.iter().zip(inputs).filter_map(|(port, x)| Some((&*port.name, (*x)?)));
        let given = Given::new(ports, named.collect())?;
        if let Some(module) = self.find(&given) {
            return Ok(module);
        }
        let _turn = lock(&self.compiling);
        if let Some(module) = self.find(&given) {
            return Ok(module);
        }
        let (graph, keys) = self.graph.settle(&given)?;
        graph.require_specialized()?;
        let module = compile(&graph, &self.options)?;
        let mut recent = lock(&self.recent);
        if recent.len() == MOST_VARIANTS {
            recent.remove(0);
        }
        recent.push(Variant { keys, module: module.clone() });
        Ok(module)
    }

    fn find(&self, given: &Given<'_>) -> Option<Module> {
        let mut recent = lock(&self.recent);
        let position = recent.iter().rposition(|variant| {
            variant.keys.iter().all(|(key, value)| given.value(key).as_ref() == Some(value))
        })?;
        recent[position..].rotate_left(1);
        recent.last().map(|variant| variant.module.clone())
    }
}

/// A panic in the compiler leaves the list whole.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
