//! Products of quantised operands, as importers spell them.

use tenfuse::{CompileOptions, DType, Scalar, Tensor};

use crate::harness::{Draw, Rng, Subject, graph};

/// A constant of whole numbers from `low` up to `low + count`.
pub fn constant(rng: &mut Rng, dtype: &str, shape: &[usize], low: i64, count: usize) -> String {
    let values = (0..shape.iter().product()).map(|_| low + rng.below(count) as i64);
    format!("constant {:?} : {dtype}{shape:?}", Vec::from_iter(values))
}

/// Checks the results, with bytes of every value, and whether the optimised graph has `op`.
pub fn check(text: &str, op: &str, expected: bool) {
    let optimized = tenfuse::emit(&graph(text), "optimized", &CompileOptions::new()).unwrap();
    assert_eq!(optimized.contains(&format!("= {op} ")), expected, "{op} in\n{optimized}");
    let (subject, mut rng) = (Subject::new(graph(text), &[0, 3]), Rng(0));
    for n in [0, 1, 7] {
        let mut inputs = rng.inputs(&subject.graph, &[("n", n)]);
        for (_, tensor) in inputs.iter_mut().filter(|(_, tensor)| tensor.dtype() != DType::F32) {
            let bytes =
                (0..tensor.len()).map(|_| Scalar::from_bits(tensor.dtype(), rng.bits() % 256));
            *tensor = Tensor::from_scalars(tensor.dtype(), tensor.shape(), bytes).unwrap();
        }
        subject.check(&inputs).unwrap();
    }
}

/// Defines `%x` and `%w` as the codes `%a` and `%b` less the zero points `%p` and `%q`.
const CENTRED: &str = "%ai = cast %a, i32\n%pi = cast %p, i32\n%x = sub %ai, %pi
                       %bi = cast %b, i32\n%qi = cast %q, i32\n%w = sub %bi, %qi";

#[test]
fn integer_products() {
    let mut rng = Rng(1);
    let cases = [
        ("u8", "i8", "", "19", true),
        ("i8", "u8", "n, 1", "", true),
        ("u8", "u8", "10", "", false),
    ];
    for (left, right, p, q, steady) in cases {
        let weights =
            constant(&mut rng, right, &[10, 19], if right == "i8" { -128 } else { 0 }, 256);
        for b in [weights, format!("input : {right}[2, 10, 19]")] {
            let text = format!(
                "%a = input : {left}[2, n, 10]\n%p = input : {left}[{p}]\n%scale = input : f32[19]
                 %b = {b}\n%q = input : {right}[{q}]\n{CENTRED}
                 %sums = matmul %x, %w\n%float = cast %sums, f32\n%y = mul %float, %scale
                 output %sums\noutput %y"
            );
            check(&text, "integer_dot", steady);
        }
    }
}

#[test]
fn integer_convolutions_pad_with_the_zero_point() {
    let mut rng = Rng(2);
    for groups in [1, 2] {
        let text = format!(
            "%a = input : u8[n, 4, 6, 5]\n%p = input : u8[]\n%b = {}\n%q = input : i8[6, 1, 1, 1]
             {CENTRED}
             %y = conv %x, %w, before=[1, 0], after=[2, 1], strides=[2, 1], dilations=[1, 2], groups={groups}
             output %y",
            constant(&mut rng, "i8", &[6, 4 / groups, 3, 2], -128, 256)
        );
        check(&text, "integer_conv", true);
    }
}
