//! What a model's file holds besides its graph.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::DType;
use crate::kernel::Choice;

/// What a graph brings from its file, to be used when it is compiled or saved again.
#[derive(Default)]
pub struct Extras {
    /// The defaults for compiling it.
    pub numerics: Numerics,
    /// Its kernels, if they were compiled for a GPU.
    pub precompiled: Option<Arc<Precompiled>>,
    /// The ONNX model to save in place of a graph whose text would not serve every call.
    pub onnx: Option<Bytes>,
    /// What tuning chose for its kernels, on any machines.
    pub records: Arc<[Record]>,
}

/// What tuning chose for one kernel on one machine.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Record {
    /// The machine, with the version of tenfuse.
    pub machine: Arc<str>,
    /// A hash of the kernel, without its choices.
    pub kernel: u64,
    /// The choice. It comes from a file, so its candidate may be unknown.
    pub choice: Choice,
}

/// Leaves out the model and the machine code, which may run to gigabytes.
impl fmt::Debug for Extras {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Extras").field("numerics", &self.numerics).finish_non_exhaustive()
    }
}

/// The options that affect results, as far as they have been given.
#[derive(Clone, Debug, Default)]
pub struct Numerics {
    /// Whether a GPU may round the operands of f32 contractions to TF32.
    pub tf32: Option<bool>,
    /// The half type to mix with f32.
    pub precision: Option<DType>,
    /// The source nodes and weights that `precision` does not apply to.
    pub kept_in_f32: Vec<String>,
    /// The optimisation level.
    pub opt_level: Option<u8>,
    /// The passes to leave out of that level.
    pub disabled_passes: Vec<String>,
}

impl Numerics {
    /// These options, with those that were not given taken from `saved`.
    #[must_use]
    pub fn or(&self, saved: &Self) -> Self {
        let joined = |own: &[String], saved: &[String], is_replaced: bool| {
            let more = saved.iter().filter(|name| !is_replaced && !own.contains(name));
            own.iter().chain(more).cloned().collect()
        };
        Self {
            tf32: self.tf32.or(saved.tf32),
            precision: self.precision.or(saved.precision),
            kept_in_f32: joined(&self.kept_in_f32, &saved.kept_in_f32, self.precision.is_some()),
            opt_level: self.opt_level.or(saved.opt_level),
            disabled_passes: joined(
                &self.disabled_passes,
                &saved.disabled_passes,
                self.opt_level.is_some(),
            ),
        }
    }
}

/// A model's kernels, compiled for one architecture.
#[derive(Debug)]
pub struct Precompiled {
    /// The architecture's number, such as 90 for `sm_90`.
    pub arch: u32,
    /// The results of each run of the compiler, each of several functions.
    pub binaries: Vec<Binary>,
}

/// Machine code, with the text that it was compiled from.
#[derive(Debug)]
pub struct Binary {
    /// The text. The code is used only in place of compiling this very text.
    pub source: String,
    /// What the compiler made of it.
    pub code: Vec<u8>,
}
