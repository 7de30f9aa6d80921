//! Facts about sizes that could not be proved, and so are checked on each call.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::names::named_enum;
use crate::{Atom, Origin, Size};

named_enum! {
    /// How two sizes must relate.
    Relation {
        Equal = "==",
        AtMost = "<=",
        /// The left equals the right, or is 1.
        Broadcasts = "->",
    }
}

/// A statement about two sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Condition {
    /// The first size.
    pub left: Size,
    /// How it must relate to the second.
    pub relation: Relation,
    /// The second size.
    pub right: Size,
}

/// A condition that a call must meet. It stays when the node that needed it is optimised away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Guard {
    /// What must hold.
    pub condition: Condition,
    /// What is wrong if it does not, such as "the element count changes".
    pub complaint: Arc<str>,
    /// The node that needs it.
    pub origin: Origin,
}

impl Relation {
    /// Whether two numbers relate so.
    pub fn holds(self, left: i64, right: i64) -> bool {
        match self {
            Self::Equal => left == right,
            Self::AtMost => left <= right,
            Self::Broadcasts => left == right || left == 1,
        }
    }

    /// Words for the relation's failure, to go between the two sizes.
    #[doc(hidden)]
    pub fn denial(self) -> &'static str {
        match self {
            Self::Equal => "is not",
            Self::AtMost => "exceeds the limit of",
            Self::Broadcasts => "is neither 1 nor",
        }
    }
}

impl Condition {
    /// `left == right`.
    pub fn equal(left: impl Into<Size>, right: impl Into<Size>) -> Self {
        Self { left: left.into(), relation: Relation::Equal, right: right.into() }
    }

    /// `left <= right`.
    pub fn at_most(left: impl Into<Size>, right: impl Into<Size>) -> Self {
        Self { left: left.into(), relation: Relation::AtMost, right: right.into() }
    }

    /// `left == right || left == 1`.
    pub fn broadcasts(left: impl Into<Size>, right: impl Into<Size>) -> Self {
        Self { left: left.into(), relation: Relation::Broadcasts, right: right.into() }
    }

    /// Whether it holds, if that is the same for every call.
    pub fn decide(&self) -> Option<bool> {
        let Self { left, relation, right } = self;
        if let (Some(left), Some(right)) = (left.as_const(), right.as_const()) {
            return Some(relation.holds(left, right));
        }
        let proved = match relation {
            Relation::Equal => left == right,
            Relation::AtMost => left.at_most(right) || vanishes_with(left, right),
            Relation::Broadcasts => left == right || *left == 1,
        };
        proved.then_some(true)
    }
}

/// Whether `flag` is `min(product, 1)` and `size` is a factor of the product: "if there are any
/// elements, this axis is not empty".
fn vanishes_with(flag: &Size, size: &Size) -> bool {
    matches!(flag.as_atom(), Some(Atom::Min(product, one))
        if *one == 1 && size.is_nonnegative() && product.exact_div(size).is_some())
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.left, self.relation, self.right)
    }
}
