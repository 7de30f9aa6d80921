//! Keeping a model's file, to import it again for a call that its graph does not serve.

use std::sync::Arc;

use bytes::Bytes;
use tenfuse_host::Sources;
use tenfuse_ir::graph::{Given, Scope, Source};
use tenfuse_ir::{Error, Graph, Guard, Port, Result};

use crate::custom::Operators;
use crate::external::ExternalData;
use crate::fold::{Assumed, Presumed};
use crate::inputs::Input;
use crate::{file, fit, keys, model};

/// All that an import reads. The model is decoded anew each time, since few are ever imported twice.
#[derive(Clone)]
pub(crate) struct File {
    pub bytes: Bytes,
    pub external: ExternalData,
    pub custom: Operators,
}

/// What one graph of a model relies on.
pub(crate) struct Reliance {
    pub declared: Vec<Input>,
    pub ports: Vec<Port>,
    pub assumed: Assumed,
    pub presumed: Presumed,
}

struct Kept {
    file: File,
    files: Sources,
    reliance: Reliance,
}

impl File {
    pub fn import(mut self, given: &Given<'_>) -> Result<Graph> {
        let model = file::decode_model(self.bytes.clone())?;
        let (graph, reliance) = model::import(&model, &mut self.external, &self.custom, given)?;
        let files = Sources::of(self.external.open_all(&model).chain([&*self.bytes]));
        Ok(graph.with_source(Arc::new(Kept { file: self, files, reliance })))
    }
}

impl Source for Kept {
    fn serves(&self, given: &Given<'_>) -> bool {
        let Reliance { declared, ports, assumed, presumed } = &self.reliance;
        let given = fit::with_defaults(declared, given);
        let sizes = given.sizes(ports);
        !(given.scope == Scope::Exact && presumed.of_data)
            && fit::ports(declared, &given) == *ports
            && presumed.allows(&sizes)
            && assumed
                .iter()
                .all(|(key, was)| keys::value(key, &given, &sizes).as_ref() == Some(was))
    }

    fn excuses(&self, error: &Error) -> bool {
        self.reliance.presumed.excuses(error)
    }

    fn presumes_ranks(&self) -> bool {
        self.reliance.presumed.of_ranks.is_some()
    }

    fn presumes(&self, guard: &Guard) -> bool {
        self.reliance.presumed.complaints.contains(&*guard.complaint)
    }

    fn needs_checks(&self, output: &str) -> bool {
        self.reliance.presumed.reliant.contains(output)
    }

    fn build(&self, given: &Given<'_>) -> Result<Graph> {
        self.files.guard(|| self.file.clone().import(given))
    }
}
