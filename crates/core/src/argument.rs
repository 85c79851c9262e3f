//! The descriptors that a [`List`](crate::List) can hold.

use bytemuck::Pod;

use crate::kernel::{Call, Matrix, QuantizedRecord, StoredRecord};
use crate::shape::Sealed;
use crate::{DType, Direction, Quantized, Result, StoredWeights, Tensor, TensorMut, ViewMut};

/// A tensor, a quantized tensor or stored weights, as an input or as an output.
pub trait Argument: Sealed {
    /// What a kernel sees of it.
    type Record: Pod;

    /// Binds it to `call`, for writing if it is an output.
    fn bind<'a>(&'a mut self, call: &mut Call<'a>, argument: &'static str) -> Result<Self::Record>;

    /// The data matrices in its record. Every record of a type has the same number.
    fn matrices(&self, record: &Self::Record) -> Vec<(Matrix, DType)>;
}

/// An [`Argument`] that is only read.
pub trait Input: Argument {
    /// Binds it to `call`.
    fn read<'a>(&'a self, call: &mut Call<'a>, argument: &'static str) -> Result<Self::Record>;
}

impl Input for Tensor<'_> {
    fn read<'a>(&'a self, call: &mut Call<'a>, argument: &'static str) -> Result<Matrix> {
        call.read(argument, *self)
    }
}

impl Argument for Tensor<'_> {
    type Record = Matrix;

    fn bind<'a>(&'a mut self, call: &mut Call<'a>, argument: &'static str) -> Result<Matrix> {
        self.read(call, argument)
    }

    fn matrices(&self, record: &Matrix) -> Vec<(Matrix, DType)> {
        vec![(*record, self.shape.dtype)]
    }
}

impl Argument for TensorMut<'_> {
    type Record = Matrix;

    fn bind<'a>(&'a mut self, call: &mut Call<'a>, argument: &'static str) -> Result<Matrix> {
        call.write(argument, self.view_mut())
    }

    fn matrices(&self, record: &Matrix) -> Vec<(Matrix, DType)> {
        vec![(*record, self.shape.dtype)]
    }
}

impl Input for Quantized<Tensor<'_>> {
    fn read<'a>(&'a self, call: &mut Call<'a>, argument: &'static str) -> Result<QuantizedRecord> {
        let mut record = QuantizedRecord::default();
        for &direction in Direction::BOTH.iter().filter(|&&direction| self.part(direction).is_some()) {
            record.sides[direction as usize] = call.read_side(argument, self, direction)?;
        }
        Ok(record)
    }
}

impl Argument for Quantized<Tensor<'_>> {
    type Record = QuantizedRecord;

    fn bind<'a>(&'a mut self, call: &mut Call<'a>, argument: &'static str) -> Result<QuantizedRecord> {
        self.read(call, argument)
    }

    fn matrices(&self, record: &QuantizedRecord) -> Vec<(Matrix, DType)> {
        record.sides.map(|side| (side.data, self.layout().shape().dtype)).into()
    }
}

impl Argument for Quantized<TensorMut<'_>> {
    type Record = QuantizedRecord;

    fn bind<'a>(&'a mut self, call: &mut Call<'a>, argument: &'static str) -> Result<QuantizedRecord> {
        call.write_quantized(argument, self.view_mut())
    }

    /// No kernel writes these through TMA.
    fn matrices(&self, _: &QuantizedRecord) -> Vec<(Matrix, DType)> {
        Vec::new()
    }
}

impl Input for StoredWeights<Tensor<'_>> {
    fn read<'a>(&'a self, call: &mut Call<'a>, argument: &'static str) -> Result<StoredRecord> {
        call.read_stored(argument, self, 1)
    }
}

impl Argument for StoredWeights<Tensor<'_>> {
    type Record = StoredRecord;

    fn bind<'a>(&'a mut self, call: &mut Call<'a>, argument: &'static str) -> Result<StoredRecord> {
        self.read(call, argument)
    }

    fn matrices(&self, record: &StoredRecord) -> Vec<(Matrix, DType)> {
        vec![(record.codes, self.shape().dtype)]
    }
}
