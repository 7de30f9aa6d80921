//! The copy of the input that a [`direct`](super::direct) convolution reads.
//!
//! A patch serves one vector of output channels. For each input channel of a group it holds vectors
//! in which every lane has that channel of its own group, and zeros for the padding. Where all lanes
//! are of one group it holds just that group's channels, and the kernel broadcasts each.
//!
//! Strides and dilations are taken out, so that one step in the patch leads both to the next result
//! and to the next tap of a run.

use std::ops::Range;

use super::Conv;
use crate::simd::{LINE, MAX_LANES, Vector, vectorised};
use crate::split::volume;
use crate::{Filter, Isa};

/// The fewest results that must remain along an axis once they are spaced out.
const FEWEST_SPACED: usize = 6;
/// The widest spacing, which a task's size has to be a multiple of to be worth its overhang.
const WIDEST_SPACING: usize = 16;

/// How one axis of the image lies in a patch: tap `phase + j * phases` of result `i` is at position
/// `i + j` of that phase.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    /// The distance between the results of one patch.
    pub spacing: usize,
    pub phases: usize,
    /// The distance in the input between consecutive positions.
    step: usize,
    taps: usize,
}

impl Axis {
    pub fn new(op: &Conv, axis: usize) -> Self {
        let (stride, dilation) = (op.filter.strides[axis], op.filter.dilations[axis]);
        let taps = op.filter.kernel[axis];
        let widest = (op.output_size[axis] / FEWEST_SPACED).clamp(1, WIDEST_SPACING);
        let shares = |spacing: usize| {
            let step = stride.checked_mul(spacing).filter(|step| step.is_multiple_of(dilation))?;
            (step / dilation < taps).then_some(Self {
                spacing,
                phases: step / dilation,
                step,
                taps,
            })
        };
        // If no two taps share their inputs, each is a phase.
        (1..=widest).find_map(shares).unwrap_or(Self {
            spacing: 1,
            phases: taps,
            step: stride,
            taps,
        })
    }

    /// The positions of a phase that `results` results read.
    fn positions(self, phase: usize, results: usize) -> usize {
        results - 1 + (self.taps - phase).div_ceil(self.phases)
    }
}

/// A patch is indexed by vertical phase, line, horizontal phase, plane, pixel and lane.
pub(super) struct Layout {
    isa: Isa,
    pub axes: [Axis; 2],
    /// Whether a plane holds a vector of one group's channels, rather than one channel of several.
    pub is_broadcast: bool,
    planes: usize,
    /// The floats between the phases along each axis, between lines, and between planes.
    phase_strides: [usize; 2],
    line_stride: usize,
    plane_stride: usize,
}

/// Where the lanes of a patch come from, counted from some channel of a pixel.
#[derive(Clone, Copy)]
enum Lanes<V> {
    InOrder,
    /// These, as [`Vector::pick`] takes them.
    Picked(V),
    /// The same, and the other lanes keep what the patch holds.
    More(V),
}

impl Layout {
    /// The layout for tasks of up to this height and width.
    pub fn new(isa: Isa, op: &Conv, axes: [Axis; 2], size: [usize; 2]) -> Self {
        let [lines, pixels] =
            [0, 1].map(|a| axes[a].positions(0, size[a].div_ceil(axes[a].spacing)));
        let (plane_stride, planes) = (volume([pixels, isa.lanes()]), Self::planes(isa, &op.filter));
        let across = volume([planes, plane_stride]);
        let line_stride = volume([axes[1].phases, across]);
        let phase_strides = [volume([lines, line_stride]), across];
        let is_broadcast = op.filter.has_whole_vectors(isa);
        Self { isa, axes, is_broadcast, planes, phase_strides, line_stride, plane_stride }
    }

    /// The vectors that a patch holds for each pixel of the input.
    pub fn planes(isa: Isa, filter: &Filter) -> usize {
        filter.group_inputs().div_ceil(if filter.has_whole_vectors(isa) { isa.lanes() } else { 1 })
    }

    /// The channels of a group that one plane holds.
    #[inline(always)]
    fn plane_channels(&self) -> usize {
        if self.is_broadcast { self.isa.lanes() } else { 1 }
    }

    pub fn floats(&self) -> usize {
        volume([self.axes[0].phases, self.phase_strides[0]]).saturating_add(LINE - 1) / LINE * LINE
    }

    /// How far the inputs of a result are from those of the first.
    #[inline(always)]
    pub fn pixel(&self, [line, pixel]: [usize; 2]) -> usize {
        line * self.line_stride + pixel * self.isa.lanes()
    }

    /// Where the first result finds one channel of a tap.
    pub fn tap(&self, tap: [usize; 2], channel: usize) -> usize {
        let phase = |a: usize| tap[a] % self.axes[a].phases * self.phase_strides[a];
        let position = [0, 1].map(|a| tap[a] / self.axes[a].phases);
        let (plane, lane) = (channel / self.plane_channels(), channel % self.plane_channels());
        phase(0) + phase(1) + self.pixel(position) + plane * self.plane_stride + lane
    }

    /// Fills a patch for `size` results from `[image, y, x]` on, in up to a vector of `outputs`.
    ///
    /// # Safety
    /// The input is valid and has adjacent channels, the results exist, and `to` has room.
    pub unsafe fn fill(
        &self,
        op: &Conv,
        first: [usize; 3],
        size: [usize; 2],
        outputs: &Range<usize>,
        to: *mut f32,
    ) {
        // SAFETY: the caller's promise.
        unsafe { vectorised!(self.isa, V => self.fill_with::<V>(op, first, size, outputs, to)) }
    }

    #[inline(always)]
    unsafe fn fill_with<V: Vector>(
        &self,
        op: &Conv,
        first: [usize; 3],
        size: [usize; 2],
        outputs: &Range<usize>,
        to: *mut f32,
    ) {
        let (filter, mut sources) = (&op.filter, [0; MAX_LANES]);
        for (source, output) in sources.iter_mut().zip(outputs.clone()) {
            *source = filter.first_input(output);
        }
        let sources = &sources[..outputs.len()];
        let (lowest, highest) = (sources[0], sources[sources.len() - 1]);
        for channel in (lowest..highest + 1).step_by(V::LANES) {
            let mut indices = [-1; MAX_LANES];
            for (index, source) in indices.iter_mut().zip(sources) {
                if (channel..channel + V::LANES).contains(source) {
                    *index = (source - channel) as i32;
                }
            }
            // SAFETY: the caller's promise, and there is a vector of indices.
            unsafe {
                let indices = V::load(indices.as_ptr().cast());
                let lanes = match () {
                    () if self.is_broadcast || filter.is_depthwise() => Lanes::InOrder,
                    () if channel == lowest => Lanes::Picked(indices),
                    () => Lanes::More(indices),
                };
                self.copy(op, first, size, channel, lanes, to);
            }
        }
    }

    /// Writes those lanes of the patch that come from one vector of input channels.
    #[inline(always)]
    unsafe fn copy<V: Vector>(
        &self,
        op: &Conv,
        [image, y, x]: [usize; 3],
        size: [usize; 2],
        first_channel: usize,
        lanes: Lanes<V>,
        to: *mut f32,
    ) {
        let ([down, across], [_, y_stride, x_stride, _]) = (self.axes, op.input.strides);
        // These wrap only where there is no second position inside the input.
        let line_step = y_stride.wrapping_mul(down.step as isize);
        let pixel_step = x_stride.wrapping_mul(across.step as isize);
        for phase in 0..down.phases * across.phases {
            let tap = [phase / across.phases, phase % across.phases];
            let (top, left) = (op.coordinate(0, y, tap[0]), op.coordinate(1, x, tap[1]));
            let (lines, pixels) =
                (down.positions(tap[0], size[0]), across.positions(tap[1], size[1]));
            let (ys, xs) =
                (op.inside(0, top, down.step, lines), op.inside(1, left, across.step, pixels));
            let corner = top.wrapping_mul(y_stride).wrapping_add(left.wrapping_mul(x_stride));
            let corner = op.input.at([image, 0, 0, first_channel]).wrapping_offset(corner);
            let to = to.wrapping_add(self.tap(tap, 0));
            for line in 0..lines {
                let inside = if ys.contains(&line) { xs.clone() } else { 0..0 };
                let from = corner
                    .wrapping_offset(line_step.wrapping_mul(line as isize))
                    .wrapping_offset(pixel_step.wrapping_mul(inside.start as isize));
                for plane in 0..self.planes {
                    let channel = plane * self.plane_channels();
                    let left = op.filter.in_channels - first_channel - channel;
                    let from = from.wrapping_add(channel);
                    // SAFETY: only pixels inside the input are read, and only as far as their
                    // channels go. The layout has room for every position.
                    unsafe {
                        let to = to.add(line * self.line_stride + plane * self.plane_stride);
                        for pixel in (0..inside.start).chain(inside.end..pixels) {
                            V::splat(0.0).store(to.add(pixel * V::LANES));
                        }
                        let to = to.add(inside.start * V::LANES);
                        if left >= V::LANES {
                            lanes.copy((from, pixel_step), V::LANES, inside.len(), to);
                        } else {
                            lanes.copy((from, pixel_step), left, inside.len(), to);
                        }
                    }
                }
            }
        }
    }
}

impl<V: Vector> Lanes<V> {
    /// Writes a vector for each of `pixels` pixels, reading at most `channels` floats of each.
    #[inline(always)]
    unsafe fn copy(
        self,
        (from, step): (*const f32, isize),
        channels: usize,
        pixels: usize,
        to: *mut f32,
    ) {
        macro_rules! each {
            (|$from:ident, $to:ident| $vector:expr) => {{
                let (mut $from, mut $to) = (from, to);
                for _ in 0..pixels {
                    $vector.store($to);
                    ($from, $to) = ($from.wrapping_offset(step), $to.add(V::LANES));
                }
            }};
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::InOrder => each!(|from, to| V::load_up_to(from, channels)),
                Self::Picked(lanes) => {
                    each!(|from, to| V::load_up_to(from, channels).pick(lanes, V::splat(0.0)));
                }
                Self::More(lanes) => {
                    each!(|from, to| V::load_up_to(from, channels).pick(lanes, V::load(to)));
                }
            }
        }
    }
}
