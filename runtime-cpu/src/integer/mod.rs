//! Exact products of 8-bit integers.
//!
//! The tile multiplies the bytes as they are. The zero points `p` and `q` come in afterwards, as
//! `Σ(a - p)(b - q) = Σab - pΣb - qΣ(a - p)`, in arithmetic that wraps as the definition's does.

#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod pack;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;
use std::slice;

use self::pack::{Bytes, Quads};
use self::tile::{Dot, Form, Plain, ROWS, Strip};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::error::require;
use crate::simd::{Kind, LINE, spread, with_instructions};
use crate::split::{Split, chunks, useful_tasks, volume};
use crate::view::View;
use crate::{Context, Epilogue, Error, Isa, Sink, Weights};

/// The most rows in a task. Each task reads its weights from beyond the level 2 cache.
const TASK_ROWS: usize = 64;
/// The bytes of weights that the rows of a task pass over before the next are read.
const BLOCK: usize = 48 * 1024;
/// The fewest and the most columns in such a block.
const BLOCK_COLUMNS: (usize, usize) = (64, 512);
/// About how many sums go to the sink at once.
const DELIVERY: usize = 2048;

/// A batch of matrices of 8-bit integers.
#[derive(Clone, Copy, Debug)]
pub struct Integers<'a> {
    /// The element whose indices are all zero.
    pub data: *const u8,
    /// The strides of the batch axes, the rows and the columns.
    pub strides: &'a [isize],
    /// Whether they are i8 rather than u8.
    pub signed: bool,
}

impl Integers<'_> {
    fn matrix(&self, batch: &[usize], mut index: usize) -> Bytes {
        let (outer, within) = self.strides.split_at(batch.len());
        let mut data = self.data;
        for (&size, &stride) in batch.iter().zip(outer).rev() {
            (data, index) = (data.wrapping_offset((index % size) as isize * stride), index / size);
        }
        Bytes { data, strides: [within[0], within[1]], signed: self.signed }
    }
}

/// `C[batch.., m, n] = (A[batch.., m, k] - P) × (B[batch.., k, n] - Q)`, in i32.
#[derive(Clone, Copy, Debug)]
pub struct IntegerMatmul<'a> {
    /// The sizes of the batch axes, outermost first.
    pub batch: &'a [usize],
    /// The rows of A and C.
    pub m: usize,
    /// The columns of B and C.
    pub n: usize,
    /// The length of each sum.
    pub k: usize,
    /// The left operand.
    pub a: Integers<'a>,
    /// The right operand. A packed one is a single matrix that the whole batch shares.
    pub b: Weights<Integers<'a>>,
    /// P and Q, of the types of A and B. Only the first column of P and row of Q are read.
    pub zeros: [Integers<'a>; 2],
}

/// A tile, compiled for one instruction set.
#[derive(Clone, Copy)]
struct Method {
    form: Form,
    multiply: unsafe fn(&Strip),
}

/// The [`Method`] of a [`Dot`] that needs these target features.
macro_rules! method {
    ($dot:ty $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply(strip: &Strip) {
            // SAFETY: the caller's promise.
            unsafe { strip.multiply::<$dot>() }
        }
        Method { form: <$dot>::FORM, multiply }
    }};
}
use method;

impl Method {
    /// The fastest exact method, given whether any pair of weights may be large.
    fn choose(isa: Isa, large: bool) -> Self {
        match (isa.kind(), large) {
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, _) => x86::avx512::choose(isa.has_dot_products(), large),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, _) => x86::avx2::choose(isa.has_dot_products(), large),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, _) => neon::choose(isa.has_dot_products()),
            (Kind::Portable, _) => method!(Plain),
        }
    }
}

/// Computes a batch of integer products, and hands their i32 tiles to `sink`, which is a function.
///
/// # Safety
/// As for [`matmul()`](crate::matmul()).
pub unsafe fn integer_matmul(
    context: &mut Context,
    op: &IntegerMatmul,
    sink: Sink,
) -> Result<(), Error> {
    let IntegerMatmul { batch, m, n, k, .. } = *op;
    let (isa, threads, epilogue) = (context.isa(), context.pool().threads(), Epilogue::new(sink));
    require(epilogue.is_staged(), "an integer product needs a function to take its tiles")?;
    let has_rank = |operand: &Integers| operand.strides.len() == batch.len() + 2;
    let b_has_rank = !matches!(&op.b, Weights::Strided(b) if !has_rank(b));
    let have_rank = b_has_rank && has_rank(&op.a) && op.zeros.iter().all(has_rank);
    require(have_rank, "an integer product needs one stride for each axis")?;
    let count: usize = batch.iter().product();
    if count == 0 || m == 0 || n == 0 {
        return Ok(());
    }
    let (packed, large) = match op.b {
        Weights::Packed(buffer) => {
            // SAFETY: the caller's promise.
            unsafe { pack::open(buffer, isa, [k, n]) }.map(|(quads, large)| (Some(quads), large))?
        }
        Weights::Strided(_) => (None, true),
    };

    // Weights that are not packed ahead are packed again by each task that reads them.
    let rows = Split::at_most(m, ROWS, if packed.is_some() { TASK_ROWS } else { 4 * TASK_ROWS });
    let useful = useful_tasks(threads, volume([count, m.max(8), n, k.max(8)]) / 2);
    let across = count * rows.count();
    let mut pieces = useful.min(2 * threads).div_ceil(across);
    while useful > 1 && across * pieces < 8 * threads && !(across * pieces).is_multiple_of(threads)
    {
        pieces += 1;
    }
    let columns = Split::new(n, isa.panel(), pieces);
    let fitting = (BLOCK / k.max(1)).clamp(BLOCK_COLUMNS.0, BLOCK_COLUMNS.1);
    let width = Split::at_most(columns.longest(), isa.panel(), fitting).longest();
    let method = Method::choose(isa, large);
    let job = Job { op, isa, method, packed, epilogue, rows, columns, width };
    let (floats, job) = (job.scratch().iter().sum(), Unchecked(job));
    context.run_items(across * columns.count(), useful, floats, &|task, scratch| {
        // SAFETY: the caller's promise; tasks cover disjoint parts of the result.
        unsafe { with_instructions!(isa, job.get().run(task, scratch.cast())) }
    })
}

/// A product, and how it is cut up.
struct Job<'a> {
    op: &'a IntegerMatmul<'a>,
    isa: Isa,
    method: Method,
    packed: Option<Quads>,
    epilogue: Epilogue,
    rows: Split,
    columns: Split,
    /// The columns in a block; a task may have several.
    width: usize,
}

/// The zero point at one place, as a signed or an unsigned byte. A sum of no terms has none.
#[inline(always)]
unsafe fn zero_point(of: Bytes, [row, column]: [usize; 2], terms: usize, signed: bool) -> i32 {
    if terms == 0 {
        return 0;
    }
    // SAFETY: the caller passes an element.
    let byte = unsafe { *of.at(row, column) } ^ of.flip(signed);
    if signed { (byte as i8).into() } else { byte.into() }
}

impl Job<'_> {
    /// The words in a row of the left operand, once it is in the method's form.
    fn row_words(&self) -> usize {
        self.op.k.div_ceil(4) * self.method.form.words()
    }

    /// The rows that are delivered together.
    fn band(&self) -> usize {
        (DELIVERY / self.width).next_multiple_of(ROWS)
    }

    /// The words of scratch for the left rows, the right block, the sums, Q, and P with Σ(a - p).
    fn scratch(&self) -> [usize; 5] {
        let right = Quads::bytes(self.op.k.div_ceil(4), self.width) / 4;
        let rows = self.rows.longest();
        let left = volume([rows, spread(self.row_words())]);
        let right = if self.packed.is_some() { 0 } else { right };
        [left, right, self.band() * self.width, self.columns.longest(), 2 * rows]
            .map(|words| words.next_multiple_of(LINE))
    }

    #[inline(always)]
    unsafe fn run(&self, task: usize, mut scratch: *mut u32) {
        let (op, form, words) = (self.op, self.method.form, self.op.k.div_ceil(4));
        let (down, across) = (self.rows.count(), self.columns.count());
        let (product, rows) = (task / (down * across), self.rows.piece(task / across % down));
        let columns = self.columns.piece(task % across);
        let [left, right, sums, q, by_row] = self.scratch().map(|words| {
            let start = scratch;
            scratch = scratch.wrapping_add(words);
            start
        });
        let (a, stride) = (op.a.matrix(op.batch, product), spread(self.row_words()));
        let [p_from, q_from] = op.zeros.map(|zeros| zeros.matrix(op.batch, product));
        let strips = rows.len().div_ceil(ROWS);
        // SAFETY: the task lies within the operands, and each array within its part of the scratch.
        unsafe {
            let q = slice::from_raw_parts_mut(q.cast::<i32>(), columns.len());
            for (q, column) in q.iter_mut().zip(columns.clone()) {
                *q = zero_point(q_from, [0, column], op.k, true);
            }
            let is_symmetric = q.iter().all(|&q| q == 0);
            let by_row = slice::from_raw_parts_mut(by_row.cast::<[i32; 2]>(), rows.len());
            for (index, row) in rows.clone().enumerate() {
                let to = slice::from_raw_parts_mut(left.add(index * stride), self.row_words());
                form.fill(a, row, op.k, to);
                let p = zero_point(p_from, [row, 0], op.k, form == Form::Signed);
                let sum = if is_symmetric { 0 } else { form.sum(to) };
                by_row[index] = [p, sum.wrapping_sub(p.wrapping_mul(op.k as i32))];
            }
            for part in chunks(columns.clone(), self.width) {
                let q = if is_symmetric { &[] } else { &q[part.start - columns.start..] };
                let right = self.block(product, part.clone(), right.cast());
                let column_sums = slice::from_raw_parts(right.column_sums, part.len());
                // Each strip fetches its share of the next block, which follows in memory.
                let mut ahead = right.skip(part.len()).data;
                let step = (4 * self.isa.panel()).div_ceil(strips);
                for band in chunks(0..rows.len(), self.band()) {
                    let sums_of = |row| sums.cast::<i32>().add((row - band.start) * self.width);
                    for strip in chunks(band.clone(), ROWS) {
                        (self.method.multiply)(&Strip {
                            left: left.add(strip.start * stride),
                            left_stride: stride,
                            rows: strip.len(),
                            right,
                            columns: part.len(),
                            out: sums_of(strip.start),
                            out_stride: self.width,
                            ahead: (ahead, step),
                        });
                        ahead = ahead.wrapping_add(step * words * part.len() / self.isa.panel());
                    }
                    for row in band.clone() {
                        let sums = slice::from_raw_parts_mut(sums_of(row), part.len());
                        subtract(sums, by_row[row][0], column_sums);
                        subtract(sums, by_row[row][1], q);
                    }
                    let at = Position {
                        batch: product,
                        row: rows.start + band.start,
                        column: part.start,
                    };
                    let stage = View::rows(sums.cast(), self.width);
                    self.epilogue.deliver(at, stage, [band.len(), part.len()]);
                }
            }
        }
    }

    /// Some columns of the right operand, which go to `scratch` unless they are packed already.
    unsafe fn block(&self, product: usize, columns: Range<usize>, scratch: *mut u8) -> Quads {
        let quads = match self.packed {
            Some(packed) => packed.skip(columns.start),
            None => Quads::at(scratch, self.op.k.div_ceil(4), self.width),
        };
        if let Weights::Strided(b) = self.op.b {
            // SAFETY: the caller passes columns of the operand, and room for them.
            unsafe { quads.fill(self.isa, b.matrix(self.op.batch, product), self.op.k, columns) };
        }
        quads
    }
}

/// Takes `factor` times each of `terms` from the sums, as far as there are terms.
#[inline(always)]
fn subtract(sums: &mut [i32], factor: i32, terms: &[i32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = sum.wrapping_sub(factor.wrapping_mul(*term));
    }
}
