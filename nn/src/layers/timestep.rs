//! The time conditioning of diffusion models, named as in diffusers.

use tenfuse_ir::error;

use super::{Init, Layer, Linear, Parameter, Role, enter, module};
use crate::Var;
use crate::ops::{self, TimestepOptions};
use crate::step::step;

/// [`ops::timestep_embedding`], in the type that [`Module::to`](super::Module::to) last set.
#[derive(Debug)]
pub struct Timesteps {
    width: usize,
    options: TimestepOptions,
    /// An empty buffer, through which `to` reaches the type of the result.
    result_type: Parameter,
}

module!(Timesteps { result_type });

impl Timesteps {
    /// Makes one.
    pub fn new(width: usize, options: TimestepOptions) -> Self {
        let result_type = Parameter::initialized(&[0], Init::Constant(0.0));
        result_type.set_role(Role::Transient);
        result_type.convert(options.dtype).expect("there are no elements to allocate");
        Self { width, options, result_type }
    }
}

impl Layer for Timesteps {
    #[track_caller]
    fn forward(&self, t: &Var) -> Var {
        let _running = enter("timesteps", self);
        let options = self.options.clone().dtype(self.result_type.ty().dtype);
        ops::timestep_embedding(t, self.width, &options)
    }
}

/// Linear, SiLU and Linear, on the result of [`Timesteps`].
#[derive(Debug)]
#[non_exhaustive]
pub struct TimestepEmbedding {
    /// The first layer.
    pub linear_1: Linear,
    /// The projection of a condition.
    pub cond_proj: Option<Linear>,
    /// The second layer.
    pub linear_2: Linear,
}

module!(TimestepEmbedding { linear_1, cond_proj, linear_2 });

impl TimestepEmbedding {
    /// Makes one, with a projection for a condition if that has a width.
    pub fn new(inputs: usize, width: usize, condition: Option<usize>) -> Self {
        Self {
            linear_1: Linear::new(inputs, width),
            cond_proj: condition.map(|condition| Linear::new(condition, inputs).with_bias(false)),
            linear_2: Linear::new(width, width),
        }
    }

    /// As [`Layer::forward`], after adding the projected condition.
    #[track_caller]
    pub fn forward_with(&self, sample: &Var, condition: &Var) -> Var {
        let _running = enter("timestep_embedding", self);
        let sum = step("cond_proj", [sample.into(), condition.into()], |[x, y]| {
            let projection = self.cond_proj.as_ref();
            let missing = || error!(Model, "the module was made without a condition");
            Ok(x + projection.ok_or_else(missing)?.forward(y))
        });
        self.forward(&sum)
    }
}

impl Layer for TimestepEmbedding {
    #[track_caller]
    fn forward(&self, sample: &Var) -> Var {
        let _running = enter("timestep_embedding", self);
        let sample = ops::cast_like(sample, &self.linear_1.weight);
        self.linear_2.forward(&ops::silu(self.linear_1.forward(&sample)))
    }
}
