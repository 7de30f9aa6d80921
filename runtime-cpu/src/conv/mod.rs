//! Two-dimensional convolutions with channels-last results.

mod depthwise;
mod direct;
mod gather;
mod patch;
mod reach;
pub(crate) mod stem;
mod winograd;

use std::ops::Range;

use self::winograd::TileSize;
use crate::candidates::Algorithm;
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::error::require;
use crate::format::Format;
use crate::matmul::driver::{Left, Products, Right};
use crate::pack::{FloatPlan, Packed};
use crate::split::{Split, useful_tasks, volume};
use crate::view::{View, copy};
use crate::{Context, Epilogue, Error, Isa, Pool, Tensor4, Weights};

/// The most terms of a direct convolution, so that the weights of a vector stay in the level 1
/// cache.
const FEW_TERMS: usize = 384;
/// The most input channels of a direct convolution in which each has to be rearranged.
const FEW_INPUTS: usize = 16;
/// An input that fewer taps than this read is not worth a copy.
const LIGHT_TAPS: usize = 26;

/// What is known of a convolution before its input is. Pairs are (vertical, horizontal).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    /// Input channels of all groups together.
    pub in_channels: usize,
    /// Output channels of all groups together.
    pub out_channels: usize,
    /// The number of groups, which divides both channel counts.
    pub groups: usize,
    /// The number of taps.
    pub kernel: [usize; 2],
    /// The step between windows.
    pub strides: [usize; 2],
    /// The step between taps.
    pub dilations: [usize; 2],
}

impl Filter {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let divides = |channels: usize| self.groups > 0 && channels.is_multiple_of(self.groups);
        require(
            divides(self.in_channels) && divides(self.out_channels),
            "the groups of a convolution must divide its input and output channels",
        )?;
        require(
            ![self.kernel, self.strides, self.dilations].as_flattened().contains(&0),
            "the kernel, strides and dilations of a convolution must be positive",
        )
    }

    /// The input channels that one output channel reads.
    pub(crate) fn group_inputs(&self) -> usize {
        self.in_channels / self.groups
    }

    pub(crate) fn group_outputs(&self) -> usize {
        self.out_channels / self.groups
    }

    fn taps(&self) -> usize {
        volume(self.kernel)
    }

    /// The first input channel of the group that an output channel belongs to.
    fn first_input(&self, output: usize) -> usize {
        output / self.group_outputs() * self.group_inputs()
    }

    /// Whether no vector of output channels spans two groups.
    fn has_whole_vectors(&self, isa: Isa) -> bool {
        self.groups == 1 || self.group_outputs().is_multiple_of(isa.lanes())
    }

    /// Whether a direct convolution has input channels along the lanes, since the outputs are few.
    fn sums_lanes(&self, isa: Isa) -> bool {
        let planes = self.in_channels.div_ceil(isa.lanes());
        // Summing across lanes takes about as long as this many multiply-adds.
        let cost = volume([self.out_channels, volume([self.taps(), planes]).saturating_add(12)]);
        self.groups == 1
            && self.in_channels >= isa.lanes()
            && cost < volume([self.taps(), self.in_channels]) / 4 * 3
    }

    /// Whether a group is too small to be worth a matrix product, which would copy its windows for
    /// few columns and leave lanes idle.
    pub(crate) fn is_direct(&self, isa: Isa) -> bool {
        let (inputs, outputs, taps) = (self.group_inputs(), self.group_outputs(), self.taps());
        let is_small = if self.has_whole_vectors(isa) {
            // A stride leaves fewer taps to share each load.
            let is_narrow = volume([outputs, self.strides[1]]) <= 2 * isa.panel();
            let rows = if self.sums_lanes(isa) { inputs.div_ceil(isa.lanes()) } else { inputs };
            taps > 1 && is_narrow && volume([taps, rows]) <= FEW_TERMS
        } else {
            // With one tap, the copy of the input is read only once. It then pays only if a matrix
            // product would leave at least half of its lanes idle.
            let narrow = if taps == 1 { isa.lanes() / 2 } else { isa.panel() };
            inputs == 1 || inputs <= FEW_INPUTS && outputs <= narrow
        };
        inputs > 0 && outputs > 0 && is_small
    }

    /// Whether it is faster to read the input where it lies than to copy patches of it.
    fn is_light_depthwise(&self) -> bool {
        self.is_depthwise() && self.taps() < LIGHT_TAPS.saturating_mul(volume(self.strides))
    }

    pub(crate) fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.in_channels && self.groups == self.out_channels
    }

    /// The weights as `[matrices, rows, columns]`. A row is a (y, x, input channel) and a column is
    /// an output channel. Each group is a matrix, except that small groups sit side by side.
    pub(crate) fn matrices(&self, isa: Isa) -> [usize; 3] {
        let matrices = if self.is_direct(isa) { 1 } else { self.groups };
        [
            matrices,
            volume([self.kernel[0], self.kernel[1], self.group_inputs()]),
            self.out_channels / matrices,
        ]
    }
}

/// A convolution. Pairs are (vertical, horizontal); a one-dimensional one has height 1.
#[derive(Clone, Copy, Debug)]
pub struct Conv<T = Tensor4> {
    /// Channels and window.
    pub filter: Filter,
    /// The number of images.
    pub images: usize,
    /// The height and width of the input.
    pub input_size: [usize; 2],
    /// The height and width of the result. It implies the padding below and to the right: whatever
    /// a window covers outside the input is zero.
    pub output_size: [usize; 2],
    /// The padding above and to the left.
    pub pad_before: [usize; 2],
    /// Indexed `[image, y, x, channel]`.
    pub input: T,
    /// Indexed `[out channel, in channel within the group, y, x]`.
    pub weights: Weights<T>,
}

impl<T> Conv<T> {
    /// The input coordinate along `axis` that `tap` of the window at `position` reads.
    #[inline(always)]
    pub(crate) fn coordinate(&self, axis: usize, position: usize, tap: usize) -> isize {
        (position * self.filter.strides[axis] + tap * self.filter.dilations[axis]) as isize
            - self.pad_before[axis] as isize
    }

    /// The `i` below `count` for which `first + i * step` is inside the input along `axis`.
    pub(crate) fn inside(
        &self,
        axis: usize,
        first: isize,
        step: usize,
        count: usize,
    ) -> Range<usize> {
        let steps_to = |edge: isize| match (edge - first).max(0) as usize {
            // Most windows are wholly inside, and need no division.
            0 => 0,
            distance if distance >= count.saturating_mul(step) => count,
            distance => distance.div_ceil(step),
        };
        steps_to(0)..steps_to(self.input_size[axis] as isize)
    }

    /// The output positions along `axis` at which all of `taps` are inside the input.
    fn interior(&self, axis: usize, taps: Range<usize>) -> Range<usize> {
        let (step, count) = (self.filter.strides[axis], self.output_size[axis]);
        let positions = |tap| self.inside(axis, self.coordinate(axis, 0, tap), step, count);
        let start = positions(taps.start).start;
        start..positions(taps.end - 1).end.max(start)
    }

    /// Whether no window lies wholly in the padding at either end of `axis`. Such a window must sum
    /// to exactly zero, and in a Winograd tile it would pick up its neighbours' rounding errors.
    fn reaches_input(&self, axis: usize) -> bool {
        self.coordinate(axis, 0, self.filter.kernel[axis] - 1) >= 0
            && self.coordinate(axis, self.output_size[axis] - 1, 0) < self.input_size[axis] as isize
    }

    /// The number of output pixels in all images.
    pub(crate) fn pixels(&self) -> usize {
        self.images * self.output_size[0] * self.output_size[1]
    }
}

impl Conv {
    /// The distance between consecutive input pixels, if each output pixel reads just the input
    /// pixel of the same index and those are evenly spaced.
    fn pointwise_stride(&self) -> Option<isize> {
        let Filter { kernel, strides, .. } = self.filter;
        let same_pixels = self.pad_before == [0, 0] && self.input_size == self.output_size;
        let sizes = [self.images, self.input_size[0], self.input_size[1]];
        let mut axes =
            sizes.into_iter().zip(self.input.strides).rev().filter(|&(size, _)| size > 1);
        let (mut pixels, stride) = axes.next().unwrap_or((1, 0));
        let is_even = axes.all(|(size, step)| {
            let follows = step == pixels as isize * stride;
            pixels *= size;
            follows
        });
        (kernel == [1, 1] && strides == [1, 1] && same_pixels && is_even).then_some(stride)
    }

    /// Copies the input to `to` with adjacent channels, and reads it from there from now on.
    unsafe fn move_channels_last(&mut self, isa: Isa, pool: &Pool, to: *mut f32) {
        let ([height, width], channels) = (self.input_size, self.filter.in_channels);
        let strides = [height * width * channels, width * channels, channels, 1];
        let moved = Tensor4 { data: to, strides: strides.map(|stride| stride as isize) };
        let lines = self.images * height;
        let lines = Split::new(
            lines,
            1,
            useful_tasks(pool.threads(), volume([lines, width, channels, 16])),
        );
        let tensors = Unchecked([self.input, moved]);
        pool.run(lines.count(), &|task, _| {
            for line in lines.piece(task) {
                let view = |of: &Tensor4| {
                    View::new(
                        of.at([line / height, line % height, 0, 0]),
                        of.strides[2],
                        of.strides[3],
                    )
                };
                let [from, to] = tensors.get();
                // SAFETY: the caller passes a valid input and room for it; tasks copy different lines.
                unsafe { copy(isa, view(from), view(to), [width, channels]) };
            }
        });
        self.input = moved;
    }
}

/// Computes a convolution and delivers it through `epilogue`.
///
/// # Safety
/// Every element that the descriptors address must be valid, and no other thread may write an input
/// or touch the output during the call. Packed weights must have been filled completely.
pub unsafe fn conv(context: &mut Context, op: &Conv, epilogue: &Epilogue) -> Result<(), Error> {
    let (isa, filter, mut op) = (context.isa(), op.filter, *op);
    filter.check()?;
    if op.pixels() == 0 || filter.out_channels == 0 {
        return Ok(());
    }
    if filter.in_channels <= 1 {
        op.input.strides[3] = 1;
    }
    let pointwise = op.pointwise_stride().filter(|_| !filter.is_direct(isa));
    let algorithm = context.candidate.algorithm;
    let allows_tiles =
        || winograd::allows_tiles(&filter) && op.reaches_input(0) && op.reaches_input(1);
    let tile = match algorithm {
        None => winograd::choose(&filter, op.images, op.output_size),
        Some(Algorithm::Winograd2) if allows_tiles() => Some(TileSize::Two),
        Some(Algorithm::Winograd4) if allows_tiles() => Some(TileSize::Four),
        Some(_) => None,
    };
    let wants_lines = match algorithm {
        None => winograd::suits_lines(&filter, op.images, op.output_size),
        Some(it) => it == Algorithm::WinogradLines && winograd::allows_lines(&filter),
    };
    let by_lines =
        wants_lines && !(filter.is_direct(isa) && filter.sums_lanes(isa)) && op.reaches_input(1);
    let in_place = match algorithm {
        None => filter.is_light_depthwise(),
        Some(it) => it == Algorithm::InPlace && filter.is_depthwise(),
    };
    let is_stem = tile.is_none()
        && !by_lines
        && stem::suits(&filter, isa)
        && op.output_size[1] >= stem::SHORTEST_LINE;
    let moves_input = op.input.strides[3] != 1 && pointwise.is_none() && !is_stem;
    let input_floats = volume([
        moves_input.into(),
        op.images,
        op.input_size[0],
        op.input_size[1],
        filter.in_channels,
    ]);

    // Shared scratch holds what Winograd's method transforms, the weights and the input, if needed.
    let plan = match op.weights {
        Weights::Strided(weights) => Some(FloatPlan::filter(isa, &filter, weights, Format::F32)?),
        Weights::Packed(_) => None,
    };
    let tiling = tile.map(|tile| winograd::Tiling::new(context, &op, tile));
    let tile_floats = tiling.as_ref().map_or(0, winograd::Tiling::shared_floats);
    let weight_floats = plan.as_ref().map_or(0, |plan| plan.bytes() / size_of::<f32>());
    let scratch =
        context.shared_scratch(input_floats.saturating_add(tile_floats + weight_floats))?;

    // SAFETY: the caller's promise; the three parts of the scratch are disjoint and aligned.
    unsafe {
        let buffer = match op.weights {
            Weights::Packed(buffer) => buffer,
            Weights::Strided(_) => scratch.add(tile_floats).cast(),
        };
        if let Some(plan) = plan {
            plan.fill_all(context.pool(), buffer.cast_mut());
        }
        if moves_input {
            op.move_channels_last(isa, context.pool(), scratch.add(tile_floats + weight_floats));
        }
        let packed = Packed::open(buffer, isa, filter.matrices(isa))?;
        if let Some(tiling) = tiling {
            tiling.run(context, &op, packed.panels(0), epilogue, scratch)
        } else if by_lines {
            winograd::lines::run(context, &op, packed.panels(0), epilogue)
        } else if is_stem {
            stem::run(context, &op, packed.panels(0), epilogue)
        } else if in_place {
            depthwise::run(context, &op, packed.panels(0), epilogue)
        } else if filter.is_direct(isa) {
            direct::run(context, &op, packed.panels(0), epilogue)
        } else {
            as_products(context, &op, pointwise, &packed, epilogue)
        }
    }
}

/// Computes each group as the product of its windows and its weights.
unsafe fn as_products(
    context: &mut Context,
    op: &Conv,
    pointwise: Option<isize>,
    packed: &Packed,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let isa = context.isa();
    let [count, _, n] = op.filter.matrices(isa);
    // SAFETY: the caller's promise.
    let needed = unsafe { reach::needed_rows(isa, op, packed) };
    let (first, k) = (needed.start, needed.len());
    let left = match pointwise {
        Some(stride) => Left::Strided(&move |group| {
            View::new(op.input.at([0, 0, 0, group * k]), stride, op.input.strides[3])
        }),
        None => Left::Gathered(&|group, rows, columns, to| {
            let columns = first + columns.start..first + columns.end;
            // SAFETY: the driver asks for a part of the operand and passes room for it.
            unsafe { gather::windows(isa, op, group, rows, columns, to) }
        }),
    };
    let products = Products {
        count,
        m: op.pixels(),
        n,
        k,
        format: Format::F32,
        left,
        right: Right::Packed(&|group| packed.panels(group).skip(first, 0)),
        origin: &|group| Position { batch: 0, row: 0, column: group * n },
        result_rows: op.pixels(),
        epilogue: *epilogue,
    };
    // SAFETY: the caller's promise.
    unsafe { products.run(context) }
}
