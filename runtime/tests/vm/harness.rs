//! Loading a graph into a machine, and comparing its calls with the interpreter.

use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_ir::program::Program;
use tenfuse_ir::{DType, Graph, Result, RunOptions, Scalar, Target, Tensor, interp, text};
use tenfuse_passes::{Pipeline, lower, update_in_place};
use tenfuse_runtime::{Carried, Machine, Request, Trace};

use crate::device::{Place, SharedLog, Watched};
use crate::rng::Rng;

/// A graph and its program, which may be changed before it is loaded.
pub struct Compiled {
    pub graph: Graph,
    pub program: Program,
    pub constants: Vec<Tensor>,
}

impl Compiled {
    /// Takes the lines of a graph after the version. It must have no weights to pack.
    pub fn new(lines: &str) -> Self {
        let graph = text::parse(&format!("tfir 1\n{lines}"), "test.tfir", &mut |_| None);
        let graph = graph.unwrap_or_else(|error| panic!("{error}"));
        let target = CpuTarget::new(Some(1)).unwrap();
        let mut pipeline = Pipeline::new(Pipeline::HIGHEST_LEVEL, &[]).unwrap();
        let simplified = pipeline.simplify(&graph).unwrap();
        let legal = pipeline.legalize(&simplified, &target).unwrap();
        let lowered = lower(&pipeline.fuse(&legal), &target);
        let constants = lowered.constants.iter().map(|constant| {
            assert!(constant.packing.is_none());
            constant.parts.joined().unwrap().cast(constant.dtype).unwrap()
        });
        Self { graph, constants: constants.collect(), program: lowered.program }
    }

    /// Lets an output overwrite an input.
    pub fn updating(mut self, output: &str, input: &str) -> Self {
        update_in_place(&mut self.program, &[(output.into(), input.into())]);
        assert!(!self.program.main().updates.is_empty());
        self
    }

    pub fn try_load(&self, place: Place, threads: usize) -> Result<Subject> {
        let (cpu, log) = (CpuTarget::new(Some(threads))?, SharedLog::default());
        let device = Watched { cpu: cpu.load(&self.program.kernels)?, place, log: log.clone() };
        // SAFETY: the program is what lowering made. A test that damages it expects a refusal.
        let machine =
            unsafe { Machine::new(self.program.clone(), Box::new(device), &self.constants) }?;
        Ok(Subject { graph: self.graph.clone(), machine, log })
    }

    pub fn load(&self, place: Place) -> Subject {
        self.try_load(place, 1).unwrap()
    }
}

pub struct Subject {
    pub graph: Graph,
    pub machine: Machine,
    pub log: SharedLog,
}

impl Subject {
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_with(inputs, &RunOptions::new(), None)
    }

    pub fn run_with(
        &self,
        inputs: &[Tensor],
        options: &RunOptions,
        trace: Option<&mut Trace<'_>>,
    ) -> Result<Vec<Tensor>> {
        let inputs: Vec<_> = inputs.iter().map(Some).collect();
        let outputs =
            self.machine.run(Request { inputs: &inputs, options, carried: None, trace })?;
        Ok(outputs.into_iter().map(Option::unwrap).collect())
    }

    pub fn carry(
        &self,
        carried: &mut Carried,
        inputs: &[Option<&Tensor>],
    ) -> Result<Vec<Option<Tensor>>> {
        let options = &RunOptions::new();
        self.machine.run(Request { inputs, options, carried: Some(carried), trace: None })
    }

    pub fn interpret(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        interp::run(&self.graph, inputs).unwrap()
    }

    /// Checks that a call gives exactly what the interpreter does.
    pub fn check(&self, inputs: &[Tensor]) {
        assert_eq!(self.run(inputs).unwrap(), self.interpret(inputs));
    }

    /// The sizes of the allocations since this was last asked.
    pub fn allocations(&self) -> Vec<usize> {
        std::mem::take(&mut self.log.get().allocations)
    }
}

/// A tensor of numbers that are cast to a type.
pub fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_scalars(dtype, shape, values.iter().map(|&x| Scalar::from_f64(dtype, x))).unwrap()
}

/// Seeded small numbers, whose sums and differences are exact in f32.
pub fn draw(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let elements = (0..shape.iter().product()).map(|_| match dtype {
        DType::Bool => rng.below(2) as f64,
        _ if dtype.is_float() => rng.below(64) as f64 / 16.0 - 2.0,
        _ if dtype.is_signed() => rng.below(8) as f64 - 4.0,
        _ => rng.below(8) as f64,
    });
    tensor(dtype, shape, &elements.collect::<Vec<_>>())
}

pub fn floats(seed: u64, shape: &[usize]) -> Tensor {
    draw(&mut Rng(seed), DType::F32, shape)
}

pub fn integers(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}
