//! Layers without parameters, for use in a [`Sequential`](super::Sequential).

use super::{Layer, module};
use crate::{Var, ops};

macro_rules! layers {
    ($($name:ident $(($($field:tt: $ty:ty),+))? = $op:ident $($note:literal)?;)+) => {$(
        #[doc = concat!("[`ops::", stringify!($op), "`]", $(", with ", $note,)? ".")]
        #[derive(Clone, Copy, Debug)]
        pub struct $name $(($(pub $ty),+))?;

        module!($name {});

        impl Layer for $name {
            #[track_caller]
            fn forward(&self, x: &Var) -> Var {
                ops::$op(x $($(, self.$field)+)?)
            }
        }
    )+};
}

layers! {
    ReLU = relu;
    ReLU6 = relu6;
    GELU = gelu;
    GELUTanh = gelu_tanh;
    SiLU = silu;
    Mish = mish;
    Sigmoid = sigmoid;
    Tanh = tanh;
    Softplus = softplus;
    Hardsigmoid = hardsigmoid;
    Hardswish = hardswish;
    LeakyReLU(0: f64) = leaky_relu "this negative slope";
    ELU(0: f64) = elu "this alpha";
    SELU = selu;
    Softsign = softsign;
    CELU(0: f64) = celu "this alpha";
    Softshrink(0: f64) = softshrink "this lambda";
    Hardshrink(0: f64) = hardshrink "this lambda";
    Threshold(0: f64, 1: f64) = threshold "this threshold and value";
    GLU(0: i64) = glu "this axis";
    PixelShuffle(0: usize) = pixel_shuffle "this factor";
    PixelUnshuffle(0: usize) = pixel_unshuffle "this factor";
    LocalResponseNorm(0: usize, 1: f64, 2: f64, 3: f64) = local_response_norm "this size, alpha, beta and k";
    Softmax(0: i64) = softmax "this axis";
    LogSoftmax(0: i64) = log_softmax "this axis";
    Dropout(0: f64) = dropout "this share to drop";
    Flatten(0: i64, 1: i64) = flatten "these first and last axes";
}
