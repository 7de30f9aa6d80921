//! ATen's conventions for each operator: its name, arguments and defaults. What it computes is in
//! `tenfuse_ops`. One importer serves all the overloads of a name.

mod activation;
mod attention;
pub(crate) mod complex;
mod create;
mod derived;
mod diagonal;
mod fourier;
mod index;
mod join;
mod linear;
mod loss;
mod normalize;
mod number;
mod pointwise;
mod prelude;
mod recurrent;
mod reduce;
mod resample;
mod transformer;
mod view;
mod window;

use tenfuse_ir::{Builder, Result, Value};

use crate::call::Call;

/// Adds the nodes for one use of an operator, and returns its result or [gives](Call::give) several.
type Import = fn(&mut Builder, &mut Call<'_>) -> Result<Value>;

/// How an operator relates to the memory of its first operand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Aliasing {
    Never,
    /// Its results are views.
    Always,
    /// Its result is a view if strides can describe that, as with `reshape`.
    IfItCan,
    /// Its result is the operand, unless the type or the layout changes.
    IfUnchanged,
    /// Its result is a view of the operand's whole storage, which it is given with its layout.
    Storage,
    /// It is given the operand's layout, and shares nothing.
    Layout,
}

pub(crate) struct Operator<'a> {
    pub name: &'a str,
    pub import: Import,
    pub aliasing: Aliasing,
    pub in_place: bool,
}

const FAMILIES: [fn(&str) -> Option<Import>; 17] = [
    complex::find,
    fourier::find,
    diagonal::find,
    transformer::find,
    pointwise::find,
    activation::find,
    linear::find,
    normalize::find,
    attention::find,
    window::find,
    reduce::find,
    create::find,
    join::find,
    index::find,
    resample::find,
    loss::find,
    recurrent::find,
];

/// Whether an operator brings its operands to one type, even if it writes into a narrower one.
pub(crate) fn promotes(name: &str) -> bool {
    name != "masked_fill" && pointwise::find(name).or_else(|| pointwise::dunder(name)).is_some()
}

/// The importer of an operator such as `aten.add`, `aten.add_` or `aten.view_copy`.
pub(crate) fn find(operator: &str) -> Option<Operator<'_>> {
    let plain = |name, import, aliasing| Operator { name, import, aliasing, in_place: false };
    let (space, name) = operator.split_once('.')?;
    if let Some((import, aliasing)) = number::find(space, name) {
        return Some(plain(name, import, aliasing));
    }
    let is_shared = space == "prims" && pointwise::PRIMS.contains(&name);
    let exact = |name| {
        let other = || Some((FAMILIES.iter().find_map(|find| find(name))?, Aliasing::Never));
        let is_view = matches!(name, "view_as_real" | "view_as_complex" | "imag" | "_conj");
        let complex_view = || Some((complex::find(name).filter(|_| is_view)?, Aliasing::Always));
        view::find(name)
            .or_else(complex_view)
            .or_else(other)
            .map(|(import, aliasing)| plain(name, import, aliasing))
    };
    if space != "aten" && !is_shared {
        return None;
    }
    exact(name).or_else(|| match (name.strip_suffix('_'), name.strip_suffix("_copy")) {
        (Some(_), _) if name.starts_with("__i") => {
            let name = ["and", "or", "xor", "lshift", "rshift"]
                .into_iter()
                .find(|x| name[3..].starts_with(x))?;
            Some(Operator {
                in_place: true,
                ..plain(name, pointwise::dunder(name)?, Aliasing::Never)
            })
        }
        (Some(name), _) => Some(Operator { in_place: true, ..exact(name)? }),
        (_, Some(name)) => exact(name)
            .filter(|x| x.aliasing == Aliasing::Always)
            .map(|x| Operator { aliasing: Aliasing::Never, ..x }),
        _ => None,
    })
}
