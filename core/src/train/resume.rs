//! Fitting a checkpoint to a trainer.

use rustc_hash::FxHashSet;
use tenfuse_host::Sources;
use tenfuse_ir::{Result, Tensor, TensorType, ensure, list};
use tenfuse_passes::training::lineages;

use super::checkpoint::{Checkpoint, Tensors};
use super::{Named, Trainer, counters, step};

/// What a trainer takes from a checkpoint.
pub(super) struct Resumed {
    /// A value for everything that it holds, and the optimiser's state for steps to come.
    pub state: Tensors,
    /// The weights that it does not train, but to which the checkpoint gives other values.
    pub restored: Named,
}

impl Trainer {
    /// Matches every tensor of a checkpoint, or lists those that do not fit.
    pub(super) fn resume(&self, checkpoint: Checkpoint) -> Result<Resumed> {
        let Checkpoint { version, steps, state: mut found, .. } = checkpoint;
        let held = FxHashSet::from_iter(self.store.ports().map(|port| port.name.as_str()));
        let trained = FxHashSet::from_iter(self.parameters().iter().map(|port| port.name.as_str()));
        let graph = &self.model.graph;
        let (lineages, mut restored) = (lineages(graph), Vec::new());
        let (mut state, mut faults) = (Tensors::new(), Vec::new());
        for (name, own) in graph.weight_views() {
            let source = Sources::of([own.bytes()]);
            let is_plain = lineages[&*name].is_plain();
            if !held.contains(&*name) && graph.is_deferred() {
                // Which weights are trained is known only when a step needs them.
                let ty = TensorType::new(own.dtype().computed(), own.shape().iter().copied());
                for slot in self
                    .slots_of(&name, &own)
                    .filter(|_| found.contains_key(&*name))
                    .collect::<Vec<_>>()
                {
                    if let Some(value) = found.get(&slot).filter(|value| value.ty() == ty) {
                        state.insert(slot.clone(), value.copied()?);
                        found.remove(&slot);
                    }
                }
                if found.get(&*name).is_some_and(|value| value.ty() == own.ty()) {
                    restored.push((name.to_string(), found[&*name].copied()?));
                    found.remove(&*name);
                }
            } else if !held.contains(&*name) && !is_plain {
                if let Some(value) = self.take_untrained(&mut found, &name, &own)
                    && source.guard(|| Ok(value != own))?
                {
                    // A view would keep the whole checkpoint in memory.
                    restored.push((name.to_string(), value.copied()?));
                }
            } else if version == 1
                && trained.contains(&*name)
                && (!is_plain || own.shape().is_empty())
            {
                // The release that wrote version 1 took a parameter of rank 0 for a plain number,
                // and did not know a folded parameter by its original name. So its checkpoint may
                // not have trained this one.
                self.start_afresh(&mut found, &name, &own)?;
            }
        }

        let lacks_slots = state.is_empty() && !self.model.recipe.optimizer.slots().is_empty();
        if held.is_empty() && !restored.is_empty() && lacks_slots {
            faults.push("the optimiser's state is missing".into());
        }
        for name in counters::ALL {
            let usual = counters::usual(name, steps);
            let value = found.remove(name).unwrap_or_else(|| usual.clone());
            if value.ty() != usual.ty() {
                faults.push(format!("'{name}' is {}, not {}", value.ty(), usual.ty()));
            }
            state.insert(name.into(), value.copied()?);
        }
        for port in self.store.ports() {
            match found.remove(&port.name) {
                Some(tensor) if tensor.ty() == port.ty => {
                    drop(state.insert(port.name.clone(), tensor))
                }
                Some(tensor) => {
                    faults.push(format!("'{}' is {}, not {}", port.name, tensor.ty(), port.ty));
                }
                None if step::may_start_late(&port.name) => {}
                None => faults.push(format!("'{}' is missing", port.name)),
            }
        }
        faults.extend(found.keys().map(|name| format!("'{name}' is not expected")));
        ensure!(
            faults.is_empty(),
            Input,
            "the checkpoint is of another model, optimiser or choice of parameters: {}",
            list(faults)
        );
        Ok(Resumed { state, restored })
    }

    fn slots_of(&self, weight: &str, own: &Tensor) -> impl Iterator<Item = String> {
        self.model.recipe.slots(weight, own.dtype())
    }

    /// Takes out the value of a weight that is not being trained, and drops its optimiser's state.
    fn take_untrained(&self, found: &mut Tensors, name: &str, own: &Tensor) -> Option<Tensor> {
        found.get(name).filter(|value| value.ty() == own.ty())?;
        self.slots_of(name, own).for_each(|slot| drop(found.remove(&slot)));
        found.remove(name)
    }

    /// Gives a parameter the model's value and an empty state, if the checkpoint has neither.
    fn start_afresh(&self, found: &mut Tensors, name: &str, own: &Tensor) -> Result<()> {
        if !found.contains_key(name)
            && !self.slots_of(name, own).any(|slot| found.contains_key(&slot))
        {
            let zeros = Tensor::from_fill(own.dtype().computed(), own.shape(), |_| Ok(()))?;
            found.extend(self.slots_of(name, own).map(|slot| (slot, zeros.clone())));
            found.insert(name.into(), Sources::of([own.bytes()]).guard(|| own.copied())?);
        }
        Ok(())
    }
}
