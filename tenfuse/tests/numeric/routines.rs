//! Sorts, scans and scatters. How the host routines share out their work is tested in `runtime`.

use tenfuse::{CompileOptions, DType, Module, Scalar, Tensor};

use crate::harness::{Draw, Inputs, Rng, Subject, agrees, graph, tensor};

/// A graph whose results on the CPU must have the same bits at any thread count.
struct Threaded {
    subject: Subject,
    modules: [Module; 3],
}

impl Threaded {
    fn new(text: &str) -> Self {
        let subject = Subject::new(graph(text), &[3]);
        let modules = [1, 2, 7].map(|threads| {
            let options = CompileOptions::new().target("cpu").threads(threads);
            tenfuse::compile(&subject.graph, &options).unwrap()
        });
        Self { subject, modules }
    }

    fn check<const N: usize>(&self, inputs: [(&str, Tensor); N]) {
        let inputs: Inputs = inputs.into_iter().map(|(name, x)| (name.into(), x)).collect();
        self.subject.check(&inputs).unwrap();
        let [one, others @ ..] = self.modules.each_ref().map(|module| module.run(&inputs).unwrap());
        for other in others {
            for (name, want) in one.iter() {
                let same = other.get(name).unwrap().bytes() == want.bytes();
                assert!(same, "{name} depends on the threads\n{}", self.subject.graph);
            }
        }
    }
}

/// Any bits, with ties and the values that are hard to order mixed in.
fn awkward(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let special = [0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, -f64::NAN];
    let elements = (0..shape.iter().product()).map(|_| match rng.below(40) {
        index if index < special.len() => Scalar::from_f64(dtype, special[index]),
        _ if dtype == DType::Bool => Scalar::from_bits(dtype, rng.bits() & 1),
        _ => Scalar::from_bits(dtype, rng.bits() >> (64 - 8 * dtype.bytes())),
    });
    Tensor::from_scalars(dtype, shape, elements).unwrap()
}

/// Checks the first few positions of sorts along the middle axis, for each shape and count.
fn sorts(dtype: DType, descending: bool, cases: &[([usize; 3], &[usize])]) {
    let text = format!(
        "%x = input : {dtype}[a, n, b]
         %length = input : u8[k, 0]
         %order = argsort %x, axis=1, descending={descending}
         %first = slice %order, len=[a, k, b]
         output %first"
    );
    let (subject, mut rng) = (Subject::new(graph(&text), &[3]), Rng(1));
    for (shape, counts) in cases {
        for &k in *counts {
            let (x, length) = (awkward(&mut rng, dtype, shape), tensor(DType::U8, &[k, 0], &[]));
            subject.check(&vec![("x".into(), x), ("length".into(), length)]).unwrap();
        }
    }
}

#[test]
fn every_type_sorts_and_selects() {
    for (&dtype, number) in DType::ALL.iter().zip(0..) {
        let empty = [([2, 0, 3], &[0][..]), ([0, 5, 1], &[2])];
        let others = [([2, 1, 2], &[1][..]), ([3, 9, 2], &[0, 1, 4, 9]), ([1, 300, 1], &[19, 300])];
        sorts(dtype, number % 2 == 0, &[&empty[..], &others].concat());
    }
}

#[test]
fn sorts_take_many_short_lines_and_few_long_ones() {
    for (dtype, descending) in
        [(DType::F32, true), (DType::I64, false), (DType::Bool, true), (DType::Bool, false)]
    {
        let short = [([700, 5, 1], &[2, 5][..]), ([3, 6, 70], &[6]), ([1, 2048, 1], &[2048])];
        // The runs that blocks leave are sorted again once or twice, or merged with one left over.
        let long =
            [([1, 9001, 1], &[1, 50, 500, 600, 3000, 9001][..]), ([2, 4100, 2], &[300, 4100])];
        sorts(dtype, descending, &[&short[..], &long].concat());
    }
}

fn scans(dtype: DType, op: &str) -> Subject {
    let text = format!("%x = input : {dtype}[a, n, b]\n%y = scan %x, {op}, axis=1\noutput %y");
    let mut subject = Subject::new(graph(&text), &[3]);
    subject.elementwise = true;
    subject
}

#[test]
fn every_type_scans() {
    for (&dtype, number) in DType::ALL.iter().zip(0..) {
        let ops = ["max", "min", "sum", "prod"];
        for op in [ops[number % 2], ops[2 + number / 2 % 2]] {
            if dtype == DType::Bool && !op.starts_with('m') {
                continue;
            }
            let (subject, mut rng) = (scans(dtype, op), Rng(3));
            for shape in [[2, 0, 3], [0, 4, 1], [1, 1, 1], [7, 33, 1], [3, 20, 2], [1, 200, 1]] {
                // The order of a float sum shows in what is left of numbers that cancel.
                let is_exact = op.starts_with('m') || !dtype.is_float();
                let x = if is_exact {
                    awkward(&mut rng, dtype, &shape)
                } else {
                    rng.tensor(dtype, &shape)
                };
                subject.check(&vec![("x".into(), x)]).unwrap();
            }
        }
    }
}

#[test]
fn scans_take_many_short_lines_and_few_long_ones() {
    for (dtype, op) in [(DType::F32, "sum"), (DType::I64, "sum"), (DType::I32, "max")] {
        let (subject, mut rng) = (scans(dtype, op), Rng(4));
        for shape in
            [[700, 5, 1], [1, 2, 140_000], [2, 700, 33], [3, 2100, 3], [2, 9001, 1], [1, 33_000, 1]]
        {
            let x = if dtype.is_float() {
                rng.tensor(dtype, &shape)
            } else {
                awkward(&mut rng, dtype, &shape)
            };
            subject.check(&vec![("x".into(), x)]).unwrap();
        }
    }
}

#[test]
fn a_sum_of_negative_zeros_stays_negative() {
    let (subject, x) = (scans(DType::F32, "sum"), tensor(DType::F32, &[1, 40, 1], &[-0.0; 40]));
    for (name, module) in subject.everything() {
        let outputs = module.run(&[("x", x.clone())]).unwrap();
        assert!(outputs.get("y").unwrap().bytes() == x.bytes(), "{name}");
    }
}

#[test]
fn only_a_count_leaves_a_gpu() {
    let text = "%x = input : f32[n]
                %mask = input : bool[n]
                %sums = scan %x, sum, axis=0
                %order = argsort %sums, axis=0, descending=true
                %ones = cast %mask, i64
                %count = reduce %ones, sum, axes=[0]
                %measured = measure %count, [m]
                %all = argsort %mask, axis=0, descending=true
                %nonzero = slice %all, len=[m]
                output %order
                output %nonzero";
    agrees(text, ["n"], &[[0], [1], [77]]);
    let copies = ["cuda", "cpu"].map(|target| {
        let code =
            tenfuse::emit(&graph(text), "bytecode", &CompileOptions::new().target(target)).unwrap();
        ["fetch", "send"].map(|name| code.matches(name).count())
    });
    assert_eq!(copies, [[1, 0], [4, 3]]);
}

#[test]
fn a_sort_lists_all_that_any_reader_takes() {
    let sorted = "%x = input : f32[2, n]
                  %order = argsort %x, axis=1, descending=true
                  %a = slice %order, len=[1, 2]
                  output a = %a\n";
    for reader in [
        "%b = slice %order, start=[1, 0], len=[1, n - 3]",
        "%b = slice %order, start=[0, 2], len=[2, 3]",
        "%b = slice %order, len=[2, 3], step=[1, 2]",
        "%b = neg %order",
        // This length is not known until after the sort.
        "%top = reduce %a, max, axes=[0, 1]
         %flat = reshape %top, [1]
         %measured = measure %flat, [m]
         %b = slice %order, len=[2, m]",
    ] {
        agrees(&format!("{sorted}{reader}\noutput b = %b"), ["n"], &[[5], [90]]);
    }
}

#[test]
fn a_scan_takes_the_layout_of_its_neighbours() {
    let text = "%x = input : f32[1, 4, n, 5]
                %w = weight normal(1, 1) : f32[4, 4, 1, 1]
                %before = conv %x, %w
                %sums = scan %before, sum, axis=2
                %after = conv %sums, %w
                output y = %after";
    let turned = "%x = input : f32[3, n, 5]
                  %in = permute %x, [2, 0, 1]
                  %sums = scan %in, sum, axis=2
                  %out = permute %sums, [1, 2, 0]
                  output y = %out";
    for (text, launches) in [(text, 3), (turned, 0)] {
        agrees(text, ["n"], &[[1], [7]]);
        let options = CompileOptions::new().target("cpu");
        let code = tenfuse::emit(&graph(text), "bytecode", &options).unwrap();
        assert!(code.matches("launch").count() <= launches, "{code}");
    }
}

#[test]
fn threads_keep_the_order_of_a_scatters_updates() {
    for lookups in ["0, index, 2", "index, 1, 2", "0, 1, index", "2, index, 0"] {
        for op in ["", ", sum"] {
            let mut scatter = Threaded::new(&format!(
                "%x = input : f32[a, n, b]
                 %updates = input : f32[a, n, b]
                 %at = input : i64[a, n, b]
                 %y = scatter %x, %updates, %at, [{lookups}]{op}
                 output y = %y"
            ));
            // On a GPU, any of the updates that replace an element may win.
            let modules = &mut scatter.subject.modules;
            modules.retain(|(_, module)| module.device() == "cpu" || !op.is_empty());
            let mut rng = Rng(5);
            let shapes = if lookups.starts_with('2') {
                [[4, 0, 4], [70, 6, 70]]
            } else {
                [[4, 5, 6], [5, 20, 300]]
            };
            for shape in shapes {
                let [x, updates, at] =
                    [DType::F32, DType::F32, DType::I64].map(|ty| rng.tensor(ty, &shape));
                scatter.check([("x", x), ("updates", updates), ("at", at)]);
            }
        }
    }
}
