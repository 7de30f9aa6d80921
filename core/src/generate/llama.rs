//! Llama, Mistral, Qwen 2 and Qwen 3, from `config.json` and weights under transformers' names.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tenfuse_ir::{ensure, error, list};
use tenfuse_nn::bridge::{Members, trace_any};

use super::rope::Rope;
use crate::nn::{Parameter, enter};
use crate::ops::{self, AttentionOptions, HeadOptions, KeyValueCache};
use crate::{DType, Graph, Result, Size, Spec, Tensor, Var, shape};

const FAMILY: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// Its sizes are narrow, so that no product of them overflows.
#[derive(Deserialize)]
struct Config {
    model_type: String,
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u16,
    num_attention_heads: u16,
    num_key_value_heads: Option<u16>,
    head_dim: Option<u16>,
    rms_norm_eps: Option<f64>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
}

pub(super) struct Llama {
    config: Config,
    /// The numbers of heads for queries and for keys, and their depth.
    heads: [usize; 3],
    pub rope: Rope,
    weights: Members,
}

impl Llama {
    /// The model without its weights. The error is `Unsupported` if an export might still serve.
    pub fn new(json: &Value) -> Result<Self> {
        let kind = json["model_type"].as_str().unwrap_or_default();
        let family = list(FAMILY);
        ensure!(
            FAMILY.contains(&kind),
            Unsupported,
            "safetensors serve only {family}, not '{kind}'"
        );
        let is_plain = json["quantization_config"].is_null();
        ensure!(is_plain, Unsupported, "safetensors with a quantization_config are not supported");
        let config = Config::deserialize(json).map_err(|x| error!(Model, "config.json: {x}"))?;
        let activation = config.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", Unsupported, "hidden_act must be silu, not '{activation}'");
        let heads = usize::from(config.num_attention_heads);
        let shared = config.num_key_value_heads.map_or(heads, usize::from);
        let depth = config.head_dim.map_or(config.hidden_size as usize / heads.max(1), usize::from);
        let fits = heads > 0 && heads.is_multiple_of(shared) && (2..1 << 16).contains(&depth);
        ensure!(fits && depth % 2 == 0, Model, "config.json: the heads' sizes do not fit together");
        let (rope, weights) = (Rope::new(json, depth)?, Members(Vec::new()));
        Ok(Self { config, heads: [heads, shared, depth], rope, weights })
    }

    /// Gives it weights, each of which it must use.
    pub fn with_weights(self, weights: Vec<(String, Tensor)>) -> Self {
        let mut weights = BTreeMap::from_iter(weights);
        // Old files hold the frequencies, and some hold a second copy of a tied table.
        weights.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        let [head, table] = [HEAD, EMBEDDING].map(|module| format!("{module}.weight"));
        if self.is_tied() && !weights.contains_key(&table) {
            let shared = weights.remove(&head);
            weights.extend(shared.map(|shared| (table, shared)));
        } else if self.is_tied() && weights.get(&head) == weights.get(&table) {
            weights.remove(&head).inspect(Tensor::release_pages);
        }
        let members = weights.into_iter().map(|(name, x)| (name, Parameter::new(x)));
        Self { weights: Members(members.collect()), ..self }
    }

    /// With a cache, it has the inputs and outputs of an Optimum export. Without, it maps
    /// `input_ids` to `logits`.
    pub fn graph(&self, has_cache: bool) -> Result<Graph> {
        let [batch, length, past] = shape!["batch", "length", "past"];
        let rows = |length: &Size| Spec::new(shape![batch, length.clone()], DType::I64);
        let slots = (0..self.config.num_hidden_layers)
            .filter(|_| has_cache)
            .flat_map(|layer| ["key", "value"].map(|part| format!("{layer}.{part}")));
        let slots = Vec::from_iter(slots);
        let pasts = Vec::from_iter(slots.iter().map(|slot| format!("past_key_values.{slot}")));
        let mut inputs = vec![("input_ids", rows(&length))];
        if has_cache {
            let cache = Spec::new(shape![batch, self.heads[1], past, self.heads[2]], DType::F32);
            inputs.extend([
                ("attention_mask", rows(&(&past + &length))),
                ("position_ids", rows(&length)),
            ]);
            inputs.extend(pasts.iter().map(|name| (name.as_str(), cache.clone())));
        }
        let (graph, used) = trace_any(&inputs, |inputs| {
            let (logits, presents) = self.forward(&inputs)?;
            let presents = slots.iter().map(|slot| format!("present.{slot}")).zip(presents);
            Ok([("logits".into(), logits)].into_iter().chain(presents).collect())
        })?;
        let unused = self.weights.0.iter().find(|member| !used.contains(member));
        unused.map_or(Ok(graph), |(name, _)| {
            Err(error!(
                Model,
                "a {} model has no use for the weight '{name}'", self.config.model_type
            ))
        })
    }

    fn forward(&self, inputs: &[Var]) -> Result<(Var, Vec<Var>)> {
        let _running = enter("model", &self.weights);
        let (tokens, pasts) = (&inputs[0], inputs.get(3..).unwrap_or_default());
        let [batch, length] = tokens.sizes();
        let mask =
            inputs.get(1).map(|x| ops::reshape(ops::ne(x, 0), &shape![batch, 1, 1, x.size(1)]));
        let counted = || ops::unsqueeze(ops::arange(0, &length, 1), 0);
        let positions = ops::cast(inputs.get(2).cloned().unwrap_or_else(counted), DType::F32);
        let frequencies = Tensor::new(&[self.heads[2] / 2], self.rope.frequencies.clone())?;
        let angles = ops::unsqueeze(ops::unsqueeze(positions, -1), -1) * frequencies;
        let waves = [ops::cos(&angles), ops::sin(&angles)].map(|wave| wave * self.rope.gain);

        let Config { vocab_size, hidden_size, intermediate_size, .. } = self.config;
        let [words, width, inner] =
            [vocab_size, hidden_size, intermediate_size].map(|x| x as usize);
        let mut x =
            self.layer(EMBEDDING, &[words, width], |table| ops::embedding(tokens, table, None))?;
        let mut presents = Vec::new();
        for layer in 0..usize::from(self.config.num_hidden_layers) {
            let path = |name: &str| format!("model.layers.{layer}.{name}");
            let before = self.window(layer).map(|window| window.saturating_sub(1));
            let attention = AttentionOptions::new().mask(mask.clone()).window([before, None]);
            let past = pasts.as_chunks::<2>().0.get(layer).cloned();
            let options = HeadOptions::new().attention(attention.is_causal(true)).past(past);
            let normed = self.norm(&path("input_layernorm"), &x, width)?;
            let (mixed, present) = self.attend(&path("self_attn"), &normed, &waves, &options)?;
            presents.extend(present);
            x = x + mixed;
            let normed = self.norm(&path("post_attention_layernorm"), &x, width)?;
            let gate = self.linear(&path("mlp.gate_proj"), &normed, [inner, width])?;
            let up = self.linear(&path("mlp.up_proj"), &normed, [inner, width])?;
            x = x + self.linear(&path("mlp.down_proj"), &(ops::silu(gate) * up), [width, inner])?;
        }
        Ok((self.head(&self.norm("model.norm", &x, width)?, [words, width])?, presents))
    }

    fn head(&self, x: &Var, shape: [usize; 2]) -> Result<Var> {
        if !self.is_tied() || self.find(&format!("{HEAD}.weight")).is_some() {
            return self.linear(HEAD, x, shape);
        }
        let table = self.layer(EMBEDDING, &shape, |table| table)?;
        // Adapters go by the name of the product, and nodes are named after their module's weights.
        // A tied head has none of its own, so an unused one stands in.
        let marker = Parameter::new(Tensor::new(&[], vec![0.0f32])?);
        let _running =
            [HEAD, ""].map(|path| enter(HEAD, &Members(vec![(path.into(), marker.clone())])));
        Ok(ops::linear(x, table, None))
    }

    fn attend(
        &self,
        path: &str,
        x: &Var,
        [cos, sin]: &[Var; 2],
        options: &HeadOptions,
    ) -> Result<(Var, KeyValueCache)> {
        let ([heads, shared, depth], width) = (self.heads, self.config.hidden_size as usize);
        let project =
            |part, count| self.linear(&format!("{path}.{part}_proj"), x, [count * depth, width]);
        let turned = |part: &'static str, count: usize| -> Result<Var> {
            let mut y = ops::unflatten(project(part, count)?, 2, &shape![count, depth]);
            if self.config.model_type == "qwen3" {
                y = self.norm(&format!("{path}.{part}_norm"), &y, depth)?;
            }
            let [a, b] = [0, depth / 2].map(|start| ops::narrow(&y, 3, start, depth / 2));
            Ok(ops::flatten(ops::concat(&[&a * cos - &b * sin, &b * cos + &a * sin], 3), 2, 3))
        };
        let (queries, keys, values) =
            (turned("q", heads)?, turned("k", shared)?, project("v", shared)?);
        let (mixed, present) = ops::multi_head_attention(queries, keys, values, heads, options);
        Ok((self.linear(&format!("{path}.o_proj"), &mixed, [width, heads * depth])?, present))
    }

    /// How many keys a layer's queries see, if not all.
    fn window(&self, layer: usize) -> Option<usize> {
        let config = &self.config;
        let is_sliding = match (config.model_type.as_str(), &config.layer_types) {
            ("llama", _) => false,
            (_, Some(types)) => types.get(layer).is_some_and(|kind| kind == "sliding_attention"),
            ("mistral", None) => true,
            _ => {
                config.use_sliding_window == Some(true)
                    && layer >= config.max_window_layers.unwrap_or(28)
            }
        };
        config.sliding_window.filter(|_| is_sliding)
    }

    fn is_tied(&self) -> bool {
        self.config.tie_word_embeddings == Some(true)
    }

    fn norm(&self, path: &str, x: &Var, width: usize) -> Result<Var> {
        let eps = self.config.rms_norm_eps.unwrap_or(1e-6);
        self.layer(path, &[width], |weight| ops::rms_norm(x, &shape![width], Some(weight), eps))
    }

    fn linear(&self, path: &str, x: &Var, shape: [usize; 2]) -> Result<Var> {
        let bias = self.find(&format!("{path}.bias")).map(|bias| ops::cast(bias, DType::F32));
        self.layer(path, &shape, |weight| ops::linear(x, weight, bias))
    }

    /// Applies the weight of the module at `path`, in f32, in nodes that are named after the module.
    fn layer(&self, path: &str, shape: &[usize], apply: impl FnOnce(Var) -> Var) -> Result<Var> {
        let name = format!("{path}.weight");
        let weight =
            self.find(&name).ok_or_else(|| error!(Model, "the weight '{name}' is missing"))?;
        let ty = weight.ty();
        let fits = ty.dtype.is_float() && ty.static_shape().is_some_and(|own| own == shape);
        ensure!(
            fits,
            Model,
            "the weight '{name}' is {ty}, but config.json asks for floats {shape:?}"
        );
        let _running = enter(path, &Members(vec![("weight".into(), weight.clone())]));
        Ok(apply(ops::cast(weight, DType::F32)))
    }

    fn find(&self, name: &str) -> Option<&Parameter> {
        let at = self.weights.0.binary_search_by(|(own, _)| own.as_str().cmp(name)).ok()?;
        Some(&self.weights.0[at].1)
    }
}
