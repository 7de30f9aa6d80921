//! The patterns by which a user names nodes and weights.

use std::iter::successors;

use wildmatch::WildMatch;

/// A whole name, in which `*` stands for any text and `?` for any character.
pub struct NamePattern(WildMatch);

impl NamePattern {
    /// Any text is a pattern.
    pub fn new(text: &str) -> Self {
        Self(WildMatch::new(text))
    }

    /// A traced node, such as `blocks.0.head@model.py:7`, also answers to each module that it lies
    /// within.
    pub fn means(&self, name: &str) -> bool {
        let path = name.split_once('@').map(|(path, _)| path);
        let modules = successors(path, |path| Some(path.rsplit_once('.')?.0));
        modules.chain([name]).any(|name| self.0.matches(name))
    }
}
