//! How the threads of a reduction share out its rows.
//!
//! A *team* of threads takes each row. A team is a power of two, from one thread, through part of
//! a warp and a warp, to a block. When rows are too few to fill the device, each is cut into
//! *parts*, with a team in a different block for each.

use tenfuse_ir::kernel::{Dependence, Expr, Kernel, PerReg, Reg};
use tenfuse_ir::{Atom, Size};

use crate::plan::{Step, ceil_div};

/// The largest block, which leaves each thread 128 registers.
pub(super) const MOST_THREADS: i64 = 512;
const LEAST_THREADS: i64 = 128;
const WARP: i64 = 32;
/// The threads for each multiprocessor that keep enough loads in flight.
const BUSY_THREADS: i64 = 2048;
/// With fewer trips for each thread, parts save less time than their further launches take.
const TRIPS_TO_SPLIT: i64 = 32;
/// The fewest trips that a thread of a part is left with.
const LEAST_TRIPS: i64 = 8;
/// The longest chain of additions in one thread, which bounds the rounding error.
const MOST_TRIPS: i64 = 1024;
/// Each team reads the results of all parts, so more would be mostly overhead.
const MOST_PARTS: i64 = 1024;
/// What the memory system fetches at once.
const SECTOR_BYTES: i64 = 32;

/// What neighbouring threads do, which should be to touch neighbouring memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    /// They are in one team.
    Rows,
    /// They take neighbouring rows.
    Columns,
}

impl Direction {
    /// The direction that suits the load that spans the most axes.
    pub fn of(kernel: &Kernel) -> Self {
        let regs = kernel.dependences();
        let loads = kernel.body.values().rev().filter_map(|inst| match &inst.expr {
            Expr::Load { buffer, index, .. } => Some((*buffer, index)),
            _ => None,
        });
        let main =
            loads.max_by_key(|(_, index)| Dependence::of_index(index, &regs).axes.count_ones());
        let parallel = kernel.axes.iter().rposition(|axis| !axis.reduced);
        let Some(((buffer, index), parallel)) = main.zip(parallel) else { return Self::Rows };
        let last = kernel.axes.len() - 1;
        let [across, along] = [parallel, last].map(|axis| typical_stride(index, axis, &regs));
        // As in a group norm with channels last: a row is scattered in runs shorter than a sector.
        let bytes = kernel.buffers[buffer].dtype.bytes() as i64;
        let is_short = |run: i64| run == across && run < SECTOR_BYTES / bytes;
        let interleaved =
            last > parallel + 1 && kernel.axes[last].extent.as_const().is_some_and(is_short);
        if across != 0 && (across < along || interleaved) { Self::Columns } else { Self::Rows }
    }
}

/// How far an index moves in one step along an axis, when every size argument is largish.
fn typical_stride(index: &Size, axis: usize, regs: &PerReg<Dependence>) -> i64 {
    let at = |position: i64| {
        index.evaluate(&|atom| match atom {
            Atom::Param { .. } => Some(64),
            Atom::Axis { index, .. } if *index as usize == axis => Some(position),
            Atom::Checked { reg, .. } if regs[Reg::from_u32(*reg)].axes >> axis & 1 != 0 => {
                Some(position)
            }
            _ => Some(0),
        })
    };
    let stride = at(1).zip(at(0)).and_then(|(next, first)| next.checked_sub(first)?.checked_abs());
    stride.unwrap_or(i64::MAX)
}

/// The shape of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    /// The threads of a block.
    pub threads: i64,
    /// The threads of a team.
    pub team: i64,
    /// The teams that share a row.
    pub parts: i64,
}

impl Layout {
    /// For rows of `groups` groups of lanes, of which a thread can hold `trips` in registers.
    /// There is none if they are empty or too long.
    pub fn resident(groups: i64, trips: i64) -> Option<Self> {
        (1..=MOST_THREADS * trips).contains(&groups).then(|| {
            // Eight threads read a whole cache line.
            let team = power_of_two(ceil_div(groups, trips).max(groups.min(8)));
            Self { threads: team.max(LEAST_THREADS), team, parts: 1 }
        })
    }

    /// For any number of rows of any length.
    pub fn streamed(direction: Direction, rows: i64, groups: i64, processors: i64) -> Self {
        let is_idle = |teams: i64| rows.saturating_mul(teams) < processors * BUSY_THREADS;
        let (mut team, side_by_side) = match direction {
            Direction::Rows => (power_of_two((groups / 4).max(groups.min(8)).min(256)), 1),
            Direction::Columns => (1, power_of_two(rows.min(WARP))),
        };
        while team * side_by_side < MOST_THREADS
            && (is_idle(team) && groups >= 4 * team || groups / team > MOST_TRIPS)
        {
            team *= 2;
        }
        let (trips, mut parts) = (groups / team, 1);
        while parts < MOST_PARTS
            && trips >= TRIPS_TO_SPLIT
            && (is_idle(team * parts) && trips / parts >= 2 * LEAST_TRIPS
                || trips / parts > MOST_TRIPS)
        {
            parts *= 2;
        }
        Self { threads: (team * side_by_side).max(LEAST_THREADS), team, parts }
    }

    /// A step with blocks for every row along x, and for every part along y.
    pub fn step(self, function: usize, rows: i64) -> Step {
        let grid = [ceil_div(rows, self.threads / self.team), self.parts, 1];
        Step { grid, ..Step::new(function, 0, self.threads as u32) }
    }
}

/// The least power of two that is at least `count`, which is small.
fn power_of_two(count: i64) -> i64 {
    (count.max(1) as u64).next_power_of_two() as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_is_whole_warps_of_whole_teams() {
        let sizes = [0, 1, 3, 31, 33, 1000, 50_257, 1 << 22, (1 << 31) + 5, 1 << 40];
        for direction in [Direction::Rows, Direction::Columns] {
            for (&rows, groups) in sizes[1..].iter().flat_map(|r| sizes.map(|groups| (r, groups))) {
                let streamed = Layout::streamed(direction, rows, groups, 132);
                for layout in [streamed].into_iter().chain(Layout::resident(groups, 4)) {
                    let Layout { threads, team, parts } = layout;
                    assert!([threads, team, parts].iter().all(|n| n.count_ones() == 1));
                    assert!((team.max(WARP)..=MOST_THREADS).contains(&threads), "{layout:?}");
                    assert!(layout.step(0, rows).grid[0] * (threads / team) >= rows);
                    assert!(parts <= 65_535);
                }
            }
        }
    }

    #[test]
    fn only_few_long_rows_are_split() {
        let parts = |rows, groups| Layout::streamed(Direction::Rows, rows, groups, 132).parts;
        assert_eq!([parts(1, 1000), parts(10_000, 100_000)], [1, 1]);
        assert!(parts(1, 1 << 24) >= 132);
    }
}
