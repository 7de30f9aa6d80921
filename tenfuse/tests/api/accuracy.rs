//! The bounds of `docs/numerics.md`, in f32 against f64, on each instruction set.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2};
use std::sync::Arc;

use tenfuse::{CompileOptions, DType, Graph, Spec, Tensor, Var, ops, shape};
use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_ir::{BinaryOp, UnaryOp};
use tenfuse_runtime_cpu::Isa;

use crate::graph;

/// What a unit of the last place is taken of.
#[derive(Clone, Copy)]
enum Scale {
    Result { at_least: f64 },
    Argument,
}

/// Each function that the page lists, with its bound.
fn bounds() -> Vec<(&'static str, f64, Scale)> {
    let lines = include_str!("../../../docs/numerics.md").lines();
    let table = lines.skip_while(|line| !line.starts_with("| Function")).skip(2);
    let rows = table.take_while(|line| !line.is_empty()).flat_map(|line| {
        let cells: Vec<&str> = line.split('|').map(str::trim).collect();
        let scale = match cells[3] {
            "The result" => Scale::Result { at_least: 0.0 },
            "The result, or 1e-35 if that is larger" => Scale::Result { at_least: 1e-35 },
            "The argument" => Scale::Argument,
            other => panic!("'{other}' is no scale"),
        };
        let bound = cells[2].parse().unwrap();
        cells[1].split(' ').map(move |name| (name.trim_matches('`'), bound, scale))
    });
    rows.collect()
}

fn exact(name: &str) -> fn(f64, f64) -> f64 {
    fn sigmoid(x: f64) -> f64 {
        1.0 / (1.0 + (-x).exp())
    }
    fn softplus(x: f64) -> f64 {
        if x > 50.0 { x } else { x.exp().ln_1p() }
    }
    match &*name.to_lowercase() {
        "add" => |x, y| x + y,
        "sub" => |x, y| x - y,
        "mul" => |x, y| x * y,
        "div" => |x, y| x / y,
        "rem" => |x, y| x % y,
        "pow" => f64::powf,
        "min" => |x, y| if x < y || x.is_nan() { x } else { y },
        "max" => |x, y| if x > y || x.is_nan() { x } else { y },
        "neg" => |x, _| -x,
        "abs" => |x, _| x.abs(),
        "floor" => |x, _| x.floor(),
        "ceil" => |x, _| x.ceil(),
        "round" => |x, _| x.round_ties_even(),
        "sqrt" => |x, _| x.sqrt(),
        "exp" => |x, _| x.exp(),
        "expm1" => |x, _| x.exp_m1(),
        "log" => |x, _| x.ln(),
        "log1p" => |x, _| x.ln_1p(),
        "erf" => |x, _| libm::erf(x),
        "sin" => |x, _| x.sin(),
        "cos" => |x, _| x.cos(),
        "tan" => |x, _| x.tan(),
        "asin" => |x, _| x.asin(),
        "acos" => |x, _| x.acos(),
        "atan" => |x, _| x.atan(),
        "atan2" => f64::atan2,
        "sinh" => |x, _| x.sinh(),
        "cosh" => |x, _| x.cosh(),
        "tanh" => |x, _| x.tanh(),
        "asinh" => |x, _| x.asinh(),
        "acosh" => |x, _| x.acosh(),
        "atanh" => |x, _| libm::atanh(x),
        "sigmoid" => |x, _| sigmoid(x),
        "logsigmoid" => |x, _| -softplus(-x),
        "softplus" => |x, _| softplus(x),
        "softsign" => |x, _| x / (1.0 + x.abs()),
        "elu" => |x, _| if x < 0.0 { x.exp_m1() } else { x },
        "selu" => |x, _| {
            let (alpha, gamma) = (f64::from(1.673_263_2f32), f64::from(1.050_701f32));
            gamma * if x < 0.0 { alpha * x.exp_m1() } else { x }
        },
        "swish" | "silu" => |x, _| x * sigmoid(x),
        "mish" => |x, _| x * softplus(x).tanh(),
        "hardswish" => |x, _| x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        "gelu" => |x, _| x * libm::erfc(-x * FRAC_1_SQRT_2) / 2.0,
        "gelu_tanh" => |x, _| x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))),
        _ => panic!("'{name}' has no reference"),
    }
}

/// The ONNX model `y = operator(x)` on a vector, in opset 24.
pub fn onnx_model(operator: &str) -> Vec<u8> {
    let field = |number: u8, parts: &[&[u8]]| {
        let bytes = parts.concat();
        [&[(number << 3) | 2, bytes.len() as u8], &bytes[..]].concat()
    };
    let [x, y] = [b"x", b"y"].map(|name| field(1, &[name]));
    let node = field(1, &[&x, &field(2, &[b"y"]), &field(4, &[operator.as_bytes()])]);
    let vector = field(2, &[&field(1, &[&[8, 1], &field(2, &[&field(1, &[])])])]);
    let graph = field(7, &[&node, &field(11, &[&x, &vector]), &field(12, &[&y])]);
    [&[8, 8], &graph[..], &field(8, &[&[16, 24]])].concat()
}

fn imported(operator: &str) -> Graph {
    tenfuse::load_onnx_bytes(onnx_model(operator)).unwrap()
}

/// A graph from `x`, and from `z` if the function takes two operands, to `y`.
fn model(name: &str) -> Graph {
    let traced: fn(Var) -> Var = match name {
        "elu" => |x| ops::elu(x, 1.0),
        "softplus" => ops::softplus,
        "logsigmoid" => ops::logsigmoid,
        "silu" => ops::silu,
        "mish" => ops::mish,
        "hardswish" => ops::hardswish,
        "tan" => ops::tan,
        "asin" => ops::asin,
        "acos" => ops::acos,
        "atan" => ops::atan,
        "sinh" => ops::sinh,
        "cosh" => ops::cosh,
        "asinh" => ops::asinh,
        "acosh" => ops::acosh,
        "atanh" => ops::atanh,
        "atan2" => {
            let inputs = ["x", "z"].map(|name| (name, Spec::new(shape!["n"], DType::F32)));
            return tenfuse::trace(inputs, |[x, z]| ops::atan2(x, z)).unwrap();
        }
        _ if name.starts_with(char::is_uppercase) => return imported(name),
        _ if BinaryOp::from_name(name).is_some() => {
            let inputs = "%x = input : f32[n]\n%z = input : f32[n]";
            return graph(&format!("{inputs}\n%y = {name} %x, %z\noutput %y"));
        }
        _ => return graph(&format!("%x = input : f32[n]\n%y = {name} %x\noutput %y")),
    };
    tenfuse::trace([("x", Spec::new(shape!["n"], DType::F32))], |[x]| traced(x)).unwrap()
}

fn patterns(stride: usize) -> impl Iterator<Item = f32> {
    let edges = [0.0, 0.5, 1.0, 2.0, 3.0, 20.0, 88.722_84, 89.415_99, 103.97, 1e9, 1_048_576.0];
    let limits = [16_777_215.0, f32::MIN_POSITIVE, f32::MAX, f32::NAN];
    let special = edges.into_iter().chain(limits).flat_map(|x| [x.next_down(), x, x.next_up()]);
    special.flat_map(|x| [x, -x]).chain((0..=u32::MAX).step_by(stride).map(f32::from_bits))
}

fn single_operands() -> Vec<f32> {
    let stride = std::env::var("TENFUSE_TEST_STRIDE").map_or(70_001, |text| text.parse().unwrap());
    let dense = (-20_000..20_000).map(|at| at as f32 / 4001.0);
    let quarter_turns = (0..3000).map(|at| (f64::from(at * at) * FRAC_PI_2) as f32);
    patterns(stride).chain(dense).chain(quarter_turns).collect()
}

fn pairs_of_operands() -> (Vec<f32>, Vec<f32>) {
    let (small, near_one) =
        ((-60..60).map(|at| at as f32 * 0.75), (-9..9).map(|at| 1.0 + at as f32 * 1e-7));
    let values: Vec<f32> = patterns(41_000_003).chain(small).chain(near_one).collect();
    values.iter().flat_map(|&x| values.iter().map(move |&z| (x, z))).unzip()
}

/// The error in units of the last place. NaN and the infinities must be met exactly.
fn ulps(got: f32, exact: f64, scale: f64) -> f64 {
    let rounded = exact as f32;
    if !rounded.is_finite() || !scale.is_finite() {
        return if got == rounded || got.is_nan() && rounded.is_nan() { 0.0 } else { f64::NAN };
    }
    let exponent = scale.abs().max(f32::MIN_POSITIVE.into()).to_bits() >> 52 << 52;
    (f64::from(got) - exact).abs() / (f64::from_bits(exponent) * f64::from(f32::EPSILON))
}

#[test]
fn each_function_keeps_its_bound() {
    let target = |isa| Arc::new(CpuTarget::new(Some(1)).unwrap().with_isa(isa));
    let targets: Vec<_> = Isa::available().map(|isa| (isa.name(), target(isa))).collect();
    let (singles, (lefts, rights)) = (single_operands(), pairs_of_operands());
    for (name, bound, scale) in bounds() {
        let (graph, exact) = (model(name), exact(name));
        let count = graph.inputs().len();
        let (x, z) = if count == 1 { (&singles, &singles) } else { (&lefts, &rights) };
        let inputs = [("x", x), ("z", z)];
        let inputs = inputs.map(|(name, x)| (name, Tensor::new(&[x.len()], x.clone()).unwrap()));
        let is_primitive = UnaryOp::from_name(name).is_some() || count == 2;
        let signs_zeros = is_primitive && !matches!(name, "min" | "max");
        for (isa, target) in &targets {
            let options = CompileOptions::new().custom_target(target.clone());
            let outputs =
                tenfuse::compile(&graph, &options).unwrap().run(&inputs[..count]).unwrap();
            let results = outputs.get("y").unwrap().values::<f32>().unwrap();
            assert_eq!(results.len(), x.len());
            for ((&x, &z), &got) in x.iter().zip(z).zip(results.iter()) {
                let wanted = exact(x.into(), z.into());
                let error = match scale {
                    Scale::Result { at_least } => ulps(got, wanted, wanted.abs().max(at_least)),
                    Scale::Argument => ulps(got, wanted, x.into()),
                };
                let is_zero = signs_zeros && wanted == 0.0;
                let saturates = matches!(name, "erf" | "tanh") && x.abs() > 10.0;
                let is_exact = got.to_bits() == (wanted as f32).to_bits();
                assert!(
                    if is_zero || saturates { is_exact } else { error <= bound },
                    "{isa}: {name} of {:?} is {got:e}, not {wanted:e}: {error} ulp",
                    &[x, z][..count]
                );
            }
        }
    }
}

#[test]
fn every_function_of_floats_has_a_bound() {
    let unary = UnaryOp::ALL.iter().filter(|op| op.accepts(DType::F32)).map(|op| op.name());
    let binary = BinaryOp::ALL.iter().filter(|op| op.accepts(DType::F32)).map(|op| op.name());
    for name in unary.chain(binary) {
        assert!(bounds().iter().any(|row| row.0 == name), "the page does not list {name}");
    }
}
