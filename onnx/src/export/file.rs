//! Writing a model and its external data, one tensor at a time.

use std::io::{self, Write};

use super::layout::Layout;
use super::messages::{described, graph, lineage};
use super::net::{Net, SMALL};
use super::stored::Stored;
use super::wire::{Message, entry, message};
use super::{IR_VERSION, OPSET};

/// External tensors start at a page, so that a runtime can map them.
const PAGE: usize = 4096;

/// An ONNX model that is ready to write.
pub struct Model {
    /// The main graph, without its initializers.
    graph: Message,
    initializers: Vec<(String, Stored)>,
}

impl Model {
    /// The most bytes that protobuf allows in one file.
    pub const LARGEST: usize = i32::MAX as usize;

    pub(super) fn new(mut net: Net) -> Self {
        let layout = Layout::of(&mut net);
        let (mut graph, mut initializers) = (graph(&net, &layout, 0), Vec::new());
        for &(id, position) in &layout.stored {
            let (name, stored) = (layout.name(&net, id), &net.stored[position]);
            if net.blocks[0].inputs.iter().all(|input| input.id != id) {
                graph = graph.each(13, lineage(name, stored));
            }
            initializers.push((name.into(), stored.clone()));
        }
        Self { graph, initializers }
    }

    /// The bytes that [`Model::write`] writes.
    pub fn bytes(&self, external: Option<&str>) -> usize {
        let pieces = self.pieces(external);
        pieces.iter().map(|(head, tail)| head.0.len() + tail.map_or(0, Stored::bytes)).sum()
    }

    /// Writes the model. With the name of an `external` file, it leaves large tensors to [`Model::write_data`].
    pub fn write(&self, out: &mut dyn Write, external: Option<&str>) -> io::Result<()> {
        self.pieces(external).into_iter().try_for_each(|(head, tail)| {
            out.write_all(&head.0)?;
            tail.map_or(Ok(()), |stored| stored.write(out))
        })
    }

    /// Writes the file of external data.
    pub fn write_data(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut end = 0;
        for (_, stored, offset) in self.placed() {
            let Some(offset) = offset else { continue };
            out.write_all(&[0; PAGE][..offset - end])?;
            stored.write(out)?;
            end = offset + stored.bytes();
        }
        Ok(())
    }

    /// Each initializer, with its offset in the external data unless it is too small to go there.
    fn placed(&self) -> impl Iterator<Item = (&str, &Stored, Option<usize>)> {
        self.initializers.iter().scan(0, |next, (name, stored)| {
            let offset = (stored.bytes() > SMALL).then_some(*next);
            *next += offset.map_or(0, |_| stored.bytes().next_multiple_of(PAGE));
            Some((name.as_str(), stored, offset))
        })
    }

    /// The model's file, as encoded bytes that may each be followed by a tensor's elements.
    fn pieces(&self, external: Option<&str>) -> Vec<(Message, Option<&Stored>)> {
        let mut pieces = vec![(Message(self.graph.0.clone()), None)];
        for (name, stored, offset) in self.placed() {
            let (tensor, len) =
                (described(stored.shape(), stored.code()).with(8, name), stored.bytes());
            if let (Some(file), Some(offset)) = (external, offset) {
                let (offset, len) = (offset.to_string(), len.to_string());
                let entries =
                    [entry("location", file), entry("offset", &offset), entry("length", &len)];
                pieces.push((message().with(5, tensor.each(13, entries).int(14, 1)), None));
            } else {
                let tensor = tensor.announce(9, len);
                pieces.push((message().announce(5, tensor.0.len() + len), None));
                pieces.push((tensor, Some(stored)));
            }
        }
        let len = pieces.iter().map(|(head, tail)| head.0.len() + tail.map_or(0, Stored::bytes));
        let model = message()
            .int(1, IR_VERSION)
            .with(2, "tenfuse")
            .with(3, env!("CARGO_PKG_VERSION"))
            .with(8, message().with(1, "").int(2, OPSET))
            .announce(7, len.sum());
        pieces.insert(0, (model, None));
        pieces
    }
}
