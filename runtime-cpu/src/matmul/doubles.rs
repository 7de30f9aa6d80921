//! Matrix products in f64.
//!
//! To the driver, the panels and the register tile, a row of `n` doubles is one of `2 n` words. Only
//! the multiply-add, and the copies that separate neighbouring columns, know otherwise.

use std::ffi::c_void;

use super::{Matmul, multiply};
use crate::format::Format;
use crate::{Context, Epilogue, Error, Rows, Sink, Tile, TileFn};

/// Computes a batch of matrix products in which every element is an f64, and every stride counts
/// those. Packed weights come from [`PackPlan::doubles`](crate::PackPlan::doubles).
///
/// # Safety
/// As for [`matmul()`](crate::matmul()).
pub unsafe fn double_matmul(context: &mut Context, op: &Matmul, sink: Sink) -> Result<(), Error> {
    let consumer;
    let sink = match sink {
        Sink::Store(Rows { data, batch_stride, row_stride }) => {
            Sink::Store(Rows { data, batch_stride: 2 * batch_stride, row_stride: 2 * row_stride })
        }
        Sink::Transposed { .. } => {
            return Err(Error::Invalid("doubles cannot be stored transposed"));
        }
        Sink::Call { function, context } => {
            consumer = (function, context);
            Sink::Call { function: in_doubles, context: (&raw const consumer).cast() }
        }
    };
    // SAFETY: the caller's promise.
    unsafe { multiply(context, op, Format::F64, &Epilogue::new(sink)) }
}

/// Hands a tile of words on as one of doubles.
unsafe extern "C" fn in_doubles(consumer: *const c_void, tile: *const Tile) {
    // SAFETY: `double_matmul` passes a function with its context, and the driver a tile.
    unsafe {
        let ((function, context), words) = (*consumer.cast::<(TileFn, *const c_void)>(), *tile);
        let [stride, column, columns] = [words.stride, words.column, words.columns].map(|n| n / 2);
        function(context, &Tile { stride, column, columns, ..words });
    }
}
