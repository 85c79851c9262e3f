//! Borrowed device memory: a cudarc slice or view, or a raw address from another framework.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, marker::PhantomData};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use crate::Result;
use crate::uses::Uses;

/// [`DevicePtr`] without the element type.
pub(crate) trait Readable: Send + Sync {
    fn home(&self) -> &Arc<CudaStream>;
    fn read<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

/// [`DevicePtrMut`] without the element type.
pub(crate) trait Writable: Readable {
    fn write<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>);
}

/// Pins down which `DevicePtr<T>` of `B` is meant, so that `T` can be erased.
#[repr(transparent)]
struct Of<T, B>(PhantomData<fn() -> T>, B);

impl<T, B: DevicePtr<T> + Send + Sync> Readable for Of<T, B> {
    fn home(&self) -> &Arc<CudaStream> {
        self.1.stream()
    }

    fn read<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.1.device_ptr(stream)
    }
}

impl<T, B: DevicePtr<T> + DevicePtrMut<T> + Send + Sync> Writable for Of<T, B> {
    fn write<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        self.1.device_ptr_mut(stream)
    }
}

/// Where the bytes of a descriptor live. `R` is a shared or an exclusive borrow of their owner.
#[derive(Clone, Copy)]
pub(crate) enum Memory<R> {
    Borrowed(R),
    Raw(u64),
}

pub(crate) type Shared<'a> = Memory<&'a (dyn Readable + 'a)>;
pub(crate) type Exclusive<'a> = Memory<Unique<'a>>;

/// `&'a mut dyn Writable`, but covariant, so that outputs with different lifetimes can meet in one call. That is
/// sound because `Writable` has no way to store anything in the owner.
pub(crate) struct Unique<'a>(NonNull<dyn Writable + 'a>, PhantomData<&'a mut ()>);

// SAFETY: it stands for an exclusive reference to something that is `Send`.
unsafe impl Send for Unique<'_> {}
// SAFETY: shared access gives only a shared reference to something that is `Sync`.
unsafe impl Sync for Unique<'_> {}

impl<'a> Shared<'a> {
    pub(crate) fn acquire(self, argument: &'static str, uses: &mut Uses<'a>) -> Result<u64> {
        match self {
            Self::Raw(address) => Ok(address),
            Self::Borrowed(owner) => {
                uses.add_home(argument, owner.home())?;
                Ok(uses.hold(owner.read(uses.stream())))
            }
        }
    }
}

impl<'a> Exclusive<'a> {
    pub(crate) fn acquire(self, argument: &'static str, uses: &mut Uses<'a>) -> Result<u64> {
        match self {
            Self::Raw(address) => Ok(address),
            Self::Borrowed(Unique(mut owner, _)) => {
                // SAFETY: this consumes the exclusive borrow that the pointer stands for.
                let owner = unsafe { owner.as_mut() };
                uses.add_home(argument, owner.home())?;
                Ok(uses.hold(owner.write(uses.stream())))
            }
        }
    }

    pub(crate) fn shared(&self) -> Shared<'_> {
        match self {
            Self::Raw(address) => Memory::Raw(*address),
            // SAFETY: the result borrows `self`, so nothing writes through the pointer meanwhile.
            Self::Borrowed(Unique(owner, _)) => Memory::Borrowed(unsafe { owner.as_ref() }),
        }
    }

    pub(crate) fn reborrow(&mut self) -> Exclusive<'_> {
        match self {
            Self::Raw(address) => Memory::Raw(*address),
            Self::Borrowed(Unique(owner, _)) => Memory::Borrowed(Unique(*owner, PhantomData)),
        }
    }
}

impl<R> fmt::Debug for Memory<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raw(address) => write!(f, "{address:#x}"),
            Self::Borrowed(_) => f.write_str("borrowed"),
        }
    }
}

/// Device memory that an operation reads as a flat run of `T`: scales, indices, a flag. A reference to a
/// cudarc slice or view converts into one.
///
/// So does any other [`DevicePtr`]. That trait is safe to implement, but its address and length are believed here, and
/// by [`Tensor`](crate::Tensor) and the mutable forms, as they are by cudarc's own copies. A type that reports memory
/// which it does not own makes kernels touch that memory.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a, T> {
    pub(crate) memory: Shared<'a>,
    pub(crate) len: usize,
    element: PhantomData<&'a [T]>,
}

/// Device memory that an operation writes as a flat run of `T`: amaxes, workspace. A mutable reference to a
/// cudarc slice or view converts into one.
#[derive(Debug)]
pub struct BufferMut<'a, T> {
    pub(crate) memory: Exclusive<'a>,
    pub(crate) len: usize,
    element: PhantomData<&'a mut [T]>,
}

impl<T> Buffer<'_, T> {
    /// Describes `len` elements that cudarc does not own.
    ///
    /// # Safety
    /// They must stay readable in the stream's context until the work that uses them has finished. The caller
    /// orders that work against other streams.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self { memory: Memory::Raw(address), len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl<T> BufferMut<'_, T> {
    /// Describes `len` elements that cudarc does not own.
    ///
    /// # Safety
    /// As for [`Buffer::from_raw`]. They must also be writable, and overlap no other argument of a call.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self { memory: Memory::Raw(address), len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Lends it as an input.
    pub fn view(&self) -> Buffer<'_, T> {
        Buffer { memory: self.memory.shared(), len: self.len, element: PhantomData }
    }

    /// Lends it as an output.
    pub fn view_mut(&mut self) -> BufferMut<'_, T> {
        BufferMut { memory: self.memory.reborrow(), len: self.len, element: PhantomData }
    }
}

impl<'a, T, B: DevicePtr<T> + Send + Sync> From<&'a B> for Buffer<'a, T> {
    fn from(owner: &'a B) -> Self {
        // SAFETY: `Of` is a transparent wrapper of `B`.
        let erased = unsafe { &*ptr::from_ref(owner).cast::<Of<T, B>>() };
        Self { memory: Memory::Borrowed(erased), len: owner.len(), element: PhantomData }
    }
}

impl<'a, T, B: DevicePtr<T> + DevicePtrMut<T> + Send + Sync> From<&'a mut B> for BufferMut<'a, T> {
    fn from(owner: &'a mut B) -> Self {
        let len = owner.len();
        let erased: NonNull<Of<T, B>> = NonNull::from(owner).cast();
        Self { memory: Memory::Borrowed(Unique(erased, PhantomData)), len, element: PhantomData }
    }
}
