//! The text form of graphs, `.tfir`, which `docs/text-ir.md` describes.
//!
//! `Graph` prints it through `Display`, and what is printed parses back to the same text.

mod arguments;
mod data;
mod expression;
mod operation;
mod print;
mod printable;
mod syntax;
mod token;

use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use rustc_hash::FxHashMap;

use self::arguments::Arguments;
use self::data::Supply;
pub use self::print::{exact, external_tensors};
pub use self::printable::printable;
use self::syntax::{Definition, Parser, Statement};
use crate::{Builder, Condition, Error, Graph, Origin, Result, Tensor, Value, error};

/// The latest version on the first line. Version 1 has no lineages, `coded_dot` or `integer_conv`.
const VERSION: u32 = 2;

/// Parses a graph. Errors quote the line, under `file_name`.
///
/// `weights` is asked, by name, for each tensor that the text declares `external`.
pub fn parse(
    source: &str,
    file_name: &str,
    weights: &mut dyn FnMut(&str) -> Option<Tensor>,
) -> Result<Graph> {
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    read(source, &mut Supply::new(weights)).map_err(|Fault { error, span }| {
        let marked = AnnotationKind::Primary.span(span);
        let snippet = Snippet::source(source).path(printable(file_name)).annotation(marked);
        // Whoever shows the error says that it is one.
        let report = Level::ERROR.no_name().primary_title(error.to_string()).element(snippet);
        let report = Renderer::plain().render(&[report]);
        let (title, quote) = report.split_once('\n').unwrap_or((&report, ""));
        Error::new(error.kind(), title).with_lines(quote)
    })
}

/// A range of bytes of the source.
type Span = Range<usize>;

/// An error, and the text that it is about.
struct Fault {
    error: Error,
    span: Span,
}

type Parsed<T> = Result<T, Fault>;

impl Fault {
    fn new(span: &Span, message: impl std::fmt::Display) -> Self {
        Self::at(span)(error!(Model, "{message}"))
    }

    /// Attaches a place to errors from elsewhere.
    fn at(span: &Span) -> impl Fn(Error) -> Self + use<> {
        let span = span.clone();
        move |error| Self { error, span: span.clone() }
    }
}

/// The values defined so far.
type Scope = FxHashMap<String, Value>;

fn read(source: &str, supply: &mut Supply) -> Parsed<Graph> {
    let mut parser = Parser::new(source)?;
    supply.version = parser.version;
    let mut root = Builder::new();
    let (mut next, inputs) = section(&mut parser, &mut root, supply)?;
    let mut blamed = inputs;
    while let Some(Header { name, inherited, span }) = next {
        let mut b = Builder::inheriting(inherited);
        supply.function = Some(name.clone());
        next = section(&mut parser, &mut b, supply)?.0;
        b.finish_function()
            .and_then(|graph| root.define(&name, graph))
            .map_err(Fault::at(&span))?;
        blamed = span;
    }
    // What is left to fail is an input whose size has a symbol that no input binds, or a function
    // that does not fit its callers, whose error names them.
    root.finish().map_err(Fault::at(&blamed))
}

/// The line that starts a function.
struct Header {
    name: String,
    inherited: Vec<Arc<str>>,
    span: Span,
}

/// Reads one graph. Returns the function that follows it, and where its inputs' types are.
fn section(
    parser: &mut Parser,
    b: &mut Builder,
    supply: &mut Supply,
) -> Parsed<(Option<Header>, Span)> {
    let (mut scope, mut inputs) = (Scope::default(), None::<Span>);
    let mut stated = None::<Origin>;
    while let Some((statement, span)) = parser.statement()? {
        match statement {
            Statement::Define(definition) => {
                if scope.contains_key(&definition.name) {
                    let message = format!("%{} is defined twice", definition.name);
                    return Err(Fault::new(&span, message));
                }
                let own = || Origin::new(&definition.name, definition.op);
                b.set_origin(stated.clone().unwrap_or_else(own));
                let value = define(b, &scope, &definition, &span, supply)?;
                if let ("input", [ty]) = (definition.op, &definition.types[..]) {
                    inputs.get_or_insert(ty.span.clone()).end = ty.span.end;
                }
                scope.insert(definition.name, value);
            }
            Statement::Guard { left, relation, right, complaint } => {
                let condition = Condition { left: left.size()?, relation, right: right.size()? };
                let own = || Origin::new(&condition.to_string(), "guard");
                b.set_origin(stated.clone().unwrap_or_else(own));
                let complaint = complaint.as_deref().unwrap_or("the guard does not hold");
                b.require(condition, complaint).map_err(Fault::at(&span))?;
            }
            Statement::Source(origin) => stated = Some(origin),
            Statement::Output { name, value } => {
                b.output(&name, value.value(&scope)?).map_err(Fault::at(&span))?;
            }
            Statement::Function { name, inherited } => {
                let inherited =
                    inherited.map_or(Ok(Vec::new()), |list| list.each(|x| x.symbol()))?;
                return Ok((Some(Header { name, inherited, span }), inputs.unwrap_or_default()));
            }
        }
    }
    Ok((None, inputs.unwrap_or_default()))
}

fn define(
    b: &mut Builder,
    scope: &Scope,
    definition: &Definition,
    span: &Span,
    supply: &mut Supply,
) -> Parsed<Value> {
    let mut arguments = Arguments::new(definition, span);
    let declared: Vec<_> = definition.types.iter().map(|ty| ty.resolve()).collect::<Parsed<_>>()?;
    let value = match (definition.op, &declared[..]) {
        ("input" | "weight" | "constant", [ty]) => {
            data::declare(b, definition, &mut arguments, ty, supply)?
        }
        (op @ ("input" | "weight" | "constant"), _) => {
            return Err(Fault::new(span, format!("this {op} needs a type, such as `: f32[2, 3]`")));
        }
        ("call" | "if" | "loop" | "custom_gradient", _) => {
            let value = operation::control(b, scope, definition.op, &mut arguments, declared)?;
            return arguments.finish().map(|()| value);
        }
        _ => operation::add(b, scope, definition, &mut arguments)?,
    };
    arguments.finish()?;
    match definition.types.last() {
        Some(written) if declared != [b[value].ty.clone()] => {
            let message = format!("the result is {}, not {}", b[value].ty, crate::list(declared));
            Err(Fault::new(&written.span, message))
        }
        _ => Ok(value),
    }
}
