//! Weights that stay in blocks of codes.

use tenfuse::{CompileOptions, Tensor};

use crate::harness::{Draw, Rng, Subject, graph};
use crate::quantized::{check, check_bytes, constant};

#[test]
fn weights_in_blocks() {
    let mut rng = Rng(3);
    let cases = [
        ("u8", 0, 16, 24, true),
        ("i8", -8, 16, 20, true),
        ("u8", 0, 17, 24, false),
        ("i8", -128, 256, 21, false),
    ];
    for (dtype, low, count, depth, narrow) in cases {
        let spread = |name: &str| {
            format!(
                "%{name}1 = reshape %{name}0, [3, 1, 21]\n%{name}2 = broadcast %{name}1, [3, 8, 21]
                 %{name}3 = reshape %{name}2, [24, 21]\n%{name} = slice %{name}3, [{depth}, 21]"
            )
        };
        let blocked =
            format!("%q0 = {}\n{}", constant(&mut rng, dtype, &[3, 21], low, 16), spread("q"));
        for zero in [blocked, format!("%q = constant 0 : {dtype}[]")] {
            let text = format!(
                "%x = input : f32[2, n, {depth}]\n%b = {}\n%s0 = {}\n{}\n{zero}
                 %bi = cast %b, i32\n%qi = cast %q, i32\n%steps = sub %bi, %qi
                 %float = cast %steps, f32\n%w = mul %float, %s\n%product = matmul %x, %w
                 %y = relu %product\noutput %y",
                constant(&mut rng, dtype, &[depth, 21], low, count),
                constant(&mut rng, "f32", &[3, 21], -3, 7),
                spread("s"),
            );
            check(&text, if narrow { "block_dot" } else { "coded_dot" }, true);
        }
    }
}

/// Defines `%w`, a `[10, 21]` matrix of i8 codes less zero points and times scales of these shapes.
fn dequantized(rng: &mut Rng, zeros: &[usize], scales: &[usize]) -> String {
    format!(
        "%b = {}\n%q = {}\n%s = {}\n%bi = cast %b, i32\n%qi = cast %q, i32
         %steps = sub %bi, %qi\n%float = cast %steps, f32\n%w = mul %float, %s",
        constant(rng, "i8", &[10, 21], -128, 256),
        constant(rng, "i8", zeros, -3, 7),
        constant(rng, "f32", scales, -3, 7),
    )
}

#[test]
fn a_column_with_one_scale_is_one_block() {
    let mut rng = Rng(4);
    let cases: [(&[usize], &[usize], bool); 5] = [
        (&[21], &[21], true),
        (&[1], &[21], true),
        (&[1], &[1], true),
        (&[10, 1], &[21], false),
        (&[1], &[10, 1], false),
    ];
    for (zeros, scales, is_steady) in cases {
        let weights = dequantized(&mut rng, zeros, scales);
        let text = format!("%x = input : f32[n, 10]\n{weights}\n%y = matmul %x, %w\noutput %y");
        check(&text, "coded_dot", is_steady);
    }
}

#[test]
fn zero_points_are_listed_without_a_matrix_of_them() {
    // Folding gives up on a view of this many elements.
    for (zeros, operands) in [("0", 3), ("1", 4)] {
        let text = format!(
            "%x = input : f32[n, 8200]\n%row = constant 100 : i8[8192]
             %b = broadcast %row, [8200, 8192]\n%q = constant {zeros} : i8[8192]
             %s = constant 0.5 : f32[8192]\n%bi = cast %b, i32\n%qi = cast %q, i32
             %steps = sub %bi, %qi\n%float = cast %steps, f32\n%w = mul %float, %s
             %y = matmul %x, %w\noutput %y"
        );
        let options = CompileOptions::new().target("cpu");
        let optimized = tenfuse::emit(&graph(&text), "optimized", &options).unwrap();
        let product = optimized.lines().find(|line| line.contains("= coded_dot")).unwrap();
        assert_eq!(product.matches('%').count(), 1 + operands, "{optimized}");
        assert!(!optimized.contains("= cast"), "{optimized}");
    }
}

#[test]
fn weights_that_are_dequantised_to_a_half_type_stay_codes() {
    let mut rng = Rng(7);
    let text = format!(
        "%floats = input : f32[2, n, 10]\n%x = cast %floats, f16\n%b = {}\n%half = {}
         %s = cast %half, f32\n%steps = cast %b, i32\n%float = cast %steps, f32
         %wide = mul %float, %s\n%w = cast %wide, f16\n%y = matmul %x, %w\noutput %y",
        constant(&mut rng, "i8", &[10, 21], -128, 256),
        constant(&mut rng, "f16", &[21], -3, 7),
    );
    check(&text, "coded_dot", true);
}

#[test]
fn a_table_of_codes_is_decoded_after_the_lookup() {
    let weights = dequantized(&mut Rng(5), &[10, 1], &[10, 1]);
    let text = format!(
        "%i = input : i64[n]\n{weights}\n%rows = take %w, %i, 0\n%tied = transpose %w
         %y = matmul %rows, %tied\noutput %rows\noutput %y"
    );
    let optimized = tenfuse::emit(&graph(&text), "optimized", &CompileOptions::new()).unwrap();
    let is_widened = |line: &str| line.contains("f32[10, 21]") && !line.contains("= broadcast");
    assert!(optimized.contains("coded_dot") && !optimized.lines().any(is_widened), "{optimized}");
    let subject = Subject::new(graph(&text), &[0, 3]);
    for (indices, are_valid) in [(vec![3_i64, -1, 0], true), (vec![], true), (vec![10], false)] {
        let indices = Tensor::new(&[indices.len()], indices).unwrap();
        assert_eq!(subject.check(&vec![("i".into(), indices)]).is_ok(), are_valid);
    }
}

#[test]
fn every_format_runs_on_its_codes() {
    let mut rng = Rng(6);
    for (bits, rounds) in [2, 4, 8].into_iter().flat_map(|bits| [(bits, false), (bits, true)]) {
        for zero in ["", ", %zero"] {
            let text = format!(
                "%x = input : f32[n, 32]\n%bias = input : f32[19]\n%rows = {}\n%half = {}
                 %zero = {}\n%codes = transpose %rows\n%scale = cast %half, f32
                 %p = coded_dot %x, %codes, %scale{zero}, bits={bits}, block=16, rounds={rounds}
                 %q = add %p, %bias\n%y = abs %q\noutput %y",
                constant(&mut rng, "u8", &[19, 4 * bits], 0, 256),
                constant(&mut rng, "f16", &[2, 19], -3, 7),
                constant(&mut rng, "f32", &[2, 19], 0, 1 << bits),
            );
            check(&text, "coded_dot", true);
            let options = CompileOptions::new().target("cpu");
            let kernels = tenfuse::emit(&graph(&text), "kernels", &options).unwrap();
            assert!(kernels.contains("packed u8"), "{kernels}");
        }
    }
}

/// The bits of a code, the length of a block, whether rows are rounded, and whether there are zero
/// points.
type Format = (usize, usize, bool, bool);

/// A product with codes of every value, and with scales that no half type holds.
fn coded(rng: &mut Rng, format: Format, rows: &str, depth: usize, columns: usize) -> String {
    let (bits, block, rounds, has_zeros) = format;
    let (blocks, zero) = (depth / block, if has_zeros { ", %zero" } else { "" });
    format!(
        "%x = input : f32[{rows}, {depth}]\n%rows = {}\n%zero = {}
         %scale = weight normal(1, 0.1) : f32[{blocks}, {columns}]\n%codes = transpose %rows
         %y = coded_dot %x, %codes, %scale{zero}, bits={bits}, block={block}, rounds={rounds}
         output %y",
        constant(rng, "u8", &[columns, depth * bits / 8], 0, 256),
        constant(rng, "f32", &[blocks, columns], 0, 1 << bits),
    )
}

#[test]
fn blocks_that_reach_each_function_of_a_gpu() {
    let mut rng = Rng(8);
    // Blocks of 96 straddle what a matrix-vector function stages, and long sums are split.
    let cases: [(Format, _, _, _, &[i64]); 10] = [
        ((4, 32, true, false), "n", 2112, 37, &[1, 4, 35]),
        ((8, 96, true, true), "n", 2112, 18, &[2, 9]),
        ((2, 64, true, true), "n", 128, 70, &[1, 70]),
        ((4, 8, true, false), "n", 72, 20, &[3, 6]),
        ((4, 32, false, true), "n", 2112, 37, &[3, 35]),
        ((8, 4, false, false), "2", 260, 33, &[0]),
        ((2, 16, false, true), "1", 8208, 5, &[0]),
        ((4, 128, true, true), "1", 8320, 5, &[0]),
        ((4, 32, true, true), "1160", 64, 1160, &[0]),
        ((4, 16, false, false), "1160", 32, 1160, &[0]),
    ];
    for (format, rows, depth, columns, sizes) in cases {
        let text = coded(&mut rng, format, rows, depth, columns);
        check_bytes(&Subject::beside_the_cpu(graph(&text)), sizes);
    }
}

#[test]
fn rounding_keeps_zeros_and_spoils_only_the_rows_that_are_not_finite() {
    let mut rng = Rng(9);
    let subject = Subject::new(graph(&coded(&mut rng, (4, 32, true, false), "n", 64, 5)), &[3]);
    for rows in [4, 6] {
        let x = rng.tensor(tenfuse::DType::F32, &[rows, 64]);
        let mut x = x.values::<f32>().unwrap().into_owned();
        x[..64].fill(0.0);
        (x[64 + 40], x[128 + 3]) = (f32::NAN, f32::NEG_INFINITY);
        let outputs = subject.check(&vec![("x".into(), Tensor::new(&[rows, 64], x).unwrap())]);
        let y = outputs.unwrap().get("y").unwrap().values::<f32>().unwrap().into_owned();
        assert!(y[..5] == [0.0; 5] && y[5..15].iter().all(|y| y.is_nan()), "{y:?}");
        assert!(y[15..].iter().all(|y| y.is_finite()), "{y:?}");
    }
}
