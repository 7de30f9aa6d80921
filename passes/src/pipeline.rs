//! The passes, in order.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tenfuse_ir::{Claim, Graph, Result, Target, ensure, list};

use crate::contractions::shape_contractions;
use crate::convolutions::{flatten_volumes, gather_weights};
use crate::fuse::{Fused, fuse};
use crate::legalize::legalize;
use crate::loops::lighten_loops;
use crate::precision::{Precision, mix_precision};
use crate::projections::{merge_narrow_projections, merge_projections};
use crate::quantized::{move_codes, recognize_quantized, tabulate};
use crate::reductions::split_reductions;
use crate::sampling::interleave_channels;
use crate::simplify::{
    Evaluate, algebra, common_subexpressions, cut_views, dead_code, drop_custom_gradients,
    equal_sizes, fold_constants, fold_inlined_constants, fold_products, fold_scales, freeze,
    recognize, recognize_attention, simplify_inference,
};
use crate::slices::hoist_slices;
use crate::windows::separate_windows;

/// A pass's name, the lowest level that runs it, and its function.
type Pass = (&'static str, u8, fn(&Graph) -> Result<Graph>);

const FOLD: Pass = ("fold-constants", 1, fold_constants);
const ALGEBRA: Pass = ("algebra", 1, algebra);
const CSE: Pass = ("cse", 1, common_subexpressions);
const GATHER_WEIGHTS: Pass = ("gather-weights", 1, gather_weights);
/// This comes after all folding, which would join the weights while the model is still whole.
const MERGE: Pass = ("merge-projections", 2, merge_projections);
const DCE: Pass = ("dce", 1, dead_code);

/// Later passes rely on these, so they cannot be disabled.
const PREPARE: &[Pass] = &[("freeze", 0, freeze), ("cut-views", 0, cut_views)];
const SIMPLIFY: &[Pass] = &[
    ("simplify-inference", 1, simplify_inference),
    ("equal-sizes", 1, equal_sizes),
    ("move-codes", 1, move_codes),
    ("quantized", 1, recognize_quantized),
    ALGEBRA,
    FOLD,
    ALGEBRA,
    CSE,
    ("tabulate", 2, tabulate),
    ("recognize", 2, recognize),
    ("attention", 2, recognize_attention),
    ("hoist-slices", 2, hoist_slices),
    ("fold-scales", 3, fold_scales),
    ("flatten-volumes", 1, flatten_volumes),
    FOLD,
    GATHER_WEIGHTS,
    DCE,
];
/// This pass takes a graph together with its functions.
const LOOPS: (&str, u8) = ("loops", 2);
/// What moves into or out of a loop meets new neighbours.
const AFTER_LOOPS: &[Pass] = &[ALGEBRA, FOLD, CSE, GATHER_WEIGHTS, DCE];
/// Legalising leaves casts of weights to fold, and views to merge.
const TIDY: &[Pass] = &[
    ("shape-contractions", 1, shape_contractions),
    ALGEBRA,
    (FOLD.0, FOLD.1, fold_inlined_constants),
    CSE,
    MERGE,
];
/// For a target whose launches are dear.
const CHAINED: &[Pass] = &[(MERGE.0, MERGE.1, merge_narrow_projections)];
const SPLIT: &[Pass] = &[("split-reductions", 2, split_reductions)];
/// For a target that has vectors within one thread.
const SERIAL: &[Pass] =
    &[("separate-windows", 2, separate_windows), ("interleave-channels", 2, interleave_channels)];
const PRODUCTS: (&str, u8) = ("fold-products", 2);
/// How many products may lead up to one that is still computed once.
const PRODUCT_DEPTH: usize = 4;
const FUSE: (&str, u8) = ("fuse", 1);

/// Which passes run, and how long each has taken.
#[derive(Clone, Debug)]
pub struct Pipeline {
    level: u8,
    disabled: Vec<String>,
    precision: Option<Precision>,
    times: Vec<(&'static str, Duration)>,
}

impl Pipeline {
    /// The highest optimisation level.
    pub const HIGHEST_LEVEL: u8 = 3;

    /// Runs the passes of an optimisation level, except those named.
    pub fn new(level: u8, disabled: &[String]) -> Result<Self> {
        let highest = Self::HIGHEST_LEVEL;
        ensure!(level <= highest, Input, "optimisation levels go up to {highest}, not {level}");
        let names = Self::pass_names();
        for name in disabled {
            let known = names.contains(&name.as_str());
            ensure!(known, Input, "there is no pass '{name}'; choose from {}", list(&names));
        }
        Ok(Self { level, disabled: disabled.into(), precision: None, times: Vec::new() })
    }

    /// Makes [`Pipeline::legalize`] mix precisions.
    #[must_use]
    pub fn with_precision(self, precision: Option<Precision>) -> Self {
        Self { precision, ..self }
    }

    /// The passes that can be disabled, in order of first use.
    pub fn pass_names() -> Vec<&'static str> {
        let mut names = Vec::new();
        let of = |passes: &'static [Pass]| passes.iter().map(|pass| pass.0);
        let legal = of(SPLIT).chain(of(TIDY)).chain(of(SERIAL));
        for name in of(SIMPLIFY).chain([LOOPS.0, PRODUCTS.0]).chain(legal).chain([FUSE.0]) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// The time that each step so far took, in order.
    pub fn times(&self) -> &[(&'static str, Duration)] {
        &self.times
    }

    /// Runs and times a step.
    pub fn timed<T>(&mut self, name: &'static str, step: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = step();
        self.times.push((name, start.elapsed()));
        result
    }

    /// Freezes the weights and applies the rewrites that hold for every target.
    pub fn simplify(&mut self, graph: &Graph) -> Result<Graph> {
        let graph = self.timed("drop-custom-gradients", || drop_custom_gradients(graph))?;
        let prepared = self.apply(PREPARE, graph)?;
        let graph = self.apply(SIMPLIFY, prepared)?;
        if graph.functions().is_empty() || !self.runs(LOOPS.0, LOOPS.1) {
            return Ok(graph);
        }
        let lighter = self.timed(LOOPS.0, || lighten_loops(&graph))?;
        self.apply(AFTER_LOOPS, lighter)
    }

    /// Replaces large products of constants by what `evaluate` makes of a graph of them.
    pub fn fold_products(&mut self, mut graph: Graph, evaluate: Evaluate<'_>) -> Result<Graph> {
        let work = Cell::new(0);
        for _ in 0..if self.runs(PRODUCTS.0, PRODUCTS.1) { PRODUCT_DEPTH } else { 0 } {
            let (before, fold) = (work.get(), |f: &Graph| fold_products(f, evaluate, &work));
            graph = self.timed(PRODUCTS.0, || graph.map_functions(fold))?;
            if work.get() == before {
                break;
            }
            graph = self.apply(&[FOLD, DCE], graph)?;
        }
        Ok(graph)
    }

    /// Reduces a graph to what the target can run.
    pub fn legalize(&mut self, graph: &Graph, target: &dyn Target) -> Result<Graph> {
        let mixed = self.precision.clone().map(|precision| {
            self.timed("mixed precision", || mix_precision(graph, &precision, target))
        });
        let mixed = mixed.transpose()?;
        let graph = mixed.as_ref().unwrap_or(graph);
        // This comes before composites are inlined, so that a normalisation stays one kernel.
        let split = target.reduces_rows_serially().then(|| self.apply(SPLIT, graph.clone()));
        let split = split.transpose()?;
        let graph = split.as_ref().unwrap_or(graph);
        let legal = self.timed("legalize", || graph.map_functions(|f| legalize(f, target)))?;
        let tidy = self.apply(TIDY, legal)?;
        let tidy = self.apply(if target.claims(Claim::Chains) { CHAINED } else { &[] }, tidy)?;
        self.apply(if target.reduces_rows_serially() { SERIAL } else { &[] }, tidy)
    }

    /// Groups the nodes of a legalised graph into kernels.
    pub fn fuse<'a>(&mut self, graph: &'a Graph) -> Fused<'a> {
        let enabled = self.runs(FUSE.0, FUSE.1);
        self.timed(FUSE.0, || fuse(graph, enabled))
    }

    fn runs(&self, name: &str, level: u8) -> bool {
        level <= self.level && !self.disabled.iter().any(|disabled| disabled == name)
    }

    fn apply(&mut self, passes: &[Pass], mut graph: Graph) -> Result<Graph> {
        for &(name, level, pass) in passes {
            if self.runs(name, level) {
                graph = self.timed(name, || graph.map_functions(pass))?;
                if cfg!(debug_assertions) {
                    graph.verify().map_err(|error| error.at(format_args!("after {name}")))?;
                }
            }
        }
        Ok(graph)
    }
}
