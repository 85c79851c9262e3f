//! Cutting buffers into tensors, in two steps: places, which are only offsets, and then views of them.

use std::ops::Range;

use fusewire_core::{Result, Shape, Tensor, TensorMut, ensure};

const ALIGNMENT: usize = 256;

/// The buffers that the caller gives a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    Saved,
    Workspace,
}

/// Where a dense tensor lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub home: Home,
    offset: usize,
    shape: Shape,
}

impl Place {
    /// A size that overflows saturates, so that no buffer is long enough for it.
    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.shape.rows.saturating_mul(self.shape.row_bytes()))
    }
}

/// Gives out the places of one buffer in order. Copies of an arena overlay what each takes from then on, which suits
/// tensors that are never live together; the buffer must reach the furthest [`end`](Self::end).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arena {
    home: Home,
    end: usize,
}

impl Arena {
    pub fn new(home: Home) -> Self {
        Self { home, end: 0 }
    }

    pub fn take(&mut self, shape: Shape) -> Place {
        let place = Place { home: self.home, offset: self.end, shape };
        self.end = place.bytes().end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        place
    }

    pub fn end(&self) -> usize {
        self.end
    }
}

/// The addresses of the buffers, once a call has bound them.
pub(crate) struct Bound {
    saved: u64,
    workspace: u64,
}

impl Bound {
    /// A start is not rounded up, so that the bytes mean the same wherever they are moved.
    pub fn new(saved: u64, workspace: u64) -> Result<Self> {
        for (argument, start) in [("saved", saved), ("workspace", workspace)] {
            ensure!(
                start.is_multiple_of(16),
                Memory,
                argument,
                "starts at {start:#x}, but needs a multiple of 16"
            );
        }
        Ok(Self { saved, workspace })
    }

    /// # Safety
    /// The place's buffer must hold it and stay bound for `'a`, and no output may overlap it meanwhile.
    pub unsafe fn read<'a>(&self, place: Place) -> Result<Tensor<'a>> {
        // SAFETY: the caller's promise.
        unsafe { Tensor::from_raw(self.address(place), place.shape, place.shape.cols) }
    }

    /// # Safety
    /// The place's buffer must hold it and stay bound for writing for `'a`, and no other view may overlap it meanwhile.
    pub unsafe fn write<'a>(&self, place: Place) -> Result<TensorMut<'a>> {
        // SAFETY: the caller's promise.
        unsafe { TensorMut::from_raw(self.address(place), place.shape, place.shape.cols) }
    }

    fn address(&self, place: Place) -> u64 {
        let start = match place.home {
            Home::Saved => self.saved,
            Home::Workspace => self.workspace,
        };
        start + place.offset as u64
    }
}
