//! Kernels that are right give the right answers. None faults, so these share a process.

use std::collections::BTreeSet;

use half::{bf16, f16};

use crate::harness::{Gpu, config};

/// The value of an expression in each of 64 threads.
fn each_thread(expression: &str) -> Vec<i32> {
    Gpu::new().run("int", &format!("x[t] = {expression};"), &[0; 64], config(1, 64, 0)).unwrap()
}

#[test]
fn shuffles_and_votes() {
    type Expected = fn(i32) -> i32;
    let cases: [(&str, Expected); 8] = [
        ("__shfl_sync(~0u, t, 11, 8)", |t| t / 8 * 8 + 3),
        ("__shfl_up_sync(~0u, t, 3)", |t| if t % 32 < 3 { t } else { t - 3 }),
        ("__shfl_down_sync(~0u, (double)t, 5, 16)", |t| if t % 16 < 11 { t + 5 } else { t }),
        ("__shfl_xor_sync(~0u, __shfl_xor_sync(~0u, t, 16), 1)", |t| t ^ 17),
        ("__ballot_sync(~0u, t == 2 || t == 35)", |t| if t < 32 { 4 } else { 8 }),
        ("__any_sync(~0u, t == 3) + 2 * __all_sync(~0u, t > 3)", |t| 1 + t / 32),
        ("__syncthreads_count(t % 4 == 0)", |_| 16),
        ("__syncthreads_or(t == 3) + 2 * __syncthreads_and(t > 3)", |_| 1),
    ];
    for (expression, expected) in cases {
        assert_eq!(each_thread(expression), Vec::from_iter((0..64).map(expected)), "{expression}");
    }
}

#[test]
fn conversions_to_integers_saturate() {
    let got = each_thread("__float2int_rz(t == 0 ? sqrtf(-n) : (t - 2) * 3e9f - 1.5f)");
    assert_eq!(got[..4], [0, i32::MIN, -1, i32::MAX]);
}

#[test]
fn inexact_functions_err_both_ways_by_their_documented_bounds() {
    type Exact = fn(f64) -> f64;
    let cases: [(&str, Exact, i32); 9] = [
        ("expf(v)", f64::exp, 2),
        ("expm1f(v)", f64::exp_m1, 1),
        ("logf(v)", f64::ln, 1),
        ("log1pf(v)", f64::ln_1p, 1),
        ("sinf(v)", f64::sin, 2),
        ("tanhf(v)", f64::tanh, 2),
        ("powf(v, 5)", |x| x.powi(5), 4),
        ("__expf(v)", f64::exp, 4),
        ("sqrtf(v)", f64::sqrt, 0),
    ];
    let inputs: Vec<f32> = (0..32_u8).map(|t| 2.0 + f32::from(t) / 64.0).collect();
    let stores = cases.iter().zip(0..).map(|(case, at)| format!("x[{at} * 32 + t] = {};", case.0));
    let body = format!("const float v = x[t]; {}", stores.collect::<Vec<_>>().concat());
    let run = || Gpu::new().run("float", &body, &inputs.repeat(9), config(1, 32, 0)).unwrap();
    let results = run();
    assert_eq!(results, run());
    for ((name, exact, ulps), got) in cases.into_iter().zip(results.chunks(32)) {
        let rounded = inputs.iter().map(|&x| exact(x.into()) as f32);
        let errors = got.iter().zip(rounded).map(|(a, b)| a.to_bits() as i32 - b.to_bits() as i32);
        assert_eq!(errors.collect::<BTreeSet<_>>(), [-ulps, ulps].into(), "{name}");
    }
}

#[test]
fn a_power_in_f64_can_fall_short_of_a_whole_number() {
    let body = "x[t] = pow(2.0, x[t]);";
    let exponents: Vec<f64> = (1..=32).map(f64::from).collect();
    let powers = Gpu::new().run("double", body, &exponents, config(1, 32, 0)).unwrap();
    let exact = (1..=32).map(|n| (1_u64 << n) as f64);
    let errors = powers.iter().zip(exact).map(|(a, b)| a.to_bits() as i64 - b.to_bits() as i64);
    assert_eq!(errors.collect::<BTreeSet<_>>(), [-2, 2].into());
}

#[test]
fn inexact_functions_keep_their_special_values_and_their_range() {
    let holds = each_thread(
        "expf(t - t) == 1 && logf(n / 64) == 0 && tanhf(t + 20) == 1 && erf(-6.0 - t) == -1
         && isinf(expf(t + 90)) && isnan(logf(-n)) && expf(-103 - t / 128.0f) > 0
         && tanhf(8 + t / 64.0f) <= 1 && sinf(-t) == -sinf(t)",
    );
    assert_eq!(holds, [1; 64]);
}

#[test]
fn shared_memory_starts_poisoned_in_each_block() {
    let body = "__shared__ int s; TF_DYNAMIC_SHARED(d); x[blockIdx.x] = s + d[0]; s = d[0] = 0;";
    assert_eq!(Gpu::new().run("int", body, &[0; 3], config(3, 1, 1)).unwrap(), [254; 3]);
}

#[test]
fn every_thread_of_a_large_grid_runs_once() {
    let body = "int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
        x[1 + block * 60 + thread] += 1;
        atomicAdd(x, 1);";
    let mut config = config(0, 0, 0);
    (config.grid_dim, config.block_dim) = ((50, 20, 7), (5, 4, 3));
    let got = Gpu::new().run("int", body, &vec![0; 420_001], config).unwrap();
    assert_eq!(got[0], 420_000);
    assert!(got[1..].iter().all(|&count| count == 1));
}

#[test]
fn half_conversions_match_the_half_crate() {
    // Every f16, the ties between neighbours, and the floats on each side of those.
    let finite = (0..=u16::MAX).map(f16::from_bits).filter(|x| !x.is_nan());
    let around = finite.flat_map(|x| {
        let next = f16::from_bits(x.to_bits() + 1).to_f32().clamp(-65_536.0, 65_536.0);
        let tie = (x.to_f32() + next) / 2.0;
        [x.to_f32(), tie.next_down(), tie, tie.next_up()]
    });
    let inputs: Vec<f32> = around.filter(|x| !x.is_nan()).collect();
    let convert = |expression: &str, expected: fn(f32) -> f32| {
        let body = format!("for (int i = t; i < n; i += 32) x[i] = {expression};");
        let got = Gpu::new().run("float", &body, &inputs, config(1, 32, 0)).unwrap();
        for (&input, got) in inputs.iter().zip(got) {
            assert_eq!(got.to_bits(), expected(input).to_bits(), "{input}");
        }
    };
    convert("tf_f16_to_f32(tf_f32_to_f16(x[i]))", |x| f16::from_f32(x).to_f32());
    convert("__int_as_float(tf_f32_to_bf16(x[i]) << 16)", |x| bf16::from_f32(x).to_f32());
}

/// Multiplies a 16 x k matrix by a k x 8 one, loading fragments as the PTX manual lays them out.
fn check_mma(k: usize, function: &str, load: &str) {
    let body = format!(
        "const int k = {k}, g = t / 4, first = t % 4 * k / 8;
        const float *left = x + 128, *right = left + 16 * k;
        auto load = [](const float* p, int step) -> unsigned {{ return {load}; }};
        unsigned a[4], b[2];
        for (int i = 0; i < 4; ++i) a[i] = load(left + (g + i % 2 * 8) * k + first + i / 2 * k / 2, 1);
        for (int i = 0; i < 2; ++i) b[i] = load(right + (first + i * k / 2) * 8 + g, 8);
        float c[4] = {{1, 1, 1, 1}};
        {function}(c, a, b);
        for (int i = 0; i < 4; ++i) x[(g + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = c[i];"
    );
    let x: Vec<f32> = (0..128 + 24 * k).map(|i| (i * i % 23) as f32 - 11.0).collect();
    let (left, right) = x[128..].split_at(16 * k);
    let element =
        |i: usize| (0..k).map(|j| left[i / 8 * k + j] * right[j * 8 + i % 8]).sum::<f32>();
    let got = Gpu::new().run("float", &body, &x, config(1, 32, 0)).unwrap();
    assert_eq!(got[..128], Vec::from_iter((0..128).map(|i| 1.0 + element(i))), "{function}");
}

#[test]
fn matrix_instructions() {
    check_mma(16, "tf_mma_f16", "tf_f32_to_f16(p[0]) | tf_f32_to_f16(p[step]) << 16");
    check_mma(16, "tf_mma_bf16", "tf_f32_to_bf16(p[0]) | tf_f32_to_bf16(p[step]) << 16");
    check_mma(8, "tf_mma_tf32", "__float_as_uint(p[0])");
}

/// The twins look fragments up from rows and columns. Here they are filled the other way, by the PTX
/// manual's own formulas for the row and the column of `a_i` and of `b_i`.
#[test]
fn matrix_instructions_on_bytes_and_of_sm_75() {
    let cases = [
        (
            [16, 8],
            ["unsigned short", "tf_f32_to_f16", "float"],
            ["i < 2 ? g : g + 8", "q * 2 + (i & 1)", "q * 2 + i"],
            "tf_mma_f16_m16n8k8(c, a, b[0])",
        ),
        (
            [8, 16],
            ["signed char", "(int)", "unsigned"],
            ["g", "q * 4 + i", "q * 4 + i"],
            "tf_mma_m8n8k16(T(), T(), c, a[0], b[0])",
        ),
        (
            [16, 32],
            ["signed char", "(int)", "unsigned"],
            [
                "i < 4 || (8 <= i && i < 12) ? g : g + 8",
                "q * 4 + (i & 3) + (i < 8 ? 0 : 16)",
                "q * 4 + (i & 3) + (i < 4 ? 0 : 16)",
            ],
            "tf_mma_m16n8k32(T(), T(), c, a, b)",
        ),
    ];
    for ([m, k], [element, convert, sum], [a_row, a_column, b_row], call) in cases {
        let body = format!(
            "typedef {element} T;
            const int m = {m}, k = {k}, g = t >> 2, q = t % 4;
            const float *left = x + 128, *right = left + m * k;
            unsigned a[4], b[2];
            for (int i = 0; i < m * k / 32; ++i) ((T*)a)[i] = {convert}(left[({a_row}) * k + {a_column}]);
            for (int i = 0; i < k / 4; ++i) ((T*)b)[i] = {convert}(right[({b_row}) * 8 + g]);
            {sum} c[4] = {{1, 1, 1, 1}};
            {call};
            for (int i = 0; i < m / 4; ++i) x[(i < 2 ? g : g + 8) * 8 + q * 2 + (i & 1)] = (int)c[i];"
        );
        let x: Vec<f32> = (0..128 + (m + 8) * k).map(|i| (i * i % 23) as f32 - 11.0).collect();
        let (left, right) = x[128..].split_at(m * k);
        let element =
            |i: usize| (0..k).map(|j| left[i / 8 * k + j] * right[j * 8 + i % 8]).sum::<f32>();
        let got = Gpu::new().run("float", &body, &x, config(1, 32, 0)).unwrap();
        assert_eq!(got[..m * 8], Vec::from_iter((0..m * 8).map(|i| 1.0 + element(i))), "{call}");
    }
}
