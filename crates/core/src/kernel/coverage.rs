//! Choosing a few of a kernel's variants to stand for all of them.

use std::collections::{HashMap, HashSet};

use super::Kernel;
use crate::jit::Unit;

/// How many of its variants a family's catalogue lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// One for each source.
    Sources,
    /// Those of the demo and of every operation in BF16: see [`Kernel::is_default`].
    Default,
    /// Enough for every pair of constants' values that can occur together to do so.
    Pairs,
    /// Every one.
    Full,
}

impl Coverage {
    /// Thins out `all` the variants of one kernel. [`Sources`](Self::Sources) keeps the last.
    pub fn select<K: Kernel>(self, all: impl IntoIterator<Item = K>) -> Vec<Unit> {
        let (all, unit) = (all.into_iter(), |kernel: K| kernel.unit());
        match self {
            Self::Sources => all.last().into_iter().map(unit).collect(),
            Self::Default => all.filter(K::is_default).map(unit).collect(),
            Self::Pairs => cover_pairs(all.map(unit).collect(), |unit| unit.constants.clone()),
            Self::Full => all.map(unit).collect(),
        }
    }
}

/// Thins out `cases`, so that any two `options` which one of them has are still together in one. It takes the case with
/// the most pairs that are not yet covered, until none has any.
pub fn cover_pairs<T: Clone>(cases: Vec<T>, options: impl Fn(&T) -> Vec<(&'static str, String)>) -> Vec<T> {
    let options: Vec<Vec<(&str, String)>> = cases.iter().map(options).collect();
    let mut ids: HashMap<[&(&str, String); 2], usize> = HashMap::new();
    let mut uncovered: Vec<Vec<usize>> = Vec::new();
    for own in &options {
        let pairs = own.iter().enumerate().flat_map(|(i, a)| own[..i].iter().map(move |b| [a, b]));
        let number = |pair| {
            let next = ids.len();
            *ids.entry(pair).or_insert(next)
        };
        uncovered.push(pairs.map(number).collect());
    }
    let mut chosen = Vec::new();
    while let Some(best) =
        (0..cases.len()).filter(|&i| !uncovered[i].is_empty()).max_by_key(|&i| uncovered[i].len())
    {
        let covered: HashSet<usize> = uncovered[best].drain(..).collect();
        uncovered.iter_mut().for_each(|pairs| pairs.retain(|pair| !covered.contains(pair)));
        chosen.push(cases[best].clone());
    }
    chosen
}

/// Every value of a struct whose fields each come from a slice: `variants!(Name { field: &[a, b], ... })`.
#[doc(hidden)]
#[macro_export]
macro_rules! variants {
    ($name:ident { $($field:ident: $values:expr),+ $(,)? }) => {{
        let mut all = Vec::new();
        $crate::variants!(@nest all.push($name { $($field),+ }); $($field: $values),+);
        all
    }};
    (@nest $body:expr;) => { $body };
    (@nest $body:expr; $field:ident: $values:expr $(, $rest:ident: $others:expr)*) => {
        for &$field in $values {
            $crate::variants!(@nest $body; $($rest: $others),*);
        }
    };
}
