//! One grouped GEMM on guarded buffers, held against the FP64 product element by element.

use std::sync::Arc;

use fusewire_grouped_gemm::cudarc::driver::CudaStream;
use fusewire_grouped_gemm::reference::{Product, dequantize};
use fusewire_grouped_gemm::*;
use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use fusewire_transpose::{Activation, Cast};
use rayon::prelude::*;

use crate::library::Library;

/// An input's type and, in FP8, its scaling.
pub type Format = (DType, Option<Scaling>);

#[derive(Clone, Debug)]
pub struct Case {
    pub library: Library,
    pub pass: Pass,
    pub formats: [Format; 2],
    pub output: DType,
    /// M, N and K of each group.
    pub groups: Vec<[usize; 3]>,
    /// Those of the buffers: the spare rows, and N and K.
    pub buffer: [usize; 3],
    pub listed_tokens: bool,
    pub listed_weights: bool,
    /// With forward a bias, and with 16-bit wgrad its gradient.
    pub bias: bool,
    pub gelu: bool,
    pub accumulate: bool,
    pub placements: [Placement; 2],
    pub config: Option<Config>,
    pub sm_budget: usize,
    pub bad_offsets: Option<Vec<i32>>,
    /// A group whose inputs are all NaN.
    pub nan_group: Option<usize>,
}

/// The indices of a matrix's rows and columns among M, N and K.
type Sides = (usize, usize);
const X: Sides = (0, 2);
const W: Sides = (1, 2);
const Y: Sides = (0, 1);

/// An input on the device, and the values of each group.
struct Input {
    plain: Vec<Guarded>,
    quantized: Vec<GuardedQuantized>,
    /// The shapes of the buffers that the pass reads.
    read: Vec<Shape>,
    values: Vec<HostTensor>,
}

impl Case {
    pub fn new(pass: Pass, formats: [Format; 2], sizes: &[usize], n: usize, k: usize) -> Self {
        Self {
            library: Library::Fusewire,
            pass,
            formats,
            output: if formats[0].1.is_some() { DType::BF16 } else { formats[0].0 },
            groups: sizes.iter().map(|&m| [m, n, k]).collect(),
            buffer: [0, n, k],
            listed_tokens: false,
            listed_weights: false,
            bias: false,
            gelu: false,
            accumulate: false,
            placements: [Placement::Dense; 2],
            config: None,
            sm_budget: usize::MAX,
            bad_offsets: None,
            nan_group: None,
        }
    }

    fn is_listed(&self, sides: Sides) -> bool {
        if sides == W { self.listed_weights } else { self.listed_tokens }
    }

    /// Whether its library promises to compute it. `sides` are those of the two inputs and the output.
    fn is_supported(&self, sides: [Sides; 3]) -> bool {
        let whole_chunks = |sides: Sides| self.groups.iter().all(|group| group[sides.1].is_multiple_of(8));
        let aligned = |sides: Sides, placement: Placement| {
            placement == Placement::Strided || placement == Placement::Dense && whole_chunks(sides)
        };
        let (input, scaling) = self.formats[0];
        let suits_cutlass = scaling.is_none()
            && (self.output == input || self.pass == Pass::Wgrad)
            && !(self.gelu || self.bias && self.pass == Pass::Forward)
            && whole_chunks(sides[2])
            && (0..3).all(|i| aligned(sides[i], self.placements[i / 2]));
        self.library == Library::Fusewire || suits_cutlass
    }

    /// The kernel that must run, which is the config's or the device's own, and whether the rows of an input are
    /// unaligned. None is asked for where a whole input may be empty.
    fn wanted_backend(&self, device: &Device, inputs: &[Input; 2]) -> Option<(Backend, bool)> {
        let own = Config::choose(&Problem::new(self.pass, self.formats[0].0, 1, 1, 1, 1), device);
        let is_aligned = |shape: &Shape| match self.placements[0] {
            _ if shape.rows * shape.cols == 0 => true,
            Placement::Dense => shape.dtype.bytes(shape.cols).is_multiple_of(16),
            placement => placement == Placement::Strided,
        };
        let has_work = self.groups.iter().any(|group| !group.contains(&0));
        let unaligned = !inputs.iter().flat_map(|input| &input.read).all(is_aligned);
        has_work.then(|| (self.config.unwrap_or(own).backend, unaligned))
    }

    fn check_plan(&self, plan: Plan, wanted: Option<(Backend, bool)>) {
        let Some((wanted, unaligned)) = wanted else { return };
        if self.library != Library::Fusewire {
            return assert_eq!((plan.config(), plan.to_string()), (None, "CUTLASS".into()));
        }
        let config = plan.config().unwrap();
        assert_eq!(config.backend, wanted, "{plan} for {self:?}");
        if unaligned {
            assert!(plan.to_string().contains("realigning loads"), "{plan} for {self:?}");
        } else if wanted == Backend::Hopper {
            assert!(!plan.to_string().contains("realigning loads"), "{plan} for {self:?}");
            assert!(self.config.is_none_or(|given| given == config), "{plan}");
        }
    }

    fn sizes(&self) -> Vec<usize> {
        self.groups.iter().map(|group| group[0]).collect()
    }

    /// Each group's matrix. Magnitudes change from block to block, so that a wrong scale shows.
    fn random(&self, sides: Sides, dtype: DType, seed: u64) -> Vec<HostTensor> {
        let make = |(index, group): (usize, &[usize; 3])| {
            let values = normal(Shape::new(dtype, group[sides.0], group[sides.1]), seed + 8 * index as u64);
            let size =
                |row: usize, col: usize| [1.0, 0.3, 2.2][(index + row % 2 + row / 128 + col / 128 * 2) % 3];
            HostTensor::from_fn(values.shape(), |row, col| values.get(row, col) * size(row, col))
        };
        self.groups.par_iter().enumerate().map(make).collect()
    }

    /// The groups' matrices as they are stored. Spare rows are poison.
    fn stored(&self, sides: Sides, dtype: DType, each: &[HostTensor]) -> Vec<HostTensor> {
        if self.is_listed(sides) {
            return each.to_vec();
        }
        let spare =
            poison(Shape::new(dtype, if sides == W { 0 } else { self.buffer[0] }, self.buffer[sides.1]));
        let all = || each.iter().chain([&spare]);
        let shape = Shape { rows: all().map(|t| t.shape().rows).sum(), ..spare.shape() };
        vec![HostTensor::from_bytes(shape, all().flat_map(|t| t.bytes().iter().copied()).collect()).unwrap()]
    }

    /// Undoes `stored`, and returns the spare rows last.
    fn split(&self, sides: Sides, mut stored: Vec<HostTensor>) -> Vec<HostTensor> {
        if self.is_listed(sides) {
            return stored;
        }
        let (all, mut start) = (stored.remove(0), 0);
        let ends = self.groups.iter().scan(0, |end, group| (*end += group[sides.0], Some(*end)).1);
        ends.chain([all.shape().rows]).map(|end| all.rows(std::mem::replace(&mut start, end)..end)).collect()
    }

    fn input(
        &self,
        stream: &Arc<CudaStream>,
        groups: &Groups,
        sides: Sides,
        (dtype, scaling): Format,
        direction: Direction,
        seed: u64,
    ) -> Input {
        let source = if scaling.is_some() { DType::BF16 } else { dtype };
        let mut values = self.random(sides, source, seed);
        if let Some(group) = self.nan_group {
            values[group] = poison(values[group].shape());
        }
        let plain: Vec<_> = self
            .stored(sides, source, &values)
            .iter()
            .map(|t| Guarded::new(stream, t, self.placements[0]))
            .collect();
        let Some(scaling) = scaling else {
            let read = plain.iter().map(|x| x.view().shape()).collect();
            return Input { plain, quantized: Vec::new(), read, values };
        };

        let (count, sizes) = (self.groups.len(), self.sizes());
        let routed = sides != W && !self.listed_tokens;
        let grouping = if routed {
            Grouping::Routed(count)
        } else if self.is_listed(sides) {
            Grouping::Whole
        } else {
            Grouping::Stacked(count)
        };
        let quantize = |x: &Guarded| {
            let layout = Layout::grouped(Shape { dtype, ..x.view().shape() }, scaling, grouping).unwrap();
            let mut out = GuardedQuantized::new(
                stream,
                &poisoned_quantized(layout, Direction::BOTH),
                self.placements[0],
            );
            let mut amax = Guarded::floats(stream, &vec![0.0; count]);
            let cast = if scaling == Scaling::PerTensor {
                Cast::new(x.view()).current_scaling(&mut amax)
            } else {
                Cast::new(x.view()).power_of_two(false)
            };
            if routed { cast.groups(groups) } else { cast }.run(stream, out.view_mut()).unwrap();
            out
        };
        let quantized: Vec<_> = plain.iter().map(quantize).collect();
        let values = quantized
            .iter()
            .map(|q| dequantize(&q.download(), direction, routed.then_some(&sizes), DType::F32).unwrap());
        let read = quantized.iter().map(|q| q.view().part(direction).unwrap().data.shape()).collect();
        Input { plain: Vec::new(), read, values: self.split(sides, values.collect()), quantized }
    }

    /// Runs it twice, and checks the plan, the results, the spare rows, the guards and the fault flag. If its library
    /// does not support it, it must be refused with the output untouched.
    pub fn check(&self) {
        use Direction::{Columnwise, Rowwise};
        let stream = gpu();
        let name =
            format!("{:?}", Self { groups: self.groups.iter().copied().take(8).collect(), ..self.clone() });
        let mut groups = match &self.bad_offsets {
            Some(offsets) => Groups::from_offsets(stream.clone_htod(offsets).unwrap()).unwrap(),
            None => Groups::from_sizes(&stream, &self.sizes()).unwrap(),
        };
        let (sides, directions) = match self.pass {
            Pass::Forward => ([X, W, Y], [Rowwise, Rowwise]),
            Pass::Dgrad => ([Y, W, X], [Rowwise, Columnwise]),
            Pass::Wgrad => ([Y, X, W], [Columnwise, Columnwise]),
        };
        let inputs =
            [0, 1].map(|i| self.input(&stream, &groups, sides[i], self.formats[i], directions[i], i as u64));
        groups.take_fault(&stream).unwrap();
        let before: Vec<_> = self
            .random(sides[2], self.output, 2)
            .into_iter()
            .map(|t| if self.accumulate { t } else { poison(t.shape()) })
            .collect();
        let bias = normal(Shape::new(self.output, self.groups.len(), self.buffer[1]), 3);

        let [first, second] = [(); 2].map(|()| self.run(&stream, &groups, &inputs, sides, &before, &bias));
        assert!(first == second, "the result does not repeat: {name}");
        assert_eq!(groups.take_fault(&stream).unwrap(), self.bad_offsets.is_some(), "{name}");
        let ([out, saved], dbias) = first;
        if !self.is_supported(sides) {
            return assert!(out[..before.len()] == before, "a refusal changed the output: {name}");
        }
        for spare in [&out, &saved].into_iter().filter_map(|each| each.get(self.groups.len())) {
            compare::identical(spare, &poison(spare.shape())).in_case(format!("spare rows of {name}"));
        }
        (0..self.groups.len()).into_par_iter().for_each(|g| {
            let [a, b] = [&inputs[0].values[g], &inputs[1].values[g]];
            let mut product = Product::new(self.pass, a, b).unwrap();
            let n = self.groups[g][1];
            if self.bias && self.pass == Pass::Forward {
                product =
                    product.bias(&block_of(&bias, g..g + 1, 0..n).values().collect::<Vec<_>>()).unwrap();
            } else if self.bias {
                compare::column_sums(&block_of(&dbias, g..g + 1, 0..n), a, &[a.shape().rows], 0.0)
                    .in_case(&name);
            }
            self.judge(&product, &before[g], &out[g], &saved[g]).in_case(format!("group {g} of {name}"));
        });
    }

    fn run(
        &self,
        stream: &Arc<CudaStream>,
        groups: &Groups,
        inputs: &[Input; 2],
        sides: [Sides; 3],
        before: &[HostTensor],
        bias: &HostTensor,
    ) -> ([Vec<HostTensor>; 2], HostTensor) {
        let upload = |t: &HostTensor| Guarded::new(stream, t, self.placements[1]);
        let [mut out, mut saved] = [(); 2]
            .map(|()| self.stored(sides[2], self.output, before).iter().map(upload).collect::<Vec<_>>());
        let (mut bias, mut workspace) = (upload(bias), self.library.workspace(stream, self.groups.len()));
        let wanted = self.wanted_backend(&Device::of(stream.context()).unwrap(), inputs);
        for only_plan in [true, false] {
            let plain = inputs
                .each_ref()
                .map(|input| List::new(stream, input.plain.iter().map(Guarded::view)).unwrap());
            let quantized = inputs
                .each_ref()
                .map(|input| List::new(stream, input.quantized.iter().map(GuardedQuantized::view)).unwrap());
            let [a, b] = [0, 1].map(|i| match (self.formats[i].1.is_some(), self.is_listed(sides[i])) {
                (false, false) => Operand::from(plain[i].items()[0]),
                (true, false) => quantized[i].items()[0].into(),
                (false, true) => (&plain[i]).into(),
                (true, true) => (&quantized[i]).into(),
            });
            let mut lists = [None, None];
            let mut outputs = [&mut out, &mut saved].into_iter().zip(&mut lists).map(|(tensors, list)| {
                match self.is_listed(sides[2]) {
                    true => Output::from(
                        list.insert(List::new(stream, tensors.iter_mut().map(Guarded::view_mut)).unwrap()),
                    ),
                    false => tensors[0].view_mut().into(),
                }
            });
            let out = outputs.next().unwrap();
            let mut gemm = match (self.pass, self.bias) {
                (Pass::Forward, true) => GroupedGemm::forward(a, b).bias(bias.view()),
                (Pass::Forward, false) => GroupedGemm::forward(a, b),
                (Pass::Dgrad, _) => GroupedGemm::dgrad(a, b),
                (Pass::Wgrad, true) => GroupedGemm::wgrad(a, b).dbias(bias.view_mut()),
                (Pass::Wgrad, false) => GroupedGemm::wgrad(a, b),
            };
            if self.gelu {
                gemm = gemm.gelu(outputs.next().unwrap());
            }
            if !self.listed_tokens {
                gemm = gemm.groups(groups);
            }
            if let Some(config) = self.config {
                gemm = gemm.config(config);
            }
            let gemm = workspace.select(gemm).accumulate(self.accumulate).sm_budget(self.sm_budget);
            if only_plan {
                if self.is_supported(sides) {
                    self.check_plan(gemm.plan(stream, out).unwrap(), wanted);
                }
                continue;
            }
            match gemm.run(stream, out) {
                Err(Error::Invalid { .. }) if !self.is_supported(sides) => {}
                Ok(()) if self.is_supported(sides) => {}
                outcome => panic!("{outcome:?} from {self:?}"),
            }
        }
        workspace.check_guards();
        (
            [out, saved].map(|each| self.split(sides[2], each.iter().map(Guarded::download).collect())),
            bias.download(),
        )
    }

    fn judge(
        &self,
        product: &Product,
        before: &HostTensor,
        out: &HostTensor,
        saved: &HostTensor,
    ) -> compare::Verdict {
        if self.accumulate && product.depth() == 0 && !self.bias {
            return compare::identical(out, before);
        }
        let extra = if self.formats[0].1.is_some() { compare::FP8_SUM_ERROR } else { 0.0 };
        let Shape { dtype, rows, cols } = out.shape();
        (0..rows * cols).into_par_iter().try_for_each(|index| {
            let (row, col) = (index / cols, index % cols);
            let old = if self.accumulate { f64::from(before.get(row, col)) } else { 0.0 };
            let (exact, magnitude) = (product.get(row, col) + old, product.magnitude(row, col) + old.abs());
            let sum = if self.gelu { saved } else { out }.get(row, col);
            let mut verdict = compare::sum_within_bound(sum, dtype, exact, magnitude, product.depth(), extra);
            if self.gelu && verdict.is_ok() {
                // The GELU takes the sum before it is rounded, and its slope is under 1.13.
                let (got, wanted) = (out.get(row, col), Activation::Gelu.evaluate(sum).0);
                let near = (got - wanted).abs() <= 2.0 * compare::step(dtype, sum) + 1e-6 * sum.abs();
                verdict = if near { Ok(()) } else { Err(format!("has a GELU of {got}, wanted {wanted}")) };
            }
            verdict.map_err(|difference| format!("[{row}, {col}] {difference}"))
        })
    }
}
