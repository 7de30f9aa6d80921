//! Driving a graph through the passes and a target.

use std::collections::BTreeSet;

use tenfuse_ir::graph::Precompiled;
use tenfuse_ir::program::Program;
use tenfuse_ir::{Claim, ErrorKind, Graph, Result, Target, Tensor, ensure, error};
use tenfuse_passes::{Lowered, Pipeline, lower, update_in_place};
use tenfuse_runtime::{Home, Machine};

use crate::load::reading;
use crate::module::{Engine, Module};
use crate::targets::{DeviceInfo, Offline};
use crate::tune::{self, records};
use crate::{CompileOptions, TuneOptions, targets, weights};

/// Compiles a graph, once for all the sizes that its inputs allow.
///
/// A [deferred](Graph::is_deferred) graph is compiled by the calls that need it: once for each value
/// of the inputs that decide its structure.
pub fn compile(graph: &Graph, options: &CompileOptions) -> Result<Module> {
    let mut options = options.for_graph(graph);
    reading(graph, || match compile_as_given(graph, &options) {
        // `auto` may have chosen a GPU only because the file has kernels for it. If those turn out
        // not to fit this graph, the choice is made again without them.
        Err(error) if error.kind() == ErrorKind::Device && options.precompiled.take().is_some() => {
            compile_as_given(graph, &options)
        }
        result => result,
    })
}

fn compile_as_given(graph: &Graph, options: &CompileOptions) -> Result<Module> {
    let mut pipeline = options.pipeline(graph)?;
    let (target, options) = (targets::select(options)?, &mut options.clone());
    if graph.is_deferred() {
        // Each variant is tuned when it is compiled, and may lack some of the symbolic sizes.
        options.tune = options.tune.take().map(TuneOptions::lenient);
        let device = target.map(|target| target.load(&[])).transpose()?;
        let info = DeviceInfo::of(device.as_deref());
        return Module::new(
            graph,
            options,
            Engine::Deferred(device.map(Home::new)),
            info,
            Vec::new(),
        );
    }
    let Some(target) = target else {
        let engine = Engine::Interpreter(graph.clone());
        return Module::new(graph, options, engine, DeviceInfo::of(None), Vec::new());
    };
    let mut lowered = lower_for(&mut pipeline, graph, &*target, options)?;
    if target.claims(Claim::InPlace) {
        update_in_place(&mut lowered.program, &options.updates);
    }
    let machine = pipeline.timed("compile and pack", || load(lowered, &*target, options))?;
    let device = DeviceInfo::of(Some(machine.device()));
    Module::new(graph, options, Engine::Machine(machine), device, pipeline.times().into())
}

/// The machine code to save with a graph, if the options are for a GPU.
pub(crate) fn precompile(graph: &Graph, options: &CompileOptions) -> Result<Option<Precompiled>> {
    let mut pipeline = options.pipeline(graph)?;
    let target = targets::select_for_saving(options)?.filter(|_| !graph.is_deferred());
    let Some(Offline { target, precompile }) = target else { return Ok(None) };
    let lowered = lower_for(&mut pipeline, graph, &*target, options)?;
    let kernels = &lowered.program.kernels;
    let mut precompiled = precompile(kernels)?;
    // Other GPUs of the architecture run the default kernels, so tuned ones are saved besides those.
    for machine in BTreeSet::from_iter(options.records.iter().map(|record| &record.machine)) {
        let tuned = records::applied_as(machine, &options.records, kernels, &*target);
        let more = tuned.and_then(|tuned| precompile(&tuned).ok());
        for binary in more.into_iter().flat_map(|more| more.binaries) {
            if precompiled.binaries.iter().all(|known| known.source != binary.source) {
                precompiled.binaries.push(binary);
            }
        }
    }
    Ok(Some(precompiled))
}

/// Prints one stage of compiling a graph.
///
/// The stages are `graph`, `optimized`, `fused`, `dot`, `kernels` and `bytecode`, and the target's
/// own: `clif` and `asm` for the CPU, `cuda`, `ptx` and `resources` for a GPU, which need not be
/// present.
pub fn emit(graph: &Graph, stage: &str, options: &CompileOptions) -> Result<String> {
    reading(graph, || print_stage(graph, stage, &options.for_graph(graph)))
}

fn print_stage(graph: &Graph, stage: &str, options: &CompileOptions) -> Result<String> {
    let mut pipeline = options.pipeline(graph)?;
    graph.require_specialized()?;
    if stage == "graph" {
        return Ok(graph.to_string());
    }
    let simplified = simplify(&mut pipeline, graph, options)?;
    if stage == "optimized" {
        return Ok(simplified.to_string());
    }
    let target = targets::select_for_stage(options, stage)?;
    let target = target.ok_or_else(|| error!(Input, "the interpreter has no stage '{stage}'"))?;
    let legal = pipeline.legalize(&simplified, &*target)?;
    let fused = pipeline.fuse(&legal);
    let program = || -> Result<Program> {
        let mut program = lower(&fused, &*target).program;
        program.verify()?;
        let records = tune::settled(graph, options)?;
        if let Some(tuned) = records::applied(&records, &program.kernels, &*target) {
            program.kernels = tuned;
        }
        Ok(program)
    };
    Ok(match stage {
        "fused" => fused.to_string(),
        "dot" => fused.to_dot(),
        "bytecode" => program()?.to_string(),
        "kernels" => {
            let kernels = program()?.kernels.into_iter().enumerate();
            kernels.map(|(position, kernel)| format!("k{position}{kernel}\n")).collect()
        }
        _ => target.emit(stage, &program()?.kernels)?,
    })
}

/// Runs every pass. The graphs are gone on return, so that packing can free the weights they made.
pub(crate) fn lower_for(
    pipeline: &mut Pipeline,
    graph: &Graph,
    target: &dyn Target,
    options: &CompileOptions,
) -> Result<Lowered> {
    let simplified = simplify(pipeline, graph, options)?;
    let legal = pipeline.legalize(&simplified, target)?;
    let fused = pipeline.fuse(&legal);
    Ok(pipeline.timed("lower", || lower(&fused, target)))
}

/// A pool of our own honours the thread limit, and leaves no threads behind to hinder a fork.
pub(crate) fn thread_pool(options: &CompileOptions) -> Result<rayon::ThreadPool> {
    let threads = targets::threads(options)?;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|cause| error!(Device, "cannot start {threads} threads: {cause}"))
}

fn simplify(pipeline: &mut Pipeline, graph: &Graph, options: &CompileOptions) -> Result<Graph> {
    let simplified = pipeline.simplify(graph)?;
    let folded = pipeline.fold_products(simplified, &|products| evaluate(products, options))?;
    options.custom_passes.iter().try_fold(folded, |graph, pass| {
        let rewritten = pipeline.timed("custom pass", || graph.map_functions(&**pass))?;
        let ports = |graph: &Graph| (graph.input_ports(), graph.output_ports());
        ensure!(
            ports(&rewritten) == ports(&graph),
            Input,
            "a custom pass changed the inputs or outputs"
        );
        rewritten.verify().map(|()| rewritten)
    })
}

/// The outputs of a graph without inputs. They come from the CPU, which every host has.
fn evaluate(graph: &Graph, options: &CompileOptions) -> Result<Vec<Tensor>> {
    let on_cpu = CompileOptions { threads: options.threads, ..CompileOptions::new() };
    let module = compile(graph, &on_cpu.target("cpu").opt_level(1))?;
    Ok(module.run(&[] as &[(&str, Tensor)])?.iter().map(|(_, x)| x.clone()).collect())
}

/// Compiles the kernels while the weights are packed, unless tuning needs the weights first.
fn load(lowered: Lowered, target: &dyn Target, options: &mut CompileOptions) -> Result<Machine> {
    let Lowered { program, constants, .. } = lowered;
    program.verify()?;
    let pool = thread_pool(options)?;
    let pack = || weights::prepare(constants, target);
    // Tuned kernels may need a compiler that is not here, where the default ones were saved.
    let open = |options: &CompileOptions| {
        let tuned = records::applied(&options.records, &program.kernels, target);
        let tuned = tuned.and_then(|kernels| target.load(&kernels).ok());
        tuned.map_or_else(|| target.load(&program.kernels), Ok)
    };
    let (device, constants) = if options.tune.is_some() {
        let constants = pool.install(pack)?;
        tune::tune(&program, &constants, target, options)?;
        (pool.install(|| open(options)), Ok(constants))
    } else {
        pool.join(|| open(options), pack)
    };
    let (device, mut constants) = (device?, constants?);
    if options.outlives_files && device.is_host() {
        constants.iter_mut().try_for_each(weights::detach)?;
    }
    // SAFETY: the program is what `lower` made.
    unsafe { Machine::new(program, device, &constants) }
}
