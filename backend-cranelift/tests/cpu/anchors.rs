//! Contractions and their epilogues.

use tenfuse_ir::graph::ConvSpec;
use tenfuse_ir::kernel::{Anchor, Attention, Conv, Expr, MatMul, Operand, Reg, StoreMode};
use tenfuse_ir::{BinaryOp, DType, Real, Size, Target, UnaryOp};

use crate::build::{Case, both};
use crate::harness::{TARGETS, check, check_packed};

fn operand(case: &mut Case, count: usize, strides: &[Size]) -> Operand {
    Operand::new(case.input(DType::F32, count + 3), 3.into(), strides.into())
}

/// The index of a dense tensor whose axes are those of the domain, in this order.
fn dense(case: &Case, order: impl IntoIterator<Item = usize>) -> Size {
    let step =
        |index: Size, a: usize| index * &case.kernel.axes[a].extent + case.kernel.position(a);
    order.into_iter().fold(Size::ZERO, step)
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Bias,
    Residual,
    Raise(f64),
    Lower(f64),
    Erf,
    Store,
    StoreHalf,
    StoreReversed,
    StorePlanes,
    StoreImagesInPlanes,
    StoreByFours,
}

/// Epilogues, and whether each runs wholly in a routine.
const EPILOGUES: [(&[Step], bool); 12] = {
    use Step::*;
    [
        (&[Store], true),
        (&[Bias, Residual, Raise(0.0), Lower(6.0), Store], true),
        (&[Residual, Lower(1.0), Raise(2.0), Store], true),
        (&[Bias, Residual, Raise(0.0), StorePlanes], true),
        (&[Bias, StoreImagesInPlanes], true),
        (&[Erf, StorePlanes], false),
        (&[Raise(-1.0), Bias, Store], false),
        (&[Bias, Erf, Residual, Store], false),
        (&[Bias, Store, Raise(0.0), Store], false),
        (&[Bias, StoreHalf], false),
        (&[Residual, StoreReversed], false),
        (&[Bias, StoreByFours], false),
    ]
};

fn finish(case: &mut Case, steps: &[Step], count: usize, columns: usize) {
    let last = case.kernel.axes.len() - 1;
    let (column, index) = (case.kernel.position(last), dense(case, 0..=last));
    let mut value: Reg = case.inst(DType::F32, Expr::Anchor);
    for &step in steps {
        let (op, other) = match step {
            Step::Bias => (BinaryOp::Add, case.read(DType::F32, columns, &column)),
            Step::Residual => (BinaryOp::Add, case.read(DType::F32, count, &index)),
            Step::Raise(bound) => (BinaryOp::Max, case.float(bound)),
            Step::Lower(bound) => (BinaryOp::Min, case.float(bound)),
            Step::Erf => (BinaryOp::Mul, case.unary(UnaryOp::Erf, value)),
            _ => {
                let index = match step {
                    Step::StoreReversed => dense(case, (0..=last).rev()),
                    Step::StorePlanes => dense(case, [last].into_iter().chain(0..last)),
                    Step::StoreImagesInPlanes => dense(case, [0, last].into_iter().chain(1..last)),
                    Step::StoreByFours => {
                        (column.floor_div(4) * (count / columns) + dense(case, 0..last)) * 4
                            + column.modulo(4)
                    }
                    _ => index.clone(),
                };
                let dtype = if step == Step::StoreHalf { DType::F16 } else { DType::F32 };
                case.store(dtype, count * 4, index, value, StoreMode::Unique);
                continue;
            }
        };
        value = case.binary(op, other, value);
    }
}

fn check_epilogues(build: impl Fn(&mut Case, &[Step])) {
    for (steps, in_registers) in EPILOGUES {
        for (case, packed) in both(|case| build(case, steps)).into_iter().zip([None, Some(1)]) {
            let listing = TARGETS[0].emit("clif", std::slice::from_ref(&case.kernel)).unwrap();
            // A product's rows are its last axis but one, which is less than an image.
            let fits = matches!(case.kernel.anchor, Some(Anchor::Conv(_)))
                || !steps.contains(&Step::StoreImagesInPlanes);
            assert_eq!(!listing.contains("function"), in_registers && fits, "{}", case.kernel);
            check_packed(&case, packed, if steps.contains(&Step::StoreHalf) { 1e-3 } else { 1e-4 });
        }
    }
}

#[test]
fn matrix_products() {
    for [batch, m, n, k] in [[2, 7, 37, 5], [3, 2, 16, 1]] {
        check_epilogues(|case, steps| {
            let (inner, rows) = (case.size(batch), case.size(m));
            for extent in [2.into(), inner.clone(), rows.clone(), n.into()] {
                case.axis(extent);
            }
            let a = operand(
                case,
                2 * batch * m * k,
                &[inner * &rows * k, rows * k, k.into(), 1.into()],
            );
            let b = operand(case, k * n, &[0, 0, 1, k].map(Size::from));
            case.kernel.anchor = Some(Anchor::MatMul(MatMul::new(a, b, k.into(), None)));
            finish(case, steps, 2 * batch * m * n, n);
        });
    }
}

#[test]
fn matrix_products_of_doubles() {
    let sizes =
        [[7, 37, 5], [1, 70, 40], [2, 1, 3], [5, 9, 0], [50, 21, 30], [8, 19, 600], [13, 300, 9]];
    for ([m, n, k], turned) in sizes.into_iter().flat_map(|size| (0..4).map(move |t| (size, t))) {
        let cases = both(|case| {
            let rows = case.size(m);
            for extent in [2.into(), rows, n.into()] {
                case.axis(extent);
            }
            let mut operand = |count: usize, strides: [usize; 3]| {
                let buffer = case.input(DType::F64, count + 3);
                Operand::new(buffer, 3.into(), strides.map(Size::from).into())
            };
            let a = operand(2 * m * k, if turned & 1 == 0 { [m * k, k, 1] } else { [m * k, 1, m] });
            let b = operand(k * n, if turned & 2 == 0 { [0, n, 1] } else { [0, 1, k] });
            case.kernel.anchor = Some(Anchor::MatMul(MatMul::new(a, b, k.into(), None)));
            let value = case.inst(DType::F64, Expr::Anchor);
            case.write(2 * m * n, dense(case, 0..3), value);
        });
        for (case, packed) in cases.into_iter().zip([None, Some(1).filter(|_| k > 0)]) {
            check_packed(&case, packed, 1e-12);
        }
    }
}

#[test]
fn convolutions() {
    for (groups, stride) in [(1, 1), (3, 2)] {
        check_epilogues(|case, steps| {
            let (images, height, width) = (case.size(2), case.size(5), case.size(4));
            let (channels, filters, depth) = (3, 18, 3 / groups);
            for extent in [images, height.ceil_div(stride), width.ceil_div(stride), filters.into()]
            {
                case.axis(extent);
            }
            let strides =
                [&height * &width * channels, &width * channels, channels.into(), 1.into()];
            let operands = [
                operand(case, 2 * 5 * 4 * channels, &strides),
                operand(case, filters * depth * 9, &[depth * 9, 9, 3, 1].map(Size::from)),
            ];
            let spec =
                ConvSpec::new(vec![(Size::ONE, Size::ONE); 2], vec![stride; 2], vec![1; 2], groups);
            let window = [3.into(), 3.into()];
            let conv = Conv::new(operands, [height, width], channels.into(), window, &spec);
            case.kernel.anchor = Some(Anchor::Conv(conv));
            finish(case, steps, 2 * 5usize.div_ceil(stride) * (4 / stride) * filters, filters);
        });
    }
}

#[test]
fn attention() {
    for (queries, masked) in [(5, true), (1, false), (0, false)] {
        let cases = both(|case| {
            let (heads, length, keys) = (3, case.size(queries), case.size(7));
            for extent in [heads.into(), length, 6.into()] {
                case.axis(extent);
            }
            let operands = [
                operand(case, heads * queries * 4, &[4, heads * 4, 1].map(Size::from)),
                operand(case, heads * 7 * 4, &[&keys * 4, 1.into(), keys.clone()]),
                operand(case, 7 * 6, &[0, 6, 1].map(Size::from)),
            ];
            let mask = masked.then(|| operand(case, 7, &[0, 0, 1].map(Size::from)));
            let attention = Attention::new(operands, mask, keys, 4.into(), Real(0.5), false);
            case.kernel.anchor = Some(Anchor::Attention(attention));
            let value = case.inst(DType::F32, Expr::Anchor);
            case.write(heads * queries * 6 + 2, dense(case, [1, 0, 2]) + 2, value);
        });
        check(cases, 1e-5);
    }
}
