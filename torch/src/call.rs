//! What an operator's importer sees of its node.

use tenfuse_ir::{Builder, DType, Result, Size, Value, bail, ensure, error, limits};
use tenfuse_ops::random::Source;
use tenfuse_ops::{axes, axis, rank};

use crate::argument::Arg;

/// Arguments that say where a result lies or how it is computed, and not what it is. The type is among
/// them because the graph records that of each result.
const IMMATERIAL: &[&str] = &[
    "cudnn_enable",
    "cudnn_enabled",
    "device",
    "dtype",
    "half_to_float",
    "implicit",
    "layout",
    "memory_format",
    "non_blocking",
    "pin_memory",
    "requires_grad",
    "sorted",
    "sparse_grad",
    "stable",
];

/// One use of an operator.
///
/// An argument that has its default may be absent. One that the importer does not ask for is refused,
/// so nothing that could change the meaning is ever ignored.
pub(crate) struct Call<'a> {
    /// The operator without its namespace, its overload or the mark of one that works in place.
    pub name: &'a str,
    arguments: Vec<(&'a str, Arg<'a>)>,
    is_read: Vec<bool>,
    /// The recorded type of each result.
    types: Vec<Option<DType>>,
    /// Whether those are the types of the parts of complex numbers.
    pub gives_complex: bool,
    /// Whether, in this use, each result is a view of the tensor at its position in the first operand.
    pub gives_views: bool,
    /// The results, unless there is just the one that the importer returns.
    pub results: Option<Vec<Arg<'a>>>,
    /// The arguments that it changes besides, with their new values.
    pub writes: Vec<(&'static str, Value)>,
    /// Its stream of random numbers, unless it is within control flow.
    stream: Option<u64>,
}

/// An argument's position among those that are given, or its name.
pub(crate) trait Key: Copy + std::fmt::Display {
    fn position(self, arguments: &[(&str, Arg<'_>)]) -> Option<usize>;
}

impl Key for usize {
    fn position(self, arguments: &[(&str, Arg<'_>)]) -> Option<usize> {
        (self < arguments.len()).then_some(self)
    }
}

impl Key for &str {
    fn position(self, arguments: &[(&str, Arg<'_>)]) -> Option<usize> {
        arguments.iter().position(|(name, _)| *name == self)
    }
}

impl<'a> Call<'a> {
    pub fn new(
        name: &'a str,
        arguments: Vec<(&'a str, Arg<'a>)>,
        types: Vec<Option<DType>>,
        stream: Option<u64>,
    ) -> Self {
        let is_read = vec![false; arguments.len()];
        Self {
            name,
            arguments,
            is_read,
            types,
            gives_complex: false,
            gives_views: false,
            results: None,
            writes: Vec::new(),
            stream,
        }
    }

    /// The same call on other arguments, which it then has to read in place of this one.
    pub fn restated(
        &mut self,
        mut change: impl FnMut(&str, &Arg<'a>) -> Result<Arg<'a>>,
    ) -> Result<Self> {
        self.is_read.fill(true);
        let arguments = self.arguments.iter().map(|(name, arg)| Ok((*name, change(name, arg)?)));
        Ok(Self::new(self.name, arguments.collect::<Result<_>>()?, self.types.clone(), self.stream))
    }

    /// Whether an operand or a result is complex.
    pub fn is_complex(&self) -> bool {
        let mut all = self.arguments.iter().flat_map(|(_, arg)| match arg {
            Arg::List(all) => &all[..],
            _ => std::slice::from_ref(arg),
        });
        self.gives_complex || all.any(|arg| matches!(arg, Arg::Complex(_)))
    }

    pub fn check_read(&self) -> Result<()> {
        for ((name, arg), is_read) in self.arguments.iter().zip(&self.is_read) {
            let is_understood = *is_read || matches!(arg, Arg::None) || IMMATERIAL.contains(name);
            ensure!(is_understood, Unsupported, "the argument '{name}' is not supported");
        }
        Ok(())
    }

    /// Accepts arguments that change nothing.
    pub fn ignore(&mut self, names: &[&str]) {
        names.iter().for_each(|&name| drop(self.optional(name)));
    }

    /// The type of the first result, or else of the first that there is.
    pub fn dtype(&self) -> Result<DType> {
        self.types.iter().flatten().next().copied().ok_or_else(|| error!(Model, "it has no result"))
    }

    /// How many results the node lists.
    pub fn result_count(&self) -> usize {
        self.types.len()
    }

    /// Provides all the results, and returns a stand-in for the importer to return.
    pub fn give<T: Into<Option<Value>>>(
        &mut self,
        results: impl IntoIterator<Item = T>,
    ) -> Result<Value> {
        self.give_any(results.into_iter().map(|x| x.into().map_or(Arg::None, Arg::Tensor)))
    }

    /// As [`Call::give`], for numbers too.
    pub fn give_any(&mut self, results: impl IntoIterator<Item = Arg<'a>>) -> Result<Value> {
        self.results = Some(results.into_iter().collect());
        Ok(Value::from_u32(0))
    }

    pub fn optional(&mut self, key: impl Key) -> Option<Arg<'a>> {
        let position = key.position(&self.arguments)?;
        self.is_read[position] = true;
        Some(self.arguments[position].1.clone()).filter(|arg| !matches!(arg, Arg::None))
    }

    pub fn arg(&mut self, key: impl Key) -> Result<Arg<'a>> {
        self.optional(key).ok_or_else(|| error!(Model, "the argument '{key}' is missing"))
    }

    pub fn tensor(&mut self, key: impl Key) -> Result<Value> {
        match self.arg(key)? {
            Arg::Tensor(value) => Ok(value),
            _ => bail!(Model, "the argument '{key}' is not a tensor"),
        }
    }

    /// The first argument, a tensor.
    pub fn x(&mut self) -> Result<Value> {
        self.tensor(0)
    }

    /// The first argument, with an axis if it has none, since PyTorch lets a scalar have the axis 0.
    pub fn with_axes(&mut self, b: &mut Builder, key: impl Key) -> Result<Value> {
        let x = self.tensor(key)?;
        if rank(b, x) == 0 { b.reshape(x, &[Size::ONE]) } else { Ok(x) }
    }

    /// A tensor or a number, in the type of the result.
    pub fn typed(&mut self, b: &mut Builder, key: impl Key) -> Result<Value> {
        self.arg(key)?.to(b, self.dtype()?)
    }

    pub fn typed_if_given(&mut self, b: &mut Builder, key: impl Key) -> Result<Option<Value>> {
        self.optional(key).map(|arg| arg.to(b, self.dtype()?)).transpose()
    }

    /// A tensor or a number, in the type in which the result is computed.
    pub fn wide(&mut self, b: &mut Builder, key: impl Key) -> Result<Value> {
        self.arg(key)?.to(b, self.dtype()?.computed())
    }

    pub fn wide_if_given(&mut self, b: &mut Builder, key: impl Key) -> Result<Option<Value>> {
        self.optional(key).map(|arg| arg.to(b, self.dtype()?.computed())).transpose()
    }

    /// The elements of a list, of which one alone counts as a list too.
    pub fn list(&mut self, key: impl Key) -> Result<Vec<Arg<'a>>> {
        let all = match self.optional(key) {
            Some(Arg::List(all)) => all,
            other => other.into_iter().collect(),
        };
        limits::check_list(all.len()).map(|()| all)
    }

    /// One or more tensors, in the type of the result.
    pub fn tensors(&mut self, b: &mut Builder, key: impl Key) -> Result<Vec<Value>> {
        let (all, dtype) = (self.list(key)?, self.dtype()?);
        ensure!(!all.is_empty(), Model, "there are no tensors");
        all.iter().map(|x| x.to(b, dtype)).collect()
    }

    pub fn size(&mut self, b: &mut Builder, key: impl Key) -> Result<Size> {
        self.arg(key)?.size(b)
    }

    pub fn size_if_given(&mut self, b: &mut Builder, key: impl Key) -> Result<Option<Size>> {
        self.optional(key).map(|arg| arg.size(b)).transpose()
    }

    pub fn sizes(&mut self, b: &mut Builder, key: impl Key) -> Result<Vec<Size>> {
        self.list(key)?.iter().map(|arg| arg.size(b)).collect()
    }

    /// Integers that must be known at import. They are none if the argument is absent.
    pub fn ints(&mut self, key: impl Key) -> Result<Vec<i64>> {
        let known = |arg: &Arg<'_>| match arg {
            Arg::Int(size) | Arg::Bool(size) => size.as_const(),
            _ => None,
        };
        let ints: Option<_> = self.list(key)?.iter().map(known).collect();
        ints.ok_or_else(|| error!(Unsupported, "the argument '{key}' must be constant integers"))
    }

    pub fn int(&mut self, key: impl Key, default: i64) -> Result<i64> {
        Ok(self.ints(key)?.first().copied().unwrap_or(default))
    }

    /// A count, a stride or the like.
    pub fn count(&mut self, key: impl Key, default: i64) -> Result<usize> {
        let count = self.int(key, default)?;
        ensure!((1..=i32::MAX.into()).contains(&count), Model, "'{key}' cannot be {count}");
        Ok(count as usize)
    }

    pub fn flag(&mut self, key: impl Key, default: bool) -> Result<bool> {
        Ok(self.int(key, default.into())? != 0)
    }

    /// Which of three results are wanted.
    pub fn output_mask(&mut self) -> Result<[bool; 3]> {
        let flags = Vec::from_iter(self.ints("output_mask")?.into_iter().map(|flag| flag != 0));
        flags.try_into().map_err(|_| error!(Model, "the output mask does not have three flags"))
    }

    pub fn float_if_given(&mut self, key: impl Key) -> Result<Option<f64>> {
        let refusal = || error!(Unsupported, "the argument '{key}' must be a constant");
        self.optional(key).map(|arg| arg.constant().ok_or_else(refusal)).transpose()
    }

    pub fn float(&mut self, key: impl Key, default: f64) -> Result<f64> {
        Ok(self.float_if_given(key)?.unwrap_or(default))
    }

    /// The meaning of a string. An absent one is the first choice.
    pub fn choice<T: Copy>(&mut self, key: impl Key, choices: &[(&str, T)]) -> Result<T> {
        let given = self.text(key)?.unwrap_or(choices[0].0);
        let chosen = choices.iter().find(|(spelling, _)| *spelling == given);
        chosen
            .map(|&(_, meaning)| meaning)
            .ok_or_else(|| error!(Unsupported, "{key} '{given}' is not supported"))
    }

    pub fn text(&mut self, key: impl Key) -> Result<Option<&'a str>> {
        match self.optional(key) {
            None => Ok(None),
            Some(Arg::Text(text)) => Ok(Some(text)),
            Some(_) => bail!(Model, "the argument '{key}' is not a string"),
        }
    }

    pub fn axis(&mut self, key: impl Key, default: i64, rank: usize) -> Result<usize> {
        axis(self.int(key, default)?, rank)
    }

    /// The axes that are listed, in rising order, or all of them if none are.
    pub fn axes(&mut self, key: impl Key, rank: usize) -> Result<Vec<usize>> {
        let mut listed = axes(&self.ints(key)?, rank)?;
        listed.sort_unstable();
        Ok(if listed.is_empty() { (0..rank).collect() } else { listed })
    }

    pub fn source(&mut self, b: &mut Builder) -> Result<Source> {
        let Some(stream) = self.stream else {
            bail!(Unsupported, "random numbers within control flow are not supported")
        };
        Ok(Source { draw: b.draw()?, stream })
    }
}
