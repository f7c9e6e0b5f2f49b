//! Turns each node into tasks. Whatever is refused here goes to the reference evaluator.

mod conv;
mod elementwise;
mod filter;
mod gather;
mod integer_lstm;
mod linear;
mod lines;
mod matmul;
mod movement;
mod patterns;
mod pool;
mod ranking;
mod recurrent;
mod resize;
mod scalar;
mod site;

use burst_model::Op;

pub(crate) use elementwise::map_recipe;
pub(crate) use linear::Linear;
pub(crate) use lines::Normalization;
pub(crate) use movement::copy_recipe;
pub(crate) use site::Site;

use crate::plan::{Draft, Layout};

/// The layouts of a node's outputs, if it has a fast form. No output is empty.
pub(crate) fn lower(draft: &mut Draft, site: &Site) -> Option<Vec<Layout>> {
    let op = &site.node.op;
    let empty = |position| site.input_dims(position).is_some_and(|dims| dims.contains(&0));
    if !matches!(op, Op::Concat { .. }) && empty(0) {
        return None;
    }
    let output = match *op {
        Op::Unary(function) => elementwise::unary(draft, site, function),
        Op::Binary(function) => patterns::recognise(draft, site, function)
            .or_else(|| elementwise::binary(draft, site, function)),
        Op::Cast(_) => elementwise::cast(draft, site),
        Op::Convert(_) => elementwise::convert(draft, site),
        Op::Conv { ref window, groups } => conv::conv(draft, site, window, groups),
        Op::ConvTranspose { ref window, groups: 1, ref output_padding } => {
            conv::conv_transpose(draft, site, window, output_padding)
        }
        Op::MatMul { transpose_a, transpose_b } => {
            matmul::matmul(draft, site, transpose_a, transpose_b)
        }
        Op::Pool { kind, ref size, ref window, ceil } => {
            pool::pool(draft, site, kind, size, window, ceil)
        }
        Op::Softmax { axis, beta, log } => lines::softmax(draft, site, axis, beta, log),
        Op::Normalize { ref axes, epsilon, center } => {
            lines::normalize(draft, site, axes, epsilon, center)
        }
        Op::Resize(ref options) => resize::resize(draft, site, options),
        Op::Reduce { kind, .. } => lines::reduce(draft, site, kind),
        Op::Gather { axis, batch_dims: 0, wrap } => gather::gather(draft, site, axis, wrap),
        Op::ArgReduce { axis, largest, last, .. } => {
            ranking::rank(draft, site, axis, 1, largest, last)
                .map(|[_, places]| draft.reshape(&places, site.dims()))
        }
        Op::TopK { axis, largest, last } => {
            return ranking::rank(draft, site, axis, site.dims()[site.axis(axis)?], largest, last)
                .map(Vec::from);
        }
        Op::Lstm(ref layer) => return recurrent::lstm(draft, site, layer),
        Op::IntegerLstm(ref layer) => return integer_lstm::lstm(draft, site, layer),
        Op::Gru(ref layer) => return recurrent::gru(draft, site, layer),
        Op::Split { axis, .. } => return movement::split(draft, site, axis),
        _ => movement::rearrange(draft, site),
    };
    Some(vec![output.or_else(|| scalar::elementwise(draft, site))?])
}
