//! What an operator's importer sees of its node.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use tenfuse_ir::{
    Builder, Condition, Result, Size, Tensor, Value, bail, ensure, error, limits, list,
};
use tenfuse_ops::random::Source;
use tenfuse_ops::{axes, axis};

use crate::external::ExternalData;
use crate::fold::{Doubt, Entry, Folder, Known};
use crate::item::{Item, Narrow};
use crate::proto::{self, Attribute};
use crate::{sparse, tensor};

/// Adds the nodes for one use of an operator, and returns its first result.
pub(crate) type Import = fn(&mut Builder, &mut Call) -> Result<Value>;

/// Attributes under the names that they have in one use.
pub(crate) type Attributes<'a> = Vec<(&'a str, &'a Attribute)>;

/// One use of an operator.
///
/// It notes which operands and attributes the importer asks for, and refuses a node that has any
/// other, so nothing that could change the meaning is ever ignored.
pub(crate) struct Call<'a, 'm> {
    /// The version of the operator set.
    pub opset: i64,
    node: &'m proto::Node,
    operands: Vec<Option<Item>>,
    operand_read: Vec<bool>,
    attributes: Attributes<'m>,
    attribute_read: Vec<bool>,
    results: Vec<Option<Item>>,
    folder: &'a mut Folder,
    external: &'a mut ExternalData,
}

impl<'a, 'm> Call<'a, 'm> {
    pub fn new(
        node: &'m proto::Node,
        opset: i64,
        operands: Vec<Option<Item>>,
        attributes: Attributes<'m>,
        (folder, external): (&'a mut Folder, &'a mut ExternalData),
    ) -> Self {
        Self {
            opset,
            node,
            operand_read: operands.iter().map(Option::is_none).collect(),
            operands,
            attribute_read: vec![false; attributes.len()],
            attributes,
            results: vec![None; node.output.len()],
            folder,
            external,
        }
    }

    /// Checks that all of the node's operands and attributes were understood.
    pub fn check_read(&self) -> Result<()> {
        let opset = self.opset;
        if let Some(index) = self.attribute_read.iter().position(|read| !read) {
            let name = self.attributes[index].0;
            bail!(Unsupported, "the attribute '{name}' is not supported in opset {opset}");
        }
        self.check_operands_read()
    }

    fn check_operands_read(&self) -> Result<()> {
        let opset = self.opset;
        if let Some(index) = self.operand_read.iter().position(|read| !read) {
            let name = self.operand_name(index);
            let kind =
                if matches!(self.operands[index], Some(Item::Tensor(_))) { "" } else { "such " };
            bail!(Model, "the operator takes no {kind}operand {index} ('{name}') in opset {opset}");
        }
        Ok(())
    }

    /// Gives the node's results, after checking that all of the node was understood.
    pub fn finish(mut self, first: Item) -> Result<Vec<Option<Item>>> {
        self.check_read()?;
        if self.wants(0) {
            self.results[0] = Some(first);
        }
        for (index, name) in self.node.output.iter().enumerate() {
            let given = self.results[index].is_some() || name.is_empty();
            ensure!(given, Unsupported, "result {index} ('{name}') is not supported");
        }
        Ok(self.results)
    }

    /// Replaces the operands, which must all have been read, for another operator's importer.
    pub fn restate(&mut self, operands: &[Option<Value>]) -> Result<()> {
        self.check_operands_read()?;
        self.operands = operands.iter().map(|operand| operand.map(Item::Tensor)).collect();
        self.operand_read = operands.iter().map(Option::is_none).collect();
        Ok(())
    }

    /// An operand that [`Call::restate`] has added has no name.
    fn operand_name(&self, index: usize) -> &'m str {
        self.node.input.get(index).map_or("", String::as_str)
    }

    /// How many operands the node lists.
    pub fn operand_count(&self) -> usize {
        self.operands.len()
    }

    /// How many results the node lists.
    pub fn result_count(&self) -> usize {
        self.results.len()
    }

    /// Whether the node names this result.
    pub fn wants(&self, index: usize) -> bool {
        self.node.output.get(index).is_some_and(|name| !name.is_empty())
    }

    /// Provides a result. An importer returns the first one instead.
    pub fn give(&mut self, index: usize, value: Value) {
        if self.wants(index) {
            self.results[index] = Some(Item::Tensor(value));
        }
    }

    /// Provides the results in order, and returns the first.
    pub fn give_all(&mut self, values: &[Value]) -> Value {
        values.iter().enumerate().for_each(|(index, &value)| self.give(index, value));
        values[0]
    }

    /// What is known about sizes at import.
    pub fn folder(&mut self) -> &mut Folder {
        self.folder
    }

    /// An operand of any kind that may be absent.
    pub fn optional_item(&mut self, index: usize) -> Option<Item> {
        *self.operand_read.get_mut(index)? = true;
        self.operands[index].clone()
    }

    pub fn item(&mut self, index: usize) -> Result<Item> {
        self.optional_item(index).ok_or_else(|| error!(Model, "operand {index} is missing"))
    }

    /// A tensor operand that may be absent. One of another kind stays unread, and so is refused.
    pub fn optional(&mut self, index: usize) -> Option<Value> {
        let value = self.operands.get(index)?.as_ref()?.tensor().ok()?;
        self.operand_read[index] = true;
        Some(value)
    }

    pub fn operand(&mut self, index: usize) -> Result<Value> {
        self.item(index)?.tensor()
    }

    /// The first `N` operands.
    pub fn operands<const N: usize>(&mut self) -> Result<[Value; N]> {
        let mut values = [self.operand(0)?; N];
        for (index, value) in values.iter_mut().enumerate() {
            *value = self.operand(index)?;
        }
        Ok(values)
    }

    /// The operands of an operator that takes one or more.
    pub fn variadic(&mut self) -> Result<Vec<Value>> {
        (0..self.operands.len().max(1)).map(|index| self.operand(index)).collect()
    }

    /// An operand that must be known at import. It becomes a key if that would make it so.
    pub fn constant(&mut self, b: &mut Builder, index: usize) -> Result<Tensor> {
        let value = self.operand(index)?;
        let name = self.operand_name(index);
        let known = self.folder.demand(b, value)?;
        known.ok_or_else(|| {
            self.folder.doubt = Some(Doubt::Elements(name.into()));
            error!(Unsupported, "operand '{name}' must be constant but depends on data")
        })
    }

    /// Whether an operand is absent or depends on constants alone.
    pub fn is_constant(&mut self, b: &mut Builder, index: usize) -> Result<bool> {
        let Some(value) = self.optional(index) else { return Ok(true) };
        Ok(matches!(self.folder.known(b, value)?, Some(Known::Constant(_))))
    }

    /// Where the node's random numbers come from. Nodes with the same seed get the same ones.
    pub fn source(&mut self, b: &mut Builder, seed: Option<u32>) -> Result<Source> {
        let stream = seed.map_or_else(|| self.folder.unseeded_stream(), u64::from);
        Ok(Source { draw: self.folder.draw(b)?, stream })
    }

    /// If the length of a vector operand depends on data, presumes that it is `usual`.
    pub fn presume_len(&mut self, b: &mut Builder, index: usize, usual: usize) -> Result<()> {
        if let Some(value) = self.optional(index)
            && let [len] = b.shape(value)
            && !self.folder.follows_from_inputs(len)
            && self.folder.possible(len).is_none_or(|all| all.contains(&(usual as i64)))
        {
            let is_usual = Condition::equal(len, usual);
            let complaint = "an operand whose length varies does not have the usual one";
            if self.folder.presume(b, is_usual, complaint)? == Some(true) {
                self.operands[index] =
                    Some(Item::Tensor(b.conform(value, &[usual.into()], complaint)?));
            }
        }
        Ok(())
    }

    /// Whether the graph can rely on a condition that nearly always holds.
    pub fn presumes(&self, b: &mut Builder, usual: Condition, complaint: &str) -> Result<bool> {
        Ok(self.folder.presume(b, usual, complaint)? == Some(true))
    }

    /// Reads an operand that describes sizes.
    fn describing<T>(
        &mut self,
        b: &mut Builder,
        index: usize,
        read: fn(&mut Folder, &mut Builder, Value) -> Result<T>,
    ) -> Result<T> {
        let value = self.operand(index)?;
        read(self.folder, b, value).map_err(|error| {
            self.folder.doubt = Some(Doubt::Length(self.operand_name(index).into()));
            error.at(format_args!("operand '{}'", self.operand_name(index)))
        })
    }

    /// The elements of an operand, each known or else left to be computed.
    pub fn entries(&mut self, b: &mut Builder, index: usize) -> Result<Vec<Entry>> {
        self.describing(b, index, Folder::entries)
    }

    /// The elements of an operand as sizes. Those that depend on data must not be negative.
    pub fn sizes(&mut self, b: &mut Builder, index: usize) -> Result<Vec<Size>> {
        self.describing(b, index, Folder::sizes)
    }

    /// Whether each of these operands is absent or known from constants and sizes.
    pub fn knows(&mut self, b: &mut Builder, indices: &[usize]) -> Result<bool> {
        for &index in indices {
            if let Some(value) = self.optional(index)
                && self.folder.known(b, value)?.is_none()
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As [`Call::sizes`], for an operand with one element.
    pub fn size(&mut self, b: &mut Builder, index: usize) -> Result<Size> {
        let mut sizes = self.sizes(b, index)?;
        ensure!(
            sizes.len() == 1,
            Model,
            "operand '{}' must be one number",
            self.operand_name(index)
        );
        Ok(sizes.remove(0))
    }

    /// The elements of an optional operand that must be constant integers.
    pub fn integers(&mut self, b: &mut Builder, index: usize) -> Result<Option<Vec<i64>>> {
        if self.optional(index).is_none() {
            return Ok(None);
        }
        let tensor = self.constant(b, index)?;
        limits::check_list(tensor.len())?;
        let integers: Option<_> = tensor.scalars().map(|x| x.to_int()?.try_into().ok()).collect();
        ensure!(
            integers.is_some(),
            Model,
            "operand '{}' must be integers",
            self.operand_name(index)
        );
        Ok(integers)
    }

    /// Integers that are an attribute before opset `since`, and an operand from then on.
    pub fn moved_integers(
        &mut self,
        b: &mut Builder,
        name: &str,
        since: i64,
        index: usize,
    ) -> Result<Option<Vec<i64>>> {
        if self.opset < since { self.ints(name) } else { self.integers(b, index) }
    }

    /// As [`Call::moved_integers`], where the operand may depend on sizes or on data.
    pub fn moved_sizes(
        &mut self,
        b: &mut Builder,
        name: &str,
        since: i64,
        index: usize,
    ) -> Result<Option<Vec<Size>>> {
        if self.opset < since {
            return Ok(self.ints(name)?.map(|ints| ints.into_iter().map(Size::from).collect()));
        }
        self.optional(index).map(|_| self.describing(b, index, Folder::signed_sizes)).transpose()
    }

    /// The name and the kind of each attribute.
    pub fn attribute_kinds(&self) -> Vec<(&'m str, i32)> {
        self.attributes.iter().map(|&(name, attribute)| (name, attribute.kind)).collect()
    }

    fn attribute(&mut self, name: &str, kind: i32) -> Result<Option<&'m Attribute>> {
        let Some(index) = self.attributes.iter().position(|(own, _)| *own == name) else {
            return Ok(None);
        };
        let attribute = self.attributes[index].1;
        ensure!(attribute.kind == kind, Model, "the attribute '{name}' has the wrong type");
        self.attribute_read[index] = true;
        Ok(Some(attribute))
    }

    pub fn int(&mut self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, Attribute::INT)?.map(|attribute| attribute.i))
    }

    pub fn ints(&mut self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.attribute(name, Attribute::INTS)?.map(|attribute| attribute.ints.clone()))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// A flag of ONNX Runtime's own operators, which only 1 turns on.
    pub fn is_one(&mut self, name: &str) -> Result<bool> {
        Ok(self.int(name)? == Some(1))
    }

    /// Accepts attributes only at the value that leaves their feature off.
    pub fn unused(&mut self, attributes: &[(&str, i64)]) -> Result<()> {
        for &(name, off) in attributes {
            let value = self.int(name)?.unwrap_or(off);
            ensure!(value == off, Unsupported, "{name} = {value} is not supported");
        }
        Ok(())
    }

    /// An attribute that counts something, of which there is at least one.
    pub fn count(&mut self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.map(|value| positive(name, value)).transpose()
    }

    /// As [`Call::count`], where 0 stands for absence.
    pub fn count_or_zero(&mut self, name: &str) -> Result<Option<usize>> {
        self.int(name)?.filter(|&value| value != 0).map(|value| positive(name, value)).transpose()
    }

    /// As [`Call::count`], for an attribute that the operator cannot do without.
    pub fn required_count(&mut self, name: &str) -> Result<usize> {
        required(name, self.count(name)?)
    }

    /// An attribute that is an axis of a tensor of this rank.
    pub fn axis(&mut self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis")?.unwrap_or(default), rank)
    }

    pub fn optional_float(&mut self, name: &str) -> Result<Option<f32>> {
        Ok(self.attribute(name, Attribute::FLOAT)?.map(|attribute| attribute.f))
    }

    pub fn float(&mut self, name: &str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default).into())
    }

    pub fn floats(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        Ok(self.attribute(name, Attribute::FLOATS)?.map(|attribute| attribute.floats.clone()))
    }

    pub fn string(&mut self, name: &str) -> Result<Option<&'m str>> {
        let text = self.attribute(name, Attribute::STRING)?.map(|text| str::from_utf8(&text.s));
        text.transpose().map_err(|_| error!(Model, "the attribute '{name}' is not text"))
    }

    pub fn strings(&mut self, name: &str) -> Result<Option<Vec<&'m str>>> {
        let Some(list) = self.attribute(name, Attribute::STRINGS)? else { return Ok(None) };
        let texts: Result<_, _> = list.strings.iter().map(|text| str::from_utf8(text)).collect();
        texts.map(Some).map_err(|_| error!(Model, "the attribute '{name}' is not text"))
    }

    /// The meaning of a string attribute, in either case. An absent or empty one is the first choice.
    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.string(name)?.filter(|given| !given.is_empty()).unwrap_or(choices[0].0);
        let chosen = choices.iter().find(|(spelling, _)| spelling.eq_ignore_ascii_case(given));
        chosen.map(|&(_, meaning)| meaning).ok_or_else(|| {
            let known = list(choices.iter().map(|(spelling, _)| spelling));
            error!(Unsupported, "{name} '{given}' is not supported, only {known}")
        })
    }

    pub fn graph(&mut self, name: &str) -> Result<&'m proto::Graph> {
        required(name, self.attribute(name, Attribute::GRAPH)?.and_then(|a| a.g.as_deref()))
    }

    /// Accepts an attribute that declares a type, since types are inferred.
    pub fn ignore_type(&mut self, name: &str) -> Result<()> {
        self.attribute(name, Attribute::TYPE).map(drop)
    }

    pub fn tensor(&mut self, name: &str) -> Result<Option<Tensor>> {
        let tensor = self.attribute(name, Attribute::TENSOR)?.and_then(|a| a.t.as_deref());
        tensor.map(|tensor| tensor::convert(tensor, self.external)).transpose()
    }

    /// A Constant's dense or sparse tensor, which may have a narrow type, and the code of that type.
    pub fn stored(&mut self) -> Result<Option<(Tensor, i32)>> {
        if let Some(dense) =
            self.attribute("value", Attribute::TENSOR)?.and_then(|a| a.t.as_deref())
        {
            return Ok(Some((tensor::initializer(dense, self.external)?, dense.data_type)));
        }
        let sparse = self.attribute("sparse_value", Attribute::SPARSE_TENSOR)?;
        let Some(sparse) = sparse.and_then(|a| a.sparse_tensor.as_deref()) else { return Ok(None) };
        let code = sparse.values.as_ref().map_or(0, |values| values.data_type);
        Ok(Some((sparse::dense(sparse, self.external)?, code)))
    }

    /// Lets the operands of a narrow type be read as the tensors that hold them, and gives that type.
    pub fn hold_narrow(&mut self) -> Result<Option<Narrow>> {
        let first = self.operands.first().and_then(|item| item.as_ref()?.narrow());
        for item in self.operands.iter_mut().flatten() {
            let Some((value, narrow)) = item.narrow() else { continue };
            ensure!(first.is_some_and(|(_, x)| x == narrow), Model, "the operands differ in type");
            *item = Item::Tensor(value);
        }
        Ok(first.map(|(_, narrow)| narrow))
    }
}

/// An attribute that the operator cannot do without.
pub(crate) fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| error!(Model, "'{name}' is missing"))
}

/// A count, stride or the like. The upper limit keeps products of two within 64 bits.
pub(crate) fn positive(name: &str, value: i64) -> Result<usize> {
    const VALID: RangeInclusive<i64> = 1..=i32::MAX as i64;
    ensure!(VALID.contains(&value), Model, "{name} cannot be {value}");
    Ok(value as usize)
}

/// Axes in rising order. As in ONNX Runtime, one that is listed twice counts once.
pub(crate) fn set_of_axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let each: Result<BTreeSet<usize>> = given.iter().map(|&each| axis(each, rank)).collect();
    each.map(Vec::from_iter)
}

/// Different axes, or all of them if none are given.
pub(crate) fn axes_or_all(given: Option<Vec<i64>>, rank: usize) -> Result<Vec<usize>> {
    given.map_or_else(|| Ok((0..rank).collect()), |given| axes(&given, rank))
}
