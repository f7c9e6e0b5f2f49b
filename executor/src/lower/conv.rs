//! Convolutions as the graph states them.

use burst_kernels::{Activation, Epilogue, Geometry, Slide};
use burst_model::op::{PadMode, Span, Window};
use burst_model::{DataType, Op};

use super::Site;
use super::filter::{FilterView, Taps};
use super::linear::{Form, Linear};
use super::movement::{pad_sizes, pad_value};
use super::site::ByteScale;
use crate::plan::{Draft, Home, Layout, Work};

/// The bias and the rest of what surrounds the sums of a node whose inputs are `x, filter, bias?`.
pub(super) fn epilogue(site: &Site, filter: &FilterView) -> Option<Epilogue> {
    let (bias, columns, channels) = (site.optional(2)?, filter.columns(), filter.channels);
    if site.is_f32(0) {
        let bias = bias.map_or(Some(&[0.0][..]), |bias| bias.values().ok())?;
        let bias = bias.iter().copied().cycle().take(columns).collect();
        return Some(Epilogue::Float { bias, activation: Activation::None });
    }
    let input = ByteScale::of(site.spec(0)?).filter(|_| filter.tensor.dtype().size() == 1)?;
    let bias = bias.map_or(Some(vec![0]), |bias| bias.to_list())?;
    let largest = bias.iter().map(|bias| bias.unsigned_abs()).max()? as f64
        + filter.column_len() as f64 * 255.0 * 255.0;
    let requantize = match site.output_spec() {
        spec if spec.dtype == DataType::I32 && spec.quantization.is_none() => None,
        spec => {
            let output = ByteScale::quantized(spec)?;
            let scale = |column| input.scale * filter.scale(column % channels) / output.scale;
            Some(((0..columns).map(scale).collect::<Vec<_>>(), output.range()))
        }
    };
    let steepest = requantize
        .iter()
        .flat_map(|(scales, _)| scales)
        .fold(1.0, |most: f32, &scale| most.max(scale));
    let bias = bias.iter().map(|&bias| bias as i32).cycle().take(columns).collect();
    (largest * f64::from(steepest) < 2e9).then_some(Epilogue::Integer {
        input_zero: input.zero_point,
        bias,
        requantize,
    })
}

pub(super) fn slide(span: Span) -> Slide {
    let Span { input, output, kernel, stride, dilation, before, .. } = span;
    let (stride, dilation) =
        (if output == 1 { 1 } else { stride }, if kernel == 1 { 1 } else { dilation });
    Slide { input, output, kernel, stride, dilation, before }
}

/// The two axes of an image with one or two spatial axes. A single one runs across.
pub(super) fn two_axes<T>(
    rank: usize,
    flat: T,
    axis: impl Fn(usize) -> Option<T>,
) -> Option<[T; 2]> {
    match rank {
        3 => Some([flat, axis(0)?]),
        4 => Some([axis(0)?, axis(1)?]),
        _ => None,
    }
}

/// Whether the padded image is small enough to stage, and not mostly padding.
pub(super) fn is_modest(Geometry { height, width, channels }: &Geometry) -> bool {
    let padded = |slide: &Slide| slide.covered(slide.output).max(slide.before + slide.input) as f64;
    let (area, real) = (
        padded(height) * padded(width),
        (height.input * width.input + height.output * width.output) as f64,
    );
    area * (*channels as f64) < 2e8 && area < 16.0 * real + 4096.0
}

/// Drops the taps at either end that only ever meet padding.
fn trim(slide: &mut Slide, taps: &mut Taps) {
    let last_start = (slide.output - 1) * slide.stride;
    let first = slide
        .before
        .saturating_sub(last_start)
        .div_ceil(slide.dilation)
        .min(slide.before / slide.dilation);
    let end = (slide.before + slide.input).div_ceil(slide.dilation).min(slide.kernel);
    if first < end {
        taps.iter_mut().for_each(|taps| *taps = taps[first..end].to_vec());
        (slide.kernel, slide.before) = (end - first, slide.before - first * slide.dilation);
    }
}

/// The image before the node in front padded it with zeros, and the cells added around each axis.
fn before_padding(draft: &mut Draft, site: &Site) -> Option<(Layout, Vec<[usize; 2]>)> {
    let node = site
        .scope
        .producer(site.node.input(0)?)
        .filter(|node| node.op == Op::Pad(PadMode::Constant))?;
    let pad = Site { node, ..*site };
    let (sizes, spec) = (pad_sizes(&pad)?, site.spec(0)?);
    let zero = ByteScale::of(spec).map_or(0.0, |bytes| {
        f64::from(bytes.zero_point) - if spec.dtype == DataType::I8 { 128.0 } else { 0.0 }
    });
    let spatial = sizes[0] == [0, 0] && sizes[sizes.len() - 1] == [0, 0];
    let x = pad.layout(draft, 0).filter(|x| x.len() > 0)?.shared();
    (spatial && pad_value(&pad)?.to_floats() == [zero]).then_some((x, sizes))
}

pub(super) fn conv(
    draft: &mut Draft,
    site: &Site,
    window: &Window,
    groups: usize,
) -> Option<Layout> {
    let (dims, tensor) = (site.input_dims(0)?, site.known(1)?);
    let (x, pads) = before_padding(draft, site)
        .or_else(|| Some((site.layout(draft, 0)?, vec![[0, 0]; dims.len()])))?;
    let mut slides = two_axes(dims.len(), Slide::pointwise(1), |axis| {
        let span = window.span(axis, dims[axis + 1], tensor.dims()[axis + 1], false)?;
        Some(slide(Span {
            input: x.dims[axis + 1],
            before: span.before + pads[axis + 1][0],
            ..span
        }))
    })?;
    // Threads share out rows, so for them a long signal runs downwards.
    if dims.len() == 3 && draft.threads > 1 && groups == 1 && slides[1].output >= 64 {
        slides.reverse();
    }
    let mut filter =
        FilterView::new(tensor, site.spec(1)?, slides.map(|slide| slide.kernel), false)?;
    slides.iter_mut().zip(&mut filter.taps).for_each(|(slide, taps)| trim(slide, taps));
    let epilogue = epilogue(site, &filter)?;
    let geometry = Geometry { height: slides[0], width: slides[1], channels: x.channels() };
    let output = convolve(
        draft,
        &x,
        geometry,
        Linear::new(Form::Matrix, filter, groups, epilogue),
        site.output_spec().dtype,
    )?;
    Some(draft.reshape(&output, site.dims()))
}

/// Picks the form of a convolution, and adds its task.
fn convolve(
    draft: &mut Draft,
    x: &Layout,
    geometry: Geometry,
    mut linear: Linear,
    dtype: DataType,
) -> Option<Layout> {
    let Geometry { height, width, channels } = geometry;
    let (images, columns) = (x.dims[0], linear.filter.columns());
    let dims = [images, height.output, width.output, columns];
    let x = draft.reshape(x, &[images, height.input, width.input, channels]);
    let whole = |slide: &Slide| {
        (slide.kernel, slide.output, slide.before, slide.dilation) == (slide.input, 1, 0, 1)
    };
    if linear.groups == 1
        && [height, width].iter().all(|slide| *slide == Slide::pointwise(slide.input))
    {
        return Some(linear.add_matrix(draft, &x, dtype, &dims));
    }
    if linear.groups == 1 && whole(&height) && whole(&width) {
        let x = draft.reshape(&x, &[images, 1, 1, x.len() / images]);
        return Some(linear.add_matrix(draft, &x, dtype, &dims));
    }
    is_modest(&geometry).then_some(())?;
    let depthwise =
        linear.groups == channels && columns == channels && channels > 1 && dtype != DataType::I32;
    linear.form = if depthwise { Form::Depthwise(geometry) } else { Form::Window(geometry) };
    let planar = x.dtype == DataType::F32
        && images == 1
        && channels <= 4
        && x.permuted(&[0, 3, 1, 2]).is_dense();
    let x = match draft.buffers[x.buffer.0].home {
        // A depthwise kernel may read just before its image, and only the arena has room there.
        Home::Constant(_) => draft.duplicate(&x),
        _ if !depthwise && (x.is_dense() || planar) => x,
        _ => draft.dense(&x),
    };
    Some(draft.compute(Work::Linear(Box::new(linear)), vec![x], dtype, &dims))
}

/// One ordinary convolution computes every phase of the stride as channels; a copy interleaves them.
pub(super) fn conv_transpose(
    draft: &mut Draft,
    site: &Site,
    window: &Window,
    output_padding: &[usize],
) -> Option<Layout> {
    let (x, tensor, dims) = (site.layout(draft, 0)?, site.known(1)?, site.dims());
    let flat = Span { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, before: 0, after: 0 };
    let spans = two_axes(dims.len(), flat, |axis| {
        let (extra, size) =
            (output_padding.get(axis).copied().unwrap_or(0), site.has(3).then_some(dims[axis + 1]));
        window.transposed_span(axis, x.dims[axis + 1], tensor.dims()[axis + 1], extra, size)
    })?;
    spans.iter().all(|span| span.stride <= 32 && span.dilation <= 4).then_some(())?;
    let mut filter = FilterView::new(tensor, site.spec(1)?, spans.map(|span| span.kernel), false)?;
    let mut slides = [Slide::pointwise(1); 2];
    for ((span, slide), taps) in spans.iter().zip(&mut slides).zip(&mut filter.taps) {
        let Span { input, output, kernel, stride, dilation, before, .. } = *span;
        let reach = ((kernel - 1) * dilation) / stride + 1;
        let own = |offset: usize| {
            (offset.is_multiple_of(dilation) && offset / dilation < kernel)
                .then_some(offset / dilation)
        };
        *taps = (0..stride)
            .map(|phase| (0..reach).rev().map(|tap| own(phase + tap * stride)).collect())
            .collect();
        let (first, end) = (before / stride, (before + output).div_ceil(stride));
        *slide = Slide {
            output: end - first,
            kernel: reach,
            before: (reach - 1).checked_sub(first)?,
            ..Slide::pointwise(input)
        };
    }
    let [height, width] = slides;
    let (images, channels, [down, across]) =
        (dims[0], filter.channels, spans.map(|span| span.stride));
    let linear = Linear::new(Form::Matrix, filter.clone(), 1, epilogue(site, &filter)?);
    let phases = convolve(
        draft,
        &x,
        Geometry { height, width, channels: x.channels() },
        linear,
        site.output_spec().dtype,
    )?;
    let spread =
        draft.reshape(&phases, &[images, height.output, width.output, down, across, channels]);
    let full = draft.reshape(
        &spread.permuted(&[0, 1, 3, 2, 4, 5]),
        &[images, height.output * down, width.output * across, channels],
    );
    let crop = |image: Layout, (axis, span): (usize, &Span)| {
        image.narrowed(axis + 1, span.before % span.stride, span.output)
    };
    Some(draft.reshape(&spans.iter().enumerate().fold(full, crop), dims))
}
