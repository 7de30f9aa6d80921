//! From a trace's events to rows.

use std::cmp::Reverse;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tenfuse_ir::kernel::{Anchor, Expr, Kernel, StoreMode};
use tenfuse_ir::program::{Action, Call, Function, Instr, Routine, Storage};
use tenfuse_ir::{Bindings, Port, Result, Size, TensorType, unlisted};
use tenfuse_runtime::{Machine, Trace};

use super::{Row, RowKind};

/// The rows, slowest first, and the row of each event.
pub(super) fn gather(machine: &Machine, trace: &Trace<'_>) -> Result<(Vec<Row>, Vec<usize>)> {
    let (mut rows, mut row_of) = (Vec::<Row>::new(), Vec::new());
    let mut positions = FxHashMap::default();
    for event in &trace.events {
        let function = &machine.program().functions[event.site.0];
        let (instr, bindings) = (&function.code[event.site.1], &trace.bindings[event.bindings]);
        let shapes = argument_types(function, instr).into_iter();
        let shapes = shapes.map(|ty| Ok(TensorType::new(ty.dtype, bindings.shape(&ty.shape)?)));
        let key = (event.site, shapes.collect::<Result<Vec<_>>>()?);
        let position = *positions.entry(key).or_insert_with_key(|(_, shapes)| {
            rows.push(empty_row(machine, instr, shapes.clone(), event.counters.len()));
            rows.len() - 1
        });
        let (row, copied) = (&mut rows[position], event.copied as u64);
        let (flops, bytes) = match &instr.action {
            Action::Launch(call) => work(machine, function, call, bindings)?,
            Action::Host(..) => {
                (0, row.shapes.iter().filter_map(|ty| ty.bytes().as_const()).sum::<i64>() as u64)
            }
            _ => (0, copied),
        };
        row.calls += u64::from(!event.resumes);
        row.total += event.duration;
        (row.flops, row.bytes) = (row.flops.saturating_add(flops), row.bytes.saturating_add(bytes));
        row.counters.iter_mut().zip(&event.counters).for_each(|(total, rise)| *total += rise);
        row_of.push(position);
    }
    let mut sorted: Vec<(usize, Row)> = rows.into_iter().enumerate().collect();
    sorted.sort_by_key(|(_, row)| Reverse(row.total));
    let mut rank = vec![0; sorted.len()];
    sorted.iter().enumerate().for_each(|(position, (original, _))| rank[*original] = position);
    let rows = sorted.into_iter().map(|(_, row)| row).collect();
    Ok((rows, row_of.into_iter().map(|row| rank[row]).collect()))
}

fn argument_types<'a>(function: &'a Function, instr: &'a Instr) -> Vec<&'a TensorType> {
    let ports = |ports: &'a [Port]| ports.iter().map(|port| &port.ty).collect();
    match &instr.action {
        Action::Bind | Action::Upload => ports(&function.inputs),
        Action::Download => ports(&function.outputs),
        Action::Allocate(buffer, _) => vec![&function.buffers[*buffer].ty],
        Action::Invoke { operands, .. } => operands.iter().map(|operand| &operand.ty).collect(),
        action => action.buffers().into_iter().map(|buffer| &function.buffers[buffer].ty).collect(),
    }
}

fn empty_row(machine: &Machine, instr: &Instr, shapes: Vec<TensorType>, counters: usize) -> Row {
    let (kind, on_device) = match &instr.action {
        Action::Bind | Action::Check(_) | Action::Evaluate(_) | Action::Measure(..) => {
            (RowKind::Shape, false)
        }
        Action::Reserve(..) | Action::Allocate(..) => (RowKind::Alloc, true),
        Action::Upload
        | Action::Download
        | Action::Fetch(_)
        | Action::Send(_)
        | Action::Adopt(_) => (RowKind::Copy, true),
        Action::Launch(call) if call.moves => (RowKind::Copy, true),
        Action::Launch(_) => (RowKind::Kernel, true),
        Action::Host(..) => (RowKind::Kernel, false),
        Action::Invoke { .. } | Action::Commit => (RowKind::Control, false),
    };
    let name = match &instr.action {
        Action::Launch(call) => format!("{} (k{})", instr.name, call.kernel),
        _ => instr.name.clone(),
    };
    Row {
        name,
        kind,
        device: if on_device { machine.device().name() } else { "cpu" }.into(),
        calls: 0,
        total: Duration::ZERO,
        shapes,
        nodes: instr.origin.sources().iter().map(|source| source.name.to_string()).collect(),
        flops: 0,
        bytes: 0,
        counters: vec![0; counters],
        slow: false,
        class: match &instr.action {
            Action::Launch(call) => class(&machine.program().kernels[call.kernel]),
            Action::Host(Routine::Scan(..), ..) => "scan",
            Action::Host(Routine::Argsort { .. }, ..) => "sort",
            Action::Host(Routine::Suppress, ..) => "suppress",
            _ => kind.name(),
        },
        origin: instr.origin.clone(),
    }
}

/// What kind of kernel it is, going by its costliest part.
fn class(kernel: &Kernel) -> &'static str {
    let has = |test: fn(&Expr) -> bool| kernel.body.values().any(|inst| test(&inst.expr));
    match &kernel.anchor {
        Some(anchor) => anchor.name(),
        None if kernel.stores.iter().any(|store| store.mode != StoreMode::Unique) => "scatter",
        None if has(|expr| matches!(expr, Expr::Reduce(..))) => "reduction",
        None if has(|expr| matches!(expr, Expr::Check { .. })) => "gather",
        None => "elementwise",
    }
}

/// The operations and the bytes of one launch.
fn work(
    machine: &Machine,
    function: &Function,
    call: &Call,
    bindings: &Bindings,
) -> Result<(u64, u64)> {
    let kernel = &machine.program().kernels[call.kernel];
    let sizes = call.sizes.iter().map(|&reg| bindings.evaluate(&function.sizes[reg]));
    let sizes: Vec<i64> = sizes.collect::<Result<_>>()?;
    let value =
        |size: Size| size.evaluate_params(&sizes).map_or(u64::MAX, |value| value.max(0) as u64);
    let points = value(kernel.axes.iter().map(|axis| &axis.extent).product());
    let mut bytes = 0;
    for (argument, &buffer) in call.buffers.iter().enumerate() {
        let buffer = &function.buffers[buffer];
        let whole = match buffer.storage {
            Storage::Constant(position) => machine.constant_bytes(position),
            _ => bindings.count(&buffer.ty.bytes())?,
        };
        // A gather or a slice touches only some of its buffer.
        let is_load =
            |expr: &Expr| matches!(expr, Expr::Load { buffer, .. } if *buffer == argument);
        let accesses = kernel.body.values().filter(|inst| is_load(&inst.expr)).count()
            + kernel.stores.iter().filter(|store| store.buffer == argument).count();
        let touched = points.saturating_mul((accesses * buffer.ty.dtype.bytes()) as u64);
        bytes += if accesses == 0 { whole as u64 } else { touched.min(whole as u64) };
    }
    Ok((value(operations(kernel)), bytes))
}

/// The operations of one launch, of which a multiply-add is two.
pub(crate) fn operations(kernel: &Kernel) -> Size {
    let points = |axes: u64| -> Size {
        let along = kernel.axes.iter().enumerate().filter(|(axis, _)| axes >> axis & 1 != 0);
        along.map(|(_, axis)| &axis.extent).product()
    };
    let (regs, reduced) = (kernel.dependences(), kernel.reduced_axes());
    let body = kernel.body.iter().map(|(reg, inst)| match inst.expr {
        Expr::Unary(..) | Expr::Binary(..) | Expr::Compare(..) => points(regs[reg].axes),
        Expr::Reduce(..) => points(regs[reg].axes | reduced),
        _ => Size::ZERO,
    });
    let (all, rows) = (points(u64::MAX), || points((1 << (kernel.axes.len() - 1)) - 1));
    #[deny(clippy::wildcard_enum_match_arm)]
    let multiply_adds = kernel.anchor.as_ref().map_or(Size::ZERO, |anchor| match anchor {
        Anchor::MatMul(matmul) => all * &matmul.depth,
        Anchor::Conv(c) => all * c.channels.floor_div(c.groups) * &c.window[0] * &c.window[1],
        Anchor::Attention(attention) => (rows() * &attention.depth + all) * &attention.keys,
        Anchor::AttentionGradient(it) => {
            let batch = points((1 << (kernel.axes.len() - 2)) - 1);
            batch * &it.queries * &it.forward.keys * (&it.forward.depth * 3 + &it.width * 2)
        }
        Anchor::Scan(_) | Anchor::Sort(_) => Size::ZERO,
        other => unlisted(other),
    });
    body.sum::<Size>() + multiply_adds * 2
}
