//! Opening all that a model's folder holds.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::{Map, Value, from_value};
use tenfuse_ir::{bail, error};
use tenfuse_passes::lora::adapters;
use tenfuse_text::{ChatTemplate, GenerationConfig, Tokenizer};

use super::GeneratorOptions;
use super::batch::Cache;
use super::folder::Folder;
use super::llama::Llama;
use super::network::{Decoder, Encoder};
use crate::{DType, ErrorKind, Graph, Result, Tensor};

/// The fields that may limit a decoder's tokens.
const CONTEXTS: [&str; 5] = [
    "max_target_positions",
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "context_length",
];

/// The usual chat template, and the one for chats with tools.
const TEMPLATES: [&str; 2] = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"];

pub(super) struct Model {
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub config: GenerationConfig,
    /// The most tokens that the decoder takes, and the most that a prompt may have.
    pub context: usize,
    pub longest_prompt: usize,
    /// The decoder with its cache, as it was before it was quantised, and what built it.
    pub graph: Graph,
    pub llama: Option<Llama>,
    pub decoder: Decoder,
    pub encoder: Option<Encoder>,
    /// That of the last single prompt.
    cache: Mutex<Option<Cache>>,
}

impl Model {
    pub fn open(mut folder: Folder, options: &GeneratorOptions) -> Result<Self> {
        let (config, settings) = configs(&mut folder)?;
        let has_encoder = config["is_encoder_decoder"] == true;
        let tokenizer = folder.text("tokenizer.json")?.map_err(|absent| {
            error!(Io, "{absent}; transformers writes one with AutoTokenizer's save_pretrained")
        })?;
        let tokens = tokenizer_config(&folder)?;
        let tokenizer = Tokenizer::new(&tokenizer, &tokens).map_err(|x| x.at("tokenizer.json"))?;
        let [usual, for_tools] = TEMPLATES.map(|name| folder.text(name));
        let template = ChatTemplate::new([usual?.ok(), for_tools?.ok()], &tokens);
        let (graph, llama, export) = decoder(&folder, &config, options)?;

        let size = |value: &Value| value.as_u64().and_then(|size| usize::try_from(size).ok());
        // T5 has an n_positions, but its positions are relative.
        let limits = CONTEXTS.iter().filter(|&&name| !has_encoder || name != "n_positions");
        let context = limits.into_iter().find_map(|&name| size(&config[name]));
        let context =
            context.max(llama.as_ref().and_then(|x| x.rope.context)).unwrap_or(usize::MAX);
        let longest_prompt = match has_encoder {
            true => size(&config["max_position_embeddings"]).unwrap_or(usize::MAX),
            false => context.saturating_sub(1),
        };
        let depth =
            size(&config["head_dim"]).or(size(&config["decoder"]["head_size"])).or_else(|| {
                size(&config["hidden_size"])?.checked_div(size(&config["num_attention_heads"])?)
            });
        let encoder = has_encoder.then(|| {
            let export = export.map_or_else(|| folder.decoder(true), |name| Ok(Some(name)))?;
            let encoder =
                folder.encoder(export.as_deref().unwrap_or("decoder_model_merged.onnx"))?;
            Encoder::new(&encoder, &graph, options)
        });
        Ok(Self {
            config: GenerationConfig::new(&settings, &config)?,
            encoder: encoder.transpose()?,
            decoder: Decoder::new(&graph, has_encoder, depth, options)?,
            cache: Mutex::default(),
            tokenizer,
            template,
            context,
            longest_prompt,
            graph,
            llama,
        })
    }

    pub fn cache(&self) -> MutexGuard<'_, Option<Cache>> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What describes the model, and what holds its defaults for generating.
fn configs(folder: &mut Folder) -> Result<(Value, Value)> {
    let own = folder.json("config.json")?;
    let (config, settings) = match folder.json("genai_config.json")? {
        Ok(mut genai) => {
            let file = genai["model"]["decoder"]["filename"].as_str().map(String::from);
            folder.export = folder.export.take().or(file);
            let mut take = |name| genai.get_mut(name).map(Value::take).unwrap_or_default();
            (take("model"), take("search"))
        }
        Err(_) => own.map(|config| (config.clone(), config))?,
    };
    Ok((config, folder.json("generation_config.json")?.unwrap_or(settings)))
}

/// Older folders keep their special tokens in a file of their own. transformers knows them by their
/// lack of an `added_tokens_decoder`.
fn tokenizer_config(folder: &Folder) -> Result<Value> {
    let fields = |name| -> Result<Map<_, _>> {
        Ok(folder.json(name)?.ok().and_then(|json| from_value(json).ok()).unwrap_or_default())
    };
    let mut config = fields("tokenizer_config.json")?;
    if !config.contains_key("added_tokens_decoder") {
        config.extend(fields("special_tokens_map.json")?);
    }
    Ok(config.into())
}

/// The decoder with its cache, and the model or the name of the export that it comes from.
fn decoder(
    folder: &Folder,
    config: &Value,
    options: &GeneratorOptions,
) -> Result<(Graph, Option<Llama>, Option<String>)> {
    let build = |llama: Llama, mut weights: Vec<(String, Tensor)>| {
        for (_, weight) in weights.iter_mut().filter(|_| options.has_f32_weights) {
            let wide = weight.cast(DType::F32)?;
            std::mem::replace(weight, wide).release_pages();
        }
        let llama = llama.with_weights(weights);
        Ok((llama.graph(true)?, Some(llama), None))
    };
    if let Some(graph) = &options.graph {
        let has_cache = graph.inputs().iter().any(|input| input.name.starts_with("past"));
        return match Llama::new(config) {
            Ok(llama) if !has_cache => build(llama, lent_weights(graph)?).map_err(|error: crate::Error| {
                error.at("a graph without a cache only lends its weights, unquantised and under their first names")
            }),
            _ => Ok((graph.clone(), None, None)),
        };
    }
    let obstacle = match Llama::new(config) {
        _ if folder.export.is_some() => String::new(),
        Ok(llama) => match folder.weights()? {
            Some(weights) => return build(llama, weights),
            None => "there is no model.safetensors".into(),
        },
        Err(error) if error.kind() == ErrorKind::Unsupported => error.to_string(),
        Err(error) => return Err(error),
    };
    let Some(export) = folder.decoder(config["is_encoder_decoder"] == true)? else {
        bail!(
            Unsupported,
            "{obstacle}, and there is no ONNX export with a cache; make one with \
             `optimum-cli export onnx --model MODEL FOLDER`, and name that folder"
        );
    };
    Ok((folder.graph(&export)?, None, Some(export)))
}

/// The weights of a graph, with any adapters added in.
fn lent_weights(graph: &Graph) -> Result<Vec<(String, Tensor)>> {
    let merged = (!adapters(graph).is_empty()).then(|| crate::merge_lora(graph)).transpose()?;
    let weights = merged.as_ref().unwrap_or(graph).weights()?;
    Ok(weights.into_iter().map(|(name, weight)| (name.to_string(), weight)).collect())
}
