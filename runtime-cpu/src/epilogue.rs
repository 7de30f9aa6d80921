//! What happens to the result of a matrix product or a convolution.
//!
//! A result is indexed by (batch, row, column). For a matrix product these are the flattened batch
//! index, `m` and `n`. For a convolution the batch is 0, the row is the flattened (image, y, x) and
//! the column is the output channel.

use std::ffi::c_void;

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

/// A finished rectangle of a result, valid for the duration of a [`TileFn`] call.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tile {
    /// The element at (`row`, `column`).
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
}
