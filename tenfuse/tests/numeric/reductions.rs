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

#[test]
fn an_extreme_of_halves_equals_one_of_them() {
    let values = Vec::from_iter((0..12).map(|at| 1.0 + f64::from(2 * at + 9) / 128.0));
    for (op, expected) in [("max", 11), ("min", 0)] {
        for (ty, shape, axes) in [("2, n", &[2, 6][..], "0, 1"), ("n", &[12], "0")] {
            let text = format!(
                "%x = input : bf16[{ty}]\n%squares = mul %x, %x
                 %extreme = reduce %squares, {op}, [{axes}]\n%each = cast %squares, f32
                 %wide = cast %extreme, f32\n%y = eq %each, %wide\noutput %y"
            );
            let inputs = vec![("x".into(), tensor(DType::BF16, shape, &values))];
            let outputs = Subject::new(graph(&text), &[3]).check(&inputs).unwrap();
            let found = outputs.get("y").unwrap().scalars().position(|x| x.to_f64() == 1.0);
            assert_eq!(found, Some(expected), "{text}");
        }
    }
}

#[test]
fn one_long_axis_of_any_length() {
    for op in ["sum", "max", "min"] {
        let text =
            format!("%x = input : f32[n]\n%a = abs %x\n%y = reduce %a, {op}, [0]\noutput %y");
        agrees(&text, ["n"], &[[0], [1], [9], [16_383], [16_384], [131_101]]);
    }
}

#[test]
fn windows_that_overlap() {
    for (dtype, op, fill) in [("f32", "max", "-inf"), ("f32", "sum", "0"), ("u8", "min", "255")] {
        for (size, stride) in [(2, 2), (3, 1), (5, 1), (9, 2)] {
            let text = format!(
                "%x = input : {dtype}[3, h, w]
                 %padded = pad %x, {fill}, before=[0, 4, 4], after=[0, 4, 4]
                 %rows = window %padded, 1, {size}, stride={stride}
                 %both = window %rows, 2, {size}, stride={stride}
                 %y = reduce %both, {op}, [3, 4]
                 output %y"
            );
            agrees(&text, ["h", "w"], &[[1, 1], [7, 21], [20, 40]]);
        }
    }
}

#[test]
fn points_that_a_condition_leaves_out() {
    let text = "%x = input : f32[m, k, n]
                %row = input : bool[m, 1, 1]
                %column = input : bool[1, k, 1]
                %spare = or %row, %column
                %summed = select %spare, 0, %x
                %sums = reduce %summed, sum, [0, 1]
                %both = and %row, %column
                %compared = select %both, %x, -inf
                %most = reduce %compared, max, [0, 1, 2]
                output %sums
                output %most";
    agrees(text, ["m", "k", "n"], &[[5, 7, 19], [2, 300, 40], [0, 3, 8], [9, 1, 1]]);
}

#[test]
fn pixels_that_are_sampled_with_all_their_channels() {
    let text = "%x = input : f32[19, 4, 5]
                %sized = input : bool[n]
                %points = iota n
                %y = rem %points, 4
                %across = rem %points, 5
                %rows = broadcast %y, [19, n]
                %columns = broadcast %across, [19, n]
                %picked = gather %x, %rows, %columns, [0, index, index]
                %total = reduce %picked, sum, [1]
                output %picked
                output %total";
    agrees(text, ["n"], &[[0], [3], [70]]);
    agrees(&text.replace("iota n", "iota 400").replace("n]", "400]"), [], &[[]]);
}
