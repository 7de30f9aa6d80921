//! Seeded kernels of arbitrary structure. Their floats are small integers, so results are exact.

use tenfuse_ir::kernel::{Expr, Reg};
use tenfuse_ir::{BinaryOp, CompareOp, DType, ReduceOp, Size};

use crate::build::{Case, both, noise, scalars};
use crate::harness::check;

const TYPES: [DType; 6] = [DType::F32, DType::F32, DType::F32, DType::I16, DType::I64, DType::F64];

struct Generator<'a> {
    case: &'a mut Case,
    draws: std::vec::IntoIter<tenfuse_ir::Scalar>,
    extents: Vec<usize>,
    values: Vec<Reg>,
}

impl Generator<'_> {
    fn below(&mut self, limit: usize) -> usize {
        self.draws.next().unwrap().bits() as usize % limit
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// A dense layout over `axes`, sometimes reordered. Returns the index and the element count.
    fn layout(&mut self, mut axes: Vec<usize>) -> (Size, usize) {
        if axes.len() > 1 && self.below(2) == 0 {
            let at = self.below(axes.len() - 1);
            axes.swap(at, at + 1);
        }
        let kernel = &self.case.kernel;
        let step = |index: Size, &a: &usize| index * &kernel.axes[a].extent + kernel.position(a);
        (axes.iter().fold(Size::ZERO, step), axes.iter().map(|&axis| self.extents[axis]).product())
    }

    fn load(&mut self) -> Reg {
        let axes = (0..self.extents.len()).filter(|_| self.below(5) > 0).collect();
        let ((mut index, count), dtype) = (self.layout(axes), self.pick(&TYPES));
        let small = noise(DType::U8, count, self.below(99) as u64).into_iter();
        let buffer = self.case.given(dtype, scalars(dtype, small.map(|x| x.to_f64() % 7.0 - 3.0)));
        let mut when = None;
        match self.below(8) {
            0 => {
                index = index - 2;
                when = Some(self.case.within(&index, count));
            }
            1 => index = index.floor_div(self.pick(&[2, 4, 6])),
            2 if count > 0 => {
                let value = self.earlier(DType::I64);
                index = self.case.check(value, &count.into(), None);
            }
            _ => {}
        }
        self.case.load(buffer, index, when)
    }

    /// One of the latest values, as `dtype`.
    fn earlier(&mut self, dtype: DType) -> Reg {
        if self.values.is_empty() {
            let position = Expr::Index(self.case.kernel.position(0).modulo(5));
            self.values.push(self.case.inst(DType::I64, position));
        }
        let back = self.below(self.values.len().min(4));
        let value = self.values[self.values.len() - 1 - back];
        let same = self.case.dtype(value) == dtype;
        if same { value } else { self.case.inst(dtype, Expr::Cast(value)) }
    }

    fn step(&mut self, reduces: bool) -> Reg {
        let dtype = self.pick(&TYPES);
        let (a, b) = (self.earlier(dtype), self.earlier(dtype));
        match self.below(7) {
            0 => self.load(),
            1 | 2 if reduces => {
                let op = self.pick(&[ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min]);
                let bounded = self.wrapped(a);
                let total = self.case.reduce(op, bounded);
                self.wrapped(total)
            }
            3 => {
                let less = self.case.inst(DType::Bool, Expr::Compare(CompareOp::Lt, a, b));
                let other = self.earlier(dtype);
                self.case.select(less, other, b)
            }
            4 => self.wrapped(a),
            _ => {
                let op = self.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Max]);
                self.case.binary(op, a, b)
            }
        }
    }

    /// The remainder by 11, which on floats is the one exact routine.
    fn wrapped(&mut self, value: Reg) -> Reg {
        let dtype = self.case.dtype(value);
        let modulus = self.case.inst(dtype, Expr::Const(scalars(dtype, [11.0])[0]));
        self.case.binary(BinaryOp::Rem, value, modulus)
    }

    fn kernel(&mut self) {
        let (parallel, reduced) = (1 + self.below(2), self.below(3));
        for axis in 0..parallel + reduced {
            let room = 1500 / self.extents.iter().product::<usize>();
            let extent = self.pick(&[1, 2, 3, 4, 7, 16, 21, 70, 290, 530]);
            let extent = if extent > room { room.clamp(2, 5) } else { extent };
            let size = if self.below(3) == 0 { extent.into() } else { self.case.size(extent) };
            self.extents.push(extent);
            _ = if axis < parallel { self.case.axis(size) } else { self.case.reduced(size) };
        }
        for at in 0..9 {
            let value = if at < 2 { self.load() } else { self.step(reduced > 0) };
            self.values.push(value);
        }
        for _ in 0..=self.below(2) {
            let dtype = self.pick(&TYPES);
            let (value, kernel) = (self.earlier(dtype), &self.case.kernel);
            let in_row = kernel.dependences()[value].axes & kernel.reduced_axes() != 0;
            let rank = if in_row || self.below(2) == 0 { parallel + reduced } else { parallel };
            let (index, count) = self.layout((0..rank).collect());
            self.case.write(count, index, value);
        }
    }
}

#[test]
fn random_kernels() {
    for seed in 0..120 {
        let cases = both(|case| {
            let draws = noise(DType::U32, 400, seed).into_iter();
            Generator { case, draws, extents: Vec::new(), values: Vec::new() }.kernel();
        });
        check(cases, 0.0);
    }
}
