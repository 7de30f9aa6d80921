use tenfuse_runtime_cpu::{Conv, Filter, Isa, PackPlan, Weights, conv};

use crate::harness::{Contexts, Expected, Finisher, poison};
use crate::memory::{Packed, Random, Tensor};

#[derive(Clone, Copy, Debug)]
struct Case {
    filter: Filter,
    images: usize,
    size: [usize; 2],
    pads: [[usize; 2]; 2],
    packed: bool,
    poisoned: bool,
}

fn plain(in_channels: usize, out_channels: usize, side: usize) -> Filter {
    Filter {
        in_channels,
        out_channels,
        groups: 1,
        kernel: [side; 2],
        strides: [1; 2],
        dilations: [1; 2],
    }
}

fn weight_sizes(filter: &Filter) -> [usize; 4] {
    [filter.out_channels, filter.in_channels / filter.groups, filter.kernel[0], filter.kernel[1]]
}

impl Case {
    fn new(filter: Filter, size: [usize; 2]) -> Self {
        let pads = [filter.kernel.map(|taps| taps / 2); 2];
        Self { filter, images: 1, size, pads, packed: true, poisoned: false }
    }

    fn output_size(&self) -> [usize; 2] {
        [0, 1].map(|a| {
            let reach = (self.filter.kernel[a] - 1) * self.filter.dilations[a];
            (self.size[a] + self.pads[0][a] + self.pads[1][a])
                .saturating_sub(reach)
                .div_ceil(self.filter.strides[a])
        })
    }

    fn expected(&self, input: &[f32], weights: &[f32], relative: f64) -> Vec<Expected> {
        let (f, [height, width]) = (self.filter, self.output_size());
        let [outputs, depth, kh, kw] = weight_sizes(&f);
        let element = |at: usize| {
            let (pixel, out) = (at / outputs, at % outputs);
            let position = [pixel / width % height, pixel % width];
            let taps = (0..kh * kw).filter_map(|tap| {
                let [y, x] = [0, 1].map(|a| {
                    (position[a] * f.strides[a] + [tap / kw, tap % kw][a] * f.dilations[a])
                        .wrapping_sub(self.pads[0][a])
                });
                (y < self.size[0] && x < self.size[1])
                    .then(|| (tap, (pixel / width / height * self.size[0] + y) * self.size[1] + x))
            });
            let terms = taps.flat_map(|(tap, source)| {
                let first = source * f.in_channels + out / (outputs / f.groups) * depth;
                (0..depth).map(move |c| {
                    f64::from(input[first + c])
                        * f64::from(weights[(out * depth + c) * kh * kw + tap])
                })
            });
            Expected::sum(terms, relative)
        };
        (0..self.images * height * width * outputs).map(element).collect()
    }

    fn check(&self, contexts: &mut Contexts, random: &mut Random) {
        let Self { filter, images, size: [height, width], .. } = *self;
        let sizes = [images, height, width, filter.in_channels];
        let input = if random.one_in(5) {
            let planar = [filter.in_channels * height * width, width, 1, height * width];
            Tensor::with_strides(random, &sizes, planar.map(|stride| stride as isize).to_vec())
        } else {
            Tensor::scattered(random, &sizes)
        };
        let input = input.filled(|| random.value());
        // Packing finds which type the weights are exact in.
        let kept_bits = random.pick(&[None, None, Some(0xffff_0000), Some(u32::MAX)]);
        let weights =
            Tensor::scattered(random, &weight_sizes(&filter)).filled(|| match kept_bits {
                Some(bits) => f32::from_bits(random.f16_value().to_bits() & bits),
                None => random.value(),
            });
        if self.poisoned {
            poison(random, &input);
        }
        let output_size = self.output_size();
        let mut expected = self.expected(&input.values(), &weights.values(), 5e-6);
        let finisher = Finisher::new(
            random,
            [1, images * output_size[0] * output_size[1], filter.out_channels],
        );
        finisher.finish(&mut expected);
        contexts.check(&(self, &input.strides, &weights.strides), &expected, |context| {
            // SAFETY: the descriptors are those of live tensors.
            unsafe {
                let plan = || PackPlan::conv(context.isa(), &filter, weights.rank4()).unwrap();
                let packed = self.packed.then(|| Packed::new(&plan()));
                let weights = packed.as_ref().map_or(Weights::Strided(weights.rank4()), |packed| {
                    Weights::Packed(packed.address())
                });
                let op = Conv {
                    filter,
                    images,
                    input_size: self.size,
                    output_size,
                    pad_before: self.pads[0],
                    input: input.rank4(),
                    weights,
                };
                finisher.run(|epilogue| conv(context, &op, epilogue).unwrap())
            }
        });
    }
}

fn random_case(random: &mut Random, groups: usize, [inputs, outputs]: [usize; 2]) -> Case {
    let mut pair = |choices: &[usize]| [random.pick(choices), random.pick(choices)];
    let (kernel, strides, dilations) =
        (pair(&[1, 1, 2, 3, 3, 5]), pair(&[1, 1, 2, 3]), pair(&[1, 1, 1, 2]));
    Case {
        filter: Filter {
            in_channels: groups * inputs,
            out_channels: groups * outputs,
            groups,
            kernel,
            strides,
            dilations,
        },
        size: pair(&[0, 1, 1, 2, 4, 5, 7, 7, 9, 12, 17]),
        pads: [pair(&[0, 0, 1, 2, 6]), pair(&[0, 0, 1, 3])],
        images: random.pick(&[1, 1, 1, 1, 2, 2, 3, 0]),
        packed: random.one_in(2),
        poisoned: random.one_in(8),
    }
}

#[test]
fn grouped_convolutions_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(1));
    for _ in 0..300 {
        let (groups, channels) = (random.pick(&[1, 1, 2, 3]), [random.below(11), random.below(20)]);
        random_case(&mut random, groups, channels).check(&mut contexts, &mut random);
    }
}

#[test]
fn depthwise_convolutions_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(2));
    for _ in 0..150 {
        let groups = random.pick(&[2, 7, 8, 16, 27, 40, 75]);
        random_case(&mut random, groups, [1, 1]).check(&mut contexts, &mut random);
    }
    for (groups, side, size) in [(150, 5, [14, 14]), (24, 3, [45, 40]), (70, 3, [2, 500])] {
        Case::new(Filter { groups, ..plain(groups, groups, side) }, size)
            .check(&mut contexts, &mut random);
    }
}

#[test]
fn small_groups_and_multipliers_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(6));
    for _ in 0..200 {
        let groups = random.pick(&[2, 3, 5, 8, 11]);
        let channels = [random.pick(&[1, 1, 2, 3, 4, 8, 16]), random.pick(&[1, 2, 3, 4, 8, 9, 17])];
        random_case(&mut random, groups, channels).check(&mut contexts, &mut random);
    }
}

#[test]
fn filters_with_few_outputs_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(10));
    for _ in 0..80 {
        let channels = [random.pick(&[8, 16, 21, 47, 64]), random.pick(&[1, 1, 2, 3, 5])];
        random_case(&mut random, 1, channels).check(&mut contexts, &mut random);
    }
    Case::new(plain(37, 2, 3), [70, 90]).check(&mut contexts, &mut random);
}

#[test]
fn filters_with_few_inputs_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(11));
    for _ in 0..80 {
        let channels = [random.pick(&[1, 2, 3, 3, 4]), random.pick(&[9, 17, 24, 32, 45, 70])];
        let case = random_case(&mut random, 1, channels);
        let size = [case.size[0], 25 + random.below(30)];
        Case { size, ..case }.check(&mut contexts, &mut random);
    }
    // Several tasks along a line, several bands of lines, and tasks that meet only padding.
    let wave = Filter { kernel: [1, 10], strides: [1, 5], ..plain(1, 150, 1) };
    let stem = Filter { strides: [2, 2], ..plain(3, 20, 3) };
    for _ in 0..3 {
        Case::new(wave, [1, 3000]).check(&mut contexts, &mut random);
        let case = Case { images: 2, pads: [[40, 1], [1, 9]], ..Case::new(stem, [37, 30]) };
        case.check(&mut contexts, &mut random);
    }
}

#[test]
fn large_windows_over_many_patches_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(7));
    // Groups, their inputs and outputs, then the kernel, strides, dilations and size.
    let cases = [
        (70, [1, 1], [[7, 7], [1, 1], [1, 1], [23, 25]]),
        (9, [1, 1], [[11, 11], [2, 2], [1, 1], [30, 41]]),
        (10, [1, 1], [[5, 6], [1, 1], [3, 2], [40, 29]]),
        (5, [1, 1], [[13, 11], [1, 1], [1, 1], [4, 9]]),
        (19, [1, 1], [[1, 31], [1, 1], [1, 1], [1, 2100]]),
        (17, [4, 4], [[3, 3], [1, 1], [1, 1], [11, 131]]),
        (3, [2, 5], [[4, 5], [2, 3], [3, 2], [77, 80]]),
        (4, [3, 2], [[1, 8], [1, 2], [1, 4], [2, 900]]),
        (6, [1, 3], [[2, 3], [1, 1], [30, 17], [33, 140]]),
    ];
    for (groups, [inputs, outputs], [kernel, strides, dilations, size]) in cases {
        let filter = Filter {
            groups,
            kernel,
            strides,
            dilations,
            ..plain(groups * inputs, groups * outputs, 1)
        };
        let case = Case::new(filter, size);
        case.check(&mut contexts, &mut random);
        Case { images: 2, packed: false, poisoned: true, ..case }.check(&mut contexts, &mut random);
    }
}

#[test]
fn convolutions_of_many_blocks_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(3));
    let strided = |filter| Filter { strides: [2, 2], ..filter };
    let cases = [
        Case::new(strided(plain(3, 20, 7)), [40, 37]),
        Case::new(strided(plain(130, 70, 3)), [9, 11]),
        Case::new(strided(plain(30, 530, 1)), [9, 11]),
        Case::new(Filter { kernel: [1, 3], ..plain(200, 24, 1) }, [1, 120]),
        Case { images: 2, ..Case::new(plain(45, 50, 1), [13, 14]) },
    ];
    for case in cases {
        for packed in [false, true, true] {
            Case { packed, ..case }.check(&mut contexts, &mut random);
        }
    }
}

#[test]
fn winograd_tiles_match_the_definition_and_contain_non_finite_inputs() {
    let (mut contexts, mut random) = (Contexts::new(), Random(4));
    // Both tiles, with few and many of them, and with one and several blocks of channels.
    let cases = [
        (plain(32, 32, 3), [28, 30]),
        (plain(35, 77, 3), [40, 43]),
        (plain(50, 43, 3), [11, 15]),
        (plain(67, 70, 3), [6, 6]),
        (plain(261, 70, 3), [2, 14]),
        (plain(260, 20, 3), [36, 36]),
    ];
    for (filter, size) in cases {
        let case = Case::new(filter, size);
        case.check(&mut contexts, &mut random);
        Case { poisoned: true, ..case }.check(&mut contexts, &mut random);
        Case { images: 2, pads: [[0, 2], [2, 0]], poisoned: true, ..case }
            .check(&mut contexts, &mut random);
    }
    Case { packed: false, ..Case::new(plain(32, 32, 3), [44, 44]) }
        .check(&mut contexts, &mut random);
}

#[test]
fn dilated_winograd_tiles_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(8));
    let cases = [
        (plain(32, 35, 3), [2, 2], [41, 47]),
        (plain(35, 40, 3), [1, 5], [23, 63]),
        (plain(50, 43, 3), [4, 3], [15, 37]),
        (plain(67, 70, 3), [3, 4], [6, 8]),
        (plain(64, 64, 3), [7, 29], [15, 57]),
    ];
    for (filter, dilations, size) in cases {
        let case = Case { pads: [dilations; 2], ..Case::new(Filter { dilations, ..filter }, size) };
        for (images, poisoned) in [(1, false), (1, true), (2, true)] {
            Case { images, poisoned, ..case }.check(&mut contexts, &mut random);
        }
    }
}

#[test]
fn winograd_tiles_along_lines_match_the_definition() {
    let (mut contexts, mut random) = (Contexts::new(), Random(9));
    // Input and output channels, taps, dilation and width.
    let cases = [
        [67, 70, 2, 1, 500],
        [50, 43, 3, 1, 143],
        [35, 33, 7, 3, 700],
        [131, 70, 6, 1, 97],
        [35, 45, 4, 40, 900],
        [27, 45, 11, 5, 417],
        [40, 460, 3, 2, 150],
    ];
    for [inputs, outputs, taps, dilation, width] in cases {
        let filter =
            Filter { kernel: [1, taps], dilations: [1, dilation], ..plain(inputs, outputs, 1) };
        let pads = [[0, taps / 2 * dilation]; 2];
        let case = Case { pads, ..Case::new(filter, [1, width]) };
        case.check(&mut contexts, &mut random);
        Case { poisoned: true, pads: [pads[0], [0, 0]], ..case }.check(&mut contexts, &mut random);
    }
    for (kernel, dilations) in [([2, 2], [1, 1]), ([7, 7], [1, 1]), ([3, 4], [2, 3])] {
        let case = Case::new(Filter { kernel, dilations, ..plain(35, 70, 1) }, [9, 47]);
        let case = Case { pads: [[2, 1], [1, 1]], ..case };
        case.check(&mut contexts, &mut random);
        Case { images: 2, poisoned: true, ..case }.check(&mut contexts, &mut random);
    }
    // Many short lines, of which some are padding.
    for taps in [2, 3, 7] {
        let filter = Filter { kernel: [1, taps], strides: [2, 1], ..plain(64, 70, 1) };
        let case = Case { images: 3, pads: [[3, 1], [2, taps - 1]], ..Case::new(filter, [9, 23]) };
        Case { packed: false, ..case }.check(&mut contexts, &mut random);
        Case { pads: [[3, 3], [2, 3]], ..case }.check(&mut contexts, &mut random);
        Case { poisoned: true, ..case }.check(&mut contexts, &mut random);
    }
}

#[test]
fn impossible_filters_are_errors() {
    let weights = Tensor::dense(&mut Random(5), &[4, 4, 1, 1], 0);
    let error = |filter| {
        // SAFETY: a plan that fails reads nothing.
        unsafe { PackPlan::conv(Isa::best(), &filter, weights.rank4()) }.unwrap_err().to_string()
    };
    assert!(error(Filter { groups: 3, ..plain(4, 4, 1) }).contains("groups"));
    assert!(error(Filter { groups: 0, ..plain(0, 0, 1) }).contains("groups"));
    assert!(error(Filter { strides: [1, 0], ..plain(4, 4, 1) }).contains("positive"));
    assert!(error(plain(1 << 40, 1 << 40, 1)).contains("too large"));
}
