//! Seeded numbers, and tensors laid out to expose stray reads and writes.

use std::ptr;

use tenfuse_runtime_cpu::{Matrices, PackPlan, Tensor4};

/// A linear congruential generator.
pub struct Random(pub u64);

impl Random {
    /// A value that is exact in f16, and now and then subnormal.
    pub fn f16_value(&mut self) -> f32 {
        let scale = if self.one_in(16) { 1e-5 } else { 1.0 };
        half::f16::from_f32(self.value() * scale).to_f32()
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    pub fn one_in(&mut self, cases: usize) -> bool {
        self.below(cases) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From -1 to 1.
    pub fn value(&mut self) -> f32 {
        self.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0
    }
}

/// Bytes between two inaccessible pages, with every bit set, which makes any float a NaN.
pub struct Fenced {
    mapping: *mut u8,
    mapped: usize,
    pub data: *mut u8,
}

impl Fenced {
    /// The bytes end `gap` before the upper fence, or start `gap` after the lower one.
    pub fn new(bytes: usize, gap: usize, at_end: bool) -> Self {
        // SAFETY: this maps fresh memory and touches only the part that it makes accessible.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let inner = (bytes + gap + 1).next_multiple_of(page);
            let (mapped, flags) = (inner + 2 * page, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let mapping = libc::mmap(ptr::null_mut(), mapped, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            let start = mapping.cast::<u8>().add(page);
            assert_eq!(libc::mprotect(start.cast(), inner, libc::PROT_READ | libc::PROT_WRITE), 0);
            start.write_bytes(0xff, inner);
            Self {
                mapping: mapping.cast(),
                mapped,
                data: start.add(if at_end { inner - bytes - gap } else { gap }),
            }
        }
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this.
        unsafe { libc::munmap(self.mapping.cast(), self.mapped) };
    }
}

/// A strided tensor against a fence, often misaligned. Its gaps hold NaN.
pub struct Tensor {
    memory: Fenced,
    span: usize,
    pub data: *mut f32,
    pub sizes: Vec<usize>,
    pub strides: Vec<isize>,
}

impl Tensor {
    /// A tensor of NaN.
    pub fn with_strides(random: &mut Random, sizes: &[usize], strides: Vec<isize>) -> Self {
        let reaches = || {
            sizes
                .iter()
                .zip(&strides)
                .map(|(&size, &stride)| size.saturating_sub(1) as isize * stride)
        };
        let below: isize = reaches().map(|reach| reach.min(0)).sum();
        let span = if sizes.contains(&0) {
            0
        } else {
            1 + reaches().map(isize::unsigned_abs).sum::<usize>()
        };
        let memory = Fenced::new(4 * span, random.pick(&[0, 0, 1, 2]), !random.one_in(4));
        let data = memory.data.cast::<f32>().wrapping_offset(-below);
        Self { memory, span, data, sizes: sizes.to_vec(), strides }
    }

    /// A row-major tensor of NaN, with `gap` elements after each row.
    pub fn dense(random: &mut Random, sizes: &[usize], gap: usize) -> Self {
        let mut strides = vec![1; sizes.len()];
        for axis in (1..sizes.len()).rev() {
            strides[axis - 1] = strides[axis]
                * (sizes[axis] + if axis + 1 == sizes.len() { gap } else { 0 }) as isize;
        }
        Self::with_strides(random, sizes, strides)
    }

    /// A tensor of NaN. Half are row-major; others may be permuted, spaced out and reversed.
    pub fn scattered(random: &mut Random, sizes: &[usize]) -> Self {
        if random.one_in(2) {
            return Self::dense(random, sizes, 0);
        }
        let mut order: Vec<usize> = (0..sizes.len()).rev().collect();
        for _ in 0..random.below(3) {
            order.swap(random.below(sizes.len().min(3)), random.below(sizes.len()));
        }
        let (mut strides, mut next) = (vec![0; sizes.len()], 1);
        for axis in order {
            next += usize::from(random.one_in(5));
            strides[axis] = if random.one_in(8) { -(next as isize) } else { next as isize };
            next *= sizes[axis].max(1);
        }
        Self::with_strides(random, sizes, strides)
    }

    /// Random values in a scattered layout that may also be broadcast.
    pub fn input(random: &mut Random, sizes: &[usize]) -> Self {
        let mut tensor = Self::scattered(random, sizes);
        for stride in &mut tensor.strides {
            *stride *= isize::from(!random.one_in(12));
        }
        tensor.filled(|| random.value())
    }

    pub fn filled(self, mut value: impl FnMut() -> f32) -> Self {
        (0..self.len()).for_each(|index| self.set(index, value()));
        self
    }

    pub fn len(&self) -> usize {
        self.sizes.iter().product()
    }

    fn element(&self, mut index: usize) -> *mut f32 {
        assert!(index < self.len());
        self.sizes.iter().zip(&self.strides).rev().fold(self.data, |at, (&size, &stride)| {
            let within = index % size;
            index /= size;
            at.wrapping_offset(within as isize * stride)
        })
    }

    /// Sets the element with this row-major index.
    pub fn set(&self, index: usize, value: f32) {
        // SAFETY: `element` checks the index.
        unsafe { self.element(index).write_unaligned(value) }
    }

    /// All elements in row-major order.
    pub fn values(&self) -> Vec<f32> {
        // SAFETY: `element` checks the index.
        (0..self.len()).map(|index| unsafe { self.element(index).read_unaligned() }).collect()
    }

    /// Returns the values and resets them, after checking that no gap was written.
    pub fn take(&self) -> Vec<f32> {
        let values = self.values();
        (0..self.len()).for_each(|index| self.set(index, f32::from_bits(u32::MAX)));
        // SAFETY: the span was allocated.
        let bytes = unsafe { std::slice::from_raw_parts(self.memory.data, 4 * self.span) };
        assert!(bytes.iter().all(|&byte| byte == 0xff), "a gap in the output was written");
        values
    }

    pub fn matrices(&self) -> Matrices<'_> {
        let (batch_strides, last) = self.strides.split_at(self.strides.len() - 2);
        Matrices { data: self.data, batch_strides, row_stride: last[0], column_stride: last[1] }
    }

    pub fn rank4(&self) -> Tensor4 {
        Tensor4 { data: self.data, strides: self.strides[..].try_into().unwrap() }
    }
}

/// Packed weights that end at a fence.
pub struct Packed(Fenced);

impl Packed {
    pub fn new(plan: &PackPlan) -> Self {
        let memory = Fenced::new(plan.bytes(), 0, true);
        // SAFETY: the size is a multiple of 64 and the end is on a page, so the start is aligned.
        unsafe {
            memory.data.write_bytes(0, plan.bytes());
            (0..plan.parts()).rev().for_each(|part| plan.fill(part, memory.data));
        }
        Self(memory)
    }

    pub fn address(&self) -> *const u8 {
        self.0.data
    }
}
