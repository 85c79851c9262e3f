//! Where a layer's activations lie in the two buffers that the caller gives it.
//!
//! A table says which step writes each tensor and which steps read it. One that passes from the forward to the backward
//! pass lies in `saved`, and any other in the workspace, where those that are never live together overlay each other.

use std::cmp::Reverse;
use std::ops::Range;

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::{DType, Direction, Grouping, Layout, Result, Scaling, Shape};
use fusewire_grouped_gemm::{Swiglu, expansion_workspace_len};

use self::Activation::*;
use self::Step::*;
use crate::{ExpertsConfig, Quantization, Recipe, bias_grads, fp8};

const ALIGNMENT: usize = 256;

/// What a layer does, in the order that it does it. A product's step includes the activation or the combine after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    DispatchX,
    Up,
    /// Where the codes do not come from the epilogue. An FP8 product's 16-bit units always come from a second kernel.
    CastUnits,
    Down,
    // The backward pass. Its first product computes the units again, so only what enters the activation is saved.
    DispatchDy,
    DownDgrad,
    CastUnitsAgain,
    DownWgrad,
    CastDproduct,
    DispatchXAgain,
    UpWgrad,
    UpDgrad,
}

/// What a layer is run for, which decides the steps that it can leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Training,
    /// With no wgrad.
    Frozen,
    /// With no backward pass.
    Inference,
}

impl Purpose {
    pub fn of_training(frozen: bool) -> Self {
        if frozen { Self::Frozen } else { Self::Training }
    }

    fn runs(self, step: Step) -> bool {
        match self {
            Self::Training => true,
            Self::Frozen => !matches!(step, CastUnitsAgain | DownWgrad | UpWgrad),
            Self::Inference => step < DispatchDy,
        }
    }
}

/// The tensors between the steps. Each has a row for every choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    X,
    /// What enters the SwiGLU, and what leaves it.
    Product,
    Units,
    Y,
    Dy,
    Dproduct,
    UnitsAgain,
    XAgain,
    DgateParts,
    Dx,
    /// Room in each pass for rows in 16 bits that last one step: routed tokens before their cast to MXFP8 or NVFP4, and
    /// those codes as a product expands them.
    Wide,
    WideAgain,
}

/// An activation as it was computed, or one direction of its FP8 codes.
pub(crate) type Form = Option<Direction>;

/// A tensor, the step that writes it, and the steps that read it, in order.
type Uses = (Activation, Form, Step, &'static [Step]);

/// The products gather `x` and `dy` themselves, unless there are `COPIES`.
const IN_16_BITS: &[Uses] = &[
    (Product, None, Up, &[Up, DownDgrad]),
    (Units, None, Up, &[Down]),
    (Y, None, Down, &[Down]),
    (DgateParts, None, DownDgrad, &[DownDgrad]),
    (Dproduct, None, DownDgrad, &[UpWgrad, UpDgrad]),
    (UnitsAgain, None, DownDgrad, &[DownWgrad]),
    (Dx, None, UpDgrad, &[UpDgrad]),
];

/// The backward pass has `x`, so it makes the columnwise codes itself, and they need not be saved.
const IN_FP8: &[Uses] = &[
    (X, Some(Rowwise), DispatchX, &[Up]),
    (Product, None, Up, &[CastUnits, DownDgrad]),
    (Units, None, CastUnits, &[CastUnits]),
    (Units, Some(Rowwise), Up, &[Down]),
    (Y, None, Down, &[Down]),
    (Dy, Some(Rowwise), DispatchDy, &[DownDgrad]),
    (Dy, Some(Columnwise), DispatchDy, &[DownWgrad]),
    (DgateParts, None, DownDgrad, &[DownDgrad]),
    (Dproduct, None, DownDgrad, &[CastDproduct]),
    (UnitsAgain, None, DownDgrad, &[CastUnitsAgain]),
    (UnitsAgain, Some(Columnwise), CastUnitsAgain, &[DownWgrad]),
    (Dproduct, Some(Columnwise), CastDproduct, &[UpWgrad]),
    (Dproduct, Some(Rowwise), CastDproduct, &[UpDgrad]),
    (XAgain, Some(Columnwise), DispatchXAgain, &[UpWgrad]),
    (Dx, None, UpDgrad, &[UpDgrad]),
];

/// Those of `x` lie where `Y` and `Dx` will.
const COPIES: &[Uses] = &[
    (X, None, DispatchX, &[Up]),
    (Dy, None, DispatchDy, &[DownDgrad, DownWgrad]),
    (XAgain, None, DispatchXAgain, &[UpWgrad]),
];

/// MXFP8 and NVFP4 have these too. Their first product writes the units itself, while it still reads the amaxes of `x`.
const MICROSCALED: &[Uses] = &[
    (Units, None, Up, &[CastUnits]),
    (Wide, None, DispatchX, &[Down]),
    (WideAgain, None, DispatchDy, &[UpDgrad]),
];

const MOST_TENSORS: usize = IN_FP8.len() + MICROSCALED.len();

/// What the tensors' sizes depend on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extents {
    pub rows: usize,
    pub experts: usize,
    pub hidden: usize,
    pub inner: usize,
    /// The columns of the first product.
    pub width: usize,
    pub down_bias: bool,
    /// Of everything that is not quantized.
    pub dtype: DType,
    /// Of the forward and of the backward pass.
    pub quantizations: [Quantization; 2],
    pub recipe: Recipe,
}

impl Extents {
    pub fn new(config: &ExpertsConfig, rows: usize) -> Self {
        let ExpertsConfig { count: experts, hidden, inner, dtype, quantization, down_bias, .. } = *config;
        let quantizations =
            [quantization, if config.stored { Quantization::WeightsOnly } else { quantization }];
        let (width, recipe) = (config.width(), Recipe::default());
        Self { rows, experts, hidden, inner, width, down_bias, dtype, quantizations, recipe }
    }

    /// Its tensors. Each pass has those of its own quantization.
    fn table(&self) -> impl Iterator<Item = &'static Uses> {
        let [forward, backward] = self.quantizations.map(|own| {
            let [common, extra] = match own {
                Quantization::None if !self.copying_pays() => [IN_16_BITS, &[]],
                // A product that expands its weights has no issue slots left to gather.
                Quantization::None | Quantization::WeightsOnly => [IN_16_BITS, COPIES],
                Quantization::Fp8 => [IN_FP8, &[]],
                Quantization::Mxfp8 | Quantization::Nvfp4 => [IN_FP8, MICROSCALED],
            };
            let is_replaced = move |uses: &Uses| extra.iter().any(|own| (own.0, own.1) == (uses.0, uses.1));
            common.iter().filter(move |uses| !is_replaced(uses)).chain(extra)
        });
        let is_forward = |uses: &&Uses| uses.2 < DispatchDy;
        forward.filter(is_forward).chain(backward.filter(move |uses| !is_forward(uses)))
    }

    /// A gather slows high tiles by a share of their time, while a copy costs the same however wide the experts are. With
    /// few rows for each expert, the time goes to the weights.
    fn copying_pays(&self) -> bool {
        self.inner >= 1024 && self.rows / 64 >= self.experts
    }

    pub fn shape(&self, activation: Activation) -> Shape {
        let (dtype, cols) = match activation {
            X | XAgain | Y | Dy | Dx | Wide | WideAgain => (self.dtype, self.hidden),
            Product | Dproduct => (self.dtype, self.width),
            Units | UnitsAgain => (self.dtype, self.inner),
            DgateParts => (DType::F32, self.dgate_parts()[1].end),
        };
        Shape::new(dtype, self.rows, cols)
    }

    /// The columns of the gates' parts that come of the units, and of the down projection's bias.
    pub fn dgate_parts(&self) -> [Range<usize>; 2] {
        let of_units = self.inner.div_ceil(Swiglu::BLOCK);
        let of_bias = if self.down_bias { self.hidden.div_ceil(bias_grads::STRIP) } else { 0 };
        [0..of_units, of_units..of_units + of_bias]
    }

    pub fn layout(&self, activation: Activation) -> Result<Layout> {
        if self.quantizations[0].is_microscaled() {
            return self.quantizations[0].layout(self.shape(activation), Grouping::Routed(self.experts));
        }
        let is_input_of_wgrad = matches!(activation, XAgain | UnitsAgain);
        let scaling = if is_input_of_wgrad { self.recipe.wgrad_scaling() } else { Scaling::Block1x128 };
        fp8::routed_layout(self.shape(activation), scaling, self.experts)
    }

    /// Scales lie after their codes, with room for those of any recipe, and NVFP4's amaxes after them.
    pub fn len(&self, activation: Activation, form: Form) -> Result<usize> {
        match activation {
            Wide => return self.widened_len([X, Units], &[Rowwise]),
            WideAgain => return self.widened_len([Dy, Dproduct], Direction::BOTH),
            _ => {}
        }
        let Some(direction) = form else { return Ok(padded_len(self.shape(activation))) };
        let layout = |recipe| Self { recipe, ..*self }.layout(activation);
        let layouts = [layout(Recipe::Blockwise)?, layout(Recipe::TiledWgrad)?];
        let [of_lines, of_tiles] = layouts.map(|layout| padded_len(layout.scale_shape(direction)));
        let after_codes =
            of_lines.max(of_tiles).saturating_add(layouts[0].amax_shape().map_or(0, padded_len));
        Ok(padded_len(layouts[0].data_shape(direction)).saturating_add(after_codes))
    }

    /// The most that a product needs to expand one of `inputs`.
    fn widened_len(&self, inputs: [Activation; 2], directions: &[Direction]) -> Result<usize> {
        let mut most = 0;
        for input in inputs {
            let layout = self.layout(input)?;
            most = directions
                .iter()
                .map(|&direction| expansion_workspace_len(layout, direction))
                .fold(most, usize::max);
        }
        Ok(most.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX))
    }
}

/// The room that a dense tensor takes. A size that overflows saturates, so that no buffer is long enough for it.
pub(crate) fn padded_len(shape: Shape) -> usize {
    shape.rows.saturating_mul(shape.row_bytes()).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)
}

/// The buffers that the caller gives a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    Saved,
    Workspace,
}

/// Where a tensor lies, and from which step to which.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    tensor: (Activation, Form),
    first: Step,
    last: Step,
    pub offset: usize,
    len: usize,
}

impl Place {
    pub fn home(&self) -> Home {
        if self.first < DispatchDy && DispatchDy <= self.last { Home::Saved } else { Home::Workspace }
    }

    fn bytes(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.len)
    }

    fn collides_with(&self, other: &Self) -> bool {
        let (own, others) = (self.bytes(), other.bytes());
        let are_live_together = self.first <= other.last && other.first <= self.last;
        self.home() == other.home() && are_live_together && own.start < others.end && others.start < own.end
    }
}

/// The sizes of a layer's tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    tensors: [Option<(&'static Uses, usize)>; MOST_TENSORS],
}

impl Sizes {
    pub fn new(extents: &Extents) -> Result<Self> {
        let mut tensors = [None; _];
        for (tensor, uses @ &(activation, form, ..)) in tensors.iter_mut().zip(extents.table()) {
            *tensor = Some((uses, extents.len(activation, form)?));
        }
        Ok(Self { tensors })
    }

    /// The bytes that a buffer needs.
    pub fn len(&self, purpose: Purpose, home: Home) -> usize {
        Memory::longest(&self.memories(purpose), home)
    }

    /// The places with the backward pass's casts in the epilogue of its first product, and without. Which it takes
    /// depends on the device and on the gradients that are asked for, so the buffers have room for both.
    pub fn memories(&self, purpose: Purpose) -> [Memory; 2] {
        [true, false].map(|fuses_casts| self.place(purpose, fuses_casts))
    }

    /// Puts each tensor, from the largest down, at the lowest offset that is free for all its life. One that no step
    /// reads gets no place.
    fn place(&self, purpose: Purpose, fuses_casts: bool) -> Memory {
        let is_fused = |step: Step| fuses_casts && matches!(step, CastUnitsAgain | CastDproduct);
        let runs = |&&step: &&Step| purpose.runs(step) && !is_fused(step);
        let mut places = [None; _];
        for (place, (&(activation, form, first, readers), len)) in
            places.iter_mut().zip(self.tensors.into_iter().flatten())
        {
            let (first, last) = (if is_fused(first) { DownDgrad } else { first }, readers.iter().rfind(runs));
            *place = last.map(|&last| Place { tensor: (activation, form), first, last, offset: 0, len });
        }
        places.sort_by_key(|place| Reverse(place.map(|place| place.len)));
        for index in 0..places.len() {
            let (placed, [Some(place), ..]) = places.split_at_mut(index) else { break };
            while let Some(other) = placed.iter().flatten().find(|other| place.collides_with(other)) {
                place.offset = other.bytes().end;
            }
        }
        Memory { places }
    }
}

/// The places of a layer's tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    places: [Option<Place>; MOST_TENSORS],
}

impl Memory {
    /// The bytes that a buffer needs for any of `all`.
    pub fn longest(all: &[Self], home: Home) -> usize {
        all.iter().map(|memory| memory.len(home)).max().unwrap_or(0)
    }

    fn len(&self, home: Home) -> usize {
        let own = self.places.iter().flatten().filter(|place| place.home() == home);
        own.map(|place| place.bytes().end).max().unwrap_or(0)
    }

    pub fn place(&self, activation: Activation, form: Form) -> Option<&Place> {
        self.places.iter().flatten().find(|place| place.tensor == (activation, form))
    }
}

#[cfg(test)]
mod tests {
    use fusewire_testkit::seeded;
    use proptest::prelude::*;

    use super::*;

    const PURPOSES: &[Purpose] = &[Purpose::Training, Purpose::Frozen, Purpose::Inference];

    /// A quantization, and whether the weights are stored.
    type Kind = (Quantization, bool);
    const BF16: Kind = (Quantization::None, false);
    const FP8: Kind = (Quantization::Fp8, false);
    const KINDS: &[Kind] = &[
        BF16,
        FP8,
        (Quantization::Fp8, true),
        (Quantization::WeightsOnly, true),
        (Quantization::Mxfp8, false),
        (Quantization::Nvfp4, false),
    ];

    fn sizes([rows, experts, hidden, inner]: [usize; 4], (quantization, stored): Kind) -> Sizes {
        let config =
            ExpertsConfig { quantization, stored, ..ExpertsConfig::new(experts, hidden, inner, DType::BF16) };
        Sizes::new(&Extents::new(&config, rows)).unwrap()
    }

    proptest! {
        #![proptest_config(seeded())]

        /// What the views' safety rests on.
        #[test]
        fn tensors_that_are_live_together_are_disjoint_and_in_their_buffers(
            extents in [0..999usize, 1..9usize, 0..300usize, 0..2000usize], fuses_casts: bool,
            kind in proptest::sample::select(KINDS), purpose in proptest::sample::select(PURPOSES),
        ) {
            let memory = sizes(extents, kind).place(purpose, fuses_casts);
            for step in memory.places.iter().flatten().map(|place| place.first) {
                for home in [Home::Saved, Home::Workspace] {
                    let is_live = |place: &&Place| (place.first..=place.last).contains(&step);
                    let live = memory.places.iter().flatten().filter(is_live).filter(|place| place.home() == home);
                    let mut spans: Vec<_> = live.map(Place::bytes).filter(|span| !span.is_empty()).collect();
                    spans.sort_by_key(|span| span.start);
                    prop_assert!(spans.windows(2).all(|pair| pair[0].end <= pair[1].start));
                    prop_assert!(spans.iter().all(|span| span.end <= memory.len(home)));
                }
            }
        }
    }

    /// The table of `docs/expert-layer.md`.
    #[test]
    fn qwen3s_layer_takes_what_the_manual_says() {
        let mib = |(kind, frozen)| {
            let sizes = sizes([65536, 128, 2048, 768], kind);
            [Home::Saved, Home::Workspace]
                .map(|home| sizes.len(Purpose::of_training(frozen), home).div_ceil(1 << 20))
        };
        let kinds = [(BF16, false), (BF16, true), (FP8, false), (FP8, true)];
        assert_eq!(kinds.map(mib), [[192, 448], [192, 448], [192, 588], [192, 355]]);
    }

    #[test]
    fn nvfp4s_units_do_not_overlay_the_amaxes_of_x() {
        for purpose in PURPOSES {
            let memory = sizes([65536, 128, 2048, 768], (Quantization::Nvfp4, false)).place(*purpose, false);
            let [units, x] = [(Units, None), (X, Some(Rowwise))]
                .map(|(name, form)| memory.place(name, form).unwrap().bytes());
            assert!(units.end <= x.start || x.end <= units.start, "{units:?} and {x:?}");
        }
    }

    #[test]
    fn a_size_past_the_address_space_saturates() {
        let most = fusewire_core::MAX_EXTENT;
        assert_eq!(sizes([most, 1, most, most], BF16).len(Purpose::Training, Home::Workspace), usize::MAX);
    }
}
