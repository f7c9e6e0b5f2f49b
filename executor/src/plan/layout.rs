//! Strided views of buffers. Slices, transpositions and reshapes change a view and move nothing.

use burst_model::DataType;
use burst_model::infer::SliceRange;

/// A position in the planner's list of buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BufferId(pub usize);

/// Where each element of a tensor is. Offsets and strides are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub buffer: BufferId,
    pub offset: usize,
    pub dtype: DataType,
    pub dims: Vec<usize>,
    pub strides: Vec<isize>,
    /// Whether the node at hand is the only reader of the buffer, so that fusing with the task that
    /// writes it repeats no work.
    pub sole: bool,
}

/// One loop over up to three layouts at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub count: usize,
    pub strides: [isize; 3],
}

impl Axis {
    pub const ONCE: Self = Self { count: 1, strides: [0; 3] };
}

/// The fewest loops that visit some axes of layouts with equal dimensions, in the given order.
pub(crate) fn coalesce(layouts: &[&Layout], axes: impl IntoIterator<Item = usize>) -> Vec<Axis> {
    let mut loops: Vec<Axis> = Vec::new();
    for axis in axes.into_iter().filter(|&axis| layouts[0].dims[axis] != 1) {
        let count = layouts[0].dims[axis];
        let strides = std::array::from_fn(|index| {
            layouts.get(index).map_or(0, |layout| layout.strides[axis])
        });
        match loops.last_mut() {
            Some(outer) if outer.strides == strides.map(|stride| stride * count as isize) => {
                *outer = Axis { count: outer.count * count, strides };
            }
            _ => loops.push(Axis { count, strides }),
        }
    }
    loops
}

/// How many leading axes count a tensor's rows: the lines of an image, or the vectors of a matrix.
/// Every step agrees on this, so that neighbours can pass rows to one another.
pub(crate) fn row_axes(rank: usize) -> usize {
    rank.saturating_sub(if rank >= 4 { 2 } else { 1 })
}

/// The loop over rows and the loops within a row, in the memory order of the first layout.
pub(crate) fn nest(layouts: &[&Layout]) -> (Axis, Vec<Axis>) {
    let order = layouts[0].memory_order();
    let (outer, inner) = order.split_at(row_axes(order.len()));
    let (mut rows, mut within) =
        (coalesce(layouts, outer.to_vec()), coalesce(layouts, inner.to_vec()));
    if rows.len() > 1 || within.is_empty() {
        within = coalesce(layouts, order);
        rows = within.drain(..usize::from(within.len() > 1)).collect();
    }
    match rows.pop() {
        Some(rows) if rows.strides.iter().any(|&stride| stride < 0) => {
            (Axis::ONCE, [vec![rows], within].concat())
        }
        rows => (rows.unwrap_or(Axis::ONCE), within),
    }
}

impl Layout {
    /// Row-major, from the start of the buffer.
    pub fn dense(buffer: BufferId, dtype: DataType, dims: &[usize]) -> Self {
        let mut strides = vec![dtype.size() as isize; dims.len()];
        for axis in (1..dims.len()).rev() {
            strides[axis - 1] = strides[axis] * dims[axis].max(1) as isize;
        }
        Self { buffer, offset: 0, dtype, dims: dims.to_vec(), strides, sole: true }
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The size of the last axis.
    pub fn channels(&self) -> usize {
        self.dims.last().copied().unwrap_or(1)
    }

    /// The step between the positions of some axes taken together, if it is even and forwards.
    /// Axes with one position have the step `single`.
    pub fn even_stride(&self, axes: std::ops::Range<usize>, single: usize) -> Option<usize> {
        match coalesce(&[self], axes)[..] {
            [] => Some(single),
            [axis] => usize::try_from(axis.strides[0]).ok(),
            _ => None,
        }
    }

    /// Whether the axes from `first` on are row-major without gaps.
    pub fn is_dense_from(&self, first: usize) -> bool {
        let size = self.dtype.size();
        self.even_stride(first..self.dims.len(), size) == Some(size)
    }

    pub fn is_dense(&self) -> bool {
        self.is_dense_from(0)
    }

    /// Bytes between vectors along the last axis, if each is contiguous and they are evenly spaced.
    pub fn pixel_stride(&self) -> Option<usize> {
        let last = self.dims.len().saturating_sub(1);
        self.even_stride(0..last, self.channels() * self.dtype.size())
            .filter(|_| self.is_dense_from(last))
    }

    /// The axes from the longest stride to the shortest. Those with one position keep their places.
    pub fn memory_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.dims.len()).collect();
        let mut moving: Vec<usize> =
            order.iter().copied().filter(|&axis| self.dims[axis] != 1).collect();
        let places = moving.clone();
        moving.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis].unsigned_abs()));
        for (place, axis) in places.into_iter().zip(moving) {
            order[place] = axis;
        }
        order
    }

    /// Axis `d` of the result is axis `order[d]` of this.
    pub fn permuted(&self, order: &[usize]) -> Self {
        let dims = order.iter().map(|&axis| self.dims[axis]).collect();
        Self {
            dims,
            strides: order.iter().map(|&axis| self.strides[axis]).collect(),
            ..self.clone()
        }
    }

    /// Undoes [`Self::permuted`].
    pub fn unpermuted(&self, order: &[usize]) -> Self {
        let mut inverse = vec![0; order.len()];
        for (place, &axis) in order.iter().enumerate() {
            inverse[axis] = place;
        }
        self.permuted(&inverse)
    }

    pub fn sliced(&self, axis: usize, range: SliceRange) -> Self {
        let mut slice = self.clone();
        slice.offset = self.offset.wrapping_add_signed(range.start as isize * self.strides[axis]);
        (slice.dims[axis], slice.strides[axis]) = (range.len, self.strides[axis] * range.step);
        slice
    }

    pub fn narrowed(&self, axis: usize, start: usize, len: usize) -> Self {
        self.sliced(axis, SliceRange { start, step: 1, len })
    }

    /// Repeats along new leading axes and those of size one.
    pub fn broadcast(&self, dims: &[usize]) -> Self {
        let added = dims.len() - self.dims.len();
        let stride = |axis: usize| match axis.checked_sub(added) {
            Some(own) if self.dims[own] == dims[axis] => self.strides[own],
            _ => 0,
        };
        Self { dims: dims.to_vec(), strides: (0..dims.len()).map(stride).collect(), ..self.clone() }
    }

    /// The same elements under other dimensions, if strides can express that.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        let mut loops = coalesce(&[self], 0..self.dims.len());
        let mut strides = vec![0; dims.len()];
        let mut current = Axis { count: 1, strides: [self.dtype.size() as isize; 3] };
        for (axis, &size) in dims.iter().enumerate().rev() {
            if current.count == 1 && size != 1 {
                current = loops.pop()?;
            }
            if size == 0 || !current.count.is_multiple_of(size) {
                return None;
            }
            strides[axis] = current.strides[0];
            current.count /= size;
            current.strides[0] *= size as isize;
        }
        Some(Self { dims: dims.to_vec(), strides, ..self.clone() })
    }

    /// This view, for a reader that is not the only one.
    pub fn shared(&self) -> Self {
        Self { sole: false, ..self.clone() }
    }
}
