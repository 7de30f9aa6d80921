//! From a scheduled kernel to a function in Cranelift's IR, with vectors of any width.
//!
//! Values are generated on demand, starting from what a loop must do (its [`sweep::Task`]s), and
//! [`builder`] moves each to the loop where it belongs.

mod access;
mod arith;
mod builder;
mod elementary;
mod half;
mod lanes;
mod masks;
mod reduce;
mod skips;
mod sweep;
mod tables;
mod value;

use std::mem::offset_of;

use cranelift_codegen::entity::SecondaryMap;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AbiParam, InstBuilder, Signature, StackSlot, Value};
use rustc_hash::FxHashMap;
use tenfuse_ir::kernel::{Expr, Kernel, Reg};
use tenfuse_ir::{DType, Size};
use tenfuse_runtime_cpu::{Arguments, Routine, Tile};

pub use self::builder::Lowered;
use self::builder::{ARGUMENT, Builder};
pub use self::elementary::can_inline;
use self::lanes::Lanes;
use self::skips::Skip;
use self::sweep::{Span, Task};
use crate::codegen::Codegen;
use crate::schedule::{Nest, Schedule};
use crate::walk::{Walk, accesses, common_multiple, gcd};

/// The C signature of a function that takes `words` pointers or integers, and returns nothing.
pub fn signature(codegen: &Codegen, words: usize) -> Signature {
    let mut signature = Signature::new(codegen.isa.default_call_conv());
    signature.params = vec![AbiParam::new(I64); words];
    signature
}

/// Generates a [`tenfuse_runtime_cpu::KernelFn`].
pub fn lower(schedule: &Schedule, codegen: &Codegen) -> Lowered {
    let kernel = &schedule.kernel;
    let (mut b, params) = Builder::new(signature(codegen, 2), schedule.lanes);
    b.overwrites = kernel.in_place;
    let zero = b.int(0);
    let mut uses = SecondaryMap::new();
    let operands = kernel.body.values().flat_map(|inst| inst.expr.operands());
    operands.chain(kernel.stores.iter().map(|store| store.value)).for_each(|reg| uses[reg] += 1);
    let mut lowering = Lowering {
        b,
        codegen,
        schedule,
        kernel,
        arguments: params[0],
        part: params[1],
        walks: accesses(kernel).map(|(index, _)| (index, schedule.walk(index))).collect(),
        uses,
        positions: vec![zero; kernel.axes.len()],
        held: SecondaryMap::new(),
        column_origin: zero,
        strip_origin: zero,
        width: 1,
        shift: 0,
        tail: None,
        nowhere: None,
        skips: Vec::new(),
        values: SecondaryMap::new(),
    };
    lowering.kernel();
    lowering.b.finish()
}

/// An array on the stack.
#[derive(Clone, Copy)]
struct Array {
    slot: StackSlot,
    dtype: DType,
}

/// Where an earlier loop left a value.
#[derive(Clone, Copy)]
enum Held {
    /// In a register, for the current row.
    Scalar(Value),
    /// In an element for each column of the current block.
    Column(Array),
    /// In an element for each point of the current strip.
    Strip(Array),
    /// Where this store is going to write.
    Output(usize),
}

struct Lowering<'a> {
    b: Builder,
    codegen: &'a Codegen,
    schedule: &'a Schedule,
    kernel: &'a Kernel,
    arguments: Value,
    /// The bounds or the tile.
    part: Value,
    walks: FxHashMap<&'a Size, Walk>,
    /// How many instructions and stores read each value.
    uses: SecondaryMap<Reg, u32>,
    /// The counter of each axis's loop.
    positions: Vec<Value>,
    held: SecondaryMap<Reg, Option<Held>>,
    /// What to add to a position on the lane axis to index a [`Held::Column`].
    column_origin: Value,
    /// The same for a [`Held::Strip`].
    strip_origin: Value,
    /// How many lanes are being computed: one, or a vector's.
    width: usize,
    /// How far the first of them is past the counter, in an unrolled loop.
    shift: i64,
    /// How many of them exist, in the last vector of a row that does not fill it.
    tail: Option<Value>,
    /// What has been computed for them.
    values: SecondaryMap<Reg, Option<Lanes>>,
    /// Where stores go that must not happen.
    nowhere: Option<StackSlot>,
    /// What lets the current round pass over points.
    skips: Vec<Skip>,
}

/// Generates the inside of a loop, given the values that the loop carries.
type Body<'a, 'b> = &'b mut dyn FnMut(&mut Lowering<'a>, &mut [Value]);

impl<'a> Lowering<'a> {
    fn kernel(&mut self) {
        let lane = self.schedule.lane;
        match self.schedule.nest {
            Nest::Tile => {
                self.positions[0] = self.field(self.part, offset_of!(Tile, batch));
                let rows = self.tile_span(1, offset_of!(Tile, row), offset_of!(Tile, rows));
                let lanes = self.tile_span(2, offset_of!(Tile, column), offset_of!(Tile, columns));
                self.sweep(Some(rows), lanes, &self.effects(|_| true), &mut []);
            }
            nest @ (Nest::Pointwise { .. } | Nest::Scatter) => {
                // A sweep over two axes may visit their points in any order.
                let rows = lane.checked_sub(1).filter(|_| nest != Nest::Scatter);
                self.nest(0..rows.unwrap_or(lane), &mut [], &mut |this, _| {
                    let (rows, lanes) = (rows.map(|axis| this.span(axis)), this.span(lane));
                    this.sweep(rows, lanes, &this.effects(|_| true), &mut []);
                });
            }
            Nest::Rows => {
                self.nest(0..self.schedule.parallel(), &mut [], &mut |this, _| this.reduce_row());
            }
            Nest::Columns { group } => {
                self.nest(0..lane, &mut [], &mut |this, _| this.reduce_columns(group));
            }
        }
    }

    /// The checks and then the stores that `wanted` accepts. A check counts even if it is unused.
    fn effects(&self, wanted: impl Fn(Task) -> bool) -> Vec<Task> {
        let checks = self.kernel.body.iter().filter(|(_, i)| matches!(i.expr, Expr::Check { .. }));
        let stores = (0..self.kernel.stores.len()).map(Task::Store);
        checks
            .filter(|&(reg, _)| self.checked_byte(reg).is_none())
            .map(|(reg, _)| Task::Compute(reg))
            .chain(stores)
            .filter(|&task| wanted(task))
            .collect()
    }

    /// Loops over several axes.
    fn nest(
        &mut self,
        mut axes: std::ops::Range<usize>,
        carried: &mut [Value],
        body: Body<'a, '_>,
    ) {
        let Some(axis) = axes.next() else { return body(self, carried) };
        let span = self.span(axis);
        self.along(Some(span), carried, &mut |this, carried| {
            this.nest(axes.clone(), carried, body)
        });
    }

    /// Loops over a span, or runs `body` once if there is none.
    fn along(&mut self, span: Option<Span>, carried: &mut [Value], body: Body<'a, '_>) {
        let Some(span) = span else { return body(self, carried) };
        let one = self.b.int(1);
        let open = self.b.open(span.start, span.end, one, carried);
        self.positions[span.axis] = open.position;
        let counted = self.unless_skipped(span.axis, carried);
        body(self, carried);
        counted.into_iter().for_each(|guard| self.b.close_guard(guard, carried));
        self.b.close(open, carried);
    }

    /// The part of an axis that this call covers.
    fn span(&mut self, axis: usize) -> Span {
        let extent = &self.kernel.axes[axis].extent;
        let (most, multiple) = (extent.as_usize(), common_multiple(extent));
        if axis >= self.schedule.divided || *extent == 1 {
            return Span { axis, start: self.b.int(0), end: self.index(extent, 0), most, multiple };
        }
        let [start, end] = [0, 1].map(|edge| self.field(self.part, (2 * axis + edge) * 8));
        let granule = if axis == self.schedule.lane { self.schedule.granule() } else { 1 };
        Span { axis, start, end, most, multiple: gcd(multiple, granule as u64) }
    }

    fn tile_span(&mut self, axis: usize, start: usize, count: usize) -> Span {
        let (start, count) = (self.field(self.part, start), self.field(self.part, count));
        let most = self.kernel.axes[axis].extent.as_usize();
        Span { axis, start, end: self.b.add(start, count), most, multiple: 1 }
    }

    /// A word of a structure that the caller passed.
    fn field(&mut self, structure: Value, offset: usize) -> Value {
        self.b.ins().load(I64, ARGUMENT, structure, offset as i32)
    }

    fn array(&mut self, dtype: DType, count: usize) -> Array {
        Array { slot: self.b.stack_slot(count * dtype.bytes()), dtype }
    }

    /// Prepares a call of a routine, which takes `[out, a, b, count]`.
    fn routine_call(&mut self, routine: Routine) -> impl FnOnce(&mut Builder, [Value; 4]) + use<> {
        let table = self.field(self.arguments, offset_of!(Arguments, routines));
        let offset = 8 * routine.index().expect("the schedule names only routines that exist");
        let signature = signature(self.codegen, 4);
        move |b, args| b.call(signature, table, offset, &args)
    }
}
