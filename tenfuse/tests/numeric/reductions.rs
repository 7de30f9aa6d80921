//! Reductions, softmax and the normalisations.

use tenfuse::DType;

use crate::harness::{Subject, agrees, graph, tensor};

#[test]
fn every_reduction_over_rows_columns_and_everything() {
    for (dtype, op) in ["f32", "f16", "f64", "i8", "i64", "u32"]
        .into_iter()
        .flat_map(|dtype| ["sum", "max", "min"].map(|op| (dtype, op)))
        .chain([("i32", "prod"), ("bool", "max"), ("bool", "min")])
    {
        let text = format!(
            "%x = input : {dtype}[n, m]
             %rows = reduce %x, {op}, [1]
             %columns = reduce %x, {op}, [0]
             %all = reduce %x, {op}, [0, 1]
             output %rows
             output %columns
             output %all"
        );
        agrees(&text, ["n", "m"], &[[5, 67], [130, 3], [0, 3], [3, 0], [1, 1]]);
    }
}

#[test]
fn few_long_rows_and_few_long_columns() {
    let text = "%x = input : f32[n, m]
                %square = mul %x, %x
                %rows = mean %square, [1]
                %columns = mean %square, [0]
                output %rows
                output %columns";
    agrees(text, ["n", "m"], &[[2, 70_001], [70_001, 2]]);
}

#[test]
fn a_maximum_keeps_nan() {
    let subject =
        Subject::new(graph("%x = input : f32[2, n]\n%y = reduce %x, max, [1]\noutput %y"), &[3]);
    for place in [0, 17, 40] {
        let mut values = [1.0; 82];
        values[place] = f64::NAN;
        let outputs =
            subject.check(&vec![("x".into(), tensor(DType::F32, &[2, 41], &values))]).unwrap();
        assert_eq!(format!("{:?}", outputs.get("y").unwrap()), "f32[2, 1] [NaN, 1.0]");
    }
}

#[test]
fn softmax_and_normalisations_over_any_axes() {
    for dtype in ["f32", "f16", "f64"] {
        for axes in ["[2]", "[1]", "[0, 2]"] {
            let ops = ["softmax", "log_softmax", "standardize", "rms_normalize", "l2_normalize"];
            let lines = ops.map(|op| format!("%{op} = {op} %x, {axes}\noutput %{op}\n")).concat();
            let text = format!("%x = input : {dtype}[b, 6, n]\n{lines}");
            agrees(&text, ["b", "n"], &[[3, 45], [2, 0], [2, 300]]);
        }
    }
}

#[test]
fn normalisation_layers_after_a_convolution() {
    let text = "%x = input : f32[n, 8, h, w]
                %w = weight normal(1, 0.3) : f32[12, 8, 1, 1]
                %scale = weight uniform(2, 0.5, 2) : f32[12]
                %bias = weight normal(3, 1) : f32[12]
                %c = conv %x, %w
                %group = group_norm %c, %scale, %bias, 4
                %instance = instance_norm %c, %scale, %bias
                %batch = batch_norm %c, %scale, %bias, %bias, %scale
                %kept = dropout %batch
                output %group
                output %instance
                output %kept";
    agrees(text, ["n", "h", "w"], &[[2, 5, 7], [1, 16, 16], [0, 2, 2]]);
}

#[test]
fn a_large_mean_does_not_swamp_the_variance() {
    let subject = Subject::new(
        graph("%x = input : f32[1, 64]\n%y = standardize %x, [1]\noutput %y"),
        &[0, 3],
    );
    let values: Vec<f64> = (0..64).map(|i| 8192.0 + f64::from(i % 2)).collect();
    let outputs =
        subject.check(&vec![("x".into(), tensor(DType::F32, &[1, 64], &values))]).unwrap();
    assert!((outputs.get("y").unwrap().values::<f32>().unwrap()[0] + 1.0).abs() < 1e-4);
}

#[test]
fn pooling() {
    let text = "%x = input : f32[n, 5, h, w]
                %padded = pad %x, -inf, before=[0, 0, 1, 1], after=[0, 0, 1, 0]
                %rows = window %padded, 2, 3, stride=2
                %both = window %rows, 3, 2, dilation=2
                %y = reduce %both, max, [4, 5]
                output %y";
    agrees(text, ["n", "h", "w"], &[[2, 9, 12], [1, 1, 2]]);
}

#[test]
fn scans_and_sorts() {
    for dtype in ["f32", "f16", "i16", "u64"] {
        let text = format!(
            "%x = input : {dtype}[n, m]
             %t = transpose %x
             %sums = scan %x, sum, 0
             %least = scan %t, min, 1
             %up = argsort %x, 1
             %down = argsort %x, 0, descending=true
             output %sums
             output %least
             output %up
             output %down"
        );
        agrees(&text, ["n", "m"], &[[7, 33], [0, 2]]);
    }
}

#[test]
fn whole_tensors_in_two_steps() {
    for (dtype, shape) in
        [("f32", "n, 3, 70"), ("f16", "n, n, 2"), ("f32", "131080"), ("i32", "2, 140000")]
    {
        let axes = Vec::from_iter(0..shape.split(',').count());
        let mut text = format!("%x = input : {dtype}[{shape}]");
        for op in ["sum", "min", "max"] {
            text += &format!("\n%{op} = reduce %x, {op}, {axes:?}\noutput %{op}");
        }
        let calls: &[_] = if shape.contains('n') { &[[0], [1], [9]] } else { &[[0]] };
        agrees(&text, ["n"], calls);
    }
}
