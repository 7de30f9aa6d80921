//! Passes from another crate.

use tenfuse::extend::{Builder, Control, Op, rewrite};
use tenfuse::{DType, ErrorKind, Graph, Tensor, TensorType};

use crate::{cpu, graph};

#[test]
fn a_rule_cannot_lose_the_guards() {
    let graph = graph("%x = input : f32[n]\n%y = reshape %x, [1000]\noutput %y");
    let rewritten = rewrite(&graph, |b, _| {
        *b = Builder::new();
        b.input("x", graph.input_ports()[0].ty.clone(), None).map(|_| None)
    });
    let module = tenfuse::compile(&rewritten.unwrap(), &cpu()).unwrap();
    let short = [("x", Tensor::new(&[1], vec![1.0f32]).unwrap())];
    assert_eq!(module.run(&short).unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn a_rule_that_does_nothing_keeps_control_flow_and_measured_sizes() {
    let page = include_str!("../../../ir/tests/ir/fixtures/version-1-control.tfir");
    let graph = graph(page.split_once("tfir 1\n").unwrap().1);
    let copying = cpu().custom_pass(|graph| rewrite(graph, |_, _| Ok(None)));
    let kernels = |options| tenfuse::emit(&graph, "kernels", options).unwrap();
    assert_eq!(kernels(&copying), kernels(&cpu()));
}

/// The last node of one graph, taken on trust for the input of another: by a builder, and by a rule.
fn transplants(donor: &Graph, host: &Graph) -> [tenfuse::Result<Graph>; 2] {
    let (_, node) = donor.nodes().next_back().unwrap();
    let x = host.inputs()[0].value;
    let mut b = Builder::from(host.clone());
    let copy = b.copy(node, &[x]);
    b.output("copy", copy).unwrap();
    [b.finish(), rewrite(host, |b, _| Ok(Some(b.copy(node, &[x]))))]
}

#[test]
fn a_graph_is_verified_when_it_is_built() {
    let host = graph("%x = input : f32[n]\n%y = constant 0 : f32[1000]\noutput %y");
    let mistyped = graph("%x = input : f32[1000]\n%y = neg %x\noutput %y");
    for built in transplants(&mistyped, &host) {
        assert!(built.unwrap_err().to_string().ends_with("is f32[n], not f32[1000]"));
    }
    let guarded = graph("%x = input : f32[n]\n%y = reshape %x, [1000]\noutput %y");
    for built in transplants(&guarded, &host) {
        let module = tenfuse::compile(&built.unwrap(), &cpu()).unwrap();
        let short = [("x", Tensor::new(&[1], vec![1.0f32]).unwrap())];
        let refusal = module.run(&short).unwrap_err().to_string();
        assert!(refusal.contains("reshaping changes the number of elements"), "{refusal}");
    }
}

#[test]
fn a_rule_cannot_refer_to_what_the_graph_lacks() {
    let host = graph("%x = input : f32[2]\n%y = neg %x\noutput %y");
    let calling = rewrite(&host, |b, site| {
        let results = vec![TensorType::new(DType::F32, [2])];
        let call = b.add(Op::Control(Control::Call("absent".into()), results), site.inputs)?;
        b.add(Op::Result(0), &[call]).map(Some)
    });
    assert!(calling.unwrap_err().to_string().ends_with("there is no function 'absent'"));
    let foreign = rewrite(&host, |_, site| Ok(Some(site.value)));
    assert!(foreign.unwrap_err().to_string().ends_with("a value of another graph"));
}
