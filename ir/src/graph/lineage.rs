//! What a weight was in the model that its author wrote.

use std::sync::Arc;

/// What training needs to know of a weight, or of an input's default, besides its name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Lineage {
    /// Whether it comes from no parameter, as a mask or a table does.
    pub buffer: bool,
    /// The names of the tensors that an exporter computed it from.
    pub folded_from: Arc<[Arc<str>]>,
}

impl Lineage {
    /// Makes one from its fields.
    pub fn new(buffer: bool, folded_from: impl IntoIterator<Item = impl Into<Arc<str>>>) -> Self {
        Self { buffer, folded_from: folded_from.into_iter().map(Into::into).collect() }
    }

    /// Whether it says nothing.
    pub fn is_plain(&self) -> bool {
        !self.buffer && self.folded_from.is_empty()
    }
}
