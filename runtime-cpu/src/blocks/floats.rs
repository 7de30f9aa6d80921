//! Products that decode their weights to f32: in registers for a few rows, and otherwise a cached
//! block at a time.

use std::ops::Range;

use super::{AHEAD, Coded, place};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::format::Format;
use crate::matmul::driver::{Left, Products, Right};
use crate::panels::Panels;
use crate::simd::{Vector, prefetch, vectorised};
use crate::split::{Split, volume};
use crate::strip::Finish;
use crate::view::View;
use crate::{Context, Epilogue, Error, Isa};

/// For up to this many rows, decoding each weight once per row costs less than storing it.
const FEW_ROWS: usize = 3;
/// The most columns in a task of few rows.
const WIDEST: usize = 1024;

/// Calls a method of [`Coded`] for a vector type and the number of codes in a word.
macro_rules! dispatch {
    ($isa:expr, $coded:ident.$method:ident $arguments:tt) => {
        match $coded.per_word() {
            16 => vectorised!($isa, V => $coded.$method::<V, 16> $arguments),
            8 => vectorised!($isa, V => $coded.$method::<V, 8> $arguments),
            _ => vectorised!($isa, V => $coded.$method::<V, 4> $arguments),
        }
    };
}

/// Computes and delivers a product of `[m, n]`.
///
/// # Safety
/// The operands and the epilogue are valid for that size.
pub(super) unsafe fn multiply(
    context: &mut Context,
    a: View,
    coded: &Coded,
    [m, n]: [usize; 2],
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let (isa, k) = (context.isa(), coded.depth());
    if m > FEW_ROWS {
        let products = Products {
            count: 1,
            m,
            n,
            k,
            format: Format::F32,
            left: Left::Strided(&|_| a),
            right: Right::Coded(coded),
            origin: &|_| Position { batch: 0, row: 0, column: 0 },
            result_rows: m,
            epilogue: *epilogue,
        };
        // SAFETY: the caller's promise.
        return unsafe { products.run(context) };
    }
    let threads = context.pool().threads();
    let useful = context.useful_tasks(volume([2, m, n, k]));
    let count = useful.max(n.div_ceil(WIDEST));
    let count = if useful > 1 { count.next_multiple_of(threads) } else { count };
    let columns = Split::new(n, isa.panel(), count);
    let shared = Unchecked((coded, a, epilogue));
    context.run_items(columns.count(), useful, m * columns.longest(), &|task, scratch| {
        let ((coded, a, epilogue), part) = (shared.get(), columns.piece(task));
        let at = Position { batch: 0, row: 0, column: part.start };
        let staging = View::rows(scratch, columns.longest());
        let (finish, size) = (epilogue.finish(at, staging), [m, part.len()]);
        // SAFETY: the caller's promise; tasks cover disjoint columns of the result.
        unsafe {
            dispatch!(isa, coded.few_rows(*a, m, part, &finish));
            epilogue.deliver(at, staging, size);
        }
    })
}

/// The `N` codes in a vector of words, each plus `shift`.
#[inline(always)]
fn steps<V: Vector, const N: usize>(words: V, shift: V) -> [V; N] {
    let (halves, mut steps, bits) = ([words, words.high_halves()], [shift; N], 32 / N);
    for (index, step) in steps.iter_mut().enumerate() {
        // The code is masked where it lies and not shifted down, which would take an instruction.
        // The multiply-add that is needed anyway scales it down.
        let (half, unit) = (place(index, bits) / 16, 1u16 << (place(index, bits) % 16));
        let placed = halves[half].masked_integers(((1 << bits) - 1) * unit);
        *step = placed.scale_add(1.0 / f32::from(unit), shift);
    }
    steps
}

impl Coded {
    /// The negated zero points of a block, for the vector that starts at `column`.
    #[inline(always)]
    unsafe fn shift<V: Vector>(&self, block: usize, column: usize) -> V {
        // SAFETY: the caller passes an element of the panels.
        unsafe {
            match self.zeros {
                Some(zeros) => V::splat(0.0) - zeros.load(block, column),
                None => V::splat(-f32::from(self.spec.middle())),
            }
        }
    }

    /// Writes part of the weights as floats. It starts at a word, and at a panel.
    ///
    /// # Safety
    /// The part lies within the weights, and `to` has room for it in whole panels.
    pub unsafe fn decode(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, to: Panels) {
        let words = rows.start / self.per_word()..rows.end / self.per_word();
        // SAFETY: the caller's promise.
        unsafe { dispatch!(isa, self.decode_with(words, columns, to)) }
    }

    #[inline(always)]
    unsafe fn decode_with<V: Vector, const N: usize>(
        &self,
        words: Range<usize>,
        columns: Range<usize>,
        to: Panels,
    ) {
        let per_block = self.spec.block / N;
        for column in columns.clone().step_by(V::LANES) {
            let from = self.codes.vector(column, V::LANES);
            let mut to = to.vector(column - columns.start, V::LANES).cast_mut();
            for block in words.start / per_block..words.end.div_ceil(per_block) {
                let first = block * per_block;
                // SAFETY: the caller's promise; packed panels are padded to whole vectors.
                unsafe {
                    let (shift, scale) =
                        (self.shift(block, column), self.scales.load(block, column));
                    for word in first.max(words.start)..words.end.min(first + per_block) {
                        let codes = from.add(word * 2 * V::LANES);
                        prefetch(codes.wrapping_offset(self.codes.panel_stride));
                        for step in steps::<V, N>(V::load(codes), shift) {
                            (step * scale).store(to);
                            to = to.add(2 * V::LANES);
                        }
                    }
                }
            }
        }
    }

    /// Computes and finishes some columns of a few rows, a panel and a row at a time.
    #[inline(always)]
    unsafe fn few_rows<V: Vector, const N: usize>(
        &self,
        a: View,
        rows: usize,
        columns: Range<usize>,
        finish: &Finish,
    ) {
        for column in columns.clone().step_by(2 * V::LANES) {
            for row in 0..rows {
                // SAFETY: the caller passes rows and columns of the product.
                unsafe {
                    let sums = self.sums::<V, N>(a.skip(row, 0), column);
                    for (start, sum) in (column..columns.end).step_by(V::LANES).zip(sums) {
                        finish.down(row).apply([[sum]], start - columns.start, columns.end - start);
                    }
                }
            }
        }
    }

    /// The product of one row and the panel that starts at `column`.
    #[inline(always)]
    unsafe fn sums<V: Vector, const N: usize>(&self, row: View, column: usize) -> [V; 2] {
        let (mut codes, mut left) = (self.codes.vector(column, V::LANES), row);
        // SAFETY: the loops visit each term of the sums once.
        unsafe {
            let mut totals = [V::splat(0.0); 2];
            for block in 0..self.blocks {
                let shifts: [V; 2] =
                    [self.shift(block, column), self.shift(block, column + V::LANES)];
                // Two sums for each vector hide the latency of adding.
                let mut sums = [[V::splat(0.0); 2]; 2];
                for _ in 0..self.spec.block / N {
                    for (half, sums) in sums.iter_mut().enumerate() {
                        let words = codes.add(half * V::LANES);
                        prefetch(words.wrapping_add(AHEAD));
                        let steps = steps::<V, N>(V::load(words), shifts[half]);
                        for (index, step) in steps.into_iter().enumerate() {
                            let factor = left.at(0, index).read_unaligned();
                            sums[index % 2] = step.scale_add(factor, sums[index % 2]);
                        }
                    }
                    (codes, left) = (codes.add(2 * V::LANES), left.skip(0, N));
                }
                for (half, [even, odd]) in sums.into_iter().enumerate() {
                    let scale = self.scales.load(block, column + half * V::LANES);
                    totals[half] = (even + odd).mul_add(scale, totals[half]);
                }
            }
            totals
        }
    }
}
