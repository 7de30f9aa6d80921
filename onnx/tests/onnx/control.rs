//! Subgraphs, sequences and optionals.

use tenfuse_ir::{Graph, Result, text};
use tenfuse_onnx::proto::{self, Attribute, ValueInfo};

use crate::model::{check_each, check_run, import, model, output_types, run};

/// Turns each attribute such as `body=@0` into that one of `subgraphs`, each of which is written
/// `inputs | statements | outputs`.
fn nest(graph: &mut proto::Graph, subgraphs: &[&str]) {
    for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
        let Some(&[position]) = attribute.s.strip_prefix(b"@") else { continue };
        let parts: Vec<&str> = subgraphs[usize::from(position - b'0')].split('|').collect();
        let names = |list: &str| {
            list.split_whitespace()
                .map(|name| ValueInfo { name: name.into(), ..Default::default() })
                .collect()
        };
        let mut inner = proto::Graph {
            input: names(parts[0]),
            output: names(parts[2]),
            ..model(18, parts[1]).graph.unwrap()
        };
        nest(&mut inner, subgraphs);
        (attribute.kind, attribute.g) = (Attribute::GRAPH, Some(inner.into()));
    }
}

/// Imports a model with subgraphs, and checks that it survives the text form.
fn nested(statements: &str, subgraphs: &[&str]) -> Result<Graph> {
    let mut model = model(18, statements);
    nest(model.graph.as_mut().unwrap(), subgraphs);
    let graph = import(&model)?;
    if graph.is_deferred() {
        return Ok(graph);
    }
    let (printed, weights) = (graph.to_string(), text::external_tensors(&graph));
    let mut find =
        |name: &str| weights.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor.clone());
    assert_eq!(text::parse(&printed, "printed", &mut find).unwrap().to_string(), printed);
    Ok(graph)
}

const YES: &str = "true : bool[]";
const NO: &str = "false : bool[]";

#[test]
fn branches_capture_values_that_are_defined_later_in_the_file() {
    let statements = "c: bool[]; x: i64[n]; w = 1 : f32[20]
                      y, y1 = If(c) then_branch=@0 else_branch=@1
                      negated = Neg(x)";
    let branches =
        ["| t = Concat(x, negated) axis=0; m = ReduceSum(w) | t m", "| k = 3 : f32[1] | x k"];
    let graph = nested(statements, &branches).unwrap();
    assert_eq!(output_types(&graph), "i64[size1], f32[1]");
    check_run(&graph, &[YES, "[1, 2]"], "[1, 2, -1, -2]; [20] : f32[1]");
    check_run(&graph, &[NO, "[1, 2]"], "[1, 2]; [3] : f32[1]");
}

#[test]
fn a_known_condition_leaves_no_branch_and_may_choose_the_rank() {
    let statements = |shape: &str| {
        format!(
            "x: i64[{shape}]; one = [1]; s = Shape(x) start=1; c = Equal(s, one)
                 y = If(c) then_branch=@0 else_branch=@1"
        )
    };
    let branches = ["| t = Squeeze(x, one) | t", "| | x"];
    let graph = nested(&statements("n, 1"), &branches).unwrap();
    assert_eq!((output_types(&graph).as_str(), graph.functions().len()), ("i64[n]", 0));
    assert!(nested(&statements("n, m"), &branches).unwrap().is_deferred());
}

#[test]
fn a_loop_stops_at_its_count_or_its_condition() {
    let body = "i go list fixed | axes = [0]; item = Unsqueeze(i, axes); longer = Concat(list, item) axis=0
                more = Less(i, last); doubled = Add(fixed, fixed) | more longer doubled item";
    let statements = |operands: &str| {
        format!(
            "m: i64[]; c: bool[]; last: i64[]; e = [] : i64[0]; p = [1, 2]; y, y1, y2 = Loop({operands}, e, p) body=@0"
        )
    };
    let both = nested(&statements("m, c"), &[body]).unwrap();
    assert_eq!(output_types(&both), "i64[size2], i64[2], i64[size1, 1]");
    let (two, three) =
        ("[0, 1]; [4, 8]; [0, 1] : i64[2, 1]", "[0, 1, 2]; [8, 16]; [0, 1, 2] : i64[3, 1]");
    check_run(&both, &["2 : i64[]", YES, "9 : i64[]"], two);
    check_run(&both, &["9 : i64[]", YES, "2 : i64[]"], three);
    check_run(&both, &["9 : i64[]", NO, "2 : i64[]"], "[] : i64[0]; [1, 2]; [] : i64[0, 1]");
    check_run(&nested(&statements(", c"), &[body]).unwrap(), &["0 : i64[]", YES, "1 : i64[]"], two);
    check_run(
        &nested(&statements("m, "), &[body]).unwrap(),
        &["3 : i64[]", NO, "0 : i64[]"],
        three,
    );
}

#[test]
fn loops_nest_and_read_from_every_level() {
    let outer = "i go total | sum = Loop(i, , total) body=@1 | go sum";
    let inner = "j on acc | step = Mul(i, x); next = Add(acc, step) | on next";
    let graph =
        nested("m: i64[]; x: i64[n]; z = Sub(x, x); y = Loop(m, , z) body=@0", &[outer, inner])
            .unwrap();
    check_run(&graph, &["4 : i64[]", "[1, 10]"], "[14, 140]");
}

#[test]
fn scan_follows_its_axes_and_directions() {
    let statements = "s: i64[2]; x: i64[2, t]
                      y, y1 = Scan(s, x) body=@0 num_scan_inputs=1 scan_input_axes=[1] scan_input_directions=[1] scan_output_axes=[-1] scan_output_directions=[1]";
    let graph = nested(statements, &["sum item | next = Add(sum, item) | next next"]).unwrap();
    assert_eq!(output_types(&graph), "i64[2], i64[2, t]");
    check_run(
        &graph,
        &["[0, 100]", "[1, 2, 3, 4, 5, 6] : i64[2, 3]"],
        "[6, 115]; [6, 5, 3, 115, 111, 106] : i64[2, 3]",
    );
    check_run(&graph, &["[0, 100]", "[] : i64[2, 0]"], "[0, 100]; [] : i64[2, 0]");
}

#[test]
fn a_sequence_of_known_length() {
    let shared = "a = [1]; b = [2, 3]; first = 0 : i64[]; last = -1 : i64[]; two = 2 : i64[]; s = SequenceConstruct(a, b)";
    let cases = [
        ("t = SequenceInsert(s, b, first); y = ConcatFromSequence(t) axis=0", "[2, 3, 1, 2, 3]"),
        ("t = SequenceErase(s); y = SequenceAt(t, last); y1 = SequenceLength(t)", "[1]; 1 : i64[]"),
        (
            "t = SplitToSequence(b) keepdims=0; y = ConcatFromSequence(t) axis=-1 new_axis=1",
            "[2, 3]",
        ),
        ("x = [1, 2, 3]; t = SplitToSequence(x, two); y = SequenceAt(t, last)", "[3]"),
    ];
    check_each(18, shared, &cases);
}

#[test]
fn a_sequence_that_a_loop_fills_with_tensors_of_different_sizes() {
    let statements = "m: i64[]; p: i64[]; x = [1, 2, 3, 4, 5, 6] : i64[2, 3]; e = SequenceEmpty() dtype=7
                      s = Loop(m, , e) body=@0
                      y = ConcatFromSequence(s) axis=1; y1 = SequenceAt(s, p)
                      less = SequenceErase(s, p); more = SequenceInsert(less, x, p); y2 = ConcatFromSequence(more) axis=1";
    let body = "i go list | zero = [0]; one = [1]; end = Unsqueeze(i, zero); part = Slice(x, zero, end, one)
                longer = SequenceInsert(list, part) | go longer";
    let graph = nested(statements, &[body]).unwrap();
    let expected = "[1, 1, 2, 4, 4, 5] : i64[2, 3]; [1, 4] : i64[2, 1]; [1, 2, 3, 1, 2, 4, 5, 6, 4, 5] : i64[2, 5]";
    check_run(&graph, &["3 : i64[]", "1 : i64[]"], expected);
    let refusal = |m: &str, p: &str| run(&graph, &[m, p]).unwrap_err().to_string();
    assert!(refusal("3 : i64[]", "3 : i64[]").contains("the position is outside the sequence"));
    assert!(refusal("0 : i64[]", "0 : i64[]").contains("the sequence is empty"));
}

#[test]
fn a_split_of_a_variable_axis() {
    let statements = "x: i64[2, n]; two = 2 : i64[]; last = -1 : i64[]
                      s = SplitToSequence(x, two) axis=1; y = SequenceAt(s, last); y1 = ConcatFromSequence(s) axis=1
                      t = SplitToSequence(x) axis=1 keepdims=0; y2 = ConcatFromSequence(t) axis=0 new_axis=1";
    let expected =
        "[3, 6] : i64[2, 1]; [1, 2, 3, 4, 5, 6] : i64[2, 3]; [1, 4, 2, 5, 3, 6] : i64[3, 2]";
    check_run(&nested(statements, &[]).unwrap(), &["[1, 2, 3, 4, 5, 6] : i64[2, 3]"], expected);
}

#[test]
fn an_optional_that_only_one_branch_fills() {
    let branches = ["| some = Optional(x) | some", "| none = Optional() | none"];
    let start = "c: bool[]; x: i64[n]; o = If(c) then_branch=@0 else_branch=@1";
    let has = nested(&format!("{start}; y = OptionalHasElement(o)"), &branches).unwrap();
    for flag in [YES, NO] {
        check_run(&has, &[flag, "[5]"], flag);
    }
    let get = nested(&format!("{start}; y = OptionalGetElement(o)"), &branches).unwrap();
    check_run(&get, &[YES, "[5, 6]"], "[5, 6]");
    assert!(run(&get, &[NO, "[5]"]).unwrap_err().to_string().contains("the optional is empty"));
}

#[test]
fn faults_within_subgraphs_are_named() {
    let start = "c: bool[]; x: i64[n]; y = If(c) then_branch=@0 else_branch=@1";
    for (branch, words) in [
        ("| t = Mystery(x) | t", "unsupported operators: Mystery"),
        ("| t = Neg(ghost) | t", "provides 'ghost'"),
        ("| t = Neg(y) | t", "cycle through 'y'"),
        ("| t = Cast(x) to=1 | t", "type depends on control flow"),
        ("| | x x", "different numbers of results"),
        ("| t = SequenceConstruct(x); u = Neg(t) | u", "where a tensor is needed"),
    ] {
        let message = nested(start, &[branch, "| | x"]).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}
