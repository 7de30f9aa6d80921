//! Sizes as SymPy writes them, such as `Mul(Integer(2), Symbol('s0', integer=True))`.

use rustc_hash::FxHashMap;
use tenfuse_ir::Size;
use tenfuse_ir::limits::SIZE_DEPTH;

use crate::schema::SymInt;

/// What the expressions so far stand for. A symbol is listed under its name.
#[derive(Clone, Default)]
pub(crate) struct Sizes(FxHashMap<String, Size>);

/// The name of a symbol, if that is all that the text is.
pub(crate) fn symbol(text: &str) -> Option<&str> {
    Some(text.strip_prefix("Symbol('")?.split_once('\'')?.0)
}

impl Sizes {
    pub fn named(&self, symbol: &str) -> Option<&Size> {
        self.0.get(symbol)
    }

    /// A size, unless it has a symbol or a function that is not known.
    pub fn get(&mut self, size: &SymInt) -> Option<Size> {
        let text = match size {
            SymInt::Int(size) => return Some((*size).into()),
            SymInt::Expression { expr_str } => expr_str,
        };
        if let Some(known) = self.0.get(symbol(text).unwrap_or(text)) {
            return Some(known.clone());
        }
        let (size, "") = self.parse(text, 0)? else { return None };
        self.0.insert(text.clone(), size.clone());
        Some(size)
    }

    /// Lets an expression that is not known stand for this size from now on.
    pub fn learn(&mut self, size: &SymInt, meaning: &Size) {
        if let SymInt::Expression { expr_str: text } = size {
            self.0.insert(symbol(text).unwrap_or(text).into(), meaning.clone());
        }
    }

    /// If a size is `factor * s + offset` for a symbol that is not known, takes that symbol from
    /// `given`, and returns both numbers.
    pub fn solve(&mut self, size: &SymInt, given: &Size) -> Option<(i64, i64)> {
        let SymInt::Expression { expr_str: text } = size else { return None };
        let name = symbol(&text[text.find("Symbol(")?..])?;
        let unknown = Size::symbol(name);
        let (form, "") =
            Self(FxHashMap::from_iter([(name.into(), unknown.clone())])).parse(text, 0)?
        else {
            return None;
        };
        let offset = form.offset();
        let factor = (form - offset).exact_div(&unknown)?.as_const().filter(|&x| x > 0)?;
        self.0.insert(name.into(), (given - offset).floor_div(factor));
        Some((factor, offset))
    }

    /// The expression that the text starts with, and the rest.
    fn parse<'a>(&self, text: &'a str, depth: usize) -> Option<(Size, &'a str)> {
        let (function, mut rest) = text.split_once('(').filter(|_| depth < SIZE_DEPTH)?;
        if matches!(function, "Integer" | "Symbol") {
            let (inside, rest) = rest.split_once(')')?;
            let number = || Some(inside.parse::<i64>().ok()?.into());
            return Some((
                symbol(text).map_or_else(number, |name| self.0.get(name).cloned())?,
                rest,
            ));
        }
        let mut operands = Vec::new();
        while let Some(next) =
            if operands.is_empty() { Some(rest) } else { rest.strip_prefix(", ") }
        {
            let operand;
            (operand, rest) = self.parse(next, depth + 1)?;
            operands.push(operand);
        }
        let small = |size: Size| (size.terms().len() <= 64 && !size.overflowed()).then_some(size);
        let fold = |op: fn(&Size, &Size) -> Size| {
            operands[1..].iter().try_fold(operands[0].clone(), |all, next| small(op(&all, next)))
        };
        let size = match (function, &operands[..]) {
            ("Add", _) => fold(|a, b| a + b)?,
            ("Mul", _) => fold(|a, b| a * b)?,
            ("Max", _) => fold(|a, b| a.maximum(b))?,
            ("Min", _) => fold(|a, b| a.minimum(b))?,
            ("Pow" | "PowByNatural", [base, power]) => {
                let power = power.as_usize().filter(|&power| power <= 8)?;
                (0..power).try_fold(Size::ONE, |all, _| small(all * base))?
            }
            // The algebra divides only by what is positive.
            (_, [_, divisor]) if divisor.as_const().is_none_or(|number| number < 1) => return None,
            ("FloorDiv" | "CleanDiv", [a, b]) => a.floor_div(b),
            ("CeilDiv", [a, b]) => a.ceil_div(b),
            ("Mod" | "PythonMod", [a, b]) => a.modulo(b),
            _ => return None,
        };
        Some((size.check_limits().ok().map(|()| size)?, rest.strip_prefix(')')?))
    }
}
