//! Losses as modules.

use super::module;
use crate::Var;
use crate::ops::{self, CrossEntropyOptions, Reduction};
use crate::options::options;

macro_rules! losses {
    ($($name:ident = $op:ident($($field:ident: $ty:ty = $default:expr, $doc:literal)?);)+) => {$(
        options! {
            #[doc = concat!("[`ops::", stringify!($op), "`].")]
            $name {
                $(#[doc = $doc] $field: $ty = $default,)?
                /// How the losses of the elements combine.
                reduction: Reduction = Reduction::Mean,
            }
        }

        module!($name {});

        impl $name {
            /// The loss, within a trace.
            #[track_caller]
            pub fn forward(&self, input: &Var, target: &Var) -> Var {
                ops::$op(input, target, $(self.$field.clone(),)? self.reduction)
            }
        }
    )+};
}

losses! {
    MSELoss = mse_loss();
    L1Loss = l1_loss();
    BCELoss = binary_cross_entropy();
    BCEWithLogitsLoss = binary_cross_entropy_with_logits(
        pos_weight: Option<Var> = None, "The factor on the loss of positive targets."
    );
}

macro_rules! class_losses {
    ($($name:ident = $op:ident;)+) => {$(
        #[doc = concat!("[`ops::", stringify!($op), "`].")]
        #[derive(Clone, Debug, Default)]
        pub struct $name(CrossEntropyOptions);

        module!($name {});

        impl $name {
            /// Makes one.
            pub fn new(options: CrossEntropyOptions) -> Self {
                Self(options)
            }

            /// The loss, within a trace.
            #[track_caller]
            pub fn forward(&self, input: &Var, target: &Var) -> Var {
                ops::$op(input, target, &self.0)
            }
        }
    )+};
}

class_losses! {
    CrossEntropyLoss = cross_entropy;
    NLLLoss = nll_loss;
}
