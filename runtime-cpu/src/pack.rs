//! Packing constant weights ahead of the calls that use them.
//!
//! A packed buffer of floats is a [`Header`], then each matrix in [`Panels`].

use std::ops::Range;

use crate::blocks::spread_codes;
use crate::context::Unchecked;
use crate::conv::stem;
use crate::error::require;
use crate::format::Format;
use crate::integer::pack::{IntegerPlan, Shape, Source};
use crate::panels::{Panels, STAGING};
use crate::simd::{LINE, prefetch, with_instructions};
use crate::split::{Split, chunks, useful_tasks, volume};
use crate::view::{View, copy};
use crate::{Error, Filter, Integers, Isa, Pool, Tensor4};

const MAGIC: u32 = u32::from_le_bytes(*b"tfw1");
const HEADER_BYTES: usize = 64;
/// About how many weights a part has.
const PART: usize = 64 * 1024;
/// The fewest columns in a part of a row-major source, so that it is read in long runs.
const PART_COLUMNS: usize = 256;

/// It has no padding, which would put stray bytes in object files.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Header {
    magic: u32,
    /// The columns in a panel.
    panel: u32,
    /// The position in [`Format::ALL`] of the weights' format.
    format: usize,
    /// The number of matrices, and their rows and columns.
    sizes: [usize; 3],
}

impl Header {
    fn format(&self) -> Format {
        Format::ALL[self.format]
    }

    /// The words in a matrix.
    fn words(&self) -> usize {
        let (panel, [_, rows, columns]) = (self.panel as usize, self.sizes);
        volume([columns.div_ceil(panel), rows, self.format().words(panel)])
    }
}

/// A filled buffer.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    isa: Isa,
    header: Header,
    data: *const f32,
}

impl Packed {
    /// Checks that `buffer` holds `[matrices, rows, columns]` for `isa`, to multiply f32 by.
    ///
    /// # Safety
    /// A [`PackPlan`] has filled `buffer`.
    pub unsafe fn open(buffer: *const u8, isa: Isa, sizes: [usize; 3]) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        unsafe { Self::open_for(Format::F32, buffer, isa, sizes) }
    }

    /// As [`open`](Self::open), for a product in the type `computed`.
    pub unsafe fn open_for(
        computed: Format,
        buffer: *const u8,
        isa: Isa,
        sizes: [usize; 3],
    ) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        let header = unsafe { buffer.cast::<Header>().read_unaligned() };
        require(header.magic == MAGIC, "the weights are not packed: their header is missing")?;
        require(
            header.panel as usize == isa.panel(),
            "the weights were packed for another instruction set",
        )?;
        let is_alike = header.format().element_words() == computed.element_words();
        require(is_alike, "the weights were packed for another type")?;
        require(header.sizes == sizes, "the weights were packed for other sizes")?;
        Ok(Self::new(isa, header, buffer))
    }

    fn new(isa: Isa, header: Header, buffer: *const u8) -> Self {
        Self { isa, header, data: buffer.wrapping_add(HEADER_BYTES).cast() }
    }

    pub fn panels(&self, matrix: usize) -> Panels {
        let (rows, format) = (self.header.sizes[1], self.header.format());
        let data = self.data.wrapping_add(matrix * self.header.words());
        Panels::dense(self.isa, data, rows, format)
    }
}

/// How to rearrange constant weights for a routine. Packing takes two steps so that the caller can
/// put all weights in one allocation, and fill it on many threads.
///
/// Floats that are all exact in bf16 or f16 are packed so, which halves the bytes and changes no
/// result.
#[derive(Debug)]
pub struct PackPlan(Kind);

#[derive(Debug)]
enum Kind {
    Floats(FloatPlan),
    Integers(IntegerPlan),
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
        isa: Isa,
        [k, n]: [usize; 2],
        data: *const f32,
        strides: [isize; 2],
    ) -> Result<Self, Error> {
        let source = Tensor4 { data, strides: [strides[1], strides[0], 0, 0] };
        let plain = FloatPlan::new(isa, [1, k, n], source, [1, 1], Format::F32)?;
        // SAFETY: the caller's promise.
        let format = unsafe { Format::narrowest(source, [n, k, 1, 1]) };
        FloatPlan::new(isa, plain.header.sizes, source, [1, 1], format).map(Self::floats)
    }

    /// As [`matmul`](Self::matmul), for [`double_matmul`](crate::double_matmul).
    ///
    /// # Safety
    /// The source must stay readable and unchanged while the plan is in use.
    pub unsafe fn doubles(
        isa: Isa,
        [k, n]: [usize; 2],
        data: *const f64,
        strides: [isize; 2],
    ) -> Result<Self, Error> {
        let source = Tensor4 { data: data.cast(), strides: [strides[1], 2 * strides[0], 0, 0] };
        FloatPlan::new(isa, [1, k, volume([n, 2])], source, [1, 1], Format::F64).map(Self::floats)
    }

    /// Plans the weights of a convolution.
    ///
    /// # Safety
    /// The source must stay readable and unchanged while the plan is in use.
    pub unsafe fn conv(isa: Isa, filter: &Filter, weights: Tensor4) -> Result<Self, Error> {
        filter.check()?;
        let plain = FloatPlan::filter(isa, filter, weights, Format::F32)?;
        if filter.is_direct(isa) || stem::suits(filter, isa) {
            return Ok(Self::floats(plain));
        }
        let [height, width] = filter.kernel;
        let sizes = [filter.out_channels, filter.group_inputs(), height, width];
        // SAFETY: the caller's promise.
        let format = unsafe { Format::narrowest(weights, sizes) };
        FloatPlan::filter(isa, filter, weights, format).map(Self::floats)
    }

    /// As [`matmul`](Self::matmul), for the right operand of an [`IntegerMatmul`](crate::IntegerMatmul).
    ///
    /// # Safety
    /// The source must stay readable and unchanged while the plan is in use.
    pub unsafe fn integers(
        isa: Isa,
        size: [usize; 2],
        data: *const u8,
        strides: [isize; 2],
        signed: bool,
    ) -> Result<Self, Error> {
        let source = Source::matrix(data, strides, signed);
        IntegerPlan::new(isa, Shape::matrix(size), source).map(Kind::Integers).map(Self)
    }

    /// Plans the weights of an [`IntegerConv`](crate::IntegerConv).
    ///
    /// # Safety
    /// The source must stay readable and unchanged while the plan is in use.
    pub unsafe fn integer_conv(
        isa: Isa,
        filter: &Filter,
        weights: Integers,
    ) -> Result<Self, Error> {
        filter.check()?;
        require(weights.strides.len() == 4, "the weights need one stride for each axis")?;
        let source = Source::filter(filter, weights);
        IntegerPlan::new(isa, Shape::filter(filter), source).map(Kind::Integers).map(Self)
    }

    /// Plans the `[k * bits / 8, n]` bytes of a [`BlockMatmul`](crate::BlockMatmul)'s codes. Those of a
    /// column must be adjacent, and columns must lie a multiple of four bytes apart.
    ///
    /// # Safety
    /// The source must stay readable and unchanged while the plan is in use.
    pub unsafe fn codes(
        isa: Isa,
        [bytes, n]: [usize; 2],
        data: *const u8,
        strides: [isize; 2],
        bits: usize,
    ) -> Result<Self, Error> {
        let has_words = bytes.is_multiple_of(4) && strides[0] == 1 && strides[1] % 4 == 0;
        require(has_words, "codes must lie in whole words along their columns")?;
        // Packing only moves 32-bit words, so the codes can be treated as floats.
        let source = Tensor4 { data: data.cast(), strides: [strides[1] / 4, 1, 0, 0] };
        let plan = FloatPlan::new(isa, [1, bytes / 4, n], source, [1, 1], Format::F32)?;
        Ok(Self::floats(FloatPlan { code_bits: Some(bits), ..plan }))
    }

    fn floats(plan: FloatPlan) -> Self {
        Self(Kind::Floats(plan))
    }

    /// The size of the packed buffer, a multiple of 64.
    pub fn bytes(&self) -> usize {
        match &self.0 {
            Kind::Floats(plan) => plan.bytes(),
            Kind::Integers(plan) => plan.bytes(),
        }
    }

    /// The number of parts, at least 1. They may be filled in any order, or at the same time.
    pub fn parts(&self) -> usize {
        match &self.0 {
            Kind::Floats(plan) => plan.parts(),
            Kind::Integers(plan) => plan.parts(),
        }
    }

    /// Fills one part of the packed buffer.
    ///
    /// # Safety
    /// `part` is below `parts()`. `buffer` is the start of the whole buffer: `bytes()` bytes,
    /// aligned to 64 and zeroed before the first part is filled.
    pub unsafe fn fill(&self, part: usize, buffer: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.0 {
                Kind::Floats(plan) => plan.fill(part, buffer),
                Kind::Integers(plan) => plan.fill(part, buffer),
            }
        }
    }
}

/// The [`PackPlan`] of weights that take one word, two, or half a word each.
#[derive(Debug)]
pub(crate) struct FloatPlan {
    isa: Isa,
    header: Header,
    /// Indexed [column of all matrices, channel, y, x]. A plain matrix has one tap.
    source: Tensor4,
    kernel: [usize; 2],
    /// The columns of one matrix, by part.
    columns: Split,
    bytes: usize,
    /// The bits in a code, if the words hold codes and not floats.
    code_bits: Option<usize>,
}

// SAFETY: as for `PackPlan`.
unsafe impl Sync for FloatPlan {}

impl FloatPlan {
    pub(crate) fn filter(
        isa: Isa,
        filter: &Filter,
        weights: Tensor4,
        format: Format,
    ) -> Result<Self, Error> {
        Self::new(isa, filter.matrices(isa), weights, filter.kernel, format)
    }

    fn new(
        isa: Isa,
        sizes: [usize; 3],
        source: Tensor4,
        kernel: [usize; 2],
        format: Format,
    ) -> Result<Self, Error> {
        let [matrices, rows, columns] = sizes;
        let header =
            Header { magic: MAGIC, panel: isa.panel() as u32, format: format as usize, sizes };
        let words = volume([matrices, header.words()]);
        let bytes = words.saturating_mul(size_of::<f32>());
        require(bytes < isize::MAX as usize / 2, "the weights are too large to pack")?;
        let fewest = if source.strides[0] == 1 { PART_COLUMNS } else { 0 };
        let columns = Split::at_most(columns, isa.panel(), (PART / rows.max(1)).max(fewest));
        Ok(Self {
            isa,
            header,
            source,
            kernel,
            columns,
            bytes: HEADER_BYTES + bytes.next_multiple_of(64),
            code_bits: None,
        })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn parts(&self) -> usize {
        self.header.sizes[0] * self.columns.count()
    }

    /// As [`PackPlan::fill`].
    pub unsafe fn fill(&self, part: usize, buffer: *mut u8) {
        let packed = Packed::new(self.isa, self.header, buffer);
        let (matrix, columns) =
            (part / self.columns.count(), self.columns.piece(part % self.columns.count()));
        let first = self.source.at([matrix * self.header.sizes[2] + columns.start, 0, 0, 0]);
        let panels = columns.start / self.isa.panel()..columns.end.div_ceil(self.isa.panel());
        // SAFETY: the caller's promise; each part writes its own panels.
        unsafe {
            if part == 0 {
                buffer.cast::<Header>().write(self.header);
            }
            let to = packed.panels(matrix).skip(0, panels.start);
            self.fill_panels(first, to, columns.len());
            if let Some(bits) = self.code_bits {
                let count = panels.len() * to.panel_stride as usize;
                let words = std::slice::from_raw_parts_mut(to.data.cast_mut().cast(), count);
                with_instructions!(self.isa, spread_codes(words, bits));
            }
        }
    }

    /// Fills every part. What `buffer` held before shows only in lanes that no result depends on.
    pub(crate) unsafe fn fill_all(&self, pool: &Pool, buffer: *mut u8) {
        let parts = Split::new(self.parts(), 1, useful_tasks(pool.threads(), self.bytes));
        let buffer = Unchecked(buffer);
        pool.run(parts.count(), &|task, _| {
            // SAFETY: the caller passes a buffer of the right size and alignment.
            parts.piece(task).for_each(|part| unsafe { self.fill(part, *buffer.get()) })
        });
    }

    fn channels(&self) -> usize {
        self.header.sizes[1] / (self.kernel[0] * self.kernel[1])
    }

    unsafe fn fill_panels(&self, first: *const f32, to: Panels, columns: usize) {
        let (channels, [height, width]) = (self.channels(), self.kernel);
        let [column_stride, channel_stride, y_stride, x_stride] = self.source.strides;
        let taps = height * width;
        let taps_run = |step: isize| {
            taps > 1
                && (width == 1 || x_stride == step)
                && (height == 1 || y_stride == step * width as isize)
        };
        let taps_are_innermost = taps_run(1) && (channels == 1 || channel_stride == taps as isize);
        // SAFETY: the caller passes `columns` columns of the source and room for them.
        unsafe {
            if taps_are_innermost {
                for (panel, part) in chunks(0..columns, self.isa.panel()).enumerate() {
                    self.fill_reordering(
                        View::new(first, 1, column_stride),
                        part,
                        to.skip(0, panel),
                    );
                }
            } else if taps_run(-1) && to.format == Format::F32 {
                // The gradient of an input has such a filter, whose channels lie far apart. A pass for
                // each tap would read all of it each time.
                for (panel, part) in chunks(0..columns, self.isa.panel()).enumerate() {
                    for channel in 0..channels {
                        let from = View::new(first, channel_stride, column_stride);
                        let ahead = from.at(channel + 2, part.start);
                        (0..taps * part.len())
                            .step_by(LINE)
                            .for_each(|at| prefetch(ahead.wrapping_add(at)));
                        let from =
                            View::new(from.at(channel, part.start).sub(taps - 1), 1, column_stride);
                        let last = to.skip((taps - 1) * channels + channel, panel).data;
                        let to = View::new(last, -(channels as isize) * to.row_stride, 1);
                        copy(self.isa, from, to, [taps, part.len()]);
                    }
                }
            } else {
                for tap in 0..taps {
                    let data =
                        Tensor4 { data: first, ..self.source }.at([0, 0, tap / width, tap % width]);
                    let from = View::new(data, channel_stride, column_stride);
                    to.skip(tap * channels, 0).fill(self.isa, from, [channels, columns]);
                }
            }
        }
    }

    /// Fills a panel from a source whose rows go (channel, tap), as convolution weights usually do.
    /// Transposing in that order and then moving whole rows keeps both steps vectorised.
    unsafe fn fill_reordering(&self, from: View, columns: Range<usize>, to: Panels) {
        let (isa, channels, taps) = (self.isa, self.channels(), self.kernel[0] * self.kernel[1]);
        let mut staging = [0.0; STAGING];
        for rows in chunks(0..channels * taps, STAGING / isa.panel()) {
            // SAFETY: the rows exist in the source and the panel, and fit in the staging buffer.
            unsafe {
                let staged = View::rows(staging.as_mut_ptr(), isa.panel());
                copy(
                    isa,
                    from.skip(rows.start, columns.start),
                    staged,
                    [rows.len(), columns.len()],
                );
                for (row, weights) in rows.zip(staging.chunks_exact(isa.panel())) {
                    let to = to.skip(row % taps * channels + row / taps, 0);
                    to.format.store(weights, isa.lanes(), to.data.cast_mut());
                }
            }
        }
    }
}
