//! Taking a filetest through the real pipeline, with only the passes that it names.

use std::collections::BTreeSet;
use std::sync::Arc;

use tenfuse::{CompileOptions, Module, Scheme};
use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_backend_cuda::CudaTarget;
use tenfuse_ir::{Graph, Target, interp};
use tenfuse_passes::{Pipeline, Precision};

use crate::file::{Expectation, Filetest};

pub const DIFFERENTIATE: &str = "differentiate";
const QUANTIZE: &str = "quantize";
/// What a user applies to a graph before compiling it. These have no near misses: each changes the
/// graph or refuses it.
pub const TRANSFORMS: [&str; 2] = [DIFFERENTIATE, QUANTIZE];
const MIX_PRECISION: &str = "mixed precision";

/// What has become of a filetest.
pub struct Compiled {
    /// The text of the stages that it asks for.
    pub listing: String,
    /// The simplified graph, and then the legal one unless the file stops short of it.
    pub graphs: Vec<Graph>,
    /// The steps that the pipeline took.
    pub steps: Vec<&'static str>,
    /// The graph that the pipeline was given, and options that choose the same passes.
    given: Graph,
    options: CompileOptions,
}

impl Compiled {
    /// The same passes again, this time all the way to code for this machine's processor.
    pub fn for_this_cpu(&self) -> Module {
        tenfuse::compile(&self.given, &self.options.clone().target("cpu").threads(1)).unwrap()
    }
}

/// Compiles a file as it asks, or without one of the steps that it asks for.
pub fn compile(test: &Filetest, without: Option<&str>) -> Compiled {
    let passes = Pipeline::pass_names();
    let is_known = |name: &&String| passes.contains(&name.as_str());
    assert_eq!(test.with.iter().find(|name| !is_known(name)), None, "there is no such pass");
    let runs = |step: &str| test.names(step) && without != Some(step);
    let is_off = |pass: &&&str| test.expects != Expectation::Whole && !runs(pass);
    let disabled: Vec<String> = passes.iter().filter(is_off).map(|&pass| pass.into()).collect();
    let half = test.precision.filter(|_| without != Some(MIX_PRECISION));

    let mut given = test.graph.clone();
    if runs(DIFFERENTIATE) {
        let inputs = given.inputs().iter().filter(|input| given.dtype(input.value).is_float());
        let names: Vec<&str> = inputs.map(|input| input.name.as_str()).collect();
        given = tenfuse::grad(&given, &given.outputs()[0].name, &names).unwrap();
    }
    if runs(QUANTIZE) {
        given = tenfuse::quantize(&given, Scheme::Int8).unwrap();
    }

    let pipeline = Pipeline::new(Pipeline::HIGHEST_LEVEL, &disabled).unwrap();
    let mut pipeline = pipeline.with_precision(Precision::new(&given, half, &[]).unwrap());
    let simplified = pipeline.simplify(&given).unwrap();
    let folded = pipeline.fold_products(simplified, &|products| interp::run(products, &[]));
    let mut graphs = vec![folded.unwrap()];
    if test.stages != ["optimized"] {
        graphs.push(pipeline.legalize(&graphs[0], &*target(test.for_cuda)).unwrap());
    }
    if test.is_lowered() {
        pipeline.fuse(&graphs[1]);
    }
    let steps: Vec<_> = pipeline.times().iter().map(|&(step, _)| step).collect();

    let options = disabled.iter().fold(CompileOptions::new(), |all, pass| all.disable_pass(pass));
    let options = half.into_iter().fold(options, CompileOptions::precision);
    // A step that always runs cannot be left out. The file itself stands for the result without it.
    let is_unavoidable =
        without.is_some_and(|step| !passes.contains(&step) && steps.contains(&step));
    let sections = test.stages.iter().map(|stage| {
        let text = match stage.as_str() {
            _ if is_unavoidable => given.to_string(),
            "optimized" => graphs[0].to_string(),
            "legal" => graphs[1].to_string(),
            _ => emit(&given, stage, options.clone(), test.for_cuda),
        };
        format!("==== {stage} ====\n{}\n", text.trim())
    });
    let listing = sections.collect::<Vec<_>>().join("\n");
    Compiled { listing, graphs, steps, given, options }
}

/// Every step that the pipeline takes on any of these files, among them those that always run.
pub fn pipeline_steps(tests: &[Filetest]) -> BTreeSet<&'static str> {
    tests.iter().flat_map(|test| compile(test, None).steps).collect()
}

/// A target that decides and prints the same on every machine, and needs no GPU or NVRTC.
fn target(is_cuda: bool) -> Arc<dyn Target> {
    match is_cuda {
        true => Arc::new(CudaTarget::for_listing(0, "sm_90".parse().ok(), false, None)),
        false => Arc::new(CpuTarget::x86_64_avx2().unwrap()),
    }
}

fn emit(graph: &Graph, stage: &str, options: CompileOptions, for_cuda: bool) -> String {
    let options = options.custom_target(target(for_cuda || stage == "cuda"));
    let text = tenfuse::emit(graph, stage, &options).unwrap();
    match stage {
        // The prelude is long, and the same in every program.
        "cuda" => text.split_once("// Kernels.\n").unwrap().1.into(),
        _ => text,
    }
}
