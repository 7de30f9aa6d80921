//! The types that packed weights are stored in.

use half::f16;
use half::slice::HalfFloatSliceExt;
use tenfuse_ir::DType;

use crate::Tensor4;
use crate::simd::Vector;
use crate::split::chunks;

/// How a row of a panel, two vectors wide, lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Format {
    F32,
    /// One vector of words, with the first vector of columns in their low halves and the second in
    /// their high halves.
    Bf16,
    /// The columns in order.
    F16,
    /// Doubles in order, each of which counts as two columns.
    F64,
}

/// The weights that are examined between two chances to stop.
const RUN: usize = 1024;

impl Format {
    pub const ALL: [Self; 4] = [Self::F32, Self::Bf16, Self::F16, Self::F64];

    /// The words in an element of the other operand and of the result.
    #[inline(always)]
    pub fn element_words(self) -> usize {
        if self == Self::F64 { 2 } else { 1 }
    }

    /// The words that hold `columns` weights.
    pub fn words(self, columns: usize) -> usize {
        if matches!(self, Self::F32 | Self::F64) { columns } else { columns / 2 }
    }

    /// Reads vector `half`, 0 or 1, of a row.
    ///
    /// # Safety
    /// `row` is a whole row in this format.
    #[inline(always)]
    pub unsafe fn load<V: Vector>(self, row: *const f32, half: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 | Self::F64 => V::load(row.add(half * V::LANES)),
                Self::Bf16 => {
                    let [low, high] = V::load(row).widen_bf16();
                    if half == 0 { low } else { high }
                }
                Self::F16 => V::load_f16(row.cast::<f16>().add(half * V::LANES)),
            }
        }
    }

    /// Writes rows of one panel, whose weights are exact in this format.
    ///
    /// # Safety
    /// `to` is aligned, and has room for the rows.
    pub unsafe fn store(self, rows: &[f32], lanes: usize, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 | Self::F64 => to.copy_from_nonoverlapping(rows.as_ptr(), rows.len()),
                Self::Bf16 => {
                    let words = std::slice::from_raw_parts_mut(to.cast(), rows.len() / 2);
                    interleave_bf16(rows, lanes, words);
                }
                Self::F16 => std::slice::from_raw_parts_mut(to.cast::<f16>(), rows.len())
                    .convert_from_f32_slice(rows),
            }
        }
    }

    /// The narrowest format that holds every weight exactly. The search stops at the first weight
    /// that does not fit, so it reads all the weights only if they do turn out to be narrow.
    ///
    /// # Safety
    /// `source` is valid for these sizes.
    pub unsafe fn narrowest(source: Tensor4, sizes: [usize; 4]) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            if all(source, sizes, |x| DType::BF16.is_exact_half_for(x)) {
                Self::Bf16
            } else if all(source, sizes, |x| DType::F16.is_exact_half_for(x)) {
                Self::F16
            } else {
                Self::F32
            }
        }
    }
}

fn interleave_bf16(rows: &[f32], lanes: usize, words: &mut [u32]) {
    for (words, row) in words.chunks_exact_mut(lanes).zip(rows.chunks_exact(2 * lanes)) {
        let (low, high) = (row[..lanes].as_chunks::<4>().0, row[lanes..].as_chunks::<4>().0);
        for ((words, low), high) in words.as_chunks_mut::<4>().0.iter_mut().zip(low).zip(high) {
            *words =
                std::array::from_fn(|i| low[i].to_bits() >> 16 | high[i].to_bits() & 0xffff_0000);
        }
    }
}

/// Whether every element passes a test. They are read in the order in which they lie.
unsafe fn all(source: Tensor4, sizes: [usize; 4], test: impl Fn(f32) -> bool) -> bool {
    if sizes.contains(&0) {
        return true;
    }
    let mut axes: [_; 4] = std::array::from_fn(|axis| (source.strides[axis], sizes[axis]));
    axes.sort_by_key(|&(stride, size)| (size == 1, stride.unsigned_abs()));
    let [(step, mut length), mut outer @ ..] = axes;
    for (stride, size) in &mut outer {
        if *stride == step * length as isize {
            length *= std::mem::replace(size, 1);
        }
    }
    (0..outer.iter().map(|&(_, size)| size).product()).all(|mut line: usize| {
        let mut start = source.data;
        for (stride, size) in outer {
            start = start.wrapping_offset((line % size) as isize * stride);
            line /= size;
        }
        chunks(0..length, RUN).all(|run| {
            // SAFETY: the caller passes a valid tensor, and the offsets are those of its elements.
            let passes = |offset| test(unsafe { start.offset(offset).read_unaligned() });
            let whole =
                |step: isize| run.clone().fold(true, |all, i| all & passes(i as isize * step));
            // Passing the step as a literal lets the compiler vectorise the loop.
            if step == 1 { whole(1) } else { whole(step) }
        })
    })
}
