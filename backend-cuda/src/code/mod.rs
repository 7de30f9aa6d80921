//! Writing CUDA C: one [`Code`] for each `__global__` function.
//!
//! Generated code calls buffers `b0`, size arguments `s0`, positions `x0` and instructions `r0`.
//! Every parameter is 8 bytes wide, and every index has the type [`Code::int`].

mod body;
mod function;
mod index;
mod reach;
mod scalar;

use std::fmt::{Display, Write};

use tenfuse_ir::Size;
use tenfuse_ir::kernel::{Access, Kernel};

pub(crate) use self::body::Scope;
pub(crate) use self::function::{Function, Parameter};
pub(crate) use self::index::Divider;
pub(crate) use self::reach::Reach;
pub(crate) use self::scalar::{binary, from_memory, literal, memory_type, to_memory, value_type};

/// What every program starts with.
pub(crate) const PRELUDE: &str = include_str!("prelude.cu");

/// Adds formatted lines to a [`Code`].
macro_rules! put {
    ($code:expr, $($format:tt)+) => {{
        let text = format!($($format)+);
        $code.line(text)
    }};
}
pub(crate) use put;

/// A function being written.
pub(crate) struct Code<'a> {
    pub kernel: &'a Kernel,
    /// Each parameter with its declaration.
    parameters: Vec<(Parameter, String)>,
    divisors: Vec<Size>,
    /// Whether indices have 32 bits.
    is_short: bool,
    support: Vec<&'static str>,
    least_blocks: Option<u32>,
    text: String,
    depth: usize,
}

impl<'a> Code<'a> {
    /// Starts a function whose first parameters are the kernel's buffers and sizes.
    pub fn new(kernel: &'a Kernel) -> Self {
        let buffers = kernel.buffers.iter().enumerate().map(|(at, buffer)| {
            let constness = if buffer.access == Access::Write { "" } else { "const " };
            let element = memory_type(buffer.dtype);
            let restrict = if kernel.in_place { "" } else { "__restrict__ " };
            (Parameter::Buffer(at), format!("{constness}{element}* {restrict}b{at}"))
        });
        let sizes = (0..kernel.params).map(|at| (Parameter::Size(at), format!("i64 s{at}")));
        let parameters = buffers.chain(sizes).collect();
        let (divisors, is_short, support, text) = Default::default();
        Self { kernel, parameters, divisors, is_short, support, least_blocks: None, text, depth: 1 }
    }

    /// Adds lines, indented by the braces that end or start them.
    pub fn line(&mut self, text: impl Display) {
        for line in text.to_string().lines().map(str::trim) {
            self.depth -= usize::from(line.starts_with('}'));
            let indent = if line.is_empty() { 0 } else { 2 * self.depth };
            let _ = writeln!(self.text, "{:indent$}{line}", "");
            self.depth += usize::from(line.ends_with('{'));
        }
    }

    /// Declares an `i64` parameter, which takes the next of the step's arguments.
    pub fn argument(&mut self, name: &str) {
        let earlier = self.parameters.iter().filter(|(p, _)| matches!(p, Parameter::Argument(_)));
        self.declare(Parameter::Argument(earlier.count()), format!("i64 {name}"));
    }

    /// Declares the parameter `scratch`, a pointer to `element`s. It is aligned to 256 bytes, and
    /// keeps its contents only between the steps of one launch.
    pub fn scratch(&mut self, element: &str) {
        self.declare(Parameter::Scratch, format!("{element}* __restrict__ scratch"));
    }

    /// Asks for device functions beyond the prelude. A program holds each text once.
    pub fn require(&mut self, support: &'static str) {
        if !self.support.contains(&support) {
            self.support.push(support);
        }
    }

    /// Says how many blocks must fit a multiprocessor at once. Left to guess, ptxas may spill a few
    /// registers in order to fit one more.
    pub fn least_blocks(&mut self, blocks: u32) {
        self.least_blocks = Some(blocks);
    }

    fn declare(&mut self, parameter: Parameter, declaration: String) {
        if self.parameters.iter().all(|(known, _)| *known != parameter) {
            self.parameters.push((parameter, declaration));
        }
    }

    /// Ends the function, for blocks of at most `threads` threads. Its name must be unique in the
    /// module, so it should start with the one that the generator was given.
    pub fn finish(self, name: String, threads: u32) -> Function {
        let Self { kernel, parameters, support, least_blocks, text: body, .. } = self;
        let (cost, grows) = (11 + body.lines().count() as u32 / 2, kernel.usage.grows);
        Function { name, parameters, body, support, threads, least_blocks, shared: 0, grows, cost }
    }
}

/// A whole program that defines these functions.
pub(crate) fn program(functions: &[&Function]) -> String {
    let mut parts = vec![PRELUDE];
    for support in functions.iter().flat_map(|function| &function.support) {
        if !parts.contains(support) {
            parts.push(support);
        }
    }
    parts.push("// Kernels.\n");
    let sources = Vec::from_iter(functions.iter().map(|function| function.source()));
    parts.extend(sources.iter().map(String::as_str));
    parts.join("\n")
}
