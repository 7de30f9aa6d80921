//! The types that a table's functions take from Python.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple};
use tenfuse::ops::{self, Axes, PerAxis};
use tenfuse::{DType, Error, ErrorKind, Result, Size, Var};

use super::callback::Raised;
use super::{package, values};

/// The type of a parameter, or of a callback's result.
///
/// This takes the place of `FromPyObject`, which we cannot implement for the types of other crates,
/// and whose failures are `TypeError`s.
pub(super) trait Argument: Sized {
    /// Its type in the stubs.
    fn annotation() -> String;

    fn read(value: Value) -> Result<Self>;

    /// The type of a `Vec` of these in the stubs.
    fn list_annotation() -> String {
        format!("{0} | Sequence[{0}]", Self::annotation())
    }

    /// Reads a `Vec` of these. A single value counts as a list of one.
    fn read_list(value: Value) -> Result<Vec<Self>> {
        value.elements().into_iter().map(Self::read).collect()
    }
}

/// An argument as the user wrote it.
pub(super) struct Value<'a, 'py> {
    pub object: Bound<'py, PyAny>,
    pub raised: &'a Raised,
}

impl<'a, 'py> Value<'a, 'py> {
    pub fn new(object: Bound<'py, PyAny>, raised: &'a Raised) -> Self {
        Self { object, raised }
    }

    /// What a function of the package makes of it.
    fn through(self, function: &str) -> Result<Self> {
        let result =
            package(self.object.py()).and_then(|x| x.call_method1(function, (self.object,)));
        Ok(Self::new(self.raised.keep(result)?, self.raised))
    }

    /// The value with native objects for tensors, arrays and sizes, and plain numbers for NumPy's.
    pub fn lowered(self) -> Result<Self> {
        self.through("lower")
    }

    /// The elements of a list or a tuple, or else the value alone.
    pub fn elements(self) -> Vec<Self> {
        let objects = match (self.object.cast::<PyList>(), self.object.cast::<PyTuple>()) {
            (Ok(list), _) => list.iter().collect(),
            (_, Ok(tuple)) => tuple.iter().collect(),
            _ => vec![self.object.clone()],
        };
        objects.into_iter().map(|object| Self::new(object, self.raised)).collect()
    }

    /// The tensor that a lowered value is, if it is one.
    pub fn tensor(&self) -> Option<Var> {
        self.object.cast::<values::Var>().ok().map(|var| var.get().0.clone())
    }

    fn refusal(&self, wanted: &str) -> Error {
        let given = self.tensor().map_or_else(|| format!("{:?}", self.object), |x| x.to_string());
        Error::new(ErrorKind::Input, format!("expected {wanted}, not {given}"))
    }

    fn plain<T: FromPyObjectOwned<'py>>(self, wanted: &str) -> Result<T> {
        let value = self.lowered()?;
        value.object.extract().map_err(|_| value.refusal(wanted))
    }
}

/// Implements [`Argument`] for each `Type: "annotation" = |value| conversion;`.
macro_rules! arguments {
    ($($ty:ty: $annotation:literal = |$value:ident| $read:expr;)+) => {$(
        impl $crate::nn::arguments::Argument for $ty {
            fn annotation() -> String {
                $annotation.into()
            }

            fn read($value: $crate::nn::arguments::Value) -> tenfuse::Result<Self> {
                $read
            }
        }
    )+};
}

pub(super) use arguments;

arguments! {
    bool: "bool" = |value| value.plain("True or False");
    i64: "int" = |value| value.plain("an integer");
    usize: "int" = |value| value.plain::<u32>("a count").map(|count| count as usize);
    f64: "float" = |value| value.plain("a number");
    String: "str" = |value| value.plain("a string");
    Var: "Operand" = |value| operand(&value.lowered()?);
    DType: "DTypeLike" = |value| dtype(&String::read(value.through("type_name")?)?);
    Axes: "Dims" = |value| Ok(Option::<Vec<i64>>::read(value)?.map_or((..).into(), Axes::from));
    PerAxis: "PerAxis" = |value| Vec::<usize>::read(value).map(PerAxis::from);
}

fn operand(value: &Value) -> Result<Var> {
    let object = &value.object;
    let var = if let Ok(size) = object.cast::<values::Size>() {
        Some((&size.get().0).into())
    } else if object.is_instance_of::<PyBool>() {
        object.extract::<bool>().ok().map(Var::from)
    } else if object.is_instance_of::<PyInt>() {
        object.extract::<i64>().ok().map(Var::from)
    } else if let Ok(float) = object.cast::<PyFloat>() {
        Some(float.value().into())
    } else {
        value.tensor()
    };
    var.ok_or_else(|| value.refusal("a tensor, an array or a 64-bit number"))
}

impl Argument for Size {
    fn annotation() -> String {
        "Extent".into()
    }

    /// Reads a number, a name, a size, or a tensor of one integer.
    fn read(value: Value) -> Result<Self> {
        let value = value.lowered()?;
        if let Some(tensor) = value.tensor() {
            return Ok(ops::to_sizes(ops::reshape(tensor, &[]))?.remove(0));
        }
        if let Ok(size) = value.object.cast::<values::Size>() {
            return Ok(size.get().0.clone());
        }
        if value.object.is_instance_of::<PyString>() {
            return Ok(Self::symbol(&value.object.to_string()));
        }
        value.object.extract::<i64>().map(Self::from).map_err(|_| value.refusal("a size"))
    }

    fn list_annotation() -> String {
        "Shape".into()
    }

    /// Reads a list of sizes, or an integer vector.
    fn read_list(value: Value) -> Result<Vec<Self>> {
        let value = value.lowered()?;
        match value.tensor() {
            Some(vector) => ops::to_sizes(vector),
            None => value.elements().into_iter().map(Self::read).collect(),
        }
    }
}

impl<T: Argument> Argument for Option<T> {
    fn annotation() -> String {
        format!("{} | None", T::annotation())
    }

    fn read(value: Value) -> Result<Self> {
        if value.object.is_none() { Ok(None) } else { T::read(value).map(Some) }
    }
}

impl<T: Argument> Argument for Vec<T> {
    fn annotation() -> String {
        T::list_annotation()
    }

    fn read(value: Value) -> Result<Self> {
        T::read_list(value)
    }
}

impl<T: Argument, const N: usize> Argument for [T; N] {
    fn annotation() -> String {
        format!("tuple[{}]", vec![T::annotation(); N].join(", "))
    }

    fn read(value: Value) -> Result<Self> {
        T::read_list(value)?.try_into().map_err(|all: Vec<T>| {
            Error::new(ErrorKind::Input, format!("expected {N} values, not {}", all.len()))
        })
    }
}

/// Reads one of several words, and gives its meaning.
pub(super) fn word<T: Copy>(value: Value, choices: &[(&str, T)]) -> Result<T> {
    choice(&String::read(value)?, choices)
}

/// The meaning of one of several words.
pub(super) fn choice<T: Copy>(given: &str, choices: &[(&str, T)]) -> Result<T> {
    let chosen = choices.iter().find(|(word, _)| *word == given);
    chosen.map(|&(_, meaning)| meaning).ok_or_else(|| {
        let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
        Error::new(ErrorKind::Input, format!("'{given}' is not one of {}", words.join(", ")))
    })
}

pub(super) fn dtype(name: &str) -> Result<DType> {
    let unknown = || Error::new(ErrorKind::Input, format!("no element type is named {name}"));
    DType::from_name(name).ok_or_else(unknown)
}
