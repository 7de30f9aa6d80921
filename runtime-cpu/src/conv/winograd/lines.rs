//! Winograd's algorithm along the lines of an image, for filters of any size with stride 1 there.
//!
//! Seven products give six results of two taps, five of three, or four of four. A longer filter is
//! cut into pieces of four taps. Each piece of a tile reads what the piece before it does for the
//! next tile, so the input is transformed only once, and the pieces are summed by the products.
//! So are the lines of the filter, each of which has its own pieces.

use std::ops::Range;

use super::definition;
use super::points::seven::{self, MOST_TAPS, POINTS};
use super::tiles::Corner;
use super::weights::Transformed;
use super::{COLUMNS, interleaved};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::matmul::block::Block;
use crate::panels::Panels;
use crate::simd::{Vector, spread, vectorised};
use crate::split::{Split, volume};
use crate::strip::{Finish, STRIP_ROWS};
use crate::view::View;
use crate::{Context, Conv, Epilogue, Error, Filter, Isa};

/// The most terms that are multiplied at a time. All points of their weights then fit in cache.
const DEPTH: usize = 128;
/// The fewest tiles that are worth transforming the weights for again.
pub(super) const BATCH: usize = 72;

/// How a filter and a line of the result are cut up.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The results in a tile.
    side: usize,
    /// The taps and the pieces in a line of the filter.
    taps: usize,
    along: usize,
    /// The pieces in the filter.
    pub pieces: usize,
    /// The tiles in a line. Some of the last may lie outside it.
    pub across: usize,
}

impl Shape {
    pub fn new(filter: &Filter, width: usize) -> Self {
        let (taps, dilation) = (filter.kernel[1], filter.dilations[1]);
        let side = POINTS + 1 - taps.min(MOST_TAPS);
        let across = width.div_ceil(side * dilation) * dilation;
        let along = taps.div_ceil(MOST_TAPS);
        Self { side, taps, along, pieces: volume([filter.kernel[0], along]), across }
    }

    /// The taps of a piece, counted through the whole filter.
    #[inline(always)]
    fn piece(self, index: usize) -> Range<usize> {
        let (line, first) = (index / self.along * self.taps, index % self.along * MOST_TAPS);
        line + first..line + self.taps.min(first + MOST_TAPS)
    }
}

/// # Safety
/// The input is valid and has adjacent channels, the epilogue is valid, and `weights` are packed.
pub(crate) unsafe fn run(
    context: &mut Context,
    op: &Conv,
    weights: Panels,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let (isa, threads, filter) = (context.isa(), context.pool().threads(), &op.filter);
    let shape = Shape::new(filter, op.output_size[1]);
    let (tiles, terms) =
        (op.images * op.output_size[0] * shape.across, shape.pieces * filter.in_channels);
    let columns = Split::at_most(filter.out_channels, isa.tile(), COLUMNS);
    // Tiles that interleave stay in one batch, which then has runs of whole pixels.
    let unit = if filter.dilations[1] == 1 { STRIP_ROWS } else { filter.dilations[1] };
    let fitting = context.cache() / 2 / (POINTS * (terms + columns.longest()));
    let mut batches = Split::at_most(tiles, unit, context.candidate.rows.of(fitting.max(BATCH)));
    let wanted = context.useful_tasks(volume([POINTS, tiles, terms, filter.out_channels]));
    // Splitting the columns transforms the inputs again, and splitting the tiles the weights.
    let mut parts = Split::new(columns.count(), 1, 1);
    if wanted > 1 && batches.count() < 4 * threads && !batches.count().is_multiple_of(threads) {
        if columns.count() >= threads {
            parts = parts.with_count(threads);
        } else {
            batches = batches.with_count(batches.count().next_multiple_of(threads));
        }
    }

    let (depths, row_stride) =
        (Split::at_most(terms, 1, context.candidate.depth.of(DEPTH)), spread(terms));
    let [input_stride, product_stride] =
        [row_stride, columns.longest()].map(|floats| spread(batches.longest() * floats));
    let block = [depths.longest(), columns.longest()];
    let staging_floats = batches.longest() * shape.side * columns.longest();
    let floats = POINTS * (input_stride + product_stride + Transformed::point_floats(block));
    let shared = Unchecked((op, weights, epilogue));
    let items = batches.count() * parts.count();
    context.run_items(items, wanted, floats + staging_floats, &|index, scratch| {
        let &(op, weights, epilogue) = shared.get();
        let products = scratch.wrapping_add(POINTS * input_stride);
        let batch = Batch {
            isa,
            op,
            weights,
            epilogue,
            shape,
            tiles: batches.piece(index / parts.count()),
            inputs: (View::rows(scratch, row_stride), input_stride),
            products: (View::rows(products, columns.longest()), product_stride),
            made: Transformed::new(isa, products.wrapping_add(POINTS * product_stride), block),
            staging: View::rows(scratch.wrapping_add(floats), columns.longest()),
        };
        // SAFETY: the caller's promise; tasks cover disjoint parts of the result.
        unsafe {
            for line in 0..filter.kernel[0] {
                vectorised!(isa, V => batch.transform_inputs::<V>(line));
            }
            for part in parts.piece(index % parts.count()) {
                batch.compute(depths, columns.piece(part));
            }
        }
    })
}

/// Consecutive tiles, and the scratch that they pass through.
struct Batch<'a> {
    isa: Isa,
    op: &'a Conv,
    weights: Panels,
    epilogue: &'a Epilogue,
    shape: Shape,
    tiles: Range<usize>,
    /// The first point's matrix, which has a row for each tile, and the distance between points.
    inputs: (View, usize),
    products: (View, usize),
    made: Transformed,
    staging: View,
}

fn point((first, stride): (View, usize), point: usize) -> View {
    View { data: first.data.wrapping_add(point * stride), ..first }
}

impl Batch<'_> {
    /// The first pixel, and the rows in the batch, of the tiles in each line.
    fn runs(&self) -> impl Iterator<Item = (Corner, Range<usize>)> {
        let (Range { start, end }, Shape { side, across, .. }) = (self.tiles.clone(), self.shape);
        let height = self.op.output_size[0];
        (start / across..end.div_ceil(across)).map(move |line| {
            let (first, last) = (start.max(line * across), end.min((line + 1) * across));
            let x = (first - line * across) * side;
            (Corner { image: line / height, y: line % height, x }, first - start..last - start)
        })
    }

    /// Writes the terms of one line of the filter.
    #[inline(always)]
    unsafe fn transform_inputs<V: Vector>(&self, filter_line: usize) {
        let (op, Shape { side, along, .. }) = (self.op, self.shape);
        let (channels, dilation) = (op.filter.in_channels, op.filter.dilations[1]);
        let [_, y_stride, x_stride, _] = op.input.strides;
        for (corner, rows) in self.runs() {
            let y = op.coordinate(0, corner.y, filter_line);
            let line =
                op.input.at([corner.image, 0, 0, 0]).wrapping_offset(y.wrapping_mul(y_stride));
            for tile in 0..rows.len() + (along - 1) * dilation {
                let left = op.coordinate(1, corner.x + interleaved(tile, side, dilation), 0);
                let is_padding = y as usize >= op.input_size[0];
                let inside = if is_padding { 0..0 } else { op.inside(1, left, dilation, POINTS) };
                let pixels = View::new(
                    line.wrapping_offset(left * x_stride),
                    x_stride * dilation as isize,
                    1,
                );
                let inside = (1 << inside.end) - (1 << inside.start);
                let tile = Tile {
                    pixels,
                    inside,
                    index: tile,
                    rows: rows.clone(),
                    first_piece: filter_line * along,
                };
                // SAFETY: the tile is one of the batch or of those that follow it in its line.
                unsafe {
                    for vector in 0..channels / V::LANES {
                        self.transform_input::<V>(&tile, vector * V::LANES, V::LANES);
                    }
                    let rest = channels % V::LANES;
                    if rest > 0 {
                        self.transform_input::<V>(&tile, channels - rest, rest);
                    }
                }
            }
        }
    }

    /// Transforms one vector of channels, and gives it to each tile that has it as a piece.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn transform_input<V: Vector>(&self, tile: &Tile, channel: usize, lanes: usize) {
        let (channels, dilation) = (self.op.filter.in_channels, self.op.filter.dilations[1]);
        let (inputs, stride) = self.inputs;
        // SAFETY: only pixels inside the input are read, and only the batch's rows written.
        unsafe {
            let mut values = [V::splat(0.0); POINTS];
            for x in 0..POINTS {
                if tile.inside >> x & 1 == 1 {
                    values[x] = V::load_up_to(tile.pixels.at(x, channel), lanes);
                }
            }
            let points = seven::input(values);
            for piece in 0..self.shape.along {
                let row = tile.index.wrapping_sub(piece * dilation);
                if row < tile.rows.len() {
                    let to = inputs
                        .at(tile.rows.start + row, (tile.first_piece + piece) * channels + channel);
                    for p in 0..POINTS {
                        points[p].store_up_to(to.add(p * stride).cast_mut(), lanes);
                    }
                }
            }
        }
    }

    /// Takes the batch from its transformed inputs to the results in some columns.
    unsafe fn compute(&self, depths: Split, columns: Range<usize>) {
        let Self { isa, op, epilogue, staging, .. } = *self;
        let weights = self.weights.skip(0, columns.start / isa.panel());
        let channels = op.filter.in_channels;
        // SAFETY: the scratch has room for a block of these terms and columns.
        unsafe {
            for terms in depths.pieces() {
                vectorised!(isa, V => self.transform_weights::<V>(weights, terms.clone(), columns.len()));
                // The taps of the next block are fetched while the first points are multiplied.
                let (after, term) = match terms.end < self.shape.pieces * channels {
                    true => (weights, terms.end),
                    false => (self.weights.skip(0, columns.end / isa.panel()), 0),
                };
                let mut taps = self.shape.piece(term / channels);
                for p in 0..POINTS {
                    let products = point(self.products, p);
                    let left = point(self.inputs, p).skip(0, terms.start);
                    let block = Block {
                        start: (terms.start > 0).then_some(products),
                        next: taps
                            .next()
                            .map(|tap| after.skip(tap * channels + term % channels, 0)),
                        ..Block::new(left, self.made.point(p), terms.len())
                    };
                    block.multiply(
                        isa,
                        &Finish::store(products),
                        [self.tiles.len(), columns.len()],
                    );
                }
            }
            for (corner, rows) in self.runs() {
                let [height, width] = op.output_size;
                let row = (corner.image * height + corner.y) * width + corner.x;
                let at = Position { batch: 0, row, column: columns.start };
                let size = [(rows.len() * self.shape.side).min(width - corner.x), columns.len()];
                let run = Run { corner, rows, weights, finish: epilogue.finish(at, staging), size };
                match self.shape.side {
                    4 => vectorised!(isa, V => self.finish::<V, 4>(&run)),
                    5 => vectorised!(isa, V => self.finish::<V, 5>(&run)),
                    _ => vectorised!(isa, V => self.finish::<V, 6>(&run)),
                }
                epilogue.deliver(at, staging, size);
            }
        }
    }

    /// Writes every point of some terms of `weights`. A term is a (piece, input channel).
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn transform_weights<V: Vector>(
        &self,
        weights: Panels,
        terms: Range<usize>,
        columns: usize,
    ) {
        let (channels, all_taps) = (self.op.filter.in_channels, self.op.filter.kernel[1]);
        // These are copied to locals, so that the compiler knows that the stores below cannot
        // change them.
        let (made, step) = (self.made, channels as isize * weights.row_stride);
        for panel in 0..columns.div_ceil(2 * V::LANES) {
            for piece in terms.start / channels..terms.end.div_ceil(channels) {
                let (first, own) = (piece * channels, self.shape.piece(piece));
                for term in terms.start.max(first)..terms.end.min(first + channels) {
                    let from = weights.skip(own.start * channels + term - first, panel).data;
                    for half in 0..2 {
                        // SAFETY: these taps exist, and both matrices are whole panels.
                        unsafe {
                            let mut taps = [V::splat(0.0); MOST_TAPS];
                            for t in 0..MOST_TAPS {
                                if t < own.len() {
                                    taps[t] =
                                        weights.format.load(from.offset(t as isize * step), half);
                                }
                            }
                            let points = seven::weights(taps, all_taps);
                            for p in 0..POINTS {
                                let to = made.point(p).skip(term - terms.start, panel);
                                points[p].store(to.data.add(half * V::LANES).cast_mut());
                            }
                        }
                    }
                }
            }
        }
    }

    /// Transforms the products of a run into tiles of `M` results, and finishes those.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn finish<V: Vector, const M: usize>(&self, run: &Run) {
        let (dilation, [pixels, columns]) = (self.op.filter.dilations[1], run.size);
        let all_products = self.products;
        for (tile, row) in run.rows.clone().enumerate() {
            let x = interleaved(tile, M, dilation);
            let width = (0..M).take_while(|i| x + i * dilation < pixels).count();
            let (finish, corner) =
                (run.finish.down(x).every(dilation), Corner { x: run.corner.x + x, ..run.corner });
            for column in (0..columns).step_by(V::LANES) {
                let lanes = V::LANES.min(columns - column);
                // SAFETY: the products exist, and only pixels within the result are finished.
                unsafe {
                    let mut products = [V::splat(0.0); POINTS];
                    for p in 0..POINTS {
                        products[p] = V::load(point(all_products, p).at(row, column));
                    }
                    let mut results = seven::output::<V, M>(products);
                    let mut total = results[0][0];
                    for i in 1..M {
                        total = total + results[i][0];
                    }
                    if !definition::is_finite(total, lanes) {
                        results = definition::line(self.op, run.weights, corner, width, column);
                    }
                    if width == M && lanes == V::LANES {
                        finish.apply(results, column, V::LANES);
                        continue;
                    }
                    for i in 0..width {
                        finish.down(i).apply([results[i]], column, lanes);
                    }
                }
            }
        }
    }
}

/// The input of one tile.
struct Tile {
    pixels: View,
    /// A bit for each pixel that is not padding.
    inside: u32,
    /// Its position among the tiles of `rows`, which it may lie after.
    index: usize,
    /// The first piece of the line of the filter that reads it.
    first_piece: usize,
    rows: Range<usize>,
}

/// The tiles of a batch that lie in one line, in some columns.
struct Run {
    corner: Corner,
    rows: Range<usize>,
    /// The plain weights of those columns.
    weights: Panels,
    finish: Finish,
    /// The pixels within the result, and the columns.
    size: [usize; 2],
}
