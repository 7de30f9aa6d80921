//! Comparing an instruction set with the portable one before it is used.
//!
//! The kernels are generic, and tested at every width. What not every machine can test is the layer
//! beneath them, so this runs each operation of that layer on values for which it is exact.

use std::array;
use std::ffi::c_void;
use std::sync::Arc;

use half::f16;

use super::{Isa, MAX_LANES, Vector, vectorised};
use crate::view::{View, copy};
use crate::{
    Context, Error, IntegerMatmul, Integers, PackPlan, Pool, Sink, Tile, Weights, integer_matmul,
};

type Row = [f32; MAX_LANES];

/// The rows, columns and depth of the integer products: more than a tile in each direction.
const SIZE: [usize; 3] = [5, 2 * MAX_LANES + 1, 9];

/// Whether `isa` gives the portable results.
pub(super) fn agrees(isa: Isa) -> bool {
    let [floats, portable] = [isa, Isa::PORTABLE].map(floats);
    let same = |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    // Small weights and large ones may take different instructions.
    let same_integers = |mask| integers(isa, mask).ok() == integers(Isa::PORTABLE, mask).ok();
    floats.as_flattened().iter().zip(portable.as_flattened()).all(same)
        && [0x1f, 0x3f, 0xff].into_iter().all(same_integers)
}

fn floats(isa: Isa) -> Vec<Row> {
    let square: [Row; MAX_LANES] =
        array::from_fn(|i| array::from_fn(|j| ((i * MAX_LANES + j) * 37 % 256) as f32 - 100.5));
    let mut rows = vec![[0.0; MAX_LANES]; 2 * MAX_LANES];
    let (from, to) = (View::rows(square.as_ptr().cast(), MAX_LANES), rows.as_mut_ptr());
    // SAFETY: the copies stay within the square and the rows.
    unsafe {
        copy(isa, from.transposed(), View::rows(to.cast(), MAX_LANES), [MAX_LANES; 2]);
        for count in 0..MAX_LANES {
            copy(isa, from, View::rows(to.add(MAX_LANES + count).cast(), 0), [1, count]);
        }
        rows.extend(vectorised!(isa, V => operations::<V>(&square)));
    }
    rows
}

/// Each operation on vectors, over a whole row.
#[inline(always)]
unsafe fn operations<V: Vector>(square: &[Row; MAX_LANES]) -> [Row; 17] {
    let (mut results, mut total) = ([[0.0; MAX_LANES]; 17], 0.0);
    let with_nan: Row = array::from_fn(|i| if i % 3 == 0 { f32::NAN } else { square[2][i] });
    let patterns: Row = array::from_fn(|i| f32::from_bits(0x9e37_79b9u32.wrapping_mul(i as u32)));
    let halves = square[0].map(f16::from_f32);
    let doubles: [f64; MAX_LANES] = array::from_fn(|i| square[3][i].into());
    let picks: [i32; MAX_LANES] =
        array::from_fn(|i| if i % 5 == 0 { -1 } else { ((i % V::LANES) ^ 3) as i32 });
    for at in (0..MAX_LANES).step_by(V::LANES) {
        // SAFETY: every row has a vector at `at`.
        unsafe {
            let (a, b) = (V::load(square[0][at..].as_ptr()), V::load(square[1][at..].as_ptr()));
            let (nan, bits) = (V::load(with_nan[at..].as_ptr()), V::load(patterns[at..].as_ptr()));
            let [low, high] = bits.widen_bf16();
            let wide = V::load(doubles[at / 2..].as_ptr().cast());
            let values = [
                a + b,
                a - b,
                a * b,
                a / b,
                a.scale_add(3.0, b),
                nan.at_least(a),
                a.at_least(nan),
                nan.at_most(a),
                a.at_most(nan),
                bits.fraction_to_exponent(),
                low,
                high,
                bits.high_halves().masked_integers(0xf0f0),
                V::load_f16(halves[at..].as_ptr()),
                wide.mul_add_doubles(V::splat_double(1_234_567.0), wide),
                a.pick(V::load(picks[at..].as_ptr().cast()), b),
            ];
            for (value, row) in values.into_iter().zip(&mut results) {
                value.store(row[at..].as_mut_ptr());
            }
            total += a.sum() + V::load_partial(square[0].as_ptr(), 3).sum() * V::LANES as f32;
        }
    }
    results[16][0] = total;
    results
}

/// A product with weights that have only the bits of `mask`.
fn integers(isa: Isa, mask: u8) -> Result<Vec<i32>, Error> {
    unsafe extern "C" fn keep(sums: *const c_void, tile: *const Tile) {
        // SAFETY: `integers` passes room for the whole result, and the routine a tile of it.
        unsafe {
            let Tile { data, stride, row, rows, column, columns, .. } = *tile;
            for i in 0..rows {
                let to = sums.cast::<f32>().offset(((row + i) * SIZE[1] as i64 + column) as isize);
                to.cast_mut().copy_from(data.offset((i * stride) as isize), columns as usize);
            }
        }
    }
    #[derive(Clone)]
    #[repr(align(64))]
    struct Line {
        _bytes: [u8; 64],
    }

    let [m, n, k] = SIZE;
    let bytes: Vec<u8> = (0..k * n).map(|index| (index * 149 + index * index / 7) as u8).collect();
    let weights: Vec<u8> = bytes.iter().map(|byte| byte & mask).collect();
    let strides = [n as isize, 1];
    let a = Integers { data: bytes.as_ptr(), strides: &strides, signed: false };
    let (mut sums, mut context) = (vec![0; m * n], Context::new(Arc::new(Pool::new(1)?), isa));
    // SAFETY: every operand lies within `bytes` or `weights`, and the buffers have their sizes.
    unsafe {
        let plan = PackPlan::integers(isa, [k, n], weights.as_ptr(), strides, true)?;
        let mut lines = vec![Line { _bytes: [0; 64] }; plan.bytes() / 64];
        let packed = lines.as_mut_ptr().cast::<u8>();
        (0..plan.parts()).for_each(|part| plan.fill(part, packed));
        let (b, zeros) = (Weights::Packed(packed), [a, Integers { signed: true, ..a }]);
        let sink = Sink::Call { function: keep, context: sums.as_mut_ptr().cast_const().cast() };
        integer_matmul(&mut context, &IntegerMatmul { batch: &[], m, n, k, a, b, zeros }, sink)?;
    }
    Ok(sums)
}
