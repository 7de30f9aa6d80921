//! Telling a target how a decoder launches each kernel.
//!
//! A decoding step is hundreds of small kernels, and on a GPU their launches take longer than their
//! work. [`tenfuse_ir::kernel::Usage`] lets a target run several in one launch, and replay a step
//! although its lengths have changed.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tenfuse_ir::kernel::{Kernel, StoreMode};
use tenfuse_ir::program::{Action, Function, Instr};
use tenfuse_ir::{Atom, Size};

/// The most kernels before the end of a chain, which bounds the code that is compiled twice.
const LONGEST: usize = 8;

/// Notes the usage of the kernels that `main` launches, and returns the positions in `code` of each
/// chain, whose buffers must not share memory.
pub(super) fn note(kernels: &mut [Kernel], main: &Function, code: &[Instr]) -> Vec<Range<usize>> {
    let steady = steady_symbols(main);
    let grows =
        |size: &Size| size.any(&mut |x| matches!(x, Atom::Symbol(x) if !steady.contains(x)));
    let (mut chains, mut recent) = (Vec::new(), Vec::<(usize, usize)>::new());
    for (time, instr) in code.iter().enumerate() {
        let Action::Launch(call) = &instr.action else {
            recent.clear();
            continue;
        };
        // A step leaves these out, since its cache grows in place.
        if call.moves {
            continue;
        }
        let kernel = &mut kernels[call.kernel];
        kernel.usage.grows |= call.sizes.iter().any(|&reg| grows(&main.sizes[reg]));
        let scatters = kernel.stores.iter().any(|store| store.mode != StoreMode::Unique);
        if kernel.anchor.is_none() && !scatters {
            recent.push((time, call.kernel));
            continue;
        }
        let members = &recent[recent.len().saturating_sub(LONGEST)..];
        if let (Some(_), Some(&(start, _))) = (&kernel.anchor, members.first()) {
            let chain = members.iter().map(|&(_, kernel)| kernel).collect();
            if !kernel.usage.chains.contains(&chain) {
                kernel.usage.chains.push(chain);
            }
            chains.push(start..time + 1);
        }
        recent.clear();
    }
    chains
}

/// The symbols in the shape of what each call appends, such as the batch and the new tokens.
fn steady_symbols(main: &Function) -> FxHashSet<Arc<str>> {
    let mut symbols = FxHashSet::default();
    for append in &main.appends {
        let mut added = main.outputs[append.output].ty.shape.clone();
        added[append.axis] = &added[append.axis] - &main.inputs[append.input].ty.shape[append.axis];
        for size in &added {
            size.visit(&mut |atom| {
                if let Atom::Symbol(symbol) = atom {
                    symbols.insert(symbol.clone());
                }
            });
        }
    }
    symbols
}
