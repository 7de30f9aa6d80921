//! Giving contractions the shapes in which their operands need no copy.

use tenfuse_ir::{Builder, Composite, Graph, Op, Result, Size, Value, limits};

use crate::pattern::Pattern;
use crate::rewrite::{Site, rewrite};
use crate::views::{divided_axes, positions, pull_to_base};

/// Makes one tall product of a batch of products that share their right operand, and splits the
/// heads of a grouped-query attention so that the repeated keys become a stride of 0.
///
/// ```text
/// y = dot x[b, s, k], broadcast w[1, k, n]   =>   y = reshape(dot x[b*s, k], w[k, n])
/// y = attention q[b, 9, ..], repeat k[b, 3, ..]   =>   attention q[b, 3, 3, ..], k[b, 3, 3, ..]
/// ```
pub(crate) fn shape_contractions(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let result = match site.node.op {
            Op::Dot => merge_rows(b, site.inputs)?.map(|tall| b.add(Op::Dot, &tall)).transpose()?,
            Op::Composite(Composite::Attention { .. } | Composite::AttentionGradient { .. }) => {
                split_heads(b, site)?
            }
            _ => None,
        };
        result.map(|result| b.reshape(result, &site.node.ty.shape)).transpose()
    })
}

/// The operands of a batch of products as two matrices, if the batch shares its right operand.
pub(crate) fn merge_rows(b: &mut Builder, inputs: &[Value]) -> Result<Option<[Value; 2]>> {
    let shared = b.unbroadcast(inputs[1]);
    let (left, batch) = (b.shape(inputs[0]).to_vec(), b[shared].ty.rank() - 2);
    let matrix = b.shape(inputs[1])[batch..].to_vec();
    let (outer, inner) = b.shape(shared).split_at(batch);
    if batch == 0 || inner != matrix || outer.iter().any(|size| *size != 1) {
        return Ok(None);
    }
    let rows = b.reshape(inputs[0], &[left[..=batch].iter().product(), matrix[0].clone()])?;
    Ok(Some([rows, b.reshape(shared, &matrix)?]))
}

fn split_heads(b: &mut Builder, site: &Site<'_>) -> Result<Option<Value>> {
    let shape = b.shape(site.inputs[1]);
    let (_, coords) = pull_to_base(b, site.inputs[1], positions(shape));
    let split = coords.iter().flat_map(divided_axes).find_map(|(axis, repeats)| {
        let heads = shape[..shape.len() - 2].get(axis)?.exact_div(&repeats)?;
        Some((axis, [heads, repeats]))
    });
    let Some((axis, sizes)) = split.filter(|_| shape.len() < limits::AXES) else {
        return Ok(None);
    };
    let inputs = site.inputs.iter().map(|&input| {
        let shape = b.shape(input);
        let shape: Vec<Size> = [&shape[..axis], &sizes, &shape[axis + 1..]].concat();
        b.reshape(input, &shape)
    });
    let inputs: Vec<Value> = inputs.collect::<Result<_>>()?;
    b.add(site.node.op.clone(), &inputs).map(Some)
}
