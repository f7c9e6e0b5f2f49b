//! Pools.

use burst_model::Tensor;
use burst_model::infer::Kind;
use burst_model::op::{Binary, Pool, Span, Window};

use super::layout::count;
use super::number::Number;
use super::products::Spans;
use super::quantized::Affine;
use super::{Job, Result};

pub fn pool(job: &Job, kind: Pool, size: &[usize], window: &Window, ceil: bool) -> Result<Tensor> {
    let (input, dims) = (job.input(0), job.dims(0));
    let (channels, area) = (dims[dims.len() - 1], count(&dims[1..dims.len() - 1]));
    let spans = Spans::new(size.len(), |axis| window.span(axis, dims[axis + 1], size[axis], ceil))?;
    let sums = matches!(kind, Pool::Average | Pool::AverageWithPadding | Pool::Sum);
    let exact = sums && input.kind() == Kind::Quantized;
    let x = if exact { input.centered()? } else { input.reals()? };
    let (from, to) = (input.affine(), Affine::of(&job.outputs[0], 0));
    let mut results = Vec::with_capacity(count(job.output_dims(0)));
    for (_, image, place) in spans.windows(dims[0]) {
        let cells = spans.taps(image, place).map(|(_, cell)| cell);
        let inside = cells.clone().count();
        let padded = spans.0.iter().zip(place).map(|(span, at)| padded_taps(span, at));
        let divisor = match kind {
            Pool::Average => inside,
            Pool::AverageWithPadding => padded.fold(1, usize::saturating_mul),
            _ => 1,
        };
        for channel in 0..channels {
            let value = |cell: usize| x[cell * channels + channel];
            let values = cells.clone().map(value);
            let larger = |a, b| f64::combine(Binary::Max, input.tensor.dtype(), a, b);
            results.push(match kind {
                Pool::Max => values.fold(f64::NEG_INFINITY, larger),
                Pool::ArgMax => {
                    let first =
                        cells.clone().reduce(|a, b| if value(b) > value(a) { b } else { a });
                    first.map_or(0.0, |cell| (cell - image * area) as f64)
                }
                _ if exact => to.mean(from, values.sum(), divisor),
                _ => values.sum::<f64>() / divisor as f64,
            });
        }
        job.spend(inside * channels)?;
    }
    if exact { job.store(0, results) } else { job.store_reals(0, results) }
}

/// How many taps of a window fall on the image or its padding.
fn padded_taps(span: &Span, place: usize) -> usize {
    Span { input: span.before + span.input + span.after, before: 0, ..*span }.taps(place).len()
}
