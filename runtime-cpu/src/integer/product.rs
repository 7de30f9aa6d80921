//! The driver of an integer product: tasks, blocks, zero points and deliveries.

use std::ops::Range;
use std::slice;

use super::bytes::Bytes;
use super::pack::{Quads, Shape, Source};
use super::tile::{Form, Strip, Table};
use super::{Method, parts, subtract, zero_points};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::simd::{LINE, with_instructions};
use crate::split::{Split, chunks, volume};
use crate::view::View;
use crate::{Context, Epilogue, Error, Isa};

/// The most rows in a task. Each task reads its weights from beyond the level 2 cache, and shares
/// that cost among its rows.
const TASK_ROWS: usize = 72;
/// When the weights are very few, a task takes more rows, so as to have this many multiply-adds.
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
        let mut rows =
            Split::at_most(self.rows, self.method.tile[0], context.candidate.rows.of(most));
        let work = volume([self.count, self.rows.max(8), all, depth + 32]);
        let useful = context.useful_tasks(work / 4);
        if useful > 1 && rows.count() > 1 {
            rows = rows.with_count(rows.count().next_multiple_of(threads));
        }
        let across = self.count * rows.count();
        let mut pieces = useful.min(2 * threads).div_ceil(across);
        while useful > 1
            && across * pieces < 8 * threads
            && !(across * pieces).is_multiple_of(threads)
        {
            pieces += 1;
        }
        let unit = self.method.tile[1] * isa.lanes();
        let columns = Split::new(all, unit, pieces);
        let fitting = (BLOCK / depth).clamp(BLOCK_COLUMNS.0, BLOCK_COLUMNS.1);
        // With small groups, most of a block is padding that is never read and takes no cache, so
        // the block can be wider.
        let padding = if shape.groups > 1 { shape.group_columns(isa) / shape.columns } else { 1 };
        let fitting = context.candidate.block.of(fitting * padding);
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

/// Columns that a task's rows pass over together.
struct Block<'a> {
    right: Quads,
    /// Its columns among the padded ones, and in the result.
    padded: Range<usize>,
    columns: Range<usize>,
    /// What the sums of the padded columns start from.
    starts: &'a [i32],
    /// The weights' zero points, or none if all are 0.
    q: &'a [i32],
}

/// Some columns of one group in a block, or if they are narrow those of several.
struct Part {
    groups: Range<usize>,
    /// Where they start among the block's padded columns, and among its real ones.
    start: [usize; 2],
    /// How many each group has.
    columns: usize,
}

/// Rows whose sums are delivered together.
struct Band<'a> {
    table: Table,
    /// The zero point of each.
    p: &'a [i32],
    sums: *mut i32,
}

impl<O: Operands> Job<'_, O> {
    /// The most columns of the result in a block, with room for the padding of its last vector.
    fn staging_width(&self) -> usize {
        let shape = self.products.shape;
        let groups = self.width.div_ceil(shape.group_columns(self.isa)) + 1;
        let packed = (groups * shape.columns + self.isa.lanes()).next_multiple_of(LINE);
        if shape.groups == 1 { self.width } else { packed.min(self.width) }
    }

    /// The rows that are delivered together.
    fn band(&self) -> usize {
        (DELIVERY / self.staging_width()).max(1).next_multiple_of(self.products.method.tile[0])
    }

    /// The words of scratch for the table, the left rows, the right block, the sums, what they start
    /// from, Q, P, and Σ(a - p).
    fn scratch(&self) -> [usize; 8] {
        let (Products { operands, shape, packed, .. }, rows) =
            (&self.products, self.rows.longest());
        let right = if packed.is_some() { 0 } else { Quads::bytes(shape.words(), self.width) / 4 };
        let table = volume([rows, shape.segments(), size_of::<usize>() / 4]);
        let (left, sums) = (volume([rows, operands.scratch()]), self.band() * self.staging_width());
        [table, left, right, sums, self.width, self.width, rows, rows]
            .map(|words| words.saturating_add(LINE - 1) / LINE * LINE)
    }

    /// The column of the result that a padded one is, or is followed by.
    #[inline(always)]
    fn real(&self, padded: usize) -> usize {
        let (real, all) =
            (self.products.shape.columns, self.products.shape.group_columns(self.isa));
        padded / all * real + real.min(padded % all)
    }

    /// A block's parts, each with at most `most` groups.
    #[inline(always)]
    fn parts(&self, block: &Block, most: usize) -> impl Iterator<Item = Part> {
        let all = self.products.shape.group_columns(self.isa);
        let Range { start, end } = block.padded;
        chunks(start / all..end.div_ceil(all), most).map(move |groups| {
            let [first, last] = [start.max(groups.start * all), end.min((groups.start + 1) * all)];
            let columns = self.real(last) - self.real(first);
            Part { groups, start: [first - start, self.real(first) - block.columns.start], columns }
        })
    }

    #[inline(always)]
    unsafe fn run(&self, task: usize, scratch: *mut u32) {
        let Products { operands, shape, method, epilogue, .. } = self.products;
        let (down, across) = (self.rows.count(), self.columns.count());
        let (product, rows) = (task / (down * across), self.rows.piece(task / across % down));
        let [addresses, left, right, sums, starts, q, p, totals] = parts(scratch, self.scratch());
        let (joined, stride) = (operands.joined(), rows.len());
        let (segments, words) = (shape.segments() / joined, shape.segment_words() * joined);
        let table = Table { addresses: addresses.cast(), stride, segments, words, offset: 0 };
        let ([p_from, q_from], has_terms) = (operands.zeros(product), shape.terms() > 0);
        // Each strip fetches its share of the next block, which follows in memory.
        let step = (4 * self.isa.lanes()).div_ceil(rows.len().div_ceil(method.tile[0]));
        // SAFETY: the task lies within the operands, and each array within its part of the scratch.
        unsafe {
            let array = |start: *mut u32, len| slice::from_raw_parts_mut(start.cast::<i32>(), len);
            operands.locate(product, rows.clone(), table, left);
            let zero =
                |row| if has_terms { p_from.get(row, 0, method.form.is_signed()) } else { 0 };
            // A zero point that all rows share goes into the sums before they start.
            let (is_shared, p) = (p_from.strides[0] == 0, array(p, rows.len()));
            match is_shared {
                true => p.fill(zero(0)),
                false => p.iter_mut().zip(rows.clone()).for_each(|(p, row)| *p = zero(row)),
            }
            let (totals, mut has_totals) = (array(totals, rows.len()), false);
            for padded in chunks(self.columns.piece(task % across), self.width) {
                let columns = self.real(padded.start)..self.real(padded.end);
                let right = self.weights(product, padded.start, columns.clone(), right.cast());
                let column_sums = slice::from_raw_parts(right.column_sums, padded.len());
                let (starts, q) = (array(starts, padded.len()), array(q, columns.len()));
                starts.fill(0);
                subtract(starts, if is_shared { p[0] } else { 0 }, column_sums);
                let is_symmetric = !has_terms || zero_points(q_from, columns.start, q);
                let mut ahead = (right.skip(padded.len()).data, step);
                let block =
                    Block { right, padded, columns, starts, q: if is_symmetric { &[] } else { q } };
                for own in chunks(0..rows.len(), self.band()) {
                    let band = Band {
                        table: table.skip(own.start),
                        p: &p[own.clone()],
                        sums: sums.cast(),
                    };
                    self.multiply(&block, &band, &mut ahead);
                    if !is_shared || !is_symmetric {
                        self.centre(
                            &block,
                            &band,
                            is_shared,
                            (&mut totals[own.clone()], has_totals),
                        );
                    }
                    let (row, column) = (rows.start + own.start, block.columns.start);
                    let staging = View::rows(sums.cast(), self.staging_width());
                    epilogue.deliver(
                        Position { batch: product, row, column },
                        staging,
                        [own.len(), block.columns.len()],
                    );
                }
                has_totals |= !is_symmetric && shape.groups == 1;
            }
        }
    }

    /// The terms of a band's rows in one group.
    #[inline(always)]
    fn group(&self, band: &Band, group: usize) -> Table {
        Table { offset: group * band.table.words * self.products.method.form.words(), ..band.table }
    }

    /// Sums the products of the codes as they are.
    #[inline(always)]
    unsafe fn multiply(&self, block: &Block, band: &Band, ahead: &mut (*const u8, usize)) {
        let (Products { shape, method, .. }, stride) = (&self.products, self.staging_width());
        let strips = Split::new(band.p.len(), 1, band.p.len().div_ceil(method.tile[0]));
        let together = if shape.columns <= self.isa.lanes() { shape.groups } else { 1 };
        for Part { groups, start, columns } in self.parts(block, together) {
            let vectors = groups.len() * columns.div_ceil(self.isa.lanes());
            for rows in strips.pieces() {
                // SAFETY: the caller passes a block and a band of one task.
                unsafe {
                    (method.multiply)(&Strip {
                        left: self.group(band, groups.start).skip(rows.start),
                        rows: rows.len(),
                        right: block.right.skip(start[0]),
                        columns,
                        groups: groups.len(),
                        starts: block.starts.as_ptr().add(start[0]),
                        out: band.sums.add(rows.start * stride + start[1]),
                        out_stride: stride,
                        ahead: *ahead,
                    });
                }
                ahead.0 = ahead.0.wrapping_add(ahead.1 * shape.words() * vectors);
            }
        }
    }

    /// Brings in the zero points that the sums did not start from. `totals` is for each row's
    /// Σ(a - p), and says whether it holds those already.
    #[inline(always)]
    unsafe fn centre(
        &self,
        block: &Block,
        band: &Band,
        has_p: bool,
        (totals, has_totals): (&mut [i32], bool),
    ) {
        let (Products { shape, method, .. }, stride) = (&self.products, self.staging_width());
        for Part { groups, start, columns } in self.parts(block, 1) {
            for (row, (&p, total)) in band.p.iter().zip(&mut *totals).enumerate() {
                // SAFETY: the caller passes a block and a band of one task.
                unsafe {
                    let sums =
                        slice::from_raw_parts_mut(band.sums.add(row * stride + start[1]), columns);
                    if !has_p {
                        subtract(
                            sums,
                            p,
                            slice::from_raw_parts(block.right.column_sums.add(start[0]), columns),
                        );
                    }
                    if block.q.is_empty() {
                        continue;
                    }
                    if !has_totals {
                        let terms = sum(method.form, self.group(band, groups.start), row);
                        *total = terms.wrapping_sub(p.wrapping_mul(shape.terms() as i32));
                    }
                    subtract(sums, *total, &block.q[start[1]..]);
                }
            }
        }
    }

    /// A block of the right operand, which goes to `scratch` unless it is packed already.
    unsafe fn weights(
        &self,
        product: usize,
        first: usize,
        columns: Range<usize>,
        scratch: *mut u8,
    ) -> Quads {
        let Products { operands, shape, packed, .. } = self.products;
        let quads = match packed {
            Some(packed) => packed.skip(first),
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
unsafe fn sum(form: Form, table: Table, row: usize) -> i32 {
    // SAFETY: the caller passes a row.
    let segment = |at| unsafe { form.sum(table.terms(row, at), table.words * form.words()) };
    (0..table.segments).map(segment).fold(0, i32::wrapping_add)
}
