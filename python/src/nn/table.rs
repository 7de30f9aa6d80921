//! Tables of typed functions, and the one Python class that calls any of them.
//!
//! A `#[pyfunction]` for each entry would repeat the parsing of arguments and the handling of
//! errors hundreds of times. Here an entry is one small closure, and data that also gives its stub.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tenfuse::{Error, ErrorKind, Result};

use super::arguments::{Argument, Value};
use super::callback::Raised;
use super::{Site, at, attached, package};

/// Declares `TABLE`, in which each entry becomes a Python function.
///
/// ```text
/// sum(x: Var, dim: Axes, keepdim: bool) -> Var;
/// reshape(x: Var, shape: &Vec<Size>) -> Var;
/// rotary_embedding(x: Var, positions: Var; options: RotaryOptions { base: f64 }) -> Var;
/// checkpoint(function: Body) -> Vec<Var> => checkpoint_any(&mut || function.call(()))?;
/// ```
///
/// - An entry calls the function of its name in `tenfuse::ops`, or else the expression after `=>`.
/// - A parameter's type is an [`Argument`], which `&` lends. The result's type is a
///   [`Returned`](super::results::Returned).
/// - A struct of options follows a `;`, and is passed last, by reference. Each field that it lists
///   is a keyword-only parameter. `dropout_p as dropout: f64` gives a field another name in Python.
///
/// Errors name the parameters, so name them as the public function does.
macro_rules! table {
    ($(
        $name:ident(
            $($parameter:ident: $(& $($lifetime:lifetime)?)? $ty:path),*
            $(; $options:ident: $options_ty:ty {
                $($keyword:ident $(as $field:ident)?: $keyword_ty:ty),+ $(,)?
            })*
        ) -> $result:ty $(=> $body:expr)?;
    )+) => {
        pub(super) const TABLE: &[$crate::nn::table::Entry] = &[$($crate::nn::table::Entry {
            name: stringify!($name),
            positional: &[$(table!(@declare $parameter $ty)),*],
            keywords: &[$($(table!(@declare $keyword $keyword_ty),)+)*],
            result: <$result as $crate::nn::results::Returned>::annotation,
            run: |call| {
                // `$lifetime` is always empty. A macro can repeat `&` only beside some variable.
                $(let $parameter = $(& $($lifetime)?)? call.read::<$ty>()?;)*
                $(
                    let $options = <$options_ty>::new();
                    $(let $options = table!(
                        @set $options, call.read::<$keyword_ty>()?, $($field)? $keyword
                    );)+
                )*
                let result: $result = table!(@call $name($($parameter,)* $(&$options,)*) $($body)?);
                call.raised.keep($crate::nn::results::Returned::give(result, call.py))
            },
        }),+];
    };
    (@declare $name:ident $ty:ty) => {
        (stringify!($name), <$ty as $crate::nn::arguments::Argument>::annotation)
    };
    (@set $options:ident, $value:expr, $field:ident $($keyword:ident)?) => {
        $options.$field($value)
    };
    (@call $name:ident $arguments:tt) => { tenfuse::ops::$name $arguments };
    (@call $name:ident $arguments:tt $body:expr) => { $body };
}

pub(super) use table;

/// Gives a type as Python spells it.
type Annotation = fn() -> String;

/// What [`table!`] makes of one line.
pub(super) struct Entry {
    pub name: &'static str,
    pub positional: &'static [(&'static str, Annotation)],
    pub keywords: &'static [(&'static str, Annotation)],
    pub result: Annotation,
    pub run: for<'py> fn(&mut Call<'py>) -> Result<Bound<'py, PyAny>>,
}

/// The arguments that an entry has yet to read, with the names of their parameters.
pub(super) struct Call<'py> {
    pub py: Python<'py>,
    pub raised: Raised,
    rest: std::vec::IntoIter<(&'static str, Bound<'py, PyAny>)>,
}

impl Call<'_> {
    /// Converts the next argument. Entries share one copy of this for each type.
    #[inline(never)]
    pub fn read<T: Argument>(&mut self) -> Result<T> {
        let (name, object) = self.rest.next().expect("each parameter was given an argument");
        T::read(Value::new(object, &self.raised))
            .map_err(|e| e.at(format_args!("argument '{name}'")))
    }
}

/// Whether functions add to the trace in progress, and so need one.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Trace,
    Anywhere,
}

/// An entry of a table, for Python to call.
#[pyclass(frozen, module = "tenfuse._native")]
struct Function {
    entry: &'static Entry,
    scope: Scope,
}

impl Function {
    /// Gives each parameter its argument. Only the package calls, so a mismatch is our bug.
    fn bind<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Vec<(&'static str, Bound<'py, PyAny>)>> {
        let Entry { positional, keywords, .. } = self.entry;
        let mut in_order = args.iter().take(positional.len());
        let by_name = |name| kwargs?.get_item(name).ok().flatten();
        let bound = (positional.iter().chain(*keywords))
            .map(|&(name, _)| Some((name, in_order.next().or_else(|| by_name(name))?)));
        let count = args.len() + kwargs.map_or(0, |kwargs| kwargs.len());
        bound.collect::<Option<Vec<_>>>().filter(|bound| bound.len() == count).ok_or_else(|| {
            Error::new(ErrorKind::Internal, format!("the call does not fit {}", self.signature()))
        })
    }
}

#[pymethods]
impl Function {
    #[getter(__name__)]
    fn name(&self) -> &'static str {
        self.entry.name.trim_start_matches("r#")
    }

    /// The parameters and the result, as a stub declares them.
    #[getter]
    fn signature(&self) -> String {
        let Entry { positional, keywords, result, .. } = self.entry;
        let declare = |(name, annotation): &(&str, Annotation)| format!("{name}: {}", annotation());
        let mut parameters: Vec<String> = positional.iter().map(declare).collect();
        parameters.extend(keywords.first().map(|_| "*".to_owned()));
        parameters.extend(keywords.iter().map(declare));
        format!("({}) -> {}", parameters.join(", "), result())
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, raised) = (args.py(), Raised::default());
        let site: Site = package(py)?.call_method0("site")?.extract()?;
        // If an operation fails, `at` raises the trace's error in place of this one. That error has
        // its own location, which also lists the operands.
        let locate =
            |error: Error| error.at(format_args!("{}:{}: {}", site.0, site.1, self.name()));
        let run = || {
            let rest = self.bind(args, kwargs).map_err(locate)?.into_iter();
            (self.entry.run)(&mut Call { py, raised: raised.clone(), rest }).map_err(locate)
        };
        raised.or(match self.scope {
            Scope::Trace => at(py, site.clone(), run),
            Scope::Anywhere => attached(py, run),
        })
    }
}

/// Adds the module `tenfuse._native.{name}`, with a function for each entry of the tables.
pub(super) fn add_module(
    native: &Bound<'_, PyModule>,
    name: &str,
    scope: Scope,
    tables: &[&'static [Entry]],
) -> PyResult<()> {
    let module = PyModule::new(native.py(), &format!("tenfuse._native.{name}"))?;
    for entry in tables.iter().copied().flatten() {
        let function = Function { entry, scope };
        module.add(function.name(), function)?;
    }
    native.add(name, module)
}
