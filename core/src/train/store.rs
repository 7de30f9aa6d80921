//! Where the parameters and the optimiser's state are kept.
//!
//! Each variant of a graph has a step of its own, and may change other weights. What the step in use
//! changes is on its device, and the rest waits on the host.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenfuse_host::Sources;
use tenfuse_ir::{Port, Result, Tensor};

use super::checkpoint::Tensors;
use super::counters;
use super::step::Step;
use crate::State;

#[derive(Default)]
pub(super) struct Store {
    /// All that the steps so far have changed.
    pub parameters: Vec<Port>,
    pub statistics: Vec<Port>,
    pub slots: Vec<Port>,
    /// The state comes before the step, since device memory must go first.
    running: Option<(State, Arc<Step>)>,
    waiting: Tensors,
}

impl Store {
    pub fn ports(&self) -> impl Iterator<Item = &Port> + Clone {
        self.parameters.iter().chain(&self.statistics).chain(&self.slots)
    }

    /// A store with the same ports and these values, of which some may be for steps to come.
    pub fn with_values(&self, waiting: Tensors) -> Self {
        let Self { parameters, statistics, slots, .. } = self;
        let [parameters, statistics, slots] = [parameters, statistics, slots].map(Vec::clone);
        Self { parameters, statistics, slots, running: None, waiting }
    }

    /// A copy of one value.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        match (self.waiting.get(name), &self.running) {
            (None, Some((state, _))) => state.get(name),
            (found, _) => {
                found.ok_or_else(|| tenfuse_ir::error!(Internal, "'{name}' has no value"))?.copied()
            }
        }
    }

    /// One of the [`counters`].
    pub fn count(&self, name: &str) -> Result<i64> {
        if self.running.is_none() && !self.waiting.contains_key(name) {
            return Ok(0);
        }
        Ok(self.get(name)?.values::<i64>()?[0])
    }

    /// Every value, by name.
    pub fn all(&self) -> Result<Tensors> {
        let mut all = self.waiting.clone();
        if let Some((state, step)) = &self.running {
            for (_, name) in &step.state.pairs {
                all.insert(name.clone(), state.get(name)?);
            }
        }
        Ok(all)
    }

    /// The state in which a step runs. If moving the values to it fails, nothing has changed.
    pub fn enter(&mut self, step: &Arc<Step>) -> Result<&mut State> {
        let running = match self.running.take_if(|(_, own)| Arc::ptr_eq(own, step)) {
            Some(running) => running,
            None => (self.start(step)?, step.clone()),
        };
        Ok(&mut self.running.insert(running).0)
    }

    fn start(&mut self, step: &Step) -> Result<State> {
        let (mut waiting, mut values) = (self.all()?, Vec::new());
        for (name, first) in step.state.parameters.iter().chain(&step.state.statistics) {
            values.push((name.clone(), waiting.remove(name).unwrap_or_else(|| first.clone())));
        }
        for Port { name, ty, .. } in &step.state.slots {
            let shape = ty.static_shape().unwrap_or_default();
            let zeros = || Tensor::from_fill(ty.dtype, &shape, |_| Ok(()));
            values.push((name.clone(), waiting.remove(name).map_or_else(zeros, Ok)?));
        }
        for name in counters::ALL {
            values.push((name.into(), waiting.remove(name).unwrap_or_else(|| counters::tensor(0))));
        }
        let mut state = step.module.carry(&step.state.pairs)?;
        Sources::of(values.iter().map(|(_, x)| x.bytes())).guard(|| state.set(&values))?;

        let known = FxHashSet::from_iter(self.ports().map(|port| port.name.clone()));
        let port = |(name, tensor): &(String, Tensor)| Port::new(name, tensor.ty());
        let is_new = |port: &Port| !known.contains(&port.name);
        self.parameters.extend(step.state.parameters.iter().map(port).filter(is_new));
        self.statistics.extend(step.state.statistics.iter().map(port).filter(is_new));
        self.slots.extend(step.state.slots.iter().filter(|port| is_new(port)).cloned());
        self.waiting = waiting;
        Ok(state)
    }
}
