//! Importing a node once for each rank, length or axis that data may give it, in branches.

use tenfuse_ir::{
    Builder, Condition, DType, ErrorKind, Op, Relation, Result, Scalar, Size, Tensor, bail, error,
};

use crate::fold::Doubt;
use crate::import::{Importer, Named};
use crate::item::Item;
use crate::ranked::is_equal;
use crate::{order, proto};

/// The longest list of sizes or axes whose length may depend on data.
const LONGEST: i64 = 8;
/// The most combinations of axes that are tried.
const MOST_CASES: i64 = 1024;

/// One possibility.
enum Case<'a> {
    /// The operands with these names have this rank.
    Rank(Vec<&'a str>, usize),
    Length(&'a str, Size),
    Elements(&'a str, Tensor),
    Fact(Condition, bool),
}

/// A size that tells which case it is, and its value in each, ascending.
struct Cases<'a> {
    index: Size,
    all: Vec<(i64, Case<'a>)>,
}

impl<'a> Importer<'a> {
    /// Adds a node, and gives its results.
    pub(crate) fn results(&mut self, node: &'a proto::Node) -> Result<Vec<Option<Item>>> {
        let cases = match self.choices(node)? {
            Some(cases) => cases,
            None => {
                let results = self.plain_results(node);
                let doubt = self.folder.doubt.take().filter(|_| results.is_err());
                let Some(cases) = doubt.map(|x| self.cases(node, x)).transpose()?.flatten() else {
                    return results;
                };
                self.folder.wants.clear();
                cases
            }
        };
        let mut items = self.by_cases(node, cases)?.into_iter();
        Ok(node.output.iter().map(|name| items.next().filter(|_| !name.is_empty())).collect())
    }

    /// The cases for the first operand whose rank depends on data, unless the node only passes it on.
    /// They also settle the operands that must have the same rank.
    fn choices(&mut self, node: &'a proto::Node) -> Result<Option<Cases<'a>>> {
        let used = match node.op_type.as_str() {
            _ if self.functions.find(node).is_some() => 0,
            "Loop" => 2,
            _ => node.input.len(),
        };
        let mut found =
            node.input.iter().take(used).filter_map(|name| match self.values.get(&**name)? {
                Item::Ranked(ranked) => Some((name.as_str(), ranked)),
                _ => None,
            });
        let Some((name, first)) = found.next() else { return Ok(None) };
        let (b, mut names) = (&mut self.builder, vec![name]);
        let index = first.measured(b, &mut self.folder)?;
        // Taking the parts of a Concat one by one would double the work with each.
        for (name, other) in found.filter(|_| node.op_type == "Concat") {
            let agrees = Condition::equal(other.measured(b, &mut self.folder)?, &index);
            b.require(agrees, "the tensors to join differ in rank")?;
            names.push(name);
        }
        names.sort_unstable();
        names.dedup();
        let case = |rank: usize| (rank as i64, Case::Rank(names.clone(), rank));
        Ok(Some(Cases { index, all: first.ranks(b).into_iter().map(case).collect() }))
    }

    /// The cases that would settle a doubt, if there are few.
    fn cases(&mut self, node: &'a proto::Node, doubt: Doubt) -> Result<Option<Cases<'a>>> {
        let (b, terms) = (&mut self.builder, self.folder.presumptions.clone());
        let (name, needs_elements) = match &doubt {
            Doubt::Length(name) => (name, false),
            Doubt::Elements(name) => (name, true),
            Doubt::Holds(condition) => {
                let room = &condition.right - &condition.left;
                let is_equality = condition.relation == Relation::Equal;
                let index = if is_equality { is_equal(&room, 0) } else { Size::ONE - room.less(0) };
                let fact = |holds: bool| (holds.into(), Case::Fact(condition.clone(), holds));
                return Ok(Some(Cases { index, all: vec![fact(false), fact(true)] }));
            }
        };
        let tensor = |name: &String| self.values.get(name.as_str())?.tensor().ok();
        let name = node.input.iter().find(|own| *own == name);
        let Some((name, value)) = name.and_then(|name| Some((name.as_str(), tensor(name)?))) else {
            return Ok(None);
        };
        let ty = b[value].ty.clone();
        if self.folder.wants.is_empty() || ty.rank() > 1 {
            return Ok(None);
        }
        if !terms.is_lenient {
            terms.needs_leniency.set(true);
            return Ok(None);
        }
        let Some(len) = ty.count().as_const() else {
            b.require(
                Condition::at_most(ty.count(), LONGEST),
                "a list of varying length is too long",
            )?;
            let possible = self.folder.possible(&ty.count());
            let lens =
                (0..=LONGEST).filter(|len| possible.as_ref().is_none_or(|x| x.contains(len)));
            let all = Vec::from_iter(lens.map(|len| (len, Case::Length(name, len.into()))));
            return Ok((!all.is_empty()).then(|| Cases { index: ty.count(), all }));
        };
        // An axis counts from either end, and may be one of those that the node adds.
        let ranks = node.input.iter().filter_map(tensor).map(|x| b[x].ty.rank() as i64);
        let reach = ranks.max().unwrap_or(0) + len;
        let count = (2 * reach).checked_pow(len as u32).filter(|&count| count <= MOST_CASES);
        let Some(count) = count.filter(|_| needs_elements && ty.dtype.is_integer()) else {
            return Ok(None);
        };
        let mut index = Size::ZERO;
        for axis in self.folder.signed_sizes(b, value)?.iter().rev() {
            for fits in [Condition::at_most(-reach, axis), Condition::at_most(axis, reach - 1)] {
                b.require(fits, "an axis from data is out of range")?;
            }
            index = index * (2 * reach) + axis + reach;
        }
        let all = (0..count).map(|number| {
            let digit = |at: u32| number / (2 * reach).pow(at) % (2 * reach) - reach;
            let axes = (0..len as u32).map(|at| Scalar::from_int(ty.dtype, digit(at).into()));
            let shape = ty.static_shape().unwrap_or_default();
            Ok((number, Case::Elements(name, Tensor::from_scalars(ty.dtype, &shape, axes)?)))
        });
        Ok(Some(Cases { index, all: all.collect::<Result<_>>()? }))
    }

    /// Imports the cases that can be, and makes each of the others fail the call.
    fn by_cases(&mut self, node: &'a proto::Node, cases: Cases<'a>) -> Result<Vec<Item>> {
        let Cases { index, all } = cases;
        let mut names = Vec::from_iter(order::reads(node));
        names.sort_unstable();
        names.dedup();
        if self
            .functions
            .operators(std::slice::from_ref(node))?
            .into_iter()
            .any(crate::ops::may_draw)
        {
            self.folder.draw(&mut self.builder)?;
        }
        let named = names.into_iter().filter_map(|x| Some((x, self.values.get(x)?.clone())));
        let (captures, mut possible) = (self.captures(named.collect())?, Vec::new());
        let (mut arms, mut faults) = (Vec::new(), Vec::new());
        for (number, case) in all {
            match self.arm(&captures, |this, named| this.in_case(node, &case, named)) {
                Ok(arm) => {
                    possible.push((number, case));
                    arms.extend((arms.len() <= 2).then_some(arm));
                }
                Err(error) if self.is_impossible(&error) => faults.push((number, error)),
                // A long list of axes has too many combinations, but the list may never be so long.
                Err(error)
                    if matches!(case, Case::Length(..))
                        && error.kind() == ErrorKind::Unsupported
                        && !possible.is_empty() =>
                {
                    self.folder.wants.clear();
                    faults.push((number, error));
                }
                Err(error) => return Err(error),
            }
        }
        if let (Some((_, error)), []) = (faults.last(), &possible[..]) {
            return Err(error.clone());
        }
        for (number, error) in faults {
            let is_avoided = Condition::equal(is_equal(&index, number), 0);
            self.builder.require(is_avoided, &error.to_string())?;
        }
        // With no branch to make, later nodes can rely on the case too.
        if let [(_, only)] = &possible[..] {
            return self.in_this_scope(node, only);
        }
        // A case may have cases of its own, so importing it again would double the work at each level.
        if let Ok(arms) = arms.try_into() {
            let is_first = self.builder.size_value(&index.less(possible[1].0), DType::Bool)?;
            return self.join(is_first, &captures, arms);
        }
        self.among(node, &index, &possible, captures.named)
    }

    /// Branches by halves, so that many cases do not nest deeply.
    fn among(
        &mut self,
        node: &'a proto::Node,
        index: &Size,
        cases: &[(i64, Case<'a>)],
        named: Named<'a>,
    ) -> Result<Vec<Item>> {
        if let [(_, only)] = cases {
            return self.in_case(node, only, named);
        }
        let (low, high) = cases.split_at(cases.len() / 2);
        let is_low = self.builder.size_value(&index.less(high[0].0), DType::Bool)?;
        self.fork(is_low, named, &|this, is_low, named| {
            this.among(node, index, if is_low { low } else { high }, named)
        })
    }

    fn in_case(
        &mut self,
        node: &'a proto::Node,
        case: &Case<'a>,
        named: Named<'a>,
    ) -> Result<Vec<Item>> {
        self.spend(node.bulk())?;
        let outer = std::mem::replace(&mut self.values, named.into_iter().collect());
        let results = self.in_this_scope(node, case);
        self.values = outer;
        results
    }

    /// Gives an item for each result. One that the node does not name is a placeholder.
    fn in_this_scope(&mut self, node: &'a proto::Node, case: &Case<'a>) -> Result<Vec<Item>> {
        let names = match case {
            Case::Fact(condition, holds) => {
                self.folder.facts.push((condition.clone(), *holds));
                &[]
            }
            Case::Rank(names, _) => &names[..],
            Case::Length(name, _) | Case::Elements(name, _) => std::slice::from_ref(name),
        };
        for name in names {
            let item = narrowed(&mut self.builder, &self.values[name], case)?;
            self.values.insert(name, item);
        }
        let results = self.results(node)?.into_iter().take(node.output.len());
        let mut unnamed = || Item::Tensor(crate::item::truth(&mut self.builder, false));
        Ok(results.map(|item| item.unwrap_or_else(&mut unnamed)).collect())
    }
}

fn narrowed(b: &mut Builder, item: &Item, case: &Case<'_>) -> Result<Item> {
    Ok(Item::Tensor(match (item, case) {
        (Item::Ranked(ranked), Case::Rank(_, rank)) => {
            let own = ranked.choices.iter().find(|&&choice| b[choice].ty.rank() == *rank);
            *own.ok_or_else(|| error!(Model, "the operands differ in rank"))?
        }
        (&Item::Tensor(x), Case::Length(_, len)) => {
            b.conform(x, std::slice::from_ref(len), "a list has changed its length")?
        }
        (_, Case::Elements(_, axes)) => b.add(Op::Constant(axes.clone()), &[])?,
        _ => bail!(Internal, "a case does not fit its operand"),
    }))
}
