//! Quantised and packed tensors.

use tenfuse::ops::{BlockOptions, ConvOptions, PerAxis, QuantizeOptions};
use tenfuse::{DType, Size, Var};

use crate::nn::table::table;

table! {
    quantize_linear(
        x: Var, scale: Var, zero_point: Option<Var>;
        options: QuantizeOptions { axis: i64, block_size: Option<usize>, dtype: Option<DType> }
    ) -> Var;
    dequantize_linear(
        codes: Var, scale: Var, zero_point: Option<Var>;
        options: QuantizeOptions { axis: i64, block_size: Option<usize>, dtype: Option<DType> }
    ) -> Var;
    dynamic_quantize_linear(x: Var) -> [Var; 3];
    matmul_integer(a: Var, b: Var, a_zero_point: Option<Var>, b_zero_point: Option<Var>) -> Var;
    conv_integer(
        x: Var, weight: Var, x_zero_point: Option<Var>, weight_zero_point: Option<Var>, groups: usize;
        options: ConvOptions { stride: PerAxis, padding: PerAxis, dilation: PerAxis }
    ) -> Var;
    matmul_nbits(
        x: Var, codes: Var, scales: Var, zero_points: Option<Var>;
        options: BlockOptions { bits: usize, block_size: usize, round_input: bool }
    ) -> Var;
    dequantize_gguf(data: Var, format: &String, shape: &Vec<Size>) -> Var;
    pack_bits(codes: Var, bits: usize, dim: i64, dtype: DType) -> Var;
    unpack_bits(words: Var, bits: usize, count: Size, dim: i64) -> Var;
}
