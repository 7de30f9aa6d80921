//! Matrix products, convolutions and attention, with their epilogues.

use tenfuse::DType;

use crate::harness::{Rng, Subject, agrees, graph, tensor};

#[test]
fn dense_layers_with_each_kind_of_epilogue() {
    for dtype in ["f32", "f16", "bf16", "f64"] {
        let text = format!(
            "%x = input : {dtype}[b, s, 72]
             %w = weight normal(1, 0.1) : {dtype}[72, 72]
             %stored = weight normal(2, 0.1) : {dtype}[37, 72]
             %bias = weight normal(3, 0.5) : {dtype}[72]
             %product = matmul %x, %w
             %biased = add %product, %bias
             %residual = add %biased, %x
             %clipped = clip %residual, -1, 1.5
             %turned = transpose %stored
             %second = matmul %clipped, %turned
             %activated = gelu %second
             %columns = permute %activated, [0, 2, 1]
             output %second
             output %columns"
        );
        agrees(&text, ["b", "s"], &[[1, 1], [1, 3], [2, 35], [0, 4]]);
    }
}

#[test]
fn batched_products_of_any_size() {
    for dtype in ["f32", "f16", "i32"] {
        let text = format!(
            "%a = input : {dtype}[b, 1, k, m]
             %b = input : {dtype}[2, k, n]
             %turned = transpose %a
             %y = matmul %turned, %b
             output %y"
        );
        let calls = [[2, 5, 7, 3], [1, 1, 130, 70], [1, 33, 64, 1], [1, 66, 40, 72], [2, 3, 0, 4]];
        agrees(&text, ["b", "m", "k", "n"], &calls);
    }
}

#[test]
fn convolutions() {
    let geometries = [
        (3, "16, 3, 7, 7", "before=[3, 3], after=[3, 3], strides=[2, 2]"),
        (16, "24, 16, 1, 1", "strides=[2, 1]"),
        (32, "32, 32, 3, 3", "before=[1, 1], after=[1, 1]"),
        (6, "4, 3, 3, 2", "before=[0, 2], after=[2, 1], dilations=[1, 2], groups=2"),
        (20, "20, 1, 5, 5", "before=[2, 2], after=[2, 2], strides=[2, 2], groups=20"),
        (4, "8, 1, 3, 3", "before=[1, 1], after=[1, 1], groups=4"),
    ];
    for (dtype, (channels, filter, attributes)) in
        ["f32", "f16"].into_iter().flat_map(|d| geometries.map(|g| (d, g)))
    {
        let outputs = filter.split(',').next().unwrap();
        let text = format!(
            "%x = input : {dtype}[n, {channels}, h, w]
             %w = weight normal(1, 0.1) : {dtype}[{filter}]
             %bias = weight normal(2, 0.5) : {dtype}[{outputs}, 1, 1]
             %mix = input : {dtype}[5, {outputs}, 1, 1]
             %c = conv %x, %w, {attributes}
             %biased = add %c, %bias
             %active = relu %biased
             %y = conv %active, %mix
             output %y"
        );
        agrees(&text, ["n", "h", "w"], &[[2, 9, 14], [1, 1, 1], [0, 3, 3]]);
    }
}

#[test]
fn convolutions_in_one_and_three_dimensions() {
    let text = "%line = input : f32[n, 10, t]
                %volume = input : f32[n, 2, 3, 4, t]
                %w1 = weight normal(1, 0.2) : f32[7, 10, 3]
                %w3 = weight normal(2, 0.2) : f32[4, 1, 2, 2, 3]
                %a = conv %line, %w1, before=[1], after=[1], strides=[2]
                %b = conv %volume, %w3, before=[1, 0, 1], after=[0, 0, 1], groups=2
                output %a
                output %b";
    agrees(text, ["n", "t"], &[[2, 21], [1, 1]]);
}

/// Attention as PyTorch's newer exporter spells it, with 2 key heads for 6 query heads.
fn grouped_attention(dtype: &str) -> String {
    format!(
        "%q = input : {dtype}[b, 6, s, 16]
         %k = input : {dtype}[b, 2, 1, t, 16]
         %v = input : {dtype}[b, 2, 1, t, 24]
         %mask = input : {dtype}[b, 1, s, t]
         %k3 = broadcast %k, [b, 2, 3, t, 16]
         %v3 = broadcast %v, [b, 2, 3, t, 24]
         %keys = reshape %k3, [6*b, t, 16]
         %values = reshape %v3, [b, 6, t, 24]
         %turned = transpose %keys
         %columns = reshape %turned, [b, 6, 16, t]
         %left = mul %q, 0.5
         %right = mul %columns, 0.5
         %scores = matmul %left, %right
         %masked = add %scores, %mask
         %weights = softmax %masked, [3]
         %nan = ne %weights, %weights
         %clean = select %nan, 0, %weights
         %heads = matmul %clean, %values
         %rows = permute %heads, [0, 2, 1, 3]
         %y = reshape %rows, [b, s, 144]
         output %y"
    )
}

#[test]
fn attention_with_grouped_queries() {
    for dtype in ["f32", "f16", "f64"] {
        agrees(
            &grouped_attention(dtype),
            ["b", "s", "t"],
            &[[2, 5, 9], [1, 1, 150], [1, 40, 70], [1, 2, 0]],
        );
    }
}

#[test]
fn a_fully_masked_row_is_zero_or_the_mean_of_the_values() {
    let subject = Subject::new(graph(&grouped_attention("f32")), &[0, 3]);
    let mut inputs = Rng(1).inputs(&subject.graph, &[("b", 1), ("s", 3), ("t", 2)]);
    let (lowest, never) = (f64::from(f32::MIN), f64::NEG_INFINITY);
    inputs[3].1 = tensor(DType::F32, &[1, 1, 3, 2], &[never, never, lowest, lowest, never, 0.0]);
    let outputs = subject.check(&inputs).unwrap();
    let (y, v) =
        (outputs.get("y").unwrap().values::<f32>().unwrap(), inputs[2].1.values::<f32>().unwrap());
    assert_eq!([y[0], y[144], y[288]], [0.0, f32::midpoint(v[0], v[24]), v[24]]);
}

#[test]
fn the_example_encoder() {
    let text = include_str!("../../../examples/encoder.tfir").trim_start_matches("tfir 1");
    agrees(text, ["batch", "length"], &[[1, 1], [2, 19]]);
}
