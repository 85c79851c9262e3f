//! Compiling the kernels of many calls side by side.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZero;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::warm_up;
use crate::Result;
use crate::jit::{self, Arch, Unit};

/// Variants by name, so that each is compiled once.
type Wanted = BTreeMap<String, (Unit, Arch)>;

thread_local! {
    static WANTED: RefCell<Option<Wanted>> = const { RefCell::new(None) };
}

/// [`warm_up`] with a compiler on every core. It runs `calls` twice: to list their kernels, and to load them.
pub fn warm_up_in_parallel(mut calls: impl FnMut() -> Result<()>) -> Result<()> {
    let units: Vec<(Unit, Arch)> = list(&mut calls)?.into_values().collect();
    let next = AtomicUsize::new(0);
    let compile = || -> Result<()> {
        while let Some((unit, arch)) = units.get(next.fetch_add(1, Ordering::Relaxed)) {
            jit::code(unit, *arch)?;
        }
        Ok(())
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..cores.min(units.len())).map(|_| scope.spawn(compile)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })?;
    warm_up(calls)
}

/// The variants that `calls` would load.
fn list(calls: impl FnOnce() -> Result<()>) -> Result<Wanted> {
    /// Ends the listing even if they panic.
    struct Restore(Option<Wanted>);

    impl Drop for Restore {
        fn drop(&mut self) {
            WANTED.set(self.0.take());
        }
    }

    let _restore = Restore(WANTED.replace(Some(Wanted::new())));
    warm_up(calls).map(|()| WANTED.take().unwrap_or_default())
}

/// Adds a variant to this thread's list, and returns whether there is one.
pub(super) fn is_listed(unit: impl FnOnce() -> Unit, arch: Arch) -> bool {
    WANTED.with_borrow_mut(|wanted| {
        let Some(wanted) = wanted else { return false };
        let unit = unit();
        wanted.insert(format!("{unit} for {arch}"), (unit, arch));
        true
    })
}
