//! Operators with subgraphs. Each subgraph becomes a function, to which what it captures is passed.

mod branch;
mod cases;
mod function;
mod inline;
mod repeat;
mod scan;

use tenfuse_ir::{Builder, Result};

use crate::call::Call;
use crate::import::{Importer, Named};
use crate::item::Item;
use crate::{ops, order, proto};

impl<'a> Importer<'a> {
    pub(crate) fn control(&mut self, node: &'a proto::Node) -> Result<Vec<Item>> {
        let graphs = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
        for graph in graphs.clone() {
            if self.functions.operators(&graph.node)?.into_iter().any(ops::may_draw) {
                self.folder.draw(&mut self.builder)?;
            }
        }
        let mut names: Vec<&str> = graphs.flat_map(order::captured).collect();
        names.sort_unstable();
        names.dedup();
        let named: Named = names
            .into_iter()
            .filter_map(|name| Some((name, self.values.get(name)?.clone())))
            .collect();
        match node.op_type.as_str() {
            "If" => self.branch(node, named),
            "Loop" => self.repeat(node, named),
            "SequenceMap" => self.map_sequences(node, named),
            _ if self.opset < 9 => self.scan_batches(node, named),
            _ => self.scan(node, named),
        }
    }

    /// Reads a node's operands and attributes.
    fn read<T>(
        &mut self,
        node: &'a proto::Node,
        read: impl FnOnce(&mut Builder, &mut Call<'_, 'a>) -> Result<T>,
    ) -> Result<T> {
        let (b, mut call) = self.call(node);
        let parts = read(b, &mut call)?;
        call.check_read().map(|()| parts)
    }
}
