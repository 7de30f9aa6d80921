use tenfuse_runtime_cpu::{IntegerMatmul, Integers, PackPlan, Weights, integer_matmul};

use crate::harness::{Contexts, Finisher};
use crate::memory::{Packed, Random};

/// A batch of matrices of bytes, stored by rows or by columns.
struct Bytes {
    bytes: Vec<u8>,
    strides: [isize; 3],
    signed: bool,
}

impl Bytes {
    /// An axis of size 1 is broadcast. The values are `choices`, or any if there are none.
    fn new(random: &mut Random, sizes: [usize; 3], signed: bool, choices: &[u8]) -> Self {
        let [_, rows, columns] = sizes;
        let within = if random.one_in(3) { [1, rows] } else { [columns, 1] };
        let strides = [rows * columns, within[0], within[1]];
        let strides =
            [0, 1, 2].map(|axis| if sizes[axis] == 1 { 0 } else { strides[axis] as isize });
        let value =
            |_| if choices.is_empty() { random.below(256) as u8 } else { random.pick(choices) };
        Self { bytes: (0..sizes.iter().product()).map(value).collect(), strides, signed }
    }

    fn at(&self, index: [usize; 3]) -> i32 {
        let offset = index.iter().zip(self.strides).map(|(at, stride)| at * stride as usize);
        let byte = self.bytes[offset.sum::<usize>()];
        if self.signed { (byte as i8).into() } else { byte.into() }
    }

    fn integers(&self) -> Integers<'_> {
        Integers { data: self.bytes.as_ptr(), strides: &self.strides, signed: self.signed }
    }
}

/// Weights of any size, those at and just past what 16 bits can hold of two or four, and extremes.
pub const WEIGHTS: [&[u8]; 8] =
    [&[], &[32, 224], &[32, 33], &RARELY_LARGE, &[64, 192, 3], &[65, 64], &[127, 128], &[0, 255]];

const RARELY_LARGE: [u8; 200] = {
    let mut weights = [32; _];
    weights[0] = 64;
    weights
};

fn check_integers(contexts: &mut Contexts, random: &mut Random, [count, m, n, k]: [usize; 4]) {
    let (signed, packs) = ([random.one_in(3), !random.one_in(3)], !random.one_in(3));
    let extremes: &[u8] = if random.one_in(2) { &[0, 127, 128, 255, 255] } else { &[] };
    let a = Bytes::new(random, [count, m, k], signed[0], extremes);
    let weights = random.pick(&WEIGHTS);
    let b = Bytes::new(random, [if packs { 1 } else { count }, k, n], signed[1], weights);
    let sizes = [[random.pick(&[1, count]), random.pick(&[1, m]), 1], [1, 1, random.pick(&[1, n])]];
    let zeros = [0, 1].map(|side| {
        let choices = random.pick(&[&[0][..], &[]]);
        Bytes::new(random, sizes[side], signed[side], choices)
    });
    let expected = (0..count * m * n).map(|index| {
        let (at, i, j) = (index / (m * n), index / n % m, index % n);
        let (p, q) = (zeros[0].at([at, i, 0]), zeros[1].at([0, 0, j]));
        let terms = (0..k).map(|l| (a.at([at, i, l]) - p) * (b.at([at, l, j]) - q));
        terms.fold(0, i32::wrapping_add)
    });
    let (expected, finisher): (Vec<i32>, _) =
        (expected.collect(), Finisher::plain(random, [count, m, n]));
    for context in contexts.all() {
        let (isa, strides) = (context.isa(), [b.strides[1], b.strides[2]]);
        // SAFETY: the operands have these sizes and strides.
        let got = finisher.run(|epilogue| unsafe {
            let plan = PackPlan::integers(isa, [k, n], b.bytes.as_ptr(), strides, b.signed);
            let packed = Packed::new(&plan.unwrap());
            let b = if packs {
                Weights::Packed(packed.address())
            } else {
                Weights::Strided(b.integers())
            };
            let zeros = zeros.each_ref().map(Bytes::integers);
            let op = IntegerMatmul { batch: &[count], m, n, k, a: a.integers(), b, zeros };
            integer_matmul(context, &op, epilogue.sink).unwrap();
        });
        let same = got.iter().map(|bits| bits.to_bits() as i32).eq(expected.iter().copied());
        assert!(same, "{isa:?}: {count} of {m}x{n}x{k}, {signed:?}, {weights:?}, packed: {packs}");
    }
}

#[test]
fn integer_products_are_exact() {
    let (mut contexts, mut random) = (Contexts::new(), Random(8));
    for _ in 0..150 {
        let sizes = [1 + random.below(2), random.below(11), random.below(70), random.below(40)];
        check_integers(&mut contexts, &mut random, sizes);
    }
    for sizes in [[1, 70, 600, 37], [2, 1, 300, 1030], [1, 270, 40, 130]] {
        check_integers(&mut contexts, &mut random, sizes);
    }
}

#[test]
fn long_integer_sums_wrap() {
    let (mut contexts, mut random) = (Contexts::new(), Random(1));
    for _ in 0..4 {
        check_integers(&mut contexts, &mut random, [1, 2, 3, 300_000]);
    }
}
