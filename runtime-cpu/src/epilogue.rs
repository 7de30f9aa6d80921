//! What happens to the result of a matrix product or a convolution.
//!
//! A result is indexed by (batch, row, column). For a matrix product these are the flattened batch
//! index, `m` and `n`. For a convolution the batch is 0, the row is the flattened (image, y, x) and
//! the column is the output channel.

use std::ffi::c_void;

use crate::Isa;
use crate::strip::Finish;
use crate::view::{View, copy};

/// Memory indexed like a result, with adjacent columns. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct Rows<P> {
    /// Batch 0, row 0, column 0. It need not be aligned.
    pub data: P,
    /// The distance between consecutive flattened batch indices.
    pub batch_stride: isize,
    /// The distance between rows.
    pub row_stride: isize,
}

impl<P> Rows<P> {
    fn offset(&self, at: Position) -> isize {
        at.batch as isize * self.batch_stride
            + at.row as isize * self.row_stride
            + at.column as isize
    }

    /// The same memory, with rows that run on from each matrix of `rows` rows into the next.
    fn stacked(self, rows: usize) -> Option<Self> {
        let row_stride = if rows == 1 { self.batch_stride } else { self.row_stride };
        (self.batch_stride == rows as isize * row_stride).then_some(Self { row_stride, ..self })
    }
}

/// The index of an element of a result.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub batch: usize,
    pub row: usize,
    pub column: usize,
}

/// A finished rectangle of a result, valid for the duration of a [`TileFn`] call.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tile {
    /// The element at (`row`, `column`). Those of an integer product are i32, and those of
    /// a product of doubles f64.
    pub data: *const f32,
    /// The distance between rows of `data`, in elements.
    pub stride: i64,
    /// The flattened batch index.
    pub batch: i64,
    /// The first row.
    pub row: i64,
    /// The number of rows, at least 1.
    pub rows: i64,
    /// The first column.
    pub column: i64,
    /// The number of columns, at least 1.
    pub columns: i64,
}

/// A consumer of tiles. Several threads call it at once, on disjoint tiles.
pub type TileFn = unsafe extern "C" fn(context: *const c_void, tile: *const Tile);

/// Where a result goes. Each element is delivered exactly once.
#[derive(Clone, Copy, Debug)]
pub enum Sink {
    /// To memory. It may be the very same memory as the residual, but overlaps no other input.
    Store(Rows<*mut f32>),
    /// To memory with adjacent rows, such as an image in planes. It overlaps no input, and takes
    /// only f32.
    Transposed {
        /// The memory, whose `row_stride` is the distance between columns of the result.
        to: Rows<*mut f32>,
        /// The rows in each matrix of `to`. Later rows go on in the next, as a convolution's next
        /// image does.
        height: usize,
        /// The instruction set that turns each tile.
        isa: Isa,
    },
    /// To a function, tile by tile, while each is in cache.
    Call {
        /// The consumer.
        function: TileFn,
        /// Its first argument.
        context: *const c_void,
    },
}

/// The steps that finish a result, in the order of the fields.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    /// Adds one value for each column. They are adjacent and need not be aligned.
    pub bias: Option<*const f32>,
    /// Adds one value for each element.
    pub residual: Option<Rows<*const f32>>,
    /// Raises to the first bound, then lowers to the second. NaN stays NaN.
    pub clamp: Option<(f32, f32)>,
    /// Takes the finished values.
    pub sink: Sink,
}

impl Epilogue {
    /// Delivers the result to `sink` unchanged.
    pub fn new(sink: Sink) -> Self {
        Self { bias: None, residual: None, clamp: None, sink }
    }

    /// The same epilogue for a result whose matrices of `rows` rows are treated as one tall matrix,
    /// if its strides allow that.
    pub(crate) fn stacked(mut self, rows: usize) -> Option<Self> {
        if let Some(residual) = &mut self.residual {
            *residual = residual.stacked(rows)?;
        }
        if let Sink::Store(to) = &mut self.sink {
            *to = to.stacked(rows)?;
        }
        Some(self)
    }

    /// Whether tiles pass through scratch on their way.
    pub(crate) fn is_staged(&self) -> bool {
        !matches!(self.sink, Sink::Store(_))
    }

    /// How a kernel finishes the tile that starts at `at`. If the sink cannot be written directly,
    /// the result is *staged*: the tile goes to the buffer `staging`, for [`Self::deliver`] to hand
    /// on.
    pub(crate) fn finish(&self, at: Position, staging: View) -> Finish {
        let out = match self.sink {
            Sink::Store(to) => View::new(to.data.wrapping_offset(to.offset(at)), to.row_stride, 1),
            Sink::Transposed { .. } | Sink::Call { .. } => staging,
        };
        let residual = self.residual.map(|r| (r.data.wrapping_offset(r.offset(at)), r.row_stride));
        let bias = self.bias.map(|bias| bias.wrapping_add(at.column));
        Finish { bias, residual, clamp: self.clamp, ..Finish::store(out) }
    }

    /// Hands a finished tile of `[rows, columns]` to the sink, if the result is staged.
    ///
    /// # Safety
    /// The sink is valid, and `staging` holds the tile.
    pub(crate) unsafe fn deliver(&self, at: Position, staging: View, [rows, columns]: [usize; 2]) {
        if let Sink::Transposed { to, height, isa } = self.sink {
            let mut done = 0;
            while done < rows {
                let (batch, row) = (at.batch + (at.row + done) / height, (at.row + done) % height);
                let corner = to.offset(Position { batch, row: at.column, column: row });
                let to = View::new(to.data.wrapping_offset(corner), to.row_stride, 1);
                let count = (rows - done).min(height - row);
                // SAFETY: the caller's promise.
                unsafe { copy(isa, staging.skip(done, 0).transposed(), to, [columns, count]) };
                done += count;
            }
        } else if let Sink::Call { function, context } = self.sink {
            let tile = Tile {
                data: staging.data,
                stride: staging.row_stride as i64,
                batch: at.batch as i64,
                row: at.row as i64,
                rows: rows as i64,
                column: at.column as i64,
                columns: columns as i64,
            };
            // SAFETY: the caller's promise.
            unsafe { function(context, &tile) };
        }
    }
}
