//! Faults inside kernels.

use cudarc::driver::sys::CUresult::{self, *};

use crate::harness::{code, config, isolated};

/// Runs a body, on 20 blocks of 64 threads, 101 floats and 256 bytes of dynamic shared memory, with
/// `@` replaced first by what is right and then by what is wrong.
fn catches(body: &str, [right, wrong]: [&str; 2], error: CUresult, message: &str) {
    isolated(&["cuda-sim: kernel planted: ", message], |gpu| {
        let run =
            |text| gpu.run("float", &body.replace('@', text), &[1f32; 101], config(20, 64, 256));
        run(right).unwrap();
        assert_eq!(code(run(wrong)), error);
        assert_eq!(code(gpu.stream.synchronize()), error, "a fault lasts");
    });
}

#[test]
fn write_just_past_an_allocation() {
    let message = "write of 4 bytes at offset 404 of an allocation of 404 bytes";
    catches(
        "if (blockIdx.x == 9 && t == 0) x[@] = 2;",
        ["n - 1", "n"],
        CUDA_ERROR_ILLEGAL_ADDRESS,
        message,
    );
}

#[test]
fn read_just_before_an_allocation() {
    catches(
        "x[1] = __ldg(x + @);",
        ["0", "-1"],
        CUDA_ERROR_ILLEGAL_ADDRESS,
        "read of 4 bytes at offset -4",
    );
}

#[test]
fn vector_that_straddles_the_end() {
    let body = "float4 v = ((float4*)x)[@]; x[0] = v.x + v.w;";
    catches(body, ["24", "25"], CUDA_ERROR_ILLEGAL_ADDRESS, "read of 16 bytes at offset 400");
}

#[test]
fn atomic_past_an_allocation() {
    catches("atomicAdd(x + @, 1);", ["n - 1", "n"], CUDA_ERROR_ILLEGAL_ADDRESS, "atomic update");
}

#[test]
fn fault_in_a_kernel_that_has_run_long_enough_to_be_optimised() {
    let body = "float sum = 0;
        for (int i = 0; i < 10000; ++i) sum += x[i % 100];
        if (blockIdx.x == 0) x[@] = sum;";
    catches(body, ["n - 1", "n"], CUDA_ERROR_ILLEGAL_ADDRESS, "at offset 404");
}

#[test]
fn index_past_a_row_of_a_shared_array() {
    let body = "__shared__ float tile[3][32];\ntile[t / 32][t % 32 + @] = 1;";
    let message = "array index at `tile[t / 32][t % 32 + 1] = 1;`";
    catches(body, ["0", "1"], CUDA_ERROR_ILLEGAL_ADDRESS, message);
}

#[test]
fn pointer_past_static_shared_memory() {
    let body = "__shared__ float tile[64]; float* p = tile; p[t + @] = 1;";
    catches(body, ["0", "1"], CUDA_ERROR_ILLEGAL_ADDRESS, "offset 256 of shared memory");
}

#[test]
fn pointer_past_dynamic_shared_memory() {
    let body = "TF_DYNAMIC_SHARED(bytes); ((float*)bytes)[t + @] = 1;";
    catches(body, ["0", "1"], CUDA_ERROR_ILLEGAL_ADDRESS, "offset 256 of shared memory");
}

#[test]
fn misaligned_vector_load() {
    let body = "float4 v = *(const float4*)(x + @); x[0] = v.y;";
    catches(body, ["4", "2"], CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access at `float4 v");
}

#[test]
fn misaligned_vector_store() {
    let body = "*(float2*)(x + @) = make_float2(1, 2);";
    catches(body, ["2", "1"], CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access");
}

#[test]
fn missing_barrier_after_a_write() {
    let body = "__shared__ float s[64]; s[t] = t; @; x[t] = s[63 - t];";
    catches(body, ["__syncthreads()", ""], CUDA_ERROR_LAUNCH_FAILED, "missing barrier");
}

#[test]
fn missing_barrier_before_a_tile_is_refilled() {
    let body = "TF_DYNAMIC_SHARED(s);
        for (int i = 0; i < 2; ++i) { s[t] = i; __syncthreads(); x[t] = s[0]; @; }";
    catches(body, ["__syncthreads()", ""], CUDA_ERROR_LAUNCH_FAILED, "missing barrier");
}

#[test]
fn warp_barrier_orders_only_its_warp() {
    let body = "__shared__ float s[64]; s[t] = t; __syncwarp(); x[t] = s[t ^ @];";
    catches(body, ["31", "32"], CUDA_ERROR_LAUNCH_FAILED, "missing barrier");
}

#[test]
fn missing_warp_barrier() {
    let body = "__shared__ float s[64]; s[t] = t; @; x[t] = s[t ^ 1];";
    catches(body, ["__syncwarp()", ""], CUDA_ERROR_LAUNCH_FAILED, "missing barrier");
}

#[test]
fn shared_atomics_race_only_with_plain_accesses() {
    let body =
        "__shared__ int s; if (t == 0) s = 0; __syncthreads(); atomicAdd(&s, 1); @; x[t] = s;";
    catches(body, ["__syncthreads()", ""], CUDA_ERROR_LAUNCH_FAILED, "missing barrier");
}

#[test]
fn barrier_that_a_warp_skips() {
    catches("if (t < @) __syncthreads();", ["64", "32"], CUDA_ERROR_LAUNCH_FAILED, "has ended");
}

#[test]
fn different_barriers() {
    let body = "if (t < @) __syncthreads();\nelse __syncthreads();";
    catches(body, ["64", "32"], CUDA_ERROR_LAUNCH_FAILED, "waits at `else __syncthreads();`");
}

#[test]
fn shuffle_that_some_lanes_skip() {
    let body = "if (t < @) x[t] = __shfl_xor_sync(~0u, t, 1);";
    catches(body, ["32", "16"], CUDA_ERROR_LAUNCH_FAILED, "diverges");
}

#[test]
fn partial_mask() {
    catches("x[t] = __shfl_sync(@, t, 0);", ["~0u", "0xffff"], CUDA_ERROR_LAUNCH_FAILED, "mask");
}

#[test]
fn division_by_zero() {
    catches("x[t] = n / (t + @);", ["1", "0"], CUDA_ERROR_LAUNCH_FAILED, "division by zero");
}
