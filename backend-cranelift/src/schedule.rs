//! The order of a kernel's loops, and the axis that its vectors run along: the *lane axis*.

use cranelift_codegen::entity::SecondaryMap;
use tenfuse_ir::kernel::{Dependence, Expr, Kernel, PerReg, Reg, StoreMode};
use tenfuse_ir::{BinaryOp, DType, Size};
use tenfuse_runtime_cpu::{LoopAxis, LoopsPlan, Routine};

use crate::lower::can_inline;
use crate::regroup::{is_dense, regroup};
use crate::unroll::unroll;
use crate::walk::{NARROW, Walk, accesses, gcd};

/// Threads divide the lane axis at multiples of this, which no vector is wider than.
pub const WIDEST_STEP: usize = 16;
/// The most columns that a column reduction keeps totals for at once.
pub const MOST_COLUMNS: usize = 256;
/// Adjacent elements of a row that are fewer than this do not fill a loop of their own.
const LARGEST_GROUP: usize = 32;
/// Adjacent elements of a row that are fewer than this are better reduced by unrolling.
const SHORTEST_RUN: usize = 8;
/// Inner loops that do less work than this are never divided, so that their bounds are constants.
const LEAST_DIVIDED_COST: i64 = 30_000;

/// Threads divide the rows that a scatter writes at multiples of this, to share few cache lines.
const SCATTERED_STRETCH: usize = 32;

/// The form of a loop nest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nest {
    /// Nothing is reduced, and the lane axis is the last.
    Pointwise {
        /// Whether an access is contiguous along the axis before it, which calls for blocking.
        transposed: bool,
    },
    /// The rows, in order and on one thread.
    Scatter,
    /// An epilogue on a tile, with the axes (batch, row, column).
    Tile,
    /// The lane axis is the last reduced one, and each row is finished before the next.
    Rows,
    /// The lane axis is the last parallel one, and a block of rows is reduced side by side.
    Columns {
        /// How many adjacent lanes belong to one row, and so are reduced together.
        group: usize,
    },
}

/// A kernel whose axes are in the order of its loops.
pub struct Schedule {
    pub kernel: Kernel,
    pub nest: Nest,
    pub lane: usize,
    /// The lanes of a vector.
    pub lanes: usize,
    /// Whether Cranelift's vectors pay. They do not when most values have 64 bits.
    narrow_vectors_pay: bool,
    pub dependences: PerReg<Dependence>,
    /// Whether a value differs from lane to lane.
    pub varies: SecondaryMap<Reg, bool>,
    /// How many outer axes take their range from the caller.
    pub divided: usize,
}

impl Schedule {
    /// Schedules a kernel without an anchor.
    pub fn of_loops(kernel: &Kernel) -> Self {
        let rolled = Self::of_nest(kernel);
        let run = match rolled.nest {
            Nest::Rows => rolled.kernel.axes[rolled.lane].extent.as_usize(),
            Nest::Columns { group } => Some(group),
            _ => None,
        };
        let unrolled = run.filter(|&run| run < SHORTEST_RUN).and_then(|_| unroll(kernel));
        unrolled.map_or(rolled, |kernel| Self::of_nest(&kernel))
    }

    fn of_nest(kernel: &Kernel) -> Self {
        let rank = kernel.axes.len();
        let parallel = kernel.axes.iter().filter(|axis| !axis.reduced).count();
        let ordered = |last: &[usize]| {
            let mut order: Vec<usize> = (0..rank).collect();
            order.sort_by_key(|axis| (*axis >= parallel, last.iter().position(|a| a == axis)));
            order.into_iter().map(|axis| vec![axis]).collect::<Vec<_>>()
        };
        let scatters = kernel.stores.iter().any(|store| store.mode != StoreMode::Unique);
        let (kernel, nest) = if rank == 0 {
            (regroup(kernel, &[Vec::new()]), Nest::Scatter)
        } else if scatters {
            (kernel.clone(), Nest::Scatter)
        } else if let Some(group) = interleaved_group(kernel, parallel) {
            let mut groups = ordered(&[]);
            groups.pop();
            groups[parallel - 1].push(rank - 1);
            (regroup(kernel, &groups), Nest::Columns { group })
        } else if parallel == rank && writes_pairs(kernel) {
            let mut groups = ordered(&[]);
            groups.pop();
            groups[rank - 2].push(rank - 1);
            (regroup(kernel, &groups), Nest::Pointwise { transposed: false })
        } else {
            let lane = best_lane(kernel);
            let across = (parallel == rank).then(|| transposed_axis(kernel, lane)).flatten();
            let nest = match () {
                () if parallel == rank => Nest::Pointwise { transposed: across.is_some() },
                () if lane < parallel => Nest::Columns { group: 1 },
                () => Nest::Rows,
            };
            let groups = ordered(&across.into_iter().chain([lane]).collect::<Vec<_>>());
            (if groups.is_sorted() { kernel.clone() } else { regroup(kernel, &groups) }, nest)
        };
        let mut schedule = Self::new(kernel, nest);
        schedule.divided = schedule.axes_to_divide();
        schedule
    }

    /// Schedules an epilogue with the axes (batch, row, column).
    pub fn of_tile(kernel: Kernel) -> Self {
        Self::new(kernel, Nest::Tile)
    }

    fn new(kernel: Kernel, nest: Nest) -> Self {
        let columns = matches!(nest, Nest::Columns { .. });
        let lane = kernel.axes.iter().filter(|axis| !(columns && axis.reduced)).count() - 1;
        let dependences = kernel.dependences();
        let mut varies = SecondaryMap::new();
        let (mut narrow, mut wide) = (0, 0);
        let mut count =
            |dtype: DType| *(if dtype.bytes() == 8 { &mut wide } else { &mut narrow }) += 1;
        for (reg, inst) in kernel.body.iter() {
            // Each column has a total of its own, even of an operand that all columns share.
            let by_column = columns && dependences[reg].stage > 0;
            varies[reg] = by_column || dependences[reg].axes >> lane & 1 == 1;
            if varies[reg] && inst.dtype != DType::Bool {
                count(inst.dtype);
            }
        }
        kernel.stores.iter().for_each(|store| count(kernel.buffers[store.buffer].dtype));
        let narrow_vectors_pay = narrow >= wide;
        Self {
            kernel,
            nest,
            lane,
            lanes: NARROW,
            narrow_vectors_pay,
            dependences,
            varies,
            divided: 0,
        }
    }

    /// Whether the code is for the wide emitter.
    pub fn is_wide(&self) -> bool {
        self.lanes > NARROW
    }

    /// Whether the lane axis runs in vectors.
    pub fn is_vectorised(&self) -> bool {
        // Vectors would interleave the stores of neighbouring rows.
        let in_order = self.nest == Nest::Scatter && self.kernel.stores.len() > 1;
        (self.is_wide() || self.narrow_vectors_pay) && !in_order
    }

    /// The most lanes, up to `most`, that pay. The lane axis must fill over half of such a vector,
    /// no thread's part of the axis may start in the middle of one, and every access that is
    /// contiguous for narrow vectors must stay so.
    pub fn best_lanes(&self, most: usize) -> usize {
        let apart = |lanes: usize| {
            let walks = accesses(&self.kernel).map(|(index, _)| self.walk_with(index, lanes));
            walks.filter(|walk| !matches!(walk.stride(), Some(0 | 1))).count()
        };
        let (extent, least) = (self.kernel.axes[self.lane].extent.as_usize(), apart(NARROW));
        let pays = |&lanes: &usize| {
            (self.narrow_vectors_pay || least == 0)
                && self.granule().is_multiple_of(lanes)
                && extent.is_none_or(|extent| 2 * extent > lanes)
                && apart(lanes) == least
        };
        let widths = std::iter::successors(Some(most), |lanes| Some(lanes / 2));
        widths.take_while(|&lanes| lanes > NARROW).find(pays).unwrap_or(NARROW)
    }

    /// The number of parallel axes.
    pub fn parallel(&self) -> usize {
        self.kernel.axes.iter().filter(|axis| !axis.reduced).count()
    }

    /// How an index moves along the lane axis.
    pub fn walk(&self, index: &Size) -> Walk {
        self.walk_with(index, self.lanes)
    }

    fn walk_with(&self, index: &Size, lanes: usize) -> Walk {
        Walk::of(index, &self.kernel, (self.lane, lanes), &|reg| self.varies[reg])
    }

    /// What a part of the lane axis starts at a multiple of, when it is a parallel axis.
    pub fn granule(&self) -> usize {
        let Nest::Columns { group } = self.nest else { return WIDEST_STEP };
        let common = |step: usize| group * step / gcd(group as u64, step as u64) as usize;
        Some(common(WIDEST_STEP)).filter(|&size| size <= MOST_COLUMNS).unwrap_or(common(NARROW))
    }

    /// The routine that computes an instruction, if it is not generated inline.
    pub fn routine(&self, reg: Reg) -> Option<Routine> {
        let is_inlined = |routine: &Routine| {
            self.is_wide() && matches!(*routine, Routine::Unary(op, DType::F32) if can_inline(op))
        };
        self.costly(reg).filter(|routine| !is_inlined(routine))
    }

    /// The routine that could compute an instruction, which then takes many steps.
    pub fn costly(&self, reg: Reg) -> Option<Routine> {
        let inst = &self.kernel.body[reg];
        let routine = match inst.expr {
            Expr::Unary(op, _) => Routine::Unary(op, inst.dtype),
            Expr::Binary(BinaryOp::Pow, _, exponent) if self.small_power(exponent).is_some() => {
                return None;
            }
            Expr::Binary(op, ..) if inst.dtype.is_float() => Routine::Binary(op, inst.dtype),
            Expr::Binary(op, ..) if inst.dtype.is_signed() => Routine::Binary(op, DType::I64),
            Expr::Binary(op, ..) => Routine::Binary(op, DType::U64),
            _ => return None,
        };
        routine.index().map(|_| routine)
    }

    /// The value of an exponent that is cheaper to multiply out.
    pub fn small_power(&self, exponent: Reg) -> Option<usize> {
        let Expr::Const(value) = self.kernel.body[exponent].expr else { return None };
        [2, 3].into_iter().find(|&power| value.to_f64() == power as f64)
    }

    /// How the runtime is to divide the rows.
    pub fn loops_plan(&self) -> LoopsPlan {
        let axes = self.kernel.axes[..self.parallel()].iter().enumerate();
        let axes = axes.map(|(index, axis)| LoopAxis {
            extent: axis.extent.clone(),
            granule: match self.nest {
                Nest::Scatter if !self.keeps_stores_apart(index) => usize::MAX,
                Nest::Scatter if index == self.lane => SCATTERED_STRETCH,
                _ if index == self.lane => self.granule(),
                _ => 1,
            },
        });
        LoopsPlan { axes: axes.collect(), divided: self.divided, cost: self.row_cost() }
    }

    /// The points in a row.
    pub fn reduced_count(&self) -> Size {
        self.kernel.axes[self.parallel()..].iter().map(|axis| &axis.extent).product()
    }

    fn row_cost(&self) -> Size {
        let cost = |reg: Reg| match (self.costly(reg), self.kernel.body[reg].dtype) {
            (Some(_), DType::F32) => 8,
            (Some(_), _) => 100,
            _ => 1,
        };
        let body: usize = self.kernel.body.keys().filter(|&reg| self.varies[reg]).map(cost).sum();
        let memory = accesses(&self.kernel).map(|(index, _)| match self.walk(index).stride() {
            Some(0) => 0,
            Some(1) => 1,
            _ => 6,
        });
        let point = (body + memory.sum::<usize>() + 1) * if self.is_vectorised() { 1 } else { 3 };
        self.reduced_count() * point
    }

    /// Whether the element that a scatter writes tells the position along an axis. Threads may then
    /// divide the axis, and each element still gets its updates in order.
    fn keeps_stores_apart(&self, axis: usize) -> bool {
        let ([store], extent) = (&self.kernel.stores[..], &self.kernel.axes[axis].extent) else {
            return false;
        };
        let position = Size::axis(axis as u32, extent.clone());
        store.index.stride(axis as u32).filter(|stride| *stride != 0).is_some_and(|stride| {
            let steps = store.index.floor_div(&stride);
            steps == position || steps.modulo(extent) == position
        })
    }

    fn axes_to_divide(&self) -> usize {
        if self.nest == Nest::Scatter {
            let is_short = |axis: usize| {
                let extent = self.kernel.axes[axis].extent.as_usize();
                axis == self.lane && extent.is_some_and(|len| len < 2 * SCATTERED_STRETCH)
            };
            let mut axes = 0..self.parallel().min(LoopsPlan::MOST_DIVIDED);
            let first = axes.find(|&axis| self.keeps_stores_apart(axis) && !is_short(axis));
            return first.map_or(0, |axis| axis + 1);
        }
        let (mut divided, mut cost) = (self.parallel(), self.row_cost());
        while divided > 0 {
            cost = cost * &self.kernel.axes[divided - 1].extent;
            if cost.as_const().is_none_or(|cost| cost >= LEAST_DIVIDED_COST) {
                break;
            }
            divided -= 1;
        }
        divided.min(LoopsPlan::MOST_DIVIDED)
    }
}

/// The accesses of the innermost loops.
fn inner_accesses<'a>(
    kernel: &'a Kernel,
    dependences: &PerReg<Dependence>,
) -> Vec<(&'a Size, bool)> {
    let reduced = kernel.reduced_axes();
    let inner =
        |index| reduced == 0 || Dependence::of_index(index, dependences).axes & reduced != 0;
    accesses(kernel).filter(|(index, _)| inner(index)).collect()
}

/// The axis along which the fewest accesses go lane by lane. The later one wins a tie.
fn best_lane(kernel: &Kernel) -> usize {
    let dependences = kernel.dependences();
    let inner = inner_accesses(kernel, &dependences);
    let penalty = |axis: usize| {
        let varies = |reg: Reg| dependences[reg].axes >> axis & 1 == 1;
        let by_lane = |&(index, stored): &(&Size, bool)| match Walk::of(
            index,
            kernel,
            (axis, NARROW),
            &varies,
        )
        .stride()
        {
            Some(0 | 1) => 0,
            _ => 2 + usize::from(stored),
        };
        match kernel.axes[axis].extent.as_usize() {
            Some(extent) if extent < NARROW => 3 * inner.len() + NARROW - extent,
            _ => inner.iter().map(by_lane).sum(),
        }
    };
    let last = kernel.axes.len() - 1;
    if penalty(last) == 0 {
        last
    } else {
        (0..=last).rev().min_by_key(|&a| penalty(a)).unwrap_or(last)
    }
}

/// Whether the last axis has two elements, and the stores run on from it along the axis before, as
/// in doubling an image's width. Both then make one lane axis, so that whole vectors are stored.
fn writes_pairs(kernel: &Kernel) -> bool {
    let Some(outer) = kernel.axes.len().checked_sub(2) else { return false };
    let (inner, pair) = (outer + 1, Size::from(2));
    let continues = |index: &Size| {
        index.stride(inner as u32) == Some(Size::ONE) && is_dense(index, outer, inner, &pair)
    };
    // Each lane would have an address or a condition of its own to work out.
    let suffers = |expr: &Expr| match expr {
        Expr::Check { .. } | Expr::Within { .. } | Expr::Index(_) => true,
        Expr::Load { index, .. } => {
            index.stride(outer as u32).and_then(|by| by.as_const()).is_none()
        }
        _ => false,
    };
    kernel.axes[inner].extent == pair
        && kernel.axes[outer].extent.as_usize().is_none_or(|len| len >= NARROW)
        && kernel.stores.iter().all(|store| continues(&store.index))
        && !kernel.body.values().any(|inst| suffers(&inst.expr))
}

/// An axis along which an access is contiguous that jumps along the lane axis.
fn transposed_axis(kernel: &Kernel, lane: usize) -> Option<usize> {
    accesses(kernel).find_map(|(index, _)| {
        let near = index.stride(lane as u32)?.as_const().is_some_and(|by| by.unsigned_abs() <= 1);
        let mut axes = (0..kernel.axes.len()).filter(|_| !near);
        axes.find(|&axis| index.stride(axis as u32) == Some(Size::ONE))
    })
}

/// The length of the last reduced axis, if it is short and memory runs on from it along the last
/// parallel axis, as in a group normalisation with channels last. Both then make one lane axis.
fn interleaved_group(kernel: &Kernel, parallel: usize) -> Option<usize> {
    let (outer, inner) = (parallel.checked_sub(1)?, kernel.axes.len() - 1);
    let extent = &kernel.axes[inner].extent;
    let group = extent.as_usize().filter(|group| (2..=LARGEST_GROUP).contains(group))?;
    let continues = |index: &Size| {
        index.stride(inner as u32) == Some(Size::ONE) && is_dense(index, outer, inner, extent)
    };
    let is_spread = |index: &Size| (parallel..inner).any(|axis| index.uses_axis(axis as u32));
    let mut spread = accesses(kernel).filter(|(index, _)| is_spread(index)).peekable();
    // A store for each lane would happen even in a row without points.
    let per_lane = |index: &Size| index.uses_axis(inner as u32) && !is_spread(index);
    if kernel.stores.iter().any(|store| per_lane(&store.index)) {
        return None;
    }
    (spread.peek().is_some() && spread.all(|(index, _)| continues(index))).then_some(group)
}
