//! Sizes that branches choose among a few numbers, such as the length of a shape whose rank depends on data.

use std::collections::BTreeSet;

use tenfuse_ir::{Atom, Size};

use super::folder::Folder;
use crate::fit::{Sizes, evaluate};

/// The most combinations of symbols' values that are followed.
const MOST: usize = 64;

impl Folder {
    /// Every value that a size can have, if those are known and few.
    pub fn possible(&self, size: &Size) -> Option<BTreeSet<i64>> {
        let mut symbols = BTreeSet::new();
        size.visit(&mut |atom| {
            if let Atom::Symbol(symbol) = atom {
                symbols.insert(symbol.clone());
            }
        });
        let mut all = vec![Sizes::default()];
        for symbol in symbols {
            let values = self.chosen.get(&symbol).filter(|own| own.len() * all.len() <= MOST)?;
            let with = |sizes: &Sizes, value: i64| {
                sizes.clone().into_iter().chain([(symbol.clone(), value)]).collect()
            };
            all = all.iter().flat_map(|sizes| values.iter().map(|&x| with(sizes, x))).collect();
        }
        all.iter().map(|sizes| evaluate(size, sizes)).collect()
    }

    /// Notes that a size is one of two others, each with the folder of its own branch.
    pub fn note_choice(&mut self, size: &Size, arms: [(&Self, &Size); 2]) {
        let [ours, theirs] = arms.map(|(folder, size)| folder.possible(size));
        if let (Some(symbol), Some(ours), Some(theirs)) = (size.as_symbol(), ours, theirs) {
            self.chosen.insert(symbol.clone(), &ours | &theirs);
        }
    }
}
