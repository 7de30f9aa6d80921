//! Kernels with reduced axes. Each *round* is one sweep over them.
//!
//! Sums of floats are formed in blocks, whose totals are added up in f64. The order of the terms
//! depends only on the sizes, never on how rows are divided among threads.

use cranelift_codegen::ir::{InstBuilder, Value};
use tenfuse_ir::kernel::{Expr, Reg};
use tenfuse_ir::{Atom, DType, ReduceOp};

use super::lanes::Lanes;
use super::sweep::{Span, Task};
use super::{Array, Body, Held, Lowering};
use crate::schedule::MOST_COLUMNS;
use crate::walk::Walk;

/// The most terms that a column sums in its own precision.
const COLUMN_BLOCK: usize = 128;

/// A `Reduce` instruction.
#[derive(Clone, Copy)]
struct Reduction {
    reg: Reg,
    op: ReduceOp,
    operand: Reg,
    dtype: DType,
}

/// The type that blocks of a reduction are combined in.
fn total_dtype(op: ReduceOp, dtype: DType) -> DType {
    if op == ReduceOp::Sum && dtype.is_float() { DType::F64 } else { dtype }
}

struct Round {
    reductions: Vec<Reduction>,
    /// What it does besides reducing.
    tasks: Vec<Task>,
    /// A value that it leaves for later rounds, and where.
    parked: Option<(Reg, Held)>,
}

impl Round {
    fn with_totals(&self) -> Vec<Task> {
        let totals = self.reductions.iter().map(|r| Task::Total(r.op, r.operand));
        totals.chain(self.tasks.iter().copied()).collect()
    }
}

impl<'a> Lowering<'a> {
    fn is_inner(&self, task: Task) -> bool {
        self.dependence(task).axes & self.kernel.reduced_axes() != 0
    }

    fn rounds(&self) -> Vec<Round> {
        let dependences = &self.schedule.dependences;
        let last = dependences.values().map(|dependence| dependence.stage).max().unwrap_or(0);
        let round = |number: u32| Round {
            reductions: Vec::from_iter(self.kernel.body.iter().filter_map(|(reg, inst)| {
                let Expr::Reduce(op, operand) = inst.expr else { return None };
                let reduction = Reduction { reg, op, operand, dtype: inst.dtype };
                (dependences[operand].stage == number).then_some(reduction)
            })),
            tasks: self.effects(|t| self.is_inner(t) && self.dependence(t).stage == number),
            parked: None,
        };
        let mut rounds: Vec<Round> = (0..=last).map(round).collect();
        rounds.retain(|round| !round.reductions.is_empty() || !round.tasks.is_empty());
        self.park(&mut rounds);
        rounds
    }

    /// Finds a routine's result that several rounds need, like the exponentials of a softmax, and
    /// lets the first leave it in an output that only the last round writes.
    fn park(&self, rounds: &mut [Round]) {
        let Some((last, earlier)) = rounds.split_last_mut() else { return };
        let is_free = |store: usize, dtype: DType| {
            let store = &self.kernel.stores[store];
            let axes = self.kernel.axes.iter().zip(0..);
            let mut axes = axes.filter(|(axis, _)| axis.extent != 1);
            self.kernel.buffers[store.buffer].dtype == dtype
                && !store.index.any(&mut |atom| matches!(atom, Atom::Checked { .. }))
                && axes.all(|(_, axis)| store.index.stride(axis).is_some_and(|stride| stride != 0))
        };
        for reg in self.varying(&last.with_totals()).into_iter().rev() {
            if self.schedule.costly(reg).is_none() || !self.is_inner(Task::Compute(reg)) {
                continue;
            }
            let first = earlier.iter_mut().find(|s| self.varying(&s.with_totals()).contains(&reg));
            let place = last.tasks.iter().find_map(|&task| match task {
                Task::Store(store) if is_free(store, self.dtype(reg)) => Some(Held::Output(store)),
                _ => None,
            });
            if let (Some(first), Some(place)) = (first, place) {
                first.tasks.push(Task::Keep(reg, place));
                first.parked = Some((reg, place));
                return;
            }
        }
    }

    /// Loops over the reduced axes but the last `inner`, if the row has any points.
    fn reduced_nest(
        &mut self,
        round: &Round,
        inner: usize,
        carried: &mut [Value],
        body: Body<'a, '_>,
    ) {
        let (first, rank) = (self.schedule.parallel(), self.kernel.axes.len());
        self.start_point(1, 0);
        let extents: Vec<Value> = (first..rank).map(|axis| self.span(axis).end).collect();
        let least = extents[1..].iter().fold(extents[0], |least, &next| self.b.min(least, next));
        let guard = self.b.open_guard(least, carried);
        self.skips = self.skips_of(&round.with_totals());
        self.nest(first..rank - inner, carried, body);
        self.skips.clear();
        self.b.close_guard(guard, carried);
    }

    /// Computes one row, with vectors along its last axis.
    pub fn reduce_row(&mut self) {
        let lane = self.schedule.lane;
        let rows = (lane > self.schedule.parallel()).then(|| lane - 1);
        for round in self.rounds() {
            let identity =
                |r: &Reduction| self.b.constant(r.op.identity(total_dtype(r.op, r.dtype)));
            let mut totals: Vec<Value> = round.reductions.iter().map(identity).collect();
            self.reduced_nest(
                &round,
                1 + usize::from(rows.is_some()),
                &mut totals,
                &mut |this, totals| {
                    let (rows, lanes) = (rows.map(|axis| this.span(axis)), this.span(lane));
                    this.sweep(rows, lanes, &round.with_totals(), totals);
                },
            );
            for (r, total) in round.reductions.iter().zip(totals) {
                let result = self.b.cast(total_dtype(r.op, r.dtype), r.dtype, total);
                self.held[r.reg] = Some(Held::Scalar(result));
            }
            round.parked.into_iter().for_each(|(reg, place)| self.held[reg] = Some(place));
        }
        self.start_point(1, 0);
        self.perform(&self.effects(|task| !self.is_inner(task)));
    }

    /// Combines the current lanes of `reg` into a scalar accumulator, or into a vector after it.
    pub fn accumulate(&mut self, op: ReduceOp, reg: Reg, copy: usize, accumulators: &mut [Value]) {
        let dtype = self.dtype(reg);
        if self.width == 1 {
            let sum = self.combine(op.binary(), Lanes::One(accumulators[0]), reg);
            accumulators[0] = self.b.lane(sum, dtype, 0);
        } else if let Some(vector) = accumulators.get_mut(1 + copy) {
            let sum = self.combine(op.binary(), Lanes::Vector(*vector), reg);
            let (sum, live) = (self.b.vector(sum), self.live());
            *vector = live.map_or(sum, |live| self.b.choose(live, sum, *vector));
        } else {
            let value = self.value(reg);
            let lanes = (0..self.width).map(|lane| self.b.lane(value, dtype, lane)).collect();
            let all = self.pairwise(op, dtype, lanes);
            accumulators[0] = self.b.binary(op.binary(), dtype, accumulators[0], all);
        }
    }

    /// Combines the accumulators of a block into the running total.
    pub fn add_to_total(
        &mut self,
        op: ReduceOp,
        dtype: DType,
        block: &[Value],
        total: Value,
    ) -> Value {
        let mut parts = vec![block[0]];
        if block.len() > 1 {
            let mut vector = self.pairwise(op, dtype, block[1..].to_vec());
            let mut lanes = self.b.lanes;
            while self.b.is_wide() && lanes > 1 {
                lanes /= 2;
                let distance = self.b.int(lanes as i64);
                let swapped = self.b.ins().rotl(vector, distance);
                vector = self.b.binary(op.binary(), dtype, vector, swapped);
            }
            parts.extend((0..lanes).map(|lane| self.b.lane(Lanes::Vector(vector), dtype, lane)));
        }
        let wide = total_dtype(op, dtype);
        let block = self.pairwise(op, dtype, parts);
        let block = self.b.cast(dtype, wide, block);
        self.b.binary(op.binary(), wide, total, block)
    }

    fn pairwise(&mut self, op: ReduceOp, dtype: DType, mut values: Vec<Value>) -> Value {
        while values.len() > 1 {
            let combined = self.b.binary(op.binary(), dtype, values[0], values[1]);
            values.drain(..2);
            values.push(combined);
        }
        values[0]
    }

    /// Computes the rows along the lane axis, a block at a time.
    pub fn reduce_columns(&mut self, group: usize) {
        let granule = self.schedule.granule();
        let block = self.b.int((MOST_COLUMNS / granule * granule) as i64);
        let lanes = self.span(self.schedule.lane);
        self.blocks(lanes, block, &mut [], &mut |this, lanes, _| {
            let zero = this.b.int(0);
            this.column_origin = this.b.sub(zero, lanes.start);
            for round in this.rounds() {
                this.hold_columns(lanes, &round.with_totals());
                this.column_stage(lanes, &round, group);
                round.parked.into_iter().for_each(|(reg, place)| this.held[reg] = Some(place));
            }
            this.sweep(None, lanes, &this.effects(|task| !this.is_inner(task)), &mut []);
        });
    }

    /// Computes, ahead of the reduced loops, what the tasks need only once for each column.
    fn hold_columns(&mut self, lanes: Span, tasks: &[Task]) {
        let is_inner = |reg: Reg| self.is_inner(Task::Compute(reg));
        let mut outer = self.needed(tasks, is_inner);
        outer.retain(|&reg| {
            let in_memory = matches!(&self.kernel.body[reg].expr,
                Expr::Load { index, when: None, .. } if self.walks[index] == Walk::Even(1));
            self.schedule.varies[reg] && !is_inner(reg) && !in_memory
        });
        let place = |reg: Reg| (reg, Held::Column(self.array(self.dtype(reg), MOST_COLUMNS)));
        let places: Vec<(Reg, Held)> = outer.into_iter().map(place).collect();
        let keeps: Vec<Task> = places.iter().map(|&(reg, place)| Task::Keep(reg, place)).collect();
        self.sweep(None, lanes, &keeps, &mut []);
        places.into_iter().for_each(|(reg, place)| self.held[reg] = Some(place));
    }

    fn column_stage(&mut self, lanes: Span, round: &Round, group: usize) {
        let short = self.schedule.reduced_count().as_usize().is_some_and(|n| n <= COLUMN_BLOCK);
        // Each reduction has running results, and a long sum also the totals of earlier blocks.
        let mut arrays: Vec<(Reduction, Array, Option<Array>)> = Vec::new();
        for &r in &round.reductions {
            let blocked = !short && r.op == ReduceOp::Sum && r.dtype.is_float();
            let running = self.filled(lanes, r.op, r.dtype);
            arrays.push((r, running, blocked.then(|| self.filled(lanes, r.op, DType::F64))));
        }
        let folds = arrays.iter().map(|&(r, running, _)| Task::Fold(r.op, r.operand, running));
        let tasks: Vec<Task> = folds.chain(round.tasks.iter().copied()).collect();
        let sums: Vec<(Array, Array)> =
            arrays.iter().filter_map(|&(_, running, totals)| Some((running, totals?))).collect();

        self.reduced_nest(round, 1, &mut [], &mut |this, _| {
            let rows = this.span(this.kernel.axes.len() - 1);
            if sums.is_empty() {
                return this.sweep(Some(rows), lanes, &tasks, &mut []);
            }
            let block = this.b.int(COLUMN_BLOCK as i64);
            this.blocks(rows, block, &mut [], &mut |this, rows, _| {
                this.sweep(Some(rows), lanes, &tasks, &mut []);
                this.across(lanes, this.b.is_wide().into(), &mut [], &mut |this, _, _| {
                    sums.iter().for_each(|&(running, totals)| this.flush(running, totals));
                });
            });
        });

        for (r, running, totals) in arrays {
            if group > 1 || totals.is_some() {
                self.spread(lanes, r.op, totals.unwrap_or(running), running, group);
            }
            self.held[r.reg] = Some(Held::Column(running));
        }
    }

    /// An array with the identity of `op` for each column.
    fn filled(&mut self, lanes: Span, op: ReduceOp, dtype: DType) -> Array {
        let array = self.array(dtype, MOST_COLUMNS);
        let identity = Lanes::One(self.b.constant(op.identity(dtype)));
        // The array has room for whole vectors, so the last may run past the end.
        let step = self.b.int(self.b.lanes as i64);
        let open = self.b.open(lanes.start, lanes.end, step, &mut []);
        self.positions[lanes.axis] = open.position;
        self.start_point(self.b.lanes, 0);
        self.keep(Held::Column(array), dtype, identity);
        self.b.close(open, &mut []);
        self.start_point(1, 0);
        array
    }

    /// Moves the current column's running sum into its total.
    fn flush(&mut self, running: Array, totals: Array) {
        let [part, total] = [running, totals].map(|a| self.reload(Held::Column(a), totals.dtype));
        let sum = self.binary(ReduceOp::Sum.binary(), totals.dtype, total, part);
        self.keep(Held::Column(totals), totals.dtype, sum);
        let zero = Lanes::One(self.b.constant(ReduceOp::Sum.identity(running.dtype)));
        self.keep(Held::Column(running), running.dtype, zero);
    }

    /// Combines each `group` adjacent columns of `from`, and gives them all the result in `to`.
    fn spread(&mut self, lanes: Span, op: ReduceOp, from: Array, to: Array, group: usize) {
        if group == 1 && self.b.is_wide() {
            return self.across(lanes, 1, &mut [], &mut |this, _, _| {
                let total = this.reload(Held::Column(from), from.dtype);
                this.keep(Held::Column(to), from.dtype, total);
            });
        }
        let (zero, step) = (self.b.int(0), self.b.int(group as i64));
        let open = self.b.open(lanes.start, lanes.end, step, &mut []);
        let members = Span { start: zero, end: step, most: Some(group), ..lanes };
        let enter = |this: &mut Self| {
            this.positions[lanes.axis] = this.b.add(open.position, this.positions[lanes.axis]);
        };
        let mut total = [self.b.constant(op.identity(from.dtype))];
        self.along(Some(members), &mut total, &mut |this, total| {
            enter(this);
            let part = this.reload(Held::Column(from), from.dtype);
            let sum = this.binary(op.binary(), from.dtype, Lanes::One(total[0]), part);
            total[0] = this.b.lane(sum, from.dtype, 0);
        });
        self.along(Some(members), &mut [], &mut |this, _| {
            enter(this);
            this.keep(Held::Column(to), from.dtype, Lanes::One(total[0]));
        });
        self.b.close(open, &mut []);
    }
}
