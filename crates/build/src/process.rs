//! Running compilers: a few at a time, and none for ever.

use std::io::{self, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

/// The jobs that cargo allows a build script, else one for each core.
pub fn default_jobs() -> usize {
    let allowed = crate::variable("NUM_JOBS").and_then(|jobs| jobs.to_str()?.parse().ok());
    allowed.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from))
}

/// Maps `items` in their order, at most `jobs` of them at a time.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], jobs: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let mut results: Vec<Option<R>> = items.iter().map(|_| None).collect();
    let queue = Mutex::new(items.iter().zip(&mut results));
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..jobs.min(items.len()).max(1) {
            scope.spawn(|| std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item))));
        }
    });
    results.into_iter().flatten().collect()
}

/// How a command ended, and what it printed.
pub(crate) enum Outcome {
    Succeeded(String),
    Failed(String),
    OverBudget,
}

/// Runs `command` until it ends or `budget` is spent. Nothing that it started outlives this call.
pub(crate) fn run_within(budget: Duration, mut command: Command) -> io::Result<Outcome> {
    let (mut reader, writer) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let group = Group::around(&mut command)?;
    let mut child = command.spawn()?;
    // The command holds the writing end, and the output ends only when no one does.
    drop(command);

    let (sender, output) = mpsc::channel();
    thread::spawn(move || {
        let mut bytes = Vec::new();
        sender.send(reader.read_to_end(&mut bytes).map(|_| bytes))
    });
    let Ok(bytes) = output.recv_timeout(budget) else {
        drop(group);
        child.kill()?;
        child.wait()?;
        return Ok(Outcome::OverBudget);
    };
    let (status, log) = (child.wait()?, String::from_utf8_lossy(&bytes?).into_owned());
    Ok(if status.success() { Outcome::Succeeded(log) } else { Outcome::Failed(format!("{log}{status}")) })
}

/// A process group that is killed when this is dropped, or when this process dies: Ctrl-C does not reach a group
/// of its own. The leader is a shell that waits for the end of its input. Windows has no such groups.
struct Group(Option<Child>);

impl Group {
    #[cfg(unix)]
    fn around(member: &mut Command) -> io::Result<Self> {
        use std::os::unix::process::CommandExt;

        let mut shell = Command::new("/bin/sh");
        let leader =
            shell.args(["-c", "read _; kill -9 0"]).stdin(Stdio::piped()).process_group(0).spawn()?;
        member.process_group(leader.id().cast_signed());
        Ok(Self(Some(leader)))
    }

    #[cfg(not(unix))]
    fn around(_: &mut Command) -> io::Result<Self> {
        Ok(Self(None))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Waiting closes the leader's input first.
        _ = self.0.as_mut().map(Child::wait);
    }
}
