//! Arguments as they are written, and what they mean where each kind of thing is expected.

use super::{Fault, Parsed, Scope, Span};
use crate::{DType, Scalar, Size, TensorType, Value, list};

pub(super) struct Expr<'a> {
    pub form: Form<'a>,
    pub span: Span,
}

pub(super) enum Form<'a> {
    Value(String),
    Word(&'a str),
    Quoted(String),
    List(Vec<Expr<'a>>),
    Call(&'a str, Vec<Expr<'a>>),
    Negated(Box<Expr<'a>>),
    Sum(Vec<Expr<'a>>),
    Product(Vec<Expr<'a>>),
}

pub(super) struct Type<'a> {
    pub dtype: Expr<'a>,
    pub shape: Vec<Expr<'a>>,
    pub span: Span,
}

impl Type<'_> {
    pub fn resolve(&self) -> Parsed<TensorType> {
        let shape: Vec<Size> = self.shape.iter().map(Expr::size).collect::<Parsed<_>>()?;
        let ty = TensorType::new(self.dtype.one_of(DType::ALL)?, shape);
        ty.check_limits().map(|()| ty).map_err(Fault::at(&self.span))
    }
}

impl<'a> Expr<'a> {
    pub fn expected(&self, what: impl std::fmt::Display) -> Fault {
        Fault::new(&self.span, format!("expected {what}"))
    }

    pub fn is_word(&self, word: &str) -> bool {
        matches!(self.form, Form::Word(own) if own == word)
    }

    pub fn value(&self, scope: &Scope) -> Parsed<Value> {
        let Form::Value(name) = &self.form else { return Err(self.expected("a value")) };
        let undefined =
            || Fault::new(&self.span, format!("%{name} is not defined before this line"));
        scope.get(name).copied().ok_or_else(undefined)
    }

    pub fn text(&self) -> Parsed<String> {
        match &self.form {
            Form::Word(word) => Ok((*word).into()),
            Form::Quoted(text) => Ok(text.clone()),
            _ => Err(self.expected("a name")),
        }
    }

    pub fn symbol(&self) -> Parsed<std::sync::Arc<str>> {
        self.size()?.as_symbol().cloned().ok_or_else(|| self.expected("the name of a size"))
    }

    /// The choice that prints as this word.
    pub fn one_of<T: Copy + std::fmt::Display>(&self, choices: &[T]) -> Parsed<T> {
        let chosen = choices.iter().find(|choice| self.is_word(&choice.to_string()));
        chosen.copied().ok_or_else(|| self.expected(format_args!("one of {}", list(choices))))
    }

    pub fn flag(&self) -> Parsed<bool> {
        self.one_of(&[true, false])
    }

    pub fn each<T>(&self, meaning: impl Fn(&Expr<'a>) -> Parsed<T>) -> Parsed<Vec<T>> {
        let Form::List(items) = &self.form else { return Err(self.expected("a list")) };
        items.iter().map(meaning).collect()
    }

    fn literal<T: std::str::FromStr>(&self) -> Option<T> {
        match &self.form {
            Form::Word(word) => word.parse().ok(),
            Form::Negated(inner) => match inner.form {
                Form::Word(word) => format!("-{word}").parse().ok(),
                _ => None,
            },
            _ => None,
        }
    }

    pub fn integer(&self) -> Parsed<i64> {
        self.literal().ok_or_else(|| self.expected("an integer"))
    }

    pub fn count(&self) -> Parsed<usize> {
        self.literal().ok_or_else(|| self.expected("an integer that is not negative"))
    }

    pub fn real(&self) -> Parsed<f64> {
        self.literal().ok_or_else(|| self.expected("a number"))
    }

    /// An axis, which counts from the end if it is negative.
    pub fn axis(&self, rank: usize) -> Parsed<usize> {
        let (axis, count) = (self.integer()?, rank as i64);
        if !(-count..count).contains(&axis) {
            return Err(self.expected(format_args!("an axis of a tensor of rank {rank}")));
        }
        Ok(axis.rem_euclid(count) as usize)
    }

    pub fn scalar(&self, dtype: DType) -> Parsed<Scalar> {
        let scalar = match dtype {
            DType::Bool => self.literal().map(|truth: bool| Scalar::from_int(dtype, truth.into())),
            DType::F64 => self.literal().map(|real| Scalar::from_f64(dtype, real)),
            _ if dtype.is_float() => self.literal().map(|x: f32| Scalar::from_f64(dtype, x.into())),
            _ => self.literal().and_then(|integer| {
                Some(Scalar::from_int(dtype, integer)).filter(|x| x.to_int() == Some(integer))
            }),
        };
        scalar.ok_or_else(|| self.expected(format_args!("an element of type {dtype}")))
    }

    pub fn size(&self) -> Parsed<Size> {
        let size = self.arithmetic()?;
        size.check_limits().map(|()| size).map_err(Fault::at(&self.span))
    }

    fn arithmetic(&self) -> Parsed<Size> {
        if let Some(constant) = self.literal::<i64>() {
            return Ok(constant.into());
        }
        let all = |parts: &[Expr]| {
            // A plain loop takes less of the stack than `collect` does in a debug build.
            let mut sizes = Vec::new();
            for part in parts {
                sizes.push(part.size()?);
            }
            Ok(sizes)
        };
        match &self.form {
            Form::Word(name) if !name.starts_with(|c: char| c.is_ascii_digit() || c == '.') => {
                Ok(Size::symbol(name))
            }
            Form::Quoted(name) => Ok(Size::symbol(name)),
            Form::Negated(inner) => Ok(-inner.size()?),
            Form::Sum(terms) => Ok(all(terms)?.into_iter().sum()),
            Form::Product(factors) => Ok(all(factors)?.into_iter().product()),
            Form::Call(function, operands) => match (*function, &all(operands)?[..]) {
                ("div" | "mod", [_, b]) if b.as_const().is_some_and(|b| b < 1) => {
                    Err(operands[1].expected("a positive divisor"))
                }
                ("div", [a, b]) => Ok(a.floor_div(b)),
                ("mod", [a, b]) => Ok(a.modulo(b)),
                ("min", [a, b]) => Ok(a.minimum(b)),
                ("max", [a, b]) => Ok(a.maximum(b)),
                ("broadcast", sizes) => Ok(sizes.iter().fold(Size::ONE, |a, b| a.broadcast(b))),
                _ => Err(self.expected("div, mod, min or max of two sizes, or broadcast")),
            },
            _ => Err(self.expected("a size")),
        }
    }
}
