//! `check` names the first node that makes a NaN or an infinity from finite values.

use tenfuse::Tensor;

use crate::cli::tenfuse_with;
use crate::{cpu, graph};

fn culprit(lines: &str, x: &[f32]) -> Option<String> {
    let graph = graph(&format!("%x = input : f32[n]\n{lines}"));
    let inputs = [("x", Tensor::new(&[x.len()], x.to_vec()).unwrap())];
    let comparison = tenfuse::check(&graph, &inputs, &cpu()).unwrap();
    assert!(comparison.divergence.is_none() && comparison.errors.len() == 1, "{comparison:?}");
    comparison.non_finite.map(|found| format!("{} {}", found.node, found.op))
}

#[test]
fn the_first_maker_is_named_and_not_those_that_hand_it_on() {
    let lines = "%a = neg %x\n%b = log %a\n%c = exp %a\n%d = add %b, %c\noutput culprit = %d";
    assert_eq!(culprit(lines, &[-1.0, 1.0]).unwrap(), "b log");
    assert_eq!(culprit(lines, &[-1.0, -100.0]).unwrap(), "c exp");
    assert_eq!(culprit(lines, &[-100.0, 0.0]).unwrap(), "b log");
    for x in [&[-1.0, -2.0][..], &[], &[f32::NAN], &[f32::NEG_INFINITY]] {
        assert_eq!(culprit(lines, x), None);
    }
    let masked = "%mask = constant -inf : f32[]\n%y = add %x, %mask\noutput %y";
    assert_eq!(culprit(masked, &[1.0]), None);
}

#[test]
fn only_the_result_of_a_source_node_counts() {
    let lines = "source \"gate\" = \"Gate\"\n%a = exp %x\n%b = min %a, 1\n%c = log %b\noutput %c";
    assert_eq!(culprit(lines, &[100.0]), None);
    assert_eq!(culprit(lines, &[-200.0]).unwrap(), "gate Gate");
}

#[test]
fn a_node_is_found_within_calls_and_loops() {
    let lines = "%go = constant true : bool[]
        %rounds = loop %go, %x, body, carried=1 : f32[n]
        %y = result %rounds, 0
        %z = sqrt %y
        output %z
        function body
        %x = input : f32[1]
        %called = call %x, inner : f32[1]
        %y = result %called, 0
        %one = reshape %y, []
        %limit = constant 1 : f32[]
        %again = lt %limit, %one
        output %again
        output %y
        function inner
        %x = input : f32[1]
        %less = sub %x, 2
        %shrunk = log %less
        output %shrunk";
    assert_eq!(culprit(lines, &[4.0]), None);
    assert_eq!(culprit(lines, &[2.5]).unwrap(), "z sqrt");
    assert_eq!(culprit(lines, &[6.0]).unwrap(), "shrunk log");
}

#[test]
fn the_command_names_it_and_succeeds() {
    let folder = tempfile::tempdir().unwrap();
    let model = "tfir 1\n%x = input : f32[64]\n%root = sqrt %x\n%y = neg %root\noutput %y";
    std::fs::write(folder.path().join("m.tfir"), model).unwrap();
    let ran = tenfuse_with(folder.path(), &[], &["check", "m.tfir"]);
    let line =
        "\nnode 'root' (sqrt) is the first to make a NaN or an infinity from finite values\n";
    assert!(ran.status == 0 && ran.out.contains(line), "{}{}", ran.out, ran.err);
}
