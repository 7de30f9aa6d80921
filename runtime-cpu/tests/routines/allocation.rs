use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use tenfuse_runtime_cpu::{
    Attention, Context, Conv, Epilogue, Filter, Isa, Matmul, Pool, Rows, Sink, Weights, attention,
    conv, matmul,
};

use crate::memory::{Random, Tensor};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(data, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn only_the_first_calls_allocate() {
    let mut random = Random(1);
    let mut tensor = |sizes: &[usize]| Tensor::dense(&mut random, sizes, 0).filled(|| 0.5);
    let [square, out, image, weights] =
        [&[64, 64][..], &[64, 64], &[1, 8, 8, 64], &[64, 64, 3, 3]].map(&mut tensor);
    let a = square.matrices();
    let epilogue =
        Epilogue::new(Sink::Store(Rows { data: out.data, batch_stride: 0, row_stride: 64 }));
    let product = Matmul { batch: &[], m: 64, n: 64, k: 64, a, b: Weights::Strided(a) };
    let convolution = Conv {
        filter: Filter {
            in_channels: 64,
            out_channels: 64,
            groups: 1,
            kernel: [3, 3],
            strides: [1, 1],
            dilations: [1, 1],
        },
        images: 1,
        input_size: [8, 8],
        output_size: [8, 8],
        pad_before: [1, 1],
        input: image.rank4(),
        weights: Weights::Strided(weights.rank4()),
    };
    let attend = Attention {
        batch: &[],
        queries: 64,
        keys: 64,
        depth: 64,
        value_depth: 64,
        scale: 1.0,
        zero_nan: false,
        q: a,
        k: a,
        v: a,
        mask: Some(a),
        out: out.matrices(),
    };
    let mut context = Context::new(Arc::new(Pool::new(2).unwrap()), Isa::best());
    let mut allocations = || {
        let before = ALLOCATIONS.get();
        // SAFETY: the descriptors are those of live tensors.
        unsafe {
            matmul(&mut context, &product, &epilogue).unwrap();
            conv(&mut context, &convolution, &epilogue).unwrap();
            attention(&mut context, &attend).unwrap();
        }
        ALLOCATIONS.get() - before
    };
    assert!(allocations() > 0);
    assert_eq!(allocations(), 0);
}
