//! Asking the processor for the features that an object names.

/// Whether a feature, as Cranelift names it, is usable here. One that is unknown is not.
#[cfg(target_arch = "x86_64")]
pub fn is_present(feature: &str) -> bool {
    match feature {
        "sse3" => is_x86_feature_detected!("sse3"),
        "ssse3" => is_x86_feature_detected!("ssse3"),
        "sse41" => is_x86_feature_detected!("sse4.1"),
        "sse42" => is_x86_feature_detected!("sse4.2"),
        "popcnt" => is_x86_feature_detected!("popcnt"),
        "cmpxchg16b" => is_x86_feature_detected!("cmpxchg16b"),
        "avx" => is_x86_feature_detected!("avx"),
        "avx2" => is_x86_feature_detected!("avx2"),
        "fma" => is_x86_feature_detected!("fma"),
        "bmi1" => is_x86_feature_detected!("bmi1"),
        "bmi2" => is_x86_feature_detected!("bmi2"),
        "lzcnt" => is_x86_feature_detected!("lzcnt"),
        "avx_vnni" => is_x86_feature_detected!("avxvnni"),
        "avx512f" => is_x86_feature_detected!("avx512f"),
        "avx512dq" => is_x86_feature_detected!("avx512dq"),
        "avx512vl" => is_x86_feature_detected!("avx512vl"),
        "avx512vbmi" => is_x86_feature_detected!("avx512vbmi"),
        "avx512vnni" => is_x86_feature_detected!("avx512vnni"),
        "avx512bitalg" => is_x86_feature_detected!("avx512bitalg"),
        _ => false,
    }
}

/// Whether a feature, as Cranelift names it, is usable here. One that is unknown is not.
#[cfg(target_arch = "aarch64")]
pub fn is_present(feature: &str) -> bool {
    use std::arch::is_aarch64_feature_detected;
    match feature {
        "lse" => is_aarch64_feature_detected!("lse"),
        "pauth" => is_aarch64_feature_detected!("paca"),
        "fp16" => is_aarch64_feature_detected!("fp16"),
        "dotprod" => is_aarch64_feature_detected!("dotprod"),
        "i8mm" => is_aarch64_feature_detected!("i8mm"),
        _ => false,
    }
}

/// No feature of this architecture is known.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn is_present(_feature: &str) -> bool {
    false
}
