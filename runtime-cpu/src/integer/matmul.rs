//! Matrix products of 8-bit integers.

use std::ops::Range;
use std::slice;

use super::bytes::Bytes;
use super::pack::{self, Shape, Source};
use super::product::{Operands, Products};
use super::tile::{Form, Table};
use super::{Integers, Method, staged};
use crate::error::require;
use crate::simd::spread;
use crate::{Context, Error, Sink, Weights};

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

/// Computes a batch of integer products, and hands their i32 tiles to `sink`, which is a function.
///
/// # Safety
/// As for [`matmul()`](crate::matmul()).
pub unsafe fn integer_matmul(
    context: &mut Context,
    op: &IntegerMatmul,
    sink: Sink,
) -> Result<(), Error> {
    let (IntegerMatmul { batch, m, n, k, .. }, isa, epilogue) = (*op, context.isa(), staged(sink)?);
    let has_rank = |operand: &Integers| operand.strides.len() == batch.len() + 2;
    let b_has_rank = !matches!(&op.b, Weights::Strided(b) if !has_rank(b));
    let have_rank = b_has_rank && has_rank(&op.a) && op.zeros.iter().all(has_rank);
    require(have_rank, "an integer product needs one stride for each axis")?;
    let (count, shape): (usize, _) = (batch.iter().product(), Shape::matrix([k, n]));
    if count == 0 || m == 0 || n == 0 {
        return Ok(());
    }
    let (packed, large) = match op.b {
        Weights::Packed(buffer) => {
            // SAFETY: the caller's promise.
            unsafe { pack::open(buffer, isa, shape) }.map(|(quads, large)| (Some(quads), large))?
        }
        Weights::Strided(_) => (None, true),
    };
    let method = Method::choose(isa, large);
    let operands = &Matrices { op, form: method.form };
    // SAFETY: the caller's promise.
    unsafe { Products { operands, count, rows: m, shape, method, packed, epilogue }.run(context) }
}

struct Matrices<'a> {
    op: &'a IntegerMatmul<'a>,
    form: Form,
}

impl Matrices<'_> {
    fn matrix(&self, of: Integers, mut product: usize) -> Bytes {
        let (batch, mut data) = (self.op.batch, of.data);
        let (outer, within) = of.strides.split_at(batch.len());
        for (&size, &stride) in batch.iter().zip(outer).rev() {
            data = data.wrapping_offset((product % size) as isize * stride);
            product /= size;
        }
        Bytes { data, strides: [within[0], within[1]], signed: of.signed }
    }

    /// The words in a row of the left operand, once it is in the method's form.
    fn row_words(&self) -> usize {
        self.op.k.div_ceil(4) * self.form.words()
    }
}

impl Operands for Matrices<'_> {
    fn scratch(&self) -> usize {
        if self.op.a.is_in(self.form, self.op.k) { 0 } else { spread(self.row_words()) }
    }

    #[inline(always)]
    unsafe fn locate(&self, product: usize, rows: Range<usize>, table: Table, scratch: *mut u32) {
        let (a, stride) = (self.matrix(self.op.a, product), self.scratch());
        for (index, row) in rows.enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                table.addresses.add(index).write(match stride {
                    0 => a.at(row, 0).cast(),
                    _ => {
                        let to = slice::from_raw_parts_mut(
                            scratch.add(index * stride),
                            self.row_words(),
                        );
                        self.form.write(
                            to,
                            #[inline(always)]
                            |to| a.copy(row, self.op.k, self.form.is_signed(), to),
                        );
                        to.as_ptr()
                    }
                });
            }
        }
    }

    fn zeros(&self, product: usize) -> [Bytes; 2] {
        let [p, q] = self.op.zeros.map(|zeros| self.matrix(zeros, product));
        [p, Bytes { strides: [q.strides[1], 0], ..q }]
    }

    fn right(&self, product: usize) -> Option<Source> {
        let Weights::Strided(b) = self.op.b else { return None };
        let Bytes { data, strides, signed } = self.matrix(b, product);
        Some(Source::matrix(data, strides, signed))
    }
}
