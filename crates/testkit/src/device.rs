//! Streams, graphs and large tensors on the GPU.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use fusewire_core::cudarc::driver::{CudaContext, CudaGraph, CudaStream, DevicePtr, sys};
use fusewire_core::{DType, DeviceTensor, HostTensor, Result, Shape, Shaped, open_gpu};

use crate::normal;

/// A new stream on GPU 0, with cudarc's event tracking off. It panics if there is no GPU.
pub fn gpu() -> Arc<CudaStream> {
    static CONTEXT: LazyLock<Arc<CudaContext>> = LazyLock::new(|| {
        let context = open_gpu(0).unwrap_or_else(|error| panic!("{error}"));
        // SAFETY: whoever takes a stream from here keeps its buffers on that stream.
        unsafe { context.disable_event_tracking() };
        context
    });
    CONTEXT.new_stream().unwrap()
}

/// A new stream on GPU 0, with cudarc's event tracking on.
pub fn tracked_gpu() -> Arc<CudaStream> {
    // `new_stream` would synchronise the context, and so break a capture on another thread.
    open_gpu(0).unwrap().default_stream().fork().unwrap()
}

/// Captures what `calls` enqueues on `stream`.
pub fn capture(stream: &Arc<CudaStream>, calls: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let called = calls();
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
    called?;
    Ok(graph?.expect("a capture that succeeded has a graph"))
}

/// The launches that were captured.
pub fn kernels_in(graph: &CudaGraph) -> Result<usize> {
    let mut count = 0;
    // SAFETY: with no array, it writes only the count.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), ptr::null_mut(), &mut count) }.result()?;
    if count == 0 {
        return Ok(0);
    }
    let mut nodes = vec![ptr::null_mut(); count];
    // SAFETY: the array has that count.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), nodes.as_mut_ptr(), &mut count) }.result()?;
    nodes.into_iter().try_fold(0, |kernels, node| {
        let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the graph keeps its nodes alive.
        unsafe { sys::cuGraphNodeGetType(node, &mut kind) }.result()?;
        Ok(kernels + usize::from(kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL))
    })
}

/// The bytes that this process holds in the GPU's pool, which cudarc allocates from, once `stream` is idle.
pub fn allocated_bytes(stream: &CudaStream) -> Result<usize> {
    use sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT as USED;
    stream.synchronize()?;
    let (mut pool, mut bytes): (sys::CUmemoryPool, u64) = (ptr::null_mut(), 0);
    // SAFETY: both write one value of the type that is given.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result()?;
        sys::cuMemPoolGetAttribute(pool, USED, ptr::from_mut(&mut bytes).cast()).result()?;
    }
    Ok(bytes as usize)
}

/// Standard normal BF16 values.
pub fn device_normal(stream: &Arc<CudaStream>, rows: usize, cols: usize) -> Result<DeviceTensor> {
    device_normal_of(stream, Shape::new(DType::BF16, rows, cols), 1.0)
}

/// Normal values, quickly at any size: one pool of a prime length, repeated from a new place each time.
pub fn device_normal_of(stream: &Arc<CudaStream>, shape: Shape, deviation: f32) -> Result<DeviceTensor> {
    const POOL: usize = 4_194_301;
    static VALUES: LazyLock<HostTensor> = LazyLock::new(|| normal(Shape::new(DType::BF16, 1, POOL), 0));

    let converted =
        || HostTensor::from_fn(Shape::new(shape.dtype, 1, POOL), |_, i| deviation * VALUES.get(0, i));
    let own = ((shape.dtype, deviation) != (DType::BF16, 1.0)).then(converted);
    device_repeating(stream, shape, own.as_ref().unwrap_or(&VALUES))
}

/// The bytes of `pool`, which is one row, over and over from a new element each time.
pub fn device_repeating(stream: &Arc<CudaStream>, shape: Shape, pool: &HostTensor) -> Result<DeviceTensor> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);

    let Shape { dtype, cols, .. } = pool.shape();
    let start = dtype.bytes(CALLS.fetch_add(1, Ordering::Relaxed) * 1_000_003 % cols);
    let (before, after) = pool.bytes().split_at(start);
    let mut tensor = DeviceTensor::zeros(stream, shape)?;
    let (mut bytes, mut filled) = (tensor.bytes_mut(), 0);
    for piece in [after, before] {
        let len = piece.len().min(bytes.len() - filled);
        stream.memcpy_htod(&piece[..len], &mut bytes.slice_mut(filled..filled + len))?;
        filled += len;
    }
    while filled < bytes.len() {
        let (done, mut rest) = bytes.split_at_mut(filled);
        let len = filled.min(rest.len());
        stream.memcpy_dtod(&done.slice(..len), &mut rest.slice_mut(..len))?;
        filled += len;
    }
    Ok(tensor)
}

/// Copies a rectangle of a tensor to the host. It starts at a whole byte.
pub fn download_block(
    stream: &Arc<CudaStream>,
    tensor: &DeviceTensor,
    rows: Range<usize>,
    cols: Range<usize>,
) -> Result<HostTensor> {
    let whole = tensor.shape();
    assert!(rows.end <= whole.rows && cols.end <= whole.cols, "{rows:?} x {cols:?} is outside {whole}");
    let mut block = HostTensor::zeros(Shape::new(whole.dtype, rows.len(), cols.len()));
    let (address, _guard) = tensor.bytes().device_ptr(stream);
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: ptr::null(),
        srcDevice: address + (rows.start * whole.row_bytes() + whole.dtype.bytes(cols.start)) as u64,
        srcArray: ptr::null_mut(),
        srcPitch: whole.row_bytes(),
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        dstHost: block.row_bytes_mut(0..rows.len()).as_mut_ptr().cast(),
        dstDevice: 0,
        dstArray: ptr::null_mut(),
        dstPitch: block.shape().row_bytes(),
        WidthInBytes: block.shape().row_bytes(),
        Height: rows.len(),
    };
    if !block.bytes().is_empty() {
        stream.context().bind_to_thread()?;
        // SAFETY: the rectangle is inside the tensor, and the block has its size and outlives the copy.
        unsafe { sys::cuMemcpy2DAsync_v2(&copy, stream.cu_stream()) }.result()?;
        stream.synchronize()?;
    }
    Ok(block)
}
