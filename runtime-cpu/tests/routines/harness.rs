//! Runs a case in every configuration and compares the results.

use std::ffi::c_void;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use tenfuse_ir::Size;
use tenfuse_ir::graph::ConvSpec;
use tenfuse_ir::kernel::{Anchor, Conv, Kernel, Operand};
use tenfuse_runtime_cpu::{Candidate, Context, Epilogue, Isa, Pool, Rows, Sink, Tile};

use crate::memory::{Random, Tensor};

/// An exact result, and how far from it a computed one may be.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub value: f64,
    pub tolerance: f64,
}

impl Expected {
    /// A sum, allowing an error of `relative` times the sum of the terms' magnitudes.
    pub fn sum(terms: impl Iterator<Item = f64>, relative: f64) -> Self {
        let (value, magnitude) =
            terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
        Self { value, tolerance: if magnitude.is_finite() { relative * magnitude } else { 0.0 } }
    }

    fn admits(self, actual: f32) -> bool {
        let actual = f64::from(actual);
        actual == self.value
            || (actual - self.value).abs() <= self.tolerance
            || actual.is_nan() && self.value.is_nan()
    }
}

/// For each instruction set, a context at 1, 2 and 7 threads.
pub struct Contexts {
    sets: Vec<[Context; 3]>,
    candidates: Vec<Candidate>,
    /// How many times a candidate has been checked.
    turn: usize,
}

/// The candidates of a 3×3 convolution, which include those of products, and of a depthwise one.
fn candidates() -> Vec<Candidate> {
    let of = |groups: usize| {
        let operands = [0, 1].map(|buffer| Operand::new(buffer, Size::ZERO, Vec::new()));
        let spec = ConvSpec::new(vec![(Size::ONE, Size::ONE); 2], vec![1; 2], vec![1; 2], groups);
        let [image, window] = [9, 3].map(|size| [size, size].map(Size::from));
        let mut kernel = Kernel::default();
        kernel.anchor = Some(Anchor::Conv(Conv::new(operands, image, 2.into(), window, &spec)));
        Candidate::all(&kernel)
    };
    [of(1), of(2)].concat()
}

impl Contexts {
    pub fn new() -> Self {
        let pools = [1, 2, 7].map(|threads| Arc::new(Pool::new(threads).unwrap()));
        let sets = Isa::available().map(|isa| pools.clone().map(|pool| Context::new(pool, isa)));
        Self { sets: sets.collect(), candidates: candidates(), turn: 0 }
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Context> {
        self.sets.iter_mut().flatten()
    }

    /// Checks that `run` gives the expected values, with the same bits at every thread count. It
    /// does so for the default, and for two candidates by turns, or for all of them if
    /// `TENFUSE_ALL_CANDIDATES` is set.
    pub fn check(
        &mut self,
        case: &dyn Debug,
        expected: &[Expected],
        mut run: impl FnMut(&mut Context) -> Vec<f32>,
    ) {
        // In a tile of Winograd's, an element shares the rounding errors of its neighbours.
        let widest = expected.iter().map(|it| it.tolerance).fold(0.0, f64::max);
        let loose =
            Vec::from_iter(expected.iter().map(|&it| Expected { tolerance: 4.0 * widest, ..it }));
        let defaults = (0..self.sets.len()).map(|set| (set, Candidate::default()));
        let count = std::env::var_os("TENFUSE_ALL_CANDIDATES").map_or(2, |_| self.candidates.len());
        // A stride that is prime to their number reaches them all, and mixes their kinds.
        let others = (self.turn..self.turn + count).map(|turn| {
            (turn % self.sets.len(), self.candidates[turn * 101 % self.candidates.len()])
        });
        self.turn += count;
        for (set, candidate) in Vec::from_iter(defaults.chain(others)) {
            let contexts = &mut self.sets[set];
            contexts.iter_mut().for_each(|context| context.candidate = candidate);
            let isa = format!("{} {candidate}", contexts[0].isa().name());
            let expected = if isa.contains("winograd") { &loose } else { expected };
            let [first, others @ ..] = contexts.each_mut().map(&mut run);
            contexts.iter_mut().for_each(|context| context.candidate = Candidate::default());
            assert_eq!(first.len(), expected.len());
            for (index, (&actual, expected)) in first.iter().zip(expected).enumerate() {
                assert!(
                    expected.admits(actual),
                    "{isa}: element {index} is {actual}, not {expected:?}, in {case:?}"
                );
            }
            for other in others {
                let same =
                    |(a, b): (&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
                assert!(
                    first.iter().zip(&other).all(same),
                    "{isa}: threads change the bits of {case:?}"
                );
            }
        }
    }
}

/// A random epilogue for a result of `[batch, rows, columns]`.
pub struct Finisher {
    bias: Option<Tensor>,
    residual: Option<Tensor>,
    clamp: Option<(f32, f32)>,
    /// Whether the residual is read from the output itself.
    in_place: bool,
    calls: bool,
    /// Whether the output has adjacent rows.
    transposed: bool,
    out: Tensor,
}

/// What a tile function has received.
struct Received {
    sizes: [usize; 3],
    values: Mutex<Vec<Option<f32>>>,
}

unsafe extern "C" fn receive(context: *const c_void, tile: *const Tile) {
    // SAFETY: `Finisher::run` passes a `Received`, and the routine passes a tile.
    let (received, tile) = unsafe { (&*context.cast::<Received>(), *tile) };
    let [_, rows, columns] = received.sizes.map(|size| size as i64);
    assert!(tile.rows > 0 && tile.row + tile.rows <= rows);
    assert!(tile.columns > 0 && tile.column + tile.columns <= columns);
    let mut values = received.values.lock().unwrap();
    for i in 0..tile.rows {
        for j in 0..tile.columns {
            // SAFETY: the element is within the tile.
            let value = unsafe { tile.data.offset((i * tile.stride + j) as isize).read() };
            let index = (tile.batch * rows + tile.row + i) * columns + tile.column + j;
            assert!(values[index as usize].replace(value).is_none(), "delivered twice");
        }
    }
}

impl Finisher {
    pub fn new(random: &mut Random, sizes: [usize; 3]) -> Self {
        let result = |random: &mut Random| {
            let row = (sizes[2] + random.pick(&[0, 0, 3])) as isize;
            let matrix = row * sizes[1] as isize + random.pick(&[0, 0, 0, 5]);
            Tensor::with_strides(random, &sizes, vec![matrix, row, 1])
        };
        let transposed = random.one_in(3);
        let column = (sizes[1] + random.pick(&[0, 0, 3])) as isize;
        Self {
            bias: random
                .one_in(2)
                .then(|| Tensor::dense(random, &sizes[2..], 0).filled(|| random.value())),
            residual: random.one_in(2).then(|| result(random).filled(|| random.value())),
            clamp: random.one_in(4).then(|| random.pick(&[(0.0, f32::INFINITY), (-1.0, 2.0)])),
            in_place: !transposed && random.one_in(3),
            calls: random.one_in(2),
            transposed,
            out: match transposed {
                true => Tensor::with_strides(
                    random,
                    &sizes,
                    vec![column * sizes[2] as isize, 1, column],
                ),
                false => result(random),
            },
        }
    }

    /// Hands the result unchanged to a function.
    pub fn plain(random: &mut Random, sizes: [usize; 3]) -> Self {
        Self { bias: None, residual: None, clamp: None, calls: true, ..Self::new(random, sizes) }
    }

    /// Applies the epilogue to the expected sums.
    pub fn finish(&self, sums: &mut [Expected]) {
        for terms in [&self.bias, &self.residual].into_iter().flatten() {
            for (sum, &term) in sums.iter_mut().zip(terms.values().iter().cycle()) {
                sum.value += f64::from(term);
                sum.tolerance += 3e-7;
            }
        }
        if let Some((low, high)) = self.clamp {
            sums.iter_mut().for_each(|sum| sum.value = sum.value.clamp(low.into(), high.into()));
        }
    }

    /// Runs `routine` with the epilogue and returns its result in row-major order.
    pub fn run(&self, routine: impl FnOnce(&Epilogue)) -> Vec<f32> {
        let sizes = self.out.sizes[..].try_into().unwrap();
        let received = Received { sizes, values: Mutex::new(vec![None; self.out.len()]) };
        let mut residual = self.residual.as_ref();
        if let Some(terms) = residual.filter(|_| self.in_place && !self.calls) {
            terms
                .values()
                .into_iter()
                .enumerate()
                .for_each(|(index, term)| self.out.set(index, term));
            residual = Some(&self.out);
        }
        let sink = if self.calls {
            Sink::Call { function: receive, context: (&raw const received).cast() }
        } else if self.transposed {
            let to = Rows { row_stride: self.out.strides[2], ..rows(&self.out, self.out.data) };
            Sink::Transposed { to, height: self.out.sizes[1], isa: Isa::best() }
        } else {
            Sink::Store(rows(&self.out, self.out.data))
        };
        let bias = self.bias.as_ref().map(|bias| bias.data.cast_const());
        let residual = residual.map(|terms| rows(terms, terms.data.cast_const()));
        routine(&Epilogue { bias, residual, clamp: self.clamp, sink });
        if !self.calls {
            return self.out.take();
        }
        let values = received.values.into_inner().unwrap();
        values.into_iter().map(|value| value.expect("never delivered")).collect()
    }
}

fn rows<P>(of: &Tensor, data: P) -> Rows<P> {
    Rows { data, batch_stride: of.strides[0], row_stride: of.strides[1] }
}

/// Replaces a few elements with NaN and infinities.
pub fn poison(random: &mut Random, tensor: &Tensor) {
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        if tensor.len() > 0 && random.one_in(2) {
            tensor.set(random.below(tensor.len()), value);
        }
    }
}
