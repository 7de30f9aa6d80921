//! Every operation on every type, in vectors and in remainders.

use tenfuse_ir::kernel::{Expr, Reg, StoreMode};
use tenfuse_ir::{BinaryOp, CompareOp, DType, Scalar, Size, UnaryOp};

use crate::build::{Case, both, noise, scalars};
use crate::harness::check;

pub fn computed_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_half())
}

/// The values that operations get wrong.
fn edges(dtype: DType) -> Vec<Scalar> {
    let mut values = noise(dtype, 3, 1);
    values.extend([0, 1, -1, 2, 3, -3, 7, 64].map(|value| Scalar::from_int(dtype, value)));
    values.extend(scalars(dtype, [f64::INFINITY, f64::NEG_INFINITY]));
    if dtype.is_float() {
        let large = [127.5, 255.9, -128.9, 65536.0, 2147483648.0, 4e9, -3e9, 1e19, 3e38];
        values.extend(scalars(dtype, [f64::NAN, -0.0, 0.5, -2.5, 1e-40].into_iter().chain(large)));
    }
    values
}

/// Loads every pair of edge values, and lets `build` say what to store.
fn on_pairs(dtype: DType, build: impl Fn(&mut Case, Reg, Reg) -> Vec<Reg>) -> Vec<Case> {
    let values = edges(dtype);
    let count = values.len().pow(2);
    // With a stride of 2 at run time, every element takes the scalar loop.
    let case = |stride: usize| {
        let mut case = Case::default();
        let (i, step) = (case.axis(count), case.param(stride as i64));
        let [a, b] = [values.len(), 1].map(|period| {
            let all = (0..count * stride).map(|at| values[at / stride / period % values.len()]);
            let buffer = case.given(dtype, all.collect());
            case.load(buffer, &i * &step, None)
        });
        for result in build(&mut case, a, b) {
            case.write(count, &i, result);
        }
        case
    };
    vec![case(1), case(2)]
}

/// Adds enough f32 work that the kernel is vectorised whatever else it holds.
fn vectorised(case: &mut Case, mut results: Vec<Reg>) -> Vec<Reg> {
    let index = case.inst(DType::I64, Expr::Index(case.kernel.position(0)));
    let start = case.inst(DType::F32, Expr::Cast(index));
    let length = case.kernel.body.len() + results.len();
    results.push((0..length).fold(start, |value, _| case.unary(UnaryOp::Neg, value)));
    results
}

#[test]
fn exact_operations() {
    for dtype in computed_types() {
        let build = |case: &mut Case, a, b| {
            let exact = [UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Not, UnaryOp::Sqrt];
            let unary = exact.into_iter().chain([UnaryOp::Floor, UnaryOp::Ceil, UnaryOp::Round]);
            let mut results: Vec<Reg> =
                unary.filter(|op| op.accepts(dtype)).map(|op| case.unary(op, a)).collect();
            for &op in BinaryOp::ALL.iter().filter(|op| op.accepts(dtype)) {
                if op != BinaryOp::Pow || !dtype.is_float() {
                    results.push(case.binary(op, a, b));
                }
            }
            // Comparing results shows whether narrow integers were wrapped.
            for result in results.clone() {
                results.push(case.inst(DType::Bool, Expr::Compare(CompareOp::Lt, result, b)));
            }
            for &op in CompareOp::ALL {
                let holds = case.inst(DType::Bool, Expr::Compare(op, a, b));
                results.extend([holds, case.select(holds, a, b)]);
            }
            vectorised(case, results)
        };
        check(on_pairs(dtype, build), 0.0);
    }
}

#[test]
fn operations_with_a_constant() {
    let ops = [BinaryOp::Max, BinaryOp::Min, BinaryOp::Div, BinaryOp::Pow, BinaryOp::Xor];
    for dtype in computed_types() {
        let build = |case: &mut Case, a, _| {
            let mut results = Vec::new();
            for value in [0.0, -1.0, 2.0, 3.0, f64::NAN] {
                let constant = case.inst(dtype, Expr::Const(Scalar::from_f64(dtype, value)));
                for op in ops.into_iter().filter(|op| op.accepts(dtype)) {
                    results.extend([case.binary(op, a, constant), case.binary(op, constant, a)]);
                }
            }
            results
        };
        check(on_pairs(dtype, build), if dtype == DType::F32 { 2e-7 } else { 1e-15 });
    }
}

#[test]
fn costly_functions_of_f64() {
    let build = |case: &mut Case, a, b| {
        let ops = UnaryOp::ALL.iter().filter(|op| op.accepts(DType::F64));
        let mut results: Vec<Reg> = ops.map(|&op| case.unary(op, a)).collect();
        results.push(case.binary(BinaryOp::Pow, a, b));
        results
    };
    check(on_pairs(DType::F64, build), 1e-15);
}

#[test]
fn casts() {
    for from in computed_types() {
        let build = |case: &mut Case, a, _| {
            let others = computed_types().filter(|&to| to != from);
            let mut results: Vec<Reg> = others.map(|to| case.inst(to, Expr::Cast(a))).collect();
            for result in results.clone() {
                results.push(case.inst(from, Expr::Cast(result)));
            }
            vectorised(case, results)
        };
        check(on_pairs(from, build), 0.0);
    }
}

#[test]
fn every_half_is_loaded_and_rounded_to() {
    for (half, stride) in [DType::F16, DType::BF16].into_iter().flat_map(|h| [(h, 1), (h, 0)]) {
        let count = 1 << 16;
        let all: Vec<Scalar> =
            (0..count as u64).map(|bits| Scalar::from_bits(half, bits)).collect();
        // Ties, and their neighbours on both sides.
        let tie = if half == DType::F16 { 1 << 12 } else { 1 << 15 };
        let near = all.iter().zip(0..).map(|(value, at)| match at % 7 {
            6 => Scalar::from_f64(DType::F32, value.to_f64() * 0.5),
            step => {
                Scalar::from_bits(DType::F32, value.cast(DType::F32).bits() + tie + step % 3 - 1)
            }
        });
        let mut case = Case::default();
        let (i, step) = (case.axis(count), case.param(stride));
        let (floats, halves) = (case.given(DType::F32, near.collect()), case.given(half, all));
        let (float, loaded) = (case.load(floats, &i, None), case.load(halves, &i, None));
        let narrowed = case.inst(DType::F32, Expr::Narrow(half, float));
        case.write(count, &i, loaded);
        case.write(count, &i, narrowed);
        case.store(half, count, i.clone(), float, StoreMode::Unique);
        // A stride of 0 at run time sends every element through the scalar loop.
        let spare = case.load(halves, &i * step, None);
        case.store(half, count, Size::from(count - 1) - &i, spare, StoreMode::Unique);
        check([case], 0.0);
    }
}

#[test]
fn lengths_around_every_step() {
    for dtype in [DType::F32, DType::U8, DType::BF16, DType::I64] {
        for count in [0, 1, 3, 4, 5, 8, 15, 16, 17, 48, 513] {
            let cases = both(|case| {
                let extent = case.size(count);
                let i = case.axis(extent);
                let x = case.read(dtype, count, &i);
                let y = case.unary(UnaryOp::Neg, x);
                case.store(dtype, count, i, y, StoreMode::Unique);
            });
            check(cases, 0.0);
        }
    }
}

#[test]
fn chains_of_routines_on_strips_of_any_shape() {
    for (rows, columns) in [(1, 1), (3, 1031), (700, 5), (41, 96), (0, 9), (9, 0)] {
        let cases = both(|case| {
            let (height, width) = (case.size(rows), case.size(columns));
            let (i, j) = (case.axis(height), case.axis(&width));
            let x = case.read(DType::F32, rows * columns, &i * &width + &j);
            let (by_row, by_column) =
                (case.read(DType::F32, rows, &i), case.read(DType::F32, columns, &j));
            let (scale, shift) =
                (case.unary(UnaryOp::Exp, by_row), case.unary(UnaryOp::Cos, by_column));
            let product = case.binary(BinaryOp::Mul, x, scale);
            let sum = case.binary(BinaryOp::Add, product, shift);
            let gate = case.unary(UnaryOp::Sigmoid, sum);
            let power = case.binary(BinaryOp::Pow, gate, shift);
            let result = case.binary(BinaryOp::Add, power, gate);
            case.write(rows * columns, i * width + j, result);
        });
        check(cases, 1e-5);
    }
}

#[test]
fn a_kernel_without_axes_runs_once() {
    let mut case = Case::default();
    let x = case.read(DType::F32, 2, 1);
    let y = case.unary(UnaryOp::Tanh, x);
    case.write(3, 2, y);
    check([case], 1e-6);
}
