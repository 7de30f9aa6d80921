//! If.

use tenfuse_ir::graph::Control;
use tenfuse_ir::{DType, Result, Value, ensure};
use tenfuse_ops::single;

use crate::import::{Importer, Named};
use crate::item::Item;
use crate::proto;

impl<'a> Importer<'a> {
    pub(super) fn branch(&mut self, node: &'a proto::Node, named: Named<'a>) -> Result<Vec<Item>> {
        let (condition, graphs) = self.read(node, |b, n| {
            let graphs = [n.graph("then_branch")?, n.graph("else_branch")?];
            Ok((single(b, n.operand(0)?)?, graphs))
        })?;
        ensure!(self.builder.dtype(condition) == DType::Bool, Model, "the condition is not a bool");
        // The branches may differ in rank, or one may be invalid for the calls that take the other.
        // Either is no obstacle if the condition can be a key.
        if let Some(known) = self.folder.demand(&mut self.builder, condition)? {
            return self.subgraph(graphs[usize::from(known.bytes() == [0])], Vec::new(), named);
        }
        let wants = std::mem::take(&mut self.folder.wants);
        self.both_branches(condition, graphs, named).inspect_err(|_| {
            if self.folder.wants.is_empty() {
                self.folder.wants = wants;
            }
        })
    }

    fn both_branches(
        &mut self,
        condition: Value,
        graphs: [&'a proto::Graph; 2],
        named: Named<'a>,
    ) -> Result<Vec<Item>> {
        let captures = self.captures(named)?;
        let mut import = |graph| {
            let function = self.builder.function();
            let (mut part, _, named) = self.open(function, &[], &captures)?;
            let items = self.within(&mut part, |this| this.subgraph(graph, Vec::new(), named))?;
            Ok::<_, tenfuse_ir::Error>((part, items))
        };
        let ((mut then, yes), (mut otherwise, no)) = (import(graphs[0])?, import(graphs[1])?);
        ensure!(yes.len() == no.len(), Model, "the branches have different numbers of results");
        let (mut forms, mut ours, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
        for (yes, no) in yes.iter().zip(&no) {
            let form = yes.form(&then.builder)?.join(&no.form(&otherwise.builder)?)?;
            form.flatten(&mut then.builder, Some(yes), &mut ours)?;
            form.flatten(&mut otherwise.builder, Some(no), &mut theirs)?;
            forms.push(form);
        }
        let types = ours.iter().zip(&theirs);
        let types = types
            .map(|(&a, &b)| self.outside(then.builder[a].ty.clone(), &otherwise.builder[b].ty))
            .collect();
        let control = Control::If(
            self.builder.close("then", then.builder, &ours)?,
            self.builder.close("else", otherwise.builder, &theirs)?,
        );
        let operands = [&[condition], &captures.passed[..]].concat();
        let mut results = self.builder.control(control, &operands, types)?.into_iter();
        forms.iter().map(|form| form.assemble(&mut results)).collect()
    }
}
