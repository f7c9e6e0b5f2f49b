//! Works out arithmetic on shapes while lowering, so that inference sees the resulting sizes and
//! branches on them disappear. Everything larger is left to the planner.

use burst_model::infer::slice_ranges;
use burst_model::op::{Binary, Reduce, Unary};
use burst_model::{GraphBuilder, Node, Op, Tensor, ValueId};

use super::{Build, MAX_LIST};

/// An integer or boolean scalar or vector; some entries may be unknown.
type Entries = Vec<Option<i128>>;

/// The result of the node that gives `result`, if it is a short list that constants and known
/// dimensions decide.
pub fn fold(g: &GraphBuilder, result: ValueId) -> Option<Tensor> {
    let spec = g.spec(result);
    let dims = spec.shape.to_fixed().filter(|dims| dims.len() <= 1 && !spec.dtype.is_float())?;
    let len = Some(dims.iter().product()).filter(|&len| len <= MAX_LIST)?;
    let entries: Option<Vec<_>> = evaluate(g, g.producer(result)?, len)?.into_iter().collect();
    let mut tensor = Tensor::zeros(spec.dtype, &dims).ok()?;
    tensor.write_integers(entries.filter(|entries| entries.len() == len)?);
    Some(tensor)
}

fn evaluate(g: &GraphBuilder, node: &Node, len: usize) -> Option<Entries> {
    let input = |position| entries(g, node.input(position)?);
    let broadcast = |position| Some(input(position)?.into_iter().cycle().take(len));
    let pairs = || Some(broadcast(0)?.zip(broadcast(1)?).map(|(a, b)| a.zip(b)));
    match &node.op {
        Op::Shape => dimensions(g, node),
        Op::Identity | Op::Cast(_) | Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => input(0),
        Op::Broadcast => Some(broadcast(0)?.collect()),
        Op::Concat { .. } => {
            Some((0..node.inputs.len()).map(input).collect::<Option<Vec<_>>>()?.concat())
        }
        Op::Gather { batch_dims: 0, wrap, .. } => {
            let list = input(0)?;
            let from_end = |index| if *wrap && index < 0 { list.len() as i128 } else { 0 };
            let pick = |index: i128| *list.get(usize::try_from(index + from_end(index)).ok()?)?;
            Some(input(1)?.into_iter().map(|index| pick(index?)).collect())
        }
        Op::Slice => {
            let (list, bounds) = (input(0)?, |position| g.known_list(node.input(position)?));
            let steps = node.input(4).map_or(Some(None), |_| bounds(4).map(Some))?;
            let (starts, ends) = (bounds(1)?, bounds(2)?);
            let range =
                slice_ranges(&[list.len()], &starts, &ends, None, steps.as_deref()).ok()?[0];
            let position = |at: usize| range.start.wrapping_add_signed(at as isize * range.step);
            Some((0..range.len).map(|at| list[position(at)]).collect())
        }
        Op::Reduce { kind: Reduce::Product, .. } if node.input(1).is_none() => {
            Some(vec![input(0)?.into_iter().try_fold(1i128, |product, x| product.checked_mul(x?))])
        }
        Op::Range => {
            let (start, step) = ((*input(0)?.first()?)?, (*input(2)?.first()?)?);
            Some((0..len as i128).map(|at| Some(start + at * step)).collect())
        }
        Op::Select => {
            let choices = broadcast(0)?.zip(broadcast(1)?.zip(broadcast(2)?));
            Some(choices.map(|(mask, (a, b))| if mask? != 0 { a } else { b }).collect())
        }
        Op::Unary(Unary::Not) if g.dtype(node.outputs[0]) == burst_model::DataType::Bool => {
            Some(input(0)?.into_iter().map(|x| Some(1 - x?)).collect())
        }
        Op::Binary(function) => Some(pairs()?.map(|pair| binary(*function, pair?)).collect()),
        Op::Compare(test) => {
            Some(pairs()?.map(|pair| pair.map(|(a, b)| test.holds(a, b).into())).collect())
        }
        _ => None,
    }
}

fn entries(g: &GraphBuilder, id: ValueId) -> Option<Entries> {
    let Some(constant) = g.value(id) else {
        // A shape with unknown entries, perhaps reordered: its known ones may still be picked.
        let is_shape = |id| g.producer(id).is_some_and(|node| node.op == Op::Shape);
        let node = g.producer(id).filter(|_| g.spec(id).shape.rank() == Some(1))?;
        let reordered = matches!(node.op, Op::Gather { .. })
            && is_shape(node.input(0)?)
            && g.value(node.input(1)?).is_some();
        return evaluate(g, Some(node).filter(|_| is_shape(id) || reordered)?, 0);
    };
    let plain = !constant.dtype().is_float() && g.quantization(id).is_none();
    (plain && constant.dims().len() <= 1 && constant.len() <= MAX_LIST).then(|| {
        let mut numbers = Vec::new();
        constant.read_integers(&mut numbers);
        numbers.into_iter().map(Some).collect()
    })
}

fn dimensions(g: &GraphBuilder, shape: &Node) -> Option<Entries> {
    let dims = g.spec(shape.input(0)?).shape.dims()?;
    Some(dims.iter().map(|dim| dim.map(|size| size as i128)).collect())
}

fn binary(function: Binary, (a, b): (i128, i128)) -> Option<i128> {
    match function {
        Binary::Add => Some(a + b),
        Binary::Sub => Some(a - b),
        Binary::Mul => a.checked_mul(b),
        Binary::Div => a.checked_div(b),
        Binary::Min => Some(a.min(b)),
        Binary::Max => Some(a.max(b)),
        Binary::And => Some(a & b),
        Binary::Or => Some(a | b),
        _ => None,
    }
}
