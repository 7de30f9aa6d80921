use tenfuse_ir::graph::BlockSpec;
use tenfuse_runtime_cpu::{BlockMatmul, PackPlan, block_matmul};

use crate::harness::{Contexts, Expected, Finisher};
use crate::memory::{Packed, Random, Tensor};

/// The operands of a product.
struct Case {
    spec: BlockSpec,
    a: Tensor,
    /// By column.
    codes: Vec<u8>,
    scales: Tensor,
    zeros: Option<Tensor>,
}

impl Case {
    fn random(random: &mut Random, spec: BlockSpec, [m, n, blocks]: [usize; 3]) -> Self {
        let (k, is_narrow) = (blocks * spec.block, random.one_in(2));
        let zero = |random: &mut Random| random.below(2 << spec.bits) as f32 / 2.0;
        Self {
            spec,
            a: Tensor::input(random, &[m, k]),
            codes: (0..n * k * spec.bits / 8).map(|_| random.below(256) as u8).collect(),
            scales: Tensor::scattered(random, &[blocks, n])
                .filled(|| if is_narrow { random.f16_value() } else { random.value() }),
            zeros: (random.one_in(2))
                .then(|| Tensor::scattered(random, &[blocks, n]).filled(|| zero(random))),
        }
    }

    /// The left operand as the product sees it.
    fn left(&self) -> Vec<f64> {
        let values = self.a.values();
        let blocks = values.chunks(self.spec.block).flat_map(|block| {
            let largest = block.iter().fold(0.0, |largest: f32, x| largest.max(x.abs()));
            let step = (largest / 127.0).max(f32::MIN_POSITIVE);
            block.iter().map(move |&x| match self.spec.rounds {
                true => f64::from((x / step).round_ties_even()) * f64::from(step),
                false => x.into(),
            })
        });
        blocks.collect()
    }

    fn expected(&self, relative: f64) -> Vec<Expected> {
        let ([m, k], n) = ([self.a.sizes[0], self.a.sizes[1]], self.scales.sizes[1]);
        let (BlockSpec { bits, block, .. }, middle) = (self.spec, self.spec.middle().into());
        let (left, scales) = (self.left(), self.scales.values());
        let zeros = self.zeros.as_ref().map(Tensor::values);
        let weight = |l: usize, j: usize| {
            let (bit, at) = ((j * k + l) * bits, l / block * n + j);
            let code = self.codes[bit / 8] >> (bit % 8) & u8::MAX >> (8 - bits);
            let zero = zeros.as_ref().map_or(middle, |zeros| zeros[at]);
            f64::from(f32::from(code) - zero) * f64::from(scales[at])
        };
        let sum = |at: usize| (0..k).map(|l| left[at / n * k + l] * weight(l, at % n)).collect();
        (0..m * n)
            .map(sum)
            .map(|terms: Vec<f64>| Expected::sum(terms.into_iter(), relative))
            .collect()
    }

    fn check(&self, contexts: &mut Contexts, finisher: &Finisher, relative: f64) {
        let (&Self { spec, .. }, [m, k]) = (self, [self.a.sizes[0], self.a.sizes[1]]);
        let (n, bytes) = (self.scales.sizes[1], k * spec.bits / 8);
        let mut expected = self.expected(relative);
        finisher.finish(&mut expected);
        contexts.check(&(m, n, k, spec), &expected, |context| {
            let isa = context.isa();
            // SAFETY: the operands have these sizes and strides.
            finisher.run(|epilogue| unsafe {
                let pack = |of: &Tensor| {
                    let (size, strides) = ([of.sizes[0], n], [of.strides[0], of.strides[1]]);
                    Packed::new(&PackPlan::matmul(isa, size, of.data, strides).unwrap())
                };
                let strides = [1, bytes as isize];
                let plan =
                    PackPlan::codes(isa, [bytes, n], self.codes.as_ptr(), strides, spec.bits);
                let (codes, scales) = (Packed::new(&plan.unwrap()), pack(&self.scales));
                let zeros = self.zeros.as_ref().map(pack);
                let (codes, scales) = (codes.address(), scales.address());
                let zeros = zeros.as_ref().map(Packed::address);
                let op = BlockMatmul { m, n, k, a: self.a.matrices(), spec, codes, scales, zeros };
                block_matmul(context, &op, epilogue).unwrap();
            })
        });
    }
}

fn formats(block: usize) -> impl Iterator<Item = BlockSpec> {
    let specs = [2, 4, 8].map(|bits| BlockSpec::new(bits, block.next_multiple_of(32 / bits)));
    specs.into_iter().flat_map(|spec| [spec, spec.rounding(true)])
}

#[test]
fn products_with_weights_in_blocks() {
    let (mut contexts, mut random) = (Contexts::new(), Random(4));
    let small = (0..16).map(|_| {
        let block = random.pick(&[4, 16, 24, 32, 32, 80]);
        [random.below(14), 1 + random.below(70), 1 + random.below(3), block]
    });
    let large = [[1, 2100, 2, 32], [3, 100, 2, 256], [7, 40, 1, 600], [110, 33, 2, 32]];
    for [m, n, blocks, block] in small.chain(large).collect::<Vec<_>>() {
        for spec in formats(block) {
            let finisher = Finisher::new(&mut random, [1, m, n]);
            Case::random(&mut random, spec, [m, n, blocks]).check(&mut contexts, &finisher, 2e-6);
        }
    }
}

/// With steps and scales of 1, every total is an integer that f32 holds.
#[test]
fn integer_sums_are_exact_at_the_ends_of_their_ranges() {
    let (mut contexts, mut random) = (Contexts::new(), Random(5));
    for spec in [32, 256].into_iter().flat_map(formats).filter(|spec| spec.rounds) {
        let mut case = Case::random(&mut random, spec, [7, 35, 1]);
        case.scales = case.scales.filled(|| 1.0);
        case.a = Tensor::dense(&mut random, &[7, spec.block], 0);
        for (index, row) in (0..case.a.len()).map(|index| (index, index / spec.block)) {
            let mixed = if index % spec.block == 0 { 127 } else { random.below(255) as i32 - 127 };
            case.a.set(index, [127, -127, mixed][row % 3] as f32);
        }
        for (column, codes) in case.codes.chunks_mut(spec.block * spec.bits / 8).enumerate() {
            codes.iter_mut().for_each(|byte| *byte = [0, 255, *byte][column % 3]);
        }
        case.zeros = case.zeros.map(|zeros| zeros.filled(|| random.below(1 << spec.bits) as f32));
        case.check(&mut contexts, &Finisher::plain(&mut random, [1, 7, 35]), 0.0);
    }
}

#[test]
fn rounding_keeps_zeros_and_spreads_what_is_not_finite_over_its_row() {
    let (mut contexts, mut random) = (Contexts::new(), Random(6));
    for spec in [32, 48].into_iter().flat_map(formats).filter(|spec| spec.rounds) {
        let (mut case, k) = (Case::random(&mut random, spec, [7, 20, 2]), 2 * spec.block);
        case.a = Tensor::dense(&mut random, &[7, k], 0).filled(|| random.value());
        (0..k).for_each(|index| case.a.set(index, 0.0));
        (0..spec.block).for_each(|index| case.a.set(k + index, 1e-43));
        for (row, value) in [(2, f32::NAN), (4, f32::INFINITY), (6, f32::NEG_INFINITY)] {
            case.a.set(row * k + random.below(k), value);
        }
        case.check(&mut contexts, &Finisher::plain(&mut random, [1, 7, 20]), 2e-6);
    }
}
