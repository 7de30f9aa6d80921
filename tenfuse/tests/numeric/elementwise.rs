//! Every elementwise operation on every type, at the values where targets tend to differ.

use tenfuse::{DType, Scalar, Tensor, TensorType};
use tenfuse_ir::{BinaryOp, Builder, CompareOp, Op, UnaryOp};

use crate::harness::{Subject, agrees};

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
