//! Modes that hold on one thread for the length of a closure.

use std::cell::Cell;
use std::thread::LocalKey;

type Flag = &'static LocalKey<Cell<bool>>;

/// Runs `calls` with `flag` set, and restores it even if they panic.
pub(super) fn with_flag<T>(flag: Flag, calls: impl FnOnce() -> T) -> T {
    struct Restore(Flag, bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }

    let _restore = Restore(flag, flag.replace(true));
    calls()
}
