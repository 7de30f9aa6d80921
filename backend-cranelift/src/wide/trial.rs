//! Comparing wide code with Cranelift's, on kernels that take every form of instruction.

use tenfuse_ir::kernel::{Access, Axis, Buffer, Expr, Inst, Kernel, Reg, Store, StoreMode};
use tenfuse_ir::{
    Atom, BinaryOp, CompareOp, DType, Launch, ReduceOp, Result, Scalar, Size, Target, Tensor,
    UnaryOp,
};

/// The elements of each buffer.
const COUNT: usize = 256;
/// The value of a size argument, which leaves part of a vector over.
const LENGTH: i64 = 27;

/// Whether two targets give the same bits.
pub fn agree(targets: [&dyn Target; 2]) -> bool {
    let kernels = kernels();
    let [first, second] = targets.map(|target| run(target, &kernels).ok());
    first.is_some() && first == second
}

pub fn kernels() -> [Kernel; 4] {
    [operations(), rows(), columns(), lookups()]
}

/// An element of a buffer. Quarters of small integers have exact sums in any order, and a kernel
/// without sums also gets extreme values.
fn element(dtype: DType, at: usize, seed: usize, is_wild: bool) -> Scalar {
    let small = (at * at * seed % 251) as f64 - 101.0;
    match (is_wild, dtype.is_float()) {
        (true, true) if at % 4 == 1 => {
            Scalar::from_f64(dtype, [f64::NAN, f64::INFINITY, 3e9, -3e9, f64::NEG_INFINITY][at % 5])
        }
        (true, false) if at % 2 == 1 && dtype != DType::Bool => {
            Scalar::from_bits(dtype, ((at * seed) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        }
        (_, true) => Scalar::from_f64(dtype, small / 4.0),
        (_, false) => Scalar::from_f64(dtype, small),
    }
}

/// What the kernels leave in their buffers, with `None` for any NaN.
fn run(target: &dyn Target, kernels: &[Kernel]) -> Result<Vec<Option<u64>>> {
    let device = target.load(kernels)?;
    let (mut queue, mut left) = (device.queue()?, Vec::new());
    for (position, kernel) in kernels.iter().enumerate() {
        let contents = kernel.buffers.iter().zip(3..).map(|(&Buffer { dtype, .. }, seed)| {
            let values = (0..COUNT).map(|at| element(dtype, at, seed, position == 0));
            Ok(Tensor::from_scalars(dtype, &[COUNT], values)?.bytes().to_vec())
        });
        let mut buffers: Vec<Vec<u8>> = contents.collect::<Result<_>>()?;
        let addresses: Vec<_> = buffers.iter_mut().map(|it| it.as_mut_ptr() as u64).collect();
        // SAFETY: the kernels index under `COUNT` elements of each buffer.
        unsafe { queue.launch(Launch::new(position, &addresses, &[LENGTH][..kernel.params], 0)) }?;
        for (bytes, buffer) in buffers.into_iter().zip(&kernel.buffers) {
            let elements = Tensor::from_owner(buffer.dtype, &[COUNT], bytes)?;
            left.extend(elements.scalars().map(|x| (!x.to_f64().is_nan()).then(|| x.bits())));
        }
    }
    Ok(left)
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
        for op in [CompareOp::Ne, CompareOp::Lt] {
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
    for (from, to) in [
        (I8, U16),
        (I16, U8),
        (U8, F16),
        (U16, BF16),
        (F16, I32),
        (U32, F32),
        (BF16, Bool),
        (Bool, F32),
        (F32, U8),
        (F32, I8),
    ] {
        let loaded = d.load(from, i, None);
        let cast = d.push(to.computed(), Expr::Cast(loaded));
        d.store(to, i, cast);
    }
    let (byte, extent) = (d.load(U8, i, None), Size::from(COUNT));
    let index = d.push(I64, Expr::Cast(byte));
    let reg = d.push(I64, Expr::Check { index, extent: extent.clone(), when: None }).as_u32();
    let entry = d.load(I8, &Atom::Checked { reg, extent }.into(), None);
    d.store(I8, i, entry);
    for (dtype, [from, to]) in [(F32, [3, 1]), (F32, [5, 1]), (F32, [1, 2]), (I32, [1, 2])] {
        let apart = d.load(dtype, &(i * from), None);
        let negated = d.push(dtype, Expr::Unary(UnaryOp::Neg, apart));
        d.store(dtype, &(i * to), negated);
    }
    d.0
}

fn rows() -> Kernel {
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
    for dtype in [DType::U8, DType::I16] {
        let x = d.load(dtype, &index, Some(inside));
        d.store(dtype, &index, x);
    }
    d.0
}

/// Two rounds of a reduction whose lanes run across its rows, of a length that is an argument.
fn columns() -> Kernel {
    let length = Size::from(Atom::Param { index: 0, signed: false });
    let axes = [(length.clone(), false), (length.floor_div(9), true)];
    let mut d =
        Draft(Kernel::over(axes.map(|(extent, reduced)| Axis::new(extent, reduced)).into()));
    let index = d.0.position(1) * length + d.0.position(0);
    let x = d.load(DType::F32, &index, None);
    let most = d.push(DType::F32, Expr::Reduce(ReduceOp::Max, x));
    let below = d.push(DType::F32, Expr::Binary(BinaryOp::Sub, x, most));
    d.store(DType::F32, &index, below);
    d.0.params = 1;
    d.0
}

/// Calls of routines and of a check's report, and a value that is spread over the lanes.
fn lookups() -> Kernel {
    let mut d = Draft(Kernel::over(vec![Axis::new(2.into(), false), Axis::new(19.into(), false)]));
    let (row, column, extent) = (d.0.position(0), d.0.position(1), Size::from(5));
    let index = d.load(DType::I64, &row, None);
    let reg =
        d.push(DType::I64, Expr::Check { index, extent: extent.clone(), when: None }).as_u32();
    let x = d.load(DType::F32, &(Size::from(Atom::Checked { reg, extent }) * 19 + &column), None);
    let [sine, scale] = [x, d.load(DType::F32, &row, None)]
        .map(|x| d.push(DType::F32, Expr::Unary(UnaryOp::Sin, x)));
    let scaled = d.push(DType::F32, Expr::Binary(BinaryOp::Mul, sine, scale));
    d.store(DType::F32, &(row * 19 + column), scaled);
    d.0
}
