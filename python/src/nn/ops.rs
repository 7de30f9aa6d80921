//! The table of operations. The package gives each its signature and its documentation.

use pyo3::prelude::*;
use tenfuse::nn::{MultiheadAttention, MultiheadOptions};
use tenfuse::ops::{
    self, AttentionOptions, ConvOptions, CrossEntropyOptions, HeadOptions, InterpolateOptions,
    Interpolation, PadMode, PoolOptions, Reduction, Resize, RotaryOptions, TimestepOptions,
};
use tenfuse::{Error, ErrorKind, Result, Var};

use super::arguments::Arguments;
use super::values::{self, Extent};
use super::{Site, at};

#[derive(IntoPyObject)]
pub(super) enum Item {
    Var(values::Var),
    Size(Extent),
}

/// Applies an operation, and gives its results.
#[pyfunction]
pub(super) fn apply(
    py: Python<'_>,
    site: Site,
    name: &str,
    arguments: Vec<Bound<'_, PyAny>>,
) -> PyResult<Vec<Item>> {
    let a = &mut Arguments::new(name, arguments);
    at(py, site, || {
        if name == "to_sizes" {
            return Ok(a.sizes()?.into_iter().map(|size| Item::Size(size.into())).collect());
        }
        Ok(several(name, a)?.into_iter().map(|var| Item::Var(values::Var(var))).collect())
    })
}

fn several(name: &str, a: &mut Arguments) -> Result<Vec<Var>> {
    Ok(match name {
        "chunk" => ops::chunk(a.var()?, a.count()?, a.int()?),
        "sort" => ops::sort(a.var()?, a.int()?, a.flag()?).into(),
        "split" => ops::split(a.var()?, &a.sizes()?, a.int()?),
        "topk" => ops::topk(a.var()?, a.size()?, a.int()?, a.flag()?).into(),
        "multi_head_attention" => {
            let (query, key, value, heads) = (a.var()?, a.var()?, a.var()?, a.count()?);
            let options = HeadOptions::new().attention(a.attention()?).past(a.cache()?);
            let rotary = a.flag()?.then_some(a.rotary()?);
            let options = options.rotary(rotary).positions(a.maybe()?);
            let (result, [keys, values]) =
                ops::multi_head_attention(query, key, value, heads, &options);
            vec![result, keys, values]
        }
        "MultiheadAttention" => {
            let (inputs, projection) = ([a.var()?, a.var()?, a.var()?], (a.var()?, a.maybe()?));
            let (heads, dropout) = (a.count()?, a.float()?);
            let options =
                MultiheadOptions::new().key_padding_mask(a.maybe()?).attn_mask(a.maybe()?);
            let options = options.is_causal(a.flag()?).past(a.cache()?);
            MultiheadAttention::attend(inputs.each_ref(), projection, heads, dropout, &options)
                .into()
        }
        _ => vec![single(name, a)?],
    })
}

/// Each line has the readers of some arguments, and the operations that take those.
macro_rules! table {
    ($name:ident, $a:ident; $($readers:tt: $($op:ident)+;)+) => {
        match $name {
            $($(_ if $name == stringify!($op).trim_start_matches("r#") => table!(@call $op $a $readers),)+)+
            _ => return Err(Error::new(ErrorKind::Internal, format!("no operation is {}", $name))),
        }
    };
    (@call $op:ident $a:ident ($($readers:tt)+)) => { table!(@read $op $a [] $($readers)+,) };
    (@read $op:ident $a:ident [$($read:expr,)*]) => { ops::$op($($read),*) };
    (@read $op:ident $a:ident [$($read:tt)*] &$reader:ident, $($rest:tt)*) => {
        table!(@read $op $a [$($read)* &$a.$reader()?,] $($rest)*)
    };
    (@read $op:ident $a:ident [$($read:tt)*] $reader:ident, $($rest:tt)*) => {
        table!(@read $op $a [$($read)* $a.$reader()?,] $($rest)*)
    };
}

fn single(name: &str, a: &mut Arguments) -> Result<Var> {
    Ok(table! { name, a;
        (var): abs bitwise_not ceil cos erf exp expm1 floor gelu gelu_tanh hardsigmoid hardswish
            isfinite isinf isnan log log1p logsigmoid mish neg nonzero ones_like reciprocal relu
            relu6 round rsqrt shape_of sigmoid sign silu sin softplus sqrt square stop_gradient tanh
            zeros_like;
        (var, var): add bitwise_and bitwise_or bitwise_xor clip_max clip_min div eq floor_divide fmod
            full_like ge gt le lt matmul maximum minimum mul ne pow remainder sub;
        (var, var, var): clip masked_fill r#where;
        (var, dtype): cast;
        (var, float): dropout elu leaky_relu;
        (var, int): cumprod cumsum unsqueeze;
        (var, int, int): flatten transpose;
        (var, int, flag): argmax argmin argsort;
        (var, axes): flip log_softmax softmax squeeze;
        (var, axes, flag): all amax amin any logsumexp mean norm prod sum;
        (var, axes, int, flag): std var;
        (var, axes, float): l2_normalize;
        (var, size): one_hot tril triu;
        (var, size, int): repeat_interleave roll;
        (var, &sizes): broadcast_to expand reshape tile;
        (var, &ints): permute;
        (var, int, &sizes): unflatten;
        (var, int, size, size): narrow;
        (var, int, var): gather index_select;
        (var, int, var, var): scatter scatter_add;
        (var, &subscript): index;
        (var, &subscript, var, flag): index_put;
        (&vars, int): concat stack;
        (&sizes, dtype): ones zeros;
        (&sizes, var): full;
        (size, size, int): arange;
        (size, dtype): eye;
        (&text, &vars): einsum;
        (var, var, maybe): linear;
        (var, var, row): embedding;
        (var, &sizes, pad_mode): pad;
        (var, &resize, &interpolation): interpolate;
        (var, var, maybe, count, &convolution): conv conv_transpose;
        (var, &counts, &pooling): avg_pool max_pool;
        (var, &counts): adaptive_avg_pool;
        (var, &sizes, maybe, maybe, float): layer_norm;
        (var, &sizes, maybe, float): rms_norm;
        (var, count, maybe, maybe, float): group_norm;
        (var, maybe, maybe, float): instance_norm;
        (var, var, var, maybe, maybe, float, float): batch_norm;
        (var, var, var, &attention): scaled_dot_product_attention;
        (var, var, &rotary): rotary_embedding;
        (var, count, &timesteps): timestep_embedding;
        (var, var, reduction): binary_cross_entropy l1_loss mse_loss;
        (var, var, maybe, reduction): binary_cross_entropy_with_logits;
        (var, var, &classes): cross_entropy;
    })
}

/// Readers for the options, each of which takes several arguments.
impl Arguments<'_, '_> {
    fn row(&mut self) -> Result<Option<i64>> {
        self.optional(Self::int)
    }

    fn pad_mode(&mut self) -> Result<PadMode> {
        let constant = PadMode::Constant(self.float()?);
        self.word(&[
            ("constant", constant),
            ("reflect", PadMode::Reflect),
            ("replicate", PadMode::Replicate),
            ("circular", PadMode::Circular),
        ])
    }

    fn resize(&mut self) -> Result<Resize> {
        match (self.optional(Self::sizes)?, self.optional(|a| a.list(Self::float))?) {
            (Some(sizes), None) => Ok(Resize::To(sizes)),
            (None, Some(factors)) => Ok(Resize::By(factors)),
            _ => {
                Err(Error::new(ErrorKind::Input, "interpolate takes one of size and scale_factor"))
            }
        }
    }

    fn interpolation(&mut self) -> Result<InterpolateOptions> {
        let mode = self.word(&[
            ("nearest", Interpolation::Nearest),
            ("nearest-exact", Interpolation::NearestExact),
            ("linear", Interpolation::Linear),
            ("bilinear", Interpolation::Linear),
            ("trilinear", Interpolation::Linear),
            ("bicubic", Interpolation::Cubic),
        ])?;
        Ok(InterpolateOptions::new().mode(mode).align_corners(self.flag()?).antialias(self.flag()?))
    }

    fn convolution(&mut self) -> Result<ConvOptions> {
        let options = ConvOptions::new().stride(self.per_axis()?).padding(self.per_axis()?);
        let options = options.same_padding(self.flag()?).dilation(self.per_axis()?);
        Ok(options.output_padding(self.per_axis()?))
    }

    fn pooling(&mut self) -> Result<PoolOptions> {
        let options = PoolOptions::new().stride(self.optional(Self::per_axis)?);
        let options = options.padding(self.per_axis()?).dilation(self.per_axis()?);
        Ok(options.ceil_mode(self.flag()?).count_include_pad(self.flag()?))
    }

    fn attention(&mut self) -> Result<AttentionOptions> {
        let options = AttentionOptions::new().mask(self.maybe()?).dropout(self.float()?);
        Ok(options.is_causal(self.flag()?).scale(self.optional(Self::float)?))
    }

    fn rotary(&mut self) -> Result<RotaryOptions> {
        let options = RotaryOptions::new().base(self.float()?).interleaved(self.flag()?);
        Ok(options.dim(self.optional(Self::count)?))
    }

    fn timesteps(&mut self) -> Result<TimestepOptions> {
        let options = TimestepOptions::new().flip_sin_to_cos(self.flag()?);
        let options = options.downscale_freq_shift(self.float()?).scale(self.float()?);
        Ok(options.max_period(self.float()?).dtype(self.dtype()?))
    }

    fn reduction(&mut self) -> Result<Reduction> {
        self.word(&[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)])
    }

    fn classes(&mut self) -> Result<CrossEntropyOptions> {
        let options = CrossEntropyOptions::new().weight(self.maybe()?).ignore_index(self.int()?);
        Ok(options.reduction(self.reduction()?).label_smoothing(self.float()?))
    }
}
