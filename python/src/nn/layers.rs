//! The parameters of modules. The package keeps the trees, since users subclass them.

use std::path::PathBuf;

use pyo3::prelude::*;
use tenfuse::nn::{self, Module};
use tenfuse::ops::{ConvOptions, TimestepOptions};
use tenfuse::{Error, ErrorKind, Result};
use tenfuse_nn::bridge;

use super::arguments::{Arguments, dtype};
use super::attached;
use super::values::{Members, wrapped};
use crate::arrays::{Given, borrow};
use crate::errors::detached;

fn module(members: Members) -> bridge::Members {
    bridge::Members(members.into_iter().map(|(name, member)| (name, member.0)).collect())
}

#[pyfunction]
pub(super) fn manual_seed(seed: u64) {
    nn::manual_seed(seed);
}

/// The parameters and buffers of a new layer.
#[pyfunction]
pub(super) fn initialize(
    py: Python<'_>,
    layer: &str,
    arguments: Vec<Bound<'_, PyAny>>,
) -> PyResult<Members> {
    let made = || make(layer, &mut Arguments::new(layer, arguments));
    attached(py, || Ok(wrapped(bridge::members(&made()?))))
}

fn make(layer: &str, a: &mut Arguments) -> Result<Box<dyn Module>> {
    macro_rules! convolution {
        ($layer:ty) => {{
            let options = ConvOptions::new();
            let layer = <$layer>::new(a.count()?, a.count()?, a.per_axis()?, a.count()?, options)?;
            Box::new(layer.with_bias(a.flag()?))
        }};
    }
    Ok(match layer {
        "Linear" => Box::new(nn::Linear::new(a.count()?, a.count()?).with_bias(a.flag()?)),
        "Embedding" => {
            let table = nn::Embedding::new(a.count()?, a.count()?);
            let padding = a.optional(Arguments::int)?;
            Box::new(padding.into_iter().try_fold(table, nn::Embedding::with_padding_idx)?)
        }
        "Conv1d" => convolution!(nn::Conv1d),
        "Conv2d" => convolution!(nn::Conv2d),
        "Conv3d" => convolution!(nn::Conv3d),
        "ConvTranspose1d" => convolution!(nn::ConvTranspose1d),
        "ConvTranspose2d" => convolution!(nn::ConvTranspose2d),
        "ConvTranspose3d" => convolution!(nn::ConvTranspose3d),
        "BatchNorm" => Box::new(nn::BatchNorm::new(a.count()?)),
        "GroupNorm" => Box::new(nn::GroupNorm::new(a.count()?, a.count()?)?),
        "LayerNorm" => Box::new(nn::LayerNorm::new(&a.counts()?)),
        "RMSNorm" => Box::new(nn::RMSNorm::new(&a.counts()?)),
        "MultiheadAttention" => {
            Box::new(nn::MultiheadAttention::new(a.count()?, a.count()?)?.with_bias(a.flag()?))
        }
        "GroupedQueryAttention" => {
            let (width, heads, kv_heads, depth) = (a.count()?, a.count()?, a.count()?, a.count()?);
            Box::new(nn::GroupedQueryAttention::new(width, heads, kv_heads, depth, a.flag()?)?)
        }
        "Timesteps" => Box::new(nn::Timesteps::new(a.count()?, TimestepOptions::new())),
        "TimestepEmbedding" => {
            let (inputs, width) = (a.count()?, a.count()?);
            Box::new(nn::TimestepEmbedding::new(inputs, width, a.optional(Arguments::count)?))
        }
        _ => return Err(Error::new(ErrorKind::Internal, format!("no layer is {layer}"))),
    })
}

/// Calls `work` with a module as the one that is running.
#[pyfunction]
pub(super) fn within<'py>(
    label: &str,
    members: Members,
    work: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let _running = nn::enter(label, &module(members));
    work.call0()
}

#[pyfunction]
pub(super) fn convert(py: Python<'_>, members: Members, to: &str) -> PyResult<()> {
    detached(py, || module(members).to(dtype(to)?))
}

#[derive(FromPyObject)]
pub(super) enum State<'py> {
    File(PathBuf),
    Arrays(Vec<Given<'py>>),
}

/// Loads a state dict, and gives the missing and the unexpected names.
#[pyfunction]
pub(super) fn load_state(
    py: Python<'_>,
    members: Members,
    state: State<'_>,
    strict: bool,
) -> PyResult<(Vec<String>, Vec<String>)> {
    let state = match state {
        State::File(path) => detached(py, || tenfuse::files::read_tensors(path))?,
        State::Arrays(arrays) => {
            let arrays = borrow(arrays)?;
            detached(py, || {
                arrays.iter().map(|(name, x)| Ok((name.clone(), x.copied()?))).collect()
            })?
        }
    };
    detached(py, || {
        let module = module(members);
        if strict {
            return module.load_state_dict(&state).map(|()| Default::default());
        }
        module.load_partial_state_dict(&state).map(|names| (names.missing, names.unexpected))
    })
}
