//! Comparing wide code with Cranelift's, on kernels that take every form of instruction.

use tenfuse_ir::kernel::{Access, Axis, Buffer, Expr, Inst, Kernel, Reg, Store, StoreMode};
use tenfuse_ir::{
    BinaryOp, CompareOp, DType, Launch, ReduceOp, Result, Scalar, Size, Target, Tensor, UnaryOp,
};

/// The elements of each buffer.
const COUNT: usize = 128;

/// Whether two targets give the same bits.
pub fn agree(targets: [&dyn Target; 2]) -> bool {
    let kernels = kernels();
    let [first, second] = targets.map(|target| run(target, &kernels).ok());
    first.is_some() && first == second
}

pub fn kernels() -> [Kernel; 2] {
    [operations(), reductions()]
}

fn run(target: &dyn Target, kernels: &[Kernel]) -> Result<Vec<Vec<u8>>> {
    let device = target.load(kernels)?;
    let (mut queue, mut written) = (device.queue()?, Vec::new());
    for (position, kernel) in kernels.iter().enumerate() {
        // Quarters of small integers, whose sums are exact in any order.
        let contents = kernel.buffers.iter().zip(3..).map(|(&Buffer { dtype, .. }, seed)| {
            let step = if dtype.is_float() { 0.25 } else { 1.0 };
            let values = (0..COUNT).map(|at| (at * at * seed % 251) as f64 - 100.5);
            let values = values.map(|value| Scalar::from_f64(dtype, value.floor() * step));
            Ok(Tensor::from_scalars(dtype, &[COUNT], values)?.bytes().to_vec())
        });
        let mut buffers: Vec<Vec<u8>> = contents.collect::<Result<_>>()?;
        let addresses: Vec<_> = buffers.iter_mut().map(|it| it.as_mut_ptr() as u64).collect();
        // SAFETY: the kernels index under `COUNT` elements of each buffer.
        unsafe { queue.launch(Launch::new(position, &addresses, &[], 0)) }?;
        written.extend(buffers);
    }
    Ok(written)
}

struct Draft(Kernel);

impl Draft {
    fn push(&mut self, dtype: DType, expr: Expr) -> Reg {
        self.0.body.push(Inst::new(dtype, expr))
    }

    fn load(&mut self, dtype: DType, index: &Size, when: Option<Reg>) -> Reg {
        self.0.buffers.push(Buffer::new(dtype, Access::Read));
        let buffer = self.0.buffers.len() - 1;
        self.push(dtype.computed(), Expr::Load { buffer, index: index.clone(), when })
    }

    fn store(&mut self, dtype: DType, index: &Size, value: Reg) {
        self.0.buffers.push(Buffer::new(dtype, Access::Write));
        let buffer = self.0.buffers.len() - 1;
        self.0.stores.push(Store::new(buffer, index.clone(), value, StoreMode::Unique));
    }
}

fn operations() -> Kernel {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32};
    let mut d = Draft(Kernel::over(vec![Axis::new(32.into(), false)]));
    let i = &d.0.position(0);
    for dtype in [F32, F64, I32, I64, U32] {
        let [a, b] = [i, &(i + 7)].map(|index| d.load(dtype, index, None));
        let (mut results, is_float) = (Vec::new(), dtype.is_float());
        for &op in BinaryOp::ALL.iter().filter(|op| op.accepts(dtype)) {
            let by_lanes = op == BinaryOp::Div && !is_float || op == BinaryOp::Mul && dtype == I64;
            if !by_lanes && !matches!(op, BinaryOp::Pow | BinaryOp::Rem) {
                results.push(d.push(dtype, Expr::Binary(op, a, b)));
            }
        }
        let size = d.push(dtype, Expr::Unary(UnaryOp::Abs, a));
        for op in [UnaryOp::Sqrt, UnaryOp::Floor, UnaryOp::Log].into_iter().filter(|_| is_float) {
            let is_inline = op != UnaryOp::Log || dtype == F32;
            results.extend(is_inline.then(|| d.push(dtype, Expr::Unary(op, size))));
        }
        for op in [CompareOp::Eq, CompareOp::Lt] {
            let holds = d.push(Bool, Expr::Compare(op, a, b));
            results.push(d.push(dtype, Expr::Select(holds, size, b)));
        }
        results.into_iter().for_each(|result| d.store(dtype, i, result));
        let others: &[DType] = if is_float { &[F32, F64] } else { &[I32, I64] };
        for &to in others.iter().filter(|&&to| to != dtype) {
            let cast = d.push(to, Expr::Cast(a));
            d.store(to, i, cast);
        }
    }
    for (from, to) in [(I8, U16), (I16, U8), (U8, F16), (U16, BF16), (F16, I32), (U32, F32)] {
        let loaded = d.load(from, i, None);
        let cast = d.push(to.computed(), Expr::Cast(loaded));
        d.store(to, i, cast);
    }
    for (dtype, [from, to]) in [(F32, [3, 1]), (F32, [1, 2]), (I32, [1, 2])] {
        let apart = d.load(dtype, &(i * from), None);
        let negated = d.push(dtype, Expr::Unary(UnaryOp::Neg, apart));
        d.store(dtype, &(i * to), negated);
    }
    d.0
}

fn reductions() -> Kernel {
    let mut d = Draft(Kernel::over(vec![Axis::new(2.into(), false), Axis::new(27.into(), true)]));
    let (row, column) = (d.0.position(0), d.0.position(1));
    let index = &row * 27 + &column;
    let inside = d.push(DType::Bool, Expr::Within { index: &column - 2, extent: 22.into() });
    for dtype in [DType::F32, DType::F64, DType::I64] {
        let (x, scale) = (d.load(dtype, &index, Some(inside)), d.load(dtype, &row, None));
        let op = if dtype.is_float() { BinaryOp::Mul } else { BinaryOp::Sub };
        let term = d.push(dtype, Expr::Binary(op, x, scale));
        let sum = d.push(dtype, Expr::Reduce(ReduceOp::Sum, term));
        d.store(dtype, &row, sum);
        d.store(dtype, &index, x);
    }
    d.0
}
