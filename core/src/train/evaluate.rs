//! Running a model that is being trained, as in inference.

use tenfuse_ir::graph::{Given, Scope};
use tenfuse_ir::{Result, RunOptions, Tensor};
use tenfuse_passes::no_such;

use super::Trainer;
use crate::variants::call;
use crate::{Module, Outputs};

/// Modules that have the weights of one moment.
#[derive(Default)]
pub(super) struct Evaluator {
    whole: Option<Module>,
    /// With the names of the inputs that it was made for.
    part: Option<(Vec<String>, Module)>,
}

impl Trainer {
    /// Runs the model on a batch, with the weights as they are now and without dropout. Nothing
    /// changes. The first call after a step compiles the model for inference.
    pub fn evaluate(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Outputs> {
        self.inference(inputs, false)?.run(inputs)
    }

    /// As [`Trainer::evaluate`], for a batch without labels. It gives the outputs that need only the
    /// inputs that are given.
    pub fn predict(&mut self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Outputs> {
        self.inference(inputs, true)?.run(inputs)
    }

    /// [`Trainer::predict`] if `is_part`, or else [`Trainer::evaluate`], with limits.
    #[doc(hidden)]
    pub fn infer_with(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        is_part: bool,
        options: &RunOptions,
    ) -> Result<Outputs> {
        self.inference(inputs, is_part)?.run_with(inputs, options)
    }

    fn inference(
        &mut self,
        inputs: &[(impl AsRef<str>, Tensor)],
        is_part: bool,
    ) -> Result<&Module> {
        // This compiles after every step, which is too often to tune.
        let options = self.model.recipe.compile_options().tune(false);
        if !is_part {
            let module = match self.evaluator.whole.take() {
                Some(module) => module,
                None => crate::compile(&self.graph()?, &options)?,
            };
            return Ok(self.evaluator.whole.insert(module));
        }
        let mut names = Vec::from_iter(inputs.iter().map(|(name, _)| name.as_ref().to_owned()));
        names.sort_unstable();
        let known = self.model.graph.inputs().iter().map(|input| input.name.as_str());
        if let Some(name) = names.iter().find(|&name| known.clone().all(|own| own != name)) {
            return Err(no_such("input", name, known));
        }
        let module = match self.evaluator.part.take().filter(|(own, _)| *own == names) {
            Some((_, module)) => module,
            None => {
                let graph =
                    self.graph()?.settle(&Given { scope: Scope::Partial, ..call(inputs) })?;
                graph.require_specialized()?;
                crate::compile(&graph.with_inputs(&names)?, &options)?
            }
        };
        Ok(&self.evaluator.part.insert((names, module)).1)
    }
}
