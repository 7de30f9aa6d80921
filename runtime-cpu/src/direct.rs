//! The routines as plain loops.

use crate::operand::batch_offset;
use crate::*;

unsafe fn read(data: *const f32, indices: &[usize], strides: &[isize]) -> f32 {
    let offset = indices.iter().zip(strides).map(|(&i, &s)| i as isize * s).sum();
    // SAFETY: the caller passes indices of an element.
    unsafe { data.offset(offset).read_unaligned() }
}

fn address(of: &Matrices, batch: &[usize], [b, i, j]: [usize; 3]) -> *const f32 {
    let within = i as isize * of.row_stride + j as isize * of.column_stride;
    of.data.wrapping_offset(batch_offset(batch, of.batch_strides, b) + within)
}

unsafe fn deliver(epilogue: &Epilogue, [b, i, j]: [usize; 3], mut x: f32) {
    // SAFETY: the caller passes indices of an element of the result.
    unsafe {
        x += epilogue.bias.map_or(0.0, |bias| bias.add(j).read_unaligned());
        if let Some(r) = epilogue.residual {
            x += read(r.data, &[b, i, j], &[r.batch_stride, r.row_stride, 1]);
        }
        if let Some((low, high)) = epilogue.clamp {
            x = if x < low { low } else { x };
            x = if x > high { high } else { x };
        }
        match epilogue.sink {
            Sink::Store(to) => {
                let row = b as isize * to.batch_stride + i as isize * to.row_stride;
                to.data.offset(row).add(j).write_unaligned(x);
            }
            Sink::Call { function, context } => {
                let [batch, row, column] = [b as i64, i as i64, j as i64];
                let tile = Tile { data: &x, stride: 1, batch, row, rows: 1, column, columns: 1 };
                function(context, &tile);
            }
        }
    }
}

/// Computes a matrix product.
///
/// # Safety
/// Every element that the descriptors address must be valid.
pub unsafe fn matmul(_: &mut Context, op: &Matmul, epilogue: &Epilogue) -> Result<(), Error> {
    for at in 0..op.batch.iter().product::<usize>() * op.m * op.n {
        let [b, i, j] = [at / op.n / op.m, at / op.n % op.m, at % op.n];
        // SAFETY: all indices are in range.
        unsafe {
            let term = |p| {
                let right = match &op.b {
                    Weights::Strided(right) => address(right, op.batch, [b, p, j]),
                    Weights::Packed(data) => data.cast::<f32>().add(p * op.n + j),
                };
                address(&op.a, op.batch, [b, i, p]).read_unaligned() * right.read_unaligned()
            };
            deliver(epilogue, [b, i, j], (0..op.k).map(term).fold(0.0, |s, x| s + x));
        }
    }
    Ok(())
}

/// Computes a convolution.
///
/// # Safety
/// Every element that the descriptors address must be valid.
pub unsafe fn conv(_: &mut Context, op: &Conv, epilogue: &Epilogue) -> Result<(), Error> {
    let (f, [height, width]) = (op.filter, op.output_size);
    let ([kh, kw], depth) = (f.kernel, f.in_channels / f.groups);
    let weights = match op.weights {
        Weights::Strided(weights) => weights,
        Weights::Packed(data) => {
            let strides = [depth * kh * kw, kh * kw, kw, 1].map(|s| s as isize);
            Tensor4 { data: data.cast(), strides }
        }
    };
    for at in 0..op.images * height * width * f.out_channels {
        let (row, o) = (at / f.out_channels, at % f.out_channels);
        let mut sum = 0.0;
        for tap in 0..depth * kh * kw {
            let (c, t, p) =
                (tap / kw / kh, [tap / kw % kh, tap % kw], [row / width % height, row % width]);
            let [y, x] = [0, 1].map(|a| {
                (p[a] * f.strides[a] + t[a] * f.dilations[a]).wrapping_sub(op.pad_before[a])
            });
            if y < op.input_size[0] && x < op.input_size[1] {
                let index =
                    [row / width / height, y, x, o / (f.out_channels / f.groups) * depth + c];
                // SAFETY: all indices are in range.
                sum += unsafe {
                    read(op.input.data, &index, &op.input.strides)
                        * read(weights.data, &[o, c, t[0], t[1]], &weights.strides)
                };
            }
        }
        // SAFETY: all indices are in range.
        unsafe { deliver(epilogue, [0, row, o], sum) };
    }
    Ok(())
}

/// Computes attention.
///
/// # Safety
/// Every element that the descriptor addresses must be valid.
pub unsafe fn attention(_: &mut Context, op: &Attention) -> Result<(), Error> {
    for at in 0..op.batch.iter().product::<usize>() * op.queries {
        let (b, i) = (at / op.queries, at % op.queries);
        // SAFETY: all indices are in range.
        let get =
            |of: &Matrices, i, j| unsafe { address(of, op.batch, [b, i, j]).read_unaligned() };
        let score = |j| {
            (0..op.depth).map(|p| get(&op.q, i, p) * get(&op.k, j, p)).sum::<f32>() * op.scale
                + op.mask.map_or(0.0, |mask| get(&mask, i, j))
        };
        let top = (0..op.keys).map(score).fold(f32::NEG_INFINITY, f32::max);
        let weights: Vec<f32> = (0..op.keys).map(|j| (score(j) - top).exp()).collect();
        let total: f32 = weights.iter().sum();
        let weight =
            |j: usize| if op.zero_nan && total.is_nan() { 0.0 } else { weights[j] / total };
        for p in 0..op.value_depth {
            let sum = (0..op.keys).fold(0.0, |sum, j| sum + weight(j) * get(&op.v, j, p));
            // SAFETY: all indices are in range.
            unsafe { address(&op.out, op.batch, [b, i, p]).cast_mut().write_unaligned(sum) };
        }
    }
    Ok(())
}

/// How to rearrange constant weights for a routine.
#[derive(Debug)]
pub struct PackPlan {
    sizes: [usize; 4],
    source: Tensor4,
}

// SAFETY: the plan only reads its source, which its maker promised to keep unchanged.
unsafe impl Send for PackPlan {}
// SAFETY: as for `Send`.
unsafe impl Sync for PackPlan {}

impl PackPlan {
    /// Plans the `[k, n]` right operand of a matrix product; `strides` are those of `k` and `n`.
    ///
    /// # Safety
    /// The source must stay readable and unchanged while the plan is in use.
    pub unsafe fn matmul(
        _: Isa,
        [k, n]: [usize; 2],
        data: *const f32,
        strides: [isize; 2],
    ) -> Result<Self, Error> {
        Ok(Self {
            sizes: [1, 1, k, n],
            source: Tensor4 { data, strides: [0, 0, strides[0], strides[1]] },
        })
    }

    /// Plans the weights of a convolution, given the height and width of its result if known.
    ///
    /// # Safety
    /// The source must stay readable and unchanged while the plan is in use.
    pub unsafe fn conv(
        _: Isa,
        f: &Filter,
        source: Tensor4,
        _output_size: Option<[usize; 2]>,
    ) -> Result<Self, Error> {
        Ok(Self {
            sizes: [f.out_channels, f.in_channels / f.groups, f.kernel[0], f.kernel[1]],
            source,
        })
    }

    /// The size of the packed buffer, a multiple of 64.
    pub fn bytes(&self) -> usize {
        (self.sizes.iter().product::<usize>() * 4).max(1).next_multiple_of(64)
    }

    /// The number of parts, at least 1. They may be filled in any order, or at the same time.
    pub fn parts(&self) -> usize {
        1
    }

    /// Fills one part of the packed buffer.
    ///
    /// # Safety
    /// `buffer` is the start of the whole buffer: `bytes()` bytes, aligned to 64 and zeroed before
    /// the first part is filled.
    pub unsafe fn fill(&self, _part: usize, buffer: *mut u8) {
        let [_, b, c, d] = self.sizes;
        for at in 0..self.sizes.iter().product() {
            let index = [at / d / c / b, at / d / c % b, at / d % c, at % d];
            // SAFETY: all indices are in range.
            unsafe {
                *buffer.cast::<f32>().add(at) = read(self.source.data, &index, &self.source.strides)
            };
        }
    }
}
