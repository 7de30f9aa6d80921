//! Reading the arguments of an operation or a layer, in order.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString};
use tenfuse::ops::{self, Axes, Index, PerAxis};
use tenfuse::{DType, Error, ErrorKind, Result, Size, Var};

use super::values;

/// The meaning of one of several words.
pub(super) fn choice<T: Copy>(given: &str, choices: &[(&str, T)]) -> Result<T> {
    let chosen = choices.iter().find(|(word, _)| *word == given);
    chosen.map(|&(_, meaning)| meaning).ok_or_else(|| {
        let words: Vec<&str> = choices.iter().map(|&(word, _)| word).collect();
        Error::new(ErrorKind::Input, format!("'{given}' is not one of {}", words.join(", ")))
    })
}

/// Values as the package lowers them: numbers, strings, `None`, native objects, and lists of those.
pub(super) struct Arguments<'a, 'py> {
    name: &'a str,
    rest: std::vec::IntoIter<Bound<'py, PyAny>>,
}

impl<'a, 'py> Arguments<'a, 'py> {
    pub fn new(name: &'a str, values: Vec<Bound<'py, PyAny>>) -> Self {
        Self { name, rest: values.into_iter() }
    }

    fn next(&mut self) -> Result<Bound<'py, PyAny>> {
        let missing =
            || Error::new(ErrorKind::Internal, format!("{} lacks an argument", self.name));
        self.rest.next().ok_or_else(missing)
    }

    fn peek(&self, test: impl FnOnce(&Bound<'py, PyAny>) -> bool) -> bool {
        self.rest.as_slice().first().is_some_and(test)
    }

    fn refusal(&self, value: &Bound<'py, PyAny>, wanted: &str) -> Error {
        let given =
            value.cast::<values::Var>().map_or(format!("{value:?}"), |x| x.get().0.to_string());
        Error::new(ErrorKind::Input, format!("{}: expected {wanted}, not {given}", self.name))
    }

    fn plain<T: FromPyObjectOwned<'py>>(&mut self, wanted: &str) -> Result<T> {
        let value = self.next()?;
        value.extract().map_err(|_| self.refusal(&value, wanted))
    }

    /// What `read` makes of an argument, unless that is `None`.
    pub fn optional<T>(&mut self, read: fn(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if self.peek(|value| value.is_none()) {
            self.next().map(|_| None)
        } else {
            read(self).map(Some)
        }
    }

    /// What `read` makes of each element of a list, or of a single value.
    pub fn list<T>(&mut self, read: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let value = self.next()?;
        let elements = value.cast::<PyList>().map_or(vec![value.clone()], |x| x.iter().collect());
        let (count, mut elements) = (elements.len(), Self::new(self.name, elements));
        (0..count).map(|_| read(&mut elements)).collect()
    }

    pub fn int(&mut self) -> Result<i64> {
        self.plain("an integer")
    }

    pub fn ints(&mut self) -> Result<Vec<i64>> {
        self.list(Self::int)
    }

    pub fn count(&mut self) -> Result<usize> {
        self.plain::<u32>("a count").map(|count| count as usize)
    }

    pub fn counts(&mut self) -> Result<Vec<usize>> {
        self.list(Self::count)
    }

    pub fn per_axis(&mut self) -> Result<PerAxis> {
        self.counts().map(PerAxis::from)
    }

    pub fn float(&mut self) -> Result<f64> {
        self.plain("a number")
    }

    pub fn flag(&mut self) -> Result<bool> {
        self.plain("True or False")
    }

    pub fn text(&mut self) -> Result<String> {
        self.plain("a string")
    }

    pub fn word<T: Copy>(&mut self, choices: &[(&str, T)]) -> Result<T> {
        choice(&self.text()?, choices).map_err(|error| error.at(self.name))
    }

    pub fn dtype(&mut self) -> Result<DType> {
        dtype(&self.text()?)
    }

    pub fn axes(&mut self) -> Result<Axes> {
        Ok(self.optional(Self::ints)?.map_or((..).into(), Axes::from))
    }

    pub fn var(&mut self) -> Result<Var> {
        let value = self.next()?;
        let var = if let Ok(var) = value.cast::<values::Var>() {
            Some(var.get().0.clone())
        } else if let Ok(size) = value.cast::<values::Size>() {
            Some((&size.get().0).into())
        } else if value.is_instance_of::<PyBool>() {
            value.extract::<bool>().ok().map(Var::from)
        } else if value.is_instance_of::<PyInt>() {
            value.extract::<i64>().ok().map(Var::from)
        } else {
            value.cast::<PyFloat>().ok().map(|float| float.value().into())
        };
        var.ok_or_else(|| self.refusal(&value, "a tensor, an array or a 64-bit number"))
    }

    pub fn maybe(&mut self) -> Result<Option<Var>> {
        self.optional(Self::var)
    }

    pub fn vars(&mut self) -> Result<Vec<Var>> {
        self.list(Self::var)
    }

    /// Keys and values, if there are any.
    pub fn cache(&mut self) -> Result<Option<ops::KeyValueCache>> {
        let refusal = |_| Error::new(ErrorKind::Input, "a cache must be a pair: keys and values");
        self.optional(Self::vars)?.map(|pair| pair.try_into().map_err(refusal)).transpose()
    }

    fn is_tensor(&self) -> bool {
        self.peek(|value| value.is_instance_of::<values::Var>())
    }

    /// A number, a name, a size, or a tensor of one integer.
    pub fn size(&mut self) -> Result<Size> {
        if self.is_tensor() {
            return Ok(ops::to_sizes(ops::reshape(self.var()?, &[]))?.remove(0));
        }
        let value = self.next()?;
        if let Ok(size) = value.cast::<values::Size>() {
            return Ok(size.get().0.clone());
        }
        if value.is_instance_of::<PyString>() {
            return Ok(Size::symbol(&value.to_string()));
        }
        value.extract::<i64>().map(Size::from).map_err(|_| self.refusal(&value, "a size"))
    }

    /// A list of sizes, or an integer vector.
    pub fn sizes(&mut self) -> Result<Vec<Size>> {
        if self.is_tensor() { ops::to_sizes(self.var()?) } else { self.list(Self::size) }
    }

    /// In a subscript, a slice is a list of three, and an ellipsis is a string.
    fn index(&mut self) -> Result<Index> {
        if self.is_tensor() {
            return self.var().map(Index::Tensor);
        }
        if self.peek(|value| value.is_instance_of::<PyList>()) {
            let mut slice = Self::new(self.name, self.plain("a slice")?);
            let (start, end) = (slice.optional(Self::size)?, slice.optional(Self::size)?);
            return Ok(Index::Slice(start, end, slice.optional(Self::int)?.unwrap_or(1)));
        }
        if self.peek(|value| value.is_instance_of::<PyString>()) {
            return self.next().map(|_| Index::Ellipsis);
        }
        Ok(self.optional(Self::size)?.map_or(Index::NewAxis, Index::At))
    }

    pub fn subscript(&mut self) -> Result<Vec<Index>> {
        self.list(Self::index)
    }
}

pub(super) fn dtype(name: &str) -> Result<DType> {
    let unknown = || Error::new(ErrorKind::Input, format!("no element type is named {name}"));
    DType::from_name(name).ok_or_else(unknown)
}
