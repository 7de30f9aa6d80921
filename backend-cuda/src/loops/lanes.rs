//! Giving each thread neighbouring points of the last axis, so that it moves 16 bytes at a time.

use std::collections::BTreeMap;

use tenfuse_ir::kernel::{Dependence, Expr, Kernel, PerReg, Reg, StoreMode};
use tenfuse_ir::{Atom, Result, Size, ensure};

use crate::code::{Code, put};
use crate::plan::Call;

/// The widest access that a thread can make.
const VECTOR_BYTES: usize = 16;
/// The body is unrolled over the lanes, and more would cost registers and compile time.
const MOST_LANES: usize = 8;

/// How many points a thread takes at once, and what that asks of a launch.
#[derive(Clone, Debug)]
pub(super) struct Lanes {
    /// A power of two. Above 1, every store that varies along the last axis is a vector.
    pub width: usize,
    /// The loads that are vectors.
    pub loads: Vec<Reg>,
    /// The sizes that must be multiples of the width, and are not known to be.
    pub multiples: Vec<Size>,
    /// The buffers that vectors access, and the alignment in bytes that each needs.
    aligned: Vec<(usize, usize)>,
}

impl Lanes {
    /// One point at a time, which suits any launch.
    pub fn single() -> Self {
        Self { width: 1, loads: Vec::new(), multiples: Vec::new(), aligned: Vec::new() }
    }

    /// The widest lanes that some launch could use. Unless the caller can handle a `ragged` end,
    /// they must divide the last axis.
    pub fn widest(kernel: &Kernel, ragged: bool) -> Self {
        if kernel.axes.is_empty() || kernel.stores.iter().any(|s| s.mode != StoreMode::Unique) {
            return Self::single();
        }
        let regs = kernel.dependences();
        let widths = (1..=natural_width(kernel, &regs).ilog2()).rev().map(|bits| 1 << bits);
        let mut feasible = widths.filter_map(|width| Self::at(kernel, &regs, width, ragged));
        feasible.next().unwrap_or_else(Self::single)
    }

    /// Lanes of one width, if some launch could use them.
    pub fn at(
        kernel: &Kernel,
        regs: &PerReg<Dependence>,
        width: usize,
        ragged: bool,
    ) -> Option<Self> {
        let axis = kernel.axes.len() - 1;
        let (mut lanes, extent) = (Self { width, ..Self::single() }, &kernel.axes[axis].extent);
        if extent.as_usize().is_some_and(|extent| extent < width) {
            return None;
        }
        if !ragged {
            lanes.require(vec![extent.clone()])?;
        }
        let varies = |reg: Reg| regs[reg].axes >> axis & 1 != 0;
        let mut access = |buffer: usize, index: &Size| {
            let looked_up = index.any(&mut |atom| {
                matches!(atom, Atom::Checked { reg, .. } if varies(Reg::from_u32(*reg)))
            });
            index.stride(axis as u32).filter(|stride| *stride == 1 && !looked_up)?;
            lanes.require(coefficients(&(index - kernel.position(axis))))?;
            let bytes = width * kernel.buffers[buffer].dtype.bytes();
            lanes.aligned.push((buffer, bytes.min(VECTOR_BYTES)));
            Some(())
        };
        for store in &kernel.stores {
            let along = Dependence::of_index(&store.index, regs).axes;
            let once_per_row = kernel.reduced_axes() != 0 && along & kernel.reduced_axes() == 0;
            if !once_per_row {
                access(store.buffer, &store.index)?;
            }
        }
        let loads = kernel.body.keys().filter(|&reg| match &kernel.body[reg].expr {
            Expr::Load { buffer, index, when } if !when.is_some_and(varies) => {
                access(*buffer, index).is_some()
            }
            _ => false,
        });
        lanes.loads = loads.collect();
        (!lanes.aligned.is_empty()).then_some(lanes)
    }

    /// Asks for all these sizes to be multiples of the width, unless one never is.
    fn require(&mut self, sizes: Vec<Size>) -> Option<()> {
        let verdicts: Vec<_> = sizes.iter().map(|size| self.divides(size)).collect();
        if verdicts.contains(&Some(false)) {
            return None;
        }
        for (size, verdict) in sizes.into_iter().zip(verdicts) {
            if verdict.is_none() && !self.multiples.contains(&size) {
                self.multiples.push(size);
            }
        }
        Some(())
    }

    /// Whether the width divides a size, if that is the same at every launch.
    pub fn divides(&self, size: &Size) -> Option<bool> {
        let width = self.width as i64;
        let fixed = size.terms().iter().all(|term| term.coefficient % width == 0);
        fixed.then(|| size.offset() % width == 0)
    }

    /// Whether a launch's sizes allow these lanes.
    pub fn suit(&self, call: &Call) -> Result<bool> {
        for size in &self.multiples {
            if call.size(size)? % self.width as i64 != 0 {
                return Ok(false);
            }
        }
        // `Memory` guarantees a stricter alignment, so no function is compiled just for a
        // misaligned buffer.
        let aligned = self.aligned.iter().all(|&(buffer, bytes)| call.is_aligned(buffer, bytes));
        ensure!(aligned || !self.multiples.is_empty(), Internal, "a CUDA buffer is misaligned");
        Ok(aligned)
    }

    /// What to append to the name of a function that uses these lanes.
    pub fn suffix(&self) -> String {
        if self.width == 1 { String::new() } else { format!("_x{}", self.width) }
    }

    /// These axes, with the last one counting groups of lanes.
    pub fn grouped(&self, mut axes: Vec<(String, Size)>) -> Vec<(String, Size)> {
        if let Some((name, extent)) = axes.last_mut().filter(|_| self.width > 1) {
            *name += "_group";
            let exact = extent.exact_div(&self.width.into());
            *extent = exact.unwrap_or_else(|| extent.ceil_div(self.width));
        }
        axes
    }

    /// Declares the positions of the first lane of group number `flat` along [`Self::grouped`] axes.
    pub fn locate(&self, code: &mut Code, flat: &str, grouped: &[(String, Size)]) {
        code.unflatten(flat, grouped);
        if self.width > 1 {
            let axis = code.kernel.axes.len() - 1;
            put!(code, "const {} x{axis} = {} * x{axis}_group;", code.int(), self.width);
        }
    }
}

/// The lanes that fill a vector of the widest type among the accesses that span the most axes.
/// Those carry the traffic, where the others, such as a bias, come from the cache.
fn natural_width(kernel: &Kernel, regs: &PerReg<Dependence>) -> usize {
    let loads = kernel.body.values().filter_map(|inst| match &inst.expr {
        Expr::Load { buffer, index, .. } => Some((*buffer, index)),
        _ => None,
    });
    let accesses = loads.chain(kernel.stores.iter().map(|store| (store.buffer, &store.index)));
    let ranked = accesses.map(|(buffer, index)| {
        (Dependence::of_index(index, regs).axes.count_ones(), kernel.buffers[buffer].dtype.bytes())
    });
    ranked.max().map_or(1, |(_, bytes)| (VECTOR_BYTES / bytes).min(MOST_LANES))
}

/// The factor on each product of positions in an index, and the part without any. A number that
/// divides them all divides the index everywhere.
fn coefficients(index: &Size) -> Vec<Size> {
    let mut sums = BTreeMap::from([(Vec::new(), Size::from(index.offset()))]);
    for term in index.terms() {
        let (positions, sizes): (Vec<Atom>, Vec<Atom>) =
            term.factors.iter().cloned().partition(|atom| atom.any(&mut Atom::is_position));
        let sum = sums.entry(positions).or_default();
        *sum = &*sum + sizes.into_iter().product::<Size>() * term.coefficient;
    }
    sums.into_values().collect()
}
