use tenfuse_runtime_cpu::{Conv, Filter, IntegerConv, Integers, PackPlan, Weights, integer_conv};

use crate::harness::{Contexts, Finisher};
use crate::memory::{Fenced, Packed, Random};

/// Bytes with four axes, next to an inaccessible page.
struct Codes {
    memory: Fenced,
    strides: [isize; 4],
    signed: bool,
}

impl Codes {
    /// The axes lie in `order`, outermost first. The values are `choices`, or any if there are none.
    fn new(
        random: &mut Random,
        sizes: [usize; 4],
        order: [usize; 4],
        signed: bool,
        choices: &[u8],
    ) -> Self {
        let (mut strides, mut count) = ([0; 4], 1);
        for axis in order.into_iter().rev().filter(|&axis| sizes[axis] != 1) {
            (strides[axis], count) = (count as isize, count * sizes[axis]);
        }
        let memory = Fenced::new(count, 0, random.one_in(2));
        for at in 0..count {
            let value =
                if choices.is_empty() { random.below(256) as u8 } else { random.pick(choices) };
            // SAFETY: the memory has that many bytes.
            unsafe { memory.data.add(at).write(value) };
        }
        Self { memory, strides, signed }
    }

    fn at(&self, index: [usize; 4]) -> i32 {
        let offset = index.iter().zip(self.strides).map(|(at, stride)| at * stride as usize);
        // SAFETY: callers pass an element.
        let byte = unsafe { *self.memory.data.add(offset.sum()) };
        if self.signed { (byte as i8).into() } else { byte.into() }
    }

    fn integers(&self) -> Integers<'_> {
        Integers { data: self.memory.data, strides: &self.strides, signed: self.signed }
    }
}

fn check(
    contexts: &mut Contexts,
    random: &mut Random,
    filter: Filter,
    [images, height, width]: [usize; 3],
) {
    const IN_ORDER: [usize; 4] = [0, 1, 2, 3];
    let Filter { in_channels, out_channels, groups, kernel, strides, dilations } = filter;
    let (inputs, outputs) = (in_channels / groups, out_channels / groups);
    let (signed, packs) = ([random.one_in(3), !random.one_in(3)], !random.one_in(4));
    let (input_size, pad_before) = ([height, width], [random.below(4), random.below(4)]);
    let output_size = [0, 1].map(|axis| input_size[axis].div_ceil(strides[axis]) + random.below(3));
    let order = random.pick(&[IN_ORDER, IN_ORDER, IN_ORDER, [0, 3, 1, 2]]);
    let extremes = random.pick(&[&[][..], &[0, 127, 128, 255, 255]]);
    let x = Codes::new(random, [images, height, width, in_channels], order, signed[0], extremes);
    let (order, choices) =
        (random.pick(&[IN_ORDER, [2, 3, 1, 0]]), random.pick(&crate::quantized::WEIGHTS));
    let w =
        Codes::new(random, [out_channels, inputs, kernel[0], kernel[1]], order, signed[1], choices);
    let p = Codes::new(random, [1; 4], IN_ORDER, signed[0], &[]);
    let (count, choices) =
        (random.pick(&[1, out_channels]), random.pick(&[&[0][..], &[0, 0, 0, 9], &[]]));
    let q = Codes::new(random, [count, 1, 1, 1], IN_ORDER, signed[1], choices);

    let rows = images * output_size[0] * output_size[1];
    let expected = (0..rows * out_channels).map(|index| {
        let (pixel, output) = (index / out_channels, index % out_channels);
        let (line, mut sum) = (pixel / output_size[1], 0);
        let (image, at) = (line / output_size[0], [line % output_size[0], pixel % output_size[1]]);
        for tap in (0..kernel[0] * kernel[1]).map(|tap| [tap / kernel[1], tap % kernel[1]]) {
            let [y, x_at] = [0, 1].map(|axis| {
                let reach = at[axis] * strides[axis] + tap[axis] * dilations[axis];
                reach.checked_sub(pad_before[axis]).filter(|&at| at < input_size[axis])
            });
            let Some((y, x_at)) = y.zip(x_at) else { continue };
            for input in 0..inputs {
                let code = x.at([image, y, x_at, output / outputs * inputs + input]);
                let weight = w.at([output, input, tap[0], tap[1]]) - q.at([output, 0, 0, 0]);
                sum += (code - p.at([0; 4])) * weight;
            }
        }
        sum
    });
    let (expected, finisher): (Vec<i32>, _) =
        (expected.collect(), Finisher::plain(random, [1, rows, out_channels]));
    for context in contexts.all() {
        let isa = context.isa();
        // SAFETY: the operands have these sizes and strides.
        let got = finisher.run(|epilogue| unsafe {
            let packed = Packed::new(&PackPlan::integer_conv(isa, &filter, w.integers()).unwrap());
            let weights = if packs {
                Weights::Packed(packed.address())
            } else {
                Weights::Strided(w.integers())
            };
            let conv = Conv {
                filter,
                images,
                input_size,
                output_size,
                pad_before,
                input: x.integers(),
                weights,
            };
            let op = IntegerConv { conv, zeros: [p.integers(), q.integers()] };
            integer_conv(context, &op, epilogue.sink).unwrap();
        });
        let same = got.iter().map(|bits| bits.to_bits() as i32).eq(expected.iter().copied());
        assert!(
            same,
            "{isa:?}: {filter:?} on {images} of {input_size:?}, {signed:?}, packed: {packs}"
        );
    }
}

fn filter(random: &mut Random, [groups, inputs, outputs]: [usize; 3]) -> Filter {
    let mut pair = |choices: &[usize]| [random.pick(choices), random.pick(choices)];
    Filter {
        in_channels: groups * inputs,
        out_channels: groups * outputs,
        groups,
        kernel: pair(&[1, 1, 2, 3, 3, 4, 5, 6]),
        strides: pair(&[1, 1, 2, 3]),
        dilations: pair(&[1, 1, 2]),
    }
}

fn check_many(seed: u64, cases: usize, mut channels: impl FnMut(&mut Random) -> [usize; 3]) {
    let (mut contexts, mut random) = (Contexts::new(), Random(seed));
    for _ in 0..cases {
        let channels = channels(&mut random);
        let (filter, sizes) = (
            filter(&mut random, channels),
            [random.pick(&[1, 1, 2]), random.below(6), random.below(8)],
        );
        check(&mut contexts, &mut random, filter, sizes);
    }
}

#[test]
fn convolutions_without_groups() {
    check_many(1, 60, |random| [1, random.pick(&[1, 3, 4, 7, 8, 12]), 1 + random.below(80)]);
}

#[test]
fn grouped_convolutions() {
    check_many(2, 60, |random| {
        [2 + random.below(5), random.pick(&[1, 2, 4, 5, 8]), random.pick(&[1, 4, 9, 16, 35])]
    });
}

#[test]
fn depthwise_convolutions() {
    check_many(3, 60, |random| {
        [random.pick(&[2, 8, 19, 40, 200]), 1, random.pick(&[1, 1, 1, 2, 3])]
    });
}

#[test]
fn convolutions_in_many_blocks_and_tasks() {
    let (mut contexts, mut random) = (Contexts::new(), Random(4));
    let cases = [
        ([1, 68, 300], [1, 3, 4]),
        ([1, 4, 20], [2, 21, 33]),
        ([70, 4, 5], [1, 9, 9]),
        ([3, 8, 150], [1, 4, 30]),
        ([30, 1, 1], [1, 3, 260]),
    ];
    for (channels, sizes) in cases.into_iter().chain(cases) {
        let filter = Filter { kernel: [2, 3], ..filter(&mut random, channels) };
        check(&mut contexts, &mut random, filter, sizes);
    }
}
