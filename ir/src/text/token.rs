//! Splitting the text into tokens.

use super::print::is_name_char;
use super::{Fault, Parsed, Span};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// `%name` or `%"name"`.
    Value(String),
    /// A keyword, a symbol or a number.
    Word(&'a str),
    Quoted(String),
    Mark(&'a str),
    /// A line break outside brackets, or the end of the text.
    End,
}

const MARKS: [&str; 13] = ["==", "<=", "->", "=", ":", ",", "(", ")", "[", "]", "+", "-", "*"];

pub(super) struct Lexer<'a> {
    source: &'a str,
    at: usize,
    /// Where each bracket that is still open stands.
    open: Vec<usize>,
}

impl<'a> Lexer<'a> {
    pub fn new(source: &'a str) -> Self {
        Self { source, at: 0, open: Vec::new() }
    }

    pub fn is_exhausted(&self) -> bool {
        self.rest().is_empty()
    }

    pub fn next(&mut self) -> Parsed<(Token<'a>, Span)> {
        self.skip_blanks();
        let start = self.at;
        let token = match self.rest().chars().next() {
            None => match self.open.last() {
                Some(&at) => return Err(Fault::new(&(at..at + 1), "this bracket is never closed")),
                None => Token::End,
            },
            Some('\n') => {
                self.at += 1;
                let end = self.source[..start].trim_end_matches('\r').len();
                return Ok((Token::End, end..end));
            }
            Some('"') => Token::Quoted(self.quoted()?),
            Some('%') => {
                self.at += 1;
                Token::Value(match self.take_while(is_name_char) {
                    "" if self.rest().starts_with('"') => self.quoted()?,
                    "" => return Err(Fault::new(&(start..self.at), "expected a name after `%`")),
                    name => name.into(),
                })
            }
            Some(c) if is_name_char(c) => Token::Word(self.word()),
            Some(c) => {
                let Some(mark) = MARKS.into_iter().find(|mark| self.rest().starts_with(mark))
                else {
                    let span = start..start + c.len_utf8();
                    return Err(Fault::new(&span, format!("unexpected character {c:?}")));
                };
                match mark {
                    "(" | "[" => self.open.push(start),
                    ")" | "]" => drop(self.open.pop()),
                    _ => {}
                }
                self.at += mark.len();
                Token::Mark(mark)
            }
        };
        Ok((token, start..self.at))
    }

    fn rest(&self) -> &'a str {
        &self.source[self.at..]
    }

    fn take_while(&mut self, test: impl Fn(char) -> bool) -> &'a str {
        let rest = self.rest();
        let len = rest.find(|c| !test(c)).unwrap_or(rest.len());
        self.at += len;
        &rest[..len]
    }

    fn skip_blanks(&mut self) {
        let bracketed = !self.open.is_empty();
        loop {
            self.take_while(|c| c.is_whitespace() && (c != '\n' || bracketed));
            if !self.rest().starts_with('#') {
                return;
            }
            self.take_while(|c| c != '\n');
        }
    }

    fn word(&mut self) -> &'a str {
        let start = self.at;
        let word = self.take_while(is_name_char);
        let is_mantissa = word.strip_suffix(['e', 'E']).is_some_and(|m| m.parse::<f64>().is_ok());
        if is_mantissa && self.rest().starts_with(['+', '-']) {
            self.at += 1;
            self.take_while(is_name_char);
        }
        &self.source[start..self.at]
    }

    /// A string with Rust's escapes, which are what the printer writes.
    fn quoted(&mut self) -> Parsed<String> {
        let (start, mut text) = (self.at, String::new());
        self.at += 1;
        loop {
            text.push_str(self.take_while(|c| !matches!(c, '"' | '\\' | '\n')));
            match self.rest().chars().next() {
                Some('"') => break self.at += 1,
                Some('\\') => {
                    let span = self.at..self.at + 1;
                    let (c, len) = escape(&self.rest()[1..])
                        .ok_or_else(|| Fault::new(&span, "this escape is not valid"))?;
                    text.push(c);
                    self.at += 1 + len;
                }
                _ => return Err(Fault::new(&(start..start + 1), "this quote is never closed")),
            }
        }
        Ok(text)
    }
}

/// The character that the text after a backslash stands for, and how many bytes say so.
fn escape(text: &str) -> Option<(char, usize)> {
    if let Some((digits, _)) = text.strip_prefix("u{").and_then(|rest| rest.split_once('}')) {
        return Some((char::from_u32(u32::from_str_radix(digits, 16).ok()?)?, digits.len() + 3));
    }
    let c = match text.chars().next()? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        '0' => '\0',
        c @ ('\\' | '"' | '\'') => c,
        _ => return None,
    };
    Some((c, 1))
}
