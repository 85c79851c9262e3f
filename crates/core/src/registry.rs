//! The in-memory cache behind devices, compiled code and loaded kernels.

use std::sync::{Mutex, OnceLock, PoisonError};

use crate::Result;

/// A map that only grows, so a hit takes no lock and allocates nothing. It is a linked list: a process uses
/// a few dozen keys of a few bytes.
pub(crate) struct Registry<K, V>(OnceLock<Box<Entry<K, V>>>);

struct Entry<K, V> {
    key: K,
    value: OnceLock<V>,
    making: Mutex<()>,
    rest: Registry<K, V>,
}

impl<K: Copy + Eq, V> Registry<K, V> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// The value of `key`. Threads that miss together wait for one `make`, without holding up other keys. A
    /// failure is not kept.
    pub(crate) fn get_or_make(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<&V> {
        let new =
            || Box::new(Entry { key, value: OnceLock::new(), making: Mutex::new(()), rest: Self::new() });
        let mut entry = self.0.get_or_init(new);
        while entry.key != key {
            entry = entry.rest.0.get_or_init(new);
        }
        if let Some(value) = entry.value.get() {
            return Ok(value);
        }
        let _making = entry.making.lock().unwrap_or_else(PoisonError::into_inner);
        match entry.value.get() {
            Some(value) => Ok(value),
            None => make().map(|value| entry.value.get_or_init(|| value)),
        }
    }
}
