//! Seeded inputs, and comparing a target with the interpreter.

use tenfuse::{CompileOptions, DType, Graph, Module, Outputs, Scalar, Tensor};
pub use tenfuse_fuzz::Rng;
use tenfuse_ir::Bindings;

pub type Inputs = Vec<(String, Tensor)>;

/// Seeded tensors.
pub trait Draw {
    /// Floats are multiples of 1/16 in -2..2, which every float type holds exactly. Integers are in
    /// -4..4, or 0..8 if unsigned.
    fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Tensor;
    /// A tensor for each input of a graph, at these sizes.
    fn inputs(&mut self, graph: &Graph, sizes: &[(&str, i64)]) -> Inputs;
}

impl Draw for Rng {
    fn tensor(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let elements = (0..shape.iter().product()).map(|_| match dtype {
            DType::Bool => self.below(2) as f64,
            _ if dtype.is_float() => self.below(64) as f64 / 16.0 - 2.0,
            _ if dtype.is_signed() => self.below(8) as f64 - 4.0,
            _ => self.below(8) as f64,
        });
        Tensor::from_scalars(dtype, shape, elements.map(|x| Scalar::from_f64(dtype, x))).unwrap()
    }

    fn inputs(&mut self, graph: &Graph, sizes: &[(&str, i64)]) -> Inputs {
        let mut bindings = Bindings::default();
        sizes.iter().for_each(|&(name, value)| bindings.set(&name.into(), value));
        // Sizes that make a length negative are refused by the call, as they should be.
        let tensors = graph.input_ports().into_iter().map(|port| {
            let shape = port.ty.shape.iter().map(|size| bindings.count(size).unwrap_or(0));
            (port.name, self.tensor(port.ty.dtype, &shape.collect::<Vec<_>>()))
        });
        tensors.collect()
    }
}

/// The names of the targets under test.
pub fn targets() -> Vec<String> {
    let listed = std::env::var("TENFUSE_TEST_TARGETS").unwrap_or_else(|_| "cpu".into());
    listed.split(',').map(String::from).collect()
}

/// The seeds to try: these, unless the environment names others.
pub fn seeds(variable: &str, usual: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var(variable).unwrap_or_else(|_| usual.into());
    let (first, end) = seeds.split_once("..").expect("seeds are given as FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// A graph compiled for the interpreter, and for each target at some optimisation levels.
pub struct Subject {
    pub graph: Graph,
    oracle: Module,
    pub modules: Vec<(String, Module)>,
    /// Whether errors are relative to each element, and not to an output's largest.
    pub elementwise: bool,
}

impl Subject {
    pub fn new(graph: Graph, levels: &[u8]) -> Self {
        let compile = |target: &str, level: u8| {
            let options = CompileOptions::new().target(target).opt_level(level);
            let module = tenfuse::compile(&graph, &options);
            module.unwrap_or_else(|error| panic!("{target} -O{level}: {error}\n{graph}"))
        };
        let mut modules = Vec::new();
        for target in targets() {
            modules
                .extend(levels.iter().map(|&n| (format!("{target} -O{n}"), compile(&target, n))));
        }
        Self { oracle: compile("interp", 0), modules, graph, elementwise: false }
    }

    /// With the CPU in place of the interpreter, for sizes that the latter is too slow for.
    pub fn beside_the_cpu(graph: Graph) -> Self {
        let compile = |target: &str| {
            let module = tenfuse::compile(&graph, &CompileOptions::new().target(target));
            module.unwrap_or_else(|error| panic!("{target}: {error}"))
        };
        let others = targets().into_iter().filter(|target| target != "cpu");
        let modules = others.map(|target| (target.clone(), compile(&target))).collect();
        Self { oracle: compile("cpu"), modules, graph, elementwise: false }
    }

    /// The interpreter and the modules.
    pub fn everything(&self) -> impl Iterator<Item = (&str, &Module)> {
        let modules = self.modules.iter().map(|(name, module)| (name.as_str(), module));
        [("interp", &self.oracle)].into_iter().chain(modules)
    }

    /// Checks that every module gives the interpreter's outputs, or fails as it does.
    pub fn check(&self, inputs: &Inputs) -> tenfuse::Result<Outputs> {
        let expected = self.oracle.run(inputs);
        let coarsest =
            self.graph.nodes().map(|(_, node)| tolerance(node.ty.dtype)).fold(0.0, f64::max);
        for (name, module) in &self.modules {
            let difference = match (module.run(inputs), &expected) {
                (Ok(got), Ok(expected)) => expected.iter().find_map(|(output, want)| {
                    let found = if self.elementwise {
                        differ(got.get(output).unwrap(), want, |x| {
                            tolerance(want.dtype()) * x.abs() + 1e-37
                        })
                    } else {
                        let finite =
                            want.scalars().map(|x| x.to_f64().abs()).filter(|x| x.is_finite());
                        let allowed = coarsest * finite.fold(1.0, f64::max);
                        differ(got.get(output).unwrap(), want, |_| allowed)
                    }?;
                    Some(format!("output {output}: {found}"))
                }),
                (Err(got), Err(expected)) if got.kind() == expected.kind() => None,
                (got, expected) => Some(format!("{got:?}, not {expected:?}")),
            };
            if let Some(difference) = difference {
                panic!("{name}: {difference}\ninputs: {inputs:?}\n{}", self.graph);
            }
        }
        expected
    }
}

/// The error allowed in a graph that computes in a type.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-11,
        DType::F32 => 2e-5,
        DType::F16 => 8e-3,
        DType::BF16 => 6e-2,
        _ => 0.0,
    }
}

/// The first difference between two tensors. Integers, NaN and infinities must match exactly.
fn differ(got: &Tensor, want: &Tensor, allowed: impl Fn(f64) -> f64) -> Option<String> {
    if got.ty() != want.ty() {
        return Some(format!("it is {}, not {}", got.ty(), want.ty()));
    }
    got.scalars().zip(want.scalars()).enumerate().find_map(|(position, (got, want))| {
        let (a, b) = (got.to_f64(), want.to_f64());
        let near = want.dtype().is_float()
            && (b.is_finite() && (a - b).abs() <= allowed(b) || a.is_nan() && b.is_nan());
        (got != want && !near).then(|| format!("element {position} is {got}, not {want}"))
    })
}

/// Parses a graph from the lines after the version.
pub fn graph(text: &str) -> Graph {
    let parsed = tenfuse_ir::text::parse(&format!("tfir 1\n{text}"), "test.tfir", &mut |_| None);
    parsed.unwrap_or_else(|error| panic!("{error}"))
}

/// Checks a graph, unoptimised and optimised, on seeded inputs. Each entry of `calls` has a value
/// for each of `symbols`.
pub fn agrees<const N: usize>(text: &str, symbols: [&str; N], calls: &[[i64; N]]) {
    let subject = Subject::new(graph(text), &[0, 3]);
    for (values, seed) in calls.iter().zip(0..) {
        let sizes: Vec<_> = symbols.into_iter().zip(values.iter().copied()).collect();
        subject.check(&Rng(seed).inputs(&subject.graph, &sizes)).unwrap();
    }
}

/// A tensor of numbers that are cast to a type.
pub fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_scalars(dtype, shape, values.iter().map(|&x| Scalar::from_f64(dtype, x))).unwrap()
}
