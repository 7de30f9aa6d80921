//! What an import takes to be so because it nearly always is.
//!
//! A presumption is a guard that gives a simpler graph. A call that breaks one is no fault: the model
//! is imported again, knowing the sizes of that call or presuming nothing of its data.

use std::cell::{Cell, RefCell};

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::{Builder, Condition, Error, Result, error};

use super::folder::Folder;
use crate::fit::{Sizes, evaluate};

/// Ends the complaint of each guard that presumes something of data.
const MARK: &str = ", unlike what the import presumed";

/// Something about a node's operands that depends on data, but has few possibilities.
pub(crate) enum Doubt {
    Holds(Condition),
    /// The length of the operand with this name.
    Length(String),
    /// Its elements, which are axes.
    Elements(String),
}

/// What a graph relies on.
#[derive(Clone, Default)]
pub(crate) struct Presumed {
    /// Conditions on the sizes of the inputs, and whether each holds.
    conditions: FxHashMap<Condition, bool>,
    pub of_data: bool,
    /// The first condition that a rank follows from, and whether any such depends on data.
    pub of_ranks: Option<Condition>,
    ranks_of_data: bool,
    /// Those of the guards that are presumptions.
    pub complaints: FxHashSet<String>,
    /// How many of those guards a node has to check: they read data, or are in a function.
    pub checks: usize,
    /// The names of the values that may rely on such a guard.
    pub reliant: FxHashSet<String>,
}

impl Presumed {
    /// Whether these sizes of the inputs agree, as far as they tell.
    pub fn allows(&self, sizes: &Sizes) -> bool {
        self.conditions.iter().all(|(own, &was)| decide(own, sizes).is_none_or(|is| is == was))
    }

    /// Notes values that were made from others, starting when there were this many checks.
    pub fn follow<'a>(
        &mut self,
        checks: usize,
        mut read: impl Iterator<Item = &'a str>,
        made: &[String],
    ) {
        if self.checks > checks || (checks > 0 && read.any(|name| self.reliant.contains(name))) {
            self.reliant.extend(made.iter().filter(|name| !name.is_empty()).cloned());
        }
    }

    /// With a wrong rank, any later guard may be wrong too, and may be checked first.
    pub fn excuses(&self, error: &Error) -> bool {
        self.ranks_of_data || (self.of_data && error.to_string().contains(MARK))
    }
}

fn decide(Condition { left, relation, right, .. }: &Condition, sizes: &Sizes) -> Option<bool> {
    Some(relation.holds(evaluate(left, sizes)?, evaluate(right, sizes)?))
}

/// The terms of one import.
#[derive(Default)]
pub(crate) struct Presumptions {
    /// The sizes of the inputs that are given.
    pub sizes: Sizes,
    /// Whether nothing may be presumed of a size that is not among those.
    pub is_exact: bool,
    /// Whether to branch on data where a key would give a better graph, if there were one.
    pub is_lenient: bool,
    /// Whether a lenient import would have gone further.
    pub needs_leniency: Cell<bool>,
    pub made: RefCell<Presumed>,
}

impl Folder {
    /// Whether the graph can rely on a condition, or on its opposite. It is `None` if neither.
    pub fn presume(
        &self,
        b: &mut Builder,
        condition: Condition,
        complaint: &str,
    ) -> Result<Option<bool>> {
        let fact = self.facts.iter().find(|(own, _)| *own == condition).map(|&(_, holds)| holds);
        if let Some(holds) = condition.decide().or(fact) {
            return Ok(Some(holds));
        }
        let (terms, is_early) = (&self.presumptions, self.is_early(&condition));
        let known = decide(&condition, &terms.sizes).filter(|_| is_early);
        if terms.is_exact && known.is_none() {
            return Ok(None);
        }
        let (holds, mut made) = (known.unwrap_or(true), terms.made.borrow_mut());
        if is_early {
            made.conditions.insert(condition.clone(), holds);
        }
        if holds {
            let complaint = format!("{complaint}{}", if is_early { "" } else { MARK });
            b.require(condition, &complaint)?;
            made.complaints.insert(complaint);
            made.of_data |= !is_early;
            made.checks += usize::from(!is_early || self.is_inner);
        }
        Ok(Some(holds))
    }

    /// As [`Folder::presume`], for a condition that a rank follows from. If it is open, the node fails,
    /// and is imported again for each outcome.
    pub fn presume_rank(
        &mut self,
        b: &mut Builder,
        condition: Condition,
        complaint: &str,
    ) -> Result<bool> {
        let holds = self.presume_rank_if_allowed(b, condition.clone(), complaint)?;
        holds.ok_or_else(|| {
            self.doubt = Some(Doubt::Holds(condition));
            error!(Unsupported, "a rank depends on data")
        })
    }

    pub fn presume_rank_if_allowed(
        &self,
        b: &mut Builder,
        condition: Condition,
        complaint: &str,
    ) -> Result<Option<bool>> {
        if condition.decide().is_none() && !self.presumptions.is_exact {
            let mut made = self.presumptions.made.borrow_mut();
            made.ranks_of_data |= !self.is_early(&condition);
            made.of_ranks.get_or_insert_with(|| condition.clone());
        }
        self.presume(b, condition, complaint)
    }

    fn is_early(&self, condition: &Condition) -> bool {
        self.follows_from_inputs(&condition.left) && self.follows_from_inputs(&condition.right)
    }
}
