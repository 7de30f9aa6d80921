//! The grammar, which is the same for every operation.

use super::expression::{Expr, Form, Type};
use super::token::{Lexer, Token};
use super::{Fault, Parsed, Span, VERSION};
use crate::limits::TEXT_DEPTH;
use crate::{Origin, Relation};

pub(super) enum Statement<'a> {
    Define(Definition<'a>),
    Guard {
        left: Expr<'a>,
        relation: Relation,
        right: Expr<'a>,
        complaint: Option<String>,
    },
    Output {
        name: String,
        value: Expr<'a>,
    },
    /// Where the nodes and guards that follow came from.
    Source(Origin),
    /// The start of a function, which runs to the next one.
    Function {
        name: String,
        inherited: Option<Expr<'a>>,
    },
}

/// `%name = op arguments : type`.
pub(super) struct Definition<'a> {
    pub name: String,
    pub op: &'a str,
    pub op_span: Span,
    /// Each with its key, if it has one.
    pub arguments: Vec<(Option<&'a str>, Expr<'a>)>,
    /// One for each result, if they are written.
    pub types: Vec<Type<'a>>,
}

pub(super) struct Parser<'a> {
    pub version: u32,
    lexer: Lexer<'a>,
    /// The next token, and where it is.
    token: Token<'a>,
    span: Span,
    /// Where the token before it ends.
    end: usize,
    depth: usize,
}

impl<'a> Parser<'a> {
    /// Reads the version line.
    pub fn new(source: &'a str) -> Parsed<Self> {
        let lexer = Lexer::new(source);
        let mut parser =
            Self { version: VERSION, lexer, token: Token::End, span: 0..0, end: 0, depth: 0 };
        let first = parser.skip_empty_lines();
        if first.is_err() || parser.token != Token::Word("tfir") {
            let span = first.err().map_or(parser.span, |fault| fault.span);
            return Err(Fault::new(
                &span,
                format!("text IR must start with `tfir 1` or `tfir {VERSION}`"),
            ));
        }
        parser.advance()?;
        let (version, span) = parser.word("a version")?;
        let Ok(known @ 1..=VERSION) = version.parse() else {
            let error = crate::error!(Unsupported, "the version is {version}, not 1 or {VERSION}");
            return Err(Fault { error, span });
        };
        parser.version = known;
        parser.end_of_line()?;
        Ok(parser)
    }

    pub fn statement(&mut self) -> Parsed<Option<(Statement<'a>, Span)>> {
        self.skip_empty_lines()?;
        let start = self.span.start;
        let statement = match self.token.clone() {
            Token::End => return Ok(None),
            Token::Value(name) => self.definition(name)?,
            Token::Word("guard") => self.guard()?,
            Token::Word("output") => self.output()?,
            Token::Word("source") => self.source()?,
            Token::Word("function") => self.function()?,
            _ => {
                return Err(
                    self.expected("`%name = ...`, `guard`, `source`, `output` or `function`")
                );
            }
        };
        self.end_of_line()?;
        Ok(Some((statement, start..self.end)))
    }

    fn definition(&mut self, name: String) -> Parsed<Statement<'a>> {
        self.advance()?;
        self.expect("=")?;
        let (op, op_span) = self.word("an operation")?;
        let mut arguments = Vec::new();
        let mut more = !matches!(self.token, Token::End | Token::Mark(":"));
        while more {
            let first = self.expression()?;
            arguments.push(match first.form {
                Form::Word(key) if self.accept("=")? => (Some(key), self.expression()?),
                _ => (None, first),
            });
            more = self.accept(",")?;
        }
        let mut types = Vec::new();
        while self.accept(if types.is_empty() { ":" } else { "," })? {
            types.push(self.ty()?);
        }
        Ok(Statement::Define(Definition { name, op, op_span, arguments, types }))
    }

    fn ty(&mut self) -> Parsed<Type<'a>> {
        let (dtype, span) = self.word("an element type")?;
        self.expect("[")?;
        let shape = self.items("]")?;
        let dtype = Expr { form: Form::Word(dtype), span: span.clone() };
        Ok(Type { dtype, shape, span: span.start..self.end })
    }

    fn guard(&mut self) -> Parsed<Statement<'a>> {
        self.advance()?;
        let left = self.expression()?;
        let relation = match self.token {
            Token::Mark(mark) => Relation::from_name(mark),
            _ => None,
        };
        let relation = relation.ok_or_else(|| self.expected("`==`, `<=` or `->`"))?;
        self.advance()?;
        let right = self.expression()?;
        let complaint = if self.accept(",")? { Some(self.expression()?.text()?) } else { None };
        Ok(Statement::Guard { left, relation, right, complaint })
    }

    fn source(&mut self) -> Parsed<Statement<'a>> {
        self.advance()?;
        let mut sources = Vec::new();
        let mut more = self.token != Token::End;
        while more {
            let name = self.factor()?.text()?;
            self.expect("=")?;
            sources.push(Origin::new(&name, &self.factor()?.text()?));
            more = self.accept(",")?;
        }
        Ok(Statement::Source(Origin::merge(&sources)))
    }

    fn function(&mut self) -> Parsed<Statement<'a>> {
        self.advance()?;
        let name = self.factor()?.text()?;
        let inherited = if self.token == Token::End { None } else { Some(self.factor()?) };
        Ok(Statement::Function { name, inherited })
    }

    fn output(&mut self) -> Parsed<Statement<'a>> {
        self.advance()?;
        let first = self.expression()?;
        if let Form::Value(name) = &first.form {
            return Ok(Statement::Output { name: name.clone(), value: first });
        }
        let name = first.text()?;
        self.expect("=")?;
        Ok(Statement::Output { name, value: self.expression()? })
    }

    fn expression(&mut self) -> Parsed<Expr<'a>> {
        let mut terms = vec![self.term()?];
        // A minus sign is left for the term to read.
        while self.token == Token::Mark("-") || self.accept("+")? {
            terms.push(self.term()?);
        }
        Ok(self.joined(terms, Form::Sum))
    }

    fn term(&mut self) -> Parsed<Expr<'a>> {
        let mut factors = vec![self.factor()?];
        while self.accept("*")? {
            factors.push(self.factor()?);
        }
        Ok(self.joined(factors, Form::Product))
    }

    fn joined(&self, mut parts: Vec<Expr<'a>>, form: fn(Vec<Expr<'a>>) -> Form<'a>) -> Expr<'a> {
        let span = parts[0].span.start..self.end;
        if parts.len() == 1 { parts.remove(0) } else { Expr { form: form(parts), span } }
    }

    fn factor(&mut self) -> Parsed<Expr<'a>> {
        let start = self.span.start;
        self.depth += 1;
        if self.depth > TEXT_DEPTH {
            let message = format!("this is nested deeper than the limit of {TEXT_DEPTH}");
            return Err(Fault::new(&self.span, message));
        }
        let form = match self.token.clone() {
            Token::Value(name) => self.advance().map(|()| Form::Value(name))?,
            Token::Quoted(text) => self.advance().map(|()| Form::Quoted(text))?,
            Token::Word(word) => {
                self.advance()?;
                if self.accept("(")? {
                    Form::Call(word, self.items(")")?)
                } else {
                    Form::Word(word)
                }
            }
            _ if self.accept("-")? => Form::Negated(Box::new(self.factor()?)),
            _ if self.accept("[")? => Form::List(self.items("]")?),
            _ if self.accept("(")? => {
                let inner = self.expression()?;
                self.expect(")")?;
                inner.form
            }
            _ => return Err(self.expected("a value, a number, a size or a list")),
        };
        self.depth -= 1;
        Ok(Expr { form, span: start..self.end })
    }

    /// Expressions with commas between them, up to a closing bracket.
    fn items(&mut self, close: &str) -> Parsed<Vec<Expr<'a>>> {
        let mut items = Vec::new();
        while !self.accept(close)? {
            items.push(self.expression()?);
            if self.token != Token::Mark(close) && !self.accept(",")? {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    fn advance(&mut self) -> Parsed<()> {
        self.end = self.span.end;
        (self.token, self.span) = self.lexer.next()?;
        Ok(())
    }

    fn accept(&mut self, mark: &str) -> Parsed<bool> {
        let found = self.token == Token::Mark(mark);
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    fn expect(&mut self, mark: &str) -> Parsed<()> {
        if self.accept(mark)? { Ok(()) } else { Err(self.expected(&format!("`{mark}`"))) }
    }

    fn word(&mut self, what: &str) -> Parsed<(&'a str, Span)> {
        let Token::Word(word) = self.token else { return Err(self.expected(what)) };
        let span = self.span.clone();
        self.advance().map(|()| (word, span))
    }

    fn end_of_line(&self) -> Parsed<()> {
        if self.token == Token::End { Ok(()) } else { Err(self.expected("the end of the line")) }
    }

    fn skip_empty_lines(&mut self) -> Parsed<()> {
        while self.token == Token::End && !self.lexer.is_exhausted() {
            self.advance()?;
        }
        Ok(())
    }

    fn expected(&self, what: &str) -> Fault {
        Fault::new(&self.span, format!("expected {what}"))
    }
}
