//! One product on guarded buffers, held against FP64 on the dequantized operands.

use std::sync::Arc;

use fusewire_core::reference::dequantize_as_stored;
use fusewire_grouped_gemm::cudarc::driver::CudaStream;
use fusewire_grouped_gemm::reference::{Product, dequantize};
use fusewire_grouped_gemm::*;
use fusewire_hadamard::Nvfp4Cast;
use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use fusewire_transpose::Cast;
use rayon::prelude::*;

/// How an input is held.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain(DType),
    /// As in a checkpoint, with this many matrices for each group.
    Stored(WeightFormat, usize),
    Cast(Scaling),
}

#[derive(Clone, Debug)]
pub struct Case {
    pub pass: Pass,
    pub forms: [Form; 2],
    pub sizes: Vec<usize>,
    pub n: usize,
    pub k: usize,
    pub output: DType,
    /// Whether the tokens are gathered, the forward pass has a bias, and the weights are a list.
    pub gathered: bool,
    pub bias: bool,
    pub listed: bool,
    pub placement: Placement,
    pub config: Option<Config>,
}

/// An input on the device, and the values of each group.
#[derive(Default)]
struct Input {
    plain: Option<Guarded>,
    stored: Vec<GuardedStored>,
    cast: Vec<GuardedQuantized>,
    values: Vec<HostTensor>,
}

/// Normal values whose size changes from block to block, so that a wrong scale shows.
pub fn uneven(shape: Shape, seed: u64) -> HostTensor {
    let values = normal(shape, seed);
    let size =
        |row: usize, col: usize| [1.0, 0.11, 3.7, 0.4, 0.02][(row + row / 32 + col / 16 + col / 64) % 5];
    HostTensor::from_fn(shape, |row, col| values.get(row, col) * size(row, col) * (1 + row / 64 % 3) as f32)
}

fn split(all: &HostTensor, sizes: &[usize]) -> Vec<HostTensor> {
    let ends = sizes.iter().scan(0, |end, size| (*end += size, Some(*end)).1);
    ends.zip(sizes).map(|(end, size)| all.rows(end - size..end)).collect()
}

pub fn scale_type(format: WeightFormat) -> DType {
    match format {
        WeightFormat::Mxfp4 => DType::E8M0,
        WeightFormat::Nvfp4 => DType::E4M3,
        WeightFormat::Fp8Row => DType::BF16,
        _ => DType::F32,
    }
}

impl Case {
    pub fn new(pass: Pass, forms: [Form; 2], sizes: &[usize], n: usize, k: usize) -> Self {
        Self {
            pass,
            forms,
            sizes: sizes.to_vec(),
            n,
            k,
            output: if let Form::Plain(dtype) = forms[0] { dtype } else { DType::BF16 },
            gathered: false,
            bias: false,
            listed: false,
            placement: Placement::Strided,
            config: None,
        }
    }

    fn rows(&self) -> usize {
        self.sizes.iter().sum()
    }

    fn is_recipe(&self) -> bool {
        matches!(self.forms[0], Form::Cast(_))
    }

    /// FP8 times a wide scale is rounded to the tokens' type. All else is exact, but for the range of F16.
    fn dequantized(&self, form: Form, values: HostTensor) -> HostTensor {
        use {Scaling::*, WeightFormat::*};
        let is_rounded = matches!(
            form,
            Form::Stored(Fp8Tensor | Fp8Row | Fp8Block | Mxfp4, _)
                | Form::Cast(PerTensor | Block1x128 | Block128x128)
        );
        match self.forms[0] {
            Form::Plain(dtype) if is_rounded => {
                HostTensor::from_fn(Shape { dtype, ..values.shape() }, |row, col| values.get(row, col))
            }
            _ => values,
        }
    }

    fn cast(
        &self,
        stream: &Arc<CudaStream>,
        x: &HostTensor,
        scaling: Scaling,
        groups: Option<&Groups>,
        grouping: Grouping,
    ) -> GuardedQuantized {
        let dtype = if scaling.is_nvfp4() { DType::E2M1 } else { DType::E4M3 };
        let layout = Layout::grouped(Shape { dtype, ..x.shape() }, scaling, grouping).unwrap();
        let x = Guarded::new(stream, x, Placement::Strided);
        let mut out =
            GuardedQuantized::new(stream, &poisoned_quantized(layout, Direction::BOTH), self.placement);
        match (scaling.is_nvfp4(), groups) {
            (true, Some(groups)) => {
                Nvfp4Cast::new(x.view()).groups(groups).rht(0xD7E8).run(stream, out.view_mut())
            }
            (true, None) => Nvfp4Cast::new(x.view()).run(stream, out.view_mut()),
            (false, Some(groups)) => Cast::new(x.view()).groups(groups).run(stream, out.view_mut()),
            (false, None) => Cast::new(x.view()).run(stream, out.view_mut()),
        }
        .unwrap();
        out
    }

    fn tokens(&self, stream: &Arc<CudaStream>, groups: &Groups, index: usize, cols: usize) -> Input {
        let dtype = if let Form::Plain(dtype) = self.forms[index] { dtype } else { DType::BF16 };
        let x = uneven(Shape::new(dtype, self.rows(), cols), index as u64);
        let Form::Cast(scaling) = self.forms[index] else {
            let values = split(&reference::gather(&x, &self.indices()), &self.sizes);
            return Input {
                plain: Some(Guarded::new(stream, &x, self.placement)),
                values,
                ..Input::default()
            };
        };
        let cast = self.cast(stream, &x, scaling, Some(groups), Grouping::Routed(self.sizes.len()));
        let (codes, sizes) = (cast.download(), Some(&self.sizes[..]));
        let values = if self.pass == Pass::Wgrad {
            // The Hadamard transform spreads a group's last tokens over its padding.
            let all = dequantize_as_stored(&codes, Direction::Columnwise, sizes, DType::F32).unwrap();
            let shape = Shape::new(DType::F32, codes.layout().padded_rows(), cols);
            let all = if scaling.is_nvfp4() {
                HostTensor::from_fn(shape, |row, col| all.get(col, row))
            } else {
                all
            };
            let padded: Vec<usize> = self.sizes.iter().map(|size| size.next_multiple_of(128)).collect();
            let groups = split(&all, &padded).into_iter().zip(&self.sizes);
            groups.map(|(group, size)| group.rows(0..size.next_multiple_of(16))).collect()
        } else {
            split(&dequantize(&codes, Direction::Rowwise, sizes, DType::F32).unwrap(), &self.sizes)
        };
        Input { cast: vec![cast], values, ..Input::default() }
    }

    fn weights(&self, stream: &Arc<CudaStream>) -> Input {
        let (count, mut input) = (self.sizes.len(), Input::default());
        let (tensors, each) = if self.listed { (count, 1) } else { (1, count) };
        for seed in 0..tensors {
            let weights = uneven(Shape::new(DType::BF16, each * self.n, self.k), 9 + seed as u64);
            let values = match self.forms[1] {
                Form::Stored(format, matrices) => {
                    let stored = quantize_stored(&weights, format, each * matrices, scale_type(format));
                    input.stored.push(GuardedStored::new(stream, &stored, self.placement));
                    stored.dequantize()
                }
                Form::Cast(scaling) => {
                    let grouping = if self.listed { Grouping::Whole } else { Grouping::Stacked(count) };
                    input.cast.push(self.cast(stream, &weights, scaling, None, grouping));
                    let columnwise = self.is_recipe() && self.pass == Pass::Dgrad;
                    let direction = if columnwise { Direction::Columnwise } else { Direction::Rowwise };
                    dequantize(&input.cast[seed].download(), direction, None, DType::F32).unwrap()
                }
                Form::Plain(_) => panic!("the weights of {self:?} are not narrow"),
            };
            input.values.extend(split(&self.dequantized(self.forms[1], values), &vec![self.n; each]));
        }
        input
    }

    fn indices(&self) -> Vec<i32> {
        let rows = self.rows() as i32;
        (0..rows).map(|row| if self.gathered { (row * 7 + 3) % rows } else { row }).collect()
    }

    /// Runs it, and checks the kernel that ran, the results and the guards.
    pub fn check(&self) {
        let (stream, count, &Self { pass, n, k, .. }) = (gpu(), self.sizes.len(), self);
        let groups = Groups::from_sizes(&stream, &self.sizes).unwrap();
        let a = self.tokens(&stream, &groups, 0, if pass == Pass::Forward { k } else { n });
        let b = if pass == Pass::Wgrad { self.tokens(&stream, &groups, 1, k) } else { self.weights(&stream) };
        let heights = if pass == Pass::Wgrad { vec![n; count] } else { self.sizes.clone() };
        let shape = Shape::new(self.output, heights.iter().sum(), if pass == Pass::Forward { n } else { k });
        let mut out = Guarded::poisoned(&stream, shape, Placement::Strided);

        let bias = normal(Shape::new(self.output, count, n), 3);
        let (device_bias, indices) =
            (Guarded::new(&stream, &bias, Placement::Dense), stream.clone_htod(&self.indices()).unwrap());
        let direction = if pass == Pass::Wgrad { Direction::Columnwise } else { Direction::Rowwise };
        let len = a.cast.first().map_or(0, |a| expansion_workspace_len(a.view().layout(), direction));
        let mut workspace = Guarded::bytes(&stream, len);
        let stored =
            List::new(&stream, b.stored.iter().filter(|_| self.listed).map(GuardedStored::view)).unwrap();
        let cast =
            List::new(&stream, b.cast.iter().filter(|_| self.listed).map(GuardedQuantized::view)).unwrap();
        let first: Operand<'_> = match &a.plain {
            Some(x) if self.gathered => Operand::gather(x.view(), &indices),
            Some(x) => x.view().into(),
            None => a.cast[0].view().into(),
        };
        let second: Operand<'_> = match (self.listed, b.stored.is_empty()) {
            (true, false) => (&stored).into(),
            (true, true) => (&cast).into(),
            (false, false) => b.stored[0].view().into(),
            (false, true) => b.cast[0].view().into(),
        };
        let gemm = || {
            let gemm = match pass {
                Pass::Forward if self.bias => GroupedGemm::forward(first, second).bias(device_bias.view()),
                Pass::Forward => GroupedGemm::forward(first, second),
                Pass::Dgrad => GroupedGemm::dgrad(first, second),
                Pass::Wgrad => GroupedGemm::wgrad(first, second),
            };
            self.config.into_iter().fold(gemm.groups(&groups), GroupedGemm::config)
        };
        let plan = gemm().workspace(&mut workspace.bytes_mut()).plan(&stream, out.view_mut()).unwrap();
        assert!(self.placement != Placement::Strided || !plan.is_fallback(), "{plan} for {self:?}");
        gemm().workspace(&mut workspace.bytes_mut()).run(&stream, out.view_mut()).unwrap();
        workspace.download();

        split(&out.download(), &heights).par_iter().enumerate().for_each(|(group, out)| {
            let mut product = Product::new(pass, &a.values[group], &b.values[group]).unwrap();
            if self.bias && pass == Pass::Forward {
                product = product.bias(&bias.rows(group..group + 1).values().collect::<Vec<_>>()).unwrap();
            }
            within_bound(out, &product).in_case(format!("group {group} of {self:?}, by {plan}"));
        });
    }
}

/// The bound of 16-bit products, with four more roundings for NVFP4's tensor scales.
pub fn within_bound(out: &HostTensor, product: &Product) -> compare::Verdict {
    let Shape { dtype, rows, cols } = out.shape();
    (0..rows * cols).into_par_iter().try_for_each(|index| {
        let (row, col) = (index / cols, index % cols);
        let (exact, magnitude) = (product.get(row, col), product.magnitude(row, col));
        compare::sum_within_bound(out.get(row, col), dtype, exact, magnitude, product.depth() + 4, 0.0)
            .map_err(|difference| format!("[{row}, {col}] {difference}"))
    })
}
