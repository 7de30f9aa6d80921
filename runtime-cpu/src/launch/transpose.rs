//! Copies that exchange the axis along which elements are adjacent. Generated code would move
//! their elements one at a time, where this turns whole squares in registers.

use serde::{Deserialize, Serialize};
use tenfuse_ir::kernel::Operand;
use tenfuse_ir::{Result, Size};

use super::{Call, Workspace};
use crate::context::Unchecked;
use crate::simd::LINE;
use crate::split::{Split, useful_tasks, volume};
use crate::view::{View, copy};

/// The longest side of a block, which stays in the level 1 cache.
const SIDE: usize = 4 * LINE;
/// Moving an element takes about as long as this many multiply-adds.
const COST: usize = 16;

/// A copy of 32-bit elements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransposePlan {
    /// The extents of at least two axes.
    pub domain: Vec<Size>,
    /// The source, which is adjacent along the last axis but one.
    pub from: Operand,
    /// The destination, which is adjacent along the last axis.
    pub to: Operand,
}

impl TransposePlan {
    /// A side that is known to be shorter than this does not fill the widest vector.
    pub const SHORTEST: usize = LINE;
}

impl Workspace {
    /// # Safety
    /// As for [`tenfuse_ir::Queue::launch`].
    pub(super) unsafe fn transpose(&mut self, plan: &TransposePlan, call: &Call<'_>) -> Result<()> {
        if !self.evaluate(&plan.domain, [&plan.from, &plan.to], call)? {
            return Ok(());
        }
        let (isa, rank) = (self.context.isa(), plan.domain.len());
        let (batch, within) = self.extents.split_at(rank - 2);
        let (of_from, of_to) = self.strides.split_at(rank);
        let both =
            Unchecked([call.matrices(&plan.from, of_from)?, call.matrices(&plan.to, of_to)?]);
        let [rows, columns] = [0, 1].map(|axis| Split::at_most(within[axis], LINE, SIDE));
        let (count, blocks) = (batch.iter().product(), rows.count() * columns.count());
        let work = volume([count, within[0], within[1], COST]);
        let wanted = useful_tasks(self.context.pool().threads(), work);
        Ok(self.context.run_items(count * blocks, wanted, 0, &|item, _| {
            let (index, block) = (item / blocks, item % blocks);
            let rows = rows.piece(block / columns.count());
            let columns = columns.piece(block % columns.count());
            let [from, to]: [View; 2] =
                both.get().map(|of| of.matrix(batch, index).skip(rows.start, columns.start));
            // SAFETY: the block lies within both operands, and items write different blocks.
            unsafe { copy(isa, from, to, [rows.len(), columns.len()]) };
        })?)
    }
}
