//! A quick run of the random graphs of `tenfuse-fuzz`, and the faults that long runs have found.
//! `TENFUSE_TEST_SEEDS=FIRST..END` runs others than the usual ones.

use tenfuse::DType;
use tenfuse_fuzz::{Backend, Tally, check, generate};

use crate::harness::{Draw, Rng, Subject, graph, seeds, targets, tensor};

fn backends() -> Vec<Backend> {
    targets().iter().map(|name| if name == "cpu" { Backend::Cpu } else { Backend::Cuda }).collect()
}

#[test]
fn random_graphs_match_the_interpreter() {
    check_seeds(&backends());
}

#[test]
fn random_graphs_survive_onnx() {
    check_seeds(&[Backend::Onnx]);
}

fn check_seeds(backends: &[Backend]) {
    let mut total = Tally::default();
    for seed in seeds("TENFUSE_TEST_SEEDS", "0..150") {
        for &backend in backends {
            let checked =
                std::panic::catch_unwind(|| check(&generate(seed).unwrap(), seed, backend));
            let checked = checked.unwrap_or_else(|_| Err("it panics".into()));
            total += checked.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
        }
    }
    let Tally { calls, refused, elements, not_finite, excused } = total;
    assert!(2 * refused < calls && 2 * (not_finite + excused) < elements, "{total:?} shows little");
}

/// Checks a graph with the inputs, levels and placements of several seeds.
fn holds(text: &str) {
    for backend in backends() {
        for seed in 0..if backend == Backend::Cpu { 12 } else { 3 } {
            let checked = check(&graph(text), seed, backend);
            checked.unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
        }
    }
}

#[test]
fn an_integer_product_of_no_terms_reads_no_zero_point() {
    // No strides describe these zero points, so they are copied, to a buffer that is then empty.
    holds(
        "%x = input : i8[n, n + 2, m]\n%zero = input : i8[1, n + 2, 1]\n%w = input : i8[1, m, 2]
         %codes = cast %x, i32\n%wide = cast %zero, i32\n%zeros = broadcast %wide, [n, n + 2, m]
         %left = sub %codes, %zeros\n%weights = cast %w, i32\n%right = broadcast %weights, [n, m, 2]
         %y = dot %left, %right\noutput %y",
    );
}

#[test]
fn padding_times_an_infinite_weight_is_nan() {
    // Depthwise, by Winograd's method, and with nothing but padding.
    for (image, filter, groups) in [
        ([1, 4, 3, 7], [4, 1, 3, 3], 4),
        ([1, 64, 8, 8], [64, 64, 3, 3], 1),
        ([1, 2, 0, 3], [2, 2, 2, 2], 1),
    ] {
        let text = format!(
            "%x = input : f32{image:?}\n%w = constant inf : f32{filter:?}
             %y = conv %x, %w, before=[1, 1], after=[1, 1], groups={groups}\noutput %y"
        );
        let ones = tensor(DType::F32, &image, &vec![1.0; image.iter().product()]);
        let outputs = Subject::new(graph(&text), &[3]).check(&vec![("x".into(), ones)]).unwrap();
        assert!(outputs.get("y").unwrap().values::<f32>().unwrap()[0].is_nan());
    }
}

#[test]
fn an_infinite_scale_of_four_bit_weights_meets_each_weight() {
    holds(
        "%x = input : f32[n, 8]\n%stored = constant [24, 7, 9, 200, 1, 2, 3, 4] : u8[2, 4]\n%codes = permute %stored, [1, 0]
         %scale = constant [inf, 1.0] : f32[1, 2]\n%y = block_dot %x, %codes, %scale, block=8\noutput %y",
    );
}

#[test]
fn weights_that_count_as_zero_still_meet_infinite_values() {
    let text = "%q = input : f32[n, 1]\n%k = constant [1.0, 2.0] : f32[2, 1]
                %v = constant [1.0, inf, 3.0, 4.0] : f32[2, 2]
                %y = attention %q, %k, %v, scale=1.0, zero_nan=true\noutput %y";
    let subject = Subject::new(graph(text), &[3]);
    // One query and many take different kernels.
    for count in [1, 40] {
        let queries: Vec<f64> =
            [f64::NAN, f64::INFINITY, 0.0].into_iter().cycle().take(count).collect();
        let outputs =
            subject.check(&vec![("q".into(), tensor(DType::F32, &[count, 1], &queries))]).unwrap();
        let y = outputs.get("y").unwrap().values::<f32>().unwrap();
        assert!(y[0] == 0.0 && y[1].is_nan());
    }
}

#[test]
fn an_infinite_scale_does_not_meet_the_padding_of_a_short_block() {
    holds(
        "%x = input : f32[n, 9]\n%codes = constant [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3, 2] : i8[9, 2]
         %steps = cast %codes, i32
         %real = cast %steps, f32\n%scale = constant [1.0, 1.0, inf, 1.0] : f32[2, 2]
         %split = reshape %scale, [2, 1, 2]
         %blocks = broadcast %split, [2, 8, 2]\n%rows = reshape %blocks, [16, 2]
         %used = slice %rows, len=[9, 2]
         %w = mul %real, %used\n%y = dot %x, %w\noutput %y",
    );
}

#[test]
fn a_half_value_equals_its_own_maximum() {
    // The maxima are stored, and another kernel computes the products again.
    for half in ["f16", "bf16"] {
        let text = format!(
            "%x = input : {half}[5, 9]\n%y = mul %x, 0.3333\n%top = reduce %y, max, [1]
             %row = permute %top, [1, 0]\n%column = reshape %y, [45, 1]\n%hit = eq %column, %row
             %found = reduce %hit, max, [0]\noutput %found"
        );
        let subject = Subject::new(graph(&text), &[1, 3]);
        let outputs = subject.check(&Rng(1).inputs(&subject.graph, &[])).unwrap();
        assert_eq!(outputs.get("found").unwrap().bytes(), [1; 5]);
    }
}

#[test]
fn a_sum_that_may_contract_equals_its_own_maximum() {
    // The product has one reader where the maxima are found, and two where they are looked for.
    holds(
        "%a = input : f32[32, 9]\n%c = input : f32[32, 9]\n%p = mul %a, 0.3333\n%y = add %p, %c
         %top = reduce %y, max, [1]\n%row = permute %top, [1, 0]\n%column = reshape %y, [288, 1]
         %other = reshape %p, [288, 1]\n%hit = eq %column, %row\n%size = abs %other
         %kept = select %hit, %size, -1.0\n%best = reduce %kept, max, [0]\n%found = ge %best, 0.0
         output %found",
    );
}

#[test]
fn a_subnormal_sigmoid_is_not_zero() {
    for (dtype, x) in [(DType::F64, -720.0), (DType::F32, -95.0)] {
        let text =
            format!("%x = input : {dtype}[1]\n%tiny = sigmoid %x\n%y = ceil %tiny\noutput %y");
        let inputs = vec![("x".into(), tensor(dtype, &[1], &[x]))];
        let outputs = Subject::new(graph(&text), &[3]).check(&inputs).unwrap();
        assert_eq!(outputs.get("y").unwrap().scalars().next().unwrap().to_f64(), 1.0);
    }
}
