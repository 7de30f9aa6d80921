//! The accuracy of the f32 routines over their whole range.

use tenfuse_ir::{BinaryOp, DType, Scalar, UnaryOp};

use crate::build::{Case, scalars};
use crate::harness::{TARGETS, launch};
use crate::reference::real_unary;

const SPECIAL: [f64; 12] =
    [0.0, 1.0, 0.5, 2.0, 3.0, 1e-45, 88.7, 103.9, 16777215.0, 3e38, f64::INFINITY, f64::NAN];

fn special() -> Vec<Scalar> {
    scalars(DType::F32, SPECIAL.into_iter().flat_map(|value| [value, -value]))
}

/// The distance in units of the last place. A zero must have the right sign.
fn ulps(actual: Scalar, exact: f64) -> f64 {
    let (actual, rounded) = (actual.to_f64(), exact as f32);
    if rounded.is_finite() && exact != 0.0 {
        let unit = rounded.abs().max(f32::from_bits(1));
        return (actual - exact).abs() / f64::from(unit - unit.next_down());
    }
    let same =
        (actual.is_nan() && exact.is_nan()) || actual.to_bits() == f64::from(rounded).to_bits();
    if same { 0.0 } else { f64::INFINITY }
}

#[test]
fn functions_of_one_operand() {
    let mut inputs = special();
    inputs.extend((0..1 << 32).step_by(50_021).map(|bits| Scalar::from_bits(DType::F32, bits)));
    inputs.extend(scalars(DType::F32, (-20_000..20_000).map(|at| f64::from(at) / 4001.0)));
    inputs.extend(scalars(
        DType::F32,
        (0..3000).map(|at| f64::from(at * at) * std::f64::consts::FRAC_PI_2),
    ));
    for (op, most) in [
        (UnaryOp::Exp, 1.5),
        (UnaryOp::Expm1, 2.5),
        (UnaryOp::Log, 1.5),
        (UnaryOp::Log1p, 2.0),
        (UnaryOp::Sin, 1.0),
        (UnaryOp::Cos, 1.0),
        (UnaryOp::Tanh, 3.5),
        (UnaryOp::Sigmoid, 3.0),
        (UnaryOp::Erf, 6.5),
    ] {
        let mut case = Case::default();
        let (i, buffer) = (case.axis(inputs.len()), case.given(DType::F32, inputs.clone()));
        let x = case.load(buffer, &i, None);
        let y = case.unary(op, x);
        case.write(inputs.len(), i, y);
        for (x, &y) in inputs.iter().zip(&launch(&TARGETS[1], &case, None).0[1]) {
            let error = ulps(y, real_unary(op, x.to_f64()));
            assert!(error <= most, "{op}({x}) is {y}, which is off by {error} ulp");
            let saturates = matches!(op, UnaryOp::Erf | UnaryOp::Tanh) && x.to_f64().abs() > 10.0;
            assert!(!saturates || y.to_f64().abs() == 1.0, "{op}({x}) is {y}");
        }
    }
}

#[test]
fn powers() {
    let mut values = special();
    values.extend((0..1 << 32).step_by(31_000_003).map(|bits| Scalar::from_bits(DType::F32, bits)));
    values.extend(scalars(DType::F32, (-60..60).map(|at| f64::from(at) * 0.75)));
    values.extend(scalars(DType::F32, (-9..9).map(|at| 1.0 + f64::from(at) * 1e-7)));
    let count = values.len();
    let mut case = Case::default();
    let (i, j, buffer) =
        (case.axis(count), case.axis(count), case.given(DType::F32, values.clone()));
    let (x, y) = (case.load(buffer, &i, None), case.load(buffer, &j, None));
    let power = case.binary(BinaryOp::Pow, x, y);
    case.write(count * count, i * count + j, power);
    for (at, &power) in launch(&TARGETS[1], &case, None).0[1].iter().enumerate() {
        let (x, y) = (values[at / count], values[at % count]);
        let error = ulps(power, x.to_f64().powf(y.to_f64()));
        assert!(error <= 1.0, "pow({x}, {y}) is {power}, which is off by {error} ulp");
    }
}
