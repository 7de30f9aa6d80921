//! The trigonometric and hyperbolic functions that are not primitives.

use tenfuse::Var;

use crate::nn::table::table;

table! {
    tan(x: Var) -> Var;
    asin(x: Var) -> Var;
    acos(x: Var) -> Var;
    atan(x: Var) -> Var;
    atan2(y: Var, x: Var) -> Var;
    sinh(x: Var) -> Var;
    cosh(x: Var) -> Var;
    asinh(x: Var) -> Var;
    acosh(x: Var) -> Var;
    atanh(x: Var) -> Var;
}
