//! The target and its devices, apart from what kernels compute.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{DType, ErrorKind, Launch, Target, UnaryOp};

use crate::build::Case;
use crate::harness::TARGETS;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the contracts are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contracts are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How many allocations this thread has made.
pub fn allocations() -> usize {
    ALLOCATIONS.get()
}

fn negation(count: usize) -> Kernel {
    let mut case = Case::default();
    let i = case.axis(count);
    let x = case.read(DType::F32, count, &i);
    let y = case.unary(UnaryOp::Neg, x);
    case.write(count, i, y);
    case.kernel
}

#[test]
fn kernels_are_launched_by_position_on_device_memory() {
    let device = TARGETS[0].load(&[negation(1), negation(2)]).unwrap();
    let memory = [8, 8].map(|bytes| device.allocate(bytes).unwrap());
    let (addresses, mut result) = ([memory[0].address(), memory[1].address()], [0; 8]);
    let mut queue = device.queue().unwrap();
    // SAFETY: both buffers hold the two floats that the kernel indexes.
    unsafe {
        queue.write(addresses[0], [1f32, 2.0].map(f32::to_le_bytes).as_flattened()).unwrap();
        queue.time(&mut |queue| queue.launch(Launch::new(1, &addresses, &[], 0))).unwrap();
        queue.read(&mut result, addresses[1]).unwrap();
    }
    assert_eq!(result, [-1f32, -2.0].map(f32::to_le_bytes).as_flattened());
}

#[test]
fn the_fixed_target_prints_but_does_not_run() {
    let (target, kernels) = (CpuTarget::x86_64_avx2().unwrap(), [negation(64)]);
    assert!(target.emit("clif", &kernels).unwrap().contains("load.f32x4"));
    assert!(target.emit("asm", &kernels).unwrap().contains("vxorps"));
    assert_eq!(target.load(&kernels).err().map(|error| error.kind()), Some(ErrorKind::Device));
}

#[test]
fn bad_requests_are_refused() {
    assert_eq!(CpuTarget::new(Some(0)).err().map(|error| error.kind()), Some(ErrorKind::Input));
    assert_eq!(TARGETS[0].emit("ptx", &[]).unwrap_err().kind(), ErrorKind::Input);
    let mut malformed = negation(4);
    malformed.buffers.pop();
    assert!(TARGETS[0].load(&[malformed]).is_err());
}

#[cfg(target_os = "linux")]
#[test]
fn dropping_a_device_frees_its_code() {
    let generated_bytes = || -> u64 {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let size = |line: &str| {
            let fields: Vec<&str> = line.split_whitespace().collect();
            let (start, end) = fields[0].split_once('-')?;
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            (fields[1].contains('x') && fields.len() == 5).then_some(end - start)
        };
        maps.lines().filter_map(size).sum()
    };
    // Other tests hold a few pages of code meanwhile; these devices take at least one each.
    let devices: Vec<_> =
        (0..400).map(|_| TARGETS[0].load(&[Kernel::default()]).unwrap()).collect();
    let held = generated_bytes();
    drop(devices);
    assert!(generated_bytes() + 200 * 4096 < held);
}
