//! Scans, sorts, selections, compaction, suppression and scatters, at several thread counts.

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
    let elements = (0..shape.iter().product()).map(|_| match rng.below(400) {
        index if index < special.len() => Scalar::from_f64(dtype, special[index]),
        _ if dtype == DType::Bool => Scalar::from_bits(dtype, rng.below(2) as u64),
        _ => {
            Scalar::from_bits(dtype, (0..4).fold(0, |all, _| all << 16 | rng.below(1 << 16) as u64))
        }
    });
    Tensor::from_scalars(dtype, shape, elements).unwrap()
}

fn sorting(dtype: DType) -> Threaded {
    Threaded::new(&format!(
        "%x = input : {dtype}[a, n, b]
         %length = input : bool[k]
         %rising = argsort %x, axis=1, descending=false
         %falling = argsort %x, axis=1, descending=true
         %least = slice %rising, len=[a, k, b]
         %most = slice %falling, len=[a, k, b]
         output least = %least
         output most = %most"
    ))
}

fn first(k: usize) -> (&'static str, Tensor) {
    ("length", tensor(DType::Bool, &[k], &vec![0.0; k]))
}

#[test]
fn every_type_sorts_and_selects() {
    for &dtype in DType::ALL {
        let (sorting, mut rng) = (sorting(dtype), Rng(1));
        for (shape, counts) in [
            ([2, 0, 3], &[0][..]),
            ([0, 5, 1], &[2]),
            ([3, 9, 2], &[0, 1, 4, 9]),
            ([1, 64, 1], &[1, 4, 5, 64]),
            ([2, 300, 3], &[3, 18, 19, 100, 300]),
            ([1, 2100, 1], &[1, 131, 600, 2100]),
        ] {
            for &k in counts {
                sorting.check([("x", awkward(&mut rng, dtype, &shape)), first(k)]);
                sorting.check([("x", rng.tensor(dtype, &shape)), first(k)]);
            }
        }
    }
}

#[test]
fn threads_share_long_lines_and_many_lines() {
    for (dtype, shape, counts) in [
        (DType::F32, [1, 130_001, 1], &[40][..]),
        (DType::F32, [1, 28_001, 1], &[300, 9000, 28_001]),
        (DType::I64, [1, 16_000, 2], &[700, 16_000]),
        (DType::F16, [70, 100, 3], &[2, 100]),
        (DType::Bool, [1, 90_001, 1], &[40_000, 90_001]),
    ] {
        let (sorting, mut rng) = (sorting(dtype), Rng(2));
        let ramp: Vec<f64> = (0..shape.iter().product()).map(|i| (i / 3) as f64).collect();
        for &k in counts {
            sorting.check([("x", awkward(&mut rng, dtype, &shape)), first(k)]);
            sorting.check([("x", tensor(dtype, &shape, &ramp)), first(k)]);
        }
    }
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
fn every_type_scans() {
    for &dtype in DType::ALL {
        let ops = ["max", "min", "sum", "prod"];
        let ops = &ops[..if dtype == DType::Bool { 2 } else { 4 }];
        let lines =
            ops.iter().map(|op| format!("%{op} = scan %x, {op}, axis=1\noutput {op} = %{op}\n"));
        let mut scans =
            Threaded::new(&format!("%x = input : {dtype}[a, n, b]\n{}", String::from_iter(lines)));
        scans.subject.elementwise = true;
        let (mut rng, large) = (Rng(3), [[301, 110, 1], [1, 60, 1100]]);
        let small = [[2, 0, 3], [0, 4, 1], [1, 1, 1], [7, 33, 1], [3, 20, 2], [2, 5, 1061]];
        for shape in small.iter().chain(large.iter().filter(|_| dtype == DType::F32)) {
            scans.check([("x", awkward(&mut rng, dtype, shape))]);
            scans.check([("x", rng.tensor(dtype, shape))]);
        }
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
fn suppression_keeps_the_same_boxes() {
    let suppression = Threaded::new(
        "%boxes = input : f32[b, n, 4]
         %scores = input : f32[b, c, n]
         %most = input : i64[]
         %overlap = input : f32[]
         %floor = input : f32[]
         %length = input : bool[k]
         %kept = suppress %boxes, %scores, %most, %overlap, %floor
         %some = slice %kept, len=[b, c, k]
         output y = %some",
    );
    let mut rng = Rng(4);
    for ([b, c, n], k, most, overlap, floor) in [
        ([1, 2, 0], 0, 5.0, 0.5, 0.0),
        ([2, 3, 70], 70, 1e9, 0.0, f64::NEG_INFINITY),
        ([2, 3, 70], 70, 4.0, 0.1, 0.0),
        ([2, 3, 70], 6, 9.0, 0.1, -0.5),
        ([1, 2, 70], 70, -1.0, 0.1, 0.0),
        ([1, 9, 200], 200, 1e9, -0.1, 1.0),
        ([1, 1, 200], 200, 1e9, f64::NAN, 0.0),
        ([1, 1, 1300], 1300, 1e9, 0.3, -1.9),
        ([2, 40, 800], 10, 10.0, 0.2, 1.8),
    ] {
        let mut corners = Vec::new();
        for _ in 0..b * n {
            let [top, left] = [0; 2].map(|_| rng.below(100) as f64);
            let mut one =
                [top, left, top + rng.below(20) as f64, left + rng.below(20) as f64 - 1.0];
            if rng.below(20) == 0 {
                one[rng.below(4)] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY][rng.below(3)];
            }
            corners.extend(one);
        }
        for scores in
            [rng.tensor(DType::F32, &[b, c, n]), awkward(&mut rng, DType::F32, &[b, c, n])]
        {
            suppression.check([
                ("boxes", tensor(DType::F32, &[b, n, 4], &corners)),
                ("scores", scores),
                ("most", tensor(DType::I64, &[], &[most])),
                ("overlap", tensor(DType::F32, &[], &[overlap])),
                ("floor", tensor(DType::F32, &[], &[floor])),
                first(k),
            ]);
        }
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
