//! Matrix products as the graph states them.

use std::sync::Arc;

use burst_kernels::{Arithmetic, Batched, BatchedShape, Curve, Function};
use burst_model::{DataType, Tensor};

use super::Site;
use super::conv::epilogue;
use super::elementwise::{arithmetic, converted, dequantized, map, quantized};
use super::filter::FilterView;
use super::linear::{Form, Linear};
use super::site::ByteScale;
use crate::plan::{Draft, Layout, Reach, Recipe, Split, Work};

/// So many products of two bytes add up to less than 2^24, and so exactly in floats.
const EXACT_DEPTH: usize = 256;
/// And so many fit an `i32`.
const DEEPEST: usize = 1 << 15;

fn swap_last(x: &Layout) -> Layout {
    let mut order: Vec<usize> = (0..x.dims.len()).collect();
    order.swap(x.dims.len() - 2, x.dims.len() - 1);
    x.permuted(&order)
}

pub(super) fn matmul(
    draft: &mut Draft,
    site: &Site,
    transpose_a: bool,
    transpose_b: bool,
) -> Option<Layout> {
    let (a, b_dims) = (site.layout(draft, 0)?, site.input_dims(1)?);
    let a = if transpose_a { swap_last(&a) } else { a };
    if let Some(tensor) =
        site.known(1).filter(|_| b_dims[..b_dims.len() - 2].iter().all(|&size| size == 1))
        && let Some(filter) = FilterView::new(tensor, site.spec(1)?, [1, 1], !transpose_b)
        && let Some(epilogue) = epilogue(site, &filter)
    {
        let dims = [&site.dims()[..site.dims().len() - 1], &[a.channels()]].concat();
        let a = draft.reshape(&a, &dims);
        return Some(Linear::new(Form::Matrix, filter, 1, epilogue).add_matrix(
            draft,
            &a,
            site.output_spec().dtype,
            site.dims(),
        ));
    }
    let b = site.layout(draft, 1)?;
    let b = if transpose_b { swap_last(&b) } else { b };
    if !(site.is_f32(0) && site.is_f32(1)) {
        return of_bytes(draft, site, a, b);
    }
    let product = batched(draft, &a, &b, site.dims())?;
    let Some(bias) = site.layout(draft, 2) else { return Some(product) };
    Some(map(draft, arithmetic(Arithmetic::Add), vec![product, bias], DataType::F32, site.dims()))
}

/// Multiplies two computed matrices of bytes as floats, in parts that are short enough to be exact.
fn of_bytes(draft: &mut Draft, site: &Site, a: Layout, b: Layout) -> Option<Layout> {
    let (scales, output) = ([0, 1].map(|at| ByteScale::of(site.spec(at)?)), site.output_spec());
    let ([Some(left), Some(right)], depth, dims) = (scales, a.channels(), site.dims()) else {
        return None;
    };
    let exact = output.dtype == DataType::I32 && output.quantization.is_none();
    let to = if exact { None } else { Some(ByteScale::quantized(output)?) };
    (depth <= DEEPEST && !site.has(2)).then_some(())?;
    let [a, b] = [(a, left), (b, right)]
        .map(|(x, bytes)| dequantized(draft, x, ByteScale { scale: 1.0, ..bytes }));
    let mut parts = Vec::new();
    for first in (0..depth).step_by(EXACT_DEPTH) {
        let len = EXACT_DEPTH.min(depth - first);
        let a = a.narrowed(a.dims.len() - 1, first, len);
        parts.push(batched(draft, &a, &b.narrowed(b.dims.len() - 2, first, len), dims)?);
    }
    let sums = if parts.len() == 1 && !exact {
        parts.pop()?
    } else {
        let to_integers = |x| converted(draft, Function::Curve(Curve::ToInteger), x, DataType::I32);
        let parts = Vec::from_iter(parts.into_iter().map(to_integers));
        let add =
            |a, b| map(draft, arithmetic(Arithmetic::AddIntegers), vec![a, b], DataType::I32, dims);
        let sums = parts.into_iter().reduce(add)?;
        if exact {
            return Some(sums);
        }
        converted(draft, Function::Curve(Curve::FromInteger), sums, DataType::F32)
    };
    let factor = Tensor::new(&[], &[left.scale * right.scale / to?.scale]).ok()?;
    let factor = draft.constant(&Arc::new(factor));
    let steps = map(draft, arithmetic(Arithmetic::Mul), vec![sums, factor], DataType::F32, dims);
    Some(quantized(draft, steps, ByteScale { scale: 1.0, ..to? }, output.dtype))
}

/// Multiplies float matrices that are both read in place.
fn batched(draft: &mut Draft, a: &Layout, b: &Layout, dims: &[usize]) -> Option<Layout> {
    let forwards = |x: &Layout| x.strides.iter().all(|&stride| stride >= 0);
    let a = draft.unless(a, forwards(a));
    let b = draft.unless(b, forwards(b) && b.is_dense_from(b.dims.len() - 1));
    let (batch, &[rows, columns]) = dims.split_last_chunk()?;
    let depth = a.channels();
    let output = draft.temporary(DataType::F32, dims);
    let (a, b) = (
        a.broadcast(&[batch, &[rows, depth]].concat()),
        b.broadcast(&[batch, &[depth, columns]].concat()),
    );
    let count: usize = batch.iter().product();
    let start = |layout: &Layout, mut index: usize| {
        let coordinates = batch.iter().zip(&layout.strides).rev().map(|(&size, &stride)| {
            let at = index % size;
            index /= size;
            at * stride as usize
        });
        coordinates.sum()
    };
    let stride = |layout: &Layout, axis: usize| layout.strides[batch.len() + axis] as usize;
    let shape = BatchedShape {
        rows,
        depth,
        columns,
        left: [stride(&a, 0), stride(&a, 1)],
        right: stride(&b, 0),
        out: stride(&output, 0),
    };
    (count <= 1 << 22).then_some(())?;
    let starts =
        (0..count).map(|index| [&output, &a, &b].map(|layout| start(layout, index))).collect();
    let recipe = Recipe {
        multiply_adds: (output.len() * depth) as u64,
        split: if count == 1 { Split::Columns } else { Split::Rows },
        ..Recipe::new(
            format!("batched product, depth {depth}"),
            Batched::new(draft.isa, shape, starts),
            count,
            [Reach::Whole; 3],
        )
    };
    draft.push(Work::Settled(recipe), vec![output.clone()], vec![a, b]);
    Some(output)
}
