//! The body of a kernel with an anchor, on neighbouring results at once.

use tenfuse_ir::kernel::{Kernel, StoreMode};

use super::checks;
use super::lanes::Lanes;
use super::work::Work;
use crate::code::{Code, Scope, put};

/// An epilogue for the results in an array `sums`, which are neighbours along the last axis.
pub(crate) struct Epilogue(Lanes);

impl Epilogue {
    /// For one result.
    pub fn single() -> Self {
        Self(Lanes::single())
    }

    /// For four results, with vector accesses, if every launch allows that. Otherwise for one.
    pub fn widest(kernel: &Kernel) -> Self {
        let unique = kernel.stores.iter().all(|store| store.mode == StoreMode::Unique);
        let lanes = Lanes::at(kernel, &kernel.dependences(), 4, false);
        lanes.filter(|lanes| unique && lanes.multiples.is_empty()).map_or_else(Self::single, Self)
    }

    /// How many results it takes.
    pub fn lanes(&self) -> usize {
        self.0.width
    }

    /// As [`Code::epilogue`], at the positions of the first result. The last of them must be a
    /// multiple of the lanes.
    pub fn write(&self, code: &mut Code, positions: &[String]) {
        if self.lanes() == 1 {
            return code.epilogue(positions, "sums[0]");
        }
        let (kernel, scope) = (code.kernel, Scope::new(code.kernel));
        for (name, position) in scope.positions.iter().zip(positions) {
            put!(code, "const {} {name} = {position};", code.int());
        }
        let (results, stores) = (checks(kernel).collect(), kernel.stores.iter().collect());
        Work { results, stores, ..Work::default() }.write(code, scope, &self.0);
    }
}
