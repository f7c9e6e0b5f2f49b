//! A task once its kernel is built: what the scheduler needs to know about it.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use burst_kernels::{Kernel, Memory, Operand, Slide};
use burst_model::{Call, RunError};

/// A step that can fail. It runs whole, on the calling thread.
pub(crate) trait Routine: Debug + Send + Sync {
    fn run(&self, memory: &Memory, operands: &[Operand], call: &dyn Call) -> Result<(), RunError>;
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Kernel(Arc<dyn Kernel>),
    Routine(Arc<dyn Routine>),
}

/// What some rows of work touch of an operand. Strides are in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Reach {
    /// The same rows.
    Rows(usize),
    /// The rows under their windows, which may wrap around a ring.
    Window(usize, Slide),
    /// Any of these rows.
    AnyRow(usize),
    /// Any part.
    Whole,
}

impl Reach {
    pub fn window(stride: usize, slide: Slide, wraps: bool) -> Self {
        if wraps { Self::Window(stride, slide) } else { Self::AnyRow(stride) }
    }

    pub fn stride(self) -> usize {
        match self {
            Self::Rows(stride) | Self::Window(stride, _) | Self::AnyRow(stride) => stride,
            Self::Whole => 0,
        }
    }

    /// The operand's rows that these rows of work, of which there are some, may read.
    pub fn rows(self, work: Range<usize>) -> Range<usize> {
        let Self::Window(_, slide) = self else { return work };
        let row = |work: usize, offset: usize| {
            let y = (work % slide.output * slide.stride + offset).saturating_sub(slide.before);
            work / slide.output * slide.input + y.min(slide.input)
        };
        row(work.start, 0)..row(work.end - 1, slide.covered(1))
    }
}

/// How threads can share a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Split {
    Rows,
    Columns,
    Never,
}

#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub description: String,
    pub action: Action,
    pub rows: usize,
    /// For each output, then each input.
    pub reaches: Vec<Reach>,
    pub multiply_adds: u64,
    /// Its time beyond that of its multiply-adds and of moving its operands.
    pub extra_nanos: f64,
    pub split: Split,
    /// Fewer rows at a time would be slower.
    pub least_band: usize,
}

impl Recipe {
    pub fn new(
        description: impl Into<String>,
        kernel: impl Kernel + 'static,
        rows: usize,
        reaches: impl IntoIterator<Item = Reach>,
    ) -> Self {
        Self::shared(description, Arc::new(kernel), rows, reaches)
    }

    pub fn shared(
        description: impl Into<String>,
        kernel: Arc<dyn Kernel>,
        rows: usize,
        reaches: impl IntoIterator<Item = Reach>,
    ) -> Self {
        let (description, reaches) = (description.into(), reaches.into_iter().collect());
        Self {
            description,
            action: Action::Kernel(kernel),
            rows,
            reaches,
            multiply_adds: 0,
            extra_nanos: 0.0,
            split: Split::Rows,
            least_band: 1,
        }
    }

    pub fn routine(
        description: impl Into<String>,
        routine: Arc<dyn Routine>,
        operands: usize,
    ) -> Self {
        let (description, reaches) = (description.into(), vec![Reach::Whole; operands]);
        Self {
            description,
            action: Action::Routine(routine),
            rows: 1,
            reaches,
            multiply_adds: 0,
            extra_nanos: 0.0,
            split: Split::Never,
            least_band: 1,
        }
    }

    pub fn scratch(&self) -> usize {
        match &self.action {
            Action::Kernel(kernel) => kernel.scratch(),
            Action::Routine(_) => 0,
        }
    }
}
