//! Symbolic sizes, and the folding of what models compute about them.

use tenfuse_ir::{Tensor, interp, list};
use tenfuse_onnx::proto::OperatorSet;

use crate::model::{check_run, graph, import, model, output_types, run};

/// Statements that make `n` the first size of `x`, as a vector of one element.
const N: &str = "s = Shape(x); zero = [0]; one = [1]; n = Gather(s, zero)";
/// Statements that give `r` as `y` by way of a shape, which takes folding it.
const AS_SHAPE: &str = "lift = [100]; size = Add(r, lift); filled = ConstantOfShape(size)
     measured = Shape(filled); y = Sub(measured, lift)";

#[test]
fn dimension_names_become_sizes() {
    let graph = graph(17, "a: f32[p, s, ?, -1]; b: f32[p + s, s*p, p + 1, , a_2]; y = Identity(a)");
    let types = list(graph.input_ports().iter().map(|port| &port.ty));
    assert_eq!(types, r#"f32[p, s, a_2_, a_3], f32[p + s, p*s, "p + 1", b_3, a_2]"#);
}

#[test]
fn an_initializer_that_is_an_input_is_its_default() {
    let mut model = model(9, "x: f32[2]; gain: f32[2]; gain = 3 : f32[2]; y = Mul(x, gain)");
    let optional =
        |model: &_| list(import(model).unwrap().input_ports().iter().map(|p| p.optional));
    assert_eq!(optional(&model), "false, true");
    model.ir_version = 3;
    assert_eq!(optional(&model), "false");
}

#[test]
fn nodes_may_come_in_any_order_however_many() {
    let chain = (0..20_000).rev().map(|at| format!("v{} = Identity(v{at});", at + 1));
    let statements = format!("v0: i64[1]; y = Neg(v20000); {}", chain.collect::<String>());
    check_run(&graph(17, &statements), &["[4]"], "[-4]");
}

#[test]
fn a_chain_of_shape_operators_leaves_one_reshape() {
    let graph = graph(
        13,
        "x: f32[batch, length, 8]; i = 1 : i64[]; axes = [0]; copy = [0]; heads = [-1, 4]
         s = Shape(x); l = Gather(s, i); u = Unsqueeze(l, axes)
         t = Concat(copy, u, heads) axis=0; y = Reshape(x, t)",
    );
    assert_eq!(output_types(&graph), "f32[batch, length, 2, 4]");
    let live = graph.live();
    let ops = graph.nodes().filter(|&(value, _)| live[value]).map(|(_, node)| node.op.name());
    assert_eq!((list(ops).as_str(), graph.guards()), ("input, reshape", &[][..]));
}

#[test]
fn a_size_that_is_zero_at_run_time_is_not_taken_for_a_copy() {
    let statements = "x: f32[n]; e: f32[2, m]; s = Shape(x); k = [0]; t = Concat(s, k) axis=0";
    let inputs = ["0 : f32[0]", "0 : f32[2, 0]"];
    let copying = graph(14, &format!("{statements}; y = Reshape(e, t)"));
    assert!(run(&copying, &inputs).unwrap_err().to_string().contains("size of 0"));
    let literal = graph(14, &format!("{statements}; y = Reshape(e, t) allowzero=1"));
    check_run(&literal, &inputs, "0 : f32[0, 0]");
}

#[test]
fn expanding_to_a_shape_with_minus_one_replaced() {
    let graph = graph(
        13,
        &format!(
            "x: f32[n]; {N}; m = [-1]; t = Concat(n, m) axis=0; e = Equal(t, m)
             w = Where(e, one, t); row = 1 : f32[1, 3]; y = Expand(row, w)"
        ),
    );
    assert_eq!((output_types(&graph).as_str(), graph.guards()), ("f32[n, 3]", &[][..]));
}

#[test]
fn differently_named_sizes_broadcast_at_run_time() {
    let graph = graph(13, "a: i64[n]; b: i64[m]; y = Add(a, b); s = Shape(b); y2 = Expand(a, s)");
    check_run(&graph, &["[1]", "[10, 20]"], "[11, 21]; [1, 1]");
    check_run(&graph, &["[1, 2]", "[10]"], "[11, 12]; [1, 2]");
    assert!(run(&graph, &["[1, 2]", "[1, 2, 3]"]).is_err());
}

#[test]
fn an_empty_cache_adds_nothing() {
    let graph = graph(13, "past: i64[p]; x: i64[s]; y = Concat(past, x) axis=0; y2 = Neg(past)");
    assert_eq!(output_types(&graph), "i64[p + s], i64[p]");
    check_run(&graph, &["[] : i64[0]", "[1, 2]"], "[1, 2]; [] : i64[0]");
}

#[test]
fn slices_match_the_specification_at_every_size() {
    let bounds = [i64::MIN, -4, -1, 0, 2, i64::MAX];
    for (start, end) in bounds.into_iter().flat_map(|start| bounds.map(|end| (start, end))) {
        for step in [i64::MIN, -2, -1, 1, 3] {
            let operands = format!("s = [{start}]; e = [{end}]; a = [0]; t = [{step}]");
            let graph = graph(13, &format!("x: i64[n]; {operands}; y = Slice(x, s, e, a, t)"));
            for n in 0..6_i64 {
                let from_end = |bound: i64| if bound < 0 { bound + n } else { bound };
                let (first, last, stride) =
                    (from_end(start), from_end(end), step.unsigned_abs() as usize);
                let expected: Vec<i64> = match step {
                    1.. => (first.clamp(0, n)..last.clamp(0, n)).step_by(stride).collect(),
                    _ if n == 0 => Vec::new(),
                    _ => (last.clamp(-1, n - 1) + 1..=first.clamp(0, n - 1))
                        .rev()
                        .step_by(stride)
                        .collect(),
                };
                let x = Tensor::new(&[n as usize], (0..n).collect()).unwrap();
                let y = interp::run(&graph, &[x]).unwrap().remove(0);
                assert_eq!(y.values::<i64>().unwrap()[..], expected, "{start}:{end}:{step} of {n}");
            }
        }
    }
}

#[test]
fn slices_keep_sizes_provably_equal() {
    let graph = graph(
        13,
        &format!(
            "x: f32[n]; {N}; end = [9223372036854775807]; last = [-1]; table = 0 : f32[512]
             y = Slice(x, zero, end); rows = Slice(table, zero, n); y2 = Add(x, rows)
             y3 = Slice(x, one, end); y4 = Slice(x, zero, last)"
        ),
    );
    assert_eq!(output_types(&graph), "f32[n], f32[n], f32[max(n - 1, 0)], f32[max(n - 1, 0)]");
    assert!(run(&graph, &["0 : f32[513]"]).unwrap_err().to_string().contains("limit of 512"));
}

#[test]
fn a_computed_slice_bound_may_be_negative() {
    let tail = "t = [1, 2, 3]; end = [3]; m = Neg(n); y = Slice(t, m, end)";
    let graph = graph(13, &format!("x: f32[n]; {N}; {tail}"));
    for (n, expected) in [(0, "[1, 2, 3]"), (2, "[2, 3]"), (5, "[1, 2, 3]")] {
        check_run(&graph, &[&format!("0 : f32[{n}]")], expected);
    }
}

/// Each formula is applied to the size `n`, which folds, and to the same number as data.
#[test]
fn folded_sizes_equal_what_the_operators_compute() {
    for formula in [
        "k = [5]; d = Sub(n, k); t = [2]; r = Div(d, t)",
        "k = [5]; d = Sub(n, k); t = [-3]; r = Div(d, t)",
        "k = [5]; d = Sub(n, k); t = [3]; r = Mod(d, t)",
        "k = [5]; d = Sub(n, k); t = [-3]; r = Mod(d, t) fmod=1",
        "k = [7]; d = Add(n, one); q = Div(k, d); a = Sub(q, n); r = Abs(a)",
        "k = [4]; e = Equal(n, k); l = Less(n, one); o = Or(e, l); p = Not(o); r = Where(p, n, k)",
        "k = [3]; c = Concat(n, k, n) axis=0; p = ReduceProd(c); r = Max(p, k)",
        "i = Cast(n) to=6; j = Mul(i, i); r = Cast(j) to=7",
        "f = Cast(n) to=1; k = 1.5 : f32[]; m = Mul(f, k); r = Cast(m) to=7",
        "f = Cast(n) to=1; k = 0.7 : f32[]; m = Mul(f, k); l = Floor(m); r = Cast(l) to=7",
        "f = Cast(n) to=1; k = 3 : f32[]; m = Div(f, k); l = Ceil(m); r = Cast(l) to=7",
        "f = Cast(n) to=1; k = 2.5 : f32[]; m = Sub(k, f); r = Cast(m) to=7",
    ] {
        println!("{formula}");
        let folded = graph(13, &format!("x: f32[n]; {N}; {formula}; {AS_SHAPE}"));
        let computed = graph(13, &format!("n: i64[1]; one = [1]; {formula}; y = Identity(r)"));
        for n in 0..24 {
            let expected = run(&computed, &[&format!("[{n}]")]).unwrap();
            assert_eq!(run(&folded, &[&format!("0 : f32[{n}]")]).unwrap(), expected, "n = {n}");
        }
    }
}

const FACTORS: [f32; 9] = [0.7, 0.35, 0.58, 1.3, 1.0 / 3.0, 2.1, 0.9, 1.5, 0.999_999_94];

#[test]
fn a_size_scaled_as_a_float_is_the_floor_of_the_float_product() {
    for factor in FACTORS {
        let formula =
            format!("f = Cast(n) to=1; k = {factor} : f32[]; m = Mul(f, k); r = Cast(m) to=7");
        let graph = graph(13, &format!("x: u8[n]; {N}; {formula}; {AS_SHAPE}"));
        for n in (0..400).step_by(10) {
            let y = run(&graph, &[&format!("0 : u8[{n}]")]).unwrap();
            assert_eq!(y[0].values::<i64>().unwrap()[0], (n as f32 * factor) as i64);
        }
    }
    let partly_fixed = graph(
        13,
        "x: u8[n, 90]; s = Shape(x); f = Cast(s) to=1; k = [1, 1.3] : f32[2]; m = Mul(f, k)
         r = Cast(m) to=7; y = ConstantOfShape(r)",
    );
    assert_eq!(output_types(&partly_fixed), "f32[n, 116]");
}

#[test]
fn resize_gives_the_floor_of_the_float_product() {
    let spellings = |size: &str, scale: f32| {
        [
            (13, format!("s = [{scale}] : f32[1]; y = Resize(x, , s)")),
            (10, format!("s = [{scale}] : f32[1]; y = Resize(x, s) mode=linear")),
            (7, format!("y = Upsample(x) scales=[{scale}]")),
        ]
        .map(|(opset, node)| graph(opset, &format!("x: f32[{size}]; {node}")))
    };
    assert!(spellings("90", 1.3).iter().all(|graph| output_types(graph) == "f32[116]"));
    for scale in FACTORS {
        let symbolic = spellings("n", scale);
        for n in [3, 10, 50, 90, 100, 180, 300] {
            for graph in symbolic.iter().chain(&spellings(&n.to_string(), scale)) {
                let y = run(graph, &[&format!("1 : f32[{n}]")]).unwrap();
                assert_eq!(y[0].shape(), [(n as f32 * scale) as usize], "{n} by {scale}");
            }
        }
    }
    // Where the fraction is right at every length, nothing is left to be measured in each call.
    assert_eq!(output_types(&spellings("n", 0.75)[0]), "f32[div(3*n, 4)]");
    let long = run(&spellings("n", 0.7)[0], &["1 : f32[600001]"]).unwrap();
    assert_eq!(long[0].shape(), [420_000]);
}

#[test]
fn the_standard_domain_has_the_highest_version_that_is_imported() {
    for sets in [[("", 11), ("", 13)], [("", 11), ("ai.onnx", 13)], [("ai.onnx", 13), ("", 11)]] {
        // Before opset 13 this would normalise over both of the last axes.
        let mut model = model(13, "x = 0 : f32[1, 2, 2]; y = Softmax(x) axis=1");
        let set = |(domain, version): (&str, i64)| OperatorSet { domain: domain.into(), version };
        model.opset_import = sets.map(set).into();
        check_run(&import(&model).unwrap(), &[], "0.5 : f32[1, 2, 2]");
    }
}

#[test]
fn scales_may_be_quotients_of_sizes() {
    let graph = graph(
        10,
        "x: f32[n]; like: f32[m]; a = Shape(x); b = Shape(like)
         p = Cast(b) to=1; q = Cast(a) to=1; s = Div(p, q); y = Resize(x, s)",
    );
    assert_eq!(output_types(&graph), "f32[m]");
    check_run(&graph, &["[1, 2] : f32[2]", "0 : f32[3]"], "[1, 1, 2] : f32[3]");
}

#[test]
fn sizes_serve_as_numbers_and_ranges() {
    let graph = graph(
        13,
        "x: f32[n]; n = Size(x); f = Cast(n) to=1; y = Sqrt(f)
         zero = 0 : i64[]; one = 1 : i64[]; y2 = Range(zero, n, one)",
    );
    assert_eq!(output_types(&graph), "f32[], i64[n]");
    check_run(&graph, &["0 : f32[4]"], "2 : f32[]; [0, 1, 2, 3]");
}

#[test]
fn a_shape_may_come_from_any_computation_on_weights() {
    let statements =
        "w = 0.09 : f32[100]; t = ReduceSum(w); r = Sqrt(t); u = Round(r); s = Cast(u) to=7";
    assert_eq!(
        output_types(&graph(13, &format!("{statements}; y = ConstantOfShape(s)"))),
        "f32[3]"
    );
}

#[test]
fn an_expression_that_keeps_doubling_is_left_to_run_time() {
    let chain =
        (0..64).map(|at| format!("a{at} = Add(v{at}, one); v{} = Mul(a{at}, v{at});", at + 1));
    let chain: String = chain.collect();
    let graph = graph(13, &format!("x: f32[n]; {N}; v0 = Identity(n); {chain} y = Identity(v64)"));
    check_run(&graph, &["0 : f32[0]"], "[0]");
}
