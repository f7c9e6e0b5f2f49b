//! Steps that rearrange or choose elements.

use burst_model::op::{Compare, PadMode};
use burst_model::{DataType, Op, Shape, Tensor, TensorSpec, ValueId};

use crate::generator::{Generator, Made, Step, require};
use crate::layers::broadcastable;

pub const STEPS: &[Step] = &[
    transpose, transpose, reshape, reshape, slice, slice, pad, pad, concat, concat, split, repeat,
    blocks, gather, choose,
];

fn transpose(g: &mut Generator, x: ValueId) -> Made {
    let mut order: Vec<i64> = (0..g.dims(x).len() as i64).collect();
    g.rng.shuffle(&mut order);
    g.builder.transpose(x, &order)
}

/// Joins two axes, or cuts one in two. The shape may be given only with the call.
fn reshape(g: &mut Generator, x: ValueId) -> Made {
    let (mut dims, axis) = (g.dims(x), g.axis(x));
    let factor = g.size(1..=4);
    if axis > 0 && g.one_in(2) {
        dims[axis - 1] *= dims.remove(axis);
    } else {
        require(dims[axis] % factor == 0 && dims.len() < 5)?;
        dims[axis] /= factor;
        dims.insert(axis + g.size(0..=1), factor);
    }
    let list: Vec<i64> = dims.iter().map(|&size| size as i64).collect();
    if !g.one_in(4) {
        return g.builder.reshape(x, &list);
    }
    let shape = Tensor::new(&[list.len()], &list)?;
    let shape = g.input_of(TensorSpec::of::<i64>("", [list.len()]), [shape.clone(), shape])?;
    let y = g.builder.op(Op::Reshape { copy_zeros: false }, &[x, shape])?;
    g.builder.refine(y, &dims.as_slice().into()).map(|()| y)
}

fn slice(g: &mut Generator, x: ValueId) -> Made {
    let mut lists: [Vec<i64>; 4] = Default::default();
    for (axis, size) in (0..).zip(g.dims(x)) {
        if g.one_in(2) {
            let (first, step) =
                (g.rng.i64(..).rem_euclid(size as i64), g.pick(&[1, 1, 1, 2, 3, -1, -2]));
            let last = g.rng.i64(first..size as i64);
            let (start, end) =
                if step > 0 { (first, last + 1) } else { (last, first - 1 - size as i64) };
            lists
                .iter_mut()
                .zip([start, end, axis, step])
                .for_each(|(list, entry)| list.push(entry));
        }
    }
    g.builder.op_with_lists(Op::Slice, x, &lists.each_ref().map(Vec::as_slice))
}

fn pad(g: &mut Generator, x: ValueId) -> Made {
    use PadMode::*;
    let (mode, rank, spatial) = (
        g.pick(&[Constant, Constant, Constant, Reflect, Symmetric, Edge, Wrap]),
        g.dims(x).len(),
        g.one_in(2),
    );
    let padded = |entry: usize| !spatial || (1..rank - 1).contains(&(entry / 2));
    let pads: Vec<i64> = (0..2 * rank)
        .map(|entry| if padded(entry) { g.pick(&[0, 0, 1, 1, 2, 5, -1, -3]) } else { 0 })
        .collect();
    let value = g.one_in(4).then(|| g.builder.scalar(g.dtype, 3.0));
    let pads = g.builder.list(&pads);
    g.builder.op(Op::Pad(mode), &[Some(x), Some(pads), value])
}

fn concat(g: &mut Generator, x: ValueId) -> Made {
    let (axis, mut parts) = (g.axis(x), vec![x]);
    for _ in 0..g.size(1..=3) {
        let mut dims = g.dims(x);
        dims[axis] = g.size(0..=9);
        let (spec, earlier) = (g.spec(&dims), g.pick(&g.earlier.clone()));
        parts.push(if g.one_in(2) { earlier } else { g.operand(spec, 1.0)? });
    }
    g.rng.shuffle(&mut parts);
    let output = TensorSpec { shape: Shape::UNKNOWN, ..g.builder.spec(x).clone() };
    g.builder.op_as(Op::Concat { axis: axis as i64 }, &parts, output)
}

fn split(g: &mut Generator, x: ValueId) -> Made {
    let op = Op::Split { axis: g.axis(x) as i64, parts: g.size(2..=4) };
    let parts = g.builder.node(op, &[x])?;
    g.earlier.extend(&parts);
    Ok(g.pick(&parts))
}

fn repeat(g: &mut Generator, x: ValueId) -> Made {
    let repeats: Vec<i64> = g.dims(x).iter().map(|_| g.pick(&[1, 1, 1, 2, 3])).collect();
    let op = g.pick(&[Op::Tile, Op::Broadcast]);
    g.builder.op_with_lists(op, x, &[&repeats])
}

fn blocks(g: &mut Generator, x: ValueId) -> Made {
    let (block, channel_major) = (g.size(2..=3), g.one_in(2));
    match g.pick(&[
        Op::DepthToSpace { block, channel_major },
        Op::SpaceToDepth { block },
        Op::BatchToSpace,
        Op::SpaceToBatch,
    ]) {
        op @ (Op::BatchToSpace | Op::SpaceToBatch) => {
            g.builder.op_with_lists(op, x, &[&[block as i64, 1]])
        }
        op => g.builder.op(op, &[x]),
    }
}

fn gather(g: &mut Generator, x: ValueId) -> Made {
    let (axis, dims) = (g.axis(x), g.pick(&[&[][..], &[1], &[5], &[2, 3]]));
    let spec = TensorSpec::new("", g.pick(&[DataType::I32, DataType::I64]), dims);
    let reach = g.dims(x)[axis] as f64 - 0.01;
    let indices = if g.one_in(2) { g.input(spec, reach) } else { g.operand(spec, reach) }?;
    g.builder.op(Op::Gather { axis: axis as i64, batch_dims: 0, wrap: true }, &[x, indices])
}

/// Operations that compare, and so must see the very same values.
fn choose(g: &mut Generator, x: ValueId) -> Made {
    require(!g.rounded && !g.nested)?;
    let (axis, largest, last) = (g.axis(x) as i64, g.one_in(2), g.one_in(2));
    let positions = g.builder.op(Op::ArgReduce { axis, largest, last, keep_dims: false }, &[x])?;
    g.builder.output(positions);
    if g.one_in(2) {
        let k = g.builder.list(&[2]);
        return Ok(g.builder.node(Op::TopK { axis, largest, last }, &[x, k])?[0]);
    }
    let dims = broadcastable(g, &g.dims(x));
    let other =
        g.operand(TensorSpec { shape: dims.as_slice().into(), ..g.builder.spec(x).clone() }, 1.0)?;
    let test = g.pick(&[Compare::Less, Compare::GreaterEqual, Compare::NotEqual]);
    let mask = g.builder.op(Op::Compare(test), &[x, other])?;
    g.builder.op(Op::Select, &[mask, x, other])
}
