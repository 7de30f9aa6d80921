//! Every elementwise operation on every type, at the values where targets tend to differ.

use tenfuse::{DType, Scalar, Tensor, TensorType};
use tenfuse_ir::{BinaryOp, Builder, CompareOp, Op, UnaryOp};

use crate::harness::{Subject, agrees, graph, tensor};

fn awkward(dtype: DType) -> Vec<Scalar> {
    let floats = [0.0, 1.0, 0.5, 1.5, 2.5, 3.0, 0.01, 7.25, 30.0, 100.0, 300.0, 6e4, f64::INFINITY];
    let mut values: Vec<Scalar> = if dtype.is_float() {
        let wide = (!dtype.is_half()).then_some([1e-20, 3e9, 1e19, 1e30]).into_iter().flatten();
        let signed = floats.into_iter().chain(wide).flat_map(|x| [x, -x]);
        signed.chain([f64::NAN]).map(|x| Scalar::from_f64(dtype, x)).collect()
    } else {
        let signed =
            [0, 1, 2, 3, 7, 8, 100, 1 << 31, (1 << 53) + 1].into_iter().flat_map(|x| [x, -x]);
        let limits = [f64::MIN, f64::MAX].map(|x| Scalar::from_f64(dtype, x));
        signed.map(|x| Scalar::from_int(dtype, x)).chain(limits).collect()
    };
    values.dedup();
    values
}

/// Applies each operation to every pair of awkward values.
fn check(dtype: DType, ops: impl IntoIterator<Item = Op>) {
    let mut b = Builder::new();
    let [x, y] = ["x", "y"].map(|name| b.input(name, TensorType::new(dtype, ["n"]), None).unwrap());
    for op in ops {
        let operands = if matches!(op, Op::Unary(_) | Op::Cast(_)) { &[x][..] } else { &[x, y] };
        let result = b.add(op.clone(), operands).unwrap();
        b.output(&format!("{op:?}"), result).unwrap();
    }
    let values = awkward(dtype);
    let count = values.len().pow(2);
    let column = |pick: &dyn Fn(usize) -> usize| {
        Tensor::from_scalars(dtype, &[count], (0..count).map(|i| values[pick(i)])).unwrap()
    };
    let (x, y) = (column(&|i| i / values.len()), column(&|i| i % values.len()));
    let mut subject = Subject::new(b.finish().unwrap(), &[3]);
    subject.elementwise = true;
    subject.check(&vec![("x".into(), x), ("y".into(), y)]).unwrap();
}

#[test]
fn functions_of_one_operand() {
    for &dtype in DType::ALL {
        check(dtype, UnaryOp::ALL.iter().filter(|op| op.accepts(dtype)).map(|&op| Op::Unary(op)));
    }
}

#[test]
fn functions_of_two_operands() {
    for &dtype in DType::ALL {
        let binary = BinaryOp::ALL.iter().filter(|op| op.accepts(dtype)).map(|&op| Op::Binary(op));
        check(dtype, binary.chain(CompareOp::ALL.iter().map(|&op| Op::Compare(op))));
    }
}

#[test]
fn casts() {
    for &dtype in DType::ALL {
        check(dtype, DType::ALL.iter().map(|&to| Op::Cast(to)));
    }
}

/// ONNX raises an integer to a float power in this way, and models do so by hand.
#[test]
fn a_float_power_that_is_whole_is_cast_to_that_integer() {
    for (dtype, digits) in [(DType::F16, 11), (DType::F32, 24), (DType::F64, 53)] {
        let mut cases: Vec<(f64, f64, i64)> = Vec::new();
        for base in (-12..=40_i64).chain([255, 1000, 2047]) {
            for exponent in 0..=digits {
                let power = base.checked_pow(exponent).filter(|x| x.unsigned_abs() <= 1 << digits);
                let Some(power) = power else { break };
                cases.push((base as f64, exponent.into(), power));
                if base > 0 && base * base <= 1 << digits {
                    cases.push(((base * base) as f64, f64::from(exponent) / 2.0, power));
                }
            }
        }
        cases.extend((1..=11).map(|n| (0.5, -f64::from(n), 1 << n)));
        let text = format!(
            "%x = input : {dtype}[n]\n%e = input : {dtype}[n]\n%power = pow %x, %e
             %y = cast %power, i64\noutput %y"
        );
        let (x, e): (Vec<f64>, Vec<f64>) = cases.iter().map(|&(x, e, _)| (x, e)).unzip();
        let inputs = [("x", x), ("e", e)].map(|(name, x)| (name, tensor(dtype, &[x.len()], &x)));
        for (name, module) in Subject::new(graph(&text), &[3]).everything() {
            let outputs = module.run(&inputs).unwrap();
            let powers = outputs.get("y").unwrap().values::<i64>().unwrap();
            for (&(x, e, expected), &got) in cases.iter().zip(powers.iter()) {
                assert_eq!(got, expected, "{name}: {x} to the {e} in {dtype}");
            }
        }
    }
}

#[test]
fn a_negative_power_of_two_is_exact() {
    let exponents: Vec<f64> = (1..=126).map(|n| -f64::from(n)).collect();
    let powers: Vec<f64> = (1..=126).map(|n| 1.0 / (1_u128 << n) as f64).collect();
    for dtype in [DType::F32, DType::F64] {
        let text = format!("%e = input : {dtype}[n]\n%y = pow 2, %e\noutput %y");
        for (name, module) in Subject::new(graph(&text), &[3]).everything() {
            let outputs = module.run(&[("e", tensor(dtype, &[126], &exponents))]).unwrap();
            assert_eq!(outputs.get("y").unwrap(), &tensor(dtype, &[126], &powers), "{name}");
        }
    }
}

/// Both are within an ulp of the true power, and CUDA's own is not.
#[test]
fn powers_in_f64_are_within_one_bit_of_the_interpreter() {
    let bases = (-20..200).map(f64::from).chain((1..200).map(|n| f64::from(n) / 7.3));
    let roots = [0.5, 1.0 / 3.0, 2.0 / 3.0, 0.2, 1.5, 7.77, -0.1];
    let exponents: Vec<f64> = (-3..64).map(f64::from).chain(roots).collect();
    let (x, e): (Vec<f64>, Vec<f64>) =
        bases.flat_map(|x| exponents.iter().map(move |&e| (x, e))).unzip();
    let text = "%x = input : f64[n]\n%e = input : f64[n]\n%y = pow %x, %e\noutput %y";
    let inputs = [("x", &x), ("e", &e)].map(|(name, x)| (name, tensor(DType::F64, &[x.len()], x)));
    for (name, module) in Subject::new(graph(text), &[3]).everything() {
        let outputs = module.run(&inputs).unwrap();
        for ((&x, &e), got) in x.iter().zip(&e).zip(outputs.get("y").unwrap().scalars()) {
            let (got, expected) = (got.to_f64(), libm::pow(x, e));
            let same = got.to_bits().abs_diff(expected.to_bits()) <= 1
                || got.is_nan() && expected.is_nan();
            assert!(same, "{name}: {x} to the {e} is {got}, not {expected}");
        }
    }
}

/// ONNX computes the Erf, ReduceL2, ReduceLogSum and ReduceLogSumExp of integers in this way.
#[test]
fn other_functions_of_integers_give_the_same_integers() {
    let text = "%x = input : i64[n, 2]\n%real = cast %x, f64
        %erf = erf %real\n%a = cast %erf, i64
        %square = mul %real, %real\n%squares = reduce %square, sum, [1]\n%length = sqrt %squares
        %b = cast %length, i64
        %sum = reduce %real, sum, [1]\n%log = log %sum\n%c = cast %log, i64
        %most = reduce %real, max, [1]\n%shifted = sub %real, %most\n%exp = exp %shifted
        %total = reduce %exp, sum, [1]\n%excess = log %total\n%soft = add %excess, %most
        %d = cast %soft, i64
        output %a\noutput %b\noutput %c\noutput %d";
    let pairs: Vec<f64> =
        (-45..45).flat_map(|a| (-45..45).flat_map(move |b| [a, b])).map(f64::from).collect();
    let x = tensor(DType::I64, &[pairs.len() / 2, 2], &pairs);
    Subject::new(graph(text), &[3]).check(&vec![("x".into(), x)]).unwrap();
}

#[test]
fn bias_and_gelu_at_ragged_and_empty_sizes() {
    for dtype in ["f16", "bf16", "f32", "f64"] {
        let text = format!(
            "%x = input : {dtype}[n, m]
             %bias = input : {dtype}[m]
             %sum = add %x, %bias
             %exact = gelu %sum
             %tanh = gelu_tanh %sum
             output %sum
             output %exact
             output %tanh"
        );
        agrees(&text, ["n", "m"], &[[3, 64], [5, 7], [1, 1], [0, 4], [4, 0], [70, 515]]);
    }
}

#[test]
fn either_size_may_turn_out_to_be_one() {
    let text = "%a = input : f32[p, q]
                %b = input : f32[r, s]
                %y = sub %a, %b
                output %y";
    let calls = [[3, 9, 3, 9], [1, 9, 3, 9], [3, 9, 3, 1], [3, 1, 1, 40], [0, 1, 1, 2]];
    agrees(text, ["p", "q", "r", "s"], &calls);
}

#[test]
fn a_chain_longer_than_any_group() {
    let links: String =
        (0..300).map(|i| format!("%v{} = add %v{i}, %x\n%w{i} = neg %v{i}\n", i + 1)).collect();
    let text = format!("%x = input : i32[n]\n%v0 = abs %x\n{links}output %v300\noutput %w150");
    agrees(&text, ["n"], &[[37]]);
}
