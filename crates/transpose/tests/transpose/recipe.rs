//! One description of a cast, which runs on the CPU and on the GPU.

use std::sync::Arc;

use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use fusewire_transpose::cudarc::driver::CudaStream;
use fusewire_transpose::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    One,
    Given(f32),
    Current,
}

#[derive(Clone, Debug)]
pub struct Recipe {
    pub output: DType,
    pub scaling: Scaling,
    pub directions: &'static [Direction],
    pub scale: Scale,
    pub epsilon: f32,
    pub power_of_two: Option<bool>,
    pub propagate_infinity: bool,
    pub nonlinearity: Option<Nonlinearity>,
    pub dbias: bool,
    pub grouping: Grouping,
    pub sizes: Vec<usize>,
    /// Offsets that stand in for `sizes` on the device.
    pub bad_offsets: Option<Vec<i32>>,
    pub gather: Option<Vec<i32>>,
    pub placement: Placement,
}

pub struct Outcome {
    pub out: Quantized<HostTensor>,
    pub amax: Vec<f32>,
    pub dbias: Option<HostTensor>,
    pub fault: bool,
}

impl Recipe {
    pub fn new(output: DType, scaling: Scaling) -> Self {
        Self {
            output,
            scaling,
            directions: Direction::BOTH,
            scale: if scaling == Scaling::PerTensor { Scale::Given(37.5) } else { Scale::One },
            epsilon: 0.0,
            power_of_two: None,
            propagate_infinity: false,
            nonlinearity: None,
            dbias: false,
            grouping: Grouping::Whole,
            sizes: Vec::new(),
            bad_offsets: None,
            gather: None,
            placement: Placement::Dense,
        }
    }

    /// Every scheme, with per-tensor scales both given and current.
    pub fn schemes(output: DType) -> Vec<Self> {
        let current = Self { scale: Scale::Current, ..Self::new(output, Scaling::PerTensor) };
        Scaling::FP8.iter().map(|&scaling| Self::new(output, scaling)).chain([current]).collect()
    }

    pub fn routed(self, sizes: &[usize]) -> Self {
        Self { grouping: Grouping::Routed(sizes.len()), sizes: sizes.to_vec(), ..self }
    }

    pub fn routing(&self) -> Option<&[usize]> {
        matches!(self.grouping, Grouping::Routed(_)).then_some(&self.sizes)
    }

    fn layout(&self, values: Shape) -> Layout {
        Layout::grouped(Shape { dtype: self.output, ..values }, self.scaling, self.grouping).unwrap()
    }

    fn group_sizes(&self, layout: &Layout) -> Vec<usize> {
        layout.group_rows(self.routing()).unwrap().iter().map(|rows| rows.len()).collect()
    }

    /// Each group has a scale of its own.
    fn given(&self, groups: usize) -> Vec<f32> {
        let Scale::Given(scale) = self.scale else { return Vec::new() };
        (0..groups).map(|group| scale / (1 + group % 5) as f32).collect()
    }

    pub fn values(&self, x: &HostTensor, dy: Option<&HostTensor>) -> HostTensor {
        let gathered = |t: &HostTensor| {
            self.gather.as_ref().map_or_else(|| t.clone(), |rows| reference::gather(t, rows))
        };
        match (self.nonlinearity, dy) {
            (None, _) => gathered(x),
            (Some(f), None) => reference::forward(f, &gathered(x)).unwrap(),
            (Some(f), Some(dy)) => reference::backward(f, &gathered(x), &gathered(dy)).unwrap(),
        }
    }

    /// The reference's result for `values`, which came from a tensor of type `input`.
    pub fn quantize(&self, values: &HostTensor, input: DType) -> Outcome {
        let layout = self.layout(values.shape());
        let sizes = self.group_sizes(&layout);
        let (amax, given) = (reference::amax(values, &sizes).unwrap(), self.given(sizes.len()));
        let mut quantize = reference::Quantize::new(values, input)
            .epsilon(self.epsilon)
            .propagate_infinity(self.propagate_infinity);
        quantize = self.routing().map_or(quantize, |sizes| quantize.groups(sizes));
        quantize = self.power_of_two.map_or(quantize, |on| quantize.power_of_two(on));
        quantize = match self.scale {
            Scale::One => quantize,
            Scale::Given(_) => quantize.scale(&given),
            Scale::Current => quantize.scale_from_amax(&amax),
        };
        let mut out = poisoned_quantized(layout, self.directions);
        quantize.run(&mut out).unwrap();
        Outcome {
            out,
            amax,
            dbias: self.dbias.then(|| reference::dbias(values, &sizes, input).unwrap()),
            fault: false,
        }
    }

    pub fn on_cpu(&self, x: &HostTensor, dy: Option<&HostTensor>) -> Outcome {
        self.quantize(&self.values(x, dy), x.shape().dtype)
    }

    pub fn on_gpu(&self, stream: &Arc<CudaStream>, x: &HostTensor, dy: Option<&HostTensor>) -> Outcome {
        let shape = self
            .nonlinearity
            .filter(|_| dy.is_none())
            .map_or(x.shape(), |f| f.output_shape(x.shape()).unwrap());
        let layout = self.layout(Shape { rows: self.gather.as_ref().map_or(shape.rows, Vec::len), ..shape });
        let count = layout.group_count();
        let upload = |host: &HostTensor| Guarded::new(stream, host, self.placement);
        let (x, dy) = (upload(x), dy.map(upload));
        let mut out =
            GuardedQuantized::new(stream, &poisoned_quantized(layout, self.directions), self.placement);
        let (given, mut amax) =
            (Guarded::floats(stream, &self.given(count)), Guarded::floats(stream, &vec![1e30; count]));
        let mut dbias = upload(&poison(Shape { rows: count, ..shape }));
        let mut workspace = Guarded::floats(stream, &vec![f32::NAN; dbias_workspace_len(&layout)]);
        let indices = self.gather.as_ref().map(|rows| stream.clone_htod(rows).unwrap());
        let mut groups = match &self.bad_offsets {
            Some(offsets) => Groups::from_offsets(stream.clone_htod(offsets).unwrap()).unwrap(),
            None => Groups::from_sizes(stream, &self.sizes).unwrap(),
        };

        let mut cast = Cast::new(x.view()).epsilon(self.epsilon).propagate_infinity(self.propagate_infinity);
        cast = match (self.nonlinearity, &dy) {
            (None, _) => cast,
            (Some(f), None) => cast.forward(f),
            (Some(f), Some(dy)) => cast.backward(f, dy.view()),
        };
        cast = match self.scale {
            Scale::One if self.scaling == Scaling::PerTensor => cast.amax(&mut amax),
            Scale::One => cast,
            Scale::Given(_) => cast.scale(&given).amax(&mut amax),
            Scale::Current => cast.current_scaling(&mut amax),
        };
        if let Some(on) = self.power_of_two {
            cast = cast.power_of_two(on);
        }
        if self.routing().is_some() {
            cast = cast.groups(&groups);
        }
        if let Some(indices) = &indices {
            cast = cast.gather(indices);
        }
        if self.dbias {
            cast = cast.dbias(dbias.view_mut(), &mut workspace);
        }
        cast.run(stream, out.view_mut()).unwrap();
        workspace.download();
        let fault = groups.take_fault(stream).unwrap();
        Outcome {
            out: out.download(),
            amax: amax.values(),
            dbias: self.dbias.then(|| dbias.download()),
            fault,
        }
    }

    /// Holds the GPU to the reference exactly, given the values that are cast.
    pub fn check_with(
        &self,
        stream: &Arc<CudaStream>,
        x: &HostTensor,
        dy: Option<&HostTensor>,
        values: &HostTensor,
    ) -> Outcome {
        let brief =
            Self { sizes: self.sizes.iter().copied().take(8).collect(), gather: None, ..self.clone() };
        let case = format!("{}, backward: {}, {brief:?}", x.shape(), dy.is_some());
        let (got, wanted) = (self.on_gpu(stream, x, dy), self.quantize(values, x.shape().dtype));
        compare::same_quantized(&got.out, &wanted.out).in_case(&case);
        if self.scaling == Scaling::PerTensor {
            assert_eq!(got.amax, wanted.amax, "{case}");
        }
        if let Some(dbias) = &got.dbias {
            compare::column_sums(dbias, values, &self.group_sizes(&got.out.layout()), 0.0).in_case(&case);
        }
        got
    }

    /// [`check_with`](Self::check_with) for a cast with no smooth activation.
    pub fn check(&self, stream: &Arc<CudaStream>, x: &HostTensor) -> Outcome {
        self.check_with(stream, x, None, &self.values(x, None))
    }
}
