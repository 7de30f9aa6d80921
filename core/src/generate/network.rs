//! From exported graphs to the modules that generating calls.

use std::sync::Arc;

use tenfuse_ir::graph::{Given, Span};
use tenfuse_ir::{Builder, Claim, ensure, error};

use super::layout::{self, Layout, Row};
use super::{GeneratorOptions, sampler};
use crate::load::reading;
use crate::{
    DType, Graph, Module, QuantizeOptions, Result, RunOptions, Scalar, Tensor, compile,
    quantize_with, targets,
};

/// The output of a [`Decoder`] that does not sample: f32 logits for the last token of each row.
pub(super) const LOGITS: &str = "last token's logits";
/// The flag by which Optimum's merged decoders choose between a first step and the later ones.
const HAS_PAST: &str = "use_cache_branch";

pub(super) struct Decoder {
    pub module: Module,
    pub layout: Layout,
    /// Whether the [`sampler`] is part of it.
    pub samples: bool,
}

impl Decoder {
    /// `depth` is that of a head, if the configuration gives it.
    pub fn new(
        graph: &Graph,
        has_encoder: bool,
        depth: Option<usize>,
        options: &GeneratorOptions,
    ) -> Result<Self> {
        let is_merged = graph.inputs().iter().any(|input| input.name == HAS_PAST);
        let graph = for_step(graph, true)?;
        let mut layout = Layout::new(&graph, has_encoder, depth)?;
        // The later steps' branch was traced on one token, and may have no causal mask.
        layout.takes_chunks &= !is_merged;
        let presents = layout.pairs.iter().map(|(output, _)| output.clone());
        // The sampler sorts and scans. Where those would run on the host, the host's own is faster.
        let needs = [Claim::Sort(DType::F32), Claim::Scan(DType::F64)];
        let target = targets::select(&options.compile.for_graph(&graph))?;
        let samples = target.is_some_and(|target| needs.into_iter().all(|x| target.claims(x)));
        let graph = graph.changed(Arc::new(move |x: &Graph| with_last_logits(x, samples)))?;
        let last = if samples { sampler::ANSWERS } else { LOGITS };
        let graph = graph.with_outputs(&presents.chain([last.into()]).collect())?;
        Ok(Self { module: prepare(&graph, options)?, layout, samples })
    }
}

/// An encoder, and what makes the decoder's keys and values from its result.
pub(super) struct Encoder {
    module: Module,
    /// The decoder's first step, cut down to those outputs, and its inputs. The later step's branch
    /// then serves from the first token on, so no weight is packed twice.
    cross: Module,
    layout: Layout,
}

impl Encoder {
    pub fn new(encoder: &Graph, decoder: &Graph, options: &GeneratorOptions) -> Result<Self> {
        let first = for_step(decoder, false)?;
        let layout = Layout::new(&first, true, None)?;
        let pasts = layout.encoded.iter().filter(|port| layout::is_cross(&port.name));
        let first =
            first.with_outputs(&pasts.filter_map(|x| layout::present(&x.name)).collect())?;
        Ok(Self { module: prepare(encoder, options)?, cross: prepare(&first, options)?, layout })
    }

    fn takes(&self, input: &str) -> bool {
        self.module.inputs().iter().any(|port| port.name == input)
    }

    pub fn takes_features(&self) -> bool {
        !self.takes("input_ids")
    }

    pub fn takes_padding(&self) -> bool {
        self.takes("attention_mask")
    }

    /// The decoder's [`Layout::encoded`] inputs, for a batch of tokens or features, with the mask of
    /// the tokens.
    pub fn run(
        &self,
        batch: &Tensor,
        mask: Option<&Tensor>,
        options: &RunOptions,
    ) -> Result<Vec<(String, Tensor)>> {
        let masked =
            |name: &str| mask.ok_or_else(|| error!(Unsupported, "features have no {name}"));
        let inputs = self.module.inputs().iter().filter(|port| !port.optional).map(|port| {
            let value = if port.name == "attention_mask" { masked(&port.name)? } else { batch };
            Ok((&port.name, value.cast(port.ty.dtype)?))
        });
        let outputs = self.module.run_with(&inputs.collect::<Result<Vec<_>>>()?, options)?;
        let (hidden, rows) = (outputs.get("last_hidden_state")?, batch.shape()[0]);
        let length = hidden.shape().get(1).copied().unwrap_or(0);
        let encoded = self.layout.encoded.iter().map(|port| {
            let value = match port.name.as_str() {
                "encoder_hidden_states" => hidden.cast(port.ty.dtype),
                "encoder_attention_mask" => masked(&port.name)?.cast(port.ty.dtype),
                // The first step reads none of these, but their length may be declared as the encoder's.
                _ => {
                    let shape = layout::empty_shape(port, None)?.into_iter();
                    let shape =
                        Vec::from_iter(shape.map(|size| if size == 0 { length } else { size }));
                    layout::zeros(port.ty.dtype, &shape, rows)
                }
            };
            Ok((port.name.clone(), value?))
        });
        let mut encoded: Vec<_> = encoded.collect::<Result<_>>()?;
        let start = self.layout.inputs(&vec![Row { padding: 0, tokens: &[0] }; rows], 0..1)?;
        let outputs = self.cross.run_with(&[start, encoded.clone()].concat(), options)?;
        for (name, value) in &mut encoded {
            if let Some(present) = layout::present(name) {
                *value = outputs.get(&present)?.clone();
            }
        }
        Ok(encoded)
    }
}

fn prepare(graph: &Graph, options: &GeneratorOptions) -> Result<Module> {
    let Some(scheme) = options.quantize else { return compile(graph, &options.compile) };
    let how = QuantizeOptions::new().progress(options.shows_progress).run_options(&options.run);
    let how = options.compile.threads.into_iter().fold(how, QuantizeOptions::threads);
    compile(&quantize_with(graph, scheme, &how)?, &options.compile)
}

/// The graph without the inputs that are the same in every such step.
fn for_step(graph: &Graph, has_past: bool) -> Result<Graph> {
    let mut fixed = Vec::new();
    for port in graph.input_ports() {
        let value = match port.name.as_str() {
            HAS_PAST => has_past,
            "num_logits_to_keep" | "logits_to_keep" => true,
            _ => continue,
        };
        let value = Tensor::from(Scalar::from_int(port.ty.dtype, value.into()));
        fixed.push((port.name, value.reshape(&vec![1; port.ty.rank()])?));
    }
    if fixed.is_empty() {
        return graph.require_specialized().map(|()| graph.clone());
    }
    // An import that knows the flag leaves out the other branch. Only then can the cache grow in place.
    let graph = match graph.source().filter(|_| fixed.iter().any(|(name, _)| name == HAS_PAST)) {
        Some(source) => reading(graph, || source.build(&Given::default().with(&fixed)))?,
        None => graph.clone(),
    };
    let graph = graph.specialize(&fixed)?;
    graph.require_specialized().map(|()| graph)
}

/// Adds [`LOGITS`], or the sampler of them. Once that is all that is read, the compiler computes no
/// other token's.
fn with_last_logits(graph: &Graph, samples: bool) -> Result<Graph> {
    let logits = graph.outputs().iter().find(|output| output.name == "logits");
    let mut logits =
        logits.ok_or_else(|| error!(Unsupported, "the model has no output 'logits'"))?.value;
    let mut b = Builder::from(graph.clone());
    b.set_origin(graph[logits].origin.clone());
    match graph.shape(logits) {
        [_, length, _] => logits = b.slice(logits, 1, Span::new(length - 1, 1))?,
        other => {
            ensure!(other.len() == 2, Unsupported, "the logits are not [batch, length, tokens]")
        }
    }
    let logits = b.cast(logits, DType::F32)?;
    if samples { sampler::add(&mut b, logits) } else { b.output(LOGITS, logits) }?;
    b.finish()
}
