//! Separate tensors, prepared once for operations that take them all in one launch.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaSlice, CudaStream};

use crate::argument::{Argument, Input};
use crate::jit::Arch;
use crate::kernel::{Call, Matrix, Table, TensorMap};
use crate::{DType, MAX_EXTENT, Result, ensure};

/// Any number of separate tensors, with their addresses, sizes and TMA descriptors in tables on the device.
///
/// `T` is [`Tensor`](crate::Tensor) for inputs, [`TensorMut`](crate::TensorMut) for outputs, a
/// [`Quantized`](crate::Quantized) of either, or [`StoredWeights`](crate::StoredWeights). Making a list allocates and
/// uploads; using it does neither, so make it once and keep it.
#[derive(Debug)]
pub struct List<T> {
    items: Vec<T>,
    tables: Tables,
}

#[derive(Debug)]
struct Tables {
    /// The records as plain words, which keeps a list covariant in its tensors' lifetime.
    host: Vec<u64>,
    records: CudaSlice<u8>,
    maps: CudaSlice<u8>,
    /// Whether some tracked item has another home than the tables.
    has_other_homes: bool,
}

impl Tables {
    /// Whether a call must bind every item. If not, the order that binding the tables gives is enough.
    fn items_need_binding(&self) -> bool {
        self.has_other_homes || self.records.context().is_managing_stream_synchronization()
    }
}

impl<T: Argument> List<T> {
    /// Borrows `items` and uploads their tables.
    pub fn new(stream: &Arc<CudaStream>, items: impl IntoIterator<Item = T>) -> Result<Self> {
        let mut items: Vec<T> = items.into_iter().collect();
        ensure!(
            items.len() < MAX_EXTENT,
            Limit,
            "items",
            "are {}, but the limit is {MAX_EXTENT}",
            items.len()
        );
        let mut call = Call::new(stream)?;
        let host: Vec<T::Record> =
            items.iter_mut().map(|item| item.bind(&mut call, "items")).collect::<Result<_>>()?;
        let (has_tma, has_other_homes) = (call.device().arch == Arch::HOPPER, call.uses.has_other_homes());
        drop(call);

        let describe = |(matrix, dtype): (Matrix, DType)| match TensorMap::can_describe(&matrix) {
            true => TensorMap::new(&matrix, dtype),
            false => Ok(TensorMap::zeroed()),
        };
        let matrices =
            items.iter().zip(&host).filter(|_| has_tma).flat_map(|(item, record)| item.matrices(record));
        let maps: Vec<TensorMap> = matrices.map(describe).collect::<Result<_>>()?;
        let tables = Tables {
            records: upload(stream, &host)?,
            maps: upload(stream, &maps)?,
            host: bytemuck::cast_slice(&host).to_vec(),
            has_other_homes,
        };
        Ok(Self { items, tables })
    }

    /// The tensors, in order.
    pub fn items(&self) -> &[T] {
        &self.items
    }

    /// Ends the list and returns its tensors.
    pub fn into_items(self) -> Vec<T> {
        self.items
    }
}

fn upload<R: Pod>(stream: &Arc<CudaStream>, records: &[R]) -> Result<CudaSlice<u8>> {
    let bytes: &[u8] = bytemuck::cast_slice(records);
    Ok(if bytes.is_empty() { stream.null()? } else { stream.clone_htod(bytes)? })
}

impl<'a> Call<'a> {
    /// Binds a list of inputs.
    pub fn read_list<T: Input>(
        &mut self,
        argument: &'static str,
        list: &'a List<T>,
    ) -> Result<Table<'a, T::Record>> {
        if list.tables.items_need_binding() {
            list.items.iter().try_for_each(|item| item.read(self, argument).map(drop))?;
        }
        self.table(argument, &list.tables)
    }

    /// Binds a list of outputs.
    pub fn write_list<T: Argument>(
        &mut self,
        argument: &'static str,
        list: &'a mut List<T>,
    ) -> Result<Table<'a, T::Record>> {
        if list.tables.items_need_binding() {
            list.items.iter_mut().try_for_each(|item| item.bind(self, argument).map(drop))?;
        }
        self.table(argument, &list.tables)
    }

    fn table<R: Pod>(&mut self, argument: &'static str, tables: &'a Tables) -> Result<Table<'a, R>> {
        Ok(Table {
            address: self.read_buffer(argument, (&tables.records).into(), 0)?,
            maps: self.read_buffer(argument, (&tables.maps).into(), 0)?,
            records: bytemuck::cast_slice(&tables.host),
        })
    }
}
