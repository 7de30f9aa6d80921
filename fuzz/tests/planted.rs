//! The check can fail, and what it finds shrinks.

use tenfuse::CompileOptions;
use tenfuse::extend::{BinaryOp, Builder, CompareOp, Op, ReduceOp, Site, UnaryOp, Value, rewrite};
use tenfuse_fuzz::{Backend, check_with, generate, shrink};

type Rule = fn(&mut Builder, &Site) -> tenfuse::Result<Option<Value>>;

/// Finds a graph that a faulty rule gets wrong, and gives it shrunk.
fn caught(rule: Rule) -> tenfuse::Graph {
    let options = CompileOptions::new().custom_pass(move |graph| rewrite(graph, rule));
    let is_changed = |graph: &tenfuse::Graph| {
        let copy = |rule: Rule| rewrite(graph, rule).unwrap().to_string();
        copy(rule) != copy(|_, _| Ok(None))
    };
    for seed in (0..3000).step_by(2) {
        let fails = |graph: &_| {
            is_changed(graph) && check_with(graph, seed, Backend::Cpu, &options).is_err()
        };
        let graph = generate(seed).unwrap();
        if fails(&graph) {
            check_with(&graph, seed, Backend::Cpu, &CompileOptions::new()).unwrap();
            let small = shrink(&graph, fails);
            assert!(small.nodes().len() <= 12, "{small}");
            return small;
        }
    }
    panic!("no graph shows the fault");
}

#[test]
fn a_small_error_is_caught() {
    let small = caught(|b, site| match site.node.op {
        Op::Unary(UnaryOp::Tanh) => {
            let y = b.unary(UnaryOp::Tanh, site.inputs[0])?;
            b.binary_with(BinaryOp::Mul, y, 1.00002).map(Some)
        }
        _ => Ok(None),
    });
    assert!(small.to_string().contains("tanh"));
}

#[test]
fn a_lost_nan_is_caught() {
    let small = caught(|b, site| match (&site.node.op, site.inputs) {
        (Op::Binary(BinaryOp::Min), &[x, y]) => {
            let less = b.compare(CompareOp::Lt, x, y)?;
            b.select(less, x, y).map(Some)
        }
        _ => Ok(None),
    });
    assert!(small.to_string().contains("min"));
}

#[test]
fn a_fault_on_empty_axes_is_caught() {
    let small = caught(|b, site| match &site.node.op {
        Op::Reduce(ReduceOp::Max, axes) if site.node.ty.dtype.is_float() => {
            let largest = b.reduce(ReduceOp::Max, site.inputs[0], axes)?;
            b.binary_with(BinaryOp::Max, largest, -1e30).map(Some)
        }
        _ => Ok(None),
    });
    assert!(small.to_string().contains("reduce"));
}
