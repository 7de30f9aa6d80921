//! Convolution and pooling over `N` image axes.

use tenfuse_ir::{Result, ensure};

use super::{Layer, Parameter, by_fan_in, enter, module, optional};
use crate::Var;
use crate::ops::{self, ConvOptions, PerAxis, PoolOptions};

/// The weight and the bias of a convolution. The weight's first axis has all of the `whole` channels,
/// and its second one group's share of the `split` ones.
fn filters(
    [whole, split]: [usize; 2],
    outputs: usize,
    window: Vec<usize>,
    groups: usize,
) -> Result<(Parameter, Parameter)> {
    let divides = groups > 0 && whole.is_multiple_of(groups) && split.is_multiple_of(groups);
    ensure!(divides, Input, "{whole} and {split} channels do not divide into {groups} groups");
    let shape = [vec![whole, split / groups], window].concat();
    let init = by_fan_in(shape[1..].iter().map(|&size| size as f64).product());
    Ok((Parameter::initialized(&shape, init), Parameter::initialized(&[outputs], init)))
}

macro_rules! convolutions {
    ($($name:ident $op:ident |$inputs:ident, $outputs:ident| $channels:expr;)+) => {$(
        #[doc = concat!("[`ops::", stringify!($op), "`] over `N` image axes.")]
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $name<const N: usize> {
            /// The filters.
            pub weight: Parameter,
            /// `[outputs]`.
            pub bias: Option<Parameter>,
            /// The number of groups that the channels are split into.
            pub groups: usize,
            /// The geometry.
            pub options: ConvOptions,
        }

        module!($name<const N> { weight, bias });

        impl<const N: usize> $name<N> {
            /// Makes one with a bias.
            pub fn new(
                $inputs: usize,
                $outputs: usize,
                window: impl Into<PerAxis>,
                groups: usize,
                options: ConvOptions,
            ) -> Result<Self> {
                let window = window.into().each("window", N, 1)?;
                let (weight, bias) = filters($channels, $outputs, window, groups)?;
                Ok(Self { weight, bias: Some(bias), groups, options })
            }

            /// Keeps the bias or drops it.
            #[must_use]
            pub fn with_bias(self, bias: bool) -> Self {
                Self { bias: self.bias.filter(|_| bias), ..self }
            }
        }

        impl<const N: usize> Layer for $name<N> {
            #[track_caller]
            fn forward(&self, x: &Var) -> Var {
                let _running = enter(stringify!($op), self);
                ops::$op(x, &self.weight, optional(&self.bias), self.groups, &self.options)
            }
        }
    )+};
}

convolutions! {
    Conv conv |inputs, outputs| [outputs, inputs];
    ConvTranspose conv_transpose |inputs, outputs| [inputs, outputs];
}

macro_rules! pools {
    ($($name:ident $op:ident;)+) => {$(
        #[doc = concat!("[`ops::", stringify!($op), "`] over `N` image axes.")]
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct $name<const N: usize> {
            /// The size of a window.
            pub window: [usize; N],
            /// The rest of the geometry.
            pub options: PoolOptions,
        }

        module!($name<const N> {});

        impl<const N: usize> $name<N> {
            /// Makes one.
            pub fn new(window: [usize; N], options: PoolOptions) -> Self {
                Self { window, options }
            }
        }

        impl<const N: usize> Layer for $name<N> {
            #[track_caller]
            fn forward(&self, x: &Var) -> Var {
                ops::$op(x, &self.window, &self.options)
            }
        }
    )+};
}

pools! {
    MaxPool max_pool;
    AvgPool avg_pool;
}

/// [`ops::adaptive_avg_pool`] to these sizes.
#[derive(Clone, Debug)]
pub struct AdaptiveAvgPool<const N: usize>([usize; N]);

module!(AdaptiveAvgPool<const N> {});

impl<const N: usize> AdaptiveAvgPool<N> {
    /// Makes one.
    pub fn new(sizes: [usize; N]) -> Self {
        Self(sizes)
    }
}

impl<const N: usize> Layer for AdaptiveAvgPool<N> {
    #[track_caller]
    fn forward(&self, x: &Var) -> Var {
        ops::adaptive_avg_pool(x, &self.0)
    }
}

macro_rules! aliases {
    ($($general:ident: $one:ident $two:ident $three:ident;)+) => {$(
        #[doc = concat!("[`", stringify!($general), "`] over one axis.")]
        pub type $one = $general<1>;
        #[doc = concat!("[`", stringify!($general), "`] over two axes.")]
        pub type $two = $general<2>;
        #[doc = concat!("[`", stringify!($general), "`] over three axes.")]
        pub type $three = $general<3>;
    )+};
}

aliases! {
    Conv: Conv1d Conv2d Conv3d;
    ConvTranspose: ConvTranspose1d ConvTranspose2d ConvTranspose3d;
    MaxPool: MaxPool1d MaxPool2d MaxPool3d;
    AvgPool: AvgPool1d AvgPool2d AvgPool3d;
    AdaptiveAvgPool: AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d;
}
