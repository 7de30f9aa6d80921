//! From kernels to CUDA functions, and from those to compiled programs.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use tenfuse_ir::Result;
use tenfuse_ir::graph::Precompiled;
use tenfuse_ir::kernel::Kernel;

use crate::arch::{Arch, Config};
use crate::cache::Cache;
use crate::chain::{self, Chain};
use crate::code::{Function, program};
use crate::nvrtc::Nvrtc;
use crate::plan::Generated;
use crate::{contractions, loops, routines};

/// The [`Function::cost`] at which a batch is full. Each program costs NVRTC about 40 ms of its
/// own, so this wastes a tenth and still gives every core work.
const BATCH_COST: u32 = 400;

/// Writes the functions of every kernel, with those of the chains that end in it.
pub(crate) fn generate(config: Config, kernels: &[Kernel]) -> Result<Vec<(Generated, Vec<Chain>)>> {
    let each = kernels.iter().enumerate().map(|(position, kernel)| {
        kernel.verify()?;
        let name = format!("k{position}");
        match &kernel.anchor {
            _ if let Some(routine) = routines::generate(&name, kernel) => Ok(routine),
            Some(anchor) => contractions::generate(config, &name, kernel, anchor),
            None => Ok(loops::generate(&name, kernel)),
        }
    });
    let mut generated: Vec<Generated> = each.collect::<Result<_>>()?;
    let chains = chain::add(kernels, &mut generated);
    Ok(generated.into_iter().zip(chains).collect())
}

/// The functions of all kernels, in order.
pub(crate) fn functions(kernels: &[(Generated, Vec<Chain>)]) -> Vec<&Function> {
    kernels.iter().flat_map(|(kernel, _)| &kernel.functions).collect()
}

/// Cuts the functions into runs that are compiled together. The cuts do not depend on the number
/// of threads, so that the cache hits whatever that is.
fn batches<'a>(functions: &'a [&'a Function]) -> Vec<&'a [&'a Function]> {
    let mut cost = 0;
    let is_last = |function: &&Function| {
        cost += function.cost;
        let full = cost >= BATCH_COST;
        cost = if full { 0 } else { cost };
        full
    };
    functions.split_inclusive(is_last).collect()
}

/// The machine code of a run of functions.
pub(crate) struct Cubin {
    pub source: String,
    pub image: Vec<u8>,
    /// How many functions it holds.
    pub functions: usize,
}

/// The functions' machine code, if all of it was compiled earlier from the very same source.
pub(crate) fn stored(earlier: &Precompiled, functions: &[&Function]) -> Option<Vec<Cubin>> {
    let find = |batch: &[&Function]| {
        let source = program(batch);
        let image = earlier.binaries.iter().find(|x| x.source == source)?.code.clone();
        Some(Cubin { source, image, functions: batch.len() })
    };
    batches(functions).into_iter().map(find).collect()
}

/// Compiles the functions in parallel, except those that the cache has.
pub(crate) fn cubins(nvrtc: &Nvrtc, arch: Arch, functions: &[&Function]) -> Result<Vec<Cubin>> {
    let (cache, grown) = (Cache::open(), AtomicBool::new(false));
    let compiler = format!("{:?} {:?} {:?}", nvrtc.path, nvrtc.version, nvrtc.options(arch));
    let compile = |batch: &[&Function]| {
        let source = program(batch);
        let key = format!("{compiler}\n{source}");
        if let Some(image) = cache.as_ref().and_then(|cache| cache.get(&key)) {
            return Ok(Cubin { source, image, functions: batch.len() });
        }
        let image = nvrtc.compile(&source, arch)?.cubin()?;
        if cache.as_ref().is_some_and(|cache| cache.put(&key, &image).is_ok()) {
            grown.store(true, Ordering::Relaxed);
        }
        Ok(Cubin { source, image, functions: batch.len() })
    };
    let cubins = batches(functions).into_par_iter().with_max_len(1).map(compile).collect();
    cache.filter(|_| grown.into_inner()).inspect(Cache::trim);
    cubins
}

/// A table of the registers and memory that ptxas gave each function.
pub(crate) fn resources(nvrtc: &Nvrtc, arch: Arch, functions: &[&Function]) -> Result<String> {
    let compile = |batch| nvrtc.compile(&program(batch), arch)?.log();
    let logs = batches(functions).into_par_iter().with_max_len(1).map(compile);
    let log: String = logs.collect::<Result<_>>()?;
    let width = functions.iter().map(|function| function.name.len()).fold(8, usize::max);
    let mut table = format!("{:width$}  threads  registers   shared  stack  spilled\n", "function");
    for Function { name, threads, shared, .. } in functions {
        let report = log.split("Compiling entry function '").find(|report| {
            report.strip_prefix(name.as_str()).is_some_and(|rest| rest.starts_with('\''))
        });
        let before = |unit: &str| {
            let number = report?.split_once(unit)?.0.split_whitespace().next_back()?;
            number.parse::<u32>().ok()
        };
        let shared = shared + before(" bytes smem").unwrap_or(0);
        let [registers, stack, spilled] = [" registers", " bytes stack", " bytes spill stores"]
            .map(|unit| before(unit).map_or("?".into(), |number| number.to_string()));
        let _ = writeln!(
            table,
            "{name:width$}  {threads:7}  {registers:>9}  {shared:7}  {stack:>5}  {spilled:>7}"
        );
    }
    Ok(table)
}
