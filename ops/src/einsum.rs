//! Einstein summation.

use crate::prelude::*;

/// A tensor with a label for each axis. Letters stand for themselves, and the axes of an ellipsis
/// are numbered from the last, starting at 0.
pub(crate) struct Labelled<L = u8> {
    pub value: Value,
    pub labels: Vec<L>,
}

/// Contracts the operands from left to right, each pair with one batched product.
pub fn einsum(b: &mut Builder, equation: &str, values: &[Value]) -> Result {
    let equation = equation.replace(' ', "");
    let (terms, result) =
        equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    let terms: Vec<&str> = terms.split(',').collect();
    ensure!(terms.len() == values.len(), Model, "'{equation}' does not have one term per operand");
    let (mut operands, mut all) = (Vec::new(), Vec::<u8>::new());
    for (term, &value) in terms.into_iter().zip(values) {
        let letters = term.bytes().filter(u8::is_ascii_alphabetic).count();
        let labels = labels(term, rank(b, value).saturating_sub(letters))?;
        ensure!(labels.len() == rank(b, value), Model, "'{term}' does not fit {}", b[value].ty);
        all.extend(&labels);
        operands.push(diagonals(b, Labelled { value, labels })?);
    }

    let unnamed = all.iter().filter(|label| !label.is_ascii_alphabetic()).max();
    let unnamed = unnamed.map_or(0, |&label| usize::from(label) + 1);
    let once = |letter: &u8| all.iter().filter(|&other| other == letter).count() == 1;
    let implicit: String = (b'A'..=b'z').filter(once).map(char::from).collect();
    let result = labels(result.unwrap_or(&format!("...{implicit}")), unnamed)?;
    ensure!(result.iter().all(|label| all.contains(label)), Model, "'{equation}' invents an axis");
    ensure!(distinct(&result) == result, Model, "'{equation}' repeats an axis of the result");

    sum_of_products(b, operands, &result)
}

/// The product of one or more operands, summed over the labels that the `result` lacks.
pub(crate) fn sum_of_products<L: Copy + Eq>(
    b: &mut Builder,
    mut operands: Vec<Labelled<L>>,
    result: &[L],
) -> Result {
    let mut product = operands.remove(0);
    while !operands.is_empty() {
        let next = operands.remove(0);
        let needed: Vec<L> =
            operands.iter().flat_map(|x| &x.labels).chain(result).copied().collect();
        product = contract(b, product, next, &needed)?;
    }
    let product = sum_except(b, product, result)?;
    arranged(b, &product, result)
}

/// The labels of a term in which an ellipsis stands for `unnamed` axes.
fn labels(term: &str, unnamed: usize) -> Result<Vec<u8>> {
    let labels: Vec<u8> = match term.split_once("...") {
        Some((before, after)) => {
            before.bytes().chain((0..unnamed as u8).rev()).chain(after.bytes()).collect()
        }
        None => term.into(),
    };
    let valid = term.replacen("...", "", 1).bytes().all(|label| label.is_ascii_alphabetic());
    ensure!(valid, Model, "'{term}' is not a term of an equation");
    Ok(labels)
}

fn distinct(labels: &[u8]) -> Vec<u8> {
    (0..labels.len())
        .filter(|&at| !labels[..at].contains(&labels[at]))
        .map(|at| labels[at])
        .collect()
}

/// Merges the axes that share a label into their diagonal.
fn diagonals(b: &mut Builder, x: Labelled) -> Result<Labelled> {
    let (labels, sizes) = (distinct(&x.labels), b.shape(x.value).to_vec());
    if labels == x.labels {
        return Ok(x);
    }
    let first = |among: &[u8], label: &u8| among.iter().take_while(|&own| own != label).count();
    let shape: Vec<Size> =
        labels.iter().map(|label| sizes[first(&x.labels, label)].clone()).collect();
    let (mut operands, mut lookups) = (vec![x.value], Vec::new());
    for (label, size) in x.labels.iter().zip(&sizes) {
        let axis = first(&labels, label);
        b.require(Condition::equal(size, &shape[axis]), "the axes of a diagonal differ in size")?;
        operands.push(b.positions(&shape, axis)?);
        lookups.push(Lookup::Indexed);
    }
    Ok(Labelled { value: b.add(Op::Gather(lookups), &operands)?, labels })
}

fn sum_except<L: Eq>(b: &mut Builder, mut x: Labelled<L>, kept: &[L]) -> Result<Labelled<L>> {
    let axes: Vec<usize> =
        (0..x.labels.len()).filter(|&at| !kept.contains(&x.labels[at])).collect();
    let sum = b.reduce(ReduceOp::Sum, x.value, &axes)?;
    x.labels.retain(|label| kept.contains(label));
    Ok(Labelled { value: without_axes(b, sum, &axes)?, labels: x.labels })
}

/// `x` with its axes in the order of `labels`, and one of size 1 for each that it lacks.
fn arranged<L: Eq>(b: &mut Builder, x: &Labelled<L>, labels: &[L]) -> Result {
    let axes = labels.iter().map(|label| x.labels.iter().position(|own| own == label));
    let size = |axis: Option<usize>| axis.map_or(Size::ONE, |axis| b.shape(x.value)[axis].clone());
    let shape: Vec<Size> = axes.clone().map(size).collect();
    let permuted = b.permute(x.value, &axes.flatten().collect::<Vec<_>>())?;
    b.reshape(permuted, &shape)
}

/// The product of two tensors, summed over the labels that are not `needed`.
fn contract<L: Copy + Eq>(
    b: &mut Builder,
    x: Labelled<L>,
    y: Labelled<L>,
    needed: &[L],
) -> Result<Labelled<L>> {
    let x = sum_except(b, x, &[needed, &y.labels].concat())?;
    let y = sum_except(b, y, &[needed, &x.labels].concat())?;
    let (shared, rows): (Vec<L>, Vec<L>) = x.labels.iter().partition(|l| y.labels.contains(l));
    let (batch, inner): (Vec<L>, Vec<L>) = shared.iter().partition(|l| needed.contains(l));
    let columns: Vec<L> = y.labels.iter().copied().filter(|l| !shared.contains(l)).collect();
    let labels = [&batch[..], &rows, &columns].concat();
    if inner.is_empty() {
        let (x, y) = (arranged(b, &x, &labels)?, arranged(b, &y, &labels)?);
        return Ok(Labelled { value: b.binary(Mul, x, y)?, labels });
    }

    let x = arranged(b, &x, &[&batch[..], &inner, &rows].concat())?;
    let y = arranged(b, &y, &[&batch[..], &inner, &columns].concat())?;
    let (left, right) = (b.shape(x).to_vec(), b.shape(y).to_vec());
    let ((left, rows), (right, columns)) =
        (left.split_at(shared.len()), right.split_at(shared.len()));
    let common = b.broadcast_shapes(left, right)?;
    let (outer, inner) = common.split_at(batch.len());
    let mut matrices = |x, free: &[Size]| {
        let x = b.broadcast_to(x, &[&common, free].concat())?;
        b.reshape(x, &[outer, &[inner.iter().product(), free.iter().product()]].concat())
    };
    let (x, y) = (matrices(x, rows)?, matrices(y, columns)?);
    let x = b.transpose(x)?;
    let product = b.add(Op::Dot, &[x, y])?;
    Ok(Labelled { value: b.reshape(product, &[outer, rows, columns].concat())?, labels })
}
