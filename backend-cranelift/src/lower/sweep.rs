//! A *sweep* is the two innermost loops: over the lane axis, and over the *rows* axis around it.
//!
//! A body that calls routines runs in *strips* of a few hundred points. For each, one pass writes
//! the routines' operands to the stack, the routines run, and the next pass reads their results.
//! A strip spans several rows when rows are short.

use cranelift_codegen::entity::EntitySet;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstBuilder, Value};
use tenfuse_ir::kernel::{Dependence, Expr, Reg, StoreMode};
use tenfuse_ir::{BinaryOp, ReduceOp, Size, UnaryOp};
use tenfuse_runtime_cpu::Routine;

use super::lanes::Lanes;
use super::value::routine_dtype;
use super::{Array, Held, Lowering};
use crate::schedule::{Nest, WIDEST_STEP};
use crate::walk::{NARROW, Walk, accesses, gcd};

/// The most points in a strip.
const STRIP: usize = 512;
/// The points that all arrays of a strip should stay within, to fit the first-level cache.
const STRIP_BUDGET: usize = 4096;
/// The most terms that are summed in the registers' precision.
const SUM_BLOCK: usize = 2048;
/// The rows that share their lookups: few enough for what they read to stay in cache.
const SHARING_ROWS: i64 = 24;
/// About how many instructions an inlined function has.
const INLINED: usize = 20;
/// The bytes in a row from which calling `memcpy` beats a loop.
const LONG_COPY: usize = 512;

/// A range along an axis.
#[derive(Clone, Copy)]
pub struct Span {
    pub axis: usize,
    pub start: Value,
    pub end: Value,
    /// A bound on its length.
    pub most: Option<usize>,
    /// A number that divides its length.
    pub multiple: u64,
}

/// Something to do at every point.
#[derive(Clone, Copy)]
pub enum Task {
    /// Compute a value, as a check must be even if nothing uses it.
    Compute(Reg),
    /// Perform this store.
    Store(usize),
    /// Leave a value for a later loop.
    Keep(Reg, Held),
    /// Combine a value into its column's total.
    Fold(ReduceOp, Reg, Array),
    /// Combine a value into one of the sweep's totals, which are in the order of these tasks.
    Total(ReduceOp, Reg),
}

/// Generates the work for one group of lanes: given which unrolled copy it is, and the values
/// that the loop carries.
pub type PointBody<'a, 'b> = &'b mut dyn FnMut(&mut Lowering<'a>, usize, &mut [Value]);

impl<'a> Lowering<'a> {
    /// The instructions that a task reads.
    pub fn inputs(&self, task: Task) -> Vec<Reg> {
        match task {
            Task::Compute(reg)
            | Task::Keep(reg, _)
            | Task::Fold(_, reg, _)
            | Task::Total(_, reg) => {
                vec![reg]
            }
            Task::Store(store) => {
                let store = &self.kernel.stores[store];
                let mut regs = Expr::Index(store.index.clone()).operands().to_vec();
                regs.push(store.value);
                regs
            }
        }
    }

    /// What a task changes with.
    pub fn dependence(&self, task: Task) -> Dependence {
        let all = &self.schedule.dependences;
        let own = match task {
            Task::Store(store) => Dependence::of_index(&self.kernel.stores[store].index, all),
            _ => Dependence::default(),
        };
        self.inputs(task).into_iter().fold(own, |own, reg| own.union(all[reg]))
    }

    /// The instructions that the tasks have to compute, in order. The operands of one count only
    /// if `descend` accepts it.
    pub fn needed(&self, tasks: &[Task], descend: impl Fn(Reg) -> bool) -> Vec<Reg> {
        let mut wanted: EntitySet<Reg> = EntitySet::new();
        wanted.extend(tasks.iter().flat_map(|&task| self.inputs(task)));
        let mut needed = Vec::new();
        for (reg, inst) in self.kernel.body.iter().rev() {
            let known = self.held[reg].is_some() || matches!(inst.expr, Expr::Reduce(..));
            if wanted.contains(reg) && !known {
                needed.push(reg);
                wanted.extend(inst.expr.operands().into_iter().filter(|_| descend(reg)));
            }
        }
        needed.reverse();
        needed
    }

    /// The instructions that the tasks have to compute for each lane.
    pub fn varying(&self, tasks: &[Task]) -> Vec<Reg> {
        let mut needed = self.needed(tasks, |_| true);
        needed.retain(|&reg| self.schedule.varies[reg]);
        needed
    }

    /// Performs the tasks at every point of `rows` and `lanes`.
    pub fn sweep(&mut self, rows: Option<Span>, lanes: Span, tasks: &[Task], totals: &mut [Value]) {
        if tasks.is_empty() {
            return;
        }
        if tasks.iter().all(|&task| self.is_long_copy(task, lanes)) {
            return self.along(rows, &mut [], &mut |this, _| this.copy_row(lanes, tasks));
        }
        let mut calls = self.varying(tasks);
        calls.retain(|&reg| self.schedule.routine(reg).is_some());
        let sums = tasks.iter().any(
            |&task| matches!(task, Task::Total(ReduceOp::Sum, reg) if self.dtype(reg).is_float()),
        );
        if let Some(rows) =
            rows.filter(|&rows| calls.is_empty() && self.shares_lookups(rows, tasks))
        {
            return self.by_columns(rows, lanes, tasks);
        }
        let transposed = self.schedule.nest == Nest::Pointwise { transposed: true }
            && lanes.most.is_none_or(|most| most > 4 * WIDEST_STEP);
        let points = match calls.len() {
            0 if sums => SUM_BLOCK,
            0 if transposed => STRIP,
            0 => return self.pass(rows, lanes, tasks, totals),
            calls => 1 << (STRIP_BUDGET / 2 / calls).clamp(2 * WIDEST_STEP, STRIP).ilog2(),
        };
        // Across a transposed access, each lane is on a cache line of its own.
        let widest = if transposed { WIDEST_STEP } else { points };
        let height = match lanes.most {
            Some(most) => self.b.int((points / most.clamp(1, widest)) as i64),
            None => {
                let (length, widest) =
                    (self.b.sub(lanes.end, lanes.start), self.b.int(widest as i64));
                let (width, points) = (self.b.min(length, widest), self.b.int(points as i64));
                self.b.floor_div(points, width, true)
            }
        };
        let widest = self.b.int(widest as i64);
        let strips = |this: &mut Self, rows: Option<Span>, totals: &mut [Value]| {
            this.blocks(lanes, widest, totals, &mut |this, lanes, totals| {
                let before = this.held.clone();
                this.call_routines(rows, lanes, &calls, points);
                this.pass(rows, lanes, tasks, totals);
                this.held = before;
            });
        };
        match rows {
            Some(rows) => {
                self.blocks(rows, height, totals, &mut |this, rows, t| strips(this, Some(rows), t));
            }
            None => strips(self, None, totals),
        }
    }

    /// Whether each lane looks an index up that is the same for all the rows, as in resizing them.
    fn shares_lookups(&self, rows: Span, tasks: &[Task]) -> bool {
        let is_shared = |reg: Reg| {
            matches!(self.kernel.body[reg].expr, Expr::Check { .. })
                && self.schedule.dependences[reg].axes >> rows.axis & 1 == 0
        };
        matches!(self.schedule.nest, Nest::Pointwise { .. })
            && rows.most.is_none_or(|most| most > 1)
            && self.varying(tasks).into_iter().any(is_shared)
    }

    /// Takes each vector down several rows, so that what they share is worked out once.
    fn by_columns(&mut self, rows: Span, lanes: Span, tasks: &[Task]) {
        let (height, copies) = (self.b.int(SHARING_ROWS), self.copies(lanes, tasks, false).min(1));
        self.blocks(rows, height, &mut [], &mut |this, rows, _| {
            this.across(lanes, copies, &mut [], &mut |this, _, _| {
                this.along(Some(rows), &mut [], &mut |this, _| this.perform(tasks));
            });
        });
    }

    /// Loops over pieces of a span that are at most `length` long.
    pub fn blocks(
        &mut self,
        span: Span,
        length: Value,
        carried: &mut [Value],
        body: &mut dyn FnMut(&mut Self, Span, &mut [Value]),
    ) {
        let known = self.b.as_int(length).map(|length| length as usize);
        if span.most.zip(known).is_some_and(|(most, length)| most <= length) {
            return body(self, span, carried);
        }
        let open = self.b.open(span.start, span.end, length, carried);
        let beyond = self.b.add(open.position, length);
        let multiple = gcd(span.multiple, known.unwrap_or(1) as u64);
        let whole = known.is_some_and(|length| multiple == length as u64);
        let end = if whole { beyond } else { self.b.min(beyond, span.end) };
        let most = known.or(span.most);
        body(self, Span { axis: span.axis, start: open.position, end, most, multiple }, carried);
        self.b.close(open, carried);
    }

    /// Runs routines on a strip of at most `points`, and holds their operands and results.
    fn call_routines(&mut self, rows: Option<Span>, lanes: Span, calls: &[Reg], points: usize) {
        let mut waiting = calls.to_vec();
        while !waiting.is_empty() {
            let is_ready = |&reg: &Reg| {
                let needed = self.needed(&[Task::Compute(reg)], |_| true);
                needed.iter().all(|other| *other == reg || !waiting.contains(other))
            };
            let (ready, rest): (Vec<Reg>, Vec<Reg>) = waiting.iter().copied().partition(is_ready);
            waiting = rest;

            let (mut tasks, mut prepared) = (Vec::new(), Vec::new());
            for (reg, routine) in ready.iter().filter_map(|&r| Some((r, self.schedule.routine(r)?)))
            {
                let mut arrays = vec![self.array(routine_dtype(routine), points)];
                for operand in self.kernel.body[reg].expr.operands() {
                    let array = self.array(routine_dtype(routine), points);
                    tasks.push(Task::Keep(operand, Held::Strip(array)));
                    arrays.push(array);
                }
                prepared.push((reg, routine, arrays));
            }
            self.pass(rows, lanes, &tasks, &mut []);
            for task in tasks {
                if let Task::Keep(operand, place) = task
                    && self.schedule.varies[operand]
                {
                    self.held[operand] = Some(place);
                }
            }

            let mut count = self.b.sub(lanes.end, lanes.start);
            if let Some(rows) = rows {
                let height = self.b.sub(rows.end, rows.start);
                count = self.b.mul(count, height);
            }
            for (reg, routine, arrays) in prepared {
                let [out, a, b] = [0, 1, arrays.len() - 1].map(|at| self.start_of(arrays[at]));
                self.routine_call(routine)(&mut self.b, [out, a, b, count]);
                self.held[reg] = Some(Held::Strip(arrays[0]));
            }
        }
    }

    /// One pass over a strip, or over everything if there are no strips.
    fn pass(&mut self, rows: Option<Span>, lanes: Span, tasks: &[Task], totals: &mut [Value]) {
        let copies = self.copies(lanes, tasks, !totals.is_empty());
        let reductions: Vec<(ReduceOp, Reg)> = tasks
            .iter()
            .filter_map(
                |&task| if let Task::Total(op, reg) = task { Some((op, reg)) } else { None },
            )
            .collect();
        // Each reduction has a scalar accumulator and then, if it can, a vector for each copy.
        let (mut carried, mut ranges) = (Vec::new(), Vec::new());
        for &(op, reg) in &reductions {
            let identity = self.b.constant(op.identity(self.dtype(reg)));
            let first = carried.len();
            carried.push(identity);
            if self.b.vector_type(self.dtype(reg)).is_some() {
                carried.extend((0..copies).map(|_| self.b.vector(Lanes::One(identity))));
            }
            ranges.push(first..carried.len());
        }

        self.b.keep_constants(true);
        self.along(rows, &mut carried, &mut |this, carried| {
            let mut skipped = this.b.int(0);
            if let Some(rows) = rows {
                let width = this.b.sub(lanes.end, lanes.start);
                let above = this.b.sub(this.positions[rows.axis], rows.start);
                skipped = this.b.mul(above, width);
            }
            this.strip_origin = this.b.sub(skipped, lanes.start);
            this.across(lanes, copies, carried, &mut |this, copy, carried| {
                for (&(op, reg), range) in reductions.iter().zip(&ranges) {
                    this.accumulate(op, reg, copy, &mut carried[range.clone()]);
                }
                this.perform(tasks);
            });
        });
        self.b.keep_constants(false);

        for ((&(op, reg), range), total) in reductions.iter().zip(ranges).zip(totals) {
            *total = self.add_to_total(op, self.dtype(reg), &carried[range], *total);
        }
    }

    /// How many vectors one pass of the lane loop should handle: none if it is to be scalar.
    fn copies(&self, lanes: Span, tasks: &[Task], accumulates: bool) -> usize {
        if !self.schedule.is_vectorised() {
            return 0;
        }
        let cost = |reg: Reg| match &self.kernel.body[reg].expr {
            Expr::Load { index, .. } if self.walks[index].stride() != Some(1) => self.b.lanes,
            _ if self.schedule.costly(reg).is_some() => INLINED,
            _ if self.dtype(reg).bytes() == 8 => NARROW,
            _ => 1,
        };
        let size = self.varying(tasks).into_iter().map(cost).sum::<usize>() + 2 * tasks.len();
        let is_slow = |&reg: &Reg| {
            let divides = matches!(
                self.kernel.body[reg].expr,
                Expr::Unary(UnaryOp::Sqrt, _) | Expr::Binary(BinaryOp::Div, ..)
            );
            divides || self.schedule.costly(reg).is_some() && self.schedule.routine(reg).is_none()
        };
        let waits = self.b.is_wide() && self.varying(tasks).iter().any(is_slow);
        let wanted = match size {
            0..=6 => 4,
            7..=16 => 2,
            17..=80 if waits => 2,
            _ => 1,
        };
        // Only the latency of an accumulator or of a function is worth the code for another remainder.
        let fits = |&copies: &usize| {
            let step = copies * self.b.lanes;
            lanes.most.is_none_or(|most| most >= step)
                && (accumulates
                    || waits
                    || copies == 1
                    || lanes.multiple.is_multiple_of(step as u64))
        };
        let fitting = [4, 2, 1].into_iter().filter(|&copies| copies <= wanted).find(fits);
        fitting.unwrap_or(self.b.is_wide().into())
    }

    /// The loops over the lane axis: `copies` vectors at a time, then one, then the rest: as a
    /// masked vector in wide code, and otherwise as single lanes.
    pub fn across(
        &mut self,
        lanes: Span,
        copies: usize,
        carried: &mut [Value],
        body: PointBody<'a, '_>,
    ) {
        let allowed = if copies > 0 { self.vectors_allowed(lanes) } else { None };
        let (full, one) = (self.b.lanes, copies.min(1));
        let masked = if self.b.is_wide() { one } else { 0 };
        let mut steps =
            vec![(full, copies, false), (full, one, false), (full, masked, true), (1, 1, false)];
        steps.retain(|&(width, copies, is_tail)| {
            copies > 0 && (is_tail || lanes.most.is_none_or(|most| most.max(1) >= width))
        });
        steps.dedup();
        let mut start = lanes.start;
        for (width, copies, is_tail) in steps {
            let step = (width * copies) as i64;
            let exact = is_tail || lanes.multiple.is_multiple_of(step as u64);
            let mut end = lanes.end;
            if !exact {
                let length = self.b.sub(lanes.end, lanes.start);
                let whole = match self.b.as_int(length) {
                    Some(length) => self.b.int(length & -step),
                    None => self.b.ins().band_imm_s(length, -step),
                };
                end = self.b.add(lanes.start, whole);
            }
            let conditional = allowed.filter(|_| width > 1);
            if let Some(allowed) = conditional {
                end = self.b.ins().select(allowed, end, lanes.start);
            }
            if start != end {
                let step = self.b.int(step);
                let open = self.b.open(start, end, step, carried);
                self.positions[lanes.axis] = open.position;
                self.tail = is_tail.then(|| self.b.sub(lanes.end, open.position));
                let mut marks = vec![self.b.mark()];
                for copy in 0..copies {
                    self.start_point(width, (copy * width) as i64);
                    body(self, copy, carried);
                    marks.push(self.b.mark());
                }
                if copies > 1 && self.b.is_wide() && self.schedule.nest != Nest::Scatter {
                    self.b.interleave(&marks);
                }
                self.tail = None;
                self.b.close(open, carried);
            }
            if exact && conditional.is_none() {
                break;
            }
            start = end;
        }
        self.start_point(1, 0);
    }

    /// Whether what vector code assumes about the accesses holds, unless it always does.
    fn vectors_allowed(&mut self, lanes: Span) -> Option<Value> {
        let mut conditions = Vec::new();
        for (index, _) in accesses(self.kernel) {
            let off = match self.walks[index].clone() {
                Walk::LikelyUnit(stride) => self.index(&(stride - Size::ONE), 0),
                Walk::Piecewise(_) if self.schedule.nest == Nest::Tile => {
                    self.b.ins().band_imm_u(lanes.start, self.schedule.lanes as i64 - 1)
                }
                _ => continue,
            };
            conditions.push(off);
        }
        let any = conditions
            .into_iter()
            .reduce(|a, b| if a == b { a } else { self.b.ins().bor(a, b) })?;
        Some(self.b.ins().icmp_imm_s(IntCC::Equal, any, 0))
    }

    /// Performs all tasks but totals at the current lanes.
    pub fn perform(&mut self, tasks: &[Task]) {
        // A store may overwrite a held value, or in place an operand, so all values are computed first.
        for &task in tasks {
            match task {
                Task::Fold(op, reg, array) => {
                    let total = self.reload(Held::Column(array), array.dtype);
                    let total = self.combine(op.binary(), total, reg);
                    self.keep(Held::Column(array), array.dtype, total);
                }
                Task::Total(..) => {}
                _ => self.inputs(task).into_iter().for_each(|reg| _ = self.value(reg)),
            }
        }
        for &task in tasks {
            match task {
                Task::Store(store) => {
                    let store = &self.kernel.stores[store];
                    let value = self.value(store.value);
                    self.store(store, value);
                }
                Task::Keep(reg, held) => {
                    let value = self.value(reg);
                    self.keep(held, self.dtype(reg), value);
                }
                _ => {}
            }
        }
    }

    /// Whether a task can be part of copying long contiguous rows.
    fn is_long_copy(&self, task: Task, lanes: Span) -> bool {
        let store = match task {
            Task::Compute(reg) => return !self.schedule.varies[reg],
            Task::Store(store) => &self.kernel.stores[store],
            _ => return false,
        };
        let Expr::Load { buffer, index, when: None } = &self.kernel.body[store.value].expr else {
            return false;
        };
        let dtype = self.kernel.buffers[store.buffer].dtype;
        self.kernel.buffers[*buffer].dtype == dtype
            && (store.mode == StoreMode::Unique
                || (store.mode == StoreMode::Replace && self.kernel.stores.len() == 1))
            && [index, &store.index].iter().all(|index| self.walks[index] == Walk::Even(1))
            && lanes.most.is_none_or(|most| most.saturating_mul(dtype.bytes()) >= LONG_COPY)
    }

    fn copy_row(&mut self, lanes: Span, tasks: &[Task]) {
        self.positions[lanes.axis] = lanes.start;
        self.start_point(1, 0);
        for &task in tasks {
            let Task::Store(store) = task else {
                self.perform(&[task]);
                continue;
            };
            let store = &self.kernel.stores[store];
            let Expr::Load { buffer, index, .. } = &self.kernel.body[store.value].expr else {
                continue;
            };
            let length = self.b.sub(lanes.end, lanes.start);
            let mut bytes = self.b.times(length, self.kernel.buffers[*buffer].dtype.bytes() as i64);
            let [to, from] =
                [(store.buffer, &store.index), (*buffer, index)].map(|(buffer, index)| {
                    if let Some(exists) = self.exists(index) {
                        let zero = self.b.int(0);
                        bytes = self.b.ins().select(exists, bytes, zero);
                    }
                    let at = self.element(buffer, index, 0);
                    self.b.address(at)
                });
            self.routine_call(Routine::Copy)(&mut self.b, [to, from, from, bytes]);
        }
    }
}
