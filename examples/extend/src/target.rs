//! A target of our own, which evaluates f32 kernels point by point and rounds only what it stores.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenfuse::extend::kernel::{Dependence, Expr, Kernel, Reg, StoreMode};
use tenfuse::extend::{
    Address, Atom, BinaryOp, Device, Fault, HostBuffer, Launch, Memory, Queue, Target, UnaryOp,
};
use tenfuse::{DType, Error, ErrorKind, Result, Size};

/// The target. It claims no contraction, so those reach it as reductions.
pub struct Wide;

// SAFETY: the device evaluates the kernels that `load` is given, and nothing is packed.
unsafe impl Target for Wide {
    fn name(&self) -> &str {
        "wide"
    }

    fn load(&self, kernels: &[Kernel]) -> Result<Box<dyn Device>> {
        for kernel in kernels {
            if let Some(buffer) = kernel.buffers.iter().find(|x| x.dtype != DType::F32) {
                return Err(lacks(buffer.dtype.name()));
            }
            if kernel.stores.iter().any(|store| store.mode != StoreMode::Unique) {
                return Err(lacks("scatter"));
            }
        }
        Ok(Box::new(Loaded(kernels.into())))
    }
}

fn lacks(what: impl std::fmt::Debug) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the wide target lacks {what:?}"))
}

/// The device, and each of its queues, since they do their work at once and have no state.
#[derive(Clone)]
struct Loaded(Arc<[Kernel]>);

// SAFETY: each allocation is a `HostBuffer`, and a launch makes the kernel's stores and no others.
unsafe impl Device for Loaded {
    fn name(&self) -> &str {
        "wide"
    }

    fn is_host(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(HostBuffer::zeroed(bytes)?))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self.clone()))
    }
}

impl Queue for Loaded {
    unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller promises that many bytes at `to`.
        unsafe { (to as *mut u8).copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller promises that many bytes at `from`.
        unsafe { to.as_mut_ptr().copy_from(from as *const u8, to.len()) };
        Ok(())
    }

    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()> {
        let kernel = &self.0[launch.kernel];
        let dependences = kernel.dependences();
        for first in points(kernel, launch, &[], false)? {
            let within = points(kernel, launch, &first, true)?;
            let mut row = Row { kernel, launch, within: &within, totals: HashMap::new() };
            for store in &kernel.stores {
                let axes = Dependence::of_index(&store.index, &dependences).axes;
                let once = axes & kernel.reduced_axes() == 0;
                for at in if once { std::slice::from_ref(&first) } else { &within } {
                    let (place, value) =
                        (row.place(store.buffer, &store.index, at)?, row.value(store.value, at)?);
                    // SAFETY: the caller promises every element that the kernel indexes.
                    unsafe { place.write_unaligned(value as f32) };
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<Option<Fault>> {
        Ok(None)
    }

    fn time(&mut self, work: &mut dyn FnMut(&mut dyn Queue) -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        work(self).map(|()| start.elapsed())
    }
}

fn evaluate(size: &Size, launch: Launch<'_>, at: &[i64]) -> Result<i64> {
    let value = size.evaluate(&|atom| match atom {
        Atom::Param { index, .. } => Some(launch.sizes[*index as usize]),
        Atom::Axis { index, .. } => Some(at[*index as usize]),
        _ => None,
    });
    value.ok_or_else(|| lacks(size))
}

/// `start`, followed by each position on the parallel axes, or on the reduced ones.
fn points(
    kernel: &Kernel,
    launch: Launch<'_>,
    start: &[i64],
    reduced: bool,
) -> Result<Vec<Vec<i64>>> {
    let mut axes = kernel.axes.iter().filter(|axis| axis.reduced == reduced);
    axes.try_fold(vec![start.to_vec()], |all, axis| {
        let extent = evaluate(&axis.extent, launch, &[])?;
        Ok(all.iter().flat_map(|at| (0..extent).map(|i| [&at[..], &[i]].concat())).collect())
    })
}

/// One point of the parallel axes, during a launch.
struct Row<'a> {
    kernel: &'a Kernel,
    launch: Launch<'a>,
    within: &'a [Vec<i64>],
    totals: HashMap<Reg, f64>,
}

impl Row<'_> {
    fn place(&self, buffer: usize, index: &Size, at: &[i64]) -> Result<*mut f32> {
        let index = evaluate(index, self.launch, at)?;
        Ok((self.launch.buffers[buffer] as *mut f32).wrapping_offset(index as isize))
    }

    fn value(&mut self, reg: Reg, at: &[i64]) -> Result<f64> {
        if let Some(&total) = self.totals.get(&reg) {
            return Ok(total);
        }
        Ok(match self.kernel.body[reg].expr {
            Expr::Const(value) => value.to_f64(),
            Expr::Load { buffer, ref index, when: None } => {
                // SAFETY: whoever launches a kernel promises every element that it indexes.
                unsafe { self.place(buffer, index, at)?.read_unaligned() }.into()
            }
            Expr::Unary(UnaryOp::Exp, x) => self.value(x, at)?.exp(),
            Expr::Binary(op, x, y) => binary(op, self.value(x, at)?, self.value(y, at)?)?,
            Expr::Reduce(op, x) => {
                let mut total = op.identity(DType::F64).to_f64();
                for at in self.within {
                    total = binary(op.binary(), total, self.value(x, at)?)?;
                }
                *self.totals.entry(reg).or_insert(total)
            }
            ref other => return Err(lacks(other)),
        })
    }
}

fn binary(op: BinaryOp, x: f64, y: f64) -> Result<f64> {
    Ok(match op {
        BinaryOp::Add => x + y,
        BinaryOp::Sub => x - y,
        BinaryOp::Mul => x * y,
        BinaryOp::Div => x / y,
        BinaryOp::Max if x.is_nan() || x > y => x,
        BinaryOp::Max => y,
        other => return Err(lacks(other)),
    })
}
