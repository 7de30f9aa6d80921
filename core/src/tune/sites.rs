//! The contractions that a call would launch, found from the sizes of its inputs without running it.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tenfuse_ir::graph::Control;
use tenfuse_ir::kernel::StoreMode;
use tenfuse_ir::program::{Action, BufferId, Call, Dense, Function, Instr, Program, Storage};
use tenfuse_ir::{Atom, Bindings, DType, Origin, Result, Tensor, TensorType};

use crate::profile::operations;

/// Functions may call each other without end, so the search enters only so many, and only so deep.
const MOST_ENTRIES: usize = 4096;
const DEEPEST: usize = 16;

/// The launches of one kernel that do the same amount of work. The model's guards hold for them, so
/// the kernel stays within buffers of these sizes.
pub(super) struct Site<'a> {
    pub kernel: usize,
    /// The size arguments of the first.
    pub sizes: Vec<i64>,
    /// Those that the work depends on, after their positions.
    pub relevant: Vec<(usize, i64)>,
    pub buffers: Vec<Argument<'a>>,
    /// The bytes of weights and inputs that the model reads between two uses of the same ones.
    pub footprint: usize,
    pub origin: &'a Origin,
    /// How many there are. A loop's body counts once.
    pub launches: u64,
    /// The operations of each.
    pub flops: u64,
}

/// A buffer argument.
pub(super) struct Argument<'a> {
    pub bytes: usize,
    pub constant: Option<&'a Tensor>,
    /// Whether it is a weight or an input, which no kernel has just written.
    pub is_cold: bool,
}

/// The sites of some calls, those with the most work first. Any whose sizes depend on data are missing.
pub(super) fn find<'a>(
    program: &'a Program,
    constants: &'a [Tensor],
    calls: &[Bindings],
) -> Vec<Site<'a>> {
    let (sites, positions) = Default::default();
    let mut search = Search { program, constants, sites, positions, entries: 0 };
    for call in calls {
        search.entries = 0;
        let weights = constants.iter().map(|tensor| tensor.bytes().len());
        let footprint = weights.fold(input_bytes(program.main(), call), usize::saturating_add);
        search.function(program.main(), &mut call.clone(), footprint, 0);
    }
    search.sites.sort_by_key(|site| Reverse(site.flops.saturating_mul(site.launches)));
    search.sites
}

fn input_bytes(function: &Function, sizes: &Bindings) -> usize {
    let each = function.inputs.iter().filter_map(|port| sizes.count(&port.ty.bytes()).ok());
    each.fold(0, usize::saturating_add)
}

type Shapes = Vec<(DType, Vec<usize>)>;

fn shapes<'a>(types: impl Iterator<Item = &'a TensorType>, sizes: &Bindings) -> Option<Shapes> {
    types.map(|ty| Some((ty.dtype, sizes.shape(&ty.shape).ok()?))).collect()
}

struct Search<'a> {
    program: &'a Program,
    constants: &'a [Tensor],
    sites: Vec<Site<'a>>,
    positions: FxHashMap<(usize, Vec<(usize, i64)>), usize>,
    entries: usize,
}

impl<'a> Search<'a> {
    /// Follows a function as far as its guards are known to hold. Gives its outputs' shapes, if it
    /// gets to the end and they are known.
    fn function(
        &mut self,
        function: &'a Function,
        sizes: &mut Bindings,
        footprint: usize,
        depth: usize,
    ) -> Option<Shapes> {
        for Instr { origin, action, .. } in &function.code {
            match action {
                Action::Check(guards) => {
                    guards.iter().try_for_each(|it| sizes.check(it, &function.inputs)).ok()?;
                }
                // An error means that a size is unknown.
                Action::Launch(call) => {
                    drop(self.launch(function, (call, origin), sizes, footprint))
                }
                Action::Invoke { control, operands, results, .. } => {
                    if let Some(found) = self.invoke(control, operands, sizes, footprint, depth) {
                        let types = results.iter().map(|&result| &function.buffers[result].ty);
                        sizes.bind_results(types.zip(found.iter().map(|it| &it.1[..]))).ok()?;
                    }
                }
                _ => {}
            }
        }
        shapes(function.outputs.iter().map(|port| &port.ty), sizes)
    }

    /// Follows both branches, or the first iteration of a loop.
    fn invoke(
        &mut self,
        control: &Control<usize>,
        operands: &[Dense],
        outer: &Bindings,
        footprint: usize,
        depth: usize,
    ) -> Option<Shapes> {
        let arguments = shapes(operands[control.conditions()..].iter().map(|it| &it.ty), outer)?;
        let (program, is_loop) = (self.program, matches!(control, Control::Loop { .. }));
        let mut enter = |callee: &'a Function| {
            self.entries += 1;
            (self.entries <= MOST_ENTRIES && depth < DEEPEST).then_some(())?;
            let mut sizes = Bindings::default();
            sizes.inherit(outer, &callee.inherited).ok()?;
            sizes.bind(&callee.inputs, arguments.iter().map(|it| (it.0, &it.1[..]))).ok()?;
            // A loop comes back to its weights after one iteration, and not after the whole model.
            let own = callee.buffers.keys().filter_map(|id| self.argument(callee, id, &sizes).ok());
            let own = own.filter(|it| it.is_cold).map(|it| it.bytes).fold(0, usize::saturating_add);
            self.function(callee, &mut sizes, if is_loop { own } else { footprint }, depth + 1)
        };
        let mut results = None;
        for &callee in control.functions() {
            results = results.or(enter(&program.functions[callee]));
        }
        results.filter(|_| !is_loop)
    }

    fn argument(&self, of: &Function, buffer: BufferId, sizes: &Bindings) -> Result<Argument<'a>> {
        let buffer = &of.buffers[buffer];
        Ok(match buffer.storage {
            Storage::Constant(position) => {
                let tensor = &self.constants[position];
                Argument { bytes: tensor.bytes().len(), constant: Some(tensor), is_cold: true }
            }
            storage => Argument {
                bytes: sizes.count(&buffer.ty.bytes())?,
                constant: None,
                is_cold: matches!(storage, Storage::Input(_)),
            },
        })
    }

    fn launch(
        &mut self,
        function: &Function,
        (call, origin): (&Call, &'a Origin),
        bindings: &Bindings,
        footprint: usize,
    ) -> Result<()> {
        let kernel = &self.program.kernels[call.kernel];
        // On made-up indices a scatter would collide more or less than it does in the model, and
        // which write wins need not be the same twice.
        let scatters = kernel.stores.iter().any(|store| store.mode != StoreMode::Unique);
        if kernel.anchor.is_none() || scatters {
            return Ok(());
        }
        let sizes = call.sizes.iter().map(|&reg| bindings.evaluate(&function.sizes[reg]));
        let (sizes, work) = (sizes.collect::<Result<Vec<_>>>()?, operations(kernel));
        let buffers = call.buffers.iter().map(|&buffer| self.argument(function, buffer, bindings));
        let buffers = buffers.collect::<Result<_>>()?;
        let Some(flops @ 1..) = work.evaluate_params(&sizes) else { return Ok(()) };
        let matters = |&(position, _): &(usize, i64)| {
            work.any(
                &mut |it| matches!(it, Atom::Param { index, .. } if *index as usize == position),
            )
        };
        let relevant = Vec::from_iter(sizes.iter().copied().enumerate().filter(matters));
        let position =
            *self.positions.entry((call.kernel, relevant.clone())).or_insert_with(|| {
                let (kernel, flops) = (call.kernel, flops as u64);
                let site = Site {
                    kernel,
                    sizes,
                    relevant,
                    buffers,
                    footprint,
                    origin,
                    launches: 0,
                    flops,
                };
                self.sites.push(site);
                self.sites.len() - 1
            });
        self.sites[position].launches += 1;
        Ok(())
    }
}
