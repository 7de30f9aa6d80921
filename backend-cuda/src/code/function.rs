//! A finished `__global__` function, and how it gets its arguments.

use tenfuse_ir::Size;

/// What the host passes for a parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Parameter {
    /// A buffer argument.
    Buffer(usize),
    /// A size argument.
    Size(usize),
    /// The [`super::Divider::magic`] of a size.
    Magic(Size),
    /// The [`super::Divider::shift`] of a size.
    Shift(Size),
    /// The queue's fault record.
    Fault,
    /// The word in the host's memory that says whether there is a fault to read.
    Alarm,
    /// The launch's tag.
    Tag,
    /// The queue's scratch memory.
    Scratch,
    /// One of [`crate::plan::Step::arguments`].
    Argument(usize),
    /// Which function of its kernel the step is for.
    Function,
    /// The step's blocks along x.
    Blocks,
    /// A parameter of the launch at this position in a [chain](crate::chain).
    Member(usize, Box<Parameter>),
}

impl Parameter {
    /// Whether its value follows from the sizes.
    fn is_sized(&self) -> bool {
        match self {
            Self::Member(_, own) => own.is_sized(),
            Self::Buffer(_) | Self::Fault | Self::Alarm | Self::Tag | Self::Scratch => false,
            _ => true,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub name: String,
    /// Each parameter with its declaration.
    pub parameters: Vec<(Parameter, String)>,
    pub body: String,
    /// Definitions that must come between the prelude and the source, in order.
    pub support: Vec<&'static str>,
    /// The most threads that a block may have.
    pub threads: u32,
    /// How many blocks must fit a multiprocessor at once.
    pub least_blocks: Option<u32>,
    /// The most dynamic shared memory that a launch asks for, in bytes.
    pub shared: u32,
    /// Whether its sizes change with each step of a decoder.
    pub grows: bool,
    /// Roughly how many milliseconds NVRTC takes over it, which balances the batches.
    pub cost: u32,
}

impl Function {
    /// The parameters that a launch passes, and those that it reads from a *table* in device memory,
    /// whose address is passed last.
    ///
    /// A graph fixes the arguments of its launches, so sizes that grow go in the table. Functions
    /// that work on tiles are left as they are: they have no registers to spare, and serve prompts.
    pub fn split_parameters(&self) -> [Vec<&(Parameter, String)>; 2] {
        let has_table = self.grows && self.shared == 0;
        let is_passed =
            |(parameter, _): &&(Parameter, String)| !(has_table && parameter.is_sized());
        let (passed, tabled) = self.parameters.iter().partition(is_passed);
        [passed, tabled]
    }

    pub fn source(&self) -> String {
        let Self { name, body, threads, .. } = self;
        let [passed, tabled] = self.split_parameters();
        let table = tabled.first().map(|_| "const i64* __restrict__ table");
        let passed = Vec::from_iter(passed.iter().map(|(_, text)| text.as_str()).chain(table));
        let loads = tabled
            .iter()
            .zip(0..)
            .map(|((_, text), at)| format!("  const {text} = table[{at}];\n"));
        let blocks = self.least_blocks.map_or(String::new(), |blocks| format!(", {blocks}"));
        format!(
            "extern \"C\" __global__ void __launch_bounds__({threads}{blocks}) {name}({}) {{\n{}{body}}}\n",
            passed.join(", "),
            String::from_iter(loads)
        )
    }
}
