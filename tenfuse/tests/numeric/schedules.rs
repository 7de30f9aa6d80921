//! Shapes on both sides of the points where a back end changes how it shares out a kernel's work.

use tenfuse::DType;

use crate::harness::{Draw, Rng, Subject, agrees, graph, tensor};

/// As [`agrees`], for the optimised graph alone, since it is the fused kernels that matter.
fn fused<const N: usize>(text: &str, symbols: [&str; N], calls: &[[i64; N]]) {
    let subject = Subject::new(graph(text), &[3]);
    for (values, seed) in calls.iter().zip(0..) {
        let sizes: Vec<_> = symbols.into_iter().zip(values.iter().copied()).collect();
        subject.check(&Rng(seed).inputs(&subject.graph, &sizes)).unwrap();
    }
}

#[test]
fn normalisations_of_rows_of_any_length() {
    let lengths = [[70, 4], [33, 24], [5, 136], [3, 1000], [2, 8192], [2, 8200], [2, 1001]];
    for dtype in ["f32", "bf16"] {
        let text = format!(
            "%x = input : {dtype}[n, m]
             %skip = input : {dtype}[n, m]
             %scale = input : {dtype}[m]
             %sum = add %x, %skip
             %y = layer_norm %sum, %scale, %scale, [1]
             output %sum
             output %y"
        );
        fused(&text, ["n", "m"], &lengths);
    }
}

#[test]
fn normalisations_of_rows_of_constant_length() {
    for length in [2, 6, 64, 197, 768, 1100, 4096, 20_000] {
        let text = format!("%x = input : f32[n, {length}]\n%y = log_softmax %x, [1]\noutput %y");
        fused(&text, ["n"], &[[1], [if length < 1000 { 37 } else { 3 }]]);
    }
}

#[test]
fn several_stages_over_few_long_rows_or_columns() {
    let text = "%x = input : f32[n, m]
                %rows = standardize %x, [1]
                %columns = log_softmax %x, [0]
                output %rows
                output %columns";
    fused(text, ["n", "m"], &[[2, 70_000], [1, 33_333], [5000, 7], [600, 70]]);
}

#[test]
fn groups_of_channels_that_come_last() {
    for each in [2, 3, 4, 8] {
        let text =
            format!("%x = input : f32[n, m, 5, {each}]\n%y = standardize %x, [1, 3]\noutput %y");
        fused(&text, ["n", "m"], &[[3, 50], [1, 2100]]);
    }
}

#[test]
fn a_scaled_softmax_of_huge_values_stays_finite() {
    let text = "%x = input : f32[1, n]\n%s = mul %x, 0.3\n%y = softmax %s, [1]\noutput %y";
    let subject = Subject::new(graph(text), &[3]);
    for largest in [1.234e12, 7.7e20, -3.3e30] {
        let x = tensor(DType::F32, &[1, 4], &[largest, -1e35, largest, -1e36]);
        subject.check(&vec![("x".into(), x)]).unwrap();
    }
}

#[test]
fn transposes_with_ragged_tiles() {
    for dtype in ["f32", "f16", "u8"] {
        let text = format!(
            "%x = input : {dtype}[2, n, m]
             %narrow = input : {dtype}[n, 3]
             %y = transpose %x
             %wide = transpose %narrow
             output %y
             output %wide"
        );
        fused(&text, ["n", "m"], &[[64, 48], [40, 19], [13, 70], [1, 1]]);
    }
}

#[test]
fn slices_that_start_or_end_between_vectors() {
    let text = "%x = input : f32[n, 16]
                %head = slice %x, len=[n, 10]
                %shifted = slice %x, len=[n, 8], start=[0, 3]
                %padded = pad %x, 1, before=[1, 0], after=[2, 0]
                %joined = concat %head, %shifted, %x, 1
                output %head
                output %shifted
                output %padded
                output %joined";
    fused(text, ["n"], &[[1], [77]]);
}

#[test]
fn scatters_that_combine_in_every_type() {
    let integers = ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"];
    let every = ["sum", "prod", "max", "min"].as_slice();
    let cases = integers.into_iter().chain(["f32", "f64"]).map(|dtype| (dtype, every));
    for (dtype, ops) in cases.chain(["bool", "f16", "bf16"].map(|dtype| (dtype, &every[2..]))) {
        let lines = ops.iter().map(|op| {
            format!("%{op} = scatter %table, %updates, %ids, [index], op={op}\noutput %{op}\n")
        });
        let text = format!(
            "%table = input : {dtype}[5]\n%updates = input : {dtype}[n]\n%ids = input : i64[n]\n{}",
            lines.collect::<String>()
        );
        fused(&text, ["n"], &[[12]]);
    }
}

#[test]
fn a_scatter_adds_subnormal_numbers() {
    let text = "%table = input : f32[1]
                %updates = input : f32[2]
                %ids = input : i64[2]
                %y = scatter %table, %updates, %ids, [index], op=sum
                output %y";
    let (subject, tiny) = (Subject::new(graph(text), &[3]), f32::from_bits(3).into());
    let inputs = [
        ("table", tensor(DType::F32, &[1], &[tiny])),
        ("updates", tensor(DType::F32, &[2], &[tiny, tiny])),
        ("ids", tensor(DType::I64, &[2], &[0.0, 0.0])),
    ];
    for (name, module) in &subject.modules {
        let outputs = module.run(&inputs).unwrap();
        assert_eq!(outputs.get("y").unwrap().values::<f32>().unwrap()[0].to_bits(), 9, "{name}");
    }
}

#[test]
fn a_sum_of_rows_that_are_looked_up() {
    let text = "%table = input : f32[5, m]
                %ids = input : i64[b, n]
                %rows = take %table, %ids, 0
                %y = reduce %rows, sum, [1]
                output %y";
    agrees(text, ["b", "n", "m"], &[[3, 7, 40], [1, 900, 8]]);
}

/// The interpreter would have to hold the whole table, so the answer is worked out here.
#[test]
fn indices_beyond_32_bits() {
    let text = "%rows = input : u8[n, 0]
                %columns = input : u8[m, 0]
                %ids = input : i64[k]
                %count = iota n*m
                %table = reshape %count, [n, m]
                %turned = transpose %table
                %flat = reshape %turned, [n*m]
                %y = take %flat, %ids, 0
                output %y";
    let (n, m) = (3_000_000_019_i64, 1_000_003_i64);
    let ids = [0, 1, (1 << 31) + 1, n - 1, n, (1 << 40) + 7, n * m - 1, -2];
    let inputs = [
        ("rows", tensor(DType::U8, &[n as usize, 0], &[])),
        ("columns", tensor(DType::U8, &[m as usize, 0], &[])),
        ("ids", tensor(DType::I64, &[ids.len()], &ids.map(|id| id as f64))),
    ];
    let expected = ids.map(|id| id.rem_euclid(n * m)).map(|id| id % n * m + id / n);
    for (name, module) in &Subject::new(graph(text), &[3]).modules {
        let outputs = module.run(&inputs).unwrap();
        assert_eq!(outputs.get("y").unwrap().values::<i64>().unwrap()[..], expected, "{name}");
    }
}

/// The first columns of a matrix of positions reach past 32 bits, though each size is far below that.
#[test]
fn indices_are_right_where_a_product_of_sizes_passes_32_bits() {
    let text = "%rows = input : f32[n, 80]\n%unused = input : u8[far, 0]\n%short = input : u8[m, 0]
                %all = iota n*far\n%grid = reshape %all, [n, far]
                %four = slice %grid, [n, 4]\n%some = slice %grid, [n, m]\n%wide = slice %grid, [n, 832]
                %places = rem %four, 1000003
                %most = reduce %some, max, [1]\n%below = sub %some, %most\n%squares = mul %below, %some
                %w = weight normal(1, 0.1) : f32[80, 832]\n%product = matmul %rows, %w
                %high = div %wide, 67108864\n%shift = cast %high, f32\n%y = add %product, %shift
                output %places\noutput %squares\noutput %y";
    let subject = Subject::beside_the_cpu(graph(text));
    for (n, far, m) in [(4, 1000, 8), (4, 1_000_000_000, 8), (9, 1_000_000_000, 5)] {
        let sizes = [("n", n), ("far", far), ("m", m)];
        let inputs = Rng(1).inputs(&subject.graph, &sizes);
        let outputs = subject.check(&inputs).unwrap();
        let places = outputs.get("places").unwrap().values::<i64>().unwrap();
        assert_eq!(places[4 * 3 + 1], (3 * far + 1) % 1_000_003);
    }
}
