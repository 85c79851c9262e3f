//! A grouped GEMM as a candle operation. Candle's buffers and stream are cudarc's, so Fusewire takes them as they are.

use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, DType, Device, Error, Layout, Result, Shape, Tensor, bail,
};
use fusewire_grouped_gemm as fusewire;
use fusewire_grouped_gemm::cudarc::driver::CudaView;
use fusewire_grouped_gemm::half::bf16;

/// `x` is `[rows, K]` and the weights are `[experts * N, K]`. Rows may be strided, as after a `narrow`.
struct Experts(fusewire::Groups);

fn elements<'a>(storage: &'a CudaStorage, layout: &Layout) -> Result<CudaView<'a, bf16>> {
    Ok(storage.as_cuda_slice::<bf16>()?.slice(layout.start_offset()..))
}

fn matrix<'a>(elements: &'a CudaView<'_, bf16>, layout: &Layout) -> Result<fusewire::Tensor<'a>> {
    let (&[rows, cols], &[stride, 1]) = (layout.dims(), layout.stride()) else {
        bail!("{layout:?} is no row-major matrix")
    };
    fusewire::Tensor::strided(elements, rows, cols, stride).map_err(Error::wrap)
}

impl CustomOp2 for Experts {
    fn name(&self) -> &'static str {
        "experts"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("the experts run on a GPU")
    }

    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        x_at: &Layout,
        w: &CudaStorage,
        w_at: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let (device, x, w) = (&x.device, elements(x, x_at)?, elements(w, w_at)?);
        let product = fusewire::GroupedGemm::forward(matrix(&x, x_at)?, matrix(&w, w_at)?).groups(&self.0);
        let (rows, cols) = (x_at.dims()[0], w_at.dims()[0] / self.0.count());
        let mut y = device.alloc_zeros::<bf16>(rows * cols)?;
        let out = fusewire::TensorMut::new(&mut y, rows, cols).map_err(Error::wrap)?;
        product.run(&device.cuda_stream(), out).map_err(Error::wrap)?;
        Ok((CudaStorage::wrap_cuda_slice(y, device.clone()), (rows, cols).into()))
    }
}

fn main() -> Result<()> {
    let (device, sizes, n, k) = (Device::new_cuda(0)?, [130, 1, 65], 96, 256);
    let random =
        |rows: usize, cols: usize| Tensor::randn(0f32, 1.0, (rows, cols), &device)?.to_dtype(DType::BF16);
    let (x, weights) = (random(sizes.iter().sum(), 2 * k)?.narrow(1, k, k)?, random(sizes.len() * n, k)?);

    let groups =
        fusewire::Groups::from_sizes(&device.as_cuda_device()?.cuda_stream(), &sizes).map_err(Error::wrap)?;
    let y = x.apply_op2_no_bwd(&weights, &Experts(groups))?.to_dtype(DType::F32)?;

    let (x, weights, mut start) = (x.to_dtype(DType::F32)?, weights.to_dtype(DType::F32)?, 0);
    for (expert, size) in sizes.into_iter().enumerate() {
        let wanted = x.narrow(0, start, size)?.matmul(&weights.narrow(0, expert * n, n)?.t()?)?;
        let error: f32 = ((y.narrow(0, start, size)? - &wanted)?.abs()? / (wanted.abs()? + 1.0)?)?
            .max_all()?
            .to_scalar()?;
        println!("expert {expert}: {size:3} rows, within {error:.4} of candle's own F32 product");
        if error.is_nan() || error > 1.0 / 128.0 {
            bail!("that is more than BF16's rounding")
        }
        start += size;
    }
    Ok(())
}
