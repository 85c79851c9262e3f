//! The outputs of other libraries, as the scripts in `crates/bench/peers` wrote them.

use std::borrow::Cow;
use std::path::Path;

use fusewire_core::{DType, HostTensor, Shape};
use safetensors::{Dtype, SafeTensors};

/// A file of named tensors.
#[derive(Debug)]
pub struct Fixture(Cow<'static, [u8]>);

impl Fixture {
    /// Transformer Engine's: the committed file, or the one that `FUSEWIRE_GOLDEN` names.
    pub fn load() -> Self {
        Self(match std::env::var_os("FUSEWIRE_GOLDEN") {
            Some(path) => std::fs::read(&path)
                .unwrap_or_else(|error| panic!("FUSEWIRE_GOLDEN={path:?}: {error}"))
                .into(),
            None => include_bytes!("../fixtures/transformer-engine.safetensors")[..].into(),
        })
    }

    /// An expert layer under PyTorch's autograd.
    pub fn autograd() -> Self {
        Self(include_bytes!("../fixtures/pytorch-autograd.safetensors")[..].into())
    }

    /// A small gpt-oss layer in MXFP4 and what transformers makes of it, from `crates/bench/peers/gpt_oss.py`.
    pub fn gpt_oss() -> Self {
        Self(include_bytes!("../fixtures/gpt-oss.safetensors")[..].into())
    }

    /// transformers' routers.
    pub fn routers() -> Self {
        Self(include_bytes!("../fixtures/transformers-routers.safetensors")[..].into())
    }

    /// Experts of every kind under PyTorch's autograd.
    pub fn autograd_forms() -> Self {
        Self(include_bytes!("../fixtures/pytorch-autograd-forms.safetensors")[..].into())
    }

    /// Any safetensors file.
    pub fn open(path: &Path) -> std::io::Result<Self> {
        Ok(Self(std::fs::read(path)?.into()))
    }

    /// Whether it has a tensor of that name.
    pub fn has(&self, name: &str) -> bool {
        SafeTensors::deserialize(&self.0).unwrap().tensor(name).is_ok()
    }

    /// A tensor by name. A vector is one row, and plain bytes are E2M1 pairs.
    pub fn tensor(&self, name: &str) -> HostTensor {
        let file = SafeTensors::deserialize(&self.0).unwrap();
        let view = file.tensor(name).unwrap_or_else(|error| panic!("{name}: {error}"));
        let (&cols, outer) = view.shape().split_last().unwrap();
        let (dtype, cols) = match view.dtype() {
            Dtype::F32 => (DType::F32, cols),
            Dtype::BF16 => (DType::BF16, cols),
            Dtype::F8_E4M3 => (DType::E4M3, cols),
            Dtype::F8_E5M2 => (DType::E5M2, cols),
            Dtype::U8 => (DType::E2M1, 2 * cols),
            other => panic!("{name} is {other:?}"),
        };
        HostTensor::from_bytes(Shape::new(dtype, outer.iter().product(), cols), view.data().to_vec()).unwrap()
    }

    /// The scale of its per-tensor casts.
    pub fn scale(&self) -> f32 {
        self.fact("scale").parse().unwrap()
    }

    /// The signs of its Hadamard transforms.
    pub fn signs(&self) -> u16 {
        u16::from_str_radix(self.fact("sign_mask").trim_start_matches("0x"), 16).unwrap()
    }

    /// An entry of its metadata.
    pub fn fact(&self, name: &str) -> String {
        let (_, header) = SafeTensors::read_metadata(&self.0).unwrap();
        header.metadata().as_ref().unwrap()[name].clone()
    }
}
