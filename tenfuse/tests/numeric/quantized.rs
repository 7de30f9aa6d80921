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
    check_bytes(&Subject::new(graph(text), &[0, 3]), &[0, 1, 7]);
}

/// Checks the results at each of these values of `n`, with bytes of every value.
pub fn check_bytes(subject: &Subject, sizes: &[i64]) {
    let mut rng = Rng(0);
    for &n in sizes {
        let mut inputs = rng.inputs(&subject.graph, &[("n", n)]);
        for (_, tensor) in inputs.iter_mut().filter(|(_, tensor)| tensor.dtype() != DType::F32) {
            let bytes =
                (0..tensor.len()).map(|_| Scalar::from_bits(tensor.dtype(), rng.bits() % 256));
            *tensor = Tensor::from_scalars(tensor.dtype(), tensor.shape(), bytes).unwrap();
        }
        subject.check(&inputs).unwrap();
    }
}

/// A constant of bytes of every value.
fn bytes(rng: &mut Rng, dtype: &str, shape: &[usize]) -> String {
    constant(rng, dtype, shape, if dtype == "i8" { -128 } else { 0 }, 256)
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
        for b in [bytes(&mut rng, right, &[10, 19]), format!("input : {right}[2, 10, 19]")] {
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
            bytes(&mut rng, "i8", &[6, 4 / groups, 3, 2])
        );
        check(&text, "integer_conv", true);
    }
}

#[test]
fn integer_products_that_reach_each_function_of_a_gpu() {
    let mut rng = Rng(8);
    // The depths let bytes move by 16, 8, 4 and 1, and the long ones are split among blocks.
    let cases: [(_, _, _, _, _, &[i64]); 6] = [
        ("u8", "i8", "n", 1104, 72, &[1, 4, 40]),
        ("i8", "u8", "n", 1100, 61, &[3, 33]),
        ("u8", "u8", "n", 121, 70, &[70]),
        ("i8", "i8", "n", 96, 24, &[130]),
        ("i8", "u8", "2", 50_000, 3, &[0]),
        ("u8", "i8", "1160", 72, 1160, &[0]),
    ];
    for (left, right, rows, depth, columns, sizes) in cases {
        let text = format!(
            "%a = input : {left}[{rows}, {depth}]\n%p = input : {left}[{rows}, 1]\n%b = {}
             %q = input : {right}[{columns}]\n{CENTRED}\n%y = matmul %x, %w\noutput %y",
            bytes(&mut rng, right, &[depth, columns])
        );
        check_bytes(&Subject::beside_the_cpu(graph(&text)), sizes);
    }
}

#[test]
fn a_sum_of_integers_wraps() {
    let text = format!(
        "%a = input : u8[n, 40000]\n%p = constant 255 : u8[]\n%b = constant 127 : i8[40000, 2]
         %q = constant -128 : i8[]\n{CENTRED}\n%y = matmul %x, %w\noutput %y"
    );
    let subject = Subject::new(graph(&text), &[3]);
    for rows in [1, 5] {
        let zeros = Tensor::new(&[rows, 40000], vec![0_u8; rows * 40000]).unwrap();
        let outputs = subject.check(&vec![("a".into(), zeros)]).unwrap();
        let sum = outputs.get("y").unwrap().values::<i32>().unwrap()[0];
        assert_eq!(sum, (-255 * 255_i32).wrapping_mul(40000));
    }
}

#[test]
fn integer_convolutions_of_each_kind() {
    let mut rng = Rng(9);
    let cases = [
        ("u8", "i8", "n, 32, 5, 4", [24, 32, 3, 3], 1),
        ("i8", "u8", "n, 24, 5, 4", [6, 12, 3, 2], 2),
        ("u8", "u8", "n, 3, 6, 7", [40, 3, 3, 3], 1),
        ("i8", "i8", "1, 16, 1, 2", [5, 16, 3, 3], 1),
        ("u8", "i8", "n, 8, 5, 4", [8, 1, 3, 3], 8),
        ("i8", "u8", "n, 3, 5, 4", [6, 1, 2, 3], 3),
    ];
    for (left, right, image, filter, groups) in cases {
        let text = format!(
            "%a = input : {left}[{image}]\n%p = input : {left}[]\n%b = {}
             %q = input : {right}[{}, 1, 1, 1]\n{CENTRED}
             %y = conv %x, %w, before=[1, 1], after=[1, 1], groups={groups}
             %last = permute %y, [0, 2, 3, 1]\noutput %last",
            bytes(&mut rng, right, &filter),
            filter[0]
        );
        check_bytes(&Subject::new(graph(&text), &[3]), &[2]);
    }
}
