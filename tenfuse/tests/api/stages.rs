//! Snapshots of each stage of lowering. The numeric suite checks the same kinds of graph by value.

use std::sync::Arc;

use tenfuse::CompileOptions;
use tenfuse_backend_cranelift::CpuTarget;

use crate::graph;

/// Snapshots stages for a CPU with fixed features, so that they hold on any host.
fn snapshot(name: &str, text: &str, stages: &[&str]) {
    let options = CompileOptions::new().custom_target(Arc::new(CpuTarget::x86_64_avx2().unwrap()));
    for stage in stages {
        let printed = tenfuse::emit(&graph(text), stage, &options).unwrap();
        insta::assert_snapshot!(format!("{name}_{stage}"), printed);
    }
}

const ALL: &[&str] = &["optimized", "fused", "kernels", "bytecode"];

#[test]
fn bias_relu() {
    let text = "%x = input : f32[n, 8]
                %bias = weight 0.5 : f32[8]
                %sum = add %x, %bias
                %y = relu %sum
                output %y";
    snapshot("bias_relu", text, &["kernels", "clif"]);
}

#[test]
fn row_sum() {
    snapshot("row_sum", "%x = input : i32[n, 4]\n%y = reduce %x, sum, [1]\noutput %y", &["clif"]);
}

#[test]
fn dense_gelu_layer_norm() {
    let text = "%x = input : f32[b, s, 32]
                %w = weight normal(1, 0.1) : f32[32, 32]
                %bias = weight normal(2, 0.1) : f32[32]
                %product = matmul %x, %w
                %sum = add %product, %bias
                %active = gelu %sum
                %y = layer_norm %active, %bias, %bias, [-1]
                output %y";
    snapshot("dense", text, ALL);
}

#[test]
fn conv_batch_norm_pool() {
    let text = "%x = input : f32[n, 3, h, w]
                %w = weight normal(1, 0.1) : f32[32, 3, 3, 3]
                %p = weight uniform(2, 0.5, 1) : f32[32]
                %c = conv %x, %w, before=[1, 1], after=[1, 1], strides=[2, 2]
                %normal = batch_norm %c, %p, %p, %p, %p
                %active = relu %normal
                %y = mean %active, [2, 3]
                output %y";
    snapshot("conv", text, ALL);
}

#[test]
fn grouped_attention() {
    let text = "%q = input : f32[4, s, 8]
                %kv = input : f32[2, 1, t, 8]
                %repeated = broadcast %kv, [2, 2, t, 8]
                %v = reshape %repeated, [4, t, 8]
                %k = transpose %v
                %scores = matmul %q, %k
                %scaled = div %scores, 4
                %weights = softmax %scaled, [-1]
                %y = matmul %weights, %v
                output %y";
    snapshot("attention", text, ALL);
}

#[test]
fn refusals_are_shown() {
    let text = "%x = input : f32[n, n]
                %e = exp %x
                %turned = transpose %e
                %y = add %e, %turned
                output %y";
    snapshot("refusal", text, &["fused", "dot"]);
}
