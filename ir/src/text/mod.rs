//! The text form of graphs, `.tfir`, which `docs/text-ir.md` describes.
//!
//! `Graph` prints it through `Display`, and what is printed parses back to the same text.

mod arguments;
mod data;
mod expression;
mod operation;
mod print;
mod syntax;
mod token;

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use rustc_hash::FxHashMap;

use self::arguments::Arguments;
pub use self::print::external_tensors;
use self::syntax::{Definition, Parser, Statement};
use crate::{Builder, Condition, Error, Graph, Origin, Result, Tensor, Value, error};

/// The version on the first line, which is the only one so far.
const VERSION: u32 = 1;

/// Parses a graph. Errors quote the line, under `file_name`.
///
/// `weights` is asked, by name, for each tensor that the text declares `external`.
pub fn parse(
    source: &str,
    file_name: &str,
    weights: &mut dyn FnMut(&str) -> Option<Tensor>,
) -> Result<Graph> {
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    read(source, weights).map_err(|Fault { error, span }| {
        let marked = AnnotationKind::Primary.span(span);
        let snippet = Snippet::source(source).path(file_name).annotation(marked);
        // Whoever shows the error says that it is one.
        let report = Level::ERROR.no_name().primary_title(error.to_string()).element(snippet);
        Error::new(error.kind(), Renderer::plain().render(&[report]))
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

fn read(source: &str, weights: &mut dyn FnMut(&str) -> Option<Tensor>) -> Parsed<Graph> {
    let mut parser = Parser::new(source)?;
    let (mut b, mut scope) = (Builder::new(), Scope::default());
    let mut input_types = Vec::new();
    while let Some((statement, span)) = parser.statement()? {
        match statement {
            Statement::Define(definition) => {
                if scope.contains_key(&definition.name) {
                    let message = format!("%{} is defined twice", definition.name);
                    return Err(Fault::new(&span, message));
                }
                let value = define(&mut b, &scope, &definition, &span, weights)?;
                input_types.extend(definition.ty.filter(|_| definition.op == "input"));
                scope.insert(definition.name, value);
            }
            Statement::Guard { left, relation, right, complaint } => {
                let condition = Condition { left: left.size()?, relation, right: right.size()? };
                b.set_origin(Origin::new(&condition.to_string(), "guard"));
                let complaint = complaint.as_deref().unwrap_or("the guard does not hold");
                b.require(condition, complaint).map_err(Fault::at(&span))?;
            }
            Statement::Output { name, value } => {
                b.output(&name, value.value(&scope)?).map_err(Fault::at(&span))?;
            }
        }
    }
    // All that is left to fail is an input whose size has a symbol that no input binds.
    let inputs = input_types.first().zip(input_types.last());
    let inputs = inputs.map_or(0..0, |(first, last)| first.span.start..last.span.end);
    b.finish().map_err(Fault::at(&inputs))
}

fn define(
    b: &mut Builder,
    scope: &Scope,
    definition: &Definition,
    span: &Span,
    weights: &mut dyn FnMut(&str) -> Option<Tensor>,
) -> Parsed<Value> {
    b.set_origin(Origin::new(&definition.name, definition.op));
    let mut arguments = Arguments::new(definition, span);
    let declared = definition.ty.as_ref().map(|ty| ty.resolve()).transpose()?;
    let value = match (definition.op, &declared) {
        ("input" | "weight" | "constant", Some(ty)) => {
            data::declare(b, definition, &mut arguments, ty, weights)?
        }
        (op @ ("input" | "weight" | "constant"), None) => {
            return Err(Fault::new(span, format!("this {op} needs a type, such as `: f32[2, 3]`")));
        }
        _ => operation::add(b, scope, definition, &mut arguments)?,
    };
    arguments.finish()?;
    match declared.zip(definition.ty.as_ref()) {
        Some((declared, written)) if declared != b[value].ty => {
            Err(Fault::new(&written.span, format!("the result is {}, not {declared}", b[value].ty)))
        }
        _ => Ok(value),
    }
}
