//! Running one test on Fusewire's kernels and, with the feature, on CUTLASS.

use std::sync::Arc;

use fusewire_grouped_gemm::cudarc::driver::CudaStream;
use fusewire_grouped_gemm::*;
use fusewire_testkit::Guarded;

/// Whose kernels compute a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Fusewire,
    #[cfg(feature = "cutlass")]
    Cutlass,
}

/// Makes the tests `name::fusewire` and `name::cutlass` of each function that takes a [`Library`].
macro_rules! on_every_library {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            #[ignore = "needs a GPU"]
            fn fusewire() {
                super::$name($crate::library::Library::Fusewire);
            }

            #[test]
            #[cfg(feature = "cutlass")]
            #[ignore = "needs a GPU"]
            fn cutlass() {
                super::$name($crate::library::Library::Cutlass);
            }
        }
    )*};
}
pub(crate) use on_every_library;

/// What a library needs besides the operands. For CUTLASS that is exactly the bytes that it asks for: poisoned,
/// guarded and at an odd address.
pub struct Workspace(Option<Guarded>);

impl Library {
    #[cfg_attr(not(feature = "cutlass"), expect(unused_variables, reason = "only CUTLASS has a workspace"))]
    pub fn workspace(self, stream: &Arc<CudaStream>, groups: usize) -> Workspace {
        Workspace(match self {
            Self::Fusewire => None,
            #[cfg(feature = "cutlass")]
            Self::Cutlass => {
                let len = cutlass_workspace_len(&Device::of(stream.context()).unwrap(), groups).unwrap();
                Some(Guarded::poisoned(
                    stream,
                    Shape::new(DType::E4M3, 1, len),
                    fusewire_testkit::Placement::Shifted,
                ))
            }
        })
    }
}

impl Workspace {
    /// Gives `gemm` to this workspace's library.
    pub fn select<'a, 'list>(&'a mut self, gemm: GroupedGemm<'a, 'list>) -> GroupedGemm<'a, 'list> {
        #[cfg(feature = "cutlass")]
        if let Some(bytes) = &self.0 {
            use cudarc::driver::{DevicePtr, DeviceSlice};
            let (address, len) = (bytes.device_ptr(bytes.stream()).0, bytes.view().shape().cols);
            // SAFETY: the result borrows the bytes, and a test keeps them on the stream that frees them.
            return gemm.cutlass(unsafe { BufferMut::from_raw(address, len) });
        }
        gemm
    }

    pub fn check_guards(&self) {
        self.0.iter().for_each(|bytes| drop(bytes.download()));
    }
}
