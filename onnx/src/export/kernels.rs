//! The types that an operator lacks, in the standard or in ONNX Runtime's kernels for the CPU.

use tenfuse_ir::DType::{self, BF16, Bool, F32, I8, I16, I32, I64, U8, U16, U32, U64};

/// The type that an operator works in, to give the same result for operands of `dtype`.
///
/// i64 stands in for u64 only where order plays no part. f16 stays, since runtimes widen it themselves.
pub(super) fn stand_in(op: &str, dtype: DType) -> DType {
    match (op, dtype) {
        (
            "Concat" | "Gather" | "GatherElements" | "GatherND" | "Reshape" | "Slice" | "Squeeze"
            | "Transpose" | "Unsqueeze",
            _,
        ) => dtype,
        (_, BF16) => F32,
        ("Less" | "LessOrEqual" | "Where" | "ReduceMax" | "ReduceMin", Bool) => U8,
        ("Max" | "Min" | "Pad" | "Where" | "ReduceMax" | "ReduceMin", I16 | U16) => I32,
        ("Where", I8) => I32,
        ("Where" | "ReduceMax" | "ReduceMin", U32) | ("Where", U64) => I64,
        ("ReduceSum", I32) => I64,
        ("Neg", U8 | U16 | U32 | U64) => I64,
        ("CumSum" | "MatMul" | "ReduceSum", I8 | I16 | U8 | U16 | U32 | U64) => I64,
        _ => dtype,
    }
}
