//! The driver of an integer product: tasks, blocks, zero points and deliveries.

use std::ops::Range;
use std::slice;

use super::bytes::Bytes;
use super::pack::{Quads, Shape, Source};
use super::tile::{Form, Strip, Table};
use super::{Method, parts, subtract};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::simd::{LINE, with_instructions};
use crate::split::{Split, chunks, useful_tasks, volume};
use crate::view::View;
use crate::{Context, Epilogue, Error, Isa};

/// The most rows in a task. Each task reads its weights from beyond the level 2 cache ...
const TASK_ROWS: usize = 72;
/// ... unless they are so few that a task should have this many multiply-adds.
const LIGHT_TASK: usize = 1 << 20;
/// The bytes of weights that the rows of a task pass over before the next are read.
const BLOCK: usize = 24 * 1024;
/// The fewest and the most columns in such a block.
const BLOCK_COLUMNS: (usize, usize) = (64, 512);
/// About how many sums go to the sink at once.
const DELIVERY: usize = 2048;

/// The operands of a batch of products.
pub(super) trait Operands {
    /// The words of scratch that [`Operands::locate`] needs for each row.
    fn scratch(&self) -> usize;

    /// How many of a column's segments are adjacent in a left row, and so make one in the table.
    fn joined(&self) -> usize {
        1
    }

    /// Fills in where some rows of the left operand lie, in the method's form.
    ///
    /// # Safety
    /// The rows exist, and the table and the scratch have room for them.
    unsafe fn locate(&self, product: usize, rows: Range<usize>, table: Table, scratch: *mut u32);

    /// The zero points of the left operand's rows and of the right one's columns, as columns.
    fn zeros(&self, product: usize) -> [Bytes; 2];

    /// The right operand, unless it is packed.
    fn right(&self, product: usize) -> Option<Source>;
}

/// A batch of products. In each, every group of columns has terms of its own in the left rows.
pub(super) struct Products<'a, O> {
    pub operands: &'a O,
    pub count: usize,
    pub rows: usize,
    pub shape: Shape,
    pub method: Method,
    pub packed: Option<Quads>,
    pub epilogue: Epilogue,
}

impl<O: Operands> Products<'_, O> {
    /// # Safety
    /// The operands and the sink are valid.
    pub unsafe fn run(self, context: &mut Context) -> Result<(), Error> {
        let (isa, threads, shape) = (context.isa(), context.pool().threads(), self.shape);
        let (depth, all) = ((4 * shape.words()).max(8), shape.padded_columns(isa));
        let light = (LIGHT_TASK / volume([depth.max(64), all])).min(8 * TASK_ROWS);
        // Weights that are not packed ahead are packed again by each task that reads them.
        let most = if self.packed.is_some() { TASK_ROWS.max(light) } else { 4 * TASK_ROWS };
        let mut rows = Split::at_most(self.rows, self.method.tile[0], most);
        let work = volume([self.count, self.rows.max(8), all, depth + 32]);
        let useful = useful_tasks(threads, work / 4);
        if useful > 1 && rows.count() > 1 {
            rows = rows.with_count(rows.count().next_multiple_of(threads));
        }
        let across = self.count * rows.count();
        let mut pieces = useful.min(2 * threads).div_ceil(across);
        while useful > 1 && across * pieces < 8 * threads && (across * pieces) % threads != 0 {
            pieces += 1;
        }
        let unit = self.method.tile[1] * isa.lanes();
        let columns = Split::new(all, unit, pieces);
        let fitting = (BLOCK / depth).clamp(BLOCK_COLUMNS.0, BLOCK_COLUMNS.1);
        // A block of small groups is mostly padding that is never read.
        let padding = if shape.groups > 1 { shape.group_columns(isa) / shape.columns } else { 1 };
        let fitting = fitting * padding;
        let width = Split::at_most(columns.longest(), unit, fitting).longest();
        let job = Job { products: self, isa, rows, columns, width };
        let floats = job.scratch().into_iter().fold(0, usize::saturating_add);
        let job = Unchecked(job);
        context.run_items(across * columns.count(), useful, floats, &|task, scratch| {
            // SAFETY: the caller's promise; tasks cover disjoint parts of the result.
            unsafe { with_instructions!(isa, job.get().run(task, scratch.cast())) }
        })
    }
}

/// Products, and how they are cut up. Columns count the padding of each group.
struct Job<'a, O> {
    products: Products<'a, O>,
    isa: Isa,
    rows: Split,
    columns: Split,
    /// The columns in a block; a task may have several.
    width: usize,
}

/// The columns of one group in a block.
struct Part {
    group: usize,
    /// Where they start in the block.
    start: usize,
    /// Their positions in the result.
    columns: Range<usize>,
}

impl<O: Operands> Job<'_, O> {
    /// The most columns of the result in a block, with room for the padding of its last vector.
    fn stage_width(&self) -> usize {
        let shape = self.products.shape;
        let groups = self.width.div_ceil(shape.group_columns(self.isa)) + 1;
        let packed = (groups * shape.columns + self.isa.lanes()).next_multiple_of(LINE);
        if shape.groups == 1 { self.width } else { packed.min(self.width) }
    }

    /// The rows that are delivered together.
    fn band(&self) -> usize {
        (DELIVERY / self.stage_width()).max(1).next_multiple_of(self.products.method.tile[0])
    }

    /// The words of scratch for the table, the left rows, the right block, the sums, what they start
    /// from, Q, P, and Σ(a - p).
    fn scratch(&self) -> [usize; 8] {
        let (Products { operands, shape, packed, .. }, rows) =
            (&self.products, self.rows.longest());
        let right = if packed.is_some() { 0 } else { Quads::bytes(shape.words(), self.width) / 4 };
        let table = volume([rows, shape.segments(), size_of::<usize>() / 4]);
        let (left, sums) = (volume([rows, operands.scratch()]), self.band() * self.stage_width());
        [table, left, right, sums, self.width, self.width, rows, rows]
            .map(|words| words.saturating_add(LINE - 1) / LINE * LINE)
    }

    #[inline(always)]
    fn parts(&self, block: Range<usize>) -> impl Iterator<Item = Part> + Clone {
        let shape = self.products.shape;
        let (real, padded) = (shape.columns, shape.group_columns(self.isa));
        (block.start / padded..block.end.div_ceil(padded)).map(move |group| {
            let start = block.start.max(group * padded);
            let [first, end] = [start, block.end].map(|at| (at - group * padded).min(real));
            Part {
                group,
                start: start - block.start,
                columns: group * real + first..group * real + end,
            }
        })
    }

    #[inline(always)]
    unsafe fn run(&self, task: usize, scratch: *mut u32) {
        let Products { operands, shape, method, epilogue, .. } = self.products;
        let (down, across) = (self.rows.count(), self.columns.count());
        let (product, rows) = (task / (down * across), self.rows.piece(task / across % down));
        let [addresses, left, right, sums, starts, q, p, totals] = parts(scratch, self.scratch());
        let joined = operands.joined();
        let (segments, words) = (shape.segments() / joined, shape.segment_words() * joined);
        let table =
            Table { addresses: addresses.cast(), stride: rows.len(), segments, words, offset: 0 };
        let ([p_from, q_from], has_terms) = (operands.zeros(product), shape.terms() > 0);
        let (stride, strips) = (self.stage_width(), rows.len().div_ceil(method.tile[0]));
        // SAFETY: the task lies within the operands, and each array within its part of the scratch.
        unsafe {
            operands.locate(product, rows.clone(), table, left);
            let zero = |of: Bytes, at, signed| if has_terms { of.get(at, 0, signed) } else { 0 };
            // A zero point that all rows share goes into the sums before they start.
            let is_shared = p_from.strides[0] == 0;
            let p = slice::from_raw_parts_mut(p.cast::<i32>(), rows.len());
            if is_shared {
                p.fill(zero(p_from, 0, method.form.is_signed()));
            } else {
                (p.iter_mut().zip(rows.clone()))
                    .for_each(|(p, row)| *p = zero(p_from, row, method.form.is_signed()));
            }
            let totals = slice::from_raw_parts_mut(totals.cast::<i32>(), rows.len());
            let mut has_totals = false;
            for block in chunks(self.columns.piece(task % across), self.width) {
                let parts = self.parts(block.clone());
                let (Some(first), Some(last)) = (parts.clone().next(), parts.clone().last()) else {
                    continue;
                };
                let columns = first.columns.start..last.columns.end;
                let right = self.block(product, block.clone(), columns.clone(), right.cast());
                let column_sums = slice::from_raw_parts(right.column_sums, block.len());
                let starts = slice::from_raw_parts_mut(starts.cast::<i32>(), block.len());
                starts.fill(0);
                subtract(starts, if is_shared { p[0] } else { 0 }, column_sums);
                let q = slice::from_raw_parts_mut(q.cast::<i32>(), columns.len());
                let is_symmetric = !has_terms || super::zero_points(q_from, columns.start, q);
                // Each strip fetches its share of the next block, which follows in memory.
                let (mut ahead, step) =
                    (right.skip(block.len()).data, (4 * self.isa.lanes()).div_ceil(strips));
                for band in chunks(0..rows.len(), self.band()) {
                    for part in parts.clone() {
                        let offset = part.group * words * method.form.words();
                        let (table, at) =
                            (Table { offset, ..table }, part.columns.start - columns.start);
                        let sums_of =
                            |row| sums.cast::<i32>().add((row - band.start) * stride + at);
                        let count = band.len().div_ceil(method.tile[0]);
                        for strip in Split::new(band.len(), 1, count).pieces() {
                            (method.multiply)(&Strip {
                                left: table.skip(band.start + strip.start),
                                rows: strip.len(),
                                right: right.skip(part.start),
                                columns: part.columns.len(),
                                starts: starts.as_ptr().add(part.start),
                                out: sums_of(band.start + strip.start),
                                out_stride: stride,
                                ahead: (ahead, step),
                            });
                            let vectors = part.columns.len().div_ceil(self.isa.lanes());
                            ahead = ahead.wrapping_add(step * shape.words() * vectors);
                        }
                        for row in band.clone().filter(|_| !is_shared || !is_symmetric) {
                            let sums = slice::from_raw_parts_mut(sums_of(row), part.columns.len());
                            if !is_shared {
                                subtract(sums, p[row], &column_sums[part.start..]);
                            }
                            if !is_symmetric {
                                if !has_totals {
                                    let centre = p[row].wrapping_mul(shape.terms() as i32);
                                    totals[row] =
                                        total(method.form, table, row).wrapping_sub(centre);
                                }
                                subtract(sums, totals[row], &q[at..]);
                            }
                        }
                    }
                    let at = Position {
                        batch: product,
                        row: rows.start + band.start,
                        column: columns.start,
                    };
                    epilogue.deliver(
                        at,
                        View::rows(sums.cast(), stride),
                        [band.len(), columns.len()],
                    );
                }
                has_totals |= !is_symmetric && shape.groups == 1;
            }
        }
    }

    /// A block of the right operand, which goes to `scratch` unless it is packed already.
    unsafe fn block(
        &self,
        product: usize,
        block: Range<usize>,
        columns: Range<usize>,
        scratch: *mut u8,
    ) -> Quads {
        let Products { operands, shape, packed, .. } = self.products;
        let quads = match packed {
            Some(packed) => packed.skip(block.start),
            None => Quads::at(scratch, shape.words(), self.width),
        };
        if let Some(source) = operands.right(product) {
            // SAFETY: the caller passes columns of the operand, and room for them.
            unsafe { quads.fill(self.isa, shape, source, columns) };
        }
        quads
    }
}

/// The sum of the terms in a row of the table.
#[inline(always)]
unsafe fn total(form: Form, table: Table, row: usize) -> i32 {
    // SAFETY: the caller passes a row.
    let segment = |at| unsafe { form.sum(table.terms(row, at), table.words * form.words()) };
    (0..table.segments).map(segment).fold(0, i32::wrapping_add)
}
