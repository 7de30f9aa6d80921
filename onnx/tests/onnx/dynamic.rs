//! Sizes that depend on data.

use crate::model::{check_each, check_run, graph, output_types, run};

const SIX: &str = "x = [0, 1, 2, 3, 4, 5] : i64[2, 3]";

fn refusal(statements: &str, inputs: &[&str]) -> String {
    run(&graph(18, statements), inputs).unwrap_err().to_string()
}

#[test]
fn non_zero_and_compress() {
    let found = graph(18, "x: f32[2, n]; y = NonZero(x)");
    check_run(&found, &["[0, NaN, -0.0, 3, 0, -1] : f32[2, 3]"], "[0, 1, 1, 1, 0, 2] : i64[2, 3]");
    check_run(&found, &["0 : f32[2, 2]"], "[] : i64[2, 0]");
    check_run(&found, &["[] : f32[2, 0]"], "[] : i64[2, 0]");
    let shared = format!("{SIX}; c = [false, true] : bool[2]; s = 7 : i64[]");
    let cases = [
        ("y = Compress(x, c) axis=-1", "[1, 4] : i64[2, 1]"),
        ("y = Compress(x, c)", "[1]"),
        ("y = NonZero(s)", "[] : i64[0, 1]"),
    ];
    check_each(18, &shared, &cases);
}

#[test]
fn unique() {
    let shared = "x = [2, 1, 1, 3, 2, 1] : i64[3, 2]; f = [NaN, 1, NaN] : f32[3]; e = [] : i64[0]";
    let cases = [
        ("y, y1, y2, y3 = Unique(x)", "[1, 2, 3]; [1, 0, 3]; [1, 0, 0, 2, 1, 0]; [3, 2, 1]"),
        (
            "y, y1, y2, y3 = Unique(x) sorted=0",
            "[2, 1, 3]; [0, 1, 3]; [0, 1, 1, 2, 0, 1]; [2, 3, 1]",
        ),
        ("y, y1, y2, y3 = Unique(x) axis=0", "[1, 3, 2, 1] : i64[2, 2]; [1, 0]; [1, 0, 1]; [1, 2]"),
        ("y = Unique(x) axis=1", "[1, 2, 3, 1, 1, 2] : i64[3, 2]"),
        ("y = Unique(f)", "[1, NaN] : f32[2]"),
        ("y = Unique(e)", "[] : i64[0]"),
    ];
    check_each(18, shared, &cases);
}

#[test]
fn non_max_suppression() {
    // The second box is the first with its corners swapped, and moved a little.
    let shared = "b = [0, 0, 2, 2, 2, 2.5, 0, 0.5, 5, 5, 6, 6] : f32[1, 3, 4]
                  s = [0.5, 0.9, 0.2, 0.9, 0.5, 0.7] : f32[1, 2, 3]
                  most = [5]; one = [1]; overlap = 0.5 : f32[1]; floor = 0.3 : f32[1]";
    let cases = [
        (
            "y = NonMaxSuppression(b, s, most, overlap)",
            "[0, 0, 1, 0, 0, 2, 0, 1, 0, 0, 1, 2] : i64[4, 3]",
        ),
        (
            "y = NonMaxSuppression(b, s, most, overlap, floor)",
            "[0, 0, 1, 0, 1, 0, 0, 1, 2] : i64[3, 3]",
        ),
        ("y = NonMaxSuppression(b, s, one)", "[0, 0, 1, 0, 1, 0] : i64[2, 3]"),
        ("y = NonMaxSuppression(b, s)", "[] : i64[0, 3]"),
    ];
    check_each(18, shared, &cases);
}

#[test]
fn reshape_reads_0_and_minus_1_from_data() {
    let statements = format!("{SIX}; s: i64[2]; y = Reshape(x, s)");
    for (shape, result) in [("[3, 2]", "3, 2"), ("[0, -1]", "2, 3"), ("[-1, 1]", "6, 1")] {
        check_run(
            &graph(18, &statements),
            &[shape],
            &format!("[0, 1, 2, 3, 4, 5] : i64[{result}]"),
        );
    }
    for (shape, words) in [
        ("[4, -1]", "number of elements"),
        ("[-1, -1]", "cannot be -6"),
        ("[-2, -3]", "cannot be -2"),
    ] {
        let message = refusal(&statements, &[shape]);
        assert!(message.starts_with("node 'y' (Reshape)") && message.contains(words), "{message}");
    }
}

#[test]
fn what_is_known_of_a_shape_stays_static_and_one_value_is_one_size() {
    let statements = "x: f32[n, 1]; k: i64[1]; four = [4]; axes = [0]
                      s = Shape(x) end=1; shape = Concat(k, s, four) axis=0
                      y = Expand(x, shape); y1 = ConstantOfShape(k); y2, y3 = TopK(x, k) axis=0";
    assert_eq!(
        output_types(&graph(18, statements)),
        "f32[size1, n, 4], f32[size1], f32[size1, 1], i64[size1, 1]"
    );
}

#[test]
fn a_slice_by_data_is_the_slice_by_constants() {
    let line = "x = [0, 1, 2, 3, 4]; axes = [0]";
    let bounds = [i64::MIN, -7, -5, -2, 0, 1, 4, 5, i64::MAX];
    let free =
        graph(18, &format!("{line}; a: i64[1]; b: i64[1]; c: i64[1]; y = Slice(x, a, b, axes, c)"));
    for step in [1, 2, -1, -3, i64::MIN] {
        let stepped = graph(
            18,
            &format!("{line}; a: i64[1]; b: i64[1]; c = [{step}]; y = Slice(x, a, b, axes, c)"),
        );
        for (start, end) in bounds.iter().flat_map(|start| bounds.map(|end| (start, end))) {
            let [a, b, c] = [*start, end, step].map(|number| format!("[{number}]"));
            let fixed = graph(
                18,
                &format!("{line}; a = {a}; b = {b}; c = {c}; y = Slice(x, a, b, axes, c)"),
            );
            let expected = run(&fixed, &[]).unwrap();
            assert_eq!(run(&free, &[&a, &b, &c]).unwrap(), expected, "{a} {b} {c}");
            assert_eq!(run(&stepped, &[&a, &b]).unwrap(), expected, "{a} {b} {c}");
        }
    }
    assert!(run(&free, &["[0]", "[1]", "[0]"]).unwrap_err().to_string().contains("a step is 0"));
}

#[test]
fn range() {
    let statements =
        |dtype: &str| format!("a: {dtype}[]; b: {dtype}[]; c: {dtype}[]; y = Range(a, b, c)");
    for (dtype, operands, expected) in [
        ("i32", ["10", "3", "-3"], "[10, 7, 4] : i32[3]"),
        ("i64", ["0", "6", "3"], "[0, 3]"),
        ("i64", ["5", "4", "2"], "[] : i64[0]"),
        ("f32", ["1", "2", "0.4"], "[1, 1.4, 1.8] : f32[3]"),
    ] {
        let operands = operands.map(|number| format!("{number} : {dtype}[]"));
        check_run(
            &graph(18, &statements(dtype)),
            &operands.each_ref().map(String::as_str),
            expected,
        );
    }
    assert!(
        refusal(&statements("f32"), &["0 : f32[]", "1 : f32[]", "0 : f32[]"])
            .contains("the step is 0")
    );
    assert!(
        refusal(&statements("f32"), &["0 : f32[]", "inf : f32[]", "1 : f32[]"])
            .contains("too large")
    );
}

#[test]
fn pad_tile_top_k_and_resize() {
    let cases = [
        ("p: i64[4]; y = Pad(x, p)", "[0, -1, 1, 0]", "[1, 2, 4, 5, 0, 0] : i64[3, 2]"),
        ("p: i64[4]; y = Pad(x, p) mode=reflect", "[-1, 2, 0, 0]", "[5, 4, 3, 4, 5] : i64[1, 5]"),
        ("p: i64[2]; y = Tile(x, p)", "[0, 2]", "[] : i64[0, 6]"),
        ("p: i64[1]; y = TopK(x, p)", "[2]", "[2, 1, 5, 4] : i64[2, 2]"),
        ("p: i64[2]; y = Resize(x, , , p)", "[1, 6]", "[0, 0, 1, 1, 2, 2] : i64[1, 6]"),
        ("p: f32[2]; y = Resize(x, , p)", "[0.5, 1.4] : f32[2]", "[0, 1, 1, 2] : i64[1, 4]"),
    ];
    for (statements, operand, expected) in cases {
        check_run(&graph(18, &format!("{SIX}; {statements}")), &[operand], expected);
    }
    assert!(
        refusal(&format!("{SIX}; p: i64[1]; y = TopK(x, p)"), &["[4]"])
            .contains("k is more than the axis holds")
    );
    assert!(
        refusal(&format!("{SIX}; p: f32[2]; y = Resize(x, , p)"), &["[1, -1] : f32[2]"])
            .contains("not positive")
    );
}
