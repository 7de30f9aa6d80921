//! Choosing the scales and the codes of a matrix.

use half::f16;
use rayon::prelude::*;
use tenfuse_ir::{DType, Result, Tensor};

use super::matrix::{BAND, Matrix};

/// How many scales are tried for each block. They are the lanes of the search's vectors.
const TRIALS: usize = 16;
/// A scale in f16 counts as coarse if rounding moves it by more than this share of itself.
const COARSE: f32 = 1.0 / 128.0;
/// Scales are kept in f32 if more than one in this many would be coarse in f16.
const RARE: usize = 16;

/// How a matrix is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    /// As in [`tenfuse_ir::graph::BlockMatrix`], without zero points.
    Blocks { bits: usize, block: usize },
    /// As i8 that fit in 7 or 8 bits, with a positive f32 scale for each row.
    Channels { bits: usize },
}

impl Format {
    pub fn bits(self) -> usize {
        let (Self::Blocks { bits, .. } | Self::Channels { bits }) = self;
        bits
    }
}

/// A quantised matrix. Both tensors have its rows.
pub(super) struct Stored {
    pub codes: Tensor,
    pub scales: Tensor,
}

/// The whole numbers that a weight over its scale is rounded to.
struct Grid {
    low: f32,
    high: f32,
    /// Where each trial puts the weight of largest magnitude.
    reaches: [f32; TRIALS],
}

impl Grid {
    fn of(format: Format) -> Self {
        let spread = |reach: fn(f32) -> f32| std::array::from_fn(|trial| reach(trial as f32));
        match format {
            Format::Channels { bits: 7 } => {
                Self { low: -64.0, high: 63.0, reaches: spread(|i| 67.0 - i / 3.0) }
            }
            Format::Channels { .. } => {
                Self { low: -127.0, high: 127.0, reaches: spread(|i| 129.0 - i / 2.0) }
            }
            // The negative end has one more code, so most trials put the extreme there.
            Format::Blocks { bits: 4, .. } => {
                let reaches = spread(|i| if i < 12.0 { 0.2 * i - 9.2 } else { 0.3 * i + 3.1 });
                Self { low: -8.0, high: 7.0, reaches }
            }
            Format::Blocks { .. } => {
                Self { low: -128.0, high: 127.0, reaches: spread(|i| i / 2.0 - 128.0) }
            }
        }
    }

    /// The nearest point. Comparisons and a sum, unlike `clamp` and `round`, become vector
    /// instructions on every processor.
    #[inline]
    fn nearest(&self, x: f32) -> f32 {
        const NO_FRACTION: f32 = (3 << 22) as f32;
        let raised = if x > self.low { x } else { self.low };
        (if raised < self.high { raised } else { self.high }) + NO_FRACTION - NO_FRACTION
    }

    /// The scale, of those tried, that leaves the least squared error. Each trial rounds the weights
    /// and then fits its scale to those codes by least squares.
    fn best_scale(&self, weights: &[f32]) -> f32 {
        let larger = |most: f32, &x: &f32| if x.abs() > most.abs() { x } else { most };
        let extreme = weights.iter().fold(0.0, larger);
        if extreme == 0.0 {
            return 0.0;
        }
        // The sums are of the *misses*, the differences between exact and rounded codes. At 8 bits,
        // sums of the weights themselves would lose the error to cancellation.
        let [mut misses, mut mixed, mut codes] = [[0.0f32; TRIALS]; 3];
        for &weight in weights {
            let unit = weight / extreme;
            for trial in 0..TRIALS {
                let exact = unit * self.reaches[trial];
                let code = self.nearest(exact);
                let miss = exact - code;
                misses[trial] += miss * miss;
                mixed[trial] += miss * code;
                codes[trial] += code * code;
            }
        }
        let (mut least, mut best) = (f32::INFINITY, 0.0);
        for (trial, reach) in self.reaches.into_iter().enumerate() {
            let stretch = mixed[trial] / codes[trial];
            let error = (misses[trial] - stretch * mixed[trial]) / (reach * reach);
            if error < least {
                (least, best) = (error, (1.0 + stretch) / reach);
            }
        }
        best * extreme
    }

    fn code(&self, weight: f32, scale: f32) -> i8 {
        if scale == 0.0 { 0 } else { self.nearest(weight / scale) as i8 }
    }

    /// Makes a row's rounding errors sum to about zero, by rounding the weights that were nearest
    /// to a tie the other way. Whatever the inputs have in common, such as the mean that a ReLU
    /// gives them, then adds no error to the product.
    fn balance(&self, weights: &[f32], scale: f32, codes: &mut [u8]) {
        let code = |at: usize| f32::from(codes[at].cast_signed());
        let misses: Vec<f32> = (0..codes.len()).map(|at| weights[at] / scale - code(at)).collect();
        let total = misses.iter().sum::<f32>().round();
        let step = total.signum();
        let can_move = |&at: &usize| {
            misses[at] * step > 0.0 && (self.low..=self.high).contains(&(code(at) + step))
        };
        let mut moved: Vec<usize> = (0..codes.len()).filter(can_move).collect();
        let count = total.abs() as usize;
        if count < moved.len() {
            moved.select_nth_unstable_by(count, |&a, &b| {
                misses[b].abs().total_cmp(&misses[a].abs())
            });
        }
        for &at in moved.iter().take(count) {
            codes[at] = codes[at].wrapping_add_signed(step as i8);
        }
    }
}

pub(super) fn encode(
    matrix: &Matrix,
    format: Format,
    advance: &(dyn Fn(usize) -> Result<()> + Sync),
) -> Result<Stored> {
    let grid = Grid::of(format);
    let (bits, block) = match format {
        Format::Blocks { bits, block } => (bits, block),
        Format::Channels { .. } => (8, matrix.depth),
    };
    let width = matrix.depth.next_multiple_of(block);
    let (blocks, bytes) = (width / block, width * bits / 8);

    let mut scales = vec![0.0; matrix.rows * blocks];
    scales.par_chunks_mut(BAND * blocks).enumerate().try_for_each(|(band, scales)| {
        let weights = matrix.read(matrix.band(band), width);
        for (scale, weights) in scales.iter_mut().zip(weights.chunks_exact(block)) {
            *scale = grid.best_scale(weights);
        }
        advance(matrix.band(band).len() * matrix.depth)
    })?;
    let (dtype, scales) = if matches!(format, Format::Channels { .. }) {
        // A row of zeros has codes of zero, so any scale serves.
        scales.iter_mut().for_each(|x| *x = if *x == 0.0 { 1.0 } else { x.abs() });
        (DType::I8, Tensor::new(&[matrix.rows, 1], scales)?)
    } else {
        let held = if suit_f16(&scales, blocks) { DType::F16 } else { DType::F32 };
        (DType::U8, Tensor::new(&[matrix.rows, blocks], scales)?.cast(held)?)
    };

    // The codes are chosen for the scales as they are stored.
    let rounded = scales.cast(DType::F32)?;
    let rounded = rounded.values::<f32>()?;
    let middle = if dtype == DType::U8 { 1 << (bits - 1) } else { 0u8 };
    let codes = Tensor::from_fill(dtype, &[matrix.rows, bytes], |codes| {
        let bands = codes.par_chunks_mut(BAND * bytes).zip(rounded.par_chunks(BAND * blocks));
        bands.enumerate().for_each(|(band, (codes, scales))| {
            let weights = matrix.read(matrix.band(band), width);
            let each = codes.chunks_exact_mut(block * bits / 8).zip(weights.chunks_exact(block));
            for ((codes, weights), &scale) in each.zip(scales) {
                let code = |weight: f32| middle.wrapping_add_signed(grid.code(weight, scale));
                if bits == 4 {
                    let pairs = codes.iter_mut().zip(weights.as_chunks().0);
                    pairs.for_each(|(byte, &[low, high])| *byte = code(low) | code(high) << 4);
                } else {
                    codes.iter_mut().zip(weights).for_each(|(byte, &x)| *byte = code(x));
                }
                if dtype == DType::I8 {
                    grid.balance(weights, scale, codes);
                }
            }
        });
        Ok(())
    })?;
    matrix.tensor.release_pages();
    Ok(Stored { codes, scales })
}

/// Whether f16 has the range for these scales. A few blocks of nearly dead weights do not count,
/// unless they are all that a row has.
fn suit_f16(scales: &[f32], blocks: usize) -> bool {
    let is_coarse = |&&x: &&f32| (f16::from_f32(x).to_f32() - x).abs() > COARSE * x.abs();
    let largest = |scales: &[f32]| scales.iter().fold(0.0, |most, x| x.abs().max(most));
    largest(scales) <= f16::MAX.to_f32()
        && scales.iter().filter(is_coarse).count() <= scales.len() / RARE
        && !scales.chunks_exact(blocks).any(|row| is_coarse(&&largest(row)))
}
