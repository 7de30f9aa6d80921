//! The interpreter against values worked out by hand.

use tenfuse_ir::graph::{BlockMatrix, BlockSpec};
use tenfuse_ir::{Builder, ErrorKind, Op, Result, Size, Tensor, TensorType, interp, list};

use crate::parse;

/// Applies an operation to constants, which it knows as `%a`, `%b` and so on.
fn run(operation: &str, operands: &[&str]) -> Result<Tensor> {
    let lines =
        operands.iter().zip('a'..).map(|(data, name)| format!("%{name} = constant {data}\n"));
    let source = format!("{}%y = {operation}\noutput %y", lines.collect::<String>());
    Ok(interp::run(&parse(&source)?, &[])?.remove(0))
}

#[track_caller]
fn check(operation: &str, operands: &[&str], expected: &str) {
    let result = run(operation, operands).unwrap();
    assert_eq!(format!("[{}] : {}", list(result.scalars()), result.ty()), expected);
}

const MATRIX: &str = "[1, 2, 3, 4, 5, 6] : i32[2, 3]";

#[test]
fn float_functions_are_rounded_once() {
    for (function, expected) in [
        ("neg", "-0.5"),
        ("sqrt", "0.70710677"),
        ("exp", "1.6487212"),
        ("expm1", "0.6487213"),
        ("log", "-0.6931472"),
        ("log1p", "0.4054651"),
        ("sin", "0.47942555"),
        ("cos", "0.87758255"),
        ("tanh", "0.46211717"),
        ("erf", "0.5204999"),
        ("sigmoid", "0.62245935"),
        ("floor", "0.0"),
        ("ceil", "1.0"),
    ] {
        check(&format!("{function} %a"), &["0.5 : f32[]"], &format!("[{expected}] : f32[]"));
    }
    check("round %a", &["[0.5, 1.5, -2.5] : f32[3]"], "[0.0, 2.0, -2.0] : f32[3]");
    check("sigmoid %a", &["[-1000, 1000] : f32[2]"], "[0.0, 1.0] : f32[2]");
    check("reduce %a, sum, [0]", &["[1e8, 1, -1e8] : f32[3]"], "[1.0] : f32[1]");
    check("reduce %a, sum, [0]", &["1 : f16[3000]"], "[3000.0] : f16[1]");
}

#[test]
fn nan_spreads_through_extremes_and_fails_comparisons() {
    let operands = ["[NaN, 1, 2] : f32[3]", "[0, NaN, 2] : f32[3]"];
    check("max %a, %b", &operands, "[NaN, NaN, 2.0] : f32[3]");
    check("le %a, %b", &operands, "[false, false, true] : bool[3]");
    check("ne %a, %b", &operands, "[true, true, false] : bool[3]");
    check("reduce %b, min, [0]", &operands, "[NaN] : f32[1]");
}

#[test]
fn integers_are_exact_and_wrap() {
    let operands = ["[-7, 7, -128, 5] : i8[4]", "[2, -2, -1, 0] : i8[4]"];
    check("div %a, %b", &operands, "[-3, -3, -128, 0] : i8[4]");
    check("rem %a, %b", &operands, "[-1, 1, 0, 0] : i8[4]");
    check("pow %a, %b", &operands, "[49, 0, 0, 1] : i8[4]");
    check("abs %a", &operands, "[7, 7, -128, 5] : i8[4]");
    check("not %a", &operands, "[6, -8, 127, -6] : i8[4]");
    check("pow %a, -3", &["[-1, 1] : i8[2]"], "[-1, 1] : i8[2]");
    check("pow %a, 5", &["4 : u8[]"], "[0] : u8[]");
    check("add %a, 1", &["9007199254740992 : i64[]"], "[9007199254740993] : i64[]");
    check("mul %a, %a", &["18446744073709551615 : u64[]"], "[1] : u64[]");
    check("not %a", &["[true, false] : bool[2]"], "[false, true] : bool[2]");
}

#[test]
fn casts_truncate_saturate_and_wrap() {
    check("cast %a, i8", &["[-1.9, 300, -inf, NaN] : f32[4]"], "[-1, 127, -128, 0] : i8[4]");
    check("cast %a, u8", &["[-1, 258] : i32[2]"], "[255, 2] : u8[2]");
    check("cast %a, bool", &["[0.1, -0.0, NaN] : f32[3]"], "[true, false, true] : bool[3]");
    check("cast %a, f16", &["[2049, 70000] : i32[2]"], "[2048.0, inf] : f16[2]");
}

#[test]
fn views_move_elements() {
    check("transpose %a", &[MATRIX], "[1, 4, 2, 5, 3, 6] : i32[3, 2]");
    check("broadcast %a, [2, 2]", &["[1, 2] : u8[2, 1]"], "[1, 1, 2, 2] : u8[2, 2]");
    check("slice %a, [1, 2], start=[1, 2], step=[1, -2]", &[MATRIX], "[6, 4] : i32[1, 2]");
    check("window %a, 1, 2", &[MATRIX], "[1, 2, 2, 3, 4, 5, 5, 6] : i32[2, 2, 2]");
    let line = "[0, 1, 2, 3, 4, 5] : i16[6]";
    check("window %a, 0, 2, stride=3, dilation=2", &[line], "[0, 2, 3, 5] : i16[2, 2]");
    let pad = "pad %a, 9, before=[1, 0], after=[0, 1]";
    check(pad, &["[1, 2] : i64[1, 2]"], "[9, 9, 9, 1, 2, 9] : i64[2, 3]");
    let parts = [MATRIX, "[] : i32[2, 0]", "[7, 8] : i32[2, 1]"];
    check("concat %a, %b, %c, 1", &parts, "[1, 2, 3, 7, 4, 5, 6, 8] : i32[2, 4]");
    let choice = ["[true, false] : bool[2, 1]", MATRIX];
    check("select %a, %b, 0", &choice, "[1, 2, 3, 0, 0, 0] : i32[2, 3]");
}

#[test]
fn gathers_and_scatters_count_from_the_end() {
    check("take %a, %b, 1", &[MATRIX, "[-1, 0] : i64[2]"], "[3, 1, 6, 4] : i32[2, 2]");
    check("gather %a, %b, [0, index]", &[MATRIX, "[2, 1] : i64[2]"], "[3, 5] : i32[2]");
    let operands = ["[1, 2, 3] : i32[3]", "[10, 20, 30] : i32[3]", "[2, 0, -1] : i64[3]"];
    check("scatter %a, %b, %c, [index]", &operands, "[20, 2, 30] : i32[3]");
    check("scatter %a, %b, %c, [index], sum", &operands, "[21, 2, 43] : i32[3]");
}

#[test]
fn axes_are_combined_and_sorted() {
    check("reduce %a, prod, [1]", &[MATRIX], "[6, 120] : i32[2, 1]");
    check("reduce %a, max, [0]", &["[] : f32[0, 2]"], "[-inf, -inf] : f32[1, 2]");
    check("reduce %a, min, [0]", &["[true, false] : bool[2]"], "[false] : bool[1]");
    check("scan %a, sum, 0", &[MATRIX], "[1, 2, 3, 5, 7, 9] : i32[2, 3]");
    let ties = "[2, NaN, 1, 2] : f32[4]";
    check("argsort %a, 0", &[ties], "[2, 0, 3, 1] : i64[4]");
    check("argsort %a, 0, descending=true", &[ties], "[1, 0, 3, 2] : i64[4]");
}

#[test]
fn contractions() {
    check("dot %a, %b", &[MATRIX, "[1, 0, 0, 1, 1, 1] : i32[3, 2]"], "[4, 5, 10, 11] : i32[2, 2]");
    let batches = ["[1, 2, 3, 4] : f32[2, 1, 2]", "[1, 10, 100, 1000] : f32[2, 2, 1]"];
    check("dot %a, %b", &batches, "[21.0, 4300.0] : f32[2, 1, 1]");
    check("dot %a, %b", &["[] : f32[1, 0]", "[] : f32[0, 2]"], "[0.0, 0.0] : f32[1, 2]");
    let image = ["[1, 2, 3, 4, 5, 6] : i32[1, 1, 2, 3]", "[1, 10, 100, 1000] : i32[1, 1, 2, 2]"];
    check("conv %a, %b", &image, "[5421, 6532] : i32[1, 1, 1, 2]");
    check("conv %a, %b, dilations=[1, 2]", &image, "[6431] : i32[1, 1, 1, 1]");
    check("conv %a, %b, before=[0, 1], strides=[1, 2]", &image, "[4010, 6532] : i32[1, 1, 1, 2]");
    let groups = ["[1, 2, 3, 4] : i32[1, 4, 1]", "[1, 10, 1, 0, 100, 1000, 0, 1] : i32[4, 2, 1]"];
    check("conv %a, %b, groups=2", &groups, "[21, 1, 4300, 4] : i32[1, 4, 1]");
}

#[test]
fn composites_follow_their_decompositions() {
    check("softmax %a, [0]", &["[1000, -inf, 1000] : f32[3]"], "[0.5, 0.0, 0.5] : f32[3]");
    let norm = ["[1, 5] : f32[2]", "[2, 3] : f32[2]", "10 : f32[2]"];
    check("layer_norm %a, %b, %c, [0], epsilon=0", &norm, "[8.0, 13.0] : f32[2]");
    let masked = ["0 : f32[2, 1]", "[2, 4] : f32[2, 1]", "[0, 0, -inf, -inf] : f32[2, 2]"];
    check("attention %a, %a, %b, %c, 1, zero_nan=true", &masked, "[3.0, 0.0] : f32[2, 1]");
}

#[test]
fn one_graph_serves_every_size_that_its_guards_allow() {
    let graph = parse(
        "%x = input : i64[n]
         %pairs = reshape %x, [div(n, 2), 2]
         %count = sizes [n]
         %steps = iota 2
         %moved = mul %steps, %count
         %y = add %pairs, %moved
         output %y
         output %x",
    );
    let graph = graph.unwrap();
    let run = |n: usize| interp::run(&graph, &[Tensor::new(&[n], vec![1_i64; n]).unwrap()]);
    assert_eq!(run(4).unwrap()[0].values::<i64>().unwrap()[..], [1, 5, 1, 5]);
    assert_eq!(run(0).unwrap()[0].shape(), [0, 2]);
    let error = run(3).unwrap_err().to_string();
    assert!(error.starts_with("node 'pairs' (reshape)") && error.contains("n = 3"), "{error}");
}

#[test]
fn failures_name_their_node_unless_it_is_dead() {
    for index in [3, -4] {
        let error = run("take %a, %b, 1", &[MATRIX, &format!("{index} : i64[]")]).unwrap_err();
        let expected =
            format!("node 'y' (take): index {index} is out of range for an axis of size 3");
        assert_eq!((error.kind(), error.to_string()), (ErrorKind::Input, expected));
    }
    let error = run("broadcast %a, [1000000, 1000000, 1000]", &["0 : f32[]"]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Memory);
    assert!(error.to_string().starts_with("node 'y' (broadcast): cannot allocate"));
    check("iota 2\n%dead = take %a, %b, 0", &[MATRIX, "9 : i64[]"], "[0, 1] : i64[2]");
}

#[test]
fn folding_a_reshape_shares_the_data() {
    let x = Tensor::new(&[2, 3], vec![0.0_f32; 6]).unwrap();
    let ty = TensorType::new(x.dtype(), [6]);
    let y = interp::evaluate(&Op::Reshape(vec![Size::from(6)]), &ty, &[&x]).unwrap();
    assert_eq!((y.shape(), y.bytes().as_ptr()), (&[6][..], x.bytes().as_ptr()));
}

#[test]
fn weights_in_blocks_have_their_first_code_in_the_lowest_bits() {
    let (x, scale) = ("[1, 10, 100, 1000] : f32[1, 4]", "2 : f32[1, 1]");
    let product = |attributes: &str, operands: &[&str], expected: &str| {
        let names = ["%a", "%b", "%c", "%d"][..operands.len()].join(", ");
        let expected = format!("[{expected}] : f32[1, 1]");
        check(&format!("coded_dot {names}, block=4, {attributes}"), operands, &expected);
    };
    product("bits=2", &[x, "228 : u8[1, 1]", scale, "0 : f32[1, 1]"], "6420.0");
    product("bits=4", &[x, "[169, 203] : u8[2, 1]", scale], "8642.0");
    let bytes = "[129, 130, 131, 127] : u8[4, 1]";
    product("bits=8", &[x, bytes, scale], "-1358.0");
    // The step is 2, and halves round to even multiples of it.
    product("bits=8, rounds=true", &["[254, 1, 3, -2.4] : f32[1, 4]", bytes, scale], "536.0");
    product("bits=8, rounds=true", &["0 : f32[1, 4]", bytes, scale], "0.0");
    let error = run("coded_dot %a, %b, %c, bits=3, block=4", &[x, bytes, scale]).unwrap_err();
    assert!(error.to_string().contains("a code has 2, 4 or 8 bits, not 3"), "{error}");
}

#[test]
fn a_matrix_in_blocks_is_both_a_table_and_a_factor() -> Result<()> {
    let mut b = Builder::new();
    let mut constant = |tensor: Result<Tensor>| b.add(Op::Constant(tensor?), &[]);
    let matrix = BlockMatrix {
        spec: BlockSpec::new(4, 2).rounding(true),
        depth: 3,
        codes: constant(Tensor::new(&[2, 2], vec![0x21_u8, 0xf3, 0x54, 0xf6]))?,
        scale: constant(Tensor::new(&[2, 2], vec![1.0_f32, 2.0, 3.0, 4.0]))?,
        zero: Some(constant(Tensor::new(&[2, 2], vec![0_u8, 1, 2, 3]))?),
    };
    let indices = constant(Tensor::new(&[1, 2], vec![1_i64, 0]))?;
    let x = constant(Tensor::new(&[3], vec![127.0_f32, 1.0, -254.0]))?;
    let (rows, product) = (matrix.rows(&mut b, indices)?, matrix.product(&mut b, x)?);
    b.output("rows", rows)?;
    b.output("product", product)?;
    let graph = b.finish()?;
    assert!(graph.to_string().starts_with("tfir 2\n"));
    let results = interp::run(&graph, &[])?;
    assert_eq!(results[0].shape(), [1, 2, 3]);
    assert_eq!(results[0].values::<f32>()?[..], [6.0, 9.0, 12.0, 1.0, 2.0, 4.0]);
    assert_eq!(results[1].values::<f32>()?[..], [-887.0, -2277.0]);
    Ok(())
}
