//! Launching cases on fenced memory, and judging what they wrote.

use std::sync::LazyLock;

use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_ir::kernel::Access;
use tenfuse_ir::{DType, Fault, Launch, PackJob, Scalar, Target, Tensor};

use crate::build::Case;
use crate::device::allocations;
use crate::reference::evaluate;

pub static TARGETS: LazyLock<[CpuTarget; 3]> =
    LazyLock::new(|| [1, 2, 7].map(|threads| CpuTarget::new(Some(threads)).unwrap()));

/// The narrower widths that the processor has. Cranelift generates all code at the first.
static NARROWER: LazyLock<Vec<CpuTarget>> = LazyLock::new(|| {
    let widths = [128, 256].into_iter().filter(|&bits| bits < TARGETS[0].width());
    widths.map(|bits| TARGETS[0].clone().with_width(bits)).collect()
});

/// A multiple of the page size everywhere.
const PAGE: usize = 1 << 16;
const FILLER: u8 = 0xa5;

/// Bytes between two pages that cannot be touched, up against the second.
struct Fenced {
    map: *mut u8,
    room: usize,
    len: usize,
}

impl Fenced {
    fn new(bytes: &[u8]) -> Self {
        let (len, room) = (bytes.len(), bytes.len().next_multiple_of(PAGE));
        // SAFETY: all of this is within a fresh mapping.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let map = libc::mmap(std::ptr::null_mut(), room + 2 * PAGE, 0, flags, -1, 0);
            assert_ne!(map, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(map.add(PAGE), room, libc::PROT_READ | libc::PROT_WRITE), 0);
            let fenced = Self { map: map.cast(), room, len };
            fenced.map.add(PAGE).write_bytes(FILLER, room);
            fenced.start().copy_from(bytes.as_ptr(), len);
            fenced
        }
    }

    fn start(&self) -> *mut u8 {
        self.map.wrapping_add(PAGE + self.room - self.len)
    }

    fn contents(&self) -> &[u8] {
        // SAFETY: `new` made these bytes readable and initialised them.
        let all = unsafe { std::slice::from_raw_parts(self.map.add(PAGE), self.room) };
        let (before, contents) = all.split_at(self.room - self.len);
        assert!(before.iter().rev().take(256).all(|&byte| byte == FILLER), "a write out of bounds");
        contents
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made.
        unsafe { libc::munmap(self.map.cast(), self.room + 2 * PAGE) };
    }
}

fn to_bytes(dtype: DType, values: &[Scalar]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (at, value) in values.iter().enumerate() {
        // Any byte but 0 is true.
        let scale = if dtype == DType::Bool { 1 << (at % 8) } else { 1 };
        bytes.extend_from_slice(&(value.bits() * scale).to_le_bytes()[..dtype.bytes()]);
    }
    bytes
}

/// Launches a case, with the buffer `packed` packed first. Returns the buffers afterwards.
pub fn launch(
    target: &CpuTarget,
    case: &Case,
    packed: Option<usize>,
) -> (Vec<Vec<Scalar>>, Option<Fault>) {
    let mut kernel = case.kernel.clone();
    let typed = kernel.buffers.iter().zip(&case.buffers);
    let mut contents: Vec<Vec<u8>> = typed.map(|(b, values)| to_bytes(b.dtype, values)).collect();
    if let Some(buffer) = packed {
        assert!(target.packs(&kernel, buffer));
        let shape = [case.buffers[buffer].len()];
        let tensor =
            Tensor::from_owner(kernel.buffers[buffer].dtype, &shape, contents[buffer].clone())
                .unwrap();
        let job = PackJob::new(&kernel, buffer, &tensor);
        contents[buffer] = target.pack(&[job, job]).unwrap()[1].bytes().to_vec();
        kernel.buffers[buffer].access = Access::Packed;
    }
    let memory: Vec<Fenced> = contents.iter().map(|bytes| Fenced::new(bytes)).collect();
    let addresses: Vec<u64> = memory.iter().map(|fenced| fenced.start() as u64).collect();
    let device = target.load(std::slice::from_ref(&kernel));
    let device = device.unwrap_or_else(|error| panic!("{error}\n{kernel}"));
    let mut queue = device.queue().unwrap();
    // SAFETY: a case's buffers hold all that its kernel indexes.
    unsafe { queue.launch(Launch::new(0, &addresses, &case.sizes, 7)) }.unwrap();
    let fault = queue.finish().unwrap();
    assert_eq!(queue.finish().unwrap(), None);
    let read = |(fenced, buffer): (&Fenced, &tenfuse_ir::kernel::Buffer)| {
        let element = |bytes: &[u8]| {
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            Scalar::from_bits(buffer.dtype, bits)
        };
        let written = buffer.access == Access::Write;
        fenced.contents().chunks(buffer.dtype.bytes()).filter(|_| written).map(element).collect()
    };
    let written = memory.iter().zip(&kernel.buffers).map(read).collect();

    let before = allocations();
    // SAFETY: as for the first launch.
    unsafe { queue.launch(Launch::new(0, &addresses, &case.sizes, 7)) }.unwrap();
    assert_eq!(allocations(), before, "a second launch allocates in {kernel}");
    (written, fault)
}

/// Compares each case with the reference, to `tolerance` of 1 plus a float's size.
pub fn check(cases: impl IntoIterator<Item = Case>, tolerance: f64) {
    cases.into_iter().for_each(|case| check_packed(&case, None, tolerance));
}

/// Does so at each width. Also requires the same bits at every thread count, unless the case is tiny.
pub fn check_packed(case: &Case, packed: Option<usize>, tolerance: f64) {
    let (expected, faults) = evaluate(case);
    let fault = faults.first().map(|&(check, index)| Fault::new(7, check, index));
    let judged = |target: &CpuTarget| {
        let outcome = launch(target, case, packed);
        let (bits, Case { sizes, kernel, .. }) = (target.width(), case);
        let context = || format!("with {bits} bits at sizes {sizes:?} in {kernel}");
        assert_eq!(outcome.1, fault, "{}", context());
        compare(&outcome.0, &expected, tolerance, &context);
        outcome
    };
    NARROWER.iter().for_each(|target| _ = judged(target));
    let outcome = judged(&TARGETS[0]);
    if case.buffers.iter().any(|buffer| buffer.len() > 2000) {
        for target in &TARGETS[1..] {
            assert!(launch(target, case, packed) == outcome, "threads matter in {}", case.kernel);
        }
    }
}

fn compare(
    got: &[Vec<Scalar>],
    want: &[Vec<Scalar>],
    tolerance: f64,
    context: &dyn Fn() -> String,
) {
    for (buffer, (actual, expected)) in got.iter().zip(want).enumerate() {
        for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            let (x, y) = (actual.to_f64(), expected.to_f64());
            let close = x == y
                || (x.is_nan() && y.is_nan())
                || (y.is_finite() && (x - y).abs() <= tolerance * (1.0 + y.abs()));
            let right = actual == expected || (actual.dtype().is_float() && close);
            assert!(right, "b{buffer}[{at}] is {actual}, not {expected}, {}", context());
        }
    }
}
