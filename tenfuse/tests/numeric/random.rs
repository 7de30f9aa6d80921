//! Seeded random graphs, which reach the corners of fusion and index arithmetic that nobody would
//! think to write down. `TENFUSE_TEST_SEEDS=FIRST..END` runs others than the usual ones.

use tenfuse::{DType, Graph, Result, Size, TensorType};
use tenfuse_ir::graph::{Control, ConvSpec, Lookup, Span, WindowSpec};
use tenfuse_ir::{BinaryOp, Builder, CompareOp, Composite, Op, Real, ReduceOp, UnaryOp, Value};

use crate::harness::{Rng, Subject};

/// A value is dropped if it has more elements than this when each symbol is at its largest.
const MOST_ELEMENTS: i64 = 20_000;
const LARGEST_SYMBOL: i64 = 9;

#[derive(Clone, Copy)]
struct Made {
    value: Value,
    /// Whether every target computes the same bits, so that a step function of it is safe.
    exact: bool,
}

struct Generator {
    b: Builder,
    rng: Rng,
    float: DType,
    /// Whether floats may be cast to integers and back, which has no derivative.
    quantises: bool,
    pool: Vec<Made>,
}

impl Generator {
    fn size(&mut self) -> Size {
        match self.rng.below(8) {
            0 | 1 => "n".into(),
            2 => "m".into(),
            _ => self.rng.pick(&[1, 2, 3, 4, 6, 8, 12, 17]).into(),
        }
    }

    fn shape(&self, x: Made) -> Vec<Size> {
        self.b.shape(x.value).to_vec()
    }

    /// A new constant if the shape allows and chance will have it, and otherwise a new input.
    fn fresh(&mut self, dtype: DType, shape: &[Size]) -> Result<Value> {
        let ty = TensorType::new(dtype, shape);
        match ty.static_shape().filter(|_| !self.rng.chance(3)) {
            Some(shape) => self.b.add(Op::Constant(self.rng.tensor(dtype, &shape)), &[]),
            None => self.b.input(&format!("x{}", self.b.inputs().len()), ty, None),
        }
    }

    /// Something that broadcasts to the shape of `x`: an earlier value if there is one.
    fn partner(&mut self, x: Made) -> Result<Made> {
        let shape = self.shape(x);
        let fits = |other: &&Made| {
            let own = self.b.shape(other.value);
            own.len() <= shape.len()
                && own.iter().rev().zip(shape.iter().rev()).all(|(a, b)| a == b || *a == 1)
        };
        let earlier: Vec<Made> = self.pool.iter().filter(fits).copied().collect();
        if !earlier.is_empty() && !self.rng.chance(3) {
            return Ok(self.rng.pick(&earlier));
        }
        let thinned = shape.iter().map(|size| match self.rng.below(6) {
            0 | 1 => Size::ONE,
            2 if *size == Size::symbol("n") => "n_or_1".into(),
            _ => size.clone(),
        });
        let thinned: Vec<Size> = thinned.collect();
        let value = self.fresh(self.float, &thinned)?;
        Ok(Made { value: self.b.broadcast_to(value, &shape)?, exact: true })
    }

    fn axes(&mut self, rank: usize) -> Vec<usize> {
        let forced = self.rng.below(rank);
        (0..rank).filter(|&axis| axis == forced || self.rng.chance(3)).collect()
    }

    fn elementwise(&mut self, x: Made) -> Result<Made> {
        let y = self.partner(x)?;
        let (b, both) = (&mut self.b, x.exact && y.exact);
        let (value, exact) = match self.rng.below(9) {
            0 => (b.unary(self.rng.pick(&[UnaryOp::Neg, UnaryOp::Abs]), x.value)?, x.exact),
            1 => {
                let op = self.rng.pick(&[UnaryOp::Tanh, UnaryOp::Erf, UnaryOp::Sigmoid]);
                (b.unary(op, x.value)?, false)
            }
            2 => (
                b.composite(self.rng.pick(&[Composite::Relu, Composite::Gelu]), &[x.value])?,
                false,
            ),
            3 => {
                (b.binary(self.rng.pick(&[BinaryOp::Max, BinaryOp::Min]), x.value, y.value)?, both)
            }
            4 if both => {
                let chosen = b.compare(self.rng.pick(CompareOp::ALL), x.value, y.value)?;
                let negated = b.unary(UnaryOp::Neg, x.value)?;
                (b.select(chosen, y.value, negated)?, true)
            }
            5 if x.exact && self.quantises => {
                let through = self.rng.pick(&[DType::I8, DType::I32, DType::I64, DType::Bool]);
                let narrowed = b.cast(x.value, through)?;
                (b.cast(narrowed, self.float)?, true)
            }
            6 => {
                let bounded = b.unary(UnaryOp::Tanh, y.value)?;
                (b.binary(BinaryOp::Mul, x.value, bounded)?, false)
            }
            _ => {
                (b.binary(self.rng.pick(&[BinaryOp::Add, BinaryOp::Sub]), y.value, x.value)?, false)
            }
        };
        Ok(Made { value, exact })
    }

    fn view(&mut self, x: Made, axis: usize) -> Result<Value> {
        let mut shape = self.shape(x);
        let (size, b, rng) = (shape[axis].clone(), &mut self.b, &mut self.rng);
        match rng.below(9) {
            0 | 1 => {
                let mut order: Vec<usize> = (0..shape.len()).collect();
                (1..order.len()).for_each(|i| order.swap(i, rng.below(i + 1)));
                b.permute(x.value, &order)
            }
            2 if axis > 0 => {
                shape[axis - 1] = shape.remove(axis) * &shape[axis - 1];
                b.reshape(x.value, &shape)
            }
            2..=4 => {
                let factors = [2.into(), 3.into(), 4.into(), "n".into(), "m".into(), Size::ONE];
                let splits = factors.iter().filter_map(|f| Some([size.exact_div(f)?, f.clone()]));
                let mut split = rng.pick(&splits.collect::<Vec<_>>());
                split.rotate_left(rng.below(2));
                shape.splice(axis..=axis, split);
                b.reshape(x.value, &shape)
            }
            5 => {
                shape.insert(axis, Size::ONE);
                let wider = b.reshape(x.value, &shape)?;
                shape[axis] = rng.pick(&[2.into(), 3.into(), "m".into()]);
                b.broadcast_to(wider, &shape)
            }
            6 => {
                let span = match rng.below(4) {
                    0 => Span::new(&size - 1, size).step_by(-1),
                    1 => Span::new(Size::ZERO, size.ceil_div(2)).step_by(2),
                    2 => Span::new(0, size.minimum(3)),
                    _ => Span::new(1, (size - 1).maximum(0)),
                };
                b.slice(x.value, axis, span)
            }
            choice => {
                let mut padding = vec![(Size::ZERO, Size::ZERO); shape.len()];
                padding[axis] = ((1 + rng.below(2)).into(), (1 + rng.below(2)).into());
                let fill = b.number(x.value, 0.5);
                let padded = b.add(Op::Pad(padding), &[x.value, fill])?;
                let window = WindowSpec::new(axis, 2.into(), 1 + rng.below(2), 1);
                if choice == 7 { Ok(padded) } else { b.add(Op::Window(window), &[padded]) }
            }
        }
    }

    fn rearrangement(&mut self, x: Made, axis: usize) -> Result<Made> {
        let mut shape = self.shape(x);
        let (value, exact) = match self.rng.below(5) {
            0 => {
                let y = self.partner(x)?;
                let other = self.b.broadcast_to(y.value, &shape)?;
                (self.b.concat(&[other, x.value], axis)?, y.exact)
            }
            1 => {
                shape[axis] = self.size();
                let other = self.fresh(self.float, &shape)?;
                (self.b.concat(&[x.value, other, x.value], axis)?, true)
            }
            2 => {
                let picks = [self.size()];
                let indices = self.indices(&picks, &shape[axis])?;
                (self.b.take(x.value, indices, axis)?, true)
            }
            choice => {
                let lookup =
                    |other| if other == axis { Lookup::Indexed } else { Lookup::Along(other) };
                let lookups = (0..shape.len()).map(lookup).collect();
                let indices = self.indices(&shape, &shape[axis])?;
                if choice == 3 {
                    (self.b.add(Op::Gather(lookups), &[x.value, indices])?, true)
                } else {
                    let updates = self.fresh(self.float, &shape)?;
                    let scatter =
                        Op::Scatter(lookups, Some(self.rng.pick(&[ReduceOp::Sum, ReduceOp::Max])));
                    (self.b.add(scatter, &[x.value, updates, indices])?, false)
                }
            }
        };
        Ok(Made { value, exact: exact && x.exact })
    }

    /// Indices of either sign that are in range for an axis.
    fn indices(&mut self, shape: &[Size], extent: &Size) -> Result<Value> {
        let raw = self.fresh(DType::I64, shape)?;
        let extent = self.b.size_value(extent, DType::I64)?;
        self.b.binary(BinaryOp::Rem, raw, extent)
    }

    fn reduction(&mut self, x: Made) -> Result<Value> {
        let axes = self.axes(self.shape(x).len());
        let (b, epsilon) = (&mut self.b, Real(0.25));
        match self.rng.below(8) {
            0 => b.composite(Composite::Softmax(axes), &[x.value]),
            1 => b.composite(Composite::Standardize(axes, epsilon), &[x.value]),
            2 => b.composite(Composite::RmsNormalize(axes, epsilon), &[x.value]),
            3 => b.composite(Composite::L2Normalize(axes, epsilon), &[x.value]),
            4 => b.add(Op::Scan(ReduceOp::Max, axes[0]), &[x.value]),
            5 => {
                // The maximum of nothing is infinite, and would make later sums depend on order.
                let largest = b.reduce(ReduceOp::Max, x.value, &axes)?;
                b.binary_with(BinaryOp::Max, largest, -2.0)
            }
            _ => {
                let sum = b.reduce(ReduceOp::Sum, x.value, &axes)?;
                b.binary_with(BinaryOp::Mul, sum, 0.125)
            }
        }
    }

    fn contraction(&mut self, x: Made) -> Result<Value> {
        let mut shape = self.shape(x);
        let (rank, width) = (shape.len(), self.size());
        let result = match (self.rng.below(4), shape.get(1).and_then(Size::as_usize)) {
            (0 | 1, Some(channels @ 1..)) if (3..=5).contains(&rank) => {
                let groups = self.rng.pick(&[1, 1, channels]);
                let outputs = groups * self.rng.pick(&[1, 1, 3, 8]);
                let window = self.rng.pick(&[1, 2, 3]);
                let filter = [outputs, channels / groups].into_iter().chain(vec![window; rank - 2]);
                let weights =
                    self.fresh(self.float, &filter.map(Size::from).collect::<Vec<_>>())?;
                let spec = ConvSpec::new(
                    vec![((window / 2).into(), self.rng.below(2).into()); rank - 2],
                    vec![self.rng.pick(&[1, 1, 2]); rank - 2],
                    vec![1; rank - 2],
                    groups,
                );
                self.b.add(Op::Conv(spec), &[x.value, weights])?
            }
            (2, _) if rank >= 2 => {
                shape[rank - 2] = width;
                let key = self.fresh(self.float, &shape)?;
                let transposed = self.b.transpose(key)?;
                let scores = self.b.matmul(x.value, transposed)?;
                let scores = self.b.binary_with(BinaryOp::Mul, scores, 0.125)?;
                let mask = self.partner(Made { value: scores, exact: false })?;
                let scores = self.b.binary(BinaryOp::Add, scores, mask.value)?;
                let weights = self.b.composite(Composite::Softmax(vec![rank - 1]), &[scores])?;
                return self.b.matmul(weights, key);
            }
            _ => {
                let batch = if rank > 2 && self.rng.chance(3) { &shape[..rank - 2] } else { &[] };
                let right =
                    self.fresh(self.float, &[batch, &[shape[rank - 1].clone(), width]].concat())?;
                self.b.matmul(x.value, right)?
            }
        };
        self.b.binary_with(BinaryOp::Mul, result, 0.125)
    }

    /// Cuts an axis to a length that depends on data, or doubles it in one branch of an if.
    fn barrier(&mut self, x: Made, axis: usize) -> Result<Value> {
        let raw = self.fresh(DType::I64, &[])?;
        let (mut ty, b) = (self.b[x.value].ty.clone(), &mut self.b);
        if self.rng.chance(2) {
            let (wanted, limit) =
                (b.unary(UnaryOp::Abs, raw)?, b.size_value(&ty.shape[axis], DType::I64)?);
            let len = b.binary(BinaryOp::Min, wanted, limit)?;
            let len = b.measure(len)?.remove(0);
            return b.slice(x.value, axis, Span::new(0, len));
        }
        let [twice, once] = [2, 1].map(|copies| {
            let (mut f, name) = (Builder::inheriting(b.symbols()), b.fresh_symbol());
            let input = f.input("x", ty.clone(), None).unwrap();
            let joined = f.concat(&vec![input; copies], axis).unwrap();
            f.output("y", joined).unwrap();
            b.define(&name, f.finish().unwrap()).map(|()| name).unwrap()
        });
        ty.shape[axis] = Size::symbol(&b.fresh_symbol());
        let condition = b.cast(raw, DType::Bool)?;
        Ok(b.control(Control::If(twice, once), &[condition, x.value], vec![ty])?[0])
    }

    fn step(&mut self) -> Result<Made> {
        let recent =
            self.pool.len().saturating_sub(if self.rng.chance(4) { usize::MAX } else { 1 });
        let x = self.rng.pick(&self.pool[recent..]);
        let axis = self.rng.below(self.shape(x).len());
        Ok(match self.rng.below(25) / 2 {
            12 => Made { value: self.barrier(x, axis)?, ..x },
            0..=3 => self.elementwise(x)?,
            4..=6 => Made { value: self.view(x, axis)?, ..x },
            7 => self.rearrangement(x, axis)?,
            8 | 9 => Made { value: self.reduction(x)?, exact: false },
            _ => Made { value: self.contraction(x)?, exact: false },
        })
    }
}

fn generate(seed: u64) -> Graph {
    let mut rng = Rng(seed);
    let float = rng.pick(&[DType::F32, DType::F32, DType::F32, DType::F32, DType::F64, DType::F16]);
    grow(Generator { b: Builder::new(), rng, float, quantises: true, pool: Vec::new() })
}

/// A graph in this float type whose output `y0` can be differentiated.
pub fn differentiable(seed: u64, float: DType) -> Graph {
    grow(Generator { b: Builder::new(), rng: Rng(seed), float, quantises: false, pool: Vec::new() })
}

/// The seeds to try: these, unless the environment names others.
pub fn seeds(variable: &str, usual: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var(variable).unwrap_or_else(|_| usual.into());
    let (first, end) = seeds.split_once("..").expect("seeds are given as FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn grow(mut g: Generator) -> Graph {
    g.b.input("sizes", TensorType::new(DType::U8, ["n", "m", "n_or_1"]), None).unwrap();
    let shape: Vec<Size> = (0..=g.rng.below(4)).map(|_| g.size()).collect();
    let value = g.b.input("x", TensorType::new(g.float, shape), None).unwrap();
    g.pool.push(Made { value, exact: true });
    for _ in 0..3 + g.rng.below(12) {
        // A step that does not apply, such as a window longer than its axis, is skipped.
        let Ok(made) = g.step() else { continue };
        let ty = &g.b[made.value].ty;
        let count = ty.count().evaluate(&|_| Some(LARGEST_SYMBOL));
        if ty.rank() <= 6 && count.is_some_and(|count| count <= MOST_ELEMENTS) {
            g.pool.push(made);
        }
    }
    for (position, made) in g.pool.iter().rev().enumerate() {
        if position == 0 || g.rng.chance(6) {
            g.b.output(&format!("y{position}"), made.value).unwrap();
        }
    }
    g.b.finish().unwrap()
}

#[test]
fn random_graphs_match_the_interpreter() {
    let (mut calls, mut accepted) = (0, 0);
    for seed in seeds("TENFUSE_TEST_SEEDS", "0..200") {
        let checked = std::panic::catch_unwind(|| {
            let subject = Subject::new(generate(seed), if seed % 4 == 0 { &[0, 3] } else { &[3] });
            let mut rng = Rng(seed);
            let sizes = [
                (LARGEST_SYMBOL, 5, false),
                (1, 4, false),
                (4, 1, true),
                (0, 2, true),
                (3, 0, false),
            ];
            let ran = sizes.map(|(n, m, stretch)| {
                let sizes = [("n", n), ("m", m), ("n_or_1", if stretch { 1 } else { n })];
                subject.check(&rng.inputs(&subject.graph, &sizes)).is_ok()
            });
            (ran.len(), ran.iter().filter(|&&ran| ran).count())
        });
        let (tried, ran) = checked.unwrap_or_else(|_| panic!("seed {seed} failed"));
        (calls, accepted) = (calls + tried, accepted + ran);
    }
    assert!(accepted * 2 > calls, "the guards refused all but {accepted} of {calls} calls");
}
