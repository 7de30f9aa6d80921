//! Matching the arguments of a line to what its operation asks for.

use super::expression::{Expr, Form};
use super::syntax::Definition;
use super::{Fault, Parsed, Span};

/// The arguments that have not been asked for yet.
pub(super) struct Arguments<'d, 'a> {
    rest: Vec<&'d (Option<&'a str>, Expr<'a>)>,
    op: &'a str,
    /// The whole line.
    pub span: Span,
}

impl<'d, 'a> Arguments<'d, 'a> {
    pub fn new(definition: &'d Definition<'a>, span: &Span) -> Self {
        Self { rest: definition.arguments.iter().collect(), op: definition.op, span: span.clone() }
    }

    /// The leading values, or with `numbers` all the leading arguments that have no key.
    pub fn operands(&mut self, numbers: bool) -> Vec<&'d Expr<'a>> {
        let operands = self.rest.iter().take_while(|(key, argument)| {
            key.is_none() && (numbers || matches!(argument.form, Form::Value(_)))
        });
        let count = operands.count();
        self.rest.drain(..count).map(|(_, argument)| argument).collect()
    }

    /// The argument with this key.
    pub fn keyed(&mut self, key: &str) -> Option<&'d Expr<'a>> {
        self.take(Some(key))
    }

    /// The argument with this key, or else the next that has none.
    pub fn optional(&mut self, key: &str) -> Option<&'d Expr<'a>> {
        self.keyed(key).or_else(|| self.take(None))
    }

    pub fn required(&mut self, key: &str) -> Parsed<&'d Expr<'a>> {
        self.optional(key)
            .ok_or_else(|| Fault::new(&self.span, format!("{} needs `{key}`", self.op)))
    }

    /// Refuses whatever was not asked for.
    pub fn finish(self) -> Parsed<()> {
        let Some((key, argument)) = self.rest.first() else { return Ok(()) };
        let what = key.map_or("argument".into(), |key| format!("`{key}`"));
        Err(Fault::new(&argument.span, format!("{} does not take this {what}", self.op)))
    }

    fn take(&mut self, key: Option<&str>) -> Option<&'d Expr<'a>> {
        let position = self.rest.iter().position(|(own, _)| *own == key)?;
        Some(&self.rest.remove(position).1)
    }
}
