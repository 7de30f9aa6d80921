//! Custom gradients, once nothing is left to differentiate.

use tenfuse_ir::graph::Control;
use tenfuse_ir::{DType, Graph, Op, Result, Scalar};

use crate::rewrite::rewrite;

/// Takes out each custom gradient and its function. As a barrier it would keep kernels apart.
///
/// ```text
/// c = custom_gradient y, x, backward; z = result c, 0   =>   z = y
/// ```
pub fn drop_custom_gradients(graph: &Graph) -> Result<Graph> {
    let is_custom = |control: &Control| matches!(control, Control::CustomGradient(_));
    if ![graph]
        .into_iter()
        .chain(graph.functions().values())
        .flat_map(Graph::controls)
        .any(is_custom)
    {
        return Ok(graph.clone());
    }
    let graph = graph.map_functions(|function| {
        let is_custom = |op: &Op| matches!(op, Op::Control(control, _) if is_custom(control));
        rewrite(function, |b, site| {
            Ok(match (&site.node.op, site.node.inputs.first().map(|&x| &function[x])) {
                (Op::Result(at), Some(node)) if is_custom(&node.op) => {
                    Some(site.copy_of(node.inputs[*at]))
                }
                (op, _) => is_custom(op).then(|| b.scalar(Scalar::from_int(DType::Bool, 0))),
            })
        })
    })?;
    let used = graph.reached(graph.controls().flat_map(Control::functions));
    let functions =
        used.into_iter().map(|name| (name.clone(), graph.functions()[name].clone())).collect();
    Ok(graph.with_functions(functions))
}
