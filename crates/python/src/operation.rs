//! One call from Python: its arguments, which share a device, and the choice between a kernel and a reference.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use fusewire_core::cudarc::driver::{CudaContext, CudaStream, result, sys};
use fusewire_core::{Error, Rule, driver_version, open_gpu, with_dependent_launches};
use pyo3::intern;
use pyo3::prelude::*;

use crate::argument::{Argument, Scalar};
use crate::error::Result;
use crate::torch::{self, Device, Object};

/// Where an operation runs.
pub enum Place<'a> {
    Gpu(&'a Arc<CudaStream>),
    Cpu,
}

/// An operation on the device of its first tensor.
pub struct Operation<'a, 'py> {
    first: (&'static str, &'a Object<'py>),
    device: Device,
}

impl<'a, 'py> Operation<'a, 'py> {
    pub fn on(name: &'static str, first: &'a Object<'py>) -> Result<Self> {
        Ok(Self { first: (name, first), device: Device::of(name, first)? })
    }

    pub fn is_on_gpu(&self) -> bool {
        self.device != Device::Cpu
    }

    /// A matrix to read. It is copied only if no row stride can describe it, like an expanded gradient.
    pub fn input(&self, name: &'static str, tensor: &Object<'_>) -> Result<Argument> {
        self.input_if(name, tensor, |_| true)
    }

    /// Indices, scales or the like, which may have no gaps at all.
    pub fn dense_input(&self, name: &'static str, tensor: &Object<'_>) -> Result<Argument> {
        self.input_if(name, tensor, Argument::is_dense)
    }

    pub fn optional_input(
        &self,
        name: &'static str,
        tensor: &Option<Object<'_>>,
    ) -> Result<Option<Argument>> {
        tensor.as_ref().map(|tensor| self.dense_input(name, tensor)).transpose()
    }

    /// A tensor that Python has just allocated.
    pub fn output(&self, name: &'static str, tensor: &Object<'_>) -> Result<Argument> {
        let strided = || Error::invalid(name, Rule::Shape, "must be contiguous".into());
        self.admit(name, Argument::new(name, tensor)?.ok_or_else(strided)?)
    }

    pub fn optional_output(
        &self,
        name: &'static str,
        tensor: &Option<Object<'_>>,
    ) -> Result<Option<Argument>> {
        tensor.as_ref().map(|tensor| self.output(name, tensor)).transpose()
    }

    /// Elements for this call alone. They are not initialised.
    pub fn scratch<T: Scalar>(&self, len: usize) -> Result<Argument> {
        self.output("workspace", &torch::new_vector(self.first.1, T::ELEMENT, len)?)
    }

    /// Runs `work` without the GIL, since it may compile. On a GPU it is given PyTorch's current stream.
    pub fn run(&self, work: impl FnOnce(Place<'_>) -> fusewire_core::Result<()> + Send) -> Result<()> {
        let py = self.first.1.py();
        let Device::Cuda(ordinal) = self.device else { return Ok(py.detach(|| work(Place::Cpu))?) };
        let handle = torch::current_stream(py, ordinal)?;
        Ok(py.detach(|| {
            let context = primary_context(ordinal)?;
            let _guard = ContextGuard::new()?;
            // SAFETY: the stream is the current one of this GPU, whose primary context PyTorch uses. PyTorch orders it
            // against its other streams, and never destroys one of its own.
            unsafe {
                let stream = context.wrap_borrowed_stream(handle as sys::CUstream);
                with_dependent_launches(|| work(Place::Gpu(&stream)))
            }
        })?)
    }

    fn input_if(
        &self,
        name: &'static str,
        tensor: &Object<'_>,
        will_do: fn(&Argument) -> bool,
    ) -> Result<Argument> {
        match Argument::new(name, tensor)?.filter(will_do) {
            Some(argument) => self.admit(name, argument),
            None => self.output(name, &tensor.call_method0(intern!(tensor.py(), "contiguous"))?),
        }
    }

    fn admit(&self, name: &'static str, argument: Argument) -> Result<Argument> {
        if argument.device() == self.device {
            return Ok(argument);
        }
        let problem = format!("is on {}, but {} is on {}", argument.device(), self.first.0, self.device);
        Err(Error::invalid(name, Rule::Memory, problem).into())
    }
}

fn primary_context(ordinal: usize) -> fusewire_core::Result<Arc<CudaContext>> {
    static CONTEXTS: Mutex<BTreeMap<usize, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());
    let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(context) = contexts.get(&ordinal) {
        return Ok(context.clone());
    }
    // A build of PyTorch for ROCm has "CUDA" tensors too, and the guard needs the driver.
    driver_version()?;
    let _guard = ContextGuard::new()?;
    let context = open_gpu(ordinal)?;
    // SAFETY: no buffer of this context is cudarc's, and PyTorch orders the streams.
    unsafe { context.disable_event_tracking() };
    Ok(contexts.entry(ordinal).or_insert(context).clone())
}

/// Gives this thread its context back. The crates make their stream's context current, and PyTorch would take that for
/// a change of its current device.
struct ContextGuard(sys::CUcontext);

impl ContextGuard {
    fn new() -> fusewire_core::Result<Self> {
        Ok(Self(result::ctx::get_current()?.unwrap_or(ptr::null_mut())))
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: the context was current a moment ago, or is null. A failure would fail PyTorch's next call too.
        let _ = unsafe { result::ctx::set_current(self.0) };
    }
}
