//! One call of an operation: its stream, the buffers that it has bound, and its launches.

use std::cell::Cell;
use std::ptr;

use cudarc::driver::{CudaStream, sys};

use super::scope::with_flag;
use super::{Device, Function, GroupsRecord, Kernel, Matrix, dependent};
use crate::uses::Uses;
use crate::{Buffer, BufferMut, Groups, MAX_EXTENT, Result, Shape, Tensor, TensorMut, ensure};

thread_local! {
    static WARMING_UP: Cell<bool> = const { Cell::new(false) };
}

/// Runs `calls` with launches switched off on this thread. Every operation in it checks its arguments, compiles
/// its kernels and loads them, and then touches no buffer. The same calls are warm afterwards, for any row
/// counts and routing that lead to the same configs.
pub fn warm_up<T>(calls: impl FnOnce() -> T) -> T {
    with_flag(&WARMING_UP, calls)
}

/// The launches of one operation. Binding a buffer orders the stream after its earlier users, where cudarc
/// tracks them, and dropping the call records this use.
pub struct Call<'a> {
    pub(crate) uses: Uses<'a>,
    device: Device,
    context_id: u64,
}

impl<'a> Call<'a> {
    /// Makes the stream's context current on this thread.
    pub fn new(stream: &'a CudaStream) -> Result<Self> {
        let context = stream.context();
        context.bind_to_thread()?;
        let mut context_id = 0;
        // SAFETY: the stream keeps its context alive.
        unsafe { sys::cuCtxGetId(context.cu_ctx(), &mut context_id) }.result()?;
        Ok(Self { uses: Uses::on(stream), device: Device::of(context)?, context_id })
    }

    /// The GPU that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether [`warm_up`] has switched launches off, for an operation that launches by other means.
    pub fn is_warming_up(&self) -> bool {
        WARMING_UP.get()
    }

    /// Whether its launches may overlap the end of the kernel before them.
    pub fn launches_are_dependent(&self) -> bool {
        self.device.dependent_launch && dependent::is_safe_on(self.uses.stream())
    }

    /// Binds an input.
    pub fn read(&mut self, argument: &'static str, tensor: Tensor<'a>) -> Result<Matrix> {
        matrix(argument, tensor.memory.acquire(argument, &mut self.uses)?, tensor.shape, tensor.pitch)
    }

    /// Binds an output.
    pub fn write(&mut self, argument: &'static str, tensor: TensorMut<'a>) -> Result<Matrix> {
        matrix(argument, tensor.memory.acquire(argument, &mut self.uses)?, tensor.shape, tensor.pitch)
    }

    /// Binds an input of at least `len` elements, and returns its address.
    pub fn read_buffer<T>(
        &mut self,
        argument: &'static str,
        buffer: Buffer<'a, T>,
        len: usize,
    ) -> Result<u64> {
        ensure!(buffer.len >= len, Shape, argument, "has {} elements, but needs {len}", buffer.len);
        aligned(argument, buffer.memory.acquire(argument, &mut self.uses)?, align_of::<T>())
    }

    /// Binds an output of at least `len` elements, and returns its address.
    pub fn write_buffer<T>(
        &mut self,
        argument: &'static str,
        buffer: BufferMut<'a, T>,
        len: usize,
    ) -> Result<u64> {
        ensure!(buffer.len >= len, Shape, argument, "has {} elements, but needs {len}", buffer.len);
        aligned(argument, buffer.memory.acquire(argument, &mut self.uses)?, align_of::<T>())
    }

    /// Binds `groups` as they split a buffer of `rows`.
    pub fn groups(&mut self, groups: &'a Groups, rows: usize) -> Result<GroupsRecord> {
        Ok(GroupsRecord {
            offsets: self.read_buffer("groups", groups.offsets().into(), 1)?,
            fault: self.read_buffer("groups", (&*groups.fault).into(), 1)?,
            count: groups.count() as u32,
            rows: rows as u32,
        })
    }

    /// Binds `groups` for a kernel that writes their offsets.
    pub fn write_groups(&mut self, groups: &'a mut Groups) -> Result<GroupsRecord> {
        let (count, (offsets, fault)) = (groups.count() as u32, groups.offsets_and_fault());
        let offsets = self.write_buffer("groups", offsets, 1)?;
        Ok(GroupsRecord { offsets, fault: self.read_buffer("groups", fault.into(), 1)?, count, rows: 0 })
    }

    /// Finds or compiles `kernel`. An operation loads all its kernels before it launches the first, so that a
    /// failure leaves its outputs alone.
    pub fn load<K: Kernel>(&self, kernel: K) -> Result<Function<K>> {
        K::program().function(kernel, self.context_id, &self.device)
    }

    /// Enqueues `blocks` blocks, if there are any.
    ///
    /// # Safety
    /// `function` must come from this call. With these `params` the kernel must stay inside the buffers that
    /// the call has bound, and it must run `await_earlier_kernels` before it touches them.
    pub unsafe fn launch<K: Kernel>(
        &self,
        function: Function<K>,
        blocks: u64,
        params: &K::Params,
    ) -> Result<()> {
        use sys::CUlaunchAttributeID::{
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        };

        ensure!(
            blocks <= MAX_EXTENT as u64,
            Limit,
            "input",
            "needs {blocks} blocks, but a grid has {MAX_EXTENT}"
        );
        if blocks == 0 || WARMING_UP.get() {
            return Ok(());
        }
        // SAFETY: both are C structs for which all zeros is a valid value.
        let (mut attributes, mut config): ([sys::CUlaunchAttribute; 2], sys::CUlaunchConfig) =
            unsafe { std::mem::zeroed() };
        if self.launches_are_dependent() {
            attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[0].value.programmaticStreamSerializationAllowed = 1;
            config.numAttrs += 1;
        }
        if function.block.cluster > 1 {
            let attribute = &mut attributes[config.numAttrs as usize];
            attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attribute.value.clusterDim.x = function.block.cluster;
            (attribute.value.clusterDim.y, attribute.value.clusterDim.z) = (1, 1);
            config.numAttrs += 1;
        }
        (config.gridDimX, config.gridDimY, config.gridDimZ) = (blocks as u32, 1, 1);
        (config.blockDimX, config.blockDimY, config.blockDimZ) = (function.block.threads, 1, 1);
        config.sharedMemBytes = function.block.shared_bytes;
        config.hStream = self.uses.stream().cu_stream();
        config.attrs = attributes.as_mut_ptr();
        let mut arguments = [ptr::from_ref(params).cast_mut().cast()];
        // SAFETY: the kernel asserts the size of its one parameter, which the driver copies before it returns.
        // The caller vouches for the rest.
        unsafe { sys::cuLaunchKernelEx(&config, function.handle, arguments.as_mut_ptr(), ptr::null_mut()) }
            .result()?;
        Ok(())
    }
}

fn matrix(argument: &'static str, address: u64, shape: Shape, pitch: usize) -> Result<Matrix> {
    let address = aligned(argument, address, shape.dtype.bytes(1))?;
    Ok(Matrix { address, pitch: pitch as u64, rows: shape.rows as u32, cols: shape.cols as u32 })
}

fn aligned(argument: &'static str, address: u64, alignment: usize) -> Result<u64> {
    ensure!(
        address.is_multiple_of(alignment as u64),
        Memory,
        argument,
        "starts at {address:#x}, but its elements need a multiple of {alignment}"
    );
    Ok(address)
}
