//! Dividing the rows of a generated kernel among threads.

use serde::{Deserialize, Serialize};
use tenfuse_ir::{Result, Size};

use super::Call;
use crate::Pool;
use crate::split::Split;

/// The start and end along each of the outermost loops: the part of the domain that one call does.
pub type Bounds = [[i64; 2]; LoopsPlan::MOST_DIVIDED];

/// The least work that is worth handing to another thread, in the units of [`LoopsPlan::cost`].
const LEAST_TASK: usize = 60_000;
/// Spare tasks let a thread that started late, or was interrupted, be helped out.
const TASKS_PER_THREAD: usize = 4;
/// The shortest piece that a vectorised axis is cut into, unless some thread would otherwise have
/// no task.
const SHORTEST_STRETCH: usize = 256;

/// A parallel axis.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoopAxis {
    /// Its length.
    pub extent: Size,
    /// A part starts at a multiple of this. It exceeds 1 on the axis that is vectorised, and is
    /// `usize::MAX` on one that must stay whole.
    pub granule: usize,
}

/// The shape of a generated loop nest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoopsPlan {
    /// The parallel axes, outermost first.
    pub axes: Vec<LoopAxis>,
    /// How many of them take their range from the [`Bounds`]. The others always run in full.
    pub divided: usize,
    /// The work in one row, in units of about 50 picoseconds.
    pub cost: Size,
}

impl LoopsPlan {
    /// The limit on [`LoopsPlan::divided`].
    pub const MOST_DIVIDED: usize = 4;

    /// # Safety
    /// As for [`tenfuse_ir::Queue::launch`].
    pub(super) unsafe fn run(&self, pool: &Pool, call: &Call<'_>) -> Result<()> {
        let mut whole = Bounds::default();
        let mut rows = 1usize;
        for (index, axis) in self.axes.iter().enumerate() {
            let extent = call.count(&axis.extent)?;
            rows = rows.saturating_mul(extent);
            if index < self.divided {
                whole[index][1] = extent as i64;
            }
        }
        if rows == 0 {
            return Ok(());
        }
        let (function, arguments) = (call.function()?, call.arguments);
        // SAFETY: the bounds are within the domain, and the caller vouches for the arguments.
        let run = |part: &Bounds| unsafe { function(arguments.as_ptr(), part.as_ptr().cast()) };
        let worth = rows.saturating_mul(call.count(&self.cost).unwrap_or(usize::MAX)) / LEAST_TASK;
        if worth < 2 || pool.threads() == 1 {
            run(&whole);
            return Ok(());
        }
        let pieces = self.pieces(&whole, worth, pool.threads());
        pool.run(pieces.iter().product(), &|task, _| run(&self.part(&whole, &pieces, task)));
        Ok(())
    }

    /// How many pieces to cut each axis into, for at most about `worth` tasks.
    fn pieces(&self, whole: &Bounds, worth: usize, threads: usize) -> [usize; Self::MOST_DIVIDED] {
        let rounds = (worth / threads).min(TASKS_PER_THREAD);
        let wanted = if rounds == 0 { worth } else { rounds * threads };
        let (mut pieces, mut tasks) = ([1; Self::MOST_DIVIDED], 1);
        for (index, axis) in self.axes[..self.divided].iter().enumerate() {
            let extent = whole[index][1] as usize;
            let mut most = extent.div_ceil(axis.granule);
            if axis.granule > 1 {
                let long = extent / SHORTEST_STRETCH / threads * threads;
                most = most.min(long.max(threads.div_ceil(tasks)));
            }
            pieces[index] = most.min(wanted.div_ceil(tasks));
            tasks *= pieces[index];
        }
        pieces
    }

    fn part(&self, whole: &Bounds, pieces: &[usize], mut task: usize) -> Bounds {
        let mut part = *whole;
        for index in (0..self.divided).rev().filter(|&index| pieces[index] > 1) {
            let (extent, granule) = (whole[index][1] as usize, self.axes[index].granule);
            let piece = Split::new(extent, granule, pieces[index]).piece(task % pieces[index]);
            part[index] = [piece.start.min(extent), piece.end].map(|edge| edge as i64);
            task /= pieces[index];
        }
        part
    }
}
