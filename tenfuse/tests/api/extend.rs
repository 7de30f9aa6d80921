//! Passes from another crate.

use tenfuse::extend::{Builder, rewrite};
use tenfuse::{ErrorKind, Tensor};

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
