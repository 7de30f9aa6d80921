//! Where the time of a call goes.

use std::fmt;
use std::time::{Duration, Instant};

use tenfuse_ir::kernel::{Anchor, Kernel};
use tenfuse_ir::program::{Action, Instr, Program};
use tenfuse_ir::{Bindings, Result, Size, Tensor, TensorType};
use tenfuse_runtime::Machine;

/// The cost of each step of one call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The time of the whole call.
    pub wall: Duration,
    /// The steps, slowest first.
    pub rows: Vec<Row>,
}

/// What a step is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowKind {
    /// Computing tensors.
    Kernel,
    /// Evaluating and checking sizes.
    Shape,
    /// Finding memory.
    Alloc,
}

/// One step of the program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// What it does.
    pub name: String,
    /// What it is for.
    pub kind: RowKind,
    /// Its time.
    pub total: Duration,
    /// The types of its arguments in this call.
    pub shapes: Vec<TensorType>,
    /// The names of the source nodes in it.
    pub nodes: Vec<String>,
    /// Its arithmetic operations; a multiply-add counts as two.
    pub flops: u64,
}

impl Profile {
    pub(crate) fn take(machine: &Machine, inputs: &[Tensor]) -> Result<Self> {
        machine.run(inputs)?;
        let start = Instant::now();
        let times = machine.time(inputs)?;
        let (wall, program) = (start.elapsed(), machine.program());
        let mut bindings = Bindings::default();
        bindings.bind(&program.inputs, inputs)?;
        let rows = program.code.iter().zip(times).map(|(i, time)| row(program, i, time, &bindings));
        let mut rows: Vec<Row> = rows.collect::<Result<_>>()?;
        rows.sort_by_key(|row| std::cmp::Reverse(row.total));
        Ok(Self { wall, rows })
    }
}

fn row(program: &Program, instr: &Instr, total: Duration, bindings: &Bindings) -> Result<Row> {
    let shapes = instr.action.buffers().into_iter().map(|buffer| {
        let ty = &program.buffers[buffer].ty;
        Ok(TensorType::new(ty.dtype, bindings.shape(&ty.shape)?))
    });
    let (mut name, mut flops) = (instr.name.clone(), 0);
    if let Action::Launch(call) = &instr.action {
        let sizes = call.sizes.iter().map(|&reg| bindings.evaluate(&program.sizes[reg]));
        let count = operations(&program.kernels[call.kernel]);
        flops = count.evaluate_params(&sizes.collect::<Result<Vec<_>>>()?).unwrap_or(0) as u64;
        name = format!("k{} {name}", call.kernel);
    }
    let kind = match instr.action {
        Action::Check(_) | Action::Evaluate(_) => RowKind::Shape,
        Action::Reserve(_) | Action::Allocate(..) => RowKind::Alloc,
        Action::Launch(_) | Action::Host { .. } => RowKind::Kernel,
    };
    let nodes = instr.origin.sources().iter().map(|source| source.name.to_string()).collect();
    Ok(Row { name, kind, total, shapes: shapes.collect::<Result<_>>()?, nodes, flops })
}

fn operations(kernel: &Kernel) -> Size {
    let points =
        |axes: usize| kernel.axes[..axes].iter().map(|axis| &axis.extent).product::<Size>();
    let rank = kernel.axes.len();
    match &kernel.anchor {
        None => points(rank) * kernel.body.len(),
        Some(Anchor::MatMul(matmul)) => points(rank) * &matmul.depth * 2,
        Some(Anchor::Conv(conv)) => {
            points(rank)
                * conv.channels.floor_div(conv.groups)
                * &conv.window[0]
                * &conv.window[1]
                * 2
        }
        Some(Anchor::Attention(a)) => (points(rank - 1) * &a.depth + points(rank)) * &a.keys * 2,
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:>10} {:>6} {:>8}  step", "us", "%", "GFLOP/s")?;
        for row in &self.rows {
            let seconds = row.total.as_secs_f64();
            writeln!(
                f,
                "{:>10.1} {:>6.1} {:>8.1}  {}  {}",
                seconds * 1e6,
                seconds * 100.0 / self.wall.as_secs_f64(),
                row.flops as f64 / seconds / 1e9,
                row.name,
                tenfuse_ir::list(&row.shapes)
            )?;
        }
        writeln!(f, "{:>10.1} in all", self.wall.as_secs_f64() * 1e6)
    }
}
