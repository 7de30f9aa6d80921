//! The choices that compiling offers.

use std::fmt;
use std::sync::Arc;

use tenfuse_ir::graph::{Numerics, Precompiled, Record};
use tenfuse_ir::{DType, Graph, Result, Target};
use tenfuse_passes::{Pipeline, Precision};

use crate::{TuneOptions, Tuning};

/// How to compile. The defaults are the best target present, every core, and every optimisation.
///
/// A graph from a `.tfx` file has defaults of its own for the options that affect results: its
/// precision with the nodes kept in f32, its optimisation level with the passes left out, and TF32.
#[derive(Clone)]
pub struct CompileOptions {
    pub(crate) target: Choice,
    pub(crate) threads: Option<usize>,
    pub(crate) arch: Option<String>,
    pub(crate) numerics: Numerics,
    pub(crate) precompiled: Option<Arc<Precompiled>>,
    pub(crate) custom_passes: Vec<Arc<CustomPass>>,
    /// The names of outputs, each with an input that it should overwrite when it is carried.
    pub(crate) updates: Vec<(String, String)>,
    pub(crate) outlives_files: bool,
    pub(crate) tune: Option<TuneOptions>,
    /// What tuning has chosen, from the graph's file and from compiling it.
    pub(crate) records: Arc<[Record]>,
    /// The report, in the options of a module that has been tuned.
    pub(crate) tuning: Option<Arc<Tuning>>,
}

type CustomPass = dyn Fn(&Graph) -> Result<Graph> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Choice {
    Named(String),
    Custom(Arc<dyn Target>),
}

impl Default for CompileOptions {
    fn default() -> Self {
        Self {
            target: Choice::Named("auto".into()),
            threads: None,
            arch: None,
            numerics: Numerics::default(),
            precompiled: None,
            custom_passes: Vec::new(),
            updates: Vec::new(),
            outlives_files: false,
            tune: None,
            records: Arc::default(),
            tuning: None,
        }
    }
}

impl CompileOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses a target by name: `auto`, `cpu`, `cuda`, `cuda:N` or `interp`.
    #[must_use]
    pub fn target(self, name: &str) -> Self {
        Self { target: Choice::Named(name.into()), ..self }
    }

    /// Compiles for a target from another crate: see [`extend`](crate::extend).
    #[must_use]
    pub fn custom_target(self, target: Arc<dyn Target>) -> Self {
        Self { target: Choice::Custom(target), ..self }
    }

    /// Limits the CPU threads that compile and run the model. The default is `OMP_NUM_THREADS` if
    /// that is set, and otherwise the cores that the process may use.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Makes a module copy the weights that its calls would read from a mapped file. Unlike
    /// [`LoadOptions::own_weights`](crate::LoadOptions::own_weights), this never holds a weight
    /// twice. But saving the module, or compiling a deferred graph, still needs the file.
    #[doc(hidden)]
    #[must_use]
    pub fn outlive_files(self) -> Self {
        Self { outlives_files: true, ..self }
    }

    /// Chooses the GPU architecture, such as `sm_90`, in place of the device's own. The CPU
    /// ignores it.
    #[must_use]
    pub fn arch(self, arch: &str) -> Self {
        Self { arch: Some(arch.into()), ..self }
    }

    /// Lets a GPU round the operands of f32 contractions to TF32, which keeps 10 bits of each
    /// fraction, in order to use its tensor cores. The CPU ignores it.
    #[must_use]
    pub fn tf32(mut self, tf32: bool) -> Self {
        self.numerics.tf32 = Some(tf32);
        self
    }

    /// Mixes f32 with [`DType::F16`] or [`DType::BF16`]. A GPU gives its contractions half operands,
    /// and the CPU stores its weights in half. Inputs and outputs keep their types, and what leads
    /// to a sine or cosine stays in f32. The interpreter ignores it. [`DType::F32`] mixes nothing.
    #[must_use]
    pub fn precision(mut self, half: DType) -> Self {
        self.numerics.precision = Some(half);
        self
    }

    /// Exempts a source node or a weight from [`CompileOptions::precision`]. Compiling fails if the
    /// model has none of this name.
    #[must_use]
    pub fn keep_f32(mut self, name: &str) -> Self {
        self.numerics.kept_in_f32.push(name.into());
        self
    }

    /// Sets the optimisation level: 0 for no optional rewrites and no fusion, 1 adds fusion and
    /// exact simplifications, 2 recognises composites, and 3 also folds scales into weights.
    #[must_use]
    pub fn opt_level(mut self, opt_level: u8) -> Self {
        self.numerics.opt_level = Some(opt_level);
        self
    }

    /// Times the target's other ways to run each contraction, and uses those that clearly win. Results
    /// may then differ in their last bits. The winners are kept in the cache folder, for the next
    /// compilation that tunes, and in a saved `.tfx` file, which always uses them on the same machine.
    #[must_use]
    pub fn tune(self, tune: bool) -> Self {
        Self { tune: tune.then(TuneOptions::new), ..self }
    }

    /// As [`CompileOptions::tune`], with a budget or the sizes to tune for.
    #[must_use]
    pub fn tune_with(self, options: &TuneOptions) -> Self {
        Self { tune: Some(options.clone()), ..self }
    }

    /// Runs a pass from another crate on each function, after the simplifying passes: see
    /// [`extend`](crate::extend). The interpreter runs no passes.
    #[must_use]
    pub fn custom_pass(
        mut self,
        pass: impl Fn(&Graph) -> Result<Graph> + Send + Sync + 'static,
    ) -> Self {
        self.custom_passes.push(Arc::new(pass));
        self
    }

    /// Leaves a pass out, to find a faulty one. An unknown name fails with a list of the passes.
    #[must_use]
    pub fn disable_pass(mut self, name: &str) -> Self {
        self.numerics.disabled_passes.push(name.into());
        self
    }

    /// Whether the target that these options choose always gives the same bits for the same inputs.
    #[doc(hidden)]
    pub fn is_deterministic(&self) -> Result<bool> {
        Ok(crate::targets::select(self)?.is_none_or(|target| target.is_deterministic()))
    }

    /// These options, completed by what the graph's file held.
    pub(crate) fn for_graph(&self, graph: &Graph) -> Self {
        let Some(saved) = graph.extras() else { return self.clone() };
        let numerics = self.numerics.or(&saved.numerics);
        // Records that are here already include the file's.
        let records = if self.records.is_empty() { &saved.records } else { &self.records }.clone();
        Self { numerics, precompiled: saved.precompiled.clone(), records, ..self.clone() }
    }

    /// The passes that these options choose for a graph.
    pub(crate) fn pipeline(&self, graph: &Graph) -> Result<Pipeline> {
        let Numerics { precision, kept_in_f32, opt_level, disabled_passes, .. } =
            self.for_graph(graph).numerics;
        // A deferred graph has no nodes yet, so each variant checks the names.
        let kept = if graph.is_deferred() { &[] } else { &kept_in_f32[..] };
        let precision = Precision::new(graph, precision.filter(|&x| x != DType::F32), kept)?;
        let level = opt_level.unwrap_or(Pipeline::HIGHEST_LEVEL);
        Ok(Pipeline::new(level, &disabled_passes)?.with_precision(precision))
    }
}

impl fmt::Debug for CompileOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = match &self.target {
            Choice::Named(name) => name,
            Choice::Custom(target) => target.name(),
        };
        f.debug_struct("CompileOptions")
            .field("target", &target)
            .field("threads", &self.threads)
            .field("arch", &self.arch)
            .field("numerics", &self.numerics)
            .field("tune", &self.tune)
            .finish()
    }
}
