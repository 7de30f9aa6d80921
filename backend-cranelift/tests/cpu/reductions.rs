//! Reductions along rows, down columns and over groups.

use tenfuse_ir::kernel::{Expr, Reg};
use tenfuse_ir::{BinaryOp, CompareOp, DType, ReduceOp, Scalar, Size, UnaryOp};

use crate::build::{Case, both};
use crate::harness::{TARGETS, check, launch};
use crate::operations::computed_types;

/// Adds the axes for reducing the middle of `[outer, length, inner]`. Returns the index of an
/// element and that of its row.
fn middle(case: &mut Case, [outer, length, inner]: [usize; 3]) -> (Size, Size) {
    let (outer, length) = (case.size(outer), case.size(length));
    let inner = if inner == 1 { Size::ONE } else { case.size(inner) };
    let (i, j, k) = (case.axis(outer), case.axis(&inner), case.reduced(&length));
    ((&i * length + k) * &inner + &j, i * inner + j)
}

#[test]
fn every_reduction_of_every_type() {
    for dtype in computed_types() {
        for shape in [[3, 37, 1], [2, 9, 21], [2, 0, 1], [1, 0, 6]] {
            let cases = both(|case| {
                let (element, row) = middle(case, shape);
                let x = case.read(dtype, shape.iter().product(), element);
                for &op in ReduceOp::ALL.iter().filter(|op| op.binary().accepts(dtype)) {
                    let total = case.reduce(op, x);
                    case.write(shape[0] * shape[2], &row, total);
                }
            });
            check(cases, 1e-5);
        }
    }
}

#[test]
fn a_nan_anywhere_is_the_extreme() {
    for shape in [[23, 23, 1], [1, 23, 23]] {
        let cases = both(|case| {
            let (element, row) = middle(case, shape);
            let x = case.read(DType::F32, 23 * 23, element);
            (0..22)
                .for_each(|at| case.buffers[0][at * 24] = Scalar::from_f64(DType::F32, f64::NAN));
            for op in [ReduceOp::Max, ReduceOp::Min] {
                let total = case.reduce(op, x);
                case.write(23, &row, total);
            }
        });
        check(cases, 0.0);
    }
}

#[test]
fn softmax() {
    for shape in
        [[1, 1, 1], [900, 3, 1], [70, 197, 1], [2, 1300, 1], [2, 11, 600], [1, 300, 6], [3, 0, 1]]
    {
        let cases = both(|case| {
            let ((element, row), count) = (middle(case, shape), shape.iter().product());
            let x = case.read(DType::F32, count, &element);
            let top = case.reduce(ReduceOp::Max, x);
            let lowered = case.binary(BinaryOp::Sub, x, top);
            let weight = case.unary(UnaryOp::Exp, lowered);
            let total = case.reduce(ReduceOp::Sum, weight);
            let (share, log) =
                (case.binary(BinaryOp::Div, weight, total), case.unary(UnaryOp::Log, total));
            let log_share = case.binary(BinaryOp::Sub, lowered, log);
            case.write(count, &element, share);
            case.write(count, element, log_share);
            case.write(shape[0] * shape[2], row, log);
        });
        check(cases, 1e-6);
    }
}

/// Returns the normalised value and the mean.
fn normalise(case: &mut Case, x: Reg, count: usize) -> (Reg, Reg) {
    let (count, epsilon) = (case.float(count as f64), case.float(1e-5));
    let sum = case.reduce(ReduceOp::Sum, x);
    let mean = case.binary(BinaryOp::Div, sum, count);
    let centred = case.binary(BinaryOp::Sub, x, mean);
    let square = case.binary(BinaryOp::Mul, centred, centred);
    let squares = case.reduce(ReduceOp::Sum, square);
    let variance = case.binary(BinaryOp::Div, squares, count);
    let raised = case.binary(BinaryOp::Add, variance, epsilon);
    let deviation = case.unary(UnaryOp::Sqrt, raised);
    (case.binary(BinaryOp::Div, centred, deviation), mean)
}

#[test]
fn group_normalisation_with_channels_last() {
    for [images, pixels, groups, width] in [
        [1, 150, 32, 2],
        [2, 9, 32, 10],
        [1, 140, 5, 3],
        [1, 7, 11, 31],
        [2, 60, 3, 40],
        [1, 0, 4, 4],
    ] {
        let cases = both(|case| {
            let (channels, count) = (groups * width, images * pixels * groups * width);
            let (batch, area) = (case.size(images), case.size(pixels));
            let (n, g) = (case.axis(batch), case.axis(groups));
            let (p, channel) = (case.reduced(&area), &g * width + case.reduced(width));
            let element = (&n * area + p) * channels + &channel;
            let x = case.read(DType::F32, count, &element);
            let (normal, mean) = normalise(case, x, pixels * width);
            let (scale, shift) =
                (case.read(DType::F32, channels, channel), case.read(DType::F32, groups, &g));
            let scaled = case.binary(BinaryOp::Mul, normal, scale);
            let y = case.binary(BinaryOp::Add, scaled, shift);
            let gate = case.unary(UnaryOp::Sigmoid, y);
            let result = case.binary(BinaryOp::Mul, y, gate);
            case.write(count, element, result);
            case.write(images * groups, n * groups + g, mean);
        });
        check(cases, 1e-5);
    }
}

#[test]
fn padded_pooling_in_both_layouts() {
    for channels_last in [true, false] {
        let cases = both(|case| {
            let (side, channels) = (case.size(11), 20);
            let (y, x, c) = (case.axis(6), case.axis(6), case.axis(channels));
            let (row, column) = (&y * 2 + case.reduced(3) - 1, &x * 2 + case.reduced(3) - 1);
            let (down, across) = (case.within(&row, &side), case.within(&column, &side));
            let inside = case.binary(BinaryOp::And, down, across);
            let place = |pixel: Size, area: Size| match channels_last {
                true => pixel * channels + &c,
                false => &c * area + pixel,
            };
            let buffer = case.input(DType::F32, 11 * 11 * channels);
            let value = case.load(buffer, place(row * &side + column, &side * &side), Some(inside));
            let lowest = case.float(f64::NEG_INFINITY);
            let (padded, one) =
                (case.select(inside, value, lowest), case.inst(DType::F32, Expr::Cast(inside)));
            let (sum, count) = (case.reduce(ReduceOp::Sum, value), case.reduce(ReduceOp::Sum, one));
            for result in
                [case.reduce(ReduceOp::Max, padded), case.binary(BinaryOp::Div, sum, count)]
            {
                case.write(36 * channels, place(&y * 6 + &x, 36.into()), result);
            }
        });
        check(cases, 1e-6);
    }
}

#[test]
fn a_reduction_picks_an_index() {
    for shape in [[5, 37, 1], [2, 9, 21]] {
        let cases = both(|case| {
            let (element, row) = middle(case, shape);
            let x = case.read(DType::F32, shape.iter().product(), element);
            let top = case.reduce(ReduceOp::Max, x);
            let is_top = case.inst(DType::Bool, Expr::Compare(CompareOp::Eq, x, top));
            let [here, beyond] = [case.kernel.position(2), 99.into()]
                .map(|at| case.inst(DType::I64, Expr::Index(at)));
            let candidate = case.select(is_top, here, beyond);
            let first = case.reduce(ReduceOp::Min, candidate);
            let position = case.check(first, &shape[1].into(), None);
            let label = case.read(DType::F32, shape[1], position);
            case.write(shape[0] * shape[2], row, label);
        });
        check(cases, 0.0);
    }
}

#[test]
fn an_empty_outer_axis_loads_nothing() {
    let cases = both(|case| {
        let (i, empty) = (case.axis(2), case.size(0));
        let (_, k) = (case.reduced(empty), case.reduced(4));
        let x = case.read(DType::F32, 0, k);
        let total = case.reduce(ReduceOp::Sum, x);
        case.write(2, i, total);
    });
    check(cases, 0.0);
}

#[test]
fn long_sums_stay_accurate() {
    for (columns, outer, inner) in [(1, 1, 20_000_000), (1, 4_000_000, 5), (8, 1, 4_000_000)] {
        let mut case = Case::default();
        let j = case.axis(columns);
        let (_, k) = (case.reduced(outer), case.reduced(inner));
        let tenth = Scalar::from_f64(DType::F32, 0.1);
        let buffer = case.given(DType::F32, vec![tenth; 16]);
        let x = case.load(buffer, k.modulo(if columns == 1 { 16 } else { 2 }) * columns + &j, None);
        let total = case.reduce(ReduceOp::Sum, x);
        case.write(columns, j, total);
        for total in &launch(&TARGETS[0], &case, None).0[1] {
            let ratio = total.to_f64() / (tenth.to_f64() * f64::from(outer * inner));
            assert!((ratio - 1.0).abs() < 2e-6, "{total} for {outer} by {inner}");
        }
    }
}
