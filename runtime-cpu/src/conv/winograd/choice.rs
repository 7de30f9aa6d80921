//! When Winograd's algorithm pays. The estimates ignore the number of threads, so that the choice,
//! and with it every bit of the result, is the same for all.

use super::lines::{BATCH, Shape};
use super::points::seven::POINTS;
use super::{TAPS, TileSize};
use crate::Filter;

// Costs are in the time of one multiply-add in a matrix product.
/// Moving one value of one point through the input or the output transform.
const TRANSFORM: f64 = 10.0;
/// Reading one weight from memory. It overlaps with the arithmetic, though not completely.
const READ: f64 = 14.0;
/// Making one transformed weight.
const WEIGHT: f64 = 7.0;
/// Copying one value of a window.
const GATHER: f64 = 4.0;

/// The most terms for each tile in the method along lines: pieces of the filter times input
/// channels.
const MOST_TERMS: usize = 2048;
/// A batch has at least as many tiles as the dilation, and should stay in cache.
const MOST_DILATION: usize = 64;

/// The time of one call with a result of this size.
fn cost(filter: &Filter, tile: Option<TileSize>, images: usize, size: [usize; 2]) -> f64 {
    let (inputs, outputs) = (filter.in_channels as f64, filter.out_channels as f64);
    let [down, across] = tile.map_or(size, |tile| tile.grid(filter, size));
    let tiles = images as f64 * down as f64 * across as f64;
    let (points, making) = tile.map_or((TAPS as f64, 0.0), |tile| (tile.points() as f64, WEIGHT));
    let (work, reading) = (points * (tiles + making), TAPS as f64 * READ);
    let products = inputs * outputs * (work.max(reading) + 0.25 * work.min(reading));
    // A transform costs a whole vector, and its bookkeeping, however few the channels.
    products + tile.map_or(0.0, |_| tiles * points * (inputs + outputs + 16.0) * TRANSFORM)
}

/// Whether square tiles can compute a filter.
pub(crate) fn allows_tiles(filter: &Filter) -> bool {
    let Filter { kernel, strides, dilations, groups, in_channels, .. } = *filter;
    (kernel, strides, groups) == ([3, 3], [1, 1], 1)
        && in_channels > 0
        && dilations.iter().all(|&d| d <= MOST_DILATION)
}

/// Whether [`lines`](super::lines) can compute a filter.
pub(crate) fn allows_lines(filter: &Filter) -> bool {
    let Filter { kernel, strides, dilations, groups, in_channels, .. } = *filter;
    (strides[1], groups) == (1, 1)
        && kernel[1] > 1
        && dilations[1] <= MOST_DILATION
        && (1..=MOST_TERMS).contains(&Shape::new(filter, 1).pieces.saturating_mul(in_channels))
}

/// The tile that suits `images` results of this height and width, if any does.
pub(crate) fn choose(filter: &Filter, images: usize, size: [usize; 2]) -> Option<TileSize> {
    if !allows_tiles(filter) {
        return None;
    }
    let cost = |tile| cost(filter, tile, images, size);
    let choices = [None, Some(TileSize::Two), Some(TileSize::Four)];
    choices.into_iter().min_by(|&a, &b| cost(a).total_cmp(&cost(b))).flatten()
}

/// Whether `images` results of this height and width are best computed by [`lines`](super::lines).
pub(crate) fn suits_lines(filter: &Filter, images: usize, [height, width]: [usize; 2]) -> bool {
    if !allows_lines(filter) {
        return false;
    }
    let Shape { pieces, across, .. } = Shape::new(filter, width);
    let (inputs, outputs) = (filter.in_channels as f64, filter.out_channels as f64);
    let lines = images as f64 * height as f64;
    let (tiles, terms) = (lines * across as f64, pieces as f64 * inputs);
    let making = WEIGHT * (tiles / BATCH as f64).ceil();
    let by_point =
        terms * outputs * (tiles + making) + tiles * (terms + outputs + 16.0) * TRANSFORM;
    let plain = lines * width as f64 * filter.taps() as f64 * inputs * (outputs + GATHER);
    POINTS as f64 * by_point < plain
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests of the routines rely on these sizes to reach each tile.
    #[test]
    fn larger_results_get_larger_tiles() {
        let side = |in_channels, out_channels, size| {
            let (kernel, strides, dilations) = ([3, 3], [1, 1], [1, 1]);
            let filter =
                Filter { in_channels, out_channels, groups: 1, kernel, strides, dilations };
            choose(&filter, 1, size).map_or(1, TileSize::outputs)
        };
        assert_eq!(side(64, 64, [1, 1]), 1);
        assert_eq!([side(67, 70, [6, 6]), side(261, 70, [2, 14])], [2, 2]);
        assert_eq!(
            [side(35, 77, [40, 43]), side(50, 43, [11, 15]), side(260, 20, [36, 36])],
            [4; 3]
        );
    }

    /// The tests of the routines rely on these too.
    #[test]
    fn long_lines_of_many_channels_get_tiles() {
        let suits = |in_channels, out_channels, taps, dilation, width| {
            let (kernel, strides, dilations) = ([1, taps], [1, 1], [1, dilation]);
            let filter =
                Filter { in_channels, out_channels, groups: 1, kernel, strides, dilations };
            suits_lines(&filter, 1, [1, width])
        };
        assert!(!suits(64, 64, 3, 1, 5) && !suits(2, 64, 7, 1, 1000) && !suits(64, 64, 1, 1, 1000));
        assert!(suits(67, 70, 2, 1, 500) && suits(50, 43, 3, 1, 143) && suits(35, 33, 7, 3, 700));
        assert!(suits(131, 70, 6, 1, 97) && suits(35, 45, 4, 40, 900) && suits(27, 45, 11, 5, 417));
    }
}
