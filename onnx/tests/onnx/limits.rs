//! Small models that ask for too much.

use tenfuse_ir::{Op, list};
use tenfuse_onnx::proto::{Attribute, Graph, Model, ValueInfo};

use crate::model::{check_refused, check_run, graph, import, model, output_types};

/// `outer` with `nodes` nested in it this deep. The last node of each level gets the next level as
/// its attribute `name`, with these inputs and outputs.
fn nested(outer: &str, nodes: &str, depth: usize, name: &str, ports: [&str; 2]) -> Model {
    let values = |names: &str| {
        let names = names.split_whitespace();
        names.map(|name| ValueInfo { name: name.into(), ..Default::default() }).collect::<Vec<_>>()
    };
    let hold = |graph: &mut Graph, inner: Graph| {
        let g = Some(inner.into());
        let attribute =
            Attribute { name: name.into(), kind: Attribute::GRAPH, g, ..<_>::default() };
        graph.node.last_mut().unwrap().attribute.push(attribute);
    };
    let level = |nodes: &str| Graph {
        input: values(ports[0]),
        output: values(ports[1]),
        ..model(18, nodes).graph.unwrap()
    };
    let inner = (1..depth).fold(level("y = Neg(a)"), |inner, _| {
        let mut next = level(nodes);
        hold(&mut next, inner);
        next
    });
    let mut outer = model(18, outer);
    hold(outer.graph.as_mut().unwrap(), inner);
    outer
}

#[test]
fn messages_and_loops_nest_only_so_deep() {
    let loops = |depth| {
        let outer = "x: f32[]; n: i64[]; y = Loop(n, , x)";
        nested(outer, "y = Loop(i, , a)", depth, "body", ["i c a", "c y"])
    };
    import(&loops(8)).unwrap();
    check_refused(&loops(9), "loops nest deeper than the limit of 8");
    check_refused(&loops(40), "protobuf messages nest deeper than the limit of 100");
}

#[test]
fn unrolling_is_refused_before_it_is_done() {
    let outer = "x: f32[1000]; s = SplitToSequence(x); y = SequenceMap(s)";
    // For each of a thousand elements, the body maps all thousand ten times.
    let mut wide = nested(outer, "y = Neg(a); m = SequenceMap(s)", 2, "body", ["a", "y"]);
    let body = wide.graph.as_mut().unwrap().node[1].attribute[0].g.as_mut().unwrap();
    let map = body.node.pop().unwrap();
    body.node.extend((0..10).map(|index| {
        let mut map = map.clone();
        map.output = vec![format!("m{index}")];
        map
    }));
    check_refused(&wide, "over the limit of 16777216 nodes");
}

#[test]
fn a_long_list_counts_as_many_nodes() {
    let mut model = model(18, "x: f32[]; y = Neg(x)");
    model.graph.as_mut().unwrap().node[0].attribute = vec![Attribute::default(); 70_000];
    check_refused(&model, "over the limit of 16777216 nodes");
}

#[test]
fn an_optional_cannot_hold_another() {
    let nodes = "x: f32[]; a = Optional(x); b = Optional(a); y = OptionalHasElement(b)";
    check_refused(&model(18, nodes), "an optional cannot hold another");
}

#[test]
fn ranks_and_lists_are_limited() {
    let ones = list(vec![1; 25]);
    for (nodes, words) in [
        (format!("x: f32[{ones}]; y = Neg(x)"), "25 axes are over the limit of 24"),
        (format!("x: f32[1]; s = [{ones}]; y = Reshape(x, s)"), "25 axes are over the limit of 24"),
        ("x: f32[1]; s = 1 : i64[65537]; y = Expand(x, s)".into(), "over the limit of 65536"),
        ("x: f32[1]; s = 0 : i64[65537]; y = Unsqueeze(x, s)".into(), "over the limit of 65536"),
    ] {
        check_refused(&model(18, &nodes), words);
    }
}

#[test]
fn a_shape_that_takes_much_work_is_left_to_the_call() {
    let shaped = |len: u64| {
        let nodes = "c = ConstantOfShape(n) value=[2]:i64[1]; s = ReduceMax(c); y = Expand(x, s)";
        graph(18, &format!("x: i64[1]; n = [{len}]; {nodes}"))
    };
    assert_eq!(output_types(&shaped(1000)), "i64[2]");
    check_run(&shaped(1000), &["[7]"], "[7, 7]");
    assert!(shaped(1 << 40).nodes().any(|(_, node)| matches!(node.op, Op::Measure(_))));
}
