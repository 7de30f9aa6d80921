//! Refusing whatever was computed from a file that has changed.

use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use tenfuse_ir::{Graph, Op, Result, ensure, error};

use super::Mapping;

/// The mapped files that some data lies in.
#[derive(Clone, Default)]
pub struct Sources(Vec<Arc<Mapping>>);

impl Sources {
    /// The files of any of these bytes.
    pub fn of<'a>(data: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let data = data.into_iter().filter(|bytes| !bytes.is_empty());
        let mut all: Vec<_> = data.filter_map(|bytes| Mapping::at(bytes.as_ptr().addr())).collect();
        all.sort_unstable_by_key(Arc::as_ptr);
        all.dedup_by_key(|mapping| Arc::as_ptr(mapping));
        Self(all)
    }

    /// The files of a graph's weights, constants and defaults.
    pub fn of_graph(graph: &Graph) -> Self {
        let nodes = [graph].into_iter().chain(graph.functions().values()).flat_map(Graph::nodes);
        let held = nodes.filter_map(|(_, node)| match &node.op {
            Op::Constant(tensor) | Op::Weight { tensor, .. } => Some(tensor),
            _ => None,
        });
        let defaults = graph.inputs().iter().filter_map(|input| input.default.as_ref());
        Self::of(held.chain(defaults).map(|tensor| tensor.bytes()))
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether this file is one of them.
    pub fn includes(&self, path: &Path) -> bool {
        let is_at =
            |place| self.0.iter().any(|x| x.path.canonicalize().is_ok_and(|own| own == place));
        path.canonicalize().is_ok_and(is_at)
    }

    /// Fails if a file is no longer as it was when it was mapped.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|mapping| {
            let path = mapping.path.display();
            let is_intact = mapping.is_intact();
            ensure!(
                is_intact.map_err(|cause| error!(Io, "{path}: cannot read the file: {cause}"))?,
                Io,
                "{path}: the file has changed since the model was loaded, and its weights with it; \
                 load it again, with `own_weights` if it may change again"
            );
            Ok(())
        })
    }

    /// Does work that reads the files, and fails if one changed before it ended.
    pub fn guard<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        // If a file changes during the work, one constant may be read with two values, and anything
        // may then fail or panic. The change is the real cause, so it is what gets reported.
        let result = catch_unwind(AssertUnwindSafe(work));
        self.check()?;
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Mapping {
    fn is_intact(&self) -> io::Result<bool> {
        let is_current = match &self.file {
            Some(file) => self.version.is_current(file, &self.path)?,
            None => match File::open(&self.path) {
                Ok(file) => {
                    !self.version.is_of(&file)? || self.version.is_current(&file, &self.path)?
                }
                // A file that was removed or replaced keeps its contents for those who map it.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => true,
                Err(cause) => return Err(cause),
            },
        };
        if !is_current {
            self.is_lost.store(true, Release);
        }
        Ok(!self.is_lost.load(Acquire))
    }
}
