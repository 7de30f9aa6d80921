//! The values that C sees.

use std::ffi::{c_char, c_void};

use tenfuse_ir::DType;

use crate::status::{Result, failure};

/// The element types, by their `tenfuse_dtype` less one. The order never changes.
const DTYPES: [DType; 13] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
};

pub fn dtype_code(dtype: DType) -> Result<i32> {
    let found = DTYPES.iter().zip(1..).find(|(known, _)| **known == dtype);
    found.map(|(_, code)| code).ok_or_else(|| failure!(Internal, "C has no name for {dtype}"))
}

pub fn dtype_of(code: i32) -> Result<DType> {
    let found = DTYPES.iter().zip(1..).find(|(_, known)| *known == code);
    found.map(|(dtype, _)| *dtype).ok_or_else(|| failure!(Argument, "there is no dtype {code}"))
}

/// `tenfuse_tensor`.
#[repr(C)]
pub struct TensorView {
    pub struct_size: usize,
    pub dtype: i32,
    pub rank: usize,
    pub shape: *const i64,
    pub data: *const c_void,
    pub bytes: usize,
}

/// `tenfuse_port`.
#[repr(C)]
pub struct PortView {
    pub struct_size: usize,
    pub name: *const c_char,
    pub dtype: i32,
    pub optional: i32,
    pub rank: usize,
    pub shape: *const i64,
    pub sizes: *const *const c_char,
}
