//! Views, padding, gathers and scatters.

use tenfuse_ir::kernel::{Expr, StoreMode};
use tenfuse_ir::{Atom, BinaryOp, DType, ReduceOp, Size, Target, UnaryOp};

use crate::build::{Case, both, scalars};
use crate::harness::{TARGETS, check, launch};

const TYPES: [DType; 5] = [DType::F32, DType::Bool, DType::F16, DType::I16, DType::F64];

#[test]
fn transposes() {
    for (dtype, (batch, rows, columns)) in
        TYPES.into_iter().zip([(2, 70, 131), (1, 5, 3), (3, 33, 80), (1, 200, 2), (2, 9, 100)])
    {
        let cases = both(|case| {
            let (height, width, count) =
                (case.size(rows), case.size(columns), batch * rows * columns);
            let (i, b, j) = (case.axis(&height), case.axis(batch), case.axis(&width));
            let x = case.read(dtype, count, (&j * batch + &b) * height + &i);
            case.store(dtype, count, (i * batch + b) * width + j, x, StoreMode::Unique);
        });
        check(cases, 0.0);
    }
}

#[test]
fn long_transposes_of_words_run_in_a_routine() {
    let shapes = [(1, 16, 16), (3, 17, 200), (2, 150, 65), (2, 5, 40), (2, 40, 1), (0, 20, 20)];
    for (dtype, (batch, rows, columns)) in [DType::F32, DType::I32].into_iter().cycle().zip(shapes)
    {
        let cases = both(|case| {
            let (height, width) = (case.size(rows), case.size(columns));
            let (count, images) = (batch * rows * columns, case.size(batch));
            let (b, i, j) = (case.axis(images), case.axis(&height), case.axis(&width));
            // The source is backwards along one axis, and the destination has gaps.
            let x = case.read(dtype, count + 3, ((&b + 1) * &width - 1 - &j) * &height + &i + 3);
            let index = (b * height + i) * (width + 2) + j + 1;
            case.store(dtype, batch * rows * (columns + 2), index, x, StoreMode::Unique);
        });
        if batch > 0 {
            let listing = TARGETS[0].emit("asm", std::slice::from_ref(&cases[0].kernel)).unwrap();
            assert_eq!(listing.contains("wholly in a routine"), rows.min(columns) >= 16);
        }
        check(cases, 0.0);
    }
}

#[test]
fn pieces_of_a_concatenation() {
    for (dtype, (rows, columns)) in
        TYPES.into_iter().zip([(3, 40_000), (7, 600), (30, 7), (2, 300), (0, 99)])
    {
        let cases = both(|case| {
            let (height, width) = (case.size(rows), case.size(columns));
            let (i, j) = (case.axis(height), case.axis(&width));
            let x = case.read(dtype, rows * columns, &i * &width + &j);
            case.store(dtype, rows * (columns + 5), i * (width + 5) + j + 2, x, StoreMode::Unique);
        });
        check(cases, 0.0);
    }
}

#[test]
fn strides_at_run_time() {
    for strides in [[1, 1], [0, 1], [1, 0], [-1, 3]] {
        let mut case = Case::default();
        let i = case.axis(37);
        let [a, b] = strides.map(|stride| {
            let index = case.param(stride) * &i + if stride < 0 { 36 } else { 0 };
            case.read(DType::F32, 36 * stride.unsigned_abs() as usize + 1, index)
        });
        let sum = case.binary(BinaryOp::Sub, a, b);
        case.write(37, i, sum);
        check([case], 0.0);
    }
}

#[test]
fn padding_touches_nothing_outside() {
    for dtype in TYPES {
        for (padded_rows, padded_columns) in [(true, false), (false, true), (true, true)] {
            let cases = both(|case| {
                let (height, width) = (case.size(5), case.size(32));
                let (top, left) = (2 * usize::from(padded_rows), 3 * usize::from(padded_columns));
                let (i, j) = (case.axis(&height + 2 * top), case.axis(&width + 2 * left));
                let mut inside = case.within(&i - top, height);
                if padded_columns {
                    let across = case.within(&j - left, &width);
                    inside = case.binary(BinaryOp::And, inside, across);
                }
                let buffer = case.input(dtype, 5 * 32);
                let x = case.load(buffer, (&i - top) * &width + &j - left, Some(inside));
                case.store(dtype, 9 * 38, i * (width + 2 * left) + j, x, StoreMode::Unique);
            });
            check(cases, 0.0);
        }
    }
}

#[test]
fn divisions_in_indices() {
    for divisor in [-5, 0, 1, 2, 3, 7, 12, 64, 1_000_003, i64::MAX] {
        for constant in [false, true] {
            let mut case = Case::default();
            let (i, divisor) =
                (case.axis(50), if constant { divisor.into() } else { case.param(divisor) });
            let far = case.param(i64::MAX - 50);
            for dividend in [&i - 25, &far + &i, -&far - &i] {
                let (a, b) = (dividend, divisor.clone());
                for atom in [Atom::Div, Atom::Mod, Atom::Min, Atom::Max] {
                    let index =
                        case.inst(DType::I64, Expr::Index(atom(a.clone(), b.clone()).into()));
                    case.write(50, &i, index);
                }
            }
            check([case], 0.0);
        }
    }
}

#[test]
fn reshapes_along_the_vectors() {
    for period in [2, 3, 8, 12] {
        let cases = both(|case| {
            let (count, extent) = (period * 501, case.size(501));
            let i = case.axis(&extent * period);
            let (outer, inner) = (i.floor_div(period), i.modulo(period));
            let x = case.read(DType::F32, 501 * (period + 1), &outer * (period + 1) + &inner);
            let y = case.read(DType::F32, 501, &outer);
            let sum = case.binary(BinaryOp::Sub, x, y);
            case.write(count, inner * extent + outer, sum);
        });
        check(cases, 0.0);
    }
}

#[test]
fn gathers_report_the_least_bad_index() {
    for (width, bad) in [
        (1, vec![]),
        (1, vec![9.0, -10.0]),
        (20, vec![f64::MIN]),
        (300, vec![]),
        (300, vec![12.0, 11.0]),
    ] {
        let cases = both(|case| {
            let indices = (0..400).map(|at| f64::from(at % 18 - 9));
            let mut indices: Vec<f64> = indices.collect();
            bad.iter().enumerate().for_each(|(at, &index)| indices[at * 397 + 1] = index);
            let (rows, extent) = (case.size(400), case.size(9));
            let (i, j) = (case.axis(rows), case.axis(width));
            let buffer = case.given(DType::I64, scalars(DType::I64, indices));
            let index = case.load(buffer, &i, None);
            let row = case.check(index, &extent, None);
            let mut x = case.read(DType::F32, 9 * width, row * width + &j);
            if width == 1 {
                x = case.unary(UnaryOp::Exp, x);
            }
            case.write(400 * width, i * width + j, x);
        });
        check(cases, 1e-6);
    }
}

#[test]
fn a_check_counts_where_it_applies_even_if_unused() {
    for limit in [2, 3] {
        let mut case = Case::default();
        let i = case.axis(6);
        let buffer =
            case.given(DType::I64, scalars(DType::I64, [0.0, 1.0, 50.0, 40.0, 30.0, 20.0]));
        let (index, applies) = (case.load(buffer, &i, None), case.within(&i, limit));
        case.check(index, &2.into(), Some(applies));
        case.write(6, i, index);
        check([case], 0.0);
    }
}

#[test]
fn indexing_an_empty_axis_is_a_fault() {
    for (scatter, width) in [(false, 5), (false, 500), (true, 5), (true, 500)] {
        for case in both(|case| {
            let (i, j, extent) = (case.axis(3), case.axis(width), case.size(0));
            let buffer = case.given(DType::I64, scalars(DType::I64, [0.0; 3]));
            let index = case.load(buffer, &i, None);
            let (empty, full) = (case.check(index, &extent, None) * width + &j, i * width + j);
            if scatter {
                let x = case.read(DType::F32, 3 * width, full);
                case.store(DType::F32, 0, empty, x, StoreMode::Replace);
            } else {
                let x = case.read(DType::F32, 0, empty);
                case.write(3 * width, full, x);
            }
        }) {
            assert_eq!(launch(&TARGETS[0], &case, None).1.map(|fault| fault.index), Some(0));
        }
    }
}

#[test]
fn scatters_run_in_order() {
    let modes = ReduceOp::ALL.iter().map(|&op| StoreMode::Combine(op)).chain([StoreMode::Replace]);
    for (mode, dtype) in
        modes.flat_map(|mode| [DType::F32, DType::F16, DType::I8].map(|d| (mode, d)))
    {
        for (rows, width) in [(23, 1), (23, 130)] {
            let mut case = Case::default();
            let i = case.axis(rows);
            let j = if width > 1 { case.axis(width) } else { Size::ZERO };
            let indices = scalars(DType::I64, (0..rows).map(|at| (at * at % 5) as f64));
            let buffer = case.given(DType::I64, indices);
            let index = case.load(buffer, &i, None);
            let row = case.check(index, &5.into(), None);
            let x = case.read(dtype, rows * width, i * width + &j);
            case.store(dtype, 5 * width, row * width + j, x, mode);
            check([case], 0.0);
        }
    }
}

#[test]
fn more_axes_than_threads_divide() {
    let cases = both(|case| {
        let extents = [2, 1, 2, 3, 2, 500];
        let (mut forward, mut backward, mut step) = (Size::ZERO, Size::ZERO, 1);
        for extent in extents {
            let size = case.size(extent);
            let position = case.axis(size);
            (forward, backward) = (forward * extent + &position, backward + position * step);
            step *= extent;
        }
        let x = case.read(DType::F32, step, backward);
        let y = case.unary(UnaryOp::Tanh, x);
        case.write(step, forward, y);
    });
    check(cases, 1e-6);
}

#[test]
fn pairs_are_written_as_whole_vectors() {
    for (dtype, columns) in TYPES.into_iter().zip([20_003, 37, 8, 4, 21]) {
        let cases = both(|case| {
            let width = case.size(columns);
            let (i, j, k) = (case.axis(3), case.axis(&width), case.axis(2));
            let (at, count) = (&i * &width + &j, 3 * columns);
            let reads = [(count, at.clone()), (6, &i * 2 + &k), (2 * count, &k * width * 3 + &at)];
            for (len, index) in reads {
                let x = case.read(dtype, len, index);
                case.store(dtype, 2 * count, &at * 2 + &k, x, StoreMode::Unique);
            }
        });
        check(cases, 0.0);
    }
}

#[test]
fn spaced_loads_end_at_their_last_element() {
    for (dtype, stride) in [(DType::F32, 2), (DType::I32, 3), (DType::F32, 4)] {
        for columns in [1, 9, 16, 17, 31, 64, 75] {
            let cases = both(|case| {
                let width = case.size(columns);
                let i = case.axis(width);
                let x = case.read(dtype, (columns - 1) * stride + 1, &i * stride);
                case.store(dtype, columns, i, x, StoreMode::Unique);
            });
            check(cases, 0.0);
        }
    }
}
