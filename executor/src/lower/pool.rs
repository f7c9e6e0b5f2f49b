//! Pools.

use burst_kernels::{Divisors, Geometry, Pooling, Slide};
use burst_model::DataType;
use burst_model::op::{Pool, Span, Window};

use super::Site;
use super::conv::{is_modest, slide, two_axes};
use super::linear::{Linear, describe};
use super::site::ByteScale;
use crate::plan::{Draft, Layout, Reach, Recipe, Work};

pub(super) fn pool(
    draft: &mut Draft,
    site: &Site,
    kind: Pool,
    size: &[usize],
    window: &Window,
    ceil: bool,
) -> Option<Layout> {
    let x = site.layout(draft, 0)?;
    let spans = two_axes(x.dims.len(), whole(1), |axis| {
        window.span(axis, x.dims[axis + 1], size[axis], ceil)
    })?;
    let read = spans
        .map(|span| span.input.min(slide(span).covered(span.output).saturating_sub(span.before)));
    match Linear::crop(draft, &x, read) {
        Some(x) => {
            let spans = [0, 1].map(|axis| Span { input: read[axis], ..spans[axis] });
            pool_spans(draft, site, &x, kind, spans)
        }
        None => pool_spans(draft, site, &x, kind, spans),
    }
}

/// One window over a whole axis.
pub(super) fn whole(size: usize) -> Span {
    Span { input: size, output: 1, kernel: size, stride: 1, dilation: 1, before: 0, after: 0 }
}

/// Pools `x`, whose elements are images of the spans' sizes with its last axis as their channels.
pub(super) fn pool_spans(
    draft: &mut Draft,
    site: &Site,
    x: &Layout,
    kind: Pool,
    spans: [Span; 2],
) -> Option<Layout> {
    let [height, width]: [Slide; 2] = spans.map(slide);
    let geometry = Geometry { height, width, channels: x.channels() };
    let occupied = |span: &Span| (0..span.output).all(|at| span.taps(at).len() > 0);
    (is_modest(&geometry) && spans.iter().all(occupied)).then_some(())?;
    let [rows, columns] = spans.map(|span| {
        let padded = Span { input: span.before + span.input + span.after, before: 0, ..span };
        let divisor = |at| match kind {
            Pool::Average => span.taps(at).len() as f32,
            Pool::AverageWithPadding => padded.taps(at).len() as f32,
            _ => 1.0,
        };
        (0..span.output).map(divisor).collect()
    });
    let divisors = Divisors { rows, columns };
    let scales = ByteScale::of(site.spec(0)?).zip(ByteScale::of(site.output_spec()));
    let pooling = match (kind, x.dtype, scales) {
        (Pool::Max, DataType::F32, _) => Pooling::Max,
        (Pool::Max, _, Some((from, to))) if from == to => Pooling::MaxBytes,
        (Pool::Average | Pool::AverageWithPadding | Pool::Sum, DataType::F32, _) => {
            Pooling::Mean(divisors)
        }
        (Pool::Average | Pool::AverageWithPadding | Pool::Sum, _, Some((from, to))) => {
            let scale = site.byte_sum_scale(height.kernel * width.kernel)?;
            Pooling::MeanBytes { divisors, zero_point: from.zero_point, scale, range: to.range() }
        }
        _ => return None,
    };
    let pixel = geometry.channels * x.dtype.size();
    let rows = x.bytes() / (height.input * width.input * pixel) * height.output;
    let reaches =
        [Reach::Rows(width.output * pixel), Reach::window(width.input * pixel, height, true)];
    let kernel = burst_kernels::Pool::new(draft.isa, geometry, pooling);
    let recipe = Recipe::new(
        describe(&format!("{kind:?} pool").to_lowercase(), &geometry),
        kernel,
        rows,
        reaches,
    );
    let x = draft.dense(x);
    Some(draft.compute(Work::Settled(recipe), vec![x.clone()], x.dtype, site.dims()))
}
