//! The `inspect` command.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;

use crate::{Graph, Port, Size};
use anyhow::Result;
use tenfuse_ir::graph::Given;
use tenfuse_ir::program::{Action, Function, Program};
use tenfuse_ir::{Atom, Bindings, Op, Relation, list};
use tenfuse_passes::lower;

use super::args::Call;
use super::inputs::{self, Inputs};
use super::printable;
use crate::check::on_variant;

pub fn inspect(graph: &Graph, call: &Call, out: &mut dyn Write) -> Result<()> {
    print_ports(out, "inputs", &graph.input_ports())?;
    if graph.is_deferred() {
        writeln!(out, "compiled again for each value of\n  {}", printable(&list(graph.keys())))?;
        if inputs::needed_keys(graph).next().is_some() && inputs::read(graph, call)?.is_none() {
            print_ports(out, "outputs, as declared", &graph.output_ports())?;
            return Ok(writeln!(out, "give --inputs to see the rest")?);
        }
    } else if inputs::read(graph, call)?.is_none() {
        return describe(graph, &Inputs::new(), call, out);
    }
    let given = inputs::gather(graph, call)?;
    describe(&on_variant(graph, &given, |variant| Ok(variant.clone()))?, &given, call, out)
}

fn describe(graph: &Graph, given: &Inputs, call: &Call, out: &mut dyn Write) -> Result<()> {
    print_ports(out, "outputs", &graph.output_ports())?;
    print_sizes(out, graph)?;

    let nodes = || [graph].into_iter().chain(graph.functions().values()).flat_map(Graph::nodes);
    let operations = nodes()
        .filter(|(_, node)| !matches!(node.op, Op::Input(_) | Op::Constant(_) | Op::Weight { .. }));
    let sources: HashSet<_> = operations.flat_map(|(_, node)| node.origin.sources()).collect();
    let mut operators = BTreeMap::<&str, usize>::new();
    sources.iter().for_each(|source| *operators.entry(&source.op).or_default() += 1);
    let operators = list(operators.iter().map(|(op, n)| format!("{op} {n}")));
    writeln!(out, "operators\n  {}", printable(&operators))?;

    let weights: Vec<_> =
        nodes().filter(|(_, node)| matches!(node.op, Op::Weight { .. })).collect();
    let total = |of: fn(&crate::TensorType) -> Size| {
        weights.iter().map(|(_, node)| of(&node.ty)).sum::<Size>().as_usize().unwrap_or(0)
    };
    let (values, bytes) = (total(|ty| ty.count()), total(|ty| ty.bytes()));
    writeln!(out, "weights\n  {} tensors, {values} values, {}", weights.len(), amount(bytes))?;

    let sizes = sizes(graph, given, call)?;
    let at = inputs::describe(graph, &sizes)?.map(|sizes| format!(" at {sizes}"));
    writeln!(out, "memory for one call on the CPU{}", at.unwrap_or_default())?;
    let program = program(graph, call)?;
    let (arena, outputs) = memory(program.main(), sizes)?;
    writeln!(out, "  {} of intermediate values, {} of outputs", amount(arena), amount(outputs))?;
    if program.main().code.iter().any(|instr| instr.action.is_barrier()) {
        writeln!(out, "  and more that depends on the data; `profile` shows the peak")?;
    }
    Ok(())
}

fn print_ports(out: &mut dyn Write, title: &str, ports: &[Port]) -> Result<()> {
    writeln!(out, "{title}")?;
    ports.iter().try_for_each(|port| {
        let note = if port.optional { " (optional)" } else { "" };
        Ok(writeln!(out, "  {}: {}{note}", printable(&port.name), port.ty)?)
    })
}

/// Each symbol with its constant limits, then the conditions that are not such a limit.
fn print_sizes(out: &mut dyn Write, graph: &Graph) -> Result<()> {
    let symbols = inputs::symbols(graph);
    let mut limits = vec![(0, None::<i64>); symbols.len()];
    let mut others = Vec::new();
    for condition in graph.guards().iter().map(|guard| &guard.condition) {
        let slack = &condition.right - &condition.left;
        let linear = match slack.terms() {
            [term] if condition.relation == Relation::AtMost => match &term.factors[..] {
                [Atom::Symbol(name)] => {
                    symbols.iter().position(|s| s == name).zip(Some(term.coefficient))
                }
                _ => None,
            },
            _ => None,
        };
        match linear {
            Some((symbol, 1)) => {
                limits[symbol].0 = limits[symbol].0.max(slack.offset().saturating_neg())
            }
            Some((symbol, -1)) => {
                limits[symbol].1 = Some(limits[symbol].1.unwrap_or(i64::MAX).min(slack.offset()));
            }
            _ => others.push(condition),
        }
    }
    writeln!(out, "symbolic sizes{}", if symbols.is_empty() { "\n  none" } else { "" })?;
    for (symbol, (least, most)) in symbols.iter().zip(&limits) {
        writeln!(
            out,
            "  {}: {least} {}",
            printable(symbol),
            most.map_or("or more".into(), |n| format!("to {n}"))
        )?;
    }
    // With `n` at most 512, a condition on `min(n, 512)` may say nothing more.
    let limited = |size: &Size| {
        size.substitute(&mut |atom| {
            let Atom::Min(size, limit) = atom else { return None };
            let symbol = symbols.iter().position(|symbol| size.as_symbol() == Some(symbol))?;
            (limits[symbol].1? <= limit.as_const()?).then(|| size.clone())
        })
    };
    others.retain(|&condition| {
        let mut within = condition.clone();
        (within.left, within.right) = (limited(&condition.left), limited(&condition.right));
        within.decide().is_none()
    });
    others.iter().try_for_each(|condition| Ok(writeln!(out, "  requires {condition}")?))
}

/// The sizes of the given inputs, and guesses for any that those lack.
fn sizes(graph: &Graph, given: &Inputs, call: &Call) -> Result<Bindings> {
    let known = Given::default().with(given).sizes(&graph.input_ports());
    let is_whole = inputs::symbols(graph).iter().all(|symbol| known.contains_key(symbol));
    let mut sizes = if is_whole { Bindings::default() } else { inputs::guess_sizes(graph, call)? };
    known.iter().for_each(|(symbol, &value)| sizes.set(symbol, value));
    Ok(sizes)
}

fn program(graph: &Graph, call: &Call) -> Result<Program> {
    let target = tenfuse_backend_cranelift::CpuTarget::new(Some(1))?;
    let mut pipeline = call.model.options().pipeline(graph)?;
    let simplified = pipeline.simplify(graph)?;
    let legal = pipeline.legalize(&simplified, &target)?;
    Ok(lower(&pipeline.fuse(&legal), &target).program)
}

/// The bytes of the arena and of the outputs, as far as the inputs' shapes decide them.
fn memory(program: &Function, mut sizes: Bindings) -> Result<(usize, usize)> {
    crate::tune::set_capacities(program, &mut sizes)?;
    let (mut arena, mut outputs) = (Size::ZERO, Size::ZERO);
    for instr in program.code.iter().take_while(|instr| !instr.action.is_barrier()) {
        match &instr.action {
            Action::Reserve(_, slots) => {
                for slot in slots {
                    let each = slot.iter().map(|&(_, bytes)| sizes.count(&program.sizes[bytes]));
                    arena =
                        arena + each.collect::<Result<Vec<_>, _>>()?.into_iter().max().unwrap_or(0);
                }
            }
            Action::Allocate(_, bytes) => outputs = outputs + &program.sizes[*bytes],
            _ => {}
        }
    }
    Ok((sizes.count(&arena)?, sizes.count(&outputs)?))
}

fn amount(bytes: usize) -> String {
    match bytes {
        ..0x400 => format!("{bytes} bytes"),
        0x400..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1024.0 / 1024.0),
    }
}
