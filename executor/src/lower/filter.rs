//! Constant weights, and the order in which a kernel wants them.

use std::sync::Arc;

use burst_kernels::{Filter, FilterShape};
use burst_model::{DataType, Quantization, Tensor, TensorSpec};

use crate::plan::Draft;

/// For each *phase* and each tap along an axis of the kernel, the tensor's own tap, if any.
///
/// Phases let one window compute several neighbouring outputs, as further channels.
pub(super) type Taps = Vec<Vec<Option<usize>>>;

/// A tensor seen as `[phase down][phase across][channels][height][width][depth]`.
#[derive(Clone, Debug)]
pub(super) struct FilterView {
    pub tensor: Arc<Tensor>,
    /// One each, or one a channel.
    scales: Arc<[f32]>,
    zero_points: Arc<[i32]>,
    pub channels: usize,
    pub depth: usize,
    /// Elements between channels, taps down, taps across, and along the depth.
    strides: [usize; 4],
    pub taps: [Taps; 2],
}

impl FilterView {
    /// The tensor is `[channels, kernel..., depth]` or, if `transposed`, `[depth, channels]`.
    pub fn new(
        tensor: &Arc<Tensor>,
        spec: &TensorSpec,
        kernel: [usize; 2],
        transposed: bool,
    ) -> Option<Self> {
        let dims = tensor.dims();
        let (first, last) = match dims {
            [.., first, last] if kernel == [1, 1] && transposed => (*first, *last),
            _ => (tensor.len() / (kernel[0] * kernel[1] * dims.last()?).max(1), *dims.last()?),
        };
        let (channels, depth, strides) = match transposed {
            true => (last, first, [1, 0, 0, last]),
            false => (first, last, [kernel[0] * kernel[1] * last, kernel[1] * last, last, 1]),
        };
        let (scales, zero_points): (Arc<[f32]>, Arc<[i32]>) = match &spec.quantization {
            None => ([1.0].into(), [0].into()),
            Some(Quantization::PerTensor { scale, zero_point }) => {
                ([*scale].into(), [*zero_point].into())
            }
            Some(Quantization::PerChannel { scales, zero_points, axis }) => {
                let step: usize = dims[axis + 1..].iter().product();
                (scales.len() == channels && step == strides[0]).then_some(())?;
                (scales[..].into(), zero_points[..].into())
            }
        };
        let range = match tensor.dtype() {
            DataType::F32 | DataType::U8 => 0..=255,
            DataType::I8 => -128..=127,
            _ => return None,
        };
        let taps = kernel.map(|size| vec![(0..size).map(Some).collect()]);
        (!tensor.is_empty() && zero_points.iter().all(|zero| range.contains(zero))).then(|| Self {
            tensor: tensor.clone(),
            scales,
            zero_points,
            channels,
            depth,
            strides,
            taps,
        })
    }

    pub fn columns(&self) -> usize {
        self.taps[0].len() * self.taps[1].len() * self.channels
    }

    /// The weights in each column.
    pub fn column_len(&self) -> usize {
        self.taps[0][0].len() * self.taps[1][0].len() * self.depth
    }

    pub fn scale(&self, channel: usize) -> f32 {
        self.scales[channel % self.scales.len()]
    }

    /// Every weight in order. `convert` takes its channel and its position in the tensor.
    fn gather<T: Copy + Default>(&self, convert: impl Fn(usize, usize) -> T) -> Vec<T> {
        let [channel_step, down_step, across_step, depth_step] = self.strides;
        let mut all = Vec::with_capacity(self.columns() * self.column_len());
        for (down, across) in self.taps[0]
            .iter()
            .flat_map(|down| self.taps[1].iter().map(move |across| (down, across)))
        {
            for channel in 0..self.channels {
                for tap in down.iter().flat_map(|y| across.iter().map(|x| y.zip(*x))) {
                    let Some((y, x)) = tap else {
                        all.resize(all.len() + self.depth, T::default());
                        continue;
                    };
                    let start = channel * channel_step + y * down_step + x * across_step;
                    all.extend((0..self.depth).map(|at| convert(channel, start + at * depth_step)));
                }
            }
        }
        all
    }

    fn centred(&self, channel: usize, index: usize) -> i16 {
        let byte = self.tensor.bytes()[index];
        let stored = if self.tensor.dtype() == DataType::I8 {
            byte.cast_signed().into()
        } else {
            i16::from(byte)
        };
        stored - self.zero_points[if self.zero_points.len() == 1 { 0 } else { channel }] as i16
    }

    /// The real values.
    pub fn floats(&self) -> Vec<f32> {
        match self.tensor.values::<f32>() {
            Ok(values) => self.gather(|_, index| values[index]),
            Err(_) => self.gather(|channel, index| {
                f32::from(self.centred(channel, index)) * self.scale(channel)
            }),
        }
    }

    /// The stored bytes less their zero points.
    pub fn integers(&self) -> Vec<i16> {
        self.gather(|channel, index| self.centred(channel, index))
    }

    /// Packs the weights, or finds them packed.
    pub fn pack(&self, draft: &Draft, shape: FilterShape, packing: Packing) -> Arc<Filter> {
        self.pack_with(draft, shape, packing, || match packing {
            Packing::Integers => Filter::integers(draft.isa, shape, &self.integers()),
            _ => Filter::floats(draft.isa, shape, &self.floats(), packing == Packing::Narrow),
        })
    }

    pub fn pack_with(
        &self,
        draft: &Draft,
        shape: FilterShape,
        packing: Packing,
        pack: impl FnOnce() -> Filter,
    ) -> Arc<Filter> {
        let mut form = vec![packing as usize, shape.columns, shape.runs, shape.run, shape.groups];
        form.extend(
            self.strides
                .into_iter()
                .chain(self.taps.iter().flat_map(|taps| [taps.len(), taps[0].len()])),
        );
        form.extend(self.taps.iter().flatten().flatten().map(|tap| tap.unwrap_or(usize::MAX)));
        form.extend(self.scales.iter().map(|scale| scale.to_bits() as usize));
        form.extend(self.zero_points.iter().map(|&zero| zero as usize));
        draft.weights.filter(&[&self.tensor], form, pack)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packing {
    Floats,
    /// Floats, at half precision if that is exact.
    Narrow,
    Integers,
    /// For Winograd's method; the shape's groups tell its forms apart.
    Winograd,
}

/// Turns `[rows][columns]` into `[columns][rows]`.
pub(super) fn transposed<T: Copy>(values: &[T], rows: usize) -> Vec<T> {
    let columns = values.len() / rows;
    (0..values.len()).map(|index| values[index % rows * columns + index / rows]).collect()
}
