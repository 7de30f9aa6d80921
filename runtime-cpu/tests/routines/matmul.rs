use std::sync::Arc;

use tenfuse_runtime_cpu::{
    Context, Epilogue, Isa, Matmul, PackPlan, Pool, Rows, Sink, Weights, matmul,
};

use crate::harness::{Contexts, Expected, Finisher, poison};
use crate::memory::{Packed, Random, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Right {
    Dynamic,
    Packed,
    PackedBf16,
    PackedF16,
}

fn plan(isa: Isa, b: &Tensor) -> PackPlan {
    // SAFETY: the tensor has these sizes and strides, and the tests keep it alive.
    unsafe { PackPlan::matmul(isa, [b.sizes[0], b.sizes[1]], b.data, [b.strides[0], b.strides[1]]) }
        .unwrap()
}

fn to_bf16(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0xffff_0000)
}

fn check(
    contexts: &mut Contexts,
    random: &mut Random,
    batch: &[usize],
    [m, n, k]: [usize; 3],
    right: Right,
) {
    let a = Tensor::input(random, &[batch, &[m, k]].concat());
    let b = match right {
        Right::Dynamic => Tensor::input(random, &[batch, &[k, n]].concat()),
        Right::Packed => Tensor::input(random, &[k, n]),
        Right::PackedBf16 => Tensor::input(random, &[k, n]).filled(|| to_bf16(random.value())),
        Right::PackedF16 => Tensor::input(random, &[k, n]).filled(|| random.f16_value()),
    };
    if random.one_in(8) {
        poison(random, &a);
    }
    let (count, left, weights) = (batch.iter().product::<usize>(), a.values(), b.values());
    let element = |at: usize| {
        let first = if right == Right::Dynamic { at / n / m * k * n } else { 0 } + at % n;
        let term = |p: usize| f64::from(left[at / n * k + p]) * f64::from(weights[first + p * n]);
        // A broadcast operand makes all roundings lean one way, so only the worst-case bound holds.
        let leans = a.matrices().column_stride == 0 || b.matrices().row_stride == 0;
        Expected::sum((0..k).map(term), if leans { 6e-8 * (k + 2) as f64 } else { 1e-6 })
    };
    let mut expected: Vec<_> = (0..count * m * n).map(element).collect();
    let finisher = Finisher::new(random, [count, m, n]);
    finisher.finish(&mut expected);
    contexts.check(&(batch, [m, n, k], right, &a.strides, &b.strides), &expected, |context| {
        let packed = (right != Right::Dynamic).then(|| Packed::new(&plan(context.isa(), &b)));
        let b = packed
            .as_ref()
            .map_or(Weights::Strided(b.matrices()), |packed| Weights::Packed(packed.address()));
        let op = Matmul { batch, m, n, k, a: a.matrices(), b };
        // SAFETY: the descriptors are those of live tensors.
        finisher.run(|epilogue| unsafe { matmul(context, &op, epilogue) }.unwrap())
    });
}

const RIGHTS: [Right; 4] = [Right::Dynamic, Right::Packed, Right::PackedBf16, Right::PackedF16];

#[test]
fn small_ragged_products_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(1));
    for _ in 0..600 {
        let batch: Vec<_> =
            (0..random.below(3)).map(|_| random.pick(&[1, 1, 2, 2, 3, 3, 0])).collect();
        let sizes = [random.below(15), random.below(90), random.below(36)];
        let right = random.pick(&RIGHTS);
        check(&mut contexts, &mut random, &batch, sizes, right);
    }
}

#[test]
fn products_of_many_blocks_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(2));
    let shapes = [
        [1, 2500, 130],
        [2, 333, 600],
        [5, 1100, 70],
        [16, 150, 1100],
        [77, 70, 530],
        [500, 37, 65],
        [30, 600, 260],
        [400, 1, 300],
    ];
    for sizes in shapes {
        for right in RIGHTS.into_iter().chain([Right::Dynamic]) {
            check(&mut contexts, &mut random, &[], sizes, right);
        }
    }
    for right in RIGHTS {
        check(&mut contexts, &mut random, &[3, 2], [50, 65, 40], right);
        check(&mut contexts, &mut random, &[40], [1, 130, 90], right);
    }
}

#[test]
fn a_long_sum_does_not_drift() {
    // Added term by term in f32, these would be 1% out.
    let (mut random, k) = (Random(5), 1 << 20);
    let a = Tensor::dense(&mut random, &[1, k], 0).filled(|| 0.1);
    let b = Tensor::dense(&mut random, &[k, 1], 0).filled(|| 1.0);
    let mut expected = [Expected::sum(std::iter::repeat_n(0.1, k), 1e-4)];
    let finisher = Finisher::new(&mut random, [1, 1, 1]);
    finisher.finish(&mut expected);
    assert!(expected[0].value > 1e5, "the epilogue hides the sum");
    Contexts::new().check(&k, &expected, |context| {
        let op = Matmul {
            batch: &[],
            m: 1,
            n: 1,
            k,
            a: a.matrices(),
            b: Weights::Strided(b.matrices()),
        };
        // SAFETY: the descriptors are those of live tensors.
        finisher.run(|epilogue| unsafe { matmul(context, &op, epilogue) }.unwrap())
    });
}

#[test]
fn only_weights_that_are_all_exact_in_a_half_type_are_halved() {
    let mut random = Random(3);
    let b = Tensor::dense(&mut random, &[64, 64], 0).filled(|| to_bf16(random.value()));
    assert_eq!(plan(Isa::best(), &b).bytes(), 64 + 2 * b.len());
    b.set(b.len() - 1, 1.0 + f32::EPSILON);
    assert_eq!(plan(Isa::best(), &b).bytes(), 64 + 4 * b.len());
    let b = b.filled(|| random.f16_value());
    let least = 2f32.powi(-24);
    for (last, bytes) in [(65504.0, 2), (65536.0, 4), (least, 2), (1.5 * least, 4), (2049.0, 4)] {
        b.set(b.len() - 1, last);
        assert_eq!(plan(Isa::best(), &b).bytes(), 64 + bytes * b.len(), "{last}");
    }
}

#[test]
fn inconsistent_descriptors_are_errors() {
    let mut random = Random(4);
    let [a, b, out] = [(); 3].map(|()| Tensor::dense(&mut random, &[4, 4], 0));
    let packed = Packed::new(&plan(Isa::PORTABLE, &b));
    let error = |isa, batch: &[usize], n| {
        let op =
            Matmul { batch, m: 4, n, k: 4, a: a.matrices(), b: Weights::Packed(packed.address()) };
        let sink = Sink::Store(Rows { data: out.data, batch_stride: 0, row_stride: 4 });
        let mut context = Context::new(Arc::new(Pool::new(1).unwrap()), isa);
        // SAFETY: the tensors are live and large enough.
        unsafe { matmul(&mut context, &op, &Epilogue::new(sink)) }.unwrap_err().to_string()
    };
    assert!(error(Isa::PORTABLE, &[], 3).contains("other sizes"));
    assert!(error(Isa::PORTABLE, &[1], 4).contains("each batch axis"));
    // Sets of one width share their panels.
    let has_other_width = |&isa: &Isa| plan(isa, &b).bytes() != plan(Isa::PORTABLE, &b).bytes();
    for isa in Isa::available().filter(has_other_width) {
        assert!(error(isa, &[], 4).contains("another instruction set"));
    }
}
