//! Times the routines on shapes from real models.
//!
//! `cargo run --release -p tenfuse-runtime-cpu --example shapes -- [THREADS [PART OF A NAME]]`
//!
//! As in a model, each call finds its input in cache and its weights in memory: calls take turns
//! over more copies of the weights than the caches hold. The best time of each case is reported.

use std::alloc::{Layout, alloc, dealloc};
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tenfuse_runtime_cpu::{
    Attention, Context, Conv, Epilogue, Filter, Isa, Matmul, Matrices, PackPlan, Pool, Rows, Sink,
    Tensor4, Weights, attention, conv, matmul,
};

const BEYOND_CACHE: usize = 96 << 20;
const HUGE_PAGE: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Right {
    Constant,
    ConstantTransposed,
    Bf16,
    Dynamic,
}

/// Names and `[m, n, k]`.
const MATMULS: &[(&str, [usize; 3], Right)] = &[
    ("bert qkv", [128, 2304, 768], Right::Constant),
    ("bert out", [128, 768, 768], Right::Constant),
    ("bert down", [128, 768, 3072], Right::Constant),
    ("bert down, batch 8", [1024, 768, 3072], Right::Constant),
    ("vit up", [197, 3072, 768], Right::ConstantTransposed),
    ("minilm up, 5", [5, 1536, 384], Right::Constant),
    ("minilm up, 16", [16, 1536, 384], Right::Constant),
    ("minilm down, 16", [16, 384, 1536], Right::Constant),
    ("minilm out, 128", [128, 384, 384], Right::Constant),
    ("whisper up", [1500, 1536, 384], Right::Constant),
    ("gpt2 decode out", [1, 768, 768], Right::Constant),
    ("gpt2 decode down", [1, 768, 3072], Right::Constant),
    ("gpt2 decode head", [1, 50257, 768], Right::ConstantTransposed),
    ("smollm decode up", [1, 3072, 576], Right::Bf16),
    ("smollm prefill up", [128, 3072, 576], Right::Bf16),
    ("dynamic square", [1024, 1024, 1024], Right::Dynamic),
    ("dynamic, 64", [64, 512, 784], Right::Dynamic),
    ("dynamic, 1", [1, 2048, 2048], Right::Dynamic),
];

/// Names and `[input side, in channels, out channels, groups, kernel side, stride]`.
const CONVS: &[(&str, [usize; 6])] = &[
    ("resnet stem", [224, 3, 64, 1, 7, 2]),
    ("resnet 1x1 56", [56, 64, 256, 1, 1, 1]),
    ("resnet 1x1 56 back", [56, 256, 64, 1, 1, 1]),
    ("resnet 1x1 14", [14, 1024, 256, 1, 1, 1]),
    ("resnet 1x1 7", [7, 512, 2048, 1, 1, 1]),
    ("resnet 1x1 stride 2", [28, 512, 1024, 1, 1, 2]),
    ("resnet stride 2", [56, 128, 128, 1, 3, 2]),
    ("resnet 3x3 56", [56, 64, 64, 1, 3, 1]),
    ("resnet 3x3 28", [28, 128, 128, 1, 3, 1]),
    ("resnet 3x3 14", [14, 256, 256, 1, 3, 1]),
    ("resnet 3x3 7", [7, 512, 512, 1, 3, 1]),
    ("vgg stem", [300, 3, 64, 1, 3, 1]),
    ("vgg 3x3 300", [300, 64, 64, 1, 3, 1]),
    ("vgg 3x3 150", [150, 128, 128, 1, 3, 1]),
    ("vgg 3x3 75", [75, 256, 256, 1, 3, 1]),
    ("vgg 3x3 38", [38, 512, 512, 1, 3, 1]),
    ("vgg 3x3 19", [19, 512, 512, 1, 3, 1]),
    ("mobilenet stem", [224, 3, 16, 1, 3, 2]),
    ("mobilenet 1x1 112", [112, 16, 64, 1, 1, 1]),
    ("mobilenet 1x1 56", [56, 72, 24, 1, 1, 1]),
    ("mobilenet depthwise 112", [112, 16, 16, 16, 3, 1]),
    ("mobilenet depthwise 112/2", [112, 64, 64, 64, 3, 2]),
    ("mobilenet depthwise 28", [28, 120, 120, 120, 5, 1]),
    ("mobilenet depthwise 14/2", [14, 672, 672, 672, 5, 2]),
    ("mobilenet depthwise 14", [14, 672, 672, 672, 3, 1]),
    ("mobilenet depthwise 7", [7, 960, 960, 960, 5, 1]),
    ("convnext depthwise 56", [56, 96, 96, 96, 7, 1]),
    ("convnext depthwise 14", [14, 384, 384, 384, 7, 1]),
    ("convnext depthwise 7", [7, 768, 768, 768, 7, 1]),
    ("resnext groups of 4", [56, 128, 128, 32, 3, 1]),
    ("resnext groups of 8", [28, 256, 256, 32, 3, 1]),
    ("resnext groups of 8/2", [56, 256, 256, 32, 3, 2]),
    ("resnext groups of 16", [14, 512, 512, 32, 3, 1]),
    ("window 2x2", [32, 256, 512, 1, 2, 1]),
    ("window 5x5", [27, 64, 192, 1, 5, 1]),
    ("window 7x7", [46, 128, 128, 1, 7, 1]),
    ("narrow 5x5", [112, 12, 32, 1, 5, 1]),
    ("narrow stride 2", [112, 32, 64, 1, 3, 2]),
    ("depthwise multiplier", [56, 32, 128, 32, 3, 1]),
];

/// Names and `[length, in channels, out channels, taps, dilation]`.
const LINES: &[(&str, [usize; 5])] = &[
    ("whisper stem", [3000, 80, 384, 3, 1]),
    ("vocoder upsample", [400, 256, 1024, 2, 1]),
    ("vocoder 256", [800, 256, 256, 11, 5]),
    ("vocoder 64", [8000, 64, 64, 3, 1]),
    ("vocoder 32", [32000, 32, 32, 7, 3]),
    ("vocoder 16", [32000, 16, 16, 7, 1]),
    ("text", [40, 192, 768, 5, 1]),
];

/// Names, `[key heads, query heads of each, queries, keys, depth]`, and whether there is a mask.
const ATTENTIONS: &[(&str, [usize; 5], bool)] = &[
    ("minilm, 16", [12, 1, 16, 16, 32], true),
    ("minilm, 128", [12, 1, 128, 128, 32], true),
    ("bert", [12, 1, 128, 128, 64], true),
    ("vit", [12, 1, 197, 197, 64], false),
    ("whisper", [6, 1, 1500, 1500, 64], false),
    ("gpt2 decode", [12, 1, 1, 257, 64], true),
    ("smollm decode", [3, 3, 1, 257, 64], true),
];

/// Floats between -1 and 1, in huge pages where the system offers them.
struct Slab(*mut f32, Layout);

impl Slab {
    fn new(floats: usize, fraction_mask: u32) -> Self {
        let layout =
            Layout::from_size_align(4 * floats, HUGE_PAGE).expect("a small size").pad_to_align();
        // SAFETY: the size is not zero, and only the allocation is advised and written.
        unsafe {
            let data = alloc(layout).cast::<f32>();
            assert!(!data.is_null(), "out of memory");
            #[cfg(target_os = "linux")]
            libc::madvise(data.cast(), layout.size(), libc::MADV_HUGEPAGE);
            for index in 0..floats {
                let value = (index as u32).wrapping_mul(2_654_435_761) as i32 as f32 / 2e9;
                data.add(index).write(f32::from_bits(value.to_bits() & fraction_mask));
            }
            Self(data, layout)
        }
    }

    fn of(floats: usize) -> Self {
        Self::new(floats, u32::MAX)
    }

    fn sink(&self, row_stride: usize) -> Sink {
        Sink::Store(Rows { data: self.0, batch_stride: 0, row_stride: row_stride as isize })
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this.
        unsafe { dealloc(self.0.cast(), self.1) };
    }
}

/// The best time in seconds of `call(turn)`.
fn best(mut call: impl FnMut(usize)) -> f64 {
    let (start, mut best, mut turn) = (Instant::now(), Duration::MAX, 0);
    while turn < 5 || start.elapsed() < Duration::from_millis(250) {
        let before = Instant::now();
        call(turn);
        (best, turn) = (best.min(before.elapsed()), turn + 1);
    }
    best.as_secs_f64()
}

struct Bench {
    context: Context,
    weights: Slab,
}

impl Bench {
    /// Packs copies of the weights, and prints how fast that and `call(context, packed)` are.
    fn time(
        &mut self,
        plan: &PackPlan,
        multiply_adds: usize,
        call: impl Fn(&mut Context, *const u8),
    ) {
        let copies = (BEYOND_CACHE / plan.bytes()).clamp(1, 1000);
        let copy =
            |turn: usize| self.weights.0.cast::<u8>().wrapping_add(turn % copies * plan.bytes());
        let fill = |turn| {
            let before = Instant::now();
            // SAFETY: the slab holds `copies` aligned buffers, and what they held is a finite float.
            (0..plan.parts()).for_each(|part| unsafe { plan.fill(part, copy(turn)) });
            before.elapsed()
        };
        let packing = (0..copies).map(fill).min().unwrap_or_default().as_secs_f64();
        let (bytes, seconds) =
            (plan.bytes() as f64 / 1e9, best(|turn| call(&mut self.context, copy(turn))));
        report(seconds, multiply_adds);
        println!(" {:6.1} GB/s, packed at {:4.1} GB/s", bytes / seconds, bytes / packing);
    }

    fn matmul(&mut self, [m, n, k]: [usize; 3], right: Right) -> Result<(), Box<dyn Error>> {
        let b = Slab::new(k * n, if right == Right::Bf16 { 0xffff_0000 } else { u32::MAX });
        let (a, bias, out) = (Slab::of(m * k), Slab::of(n), Slab::of(m * n));
        let matrix = |of: &Slab, columns: usize| Matrices {
            data: of.0,
            batch_strides: &[],
            row_stride: columns as isize,
            column_stride: 1,
        };
        let epilogue = Epilogue { bias: Some(bias.0), ..Epilogue::new(out.sink(n)) };
        let run = |context: &mut Context, b| {
            let op = Matmul { batch: &[], m, n, k, a: matrix(&a, k), b };
            // SAFETY: the slabs have these sizes.
            unsafe { matmul(context, &op, &epilogue) }.expect("a valid product");
        };
        if right == Right::Dynamic {
            report(best(|_| run(&mut self.context, Weights::Strided(matrix(&b, n)))), m * n * k);
            println!();
            return Ok(());
        }
        let strides = if right == Right::Constant { [n as isize, 1] } else { [1, k as isize] };
        // SAFETY: the slab has this size and outlives the plan.
        let plan = unsafe { PackPlan::matmul(self.context.isa(), [k, n], b.0, strides) }?;
        self.time(&plan, m * n * k, |context, packed| run(context, Weights::Packed(packed)));
        Ok(())
    }

    fn conv(&mut self, filter: Filter, input_size: [usize; 2]) -> Result<(), Box<dyn Error>> {
        let Filter { in_channels, out_channels, groups, kernel, strides, dilations } = filter;
        let (taps, [height, width]) = (kernel[0] * kernel[1], input_size);
        let output_size = [0, 1].map(|axis| input_size[axis].div_ceil(strides[axis]));
        let pad_before = [0, 1].map(|axis| kernel[axis] / 2 * dilations[axis]);
        let depth = in_channels / groups * taps;
        let results = output_size[0] * output_size[1] * out_channels;
        let [input, weights, bias, out] =
            [height * width * in_channels, depth * out_channels, out_channels, results]
                .map(Slab::of);
        let tensor = |of: &Slab, strides: [usize; 4]| Tensor4 {
            data: of.0,
            strides: strides.map(|s| s as isize),
        };
        // An image arrives in planes, and everything later has its channels last.
        let strides = if in_channels == 3 {
            [0, width, 1, height * width]
        } else {
            [0, width * in_channels, in_channels, 1]
        };
        let source = tensor(&weights, [depth, taps, kernel[1], 1]);
        // SAFETY: the slab has this size and outlives the plan.
        let plan = unsafe { PackPlan::conv(self.context.isa(), &filter, source) }?;
        let clamp = Some((0.0, f32::INFINITY));
        let epilogue =
            Epilogue { bias: Some(bias.0), clamp, ..Epilogue::new(out.sink(out_channels)) };
        self.time(&plan, results * depth, |context, packed| {
            let (input, weights) = (tensor(&input, strides), Weights::Packed(packed));
            let op =
                Conv { filter, images: 1, input_size, output_size, pad_before, input, weights };
            // SAFETY: the slabs have these sizes.
            unsafe { conv(context, &op, &epilogue) }.expect("a valid convolution");
        });
        Ok(())
    }

    fn attention(&mut self, [heads, members, queries, keys, depth]: [usize; 5], masked: bool) {
        let width = heads * members * depth;
        let [q, k, v, mask, out] =
            [queries * width, keys * width, keys * width, keys, queries * width].map(Slab::of);
        // A decoder's cache is stored head by head; otherwise the heads of a token are adjacent.
        let (key_stride, head_stride) =
            if queries == 1 { (depth, keys * depth) } else { (width, depth) };
        let (own, shared) =
            ([(members * depth) as isize, depth as isize], [head_stride as isize, 0]);
        let matrices = |of: &Slab, batch_strides, row: usize| Matrices {
            data: of.0,
            batch_strides,
            row_stride: row as isize,
            column_stride: 1,
        };
        let op = Attention {
            batch: &[heads, members],
            queries,
            keys,
            depth,
            value_depth: depth,
            scale: 0.125,
            zero_nan: false,
            q: matrices(&q, &own, width),
            k: matrices(&k, &shared, key_stride),
            v: matrices(&v, &shared, key_stride),
            mask: masked.then(|| matrices(&mask, &[0, 0], 0)),
            out: matrices(&out, &own, width),
        };
        let seconds = best(|turn| {
            let (mut op, size) = (op, keys * width);
            if queries == 1 {
                // A decoder's cache has left the processor's caches by the next step.
                op.k.data =
                    self.weights.0.wrapping_add(turn % (BEYOND_CACHE / 8 / size) * 2 * size);
                op.v.data = op.k.data.wrapping_add(size);
            }
            // SAFETY: the slabs have these sizes.
            unsafe { attention(&mut self.context, &op) }.expect("valid attention");
        });
        report(seconds, 2 * queries * keys * width);
        println!();
    }
}

fn report(seconds: f64, multiply_adds: usize) {
    print!("{:10.1} us {:6.1} GFLOP/s", seconds * 1e6, 2e-9 * multiply_adds as f64 / seconds);
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let threads = arguments.next().map_or(Ok(1), |count| count.parse())?;
    let pattern = arguments.next().unwrap_or_default();
    let announce = |kind: &str, name: &str| {
        let name = format!("{kind} {name}");
        name.contains(&pattern).then(|| print!("{name:32}")).is_some()
    };
    let pool = Arc::new(Pool::new(threads)?);
    if announce("pool", "fork and join") {
        // Each task waits for all to have started, or the caller would simply run them all.
        let fork = || {
            let started = AtomicUsize::new(0);
            pool.run(threads, &|_, _| {
                started.fetch_add(1, Relaxed);
                while started.load(Relaxed) < threads {
                    std::hint::spin_loop();
                }
            });
        };
        let thousand = best(|_| (0..1000).for_each(|_| fork()));
        println!("{:10.3} us", thousand * 1e3);
    }
    let mut bench =
        Bench { context: Context::new(pool, Isa::chosen()?), weights: Slab::of(BEYOND_CACHE / 2) };
    for &(_, sizes, right) in MATMULS.iter().filter(|case| announce("matmul", case.0)) {
        bench.matmul(sizes, right)?;
    }
    for &(_, sizes) in CONVS.iter().filter(|case| announce("conv", case.0)) {
        let [side, in_channels, out_channels, groups, taps, stride] = sizes;
        let (kernel, strides, dilations) = ([taps; 2], [stride; 2], [1; 2]);
        let filter = Filter { in_channels, out_channels, groups, kernel, strides, dilations };
        bench.conv(filter, [side; 2])?;
    }
    for &(_, sizes) in LINES.iter().filter(|case| announce("line", case.0)) {
        let [length, in_channels, out_channels, taps, dilation] = sizes;
        let (kernel, strides, dilations) = ([1, taps], [1; 2], [1, dilation]);
        let filter = Filter { in_channels, out_channels, groups: 1, kernel, strides, dilations };
        bench.conv(filter, [1, length])?;
    }
    for &(_, sizes, masked) in ATTENTIONS.iter().filter(|case| announce("attention", case.0)) {
        bench.attention(sizes, masked);
    }
    Ok(())
}
