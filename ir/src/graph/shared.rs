//! A list that a copy shares for as long as the two agree.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

/// A list that is stored as a prefix of another, for as long as the two agree. Most passes change
/// nothing in most graphs, and their copy of the nodes then allocates nothing.
#[derive(Clone)]
pub(super) struct Shared<T> {
    all: Arc<Vec<T>>,
    len: usize,
}

impl<T: Clone> Shared<T> {
    /// An empty list, which may go on to be this one.
    pub fn rewound(&self) -> Self {
        Self { all: self.all.clone(), len: 0 }
    }

    /// Takes the next item of the list that this one was rewound from, if that is the one wanted.
    pub fn follow(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> bool {
        let follows = self.all.get(self.len).is_some_and(is_wanted);
        self.len += usize::from(follows);
        follows
    }

    pub fn push(&mut self, item: T) {
        self.part();
        Arc::make_mut(&mut self.all).push(item);
        self.len += 1;
    }

    pub fn get_mut(&mut self, position: usize) -> &mut T {
        self.part();
        &mut Arc::make_mut(&mut self.all)[position]
    }

    /// Lets go of the items that were not followed.
    pub fn part(&mut self) {
        if self.len < self.all.len() {
            self.all = Arc::new(self.to_vec());
        }
    }
}

impl<T> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.all[..self.len]
    }
}

impl<T> From<Vec<T>> for Shared<T> {
    fn from(items: Vec<T>) -> Self {
        Self { len: items.len(), all: items.into() }
    }
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<T: fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_parts_from_its_original_where_they_differ() {
        let original = Shared::from(vec![1, 2, 3]);
        let mut copy = original.rewound();
        assert!(copy.follow(|&x| x == 1) && !copy.follow(|&x| x == 7));
        assert!(copy[..] == [1] && copy.as_ptr() == original.as_ptr());
        copy.push(7);
        assert!(!copy.follow(|_| true));
        assert_eq!((&copy[..], &original[..]), (&[1, 7][..], &[1, 2, 3][..]));
    }
}
