//! A training step as an object file.

use std::path::Path;

use tenfuse_ir::formula::formula;
use tenfuse_ir::{Builder, Graph, Result};
use tenfuse_passes::training::with_defaults;

use super::step::next;
use super::{Trainer, with_weights};
use crate::load::reading;
use crate::{ObjectOptions, write_object};

impl Trainer {
    /// Compiles a step to an object file, with which a C program goes on from where this trainer is.
    /// Each input that a step changes has its present value as its default, and an output
    /// `tenfuse.next.NAME` to carry it from. The step is compiled with this trainer's options, and not
    /// with those in `options`.
    pub fn write_object(&self, path: impl AsRef<Path>, options: &ObjectOptions) -> Result<()> {
        let model = &self.model;
        model.graph.require_specialized()?;
        let (graph, mut state) = reading(&model.graph, || {
            model.recipe.build(&with_weights(&model.graph, &model.restored)?)
        })?;
        let (mut b, mut values) = (Builder::from(graph), self.store.all()?);
        if let Some(draw) = b.inputs().iter().find(|x| x.name == Graph::DRAW).map(|x| x.value) {
            let following = formula(&mut b, [draw], |[draw]| draw + 1.0)?;
            b.output(&next(Graph::DRAW), following)?;
            state.pairs.push((next(Graph::DRAW), Graph::DRAW.into()));
            values.insert(Graph::DRAW.into(), self.draw());
        }
        let graph = with_defaults(&b.finish()?, &|name| values.get(name).cloned())?;
        let mut compile = model.recipe.compile_options();
        compile.updates = state.pairs;
        write_object(&graph, path, &options.clone().compile_options(&compile))
    }
}
