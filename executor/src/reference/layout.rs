//! Walking row-major tensors.

/// Calls `visit` with each index of a shape, in row-major order.
pub fn each_index<T, F: FnMut(&[usize]) -> T>(
    dims: &[usize],
    mut visit: F,
) -> impl Iterator<Item = T> + use<T, F> {
    let (dims, mut index) = (dims.to_vec(), vec![0; dims.len()]);
    (0..count(&dims)).map(move |_| {
        let item = visit(&index);
        for (position, &size) in index.iter_mut().zip(&dims).rev() {
            *position += 1;
            if *position < size {
                break;
            }
            *position = 0;
        }
        item
    })
}

pub fn count(dims: &[usize]) -> usize {
    dims.iter().product()
}

pub fn strides(dims: &[usize]) -> Vec<usize> {
    (0..dims.len()).map(|axis| count(&dims[axis + 1..])).collect()
}

/// The offset of each index of a shape, given each axis's stride.
pub fn offsets(dims: &[usize], strides: Vec<usize>) -> impl Iterator<Item = usize> + use<> {
    each_index(dims, move |index| index.iter().zip(&strides).map(|(at, stride)| at * stride).sum())
}

/// For each element of shape `to`, its offset in a tensor of shape `from` that broadcasts to it.
pub fn broadcast(from: &[usize], to: &[usize]) -> impl Iterator<Item = usize> + use<> {
    let mut steps = vec![0; to.len() - from.len()];
    steps.extend(strides(from).iter().zip(from).map(|(&step, &size)| step * usize::from(size > 1)));
    offsets(to, steps)
}

/// For each element of a transposed tensor, its offset in the original.
pub fn permuted(dims: &[usize], order: &[usize]) -> impl Iterator<Item = usize> + use<> {
    let reorder = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect::<Vec<_>>();
    offsets(&reorder(dims), reorder(&strides(dims)))
}

/// A tensor cut into groups that each span some axes. An element is at `start + member`.
pub struct Groups {
    pub starts: Vec<usize>,
    pub members: Vec<usize>,
}

impl Groups {
    pub fn new(dims: &[usize], spans: impl Fn(usize) -> bool) -> Self {
        let walk = |inside: bool| {
            let size = |axis: usize| if spans(axis) == inside { dims[axis] } else { 1 };
            offsets(&(0..dims.len()).map(size).collect::<Vec<_>>(), strides(dims)).collect()
        };
        Self { starts: walk(false), members: walk(true) }
    }

    pub fn along(dims: &[usize], axis: usize) -> Self {
        Self::new(dims, |other| other == axis)
    }

    /// The offsets of each group's elements.
    pub fn iter(&self) -> impl Iterator<Item = impl DoubleEndedIterator<Item = usize> + Clone> {
        self.starts.iter().map(|start| self.members.iter().map(move |member| start + member))
    }

    /// Lets `change` rewrite a copy of each group, and writes the copy back.
    pub fn update<T: Copy, E>(
        &self,
        values: &mut [T],
        mut change: impl FnMut(&mut [T]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut copy = Vec::with_capacity(self.members.len());
        for group in self.iter() {
            copy.clear();
            copy.extend(group.clone().map(|offset| values[offset]));
            change(&mut copy)?;
            group.zip(&copy).for_each(|(offset, &value)| values[offset] = value);
        }
        Ok(())
    }
}
