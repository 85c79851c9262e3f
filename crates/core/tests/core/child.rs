//! The compiler's caches live for a whole process, so a test of them starts this binary again as a child.

use std::ffi::OsStr;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

const ROLE: &str = "FUSEWIRE_TEST_CHILD";

/// Whether this process is a child, whose log then goes to its output.
pub fn is_child() -> bool {
    let is_child = env::var_os(ROLE).is_some();
    if is_child {
        _ = tracing_subscriber::fmt().with_writer(std::io::stdout).try_init();
    }
    is_child
}

/// Starts the calling test again as a child.
pub fn start(variables: &[(&str, impl AsRef<OsStr>)]) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    command.env(ROLE, "1").env_remove("FUSEWIRE_KERNELS_DIR").env_remove("FUSEWIRE_RECORD");
    command.envs(variables.iter().map(|(name, value)| (name, value))).stdout(Stdio::piped()).spawn().unwrap()
}

pub fn log_of(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}
