//! How a window slides over an image.

use serde::{Deserialize, Serialize};

/// The steps of a convolution or pool. Lists have one entry a spatial axis, height before width.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    /// The distance between windows; at least 1.
    pub strides: Vec<usize>,
    /// The distance between a window's taps; at least 1.
    pub dilations: Vec<usize>,
    /// What surrounds the image.
    pub padding: Padding,
}

/// How far windows reach outside the image.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Padding {
    /// Not at all.
    Valid,
    /// Just enough for `ceil(input / stride)` outputs; an odd cell goes after.
    Same,
    /// As `Same`, but an odd cell goes before.
    SameLower,
    /// `[before, after]` on each spatial axis.
    Explicit(Vec<[usize; 2]>),
}

/// How [`Op::Pool`](super::Op::Pool) combines a window's cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Pool {
    /// The largest cell inside the image.
    Max,
    /// The mean of the cells inside the image.
    Average,
    /// The mean with padding counted as zeros. What `ceil` adds past the padding does not count.
    AverageWithPadding,
    /// The sum of the cells inside the image.
    Sum,
    /// Gives `i64`: the row-major spatial position of the first largest cell.
    ArgMax,
}

/// One spatial axis of a [`Window`], with its padding worked out for a known input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Span {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub after: usize,
}

impl Span {
    /// The taps of the window at `output` that fall inside the image, each with the input position
    /// that it reads.
    pub fn taps(self, output: usize) -> impl ExactSizeIterator<Item = (usize, usize)> + Clone {
        let origin = output * self.stride;
        let reaching = |cell: usize| cell.saturating_sub(origin).div_ceil(self.dilation);
        (reaching(self.before)..reaching(self.before + self.input).min(self.kernel))
            .map(move |tap| (tap, origin + tap * self.dilation - self.before))
    }
}

impl Window {
    /// Steps of one and no padding, over this many spatial axes.
    pub fn unit(axes: usize) -> Self {
        Self { strides: vec![1; axes], dilations: vec![1; axes], padding: Padding::Valid }
    }

    /// A spatial axis of a convolution or pool, or `None` if the window does not fit.
    pub fn span(&self, axis: usize, input: usize, kernel: usize, ceil: bool) -> Option<Span> {
        let (stride, dilation, extent) = self.steps(axis, kernel)?;
        let covered = (input.div_ceil(stride).saturating_sub(1) * stride).checked_add(extent)?;
        let [before, after] = self.pads(axis, covered.saturating_sub(input))?;
        let padded = bounded(input.checked_add(before)?.checked_add(after)?)?;
        let output = if ceil {
            let count = (padded + stride - 1).checked_sub(extent)? / stride + 1;
            count - usize::from((count - 1) * stride >= input + before)
        } else {
            padded.checked_sub(extent)? / stride + 1
        };
        let output = if input == 0 && self.is_same() { 0 } else { output };
        Some(Span { input, output, kernel, stride, dilation, before, after })
    }

    /// A spatial axis of a transposed convolution, or `None` if the padding exceeds the output.
    pub fn transposed_span(
        &self,
        axis: usize,
        input: usize,
        kernel: usize,
        output_padding: usize,
        output: Option<usize>,
    ) -> Option<Span> {
        let (stride, dilation, extent) = self.steps(axis, kernel)?;
        let spread = bounded(input.checked_mul(stride)?)?;
        let full = (spread + extent).checked_add(output_padding)?.checked_sub(stride)?;
        let output = output.or(self.is_same().then_some(spread));
        let [before, after] = self.pads(axis, full.saturating_sub(output.unwrap_or(0)))?;
        let output = bounded(output.or_else(|| full.checked_sub(before)?.checked_sub(after))?)?;
        Some(Span { input, output, kernel, stride, dilation, before: bounded(before)?, after })
    }

    fn is_same(&self) -> bool {
        matches!(self.padding, Padding::Same | Padding::SameLower)
    }

    /// The stride, the dilation, and the cells from the first tap to the last.
    fn steps(&self, axis: usize, kernel: usize) -> Option<(usize, usize, usize)> {
        let (stride, dilation) = (*self.strides.get(axis)?, *self.dilations.get(axis)?);
        let extent = bounded(kernel.checked_sub(1)?.checked_mul(dilation)?)? + 1;
        (stride > 0 && dilation > 0).then_some((bounded(stride)?, bounded(dilation)?, extent))
    }

    /// The padding of an axis, given the total that "same" padding would need.
    fn pads(&self, axis: usize, same: usize) -> Option<[usize; 2]> {
        match &self.padding {
            Padding::Valid => Some([0, 0]),
            Padding::Same => Some([same / 2, same - same / 2]),
            Padding::SameLower => Some([same - same / 2, same / 2]),
            Padding::Explicit(pads) => pads.get(axis).copied(),
        }
    }
}

/// Keeps sizes so small that kernels can add or multiply any two of them as `isize`.
fn bounded(size: usize) -> Option<usize> {
    (size <= i32::MAX as usize).then_some(size)
}
