//! Scans, sorts, selections, compaction and suppression, at several thread counts.

use tenfuse_ir::{DType, Scalar, Tensor};

use crate::device::Place;
use crate::harness::{Compiled, Subject, draw, tensor};
use crate::rng::Rng;

/// A graph whose results must have the same bits at any thread count, wherever its memory is.
struct Threaded([Subject; 3]);

impl Threaded {
    fn new(text: &str) -> Self {
        let (compiled, devices) =
            (Compiled::new(text), [(Place::Host, 1), (Place::Apart, 2), (Place::Host, 7)]);
        Self(devices.map(|(place, threads)| compiled.try_load(place, threads).unwrap()))
    }

    fn check<const N: usize>(&self, inputs: [Tensor; N]) {
        let graph = &self.0[0].graph;
        let [one, others @ ..] = self.0.each_ref().map(|subject| subject.run(&inputs).unwrap());
        assert!(others.iter().all(|other| *other == one), "threads change\n{graph}{inputs:?}");
        for (got, want) in one.iter().zip(self.0[0].interpret(&inputs)) {
            assert_eq!(got.ty(), want.ty());
            let wrong = got.scalars().zip(want.scalars()).enumerate().find(|&(_, x)| !agree(x));
            assert_eq!(wrong, None, "in\n{graph}{inputs:?}");
        }
    }
}

/// The interpreter keeps a running total in f64, so a float may be some roundings off.
fn agree((got, want): (Scalar, Scalar)) -> bool {
    let tolerance = match want.dtype() {
        DType::F64 => 1e-11,
        DType::F32 => 2e-5,
        DType::F16 => 8e-3,
        DType::BF16 => 6e-2,
        _ => return got == want,
    };
    let (a, b) = (got.to_f64(), want.to_f64());
    let is_near = b.is_finite() && (a - b).abs() <= tolerance * b.abs() + 1e-37;
    got == want || is_near || (a.is_nan() && b.is_nan())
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

/// An input whose length says how many positions to list.
fn first(k: usize) -> Tensor {
    tensor(DType::Bool, &[k], &vec![0.0; k])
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
                sorting.check([awkward(&mut rng, dtype, &shape), first(k)]);
                sorting.check([draw(&mut rng, dtype, &shape), first(k)]);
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
            sorting.check([awkward(&mut rng, dtype, &shape), first(k)]);
            sorting.check([tensor(dtype, &shape, &ramp), first(k)]);
        }
    }
}

#[test]
fn every_type_scans() {
    for &dtype in DType::ALL {
        let ops = ["max", "min", "sum", "prod"];
        let ops = &ops[..if dtype == DType::Bool { 2 } else { 4 }];
        let lines =
            ops.iter().map(|op| format!("%{op} = scan %x, {op}, axis=1\noutput {op} = %{op}\n"));
        let scans =
            Threaded::new(&format!("%x = input : {dtype}[a, n, b]\n{}", String::from_iter(lines)));
        let (mut rng, large) = (Rng(3), [[301, 110, 1], [1, 60, 1100]]);
        let small = [[2, 0, 3], [0, 4, 1], [1, 1, 1], [7, 33, 1], [3, 20, 2], [2, 5, 1061]];
        for shape in small.iter().chain(large.iter().filter(|_| dtype == DType::F32)) {
            scans.check([awkward(&mut rng, dtype, shape)]);
            scans.check([draw(&mut rng, dtype, shape)]);
        }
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
            [draw(&mut rng, DType::F32, &[b, c, n]), awkward(&mut rng, DType::F32, &[b, c, n])]
        {
            suppression.check([
                tensor(DType::F32, &[b, n, 4], &corners),
                scores,
                tensor(DType::I64, &[], &[most]),
                tensor(DType::F32, &[], &[overlap]),
                tensor(DType::F32, &[], &[floor]),
                first(k),
            ]);
        }
    }
}
