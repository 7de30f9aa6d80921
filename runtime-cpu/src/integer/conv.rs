//! Convolutions of 8-bit integers.
//!
//! No window is copied. A table gives the address of each of its pixels, and padding is one pixel
//! that holds the zero point. An input that has to be converted anyway gets margins, and the table
//! then needs only the start of each line of a window.

use std::ops::Range;
use std::slice;

use super::bytes::{Bytes, Quartet};
use super::depthwise::{self, Depthwise};
use super::pack::{self, IntegerPlan, Shape, Source};
use super::product::{Operands, Products};
use super::tile::{Form, Table};
use super::{Integers, Method, staged};
use crate::context::Unchecked;
use crate::error::require;
use crate::simd::{LINE, with_instructions};
use crate::split::{Split, useful_tasks, volume};
use crate::{Context, Conv, Error, Sink, Weights};

/// A convolution of the input less its zero point with the weights less theirs, in i32.
#[derive(Clone, Copy, Debug)]
pub struct IntegerConv<'a> {
    /// The geometry and the codes. Padding stands for the input's zero point.
    pub conv: Conv<Integers<'a>>,
    /// The input's one zero point, and that of the weights of each output channel.
    pub zeros: [Integers<'a>; 2],
}

impl IntegerConv<'_> {
    pub(super) fn zero_points(&self) -> [Bytes; 2] {
        let [p, q] = self.zeros;
        [(p, 0), (q, q.strides[0])].map(|(of, step)| Bytes {
            data: of.data,
            strides: [step, 0],
            signed: of.signed,
        })
    }

    /// A line of the input, with a row for each pixel.
    pub(super) fn line(&self, image: usize, y: usize) -> Bytes {
        let Integers { data, strides, signed } = self.conv.input;
        let data = data.wrapping_offset(image as isize * strides[0] + y as isize * strides[1]);
        Bytes { data, strides: [strides[2], strides[3]], signed }
    }
}

/// Computes an integer convolution, and hands its i32 tiles to `sink`, which is a function.
///
/// # Safety
/// As for [`conv()`](crate::conv()).
pub unsafe fn integer_conv(
    context: &mut Context,
    op: &IntegerConv,
    sink: Sink,
) -> Result<(), Error> {
    let (isa, conv, epilogue) = (context.isa(), &op.conv, staged(sink)?);
    conv.filter.check()?;
    let has_rank = |operand: &Integers| operand.strides.len() == 4;
    let weights_have_rank = !matches!(&conv.weights, Weights::Strided(of) if !has_rank(of));
    let have_rank = weights_have_rank && has_rank(&conv.input) && op.zeros.iter().all(has_rank);
    require(have_rank, "an integer convolution needs one stride for each axis")?;
    if conv.pixels() == 0 || conv.filter.out_channels == 0 {
        return Ok(());
    }
    let shape = Shape::filter(&conv.filter);

    // Shared scratch holds the weights, a pixel of padding and the input, as far as they are needed.
    let (plan, opened) = match conv.weights {
        Weights::Strided(of) => {
            (Some(IntegerPlan::new(isa, shape, Source::filter(&conv.filter, of))?), None)
        }
        // SAFETY: the caller's promise.
        Weights::Packed(buffer) => (None, Some(unsafe { pack::open(buffer, isa, shape) }?)),
    };
    let method = Method::choose(isa, opened.is_none_or(|(_, large)| large));
    let is_depthwise = depthwise::suits(&conv.filter);
    let pixel = volume([shape.groups, shape.segment_words(), method.form.words()]);
    // Without input channels every sum is 0, and no pixel is read.
    let copies =
        pixel > 0 && !is_depthwise && !conv.input.is_in(method.form, conv.filter.group_inputs());
    let (width, margin) = margins(conv)
        .filter(|_| copies)
        .map_or((conv.input_size[1], None), |(width, left)| (width, Some(left)));
    let image = volume([copies.into(), conv.images, conv.input_size[0], width, pixel]);
    let blank = volume([if margin.is_some() { conv.filter.kernel[1] } else { 1 }, pixel]);
    let weights = plan.as_ref().map_or(0, |plan| plan.bytes() / 4);
    let sizes = [weights, blank.saturating_add(LINE) / LINE * LINE, image];
    let scratch = context.shared_scratch(sizes.into_iter().fold(0, usize::saturating_add))?;
    let [weights, padding, image] = super::parts(scratch.cast(), sizes);
    // SAFETY: the caller's promise, and each part of the scratch has the size that it needs.
    unsafe {
        let packed = match (opened, plan) {
            (Some((packed, _)), _) => packed,
            (None, plan) => {
                plan.iter().for_each(|plan| plan.fill_all(context.pool(), weights.cast()));
                pack::open(weights.cast(), isa, shape)?.0
            }
        };
        if is_depthwise {
            return Depthwise::new(op, isa, method, packed, epilogue).run(context);
        }
        let mut windows = Windows::in_place(op, method.form, padding);
        if pixel > 0 {
            windows.blank(slice::from_raw_parts_mut(padding, blank));
        }
        if copies {
            windows.margin = margin;
            windows.copy(context, image, [width, pixel]);
        }
        let (operands, rows, packed) = (&windows, conv.pixels(), Some(packed));
        Products { operands, count: 1, rows, shape, method, packed, epilogue }.run(context)
    }
}

/// The width of a line with margins, and the left one, if windows then have adjacent terms along it.
fn margins<T>(conv: &Conv<T>) -> Option<(usize, usize)> {
    let (filter, left) = (&conv.filter, conv.pad_before[1]);
    let reach =
        volume([conv.output_size[1] - 1, filter.strides[1]]).saturating_add(filter.kernel[1]);
    let width = reach.max(left.saturating_add(conv.input_size[1]));
    let is_small = width / 2 <= conv.input_size[1] + filter.kernel[1];
    (filter.groups == 1 && filter.dilations[1] == 1 && is_small).then_some((width, left))
}

/// The windows of a convolution, as the rows of a product's left operand.
struct Windows<'a> {
    op: &'a IntegerConv<'a>,
    form: Form,
    /// The input in that form, and the bytes between its images, lines and pixels.
    input: *const u8,
    strides: [isize; 3],
    /// The pixels of padding before each of its lines, if it has margins.
    margin: Option<usize>,
    padding: *const u32,
}

impl<'a> Windows<'a> {
    fn in_place(op: &'a IntegerConv<'a>, form: Form, padding: *const u32) -> Self {
        let Integers { data: input, strides, .. } = op.conv.input;
        Self {
            op,
            form,
            input,
            strides: [strides[0], strides[1], strides[2]],
            margin: None,
            padding,
        }
    }

    /// Copies the input to `to`, in lines of `width` times `pixel` words, and reads it there from now on.
    unsafe fn copy(&mut self, context: &Context, to: *mut u32, [width, pixel]: [usize; 2]) {
        let (conv, isa, pool) = (&self.op.conv, context.isa(), context.pool());
        let (height, line) = (conv.input_size[0], width * pixel);
        let count = conv.images * height;
        let lines = Split::new(count, 1, useful_tasks(pool.threads(), volume([count, line, 16])));
        let shared = Unchecked((&*self, to));
        pool.run(lines.count(), &|task, _| {
            let &(windows, to) = shared.get();
            for index in lines.piece(task) {
                let from = windows.op.line(index / height, index % height);
                // SAFETY: the caller passes a valid input and room for it; tasks copy different lines.
                unsafe {
                    let to = slice::from_raw_parts_mut(to.add(index * line), line);
                    let (before, rest) = to.split_at_mut(windows.margin.unwrap_or(0) * pixel);
                    let (inside, after) = rest.split_at_mut(windows.op.conv.input_size[1] * pixel);
                    with_instructions!(isa, windows.convert(from, inside));
                    let blank = slice::from_raw_parts(windows.padding, pixel);
                    for to in before.chunks_exact_mut(pixel).chain(after.chunks_exact_mut(pixel)) {
                        to.copy_from_slice(blank);
                    }
                }
            }
        });
        self.input = to.cast();
        self.strides = [height * width, width, 1].map(|pixels| (4 * pixel * pixels) as isize);
    }

    /// Fills `to` with pixels of padding.
    unsafe fn blank(&self, to: &mut [u32]) {
        // SAFETY: every element is the zero point, which the caller vouches for.
        unsafe { self.convert(Bytes { strides: [0; 2], ..self.op.zero_points()[0] }, to) }
    }

    /// Fills `to` with the pixels that are the rows of `from`, each group padded to whole words.
    #[inline(always)]
    unsafe fn convert(&self, from: Bytes, to: &mut [u32]) {
        let (filter, signed) = (&self.op.conv.filter, self.form.is_signed());
        let (channels, words) = (filter.group_inputs(), filter.group_inputs().div_ceil(4));
        // SAFETY: the caller passes room for as many pixels as there are.
        self.form.write(
            to,
            #[inline(always)]
            |to| unsafe {
                if channels.is_multiple_of(4) && from.strides == [filter.in_channels as isize, 1] {
                    from.copy(0, 4 * to.len(), signed, to);
                } else if filter.in_channels <= 4 && filter.groups == 1 {
                    let planes = [0, 1, 2, 3].map(|at| (at < channels).then(|| from.at(0, at)));
                    Quartet::new(planes, from.flip(signed), 0).read(0, from.strides[0], to);
                } else {
                    for (x, pixel) in to.chunks_exact_mut(filter.groups * words).enumerate() {
                        for (group, to) in pixel.chunks_exact_mut(words).enumerate() {
                            Bytes { data: from.at(x, group * channels), ..from }
                                .copy(0, channels, signed, to);
                        }
                    }
                }
            },
        );
    }
}

impl Operands for Windows<'_> {
    fn scratch(&self) -> usize {
        0
    }

    fn joined(&self) -> usize {
        self.margin.map_or(1, |_| self.op.conv.filter.kernel[1])
    }

    #[inline(always)]
    unsafe fn locate(&self, _: usize, rows: Range<usize>, table: Table, _: *mut u32) {
        let (conv, filter) = (&self.op.conv, &self.op.conv.filter);
        let ([height, width], taps) = (conv.output_size, filter.kernel[1] / self.joined());
        let step = self.strides[2].wrapping_mul(filter.strides[1] as isize);
        let (mut line, mut x, mut done) = (rows.start / width, rows.start % width, 0);
        while done < rows.len() {
            let (image, y, count) =
                (line / height, line % height, (width - x).min(rows.len() - done));
            for across in 0..taps {
                let first = conv.coordinate(1, x, across);
                let (first, inside) = match self.margin {
                    Some(margin) => (first + margin as isize, 0..count),
                    None => (first, conv.inside(1, first, filter.strides[1], count)),
                };
                for down in 0..filter.kernel[0] {
                    let at = table.stride * (down * taps + across) + done;
                    // SAFETY: the caller passes room for each tap of each row.
                    let to = unsafe { slice::from_raw_parts_mut(table.addresses.add(at), count) };
                    let y = conv.coordinate(0, y, down);
                    if !(0..conv.input_size[0] as isize).contains(&y) {
                        to.fill(self.padding);
                        continue;
                    }
                    let start = self.input.wrapping_offset(
                        image as isize * self.strides[0]
                            + y * self.strides[1]
                            + first.wrapping_mul(self.strides[2]),
                    );
                    for (index, to) in to.iter_mut().enumerate() {
                        let pixel = start.wrapping_offset(step.wrapping_mul(index as isize));
                        *to = if inside.contains(&index) { pixel.cast() } else { self.padding };
                    }
                }
            }
            (line, x, done) = (line + 1, 0, done + count);
        }
    }

    fn zeros(&self, _: usize) -> [Bytes; 2] {
        self.op.zero_points()
    }

    fn right(&self, _: usize) -> Option<Source> {
        None
    }
}
