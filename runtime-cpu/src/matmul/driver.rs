//! Cuts a batch of matrix products into tasks, and each task into blocks that fit in cache.
//!
//! A block of the right operand stays in the level 2 cache while strips of the left operand pass
//! over it, each read where it lies. So the left operand is not packed, and a finished strip is as
//! wide as the block, which suits stores, residuals and tile functions.

use std::ops::Range;

use super::block::Block;
use crate::blocks::Coded;
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::format::Format;
use crate::panels::Panels;
use crate::simd::{LINE, spread};
use crate::split::{Split, chunks, volume};
use crate::strip::{Finish, STRIP_ROWS};
use crate::view::{View, copy, copy_elements};
use crate::{Context, Epilogue, Error, Isa, Sink};

/// The deepest block: a strip of the left operand then just fits the smallest level 1 caches. Depths
/// decide how sums round, so they are the same on every processor.
const DEPTH: usize = 1024;
/// The deepest block when packed weights are used once each, and so need no cache.
const STREAMED_DEPTH: usize = 4 * DEPTH;
/// The deepest block when an operand is copied, since the copy needs cache too.
const COPIED_DEPTH: usize = 256;
/// The depth up to which writing the result is a noticeable part of a product's cost.
const SHALLOW: usize = 256;
/// The fewest rows worth a task of their own. Every task reads all the weights, so shorter tasks
/// would only repeat that read.
const SHORTEST: usize = 4 * STRIP_ROWS;
/// A product of one strip and up to this many weights stays on one thread. Moving its operand and
/// its result between cores, as each step of a recurrent layer would, takes longer than computing
/// it.
const FEW_WEIGHTS: usize = 1 << 16;
/// A tile function is called once this many elements are ready, to spread the cost of the call.
const DELIVERY: usize = 1024;
/// A tile that is to be transposed waits for this many rows, to write whole cache lines.
const TURNED_ROWS: usize = 8 * STRIP_ROWS;

/// Writes the given rows and columns of a left operand to a matrix with adjacent columns. It may
/// write up to a vector past the end of each row.
pub(crate) type Gather<'a> = &'a dyn Fn(usize, Range<usize>, Range<usize>, View);

/// The left operand of each product.
#[derive(Clone, Copy)]
pub(crate) enum Left<'a> {
    Strided(&'a dyn Fn(usize) -> View),
    Gathered(Gather<'a>),
}

/// The right operand of each product.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a> {
    Strided(&'a dyn Fn(usize) -> View),
    Packed(&'a dyn Fn(usize) -> Panels),
    Coded(&'a Coded),
}

/// Products of equal size. The functions take the index of a product; all products have the same
/// strides.
pub(crate) struct Products<'a> {
    pub count: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The type to compute in, f32 or f64. Columns, and so `n`, count words.
    pub format: Format,
    pub left: Left<'a>,
    pub right: Right<'a>,
    /// Where each product starts in the result.
    pub origin: &'a dyn Fn(usize) -> Position,
    /// The rows in a matrix of the result. It is below `m` when a product stacks several.
    pub result_rows: usize,
    pub epilogue: Epilogue,
}

/// How the products are cut up. Only `depths` affects the bits of the result, and it does not
/// depend on the number of threads.
struct Cuts {
    isa: Isa,
    rows: Split,
    columns: Split,
    depths: Split,
    /// The columns in a block; a task may have several.
    block_columns: usize,
    /// Whether consecutive tasks share rows rather than columns.
    rows_outermost: bool,
    /// The words in an element.
    words: usize,
    copies_left: bool,
    packs_right: bool,
    useful_tasks: usize,
}

impl Cuts {
    fn new(context: &Context, of: &Products) -> Self {
        let (isa, threads, candidate) =
            (context.isa(), context.pool().threads(), context.candidate);
        let Products { count, m, n, k, .. } = *of;
        let words = of.format.element_words();
        let one_strip = m <= STRIP_ROWS;
        let copies_left = match of.left {
            Left::Strided(_) if candidate.copies && !one_strip => true,
            Left::Strided(left) => left(0).column_stride.unsigned_abs() > words && n > isa.panel(),
            Left::Gathered(_) => true,
        };
        let (packs_right, depth, width) = match of.right {
            // Each weight is used once, so there is nothing to keep in cache: just read in order.
            Right::Packed(_) if one_strip && !copies_left => (false, STREAMED_DEPTH, 1024),
            Right::Strided(right) if one_strip && right(0).column_stride == 1 => {
                (false, if n > 8 * isa.lanes() { 16 } else { DEPTH }, 2048)
            }
            Right::Strided(_) | Right::Coded(_) => (true, COPIED_DEPTH, 512),
            Right::Packed(_) if copies_left => (false, 2 * COPIED_DEPTH, 512),
            // With this few rows the left operand stays in cache at any depth, so blocks can be
            // deep, which lets each panel be read as one stream from memory.
            Right::Packed(_) if m <= 32 => (false, 2 * DEPTH, 512),
            Right::Packed(_) => (false, DEPTH, 512),
        };
        // A streamed product keeps its depth, since `as_one_strip` may take it on fewer threads.
        let depth = if depth == STREAMED_DEPTH { depth } else { candidate.depth.of(depth) };
        let width = candidate.block.of(width);
        let step = if let Right::Coded(coded) = of.right { coded.per_word() } else { 1 };
        let depths = Split::at_most(k, step, depth / if one_strip { 1 } else { words });
        let unit = if m <= 2 { 8 * isa.lanes() } else { isa.tile() };
        // Two blocks, one being prefetched, leave half of the cache to the other operands.
        let block = context.cache() / 4;
        let fitting =
            if one_strip && !packs_right { width } else { block / depths.longest().max(1) };
        let block_columns = fitting.clamp(unit, width) / unit * unit;

        // Whatever is copied is copied again by each task, so tasks are long in the other direction.
        let mut columns = Split::at_most(n, unit, if copies_left { width } else { block_columns });
        let height = if packs_right && !copies_left {
            384
        } else if copies_left {
            96
        } else {
            240
        };
        let mut rows = Split::at_most(m, STRIP_ROWS, candidate.rows.of(height));
        if rows.count() == 1 {
            rows = Split::new(m, 1, 1);
        }

        let wanted = of.useful_tasks(context);
        // Each thread gets a run of tasks, so it reads its own part of the larger operand. A shallow
        // product is mostly writing, which goes better when threads do not share rows of the result.
        let rows_outermost = (m > n || k <= SHALLOW && m > n / 8) != candidate.crosswise;
        if rows_outermost && count == 1 && wanted > 1 && m >= threads * SHORTEST {
            rows = rows.with_count(rows.count().next_multiple_of(threads));
        }
        loop {
            let tasks = count * rows.count() * columns.count();
            let is_balanced = tasks.is_multiple_of(threads) || tasks > 16 * threads || wanted == 1;
            if tasks >= wanted && is_balanced {
                break;
            }
            let tall = rows.longest() > SHORTEST;
            if tall && (rows.longest() > columns.longest() || !columns.is_divisible()) {
                rows = rows.with_count(rows.count() + 1);
            } else if columns.is_divisible() {
                columns = columns.with_count(columns.count() + 1);
            } else {
                break;
            }
        }

        let block_columns = block_columns.min(columns.longest());
        Self {
            isa,
            rows,
            columns,
            depths,
            block_columns,
            rows_outermost,
            words,
            copies_left,
            packs_right,
            useful_tasks: wanted,
        }
    }

    /// The product, rows and columns of a task.
    fn task(&self, task: usize) -> (usize, Range<usize>, Range<usize>) {
        let (rows, columns) = (self.rows.count(), self.columns.count());
        let (product, at) = (task / (rows * columns), task % (rows * columns));
        let (i, j) =
            if self.rows_outermost { (at / columns, at % columns) } else { (at % rows, at / rows) };
        (product, self.rows.piece(i), self.columns.piece(j))
    }

    /// The row stride of a copied left block, with room to overrun.
    fn left_stride(&self) -> usize {
        spread(self.depths.longest() * self.words + self.isa.lanes())
    }

    /// The floats of scratch for the left block, the right block and the sums.
    fn scratch(&self) -> [usize; 3] {
        let left = usize::from(self.copies_left) * self.rows.longest() * self.left_stride();
        let right = usize::from(self.packs_right) * self.depths.longest() * self.block_columns;
        [left, right, self.rows.longest() * self.columns.longest()]
    }
}

impl Products<'_> {
    fn useful_tasks(&self, context: &Context) -> usize {
        if self.m <= STRIP_ROWS && volume([self.count, self.n, self.k]) <= FEW_WEIGHTS {
            return context.candidate.tasks(context.pool().threads(), 1);
        }
        // Reading a weight takes as long as multiplying several rows by it.
        context.useful_tasks(volume([self.count, self.m.max(8), self.n, self.k.max(8)]))
    }

    /// The whole job as one block, if it is a single strip that needs no scratch and no other
    /// thread. A step of a small recurrent layer would otherwise spend a tenth of its time planning.
    fn as_one_strip(&self, context: &Context) -> Option<Block> {
        let (Left::Strided(left), Right::Packed(right)) = (self.left, self.right) else {
            return None;
        };
        let is_alone = self.count == 1
            && self.m <= STRIP_ROWS
            && self.k <= STREAMED_DEPTH
            && !self.epilogue.is_staged()
            && self.useful_tasks(context) == 1;
        let left = is_alone.then(|| left(0)).filter(|left| left.column_stride == 1)?;
        Some(Block::new(left, right(0), self.k))
    }

    /// Computes every product and delivers it.
    ///
    /// # Safety
    /// The operands and the epilogue are valid, and the functions can be called from any thread.
    pub unsafe fn run(&self, context: &mut Context) -> Result<(), Error> {
        if self.count == 0 || self.m == 0 || self.n == 0 {
            return Ok(());
        }
        if let Some(block) = self.as_one_strip(context) {
            let finish = self.epilogue.finish((self.origin)(0), View::rows(std::ptr::null(), 0));
            // SAFETY: the caller's promise; the result is not staged.
            unsafe { block.multiply(context.isa(), &finish, [self.m, self.n]) };
            return Ok(());
        }
        let cuts = Cuts::new(context, self);
        let tasks = self.count * cuts.rows.count() * cuts.columns.count();
        let this = Unchecked(self);
        context.run_items(
            tasks,
            cuts.useful_tasks,
            cuts.scratch().iter().sum(),
            &|task, scratch| {
                // SAFETY: the caller's promise; tasks cover disjoint parts of the result.
                unsafe { this.get().run_task(&cuts, task, scratch) }
            },
        )
    }

    unsafe fn run_task(&self, cuts: &Cuts, task: usize, scratch: *mut f32) {
        let isa = cuts.isa;
        let (product, rows, columns) = cuts.task(task);
        let [left_floats, right_floats, _] = cuts.scratch();
        let left_copy = View::new(scratch, cuts.left_stride() as isize, cuts.words as isize);
        let right_copy = scratch.wrapping_add(left_floats);
        let sums = View::rows(right_copy.wrapping_add(right_floats), cuts.columns.longest());
        let origin = (self.origin)(product);

        for depths in cuts.depths.pieces() {
            let depth = depths.len();
            let left = match self.left {
                Left::Strided(left) if !cuts.copies_left => {
                    left(product).skip(rows.start, depths.start)
                }
                Left::Strided(left) => {
                    let from = left(product).skip(rows.start, depths.start);
                    // SAFETY: the block lies within the operand, and the cuts made room for it.
                    unsafe {
                        match self.format {
                            Format::F64 => {
                                copy_elements::<f64>(from, left_copy, [rows.len(), depth])
                            }
                            _ => copy(isa, from, left_copy, [rows.len(), depth]),
                        }
                    }
                    left_copy
                }
                Left::Gathered(gather) => {
                    gather(product, rows.clone(), depths.clone(), left_copy);
                    left_copy
                }
            };
            for part in chunks(columns.clone(), cuts.block_columns) {
                let mut next = None;
                let right = match self.right {
                    Right::Packed(right) => {
                        let (product_after, row, column) = if part.end < columns.end {
                            (product, depths.start, part.end)
                        } else if depths.end < self.k {
                            (product, depths.end, columns.start)
                        } else {
                            let (product, _, columns) = cuts.task(task + 1);
                            (product % self.count, 0, columns.start)
                        };
                        if rows.len() > STRIP_ROWS {
                            next = Some(right(product_after).skip(row, column / isa.panel()));
                        }
                        right(product).skip(depths.start, part.start / isa.panel())
                    }
                    Right::Coded(coded) => {
                        let panels = Panels::dense(isa, right_copy, depth, Format::F32);
                        // SAFETY: the block lies within the operand, and the cuts made room for it.
                        unsafe { coded.decode(isa, depths.clone(), part.clone(), panels) };
                        panels
                    }
                    Right::Strided(right) if cuts.packs_right => {
                        let from = right(product).skip(depths.start, part.start);
                        let panels = Panels::dense(isa, right_copy, depth, self.format);
                        // SAFETY: the block lies within the operand, and the cuts made room for it.
                        unsafe { panels.fill(isa, from, [depth, part.len()]) };
                        panels
                    }
                    Right::Strided(right) => {
                        let from = right(product).skip(depths.start, part.start);
                        Panels { format: self.format, ..Panels::in_place(isa, from) }
                    }
                };
                let sums = sums.skip(0, part.start - columns.start);
                let block =
                    Block { left, right, depth, start: (depths.start > 0).then_some(sums), next };
                let size = [rows.len(), part.len()];
                let at = Position {
                    row: origin.row + rows.start,
                    column: origin.column + part.start,
                    ..origin
                };
                // SAFETY: the block lies within the operands, the result and the scratch.
                unsafe {
                    if depths.end < self.k {
                        block.multiply(isa, &Finish::store(sums), size);
                    } else {
                        self.complete(isa, &block, at, sums, size);
                    }
                }
            }
        }
    }

    /// Multiplies the last block of a tile and sends the tile through the epilogue.
    unsafe fn complete(
        &self,
        isa: Isa,
        block: &Block,
        at: Position,
        staging: View,
        [rows, columns]: [usize; 2],
    ) {
        let mut delivered = 0;
        let deliver = |done: usize| {
            let is_ready = match self.epilogue.sink {
                Sink::Store(_) => return,
                Sink::Transposed { .. } => done - delivered >= TURNED_ROWS && rows - done >= LINE,
                Sink::Call { .. } => (done - delivered) * columns >= DELIVERY,
            };
            if done < rows && !is_ready {
                return;
            }
            // A tile never spans two matrices of the result.
            while delivered < done {
                let (batch, row) = (
                    (at.row + delivered) / self.result_rows,
                    (at.row + delivered) % self.result_rows,
                );
                let count = (done - delivered).min(self.result_rows - row);
                let corner = Position { batch: at.batch + batch, row, ..at };
                // SAFETY: these rows of the staging buffer are finished.
                unsafe {
                    self.epilogue.deliver(corner, staging.skip(delivered, 0), [count, columns])
                };
                delivered += count;
            }
        };
        // SAFETY: the caller's promise.
        unsafe {
            block.multiply_and(isa, &self.epilogue.finish(at, staging), [rows, columns], deliver)
        };
    }
}
