//! A tensor of offsets as the groups of a kernel or of a reference.

use std::sync::Arc;

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::{Groups, Result, ensure};

use crate::argument::Argument;
use crate::error;
use crate::operation::Operation;
use crate::torch::Object;

/// The first row of each group, and the end of the last.
pub struct Offsets {
    offsets: Argument,
    /// Kernels need a flag to raise. To read it would synchronise, so nobody does.
    fault: Argument,
}

impl Offsets {
    pub fn new(operation: &Operation<'_, '_>, offsets: &Object<'_>) -> error::Result<Self> {
        let offsets = operation.dense_input("offsets", offsets)?;
        Self::check(&offsets)?;
        Ok(Self { offsets, fault: operation.scratch::<i32>(1)? })
    }

    fn check(offsets: &Argument) -> Result<()> {
        let is_vector = offsets.rows() == 1 && offsets.cols() > 0;
        ensure!(is_vector, Shape, "offsets", "is {offsets}, but G groups need a vector of G + 1");
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The groups must not outlive `self`.
    pub fn groups(&self, stream: &Arc<CudaStream>) -> Result<Groups> {
        let len = self.offsets.len();
        let (offsets, fault) = (self.offsets.address_of::<i32>(len)?, self.fault.address_of::<i32>(1)?);
        // SAFETY: both arguments have these elements, and every caller drops the groups when it has launched.
        unsafe { Groups::from_raw_parts(stream, offsets, len, fault) }
    }

    /// The rows of each group in a buffer of `rows`. The CPU can read offsets, so it refuses what a kernel would mend.
    pub fn sizes(&self, rows: usize) -> Result<Vec<usize>> {
        let offsets: Vec<i32> = self.offsets.to_vec()?;
        let are_valid = offsets[0] == 0 && offsets.is_sorted() && offsets[self.count()] as usize <= rows;
        ensure!(are_valid, Value, "offsets", "are {offsets:?}, but must rise from 0 to at most {rows}");
        Ok(offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect())
    }

    pub fn write_sizes(&mut self, sizes: &[usize]) -> Result<()> {
        let ends = sizes.iter().scan(0, |end, &size| {
            *end += size as i32;
            Some(*end)
        });
        self.offsets.write_slice(&Vec::from_iter([0].into_iter().chain(ends)))
    }
}
