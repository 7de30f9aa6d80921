//! Winograd's algorithm for 3×3 convolutions with stride 1.
//!
//! The result is cut into square tiles. Each tile's input is transformed into a square of points;
//! for each point, a matrix product takes all tiles from input to output channels; and a second
//! transform turns a tile's points into its results, which go straight through the epilogue. With
//! tiles of 4×4 that is a quarter of the multiplications.
//!
//! A dilation spaces the pixels of a tile out by as much, and that many tiles then interleave.
//! Filters of other sizes are transformed along one axis only, in [`lines`].

mod choice;
mod definition;
pub(super) mod lines;
mod points;
mod tiles;
mod weights;

use std::ops::Range;

pub(crate) use self::choice::{allows_lines, allows_tiles, choose, suits_lines};
use self::points::{F2, F4};
use self::tiles::{Corner, Output};
use self::weights::{Plain, Transformed};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::matmul::block::Block;
use crate::panels::Panels;
use crate::simd::{spread, vectorised};
use crate::split::{Split, useful_tasks, volume};
use crate::strip::{Finish, STRIP_ROWS};
use crate::view::View;
use crate::{Context, Conv, Epilogue, Error, Filter, Isa};

/// The taps of a filter.
const TAPS: usize = 9;
/// The side of the largest output tile.
const MAX_OUTPUTS: usize = 4;
/// Transformed weights up to this many floats are cheap to read again for every small batch of tiles.
const CACHED_WEIGHTS: usize = 1536 * 1024;
/// The tiles in a batch that one thread takes through all steps.
const PRIVATE_BATCH: usize = 24;
/// The tiles in a batch that all threads work on together.
const SHARED_BATCH: usize = 128;
/// The most output channels that are multiplied and transformed at a time.
const COLUMNS: usize = 64;
/// The most input channels that are multiplied at a time. A row of points then fits in cache.
const DEPTH: usize = 256;

/// The side of an output tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TileSize {
    Two = 2,
    Four = 4,
}

impl TileSize {
    pub fn outputs(self) -> usize {
        self as usize
    }

    /// The points along a side.
    pub fn side(self) -> usize {
        self.outputs() + 2
    }

    pub fn points(self) -> usize {
        self.side().pow(2)
    }

    /// The tiles down and across a result of this size. Some of the last may lie outside it.
    pub fn grid(self, filter: &Filter, size: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|a| size[a].div_ceil(self.outputs() * filter.dilations[a]) * filter.dilations[a])
    }
}

/// The first position along an axis of the tile with this index, if a tile has `side` results.
#[inline(always)]
fn interleaved(index: usize, side: usize, dilation: usize) -> usize {
    if dilation == 1 { index * side } else { index / dilation * dilation * side + index % dilation }
}

/// How one call is cut up.
pub(super) struct Tiling {
    isa: Isa,
    tile: TileSize,
    /// The tiles down and across one image.
    grid: [usize; 2],
    dilations: [usize; 2],
    batches: Split,
    columns: Split,
    depths: Split,
    /// The input channels, and the output channels padded to whole panels.
    matrix: [usize; 2],
    /// The floats that one tile's channels take at one point.
    channel_stride: usize,
    /// Whether threads share each batch and split its columns, so that large weights are transformed
    /// a block at a time and used for many tiles. Otherwise all weights are transformed first, and a
    /// thread keeps a small batch in its own cache from start to end.
    is_shared: bool,
    /// Whether threads split a shared batch's rows of points too, since its columns are too few.
    splits_points: bool,
}

impl Tiling {
    pub fn new(context: &Context, op: &Conv, tile: TileSize) -> Self {
        let (isa, threads, candidate) =
            (context.isa(), context.pool().threads(), context.candidate);
        let (inputs, outputs) = (op.filter.in_channels, op.filter.out_channels);
        let grid = tile.grid(&op.filter, op.output_size);
        // Tiles that interleave along a line stay in one batch, which then has runs of whole pixels.
        let dilations @ [_, together] = op.filter.dilations;
        let (tiles, weights) =
            (op.images * grid[0] * grid[1], volume([tile.points(), inputs, outputs]));
        let is_shared = weights > CACHED_WEIGHTS || tiles < threads.max(2) * PRIVATE_BATCH;
        let is_shared = is_shared != candidate.crosswise;
        let batch = if is_shared { SHARED_BATCH } else { PRIVATE_BATCH };
        let mut batches = Split::at_most(tiles, together, candidate.rows.of(batch));
        // If there are too few columns to give every thread a full tile, narrower pieces are better
        // than idle threads.
        let unit =
            if is_shared && outputs < threads * isa.tile() { isa.panel() } else { isa.tile() };
        let mut columns = Split::at_most(outputs, unit, candidate.block.of(COLUMNS));
        if is_shared {
            columns = columns.with_count(columns.count().next_multiple_of(threads));
        } else {
            batches = Split::new(
                tiles,
                if tiles > 4 * threads * PRIVATE_BATCH && STRIP_ROWS.is_multiple_of(together) {
                    STRIP_ROWS
                } else {
                    together
                },
                batches.count().next_multiple_of(threads),
            );
        }
        Self {
            isa,
            tile,
            grid,
            dilations,
            batches,
            columns,
            depths: Split::at_most(inputs, 1, candidate.depth.of(DEPTH)),
            matrix: [inputs, outputs.next_multiple_of(isa.panel())],
            channel_stride: inputs.next_multiple_of(isa.lanes()),
            is_shared,
            splits_points: is_shared && columns.count() < threads,
        }
    }

    /// The distance between points that hold `floats` for each tile of a batch.
    fn point_stride(&self, floats: usize) -> usize {
        spread(self.batches.longest() * floats)
    }

    fn input_floats(&self) -> usize {
        self.tile.points() * self.point_stride(self.channel_stride)
    }

    /// The floats that a batch's products take in one part of the columns.
    fn product_floats(&self) -> usize {
        self.tile.points() * self.point_stride(self.columns.longest())
    }

    /// The shared scratch that [`run`](Self::run) needs.
    pub fn shared_floats(&self) -> usize {
        if self.is_shared {
            let parts = usize::from(self.splits_points) * self.columns.count();
            self.input_floats() + parts * self.product_floats()
        } else {
            self.tile.points() * Transformed::point_floats(self.matrix)
        }
    }

    /// The floats in which results wait for a tile function.
    fn staging_floats(&self) -> usize {
        spread(self.tile.outputs().pow(2) * self.batches.longest() * self.columns.longest())
    }

    fn start(&self, axis: usize, index: usize) -> usize {
        interleaved(index, self.tile.outputs(), self.dilations[axis])
    }

    /// The lines of the grid that some tiles lie in, counted through all images.
    fn lines(&self, tiles: &Range<usize>) -> Range<usize> {
        tiles.start / self.grid[1]..tiles.end.div_ceil(self.grid[1])
    }

    fn corner(&self, tile: usize) -> Corner {
        let [down, across] = self.grid;
        let (y, x) = (self.start(0, tile / across % down), self.start(1, tile % across));
        Corner { image: tile / across / down, y, x }
    }

    /// # Safety
    /// The input is valid and has adjacent channels, the epilogue is valid, `weights` are
    /// packed, and `shared` has room for `shared_floats()`.
    pub unsafe fn run(
        &self,
        context: &mut Context,
        op: &Conv,
        weights: Panels,
        epilogue: &Epilogue,
        shared: *mut f32,
    ) -> Result<(), Error> {
        let whole = (!self.is_shared).then(|| Transformed::new(self.isa, shared, self.matrix));
        let call = Unchecked(Call { tiling: self, op, weights, whole, epilogue });
        let (side, floats) = (self.tile.side(), self.product_floats() + self.staging_floats());
        if !self.is_shared {
            // SAFETY: the caller's promise; tasks write different columns or points.
            context.pool().run(self.columns.count() * side, &|task, _| unsafe {
                call.get().transform_weights(task / side, task % side)
            });
            return context.run_with_scratch(
                self.batches.count(),
                floats + self.input_floats(),
                &|batch, scratch| {
                    let (tiles, inputs) = (self.batches.piece(batch), scratch.wrapping_add(floats));
                    // SAFETY: the caller's promise; batches are disjoint, and the scratch is this task's.
                    unsafe {
                        call.get().transform_inputs(tiles.clone(), inputs);
                        for part in 0..self.columns.count() {
                            call.get().compute(tiles.clone(), part, inputs, scratch);
                        }
                    }
                },
            );
        }
        let inputs = Unchecked(shared);
        let block = Transformed::point_floats([self.depths.longest(), self.columns.longest()]);
        for tiles in self.batches.pieces() {
            let work = volume([tiles.len(), self.tile.points(), self.channel_stride, 10]);
            let shares = Split::new(tiles.len(), 1, useful_tasks(context.pool().threads(), work));
            context.pool().run(shares.count(), &|task, _| {
                let share = shares.piece(task);
                let to = inputs.get().wrapping_add(share.start * self.channel_stride);
                // SAFETY: the caller's promise; tasks write the rows of different tiles.
                unsafe {
                    call.get()
                        .transform_inputs(tiles.start + share.start..tiles.start + share.end, to)
                };
            });
            if self.splits_points {
                // SAFETY: the caller's promise, and the inputs are complete.
                unsafe { call.get().compute_together(context, tiles, shared, side * block)? };
                continue;
            }
            let floats = floats + side * block;
            context.run_with_scratch(self.columns.count(), floats, &|part, scratch| {
                // SAFETY: the caller's promise; tasks cover different columns.
                unsafe { call.get().compute(tiles.clone(), part, *inputs.get(), scratch) };
            })?;
        }
        Ok(())
    }
}

struct Call<'a> {
    tiling: &'a Tiling,
    op: &'a Conv,
    weights: Panels,
    /// All the transformed weights, unless each task makes its own.
    whole: Option<Transformed>,
    epilogue: &'a Epilogue,
}

impl Call<'_> {
    fn plain(&self, depths: Range<usize>, columns: Range<usize>) -> Plain {
        let panel = self.tiling.isa.panel();
        Plain {
            first: self.weights.skip(depths.start, columns.start / panel),
            tap_rows: self.op.filter.in_channels,
            depth: depths.len(),
            panels: columns.len().div_ceil(panel),
        }
    }

    /// Fills one row of points in one part of the columns of `whole`.
    unsafe fn transform_weights(&self, part: usize, row: usize) {
        let Tiling { isa, tile, columns, matrix, .. } = *self.tiling;
        let Some(whole) = self.whole else { return };
        let plain = self.plain(0..matrix[0], columns.piece(part));
        let to = whole.skip(row * tile.side(), columns.piece(part).start / isa.panel());
        // SAFETY: the caller passes packed weights, and `whole` has room for them all.
        unsafe { plain.transform(isa, tile, row, to) };
    }

    unsafe fn transform_inputs(&self, tiles: Range<usize>, to: *mut f32) {
        let Self { tiling, op, .. } = *self;
        let stride = tiling.point_stride(tiling.channel_stride);
        for (index, tile) in tiles.enumerate() {
            let (corner, to) =
                (tiling.corner(tile), to.wrapping_add(index * tiling.channel_stride));
            // SAFETY: the caller passes tiles of the result and room for them.
            unsafe {
                match tiling.tile {
                    TileSize::Two => {
                        vectorised!(tiling.isa, V => tiles::input::<V, F2, 2, 4>(op, corner, to, stride))
                    }
                    TileSize::Four => {
                        vectorised!(tiling.isa, V => tiles::input::<V, F4, 4, 6>(op, corner, to, stride))
                    }
                }
            }
        }
    }

    /// Takes a batch from its transformed `inputs` to the results in one part of the columns.
    unsafe fn compute(
        &self,
        tiles: Range<usize>,
        part: usize,
        inputs: *const f32,
        scratch: *mut f32,
    ) {
        let tiling = self.tiling;
        let staging = scratch.wrapping_add(tiling.product_floats());
        let (rows, made) = (0..tiling.tile.side(), staging.wrapping_add(tiling.staging_floats()));
        // SAFETY: the caller passes room for the products, the staging buffer and a row of weights, in turn.
        unsafe {
            self.multiply(tiles.len(), part, rows, inputs, [scratch, made]);
            for line in tiling.lines(&tiles) {
                self.finish(&tiles, line, part, scratch, staging);
            }
        }
    }

    /// The same for all columns, on all threads. The products follow the inputs in `shared`, and a
    /// row of transformed weights takes `row_floats`.
    unsafe fn compute_together(
        &self,
        context: &mut Context,
        tiles: Range<usize>,
        shared: *mut f32,
        row_floats: usize,
    ) -> Result<(), Error> {
        let (tiling, both) = (self.tiling, Unchecked((self, shared)));
        let (parts, side, lines) =
            (tiling.columns.count(), tiling.tile.side(), tiling.lines(&tiles));
        let products = |part: usize| {
            both.get().1.wrapping_add(tiling.input_floats() + part * tiling.product_floats())
        };
        context.run_with_scratch(parts * side, row_floats, &|task, made| {
            let (&(call, inputs), part, row) = (both.get(), task / side, task % side);
            // SAFETY: the caller's promise; tasks write different columns or points.
            unsafe {
                call.multiply(tiles.len(), part, row..row + 1, inputs, [products(part), made])
            };
        })?;
        context.run_with_scratch(lines.len() * parts, tiling.staging_floats(), &|task, staging| {
            let (line, part) = (lines.start + task / parts, task % parts);
            // SAFETY: the products are complete, and tasks finish different parts of the result.
            unsafe { both.get().0.finish(&tiles, line, part, products(part), staging) };
        })
    }

    /// Computes the `products` of `tiles` tiles at some rows of points. Unless all the weights are
    /// transformed, `made` is room for a row of them.
    unsafe fn multiply(
        &self,
        tiles: usize,
        part: usize,
        rows: Range<usize>,
        inputs: *const f32,
        [products, made]: [*mut f32; 2],
    ) {
        let Self { tiling, op, weights, .. } = *self;
        let (isa, points, columns) = (tiling.isa, tiling.tile.points(), tiling.columns.piece(part));
        let input_stride = tiling.point_stride(tiling.channel_stride);
        let (row_stride, product_stride) =
            (tiling.columns.longest(), tiling.point_stride(tiling.columns.longest()));
        let made = Transformed::new(isa, made, [tiling.depths.longest(), row_stride]);
        let (side, panel) = (tiling.tile.side(), columns.start / isa.panel());
        let next_part = tiling.columns.piece((part + 1) % tiling.columns.count());
        for depths in tiling.depths.pieces() {
            let plain = self.plain(depths.clone(), columns.clone());
            let (next_depth, next_panel) = if depths.end < op.filter.in_channels {
                (depths.end, panel)
            } else {
                (0, next_part.start / isa.panel())
            };
            for point in rows.start * side..rows.end * side {
                let (right, next) = if let Some(whole) = self.whole {
                    let right = |point| whole.point(point).skip(depths.start, panel);
                    let after = whole.point(0).skip(next_depth, next_panel);
                    (right(point), Some(if point + 1 < points { right(point + 1) } else { after }))
                } else {
                    if point % side == 0 {
                        // SAFETY: the caller passes room for a row of points.
                        unsafe { plain.transform(isa, tiling.tile, point / side, made) };
                    }
                    // The taps of the next block are fetched at even intervals through this one.
                    let after = Plain { first: weights.skip(next_depth, next_panel), ..plain };
                    let fetches = point * TAPS % points < TAPS;
                    (made.point(point % side), fetches.then(|| after.tap(point * TAPS / points)))
                };
                let left = inputs.wrapping_add(point * input_stride + depths.start);
                let products =
                    View::rows(products.wrapping_add(point * product_stride), row_stride);
                let block = Block {
                    start: (depths.start > 0).then_some(products),
                    next,
                    ..Block::new(View::rows(left, tiling.channel_stride), right, depths.len())
                };
                // SAFETY: the caller passes this batch's inputs and room for its products.
                unsafe { block.multiply(isa, &Finish::store(products), [tiles, columns.len()]) };
            }
        }
    }

    /// Finishes the tiles of a batch that lie side by side in one line of the grid, so that a tile
    /// function gets whole lines of them.
    unsafe fn finish(
        &self,
        batch: &Range<usize>,
        line: usize,
        part: usize,
        products: *const f32,
        staging: *mut f32,
    ) {
        let Self { tiling, op, epilogue, .. } = *self;
        let (isa, side, row_stride) = (tiling.isa, tiling.tile.outputs(), tiling.columns.longest());
        let (across, columns) = (tiling.grid[1], tiling.columns.piece(part));
        let tiles = batch.start.max(line * across)..batch.end.min((line + 1) * across);
        let products = products.wrapping_add((tiles.start - batch.start) * row_stride);
        let (first, [height, width]) = (tiling.corner(tiles.start), op.output_size);
        // How many of a tile's positions along an axis lie within the result.
        let within = |axis: usize, start: usize| {
            let inside = |i: &usize| start + i * tiling.dilations[axis] < op.output_size[axis];
            (0..side).take_while(inside).count()
        };
        let (line_count, pixels) = (within(0, first.y), (tiles.len() * side).min(width - first.x));
        let line = |y: usize| {
            let row = (first.image * height + first.y + y * tiling.dilations[0]) * width + first.x;
            (
                Position { batch: 0, row, column: columns.start },
                View::rows(staging, row_stride).skip(y * pixels, 0),
            )
        };
        let lines: [Finish; MAX_OUTPUTS] =
            std::array::from_fn(|y| epilogue.finish(line(y).0, line(y).1));
        for index in 0..tiles.len() {
            let skipped = tiling.start(1, index);
            let output = Output {
                op,
                corner: Corner { x: first.x + skipped, ..first },
                width: within(1, first.x + skipped),
                products: products.wrapping_add(index * row_stride),
                point_stride: tiling.point_stride(row_stride),
                columns: columns.len(),
                weights: self.weights.skip(0, columns.start / isa.panel()),
                lines: &lines[..line_count],
                skipped,
            };
            // SAFETY: the caller's promise.
            unsafe {
                match tiling.tile {
                    TileSize::Two => vectorised!(isa, V => output.finish::<V, F2, 2, 4>()),
                    TileSize::Four => vectorised!(isa, V => output.finish::<V, F4, 4, 6>()),
                }
            }
        }
        for (at, staging) in (0..line_count).map(line) {
            // SAFETY: the line is finished.
            unsafe { epilogue.deliver(at, staging, [pixels, columns.len()]) };
        }
    }
}
