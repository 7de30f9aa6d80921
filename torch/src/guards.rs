//! The conditions on sizes under which a program was traced.
//!
//! PyTorch writes them as Python, such as `(L['x'].size()[0] % 2) == 0`. They are parsed, and each
//! operation goes to the importer that a node of the graph would go to.

use tenfuse_ir::limits::{self, SIZE_DEPTH};
use tenfuse_ir::{Condition, Origin, Result, Size, bail, ensure, error};

use crate::argument::Arg;
use crate::call::Call;
use crate::import::Importer;
use crate::inputs::Inputs;
use crate::ops;

/// Python's binary operators, each with how tightly it binds. A longer spelling comes first.
const BINARY: [(&str, u8, &str); 15] = [
    ("or ", 1, "or_"),
    ("and ", 2, "and_"),
    ("==", 4, "eq"),
    ("!=", 4, "ne"),
    ("<=", 4, "le"),
    (">=", 4, "ge"),
    ("<", 4, "lt"),
    (">", 4, "gt"),
    ("+", 5, "add"),
    ("-", 5, "sub"),
    ("**", 8, "pow"),
    ("*", 6, "mul"),
    ("//", 6, "floordiv"),
    ("/", 6, "truediv"),
    ("%", 6, "mod"),
];
const NOT: u8 = 3;
const COMPARISON: u8 = 4;
const MINUS: u8 = 7;

/// The largest denominator of a [`Term::Exact`].
const FINEST: i64 = 1 << 10;

#[derive(Clone)]
enum Term<'a> {
    Plain(Arg<'a>),
    /// A float that is a size over a power of 2. It never rounds, so a common scale factor such as
    /// 2.0 or 1.5 needs no computation when the model runs.
    Exact(Size, i64),
}

impl Term<'_> {
    fn of_float(number: f64) -> Self {
        let mut scaled =
            (0..=FINEST.ilog2()).map(|bits| (number * f64::from(1 << bits), 1 << bits));
        match scaled.find(|(whole, _)| whole.fract() == 0.0 && whole.abs() < 1e6) {
            Some((whole, below)) => Self::Exact((whole as i64).into(), below),
            None => Self::Plain(Arg::Float(number)),
        }
    }

    fn fraction(&self) -> Option<(&Size, i64)> {
        match self {
            Self::Plain(Arg::Int(size)) => Some((size, 1)),
            Self::Exact(size, below) => Some((size, *below)),
            Self::Plain(_) => None,
        }
    }
}

impl<'a> Importer<'a> {
    /// Makes a guard a requirement of the graph.
    pub(crate) fn guard(&mut self, code: &str, inputs: &Inputs<'a>) -> Result<()> {
        let shown = String::from_iter(code.chars().take(200));
        self.b.set_origin(Origin::new("guard", "Input"));
        let holds = self.expression(code, inputs).map_err(|cause| {
            error!(
                Unsupported,
                "the program holds only if `{shown}`, which tenfuse cannot check ({cause}); export \
                 it with those sizes fixed"
            )
        })?;
        let complaint = format!("the model was exported only for sizes with `{shown}`");
        self.b.require(Condition::equal(holds, 1), &complaint)
    }

    /// An integer or a bool, of the inputs' sizes and the symbols.
    pub(crate) fn expression(&mut self, code: &str, inputs: &Inputs<'a>) -> Result<Size> {
        let mut parser = Parser { importer: self, inputs, rest: code };
        let term = parser.expression(0, 0)?;
        ensure!(parser.rest.trim().is_empty(), Unsupported, "it has an unknown operator");
        parser.lowered(term)?.size(&mut self.b)
    }
}

struct Parser<'a, 'p> {
    importer: &'p mut Importer<'a>,
    inputs: &'p Inputs<'a>,
    rest: &'p str,
}

impl<'a, 'p> Parser<'a, 'p> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, end: &str) -> Result<&'p str> {
        let (inside, rest) =
            self.rest.split_once(end).ok_or_else(|| error!(Model, "it lacks a `{end}`"))?;
        self.rest = rest;
        Ok(inside)
    }

    fn word(&mut self, belongs: impl Fn(char) -> bool) -> &'p str {
        let rest = self.rest.trim_start();
        let word;
        (word, self.rest) = rest.split_at(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
        word
    }

    /// The longest expression whose operators bind more tightly than `floor`.
    fn expression(&mut self, floor: u8, depth: usize) -> Result<Term<'a>> {
        ensure!(depth < SIZE_DEPTH, Unsupported, "it nests too deeply");
        let (mut left, mut last) = (self.operand(depth + 1)?, 0);
        loop {
            let next = BINARY.iter().find(|(token, ..)| self.rest.trim_start().starts_with(token));
            let Some(&(token, binding, name)) = next.filter(|(_, binding, _)| *binding > floor)
            else {
                return Ok(left);
            };
            ensure!([last, binding] != [COMPARISON; 2], Unsupported, "it chains comparisons");
            self.eat(token);
            let right = self.expression(binding - u8::from(name == "pow"), depth + 1)?;
            (left, last) = (self.apply(&format!("_operator.{name}"), vec![left, right])?, binding);
        }
    }

    fn operand(&mut self, depth: usize) -> Result<Term<'a>> {
        for (token, binding, name) in
            [("-", MINUS, "_operator.neg"), ("not ", NOT, "torch.sym_not")]
        {
            if self.eat(token) {
                let operand = self.expression(binding, depth)?;
                return self.apply(name, vec![operand]);
            }
        }
        if self.eat("(") {
            let inside = self.expression(0, depth)?;
            ensure!(self.eat(")"), Unsupported, "it has an unknown operator");
            return Ok(inside);
        }
        let mut word = self.word(|c| c.is_alphanumeric() || "._".contains(c)).to_owned();
        if word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with('e') {
            word += self.word(|c| "+-".contains(c));
            word += self.word(|c| c.is_ascii_digit());
        }
        if self.eat("(") {
            let mut operands = vec![self.expression(0, depth)?];
            while self.eat(",") {
                operands.push(self.expression(0, depth)?);
            }
            ensure!(self.eat(")"), Unsupported, "it has an unknown operator");
            return self.function(&word, operands);
        }
        Ok(Term::Plain(match (&*word, word.parse::<i64>(), word.parse::<f64>()) {
            ("L", ..) => self.source()?,
            ("True" | "False", ..) => Arg::Bool(i64::from(word == "True").into()),
            ("math.inf", ..) => Arg::Float(f64::INFINITY),
            (_, Ok(number), _) => Arg::Int(number.into()),
            (_, _, Ok(number)) => return Ok(Term::of_float(number)),
            _ => match self.importer.sizes.named(&word) {
                Some(size) => Arg::Int(size.clone()),
                None => bail!(Unsupported, "`{word}` is not known"),
            },
        }))
    }

    /// What follows `L`: the keys that lead to an input, and for a tensor which number of it.
    fn source(&mut self) -> Result<Arg<'a>> {
        let mut keys = Vec::new();
        let method = loop {
            if self.eat("['") {
                keys.push(self.until("']")?);
            } else if self.eat("[") {
                keys.push(self.until("]")?);
            } else if self.eat(".") {
                let name = self.word(|c| c.is_alphanumeric() || c == '_');
                if self.eat("()") {
                    break Some(name);
                }
                keys.push(name);
            } else {
                break None;
            }
        };
        let input = self.inputs.find(&keys);
        let input = input.ok_or_else(|| error!(Model, "no input is '{}'", keys.join(".")))?;
        let Some(method) = method else { return self.importer.argument(input) };
        let axis = if self.eat("[") { self.until("]")?.parse::<usize>().ok() } else { None };
        let meta = input.names().first().and_then(|name| self.importer.meta((*name)?));
        let size = meta.and_then(|meta| match method {
            "size" => meta.sizes.get(axis?),
            "stride" => meta.strides.get(axis?),
            "storage_offset" => Some(&meta.storage_offset),
            _ => None,
        });
        let size = size.and_then(|size| self.importer.sizes.get(size));
        size.map(Arg::Int).ok_or_else(|| error!(Unsupported, "that `{method}` is not known"))
    }

    fn function(&mut self, name: &str, mut operands: Vec<Term<'a>>) -> Result<Term<'a>> {
        let name = match name {
            "max" => "torch.sym_max",
            "min" => "torch.sym_min",
            "abs" => "_operator.abs",
            other => other,
        };
        if !matches!(name, "torch.sym_max" | "torch.sym_min") {
            return self.apply(name, operands);
        }
        let first = operands.remove(0);
        operands.into_iter().try_fold(first, |all, next| self.apply(name, vec![all, next]))
    }

    fn apply(&mut self, name: &str, operands: Vec<Term<'a>>) -> Result<Term<'a>> {
        if let Some(exact) = exactly(name, &operands) {
            exact.fraction().map(|(size, _)| size.check_limits()).transpose()?;
            return Ok(exact);
        }
        let arguments = operands.into_iter().map(|term| self.lowered(term));
        let arguments = arguments.collect::<Result<_>>()?;
        self.call(name, arguments).map(Term::Plain)
    }

    fn lowered(&mut self, term: Term<'a>) -> Result<Arg<'a>> {
        match term {
            Term::Plain(arg) => Ok(arg),
            Term::Exact(size, below) => {
                self.call("_operator.truediv", vec![Arg::Int(size), Arg::Int(below.into())])
            }
        }
    }

    fn call(&mut self, name: &str, arguments: Vec<Arg<'a>>) -> Result<Arg<'a>> {
        let is_of_numbers = ["_operator.", "torch.", "math."].iter().any(|x| name.starts_with(x));
        let operator = ops::find(name).filter(|_| is_of_numbers);
        let operator = operator.ok_or_else(|| error!(Unsupported, "`{name}` is not known"))?;
        let arguments = arguments.into_iter().map(|arg| ("", arg)).collect();
        let mut n = Call::new(operator.name, arguments, Vec::new(), None);
        (operator.import)(&mut self.importer.b, &mut n)?;
        n.check_read()?;
        limits::check_nodes(self.importer.b.nodes().len())?;
        Ok(match n.results.into_iter().flatten().next() {
            Some(Arg::Int(size)) => Arg::Int(size),
            Some(Arg::Bool(size)) => Arg::Bool(size),
            Some(Arg::Number(value)) => Arg::Number(value),
            _ => bail!(Model, "`{name}` gives no number"),
        })
    }
}

/// The result of an operation, if integers can give it where floats or huge numbers are written.
fn exactly<'a>(name: &str, operands: &[Term<'a>]) -> Option<Term<'a>> {
    let has_float = operands.iter().any(|term| matches!(term, Term::Exact(..)));
    let fractions: Vec<_> = operands.iter().map(Term::fraction).collect::<Option<_>>()?;
    let whole = |size| Term::Plain(Arg::Int(size));
    Some(match (name, &fractions[..]) {
        ("torch.sym_float", &[(x, below)]) => Term::Exact(x.clone(), below),
        ("math.floor", &[(x, below)]) => whole(x.floor_div(below)),
        ("math.ceil", &[(x, below)]) => whole(x.ceil_div(below)),
        ("math.trunc", &[(x, below)]) if below == 1 || x.is_nonnegative() => {
            whole(x.floor_div(below))
        }
        ("_operator.mul", &[(x, a), (y, b)]) if has_float && a * b <= FINEST => {
            Term::Exact(x * y.as_const().or(x.as_const()).map(|_| y)?, a * b)
        }
        ("_operator.truediv", &[(x, 1), (y, 1)]) => {
            let below = y.as_usize().filter(|y| y.is_power_of_two() && *y <= FINEST as usize)?;
            Term::Exact(x.clone(), below as i64)
        }
        // A slice without an end compares sizes with the largest integer.
        ("_operator.ne" | "_operator.le" | "_operator.lt", &[_, (y, 1)]) if *y == i64::MAX => {
            Term::Plain(Arg::Bool(Size::ONE))
        }
        _ => return None,
    })
}
