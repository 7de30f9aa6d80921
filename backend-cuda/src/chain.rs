//! Running a few small kernels in the launch of the contraction that follows them.
//!
//! In a decoding step, a normalisation or a rotation has work for one block, and takes less time
//! than a launch does. So each block of the next product or attention first runs those kernels
//! itself, the *members* of its chain. All blocks write the same values, and each reads only what
//! it has written, so no block waits for another. [`tenfuse_ir::kernel::Usage::chains`] promises
//! that nothing is overwritten which a later block still has to read.

use std::fmt::Write;

use tenfuse_ir::kernel::Kernel;

use crate::code::{Function, Parameter};
use crate::loops::SLOTS;
use crate::plan::{Generated, LaunchPlan, Step};

/// The threads of a chain's blocks. A member that is planned for fewer must work with these too.
const THREADS: u32 = 256;
/// The most blocks of a member, which run one after another.
const MOST_MEMBER_BLOCKS: i64 = 8;
/// The most blocks that repeat the members on each multiprocessor. With more, a launch is cheaper.
const MOST_REPEATS: i64 = 8;

/// Before CUDA 12.1, a function's parameters may have 4,096 bytes.
const MOST_PARAMETERS: usize = 512;

/// A function that runs some kernels, and then a function of the kernel that it belongs to.
pub(crate) struct Chain {
    pub members: Vec<usize>,
    /// The position of that function, and of this one.
    pub last: usize,
    pub function: usize,
}

/// Whether the plans of a chain's members and the first step of its last kernel suit one launch.
pub(crate) fn suits(members: &[LaunchPlan], last: &Step, processors: i64) -> bool {
    let is_small = |plan: &LaunchPlan| match &plan.steps[..] {
        [Step { grid: [blocks, 1, 1], threads, shared: 0, .. }] => {
            *blocks <= MOST_MEMBER_BLOCKS && *threads <= THREADS && plan.scratch == 0
        }
        _ => false,
    };
    let blocks = last.grid.iter().fold(1, |all: i64, &blocks| all.saturating_mul(blocks));
    members.iter().all(is_small)
        && last.threads == THREADS
        && (1..=MOST_REPEATS * processors).contains(&blocks)
}

/// Adds the functions of each kernel's chains to its own, and lists them.
pub(crate) fn add(kernels: &[Kernel], generated: &mut [Generated]) -> Vec<Vec<Chain>> {
    let is_member =
        |&at: &usize| kernels.get(at).is_some_and(|x| x.anchor.is_none() && !x.in_place);
    let each = kernels.iter().enumerate().map(|(position, kernel)| {
        let mut chains = Vec::new();
        let Some(last) = generated[position].functions.iter().position(serves_few_rows) else {
            return chains;
        };
        for members in kernel.usage.chains.iter().filter(|members| members.iter().all(is_member)) {
            let own = &generated[position].functions;
            let name = format!("{}_chain{}", own[last].name, chains.len());
            let functions = Vec::from_iter(members.iter().map(|&at| &generated[at].functions[..]));
            let function = write(name, &functions, &own[last]);
            if function.split_parameters()[0].len() >= MOST_PARAMETERS {
                continue;
            }
            chains.push(Chain { members: members.clone(), last, function: own.len() });
            generated[position].functions.push(function);
        }
        // Of two that match, the longer saves more.
        chains.sort_by_key(|chain| std::cmp::Reverse(chain.members.len()));
        chains
    });
    each.collect()
}

fn serves_few_rows(function: &Function) -> bool {
    ["_matvec", "_attention_single"].iter().any(|kind| function.name.ends_with(kind))
}

fn write(name: String, members: &[&[Function]], last: &Function) -> Function {
    let (parameters, body, support) = Default::default();
    let mut chain = Function { name, parameters, body, support, threads: THREADS, ..*last };
    // Each reduction would otherwise bring its own, and together they could exceed what a block has.
    chain.body = format!("  {SLOTS}[{THREADS}];\n");
    for (position, functions) in members.iter().enumerate() {
        let [chosen, blocks] = [Parameter::Function, Parameter::Blocks]
            .map(|parameter| declare(&mut chain, position, parameter, "i64"));
        let mut text = format!("  for (u32 part = 0; part < {blocks}; ++part) {{\n");
        for (at, function) in functions.iter().enumerate() {
            let call = call(&mut chain, position, function);
            let call = call.replace("blockIdx.x", "part").replace("blockIdx.y", "0u");
            let call = call.lines().filter(|line| !line.trim_start().starts_with(SLOTS));
            let call = Vec::from_iter(call).join("\n");
            let _ = writeln!(text, "  if ({chosen} == {at}) {call}");
            (chain.grows, chain.cost) = (chain.grows || function.grows, chain.cost + function.cost);
        }
        let _ = writeln!(chain.body, "{text}  }}\n  __syncthreads();");
    }
    let call = call(&mut chain, members.len(), last);
    let _ = writeln!(chain.body, "  {call}");
    chain
}

/// A function's body as a lambda, and a call of that with the chain's parameters.
///
/// They lose their `__restrict__`, which would let a load go through the read-only cache and miss
/// what the launch itself has written.
fn call(chain: &mut Function, position: usize, function: &Function) -> String {
    let (mut declarations, mut arguments) = (Vec::new(), Vec::new());
    for (parameter, declaration) in &function.parameters {
        let declaration = declaration.replace("__restrict__ ", "");
        let ty = declaration.rsplit_once(' ').unwrap_or_default().0;
        arguments.push(declare(chain, position, parameter.clone(), ty));
        declarations.push(declaration);
    }
    for support in &function.support {
        if !chain.support.contains(support) {
            chain.support.push(support);
        }
    }
    format!("[=]({}) {{\n{}  }}({});", declarations.join(", "), function.body, arguments.join(", "))
}

/// The name of the chain's parameter for one of a launch's, which is added if it is new.
fn declare(chain: &mut Function, position: usize, parameter: Parameter, ty: &str) -> String {
    let parameter = Parameter::Member(position, parameter.into());
    let known = chain.parameters.iter().position(|(known, _)| *known == parameter);
    let name = format!("p{}", known.unwrap_or(chain.parameters.len()));
    chain.parameters.extend(known.is_none().then(|| (parameter, format!("{ty} {name}"))));
    name
}
