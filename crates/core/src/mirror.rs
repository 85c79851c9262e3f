//! Rust structs that mirror structs of the kernels, field by field.

use std::ops::Range;

/// A type whose twin in CUDA has the same fields at the same places. `mirror!` implements it, and
/// the test that compiles a family's kernels holds each kernel's `Params` against it.
#[diagnostic::on_unimplemented(note = "list its fields with `mirror!({Self} {{ a, b, ... }});`")]
pub trait Mirror {
    /// Its fields, each followed by its own.
    fn fields() -> Vec<Field> {
        Vec::new()
    }
}

/// A field, at any depth.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// The way to it in CUDA, like `.out.sides[0].data`.
    pub path: String,
    /// Where it is in the outermost struct.
    pub bytes: Range<usize>,
}

impl Field {
    /// The field of `S` that `_select` picks, and those inside it.
    pub fn and_inner<S, F: Mirror>(path: &str, offset: usize, _select: fn(&S) -> &F) -> Vec<Self> {
        let whole = Self { path: String::new(), bytes: 0..size_of::<F>() };
        let placed = |Self { path: rest, bytes }| Self {
            path: format!("{path}{rest}"),
            bytes: offset + bytes.start..offset + bytes.end,
        };
        [whole].into_iter().chain(F::fields()).map(placed).collect()
    }
}

impl Mirror for u16 {}
impl Mirror for u32 {}
impl Mirror for i32 {}
impl Mirror for u64 {}
impl Mirror for f32 {}

/// The first element stands for all.
impl<T: Mirror, const N: usize> Mirror for [T; N] {
    fn fields() -> Vec<Field> {
        Field::and_inner("[0]", 0, |array: &Self| &array[0]).split_off(1)
    }
}

/// Implements [`Mirror`]: `mirror!(Matrix { address as data, pitch, rows, cols })`. `as` gives a field's name in CUDA
/// where that differs. Leaving a field out does not compile.
#[doc(hidden)]
#[macro_export]
macro_rules! mirror {
    ($name:ty { $($field:ident $(as $twin:ident)?),+ $(,)? }) => {
        impl $crate::kernel::Mirror for $name {
            fn fields() -> Vec<$crate::kernel::Field> {
                let _is_every_field = |Self { $($field: _),+ }: Self| ();
                [$($crate::kernel::Field::and_inner(
                    [$(concat!(".", stringify!($twin)),)? concat!(".", stringify!($field))][0],
                    std::mem::offset_of!(Self, $field),
                    |this: &Self| &this.$field,
                )),+]
                .concat()
            }
        }
    };
}
