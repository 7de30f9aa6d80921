//! If, and the fork that other operators share with it.

use tenfuse_ir::graph::Control;
use tenfuse_ir::{Condition, DType, Error, ErrorKind, Result, Value, ensure};
use tenfuse_ops::single;

use super::function::{Captures, Part};
use crate::import::{Importer, Named};
use crate::item::Item;
use crate::proto;

/// Imports what happens if a condition holds, or if it does not.
type Arm<'a, 'b> = &'b dyn Fn(&mut Importer<'a>, bool, Named<'a>) -> Result<Vec<Item>>;

impl<'a> Importer<'a> {
    pub(super) fn branch(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (condition, graphs) = self.read(node, |b, n| {
            let graphs = [n.graph("then_branch")?, n.graph("else_branch")?];
            Ok((single(b, n.operand(0)?)?, graphs))
        })?;
        ensure!(self.builder.dtype(condition) == DType::Bool, Model, "the condition is not a bool");
        // The branches may differ in rank, or one may be invalid for the calls that take the other.
        // It is best then that the condition be a key, so only a lenient import allows either.
        if let Some(known) = self.folder.demand(&mut self.builder, condition)? {
            return self.subgraph(graphs[usize::from(known.bytes() == [0])], Vec::new(), named);
        }
        let wants = std::mem::take(&mut self.folder.wants);
        let arm = |this: &mut Self, taken: bool, named| {
            this.subgraph(graphs[usize::from(!taken)], Vec::new(), named)
        };
        let results = self.fork(condition, named, &arm);
        let presumptions = self.folder.presumptions.clone();
        if presumptions.is_lenient {
            return results;
        }
        let plain = results.and_then(|items| {
            let is_plain = !items.iter().any(|item| matches!(item, Item::Ranked(_)));
            ensure!(is_plain, Unsupported, "a result's rank depends on the branch that is taken");
            Ok(items)
        });
        plain.inspect_err(|_| {
            presumptions.needs_leniency.set(true);
            if self.folder.wants.is_empty() {
                self.folder.wants = wants;
            }
        })
    }

    /// Imports something as a function that takes the captures.
    pub(super) fn arm(
        &mut self,
        captures: &Captures<'a>,
        import: impl FnOnce(&mut Self, Named<'a>) -> Result<Vec<Item>>,
    ) -> Result<(Part, Vec<Item>)> {
        let function = self.builder.function();
        let (mut part, _, named) = self.open(function, &[], captures)?;
        let items = self.within(&mut part, |this| import(this, named))?;
        Ok((part, items))
    }

    /// Whether an import failed on the ranks or sizes that it met, so that a call can only fail too.
    pub(super) fn is_impossible(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Model && self.folder.wants.is_empty()
    }

    /// Imports `arm` for each value of a condition, and joins the results.
    pub(super) fn fork(
        &mut self,
        condition: Value,
        named: Named<'a>,
        arm: Arm<'a, '_>,
    ) -> Result<Vec<Item>> {
        let captures = self.captures(named)?;
        let mut arms = Vec::new();
        for taken in [true, false] {
            match self.arm(&captures, |this, named| arm(this, taken, named)) {
                Ok(imported) => arms.push(imported),
                Err(error) if self.folder.presumptions.is_lenient && self.is_impossible(&error) => {
                    let holds = self.builder.cast(condition, DType::I64)?;
                    let holds = self.folder.sizes(&mut self.builder, holds)?.remove(0);
                    let is_avoided = Condition::equal(holds, i64::from(!taken));
                    self.builder.require(is_avoided, &error.to_string())?;
                    return arm(self, !taken, captures.named);
                }
                Err(error) => return Err(error),
            }
        }
        let (otherwise, then) = (arms.remove(1), arms.remove(0));
        self.join(condition, &captures, [then, otherwise])
    }

    /// Adds the branch between two arms that take these captures.
    pub(super) fn join(
        &mut self,
        condition: Value,
        captures: &Captures<'a>,
        [(mut then, yes), (mut otherwise, no)]: [(Part, Vec<Item>); 2],
    ) -> Result<Vec<Item>> {
        ensure!(yes.len() == no.len(), Model, "the branches have different numbers of results");
        let (mut forms, mut ours, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
        for (yes, no) in yes.iter().zip(&no) {
            let form = yes.form(&then.builder)?.join(&no.form(&otherwise.builder)?)?;
            form.flatten(&mut then.builder, Some(yes), &mut ours)?;
            form.flatten(&mut otherwise.builder, Some(no), &mut theirs)?;
            forms.push(form);
        }
        let mut types = Vec::new();
        for (&a, &b) in ours.iter().zip(&theirs) {
            let (a, b) = (&then.builder[a].ty, &otherwise.builder[b].ty);
            let ty = self.outside(a.clone(), b);
            if let ([len], [a], [b]) = (&ty.shape[..], &a.shape[..], &b.shape[..]) {
                self.folder.note_choice(len, [(&then.folder, a), (&otherwise.folder, b)]);
            }
            types.push(ty);
        }
        let control = Control::If(
            self.builder.close("then", then.builder, &ours)?,
            self.builder.close("else", otherwise.builder, &theirs)?,
        );
        let operands = [&[condition], &captures.passed[..]].concat();
        let mut results = self.builder.control(control, &operands, types)?.into_iter();
        forms.iter().map(|form| form.assemble(&mut results)).collect()
    }
}
