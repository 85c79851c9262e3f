//! Where a layer's activations lie in the two buffers that the caller gives it.
//!
//! A table says which step writes each tensor and which steps read it. One that passes from the forward to the backward
//! pass lies in `saved`, and any other in the workspace, where those that are never live together overlay each other.

use std::cmp::Reverse;
use std::ops::Range;

use fusewire_core::Direction::{Columnwise, Rowwise};
use fusewire_core::{DType, Direction, Layout, Result, Shape};
use fusewire_grouped_gemm::Swiglu;

use self::Activation::*;
use self::Step::*;
use crate::{ExpertsConfig, Quantization, bias_grads, fp8};

const ALIGNMENT: usize = 256;

/// What a layer does, in the order that it does it. A product's step includes the SwiGLU or the combine after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    DispatchX,
    Up,
    CastUnits,
    Down,
    // The backward pass. Each wgrad precedes its dgrad, whose output can then overlay the columnwise codes.
    DispatchDy,
    DownWgrad,
    DownDgrad,
    CastDproduct,
    DispatchXAgain,
    UpWgrad,
    UpDgrad,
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
    DgateParts,
    Dx,
}

/// An activation as it was computed, or one direction of its FP8 codes.
pub(crate) type Form = Option<Direction>;

/// A tensor, the step that writes it, and the steps that read it, in order.
type Uses = (Activation, Form, Step, &'static [Step]);

const IN_16_BITS: &[Uses] = &[
    (X, None, DispatchX, &[Up]),
    (Product, None, Up, &[DownDgrad]),
    (Units, None, Up, &[Down, DownWgrad]),
    (Y, None, Down, &[Down]),
    (Dy, None, DispatchDy, &[DownWgrad, DownDgrad]),
    (DgateParts, None, DownDgrad, &[DownDgrad]),
    (Dproduct, None, DownDgrad, &[UpWgrad, UpDgrad]),
    (Dx, None, UpDgrad, &[UpDgrad]),
];

/// The backward pass has `x`, so it makes the columnwise codes itself, and they need not be saved.
const IN_FP8: &[Uses] = &[
    (X, Some(Rowwise), DispatchX, &[Up]),
    (Product, None, Up, &[DownDgrad]),
    (Units, None, Up, &[CastUnits]),
    (Units, Some(Rowwise), CastUnits, &[Down]),
    (Units, Some(Columnwise), CastUnits, &[DownWgrad]),
    (Y, None, Down, &[Down]),
    (Dy, Some(Columnwise), DispatchDy, &[DownWgrad]),
    (Dy, Some(Rowwise), DispatchDy, &[DownDgrad]),
    (DgateParts, None, DownDgrad, &[DownDgrad]),
    (Dproduct, None, DownDgrad, &[CastDproduct]),
    (Dproduct, Some(Columnwise), CastDproduct, &[UpWgrad]),
    (Dproduct, Some(Rowwise), CastDproduct, &[UpDgrad]),
    (X, Some(Columnwise), DispatchXAgain, &[UpWgrad]),
    (Dx, None, UpDgrad, &[UpDgrad]),
];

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
    /// Of everything that is not FP8.
    pub dtype: DType,
    pub fp8: bool,
}

impl Extents {
    pub fn new(config: &ExpertsConfig, rows: usize) -> Self {
        let ExpertsConfig { count: experts, hidden, inner, dtype, quantization, down_bias, .. } = *config;
        let (width, fp8) = (config.width(), quantization == Quantization::Fp8);
        Self { rows, experts, hidden, inner, width, down_bias, dtype, fp8 }
    }

    pub fn shape(&self, activation: Activation) -> Shape {
        let (dtype, cols) = match activation {
            X | Y | Dy | Dx => (self.dtype, self.hidden),
            Product | Dproduct => (self.dtype, self.width),
            Units => (self.dtype, self.inner),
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
        fp8::routed_layout(self.shape(activation), self.experts)
    }

    /// Scales lie after their codes.
    fn len(&self, activation: Activation, form: Form) -> Result<usize> {
        let Some(direction) = form else { return Ok(padded_len(self.shape(activation))) };
        let layout = self.layout(activation)?;
        Ok(padded_len(layout.data_shape(direction)).saturating_add(padded_len(layout.scale_shape(direction))))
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
    table: &'static [Uses],
    lens: [usize; IN_FP8.len()],
}

impl Sizes {
    pub fn new(extents: &Extents) -> Result<Self> {
        let (table, mut lens) = (if extents.fp8 { IN_FP8 } else { IN_16_BITS }, [0; _]);
        for (len, &(activation, form, ..)) in lens.iter_mut().zip(table) {
            *len = extents.len(activation, form)?;
        }
        Ok(Self { table, lens })
    }

    /// Puts each tensor, from the largest down, at the lowest offset that is free for all its life. Frozen experts have
    /// no wgrad, so what only a wgrad reads gets no place.
    pub fn place(&self, frozen: bool) -> Memory {
        let runs = |step: &&Step| !(frozen && matches!(step, DownWgrad | UpWgrad));
        let mut places = [None; _];
        for ((place, &(activation, form, first, readers)), len) in
            places.iter_mut().zip(self.table).zip(self.lens)
        {
            let last = readers.iter().rfind(runs);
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
    places: [Option<Place>; IN_FP8.len()],
}

impl Memory {
    /// The bytes that a buffer needs.
    pub fn len(&self, home: Home) -> usize {
        let own = self.places.iter().flatten().filter(|place| place.home() == home);
        own.map(|place| place.bytes().end).max().unwrap_or(0)
    }

    pub fn place(&self, activation: Activation, form: Form) -> &Place {
        let mut all = self.places.iter().flatten();
        all.find(|place| place.tensor == (activation, form)).expect("a pass uses only what its table lists")
    }
}

#[cfg(test)]
mod tests {
    use fusewire_testkit::seeded;
    use proptest::prelude::*;

    use super::*;

    fn memory([rows, experts, hidden, inner]: [usize; 4], fp8: bool, frozen: bool) -> Memory {
        let plain = Extents::new(&ExpertsConfig::new(experts, hidden, inner, DType::BF16), rows);
        Sizes::new(&Extents { fp8, ..plain }).unwrap().place(frozen)
    }

    proptest! {
        #![proptest_config(seeded())]

        /// What the views' safety rests on.
        #[test]
        fn tensors_that_are_live_together_are_disjoint_and_in_their_buffers(
            extents in [0..999usize, 1..9usize, 0..300usize, 0..300usize], fp8: bool, frozen: bool,
        ) {
            let memory = memory(extents, fp8, frozen);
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
        let mib = |(fp8, frozen)| {
            let memory = memory([65536, 128, 2048, 768], fp8, frozen);
            [Home::Saved, Home::Workspace].map(|home| memory.len(home).div_ceil(1 << 20))
        };
        let kinds = [(false, false), (false, true), (true, false), (true, true)];
        assert_eq!(kinds.map(mib), [[288, 451], [192, 451], [254, 415], [192, 355]]);
    }

    #[test]
    fn a_size_past_the_address_space_saturates() {
        let most = fusewire_core::MAX_EXTENT;
        assert_eq!(memory([most, 1, most, most], false, false).len(Home::Workspace), usize::MAX);
    }
}
