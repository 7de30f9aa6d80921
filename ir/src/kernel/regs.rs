//! Instructions' names, and tables by those names.

use std::ops::{Index, IndexMut};

use cranelift_entity::entity_impl;
use serde::{Deserialize, Serialize};

/// The result of an instruction.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reg(u32);
entity_impl!(Reg, "r");

/// One item for each instruction of a kernel, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PerReg<T>(Vec<T>);

impl<T> Default for PerReg<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> PerReg<T> {
    /// The number of instructions.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// An instruction's item, if there is such an instruction.
    pub fn get(&self, reg: Reg) -> Option<&T> {
        self.0.get(reg.0 as usize)
    }

    /// Each instruction, with its item.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Reg, &T)> + ExactSizeIterator + Clone {
        self.keys().zip(&self.0)
    }

    /// The instructions.
    pub fn keys(
        &self,
    ) -> impl DoubleEndedIterator<Item = Reg> + ExactSizeIterator + Clone + use<T> {
        (0..self.0.len() as u32).map(Reg)
    }

    /// The items.
    pub fn values(&self) -> std::slice::Iter<'_, T> {
        self.0.iter()
    }

    pub(super) fn values_mut(&mut self) -> std::slice::IterMut<'_, T> {
        self.0.iter_mut()
    }

    /// Adds the item of a further instruction.
    pub fn push(&mut self, item: T) -> Reg {
        self.0.push(item);
        Reg(self.0.len() as u32 - 1)
    }
}

impl<T> Index<Reg> for PerReg<T> {
    type Output = T;

    fn index(&self, reg: Reg) -> &T {
        &self.0[reg.0 as usize]
    }
}

impl<T> IndexMut<Reg> for PerReg<T> {
    fn index_mut(&mut self, reg: Reg) -> &mut T {
        &mut self.0[reg.0 as usize]
    }
}
