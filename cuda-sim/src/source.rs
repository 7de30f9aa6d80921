//! Cutting one kernel out of a module's source, so that g++ compiles only what is launched.

use std::ops::Range;

const START: &str = "extern \"C\" __global__";
/// Lower numbers are left to the lines of the simulator's header.
const FIRST_LINE: u32 = 10_002;

/// The source of a module, and where its kernels are.
pub struct Source {
    text: String,
    kernels: Vec<Definition>,
}

struct Definition {
    name: String,
    name_at: usize,
    /// The first argument of `__launch_bounds__`.
    bound: String,
    span: Range<usize>,
}

impl Source {
    pub fn new(text: &str) -> Self {
        // Comments may hold unbalanced braces. They also name nodes, which would defeat the cache.
        let text = without_comments(text);
        let starts = text.match_indices(START).map(|(start, _)| start);
        let kernels = starts.filter_map(|start| definition(&text, start)).collect();
        Self { text, kernels }
    }

    /// The source without its other kernels, followed by the exports for this one.
    pub fn isolate(&self, name: &str) -> Option<String> {
        let kernel = self.kernels.iter().find(|kernel| kernel.name == name)?;
        let (mut kept, mut from) = (String::new(), 0);
        for each in &self.kernels {
            kept += &self.text[from..each.span.start];
            from = each.span.end;
            if each.name == name {
                // Its name has its position in the module, which would defeat the cache.
                kept += &self.text[each.span.start..each.name_at];
                kept += "sim_kernel";
                kept += &self.text[each.name_at + name.len()..from];
            }
        }
        kept += &self.text[from..];
        let lines: Vec<_> = kept.lines().filter(|line| !line.trim().is_empty()).collect();
        Some(format!(
            "#line {FIRST_LINE}\n{}\nSIM_EXPORT(sim_kernel, {})\n",
            lines.join("\n"),
            kernel.bound
        ))
    }
}

/// The line of an isolated kernel that g++ gives this number.
pub fn line(isolated: &str, number: u32) -> Option<&str> {
    isolated.lines().nth(number.checked_sub(FIRST_LINE)? as usize + 1)
}

fn without_comments(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some(slash) = text.find('/') {
        kept += &text[..slash];
        text = &text[slash..];
        if text.starts_with("//") {
            text = &text[text.find('\n').unwrap_or(text.len())..];
        } else if text.starts_with("/*") {
            kept.push(' ');
            text = text[2..].split_once("*/").map_or("", |(_, rest)| rest);
        } else {
            kept.push('/');
            text = &text[1..];
        }
    }
    kept + text
}

fn definition(text: &str, start: usize) -> Option<Definition> {
    let body = start + text[start..].find('{')?;
    let mut head = &text[start..body];
    let mut bound = "1024";
    if let Some((_, rest)) = head.split_once("__launch_bounds__") {
        let end = closing(rest, '(', ')')?;
        bound = rest[rest.find('(')? + 1..end].split(',').next()?;
        head = &rest[end + 1..];
    }
    let before = head.split_once('(')?.0.trim_end();
    let name = before.split_whitespace().last()?;
    let name_at = body - head.len() + before.len() - name.len();
    let end = body + closing(&text[body..], '{', '}')? + 1;
    Some(Definition { name: name.into(), name_at, bound: bound.into(), span: start..end })
}

/// The position of the bracket that closes the first one.
fn closing(text: &str, open: char, close: char) -> Option<usize> {
    let mut depth = 0;
    text.match_indices([open, close]).find_map(|(position, bracket)| {
        depth += if bracket.starts_with(open) { 1 } else { -1 };
        (depth == 0).then_some(position)
    })
}
