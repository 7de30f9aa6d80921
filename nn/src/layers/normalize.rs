//! Normalisation layers.

use tenfuse_ir::{DType, Result, Scalar, Size, Tensor, ensure};

use super::{Init, Layer, Parameter, Role, enter, module, optional};
use crate::{Var, ops};

fn filled(shape: &[usize], value: f64) -> Parameter {
    Parameter::initialized(shape, Init::Constant(value))
}

fn sizes(shape: &[usize]) -> Vec<Size> {
    shape.iter().map(|&size| size.into()).collect()
}

/// Declares a layer with a weight and an epsilon, and with any other fields that are listed.
macro_rules! normalization {
    ($(#[$doc:meta])+ $name:ident { $($(#[$field_doc:meta])* $vis:vis $field:ident: $ty:ty,)+ }) => {
        $(#[$doc])+
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $name {
            /// The factors on the result.
            pub weight: Option<Parameter>,
            /// What is added under the square root, which by default is as in PyTorch.
            pub eps: f64,
            $($(#[$field_doc])* $vis $field: $ty,)+
        }

        impl $name {
            /// Changes the epsilon.
            #[must_use]
            pub fn with_eps(self, eps: f64) -> Self {
                Self { eps, ..self }
            }
        }
    };
}

const EPS: f64 = 1e-5;

normalization! {
    /// [`ops::layer_norm`].
    LayerNorm {
        /// What is added to the result.
        pub bias: Option<Parameter>,
        shape: Vec<Size>,
    }
}

module!(LayerNorm { weight, bias });

impl LayerNorm {
    /// Makes one for last axes of this shape.
    pub fn new(shape: &[usize]) -> Self {
        let (weight, bias) = (Some(filled(shape, 1.0)), Some(filled(shape, 0.0)));
        Self { weight, bias, eps: EPS, shape: sizes(shape) }
    }
}

impl Layer for LayerNorm {
    #[track_caller]
    fn forward(&self, x: &Var) -> Var {
        let _running = enter("layer_norm", self);
        ops::layer_norm(x, &self.shape, optional(&self.weight), optional(&self.bias), self.eps)
    }
}

normalization! {
    /// [`ops::rms_norm`].
    RMSNorm {
        shape: Vec<Size>,
    }
}

module!(RMSNorm { weight });

impl RMSNorm {
    /// Makes one for last axes of this shape.
    pub fn new(shape: &[usize]) -> Self {
        Self { weight: Some(filled(shape, 1.0)), eps: f32::EPSILON.into(), shape: sizes(shape) }
    }
}

impl Layer for RMSNorm {
    #[track_caller]
    fn forward(&self, x: &Var) -> Var {
        let _running = enter("rms_norm", self);
        ops::rms_norm(x, &self.shape, optional(&self.weight), self.eps)
    }
}

normalization! {
    /// [`ops::group_norm`].
    GroupNorm {
        /// What is added to the result.
        pub bias: Option<Parameter>,
        groups: usize,
    }
}

module!(GroupNorm { weight, bias });

impl GroupNorm {
    /// Makes one.
    pub fn new(groups: usize, channels: usize) -> Result<Self> {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        ensure!(divides, Input, "{channels} channels do not divide into {groups} groups");
        let (weight, bias) = (Some(filled(&[channels], 1.0)), Some(filled(&[channels], 0.0)));
        Ok(Self { weight, bias, eps: EPS, groups })
    }
}

impl Layer for GroupNorm {
    #[track_caller]
    fn forward(&self, x: &Var) -> Var {
        let _running = enter("group_norm", self);
        ops::group_norm(x, self.groups, optional(&self.weight), optional(&self.bias), self.eps)
    }
}

normalization! {
    /// [`ops::batch_norm`], for any number of image axes.
    BatchNorm {
        /// What is added to the result.
        pub bias: Option<Parameter>,
        /// The mean of each channel.
        pub running_mean: Parameter,
        /// The variance of each channel.
        pub running_var: Parameter,
        /// Unused, but PyTorch's checkpoints have it.
        pub num_batches_tracked: Parameter,
        /// The weight of a batch's statistics in the running ones.
        pub momentum: f64,
    }
}

module!(BatchNorm { weight, bias, running_mean, running_var, num_batches_tracked });

impl BatchNorm {
    /// Makes one.
    pub fn new(channels: usize) -> Self {
        let each = |value| filled(&[channels], value);
        let buffer = |parameter: Parameter| {
            parameter.set_role(Role::Buffer);
            parameter
        };
        let count = Tensor::from(Scalar::from_int(DType::I64, 0));
        Self {
            weight: Some(each(1.0)),
            bias: Some(each(0.0)),
            running_mean: buffer(each(0.0)),
            running_var: buffer(each(1.0)),
            num_batches_tracked: buffer(Parameter::new(count)),
            eps: EPS,
            momentum: 0.1,
        }
    }
}

impl Layer for BatchNorm {
    #[track_caller]
    fn forward(&self, x: &Var) -> Var {
        let _running = enter("batch_norm", self);
        let (weight, bias) = (optional(&self.weight), optional(&self.bias));
        let (mean, variance) = (&self.running_mean, &self.running_var);
        ops::batch_norm(x, mean, variance, weight, bias, self.momentum, self.eps)
    }
}
