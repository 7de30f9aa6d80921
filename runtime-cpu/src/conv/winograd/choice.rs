//! When Winograd's algorithm pays. The estimates ignore the number of threads, so that the choice,
//! and with it every bit of the result, is the same for all.

use super::{TAPS, TileSize};
use crate::{Conv, Filter};

// Costs are in the time of one multiply-add in a matrix product.
/// Moving one value of one point through the input or the output transform.
const TRANSFORM: f64 = 10.0;
/// Reading one weight from memory. It overlaps with the arithmetic, though not completely.
const READ: f64 = 14.0;
/// Transforming one weight and writing it to fresh memory.
const PACK: f64 = 50.0;
/// The calls that are expected to share the cost of packing ahead.
const CALLS: f64 = 25.0;
/// The height and width assumed for a result of unknown size.
const USUAL_SIZE: [usize; 2] = [32, 32];

fn is_applicable(filter: &Filter) -> bool {
    let Filter { kernel, strides, dilations, groups, .. } = *filter;
    (kernel, strides, dilations, groups) == ([3, 3], [1, 1], [1, 1], 1)
}

/// The time of one call that bears `packing` of the cost of packing.
fn cost(
    filter: &Filter,
    tile: Option<TileSize>,
    images: usize,
    size: [usize; 2],
    packing: f64,
) -> f64 {
    let (inputs, outputs) = (filter.in_channels as f64, filter.out_channels as f64);
    let (side, points) =
        tile.map_or((1, TAPS as f64), |tile| (tile.outputs(), tile.points() as f64));
    let tiles = images as f64 * size[0].div_ceil(side) as f64 * size[1].div_ceil(side) as f64;
    let weights = points * inputs * outputs;
    let products = weights * (tiles.max(READ) + 0.25 * tiles.min(READ));
    match tile {
        // A transform costs a whole vector, and its bookkeeping, however few the channels.
        Some(_) => {
            products
                + tiles * points * (inputs + outputs + 16.0) * TRANSFORM
                + weights * PACK * packing
        }
        None => products,
    }
}

fn cheapest(filter: &Filter, images: usize, size: [usize; 2], packing: f64) -> Option<TileSize> {
    let cost = |tile| cost(filter, tile, images, size, packing);
    let tiles = TileSize::ALL
        .into_iter()
        .filter(|&tile| is_applicable(filter) && cost(Some(tile)) < cost(None));
    tiles.min_by(|&a, &b| cost(Some(a)).total_cmp(&cost(Some(b))))
}

/// The tile to pack constant weights for, if any.
pub(crate) fn choose_ahead(filter: &Filter, output_size: Option<[usize; 2]>) -> Option<TileSize> {
    cheapest(filter, 1, output_size.unwrap_or(USUAL_SIZE), 1.0 / CALLS)
}

/// The tile for weights that are packed for one call, if any.
pub(crate) fn choose_for_call(op: &Conv) -> Option<TileSize> {
    cheapest(&op.filter, op.images, op.output_size, 1.0)
}

/// Whether weights that are already transformed for `tile` beat the plain ones in this call.
pub(crate) fn pays(op: &Conv, tile: TileSize) -> bool {
    let cost = |tile| cost(&op.filter, tile, op.images, op.output_size, 0.0);
    is_applicable(&op.filter) && cost(Some(tile)) < cost(None)
}
