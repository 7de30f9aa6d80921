//! A terse way to write kernels, with the contents of their buffers.

use tenfuse_ir::kernel::{Access, Axis, Buffer, Expr, Inst, Kernel, Reg, Store, StoreMode};
use tenfuse_ir::{Atom, BinaryOp, DType, ReduceOp, Scalar, Size, UnaryOp};

/// A kernel and the arguments of one launch.
#[derive(Clone, Default)]
pub struct Case {
    pub kernel: Kernel,
    pub sizes: Vec<i64>,
    pub buffers: Vec<Vec<Scalar>>,
    /// Whether [`Case::size`] makes size arguments rather than constants.
    dynamic: bool,
}

/// Builds a case twice: with constant sizes, and with sizes as arguments.
pub fn both(build: impl Fn(&mut Case)) -> [Case; 2] {
    [false, true].map(|dynamic| {
        let mut case = Case { dynamic, ..Case::default() };
        build(&mut case);
        case
    })
}

/// Seeded values: floats in -2..2, and integers of any size.
pub fn noise(dtype: DType, count: usize, seed: u64) -> Vec<Scalar> {
    let value = |at: u64| {
        let mut x = (at + 1 + (seed << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        x = (x ^ x >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93);
        x ^= x >> 32;
        match dtype {
            DType::Bool => Scalar::from_bits(dtype, x & 1),
            _ if dtype.is_float() => Scalar::from_f64(dtype, (x % 4001) as f64 / 1000.0 - 2.0),
            _ => Scalar::from_bits(dtype, x),
        }
    };
    (0..count as u64).map(value).collect()
}

pub fn scalars(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<Scalar> {
    values.into_iter().map(|value| Scalar::from_f64(dtype, value)).collect()
}

impl Case {
    pub fn param(&mut self, value: i64) -> Size {
        self.sizes.push(value);
        self.kernel.params += 1;
        Atom::Param { index: self.sizes.len() as u32 - 1, signed: value < 0 }.into()
    }

    pub fn size(&mut self, value: usize) -> Size {
        if self.dynamic { self.param(value as i64) } else { value.into() }
    }

    /// Adds a parallel axis, and returns the position along it.
    pub fn axis(&mut self, extent: impl Into<Size>) -> Size {
        self.kernel.axes.push(Axis::new(extent.into(), false));
        self.kernel.position(self.kernel.axes.len() - 1)
    }

    pub fn reduced(&mut self, extent: impl Into<Size>) -> Size {
        self.kernel.axes.push(Axis::new(extent.into(), true));
        self.kernel.position(self.kernel.axes.len() - 1)
    }

    fn buffer(&mut self, dtype: DType, access: Access, values: Vec<Scalar>) -> usize {
        self.kernel.buffers.push(Buffer::new(dtype, access));
        self.buffers.push(values);
        self.buffers.len() - 1
    }

    pub fn given(&mut self, dtype: DType, values: Vec<Scalar>) -> usize {
        self.buffer(dtype, Access::Read, values)
    }

    pub fn input(&mut self, dtype: DType, count: usize) -> usize {
        self.given(dtype, noise(dtype, count, self.buffers.len() as u64))
    }

    pub fn inst(&mut self, dtype: DType, expr: Expr) -> Reg {
        self.kernel.body.push(Inst::new(dtype, expr))
    }

    pub fn load(&mut self, buffer: usize, index: impl Into<Size>, when: Option<Reg>) -> Reg {
        let dtype = self.kernel.buffers[buffer].dtype.computed();
        self.inst(dtype, Expr::Load { buffer, index: index.into(), when })
    }

    /// Loads from a new buffer of `count` seeded elements.
    pub fn read(&mut self, dtype: DType, count: usize, index: impl Into<Size>) -> Reg {
        let buffer = self.input(dtype, count);
        self.load(buffer, index, None)
    }

    pub fn float(&mut self, value: f64) -> Reg {
        self.inst(DType::F32, Expr::Const(Scalar::from_f64(DType::F32, value)))
    }

    pub fn within(&mut self, index: impl Into<Size>, extent: impl Into<Size>) -> Reg {
        self.inst(DType::Bool, Expr::Within { index: index.into(), extent: extent.into() })
    }

    /// Checks an index from data, and returns its position.
    pub fn check(&mut self, index: Reg, extent: &Size, when: Option<Reg>) -> Size {
        let reg = self.inst(DType::I64, Expr::Check { index, extent: extent.clone(), when });
        Atom::Checked { reg: reg.as_u32(), extent: extent.clone() }.into()
    }

    pub fn dtype(&self, reg: Reg) -> DType {
        self.kernel.body[reg].dtype
    }

    pub fn unary(&mut self, op: UnaryOp, a: Reg) -> Reg {
        self.inst(self.dtype(a), Expr::Unary(op, a))
    }

    pub fn binary(&mut self, op: BinaryOp, a: Reg, b: Reg) -> Reg {
        self.inst(self.dtype(a), Expr::Binary(op, a, b))
    }

    pub fn select(&mut self, condition: Reg, a: Reg, b: Reg) -> Reg {
        self.inst(self.dtype(a), Expr::Select(condition, a, b))
    }

    pub fn reduce(&mut self, op: ReduceOp, a: Reg) -> Reg {
        self.inst(self.dtype(a), Expr::Reduce(op, a))
    }

    /// Stores to a new buffer of `count` elements, which start out seeded.
    pub fn store(&mut self, dtype: DType, count: usize, index: Size, value: Reg, mode: StoreMode) {
        let buffer = self.buffer(dtype, Access::Write, noise(dtype, count, 99));
        self.kernel.stores.push(Store::new(buffer, index, value, mode));
    }

    pub fn write(&mut self, count: usize, index: impl Into<Size>, value: Reg) {
        self.store(self.dtype(value), count, index.into(), value, StoreMode::Unique);
    }
}
