//! The wide emitter: x86-64 code with vectors of 256 or 512 bits, which Cranelift lacks.
//!
//! It takes the IR that `lower` writes for Cranelift, with more lanes. `select` turns that into
//! instructions on virtual registers, regalloc2 gives those registers, and `encode` has iced-x86
//! write the bytes. It knows only the operations that kernels commonly need. It declines a function
//! with any other, which Cranelift then compiles.
//!
//! A vector of 64-bit elements takes two registers, its *parts*. The IR is in a dialect:
//!
//! | Instruction | Means |
//! |---|---|
//! | `fmax a, b` and `fmin a, b` | `b`, unless `a` lies beyond it |
//! | `rotl v, n` | Lane `i` is lane `i ^ n` of `v` |
//! | `rotr v, w` | Lane `i` is the lane of `v` that the low bits of lane `i` of `w` give |
//! | `ushr v, w`, for a vector `w` | Each lane is shifted by its own count |
//! | Extensions, reductions, promotions and demotions | The same on each lane of a vector |
//! | `bitselect` | Its mask has lanes of all zeros or all ones |
//! | A load or a store in [`Lowered::masks`] | It touches only the lanes of that mask |

mod code;
mod encode;
mod lanes;
mod scalar;
mod select;
mod table;
#[cfg(test)]
pub mod trial;
mod vector;

use regalloc2::RegallocOptions;
use tenfuse_ir::{Result, error};

use crate::codegen::Compiled;
use crate::lower::Lowered;

/// Compiles a function with vectors of `lanes`, unless it has an operation that is not known here.
pub fn compile(lowered: &Lowered, lanes: usize, listing: bool) -> Result<Option<Compiled>> {
    let Some(code) = select::select(lowered, lanes) else { return Ok(None) };
    let options = RegallocOptions { validate_ssa: cfg!(debug_assertions), ..Default::default() };
    let allocation = regalloc2::run(&code, &code::registers(), &options);
    let allocation = allocation.map_err(|why| error!(Internal, "allocating registers: {why}"))?;
    let encoded = encode::encode(&code, &allocation, listing);
    encoded.map(Some).map_err(|why| error!(Internal, "encoding an instruction: {why}"))
}
