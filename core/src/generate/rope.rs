//! The frequencies of a rotary embedding, with the ways of scaling them for a longer context.

use std::f64::consts::TAU;

use serde_json::Value;
use tenfuse_ir::{bail, ensure, error};

use crate::Result;

/// What `rope_parameters` describes, or the older `rope_theta` and `rope_scaling`.
pub(super) struct Rope {
    /// The angle for each position, of each pair of features.
    pub frequencies: Vec<f32>,
    /// A factor on the sines and cosines.
    pub gain: f64,
    /// The context that the scaling gives, if it says.
    pub context: Option<usize>,
}

impl Rope {
    /// That of a model with this `config.json`, whose heads have this depth.
    pub fn new(config: &Value, depth: usize) -> Result<Self> {
        let scaling = Some(&config["rope_scaling"]).filter(|x| x.is_object());
        let own = scaling.unwrap_or(&config["rope_parameters"]);
        let number = |name: &str| own[name].as_f64().or(config[name].as_f64());
        let needed = |name: &str| {
            let value = number(name).filter(|&x| x > 0.0);
            value.ok_or_else(|| error!(Model, "the rope scaling needs a positive {name}"))
        };
        let original = || {
            needed("original_max_position_embeddings")
                .or_else(|missing| number("max_position_embeddings").ok_or(missing))
        };
        let is_whole = number("partial_rotary_factor").is_none_or(|share| share == 1.0);
        ensure!(is_whole, Unsupported, "a partial_rotary_factor is not supported");
        let base = number("rope_theta").unwrap_or(10000.0);
        let plain = |pair: usize| base.powf(-2.0 * pair as f64 / depth as f64);
        // Each frequency keeps a share of itself, and the rest of it is divided by the factor.
        let blend = |factor: f64, kept: &dyn Fn(usize) -> f64| {
            let shares = (0..depth / 2).map(|pair| (plain(pair), kept(pair).clamp(0.0, 1.0)));
            let blended = shares.map(|(x, kept)| (x * (kept + (1.0 - kept) / factor)) as f32);
            Self { frequencies: blended.collect(), gain: 1.0, context: None }
        };
        Ok(match own["rope_type"].as_str().or(own["type"].as_str()).unwrap_or("default") {
            // Dynamic scaling begins only past max_position_embeddings, where generating stops.
            "default" | "dynamic" => blend(1.0, &|_| 1.0),
            "linear" => blend(needed("factor")?, &|_| 0.0),
            "llama3" => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                let turns = original()? / TAU;
                blend(needed("factor")?, &|pair| (plain(pair) * turns - low) / (high - low))
            }
            "yarn" => {
                let (factor, original) = (needed("factor")?, original()?);
                let pair_with =
                    |turns: f64| depth as f64 / 2.0 * (original / TAU / turns).log(base);
                let mut low = pair_with(needed("beta_fast").unwrap_or(32.0));
                let mut high = pair_with(needed("beta_slow").unwrap_or(1.0));
                if own["truncate"] != false {
                    (low, high) = (low.floor(), high.ceil());
                }
                let (low, high) = (low.max(0.0), high.min(depth as f64 - 1.0));
                let width = if low == high { 0.001 } else { high - low };
                let gain = |scale: f64| 0.1 * scale * factor.max(1.0).ln() + 1.0;
                let usual = match (needed("mscale"), needed("mscale_all_dim")) {
                    (Ok(scale), Ok(all)) => gain(scale) / gain(all),
                    _ => gain(1.0),
                };
                Self {
                    gain: number("attention_factor").unwrap_or(usual),
                    context: Some((original * factor) as usize),
                    ..blend(factor, &|pair| 1.0 - (pair as f64 - low) / width)
                }
            }
            other => bail!(
                Unsupported,
                "the rope scaling '{other}' is not one of linear, dynamic, yarn and llama3"
            ),
        })
    }
}
