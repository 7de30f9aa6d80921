//! The command as a process: broken streams, and signals.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{io, thread};

use libc::{SIGCONT, SIGHUP, SIGINT, SIGSTOP, SIGTERM, c_int};

use crate::ENCODER;

const TENFUSE: &str = env!("CARGO_BIN_EXE_tenfuse");

fn full() -> Stdio {
    File::options().write(true).open("/dev/full").unwrap().into()
}

fn closed() -> Stdio {
    io::pipe().unwrap().1.into()
}

fn status(arguments: &[&str], out: Stdio, err: Stdio) -> Option<i32> {
    Command::new(TENFUSE).args(arguments).stdout(out).stderr(err).status().unwrap().code()
}

#[test]
fn a_broken_stream_is_no_panic() {
    let chatty = ["profile", ENCODER, "--dim", "length=1", "--time-passes", "--counters"];
    for broken in [full, closed] {
        assert_eq!(status(&chatty, Stdio::null(), broken()), Some(0));
        assert_eq!(status(&["run", "absent.onnx"], Stdio::null(), broken()), Some(1));
        assert_eq!(status(&["run"], Stdio::null(), broken()), Some(2));
    }
    assert_eq!(status(&chatty, full(), full()), Some(1));
    assert_eq!(status(&chatty, closed(), closed()), Some(0));
}

fn send(child: &Child, signal: c_int) {
    // SAFETY: the call takes no pointers, and the child has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

fn listing(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Signals a run while it writes `y.npz`, after `prelude` in its shell, and gives the signal that
/// ended it. It is `None` if the run finished first.
fn interrupted(folder: &Path, prelude: &str, signal: c_int) -> Option<c_int> {
    let model = "tfir 1\n%x = input : f32[1]\n%y = broadcast %x, [16000000]\noutput %y";
    fs::write(folder.join("m.tfir"), model).unwrap();
    fs::write(folder.join("y.npz"), "old").unwrap();
    let script = format!("{prelude} \"$0\" run m.tfir --target cpu --output y.npz");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, TENFUSE]).current_dir(folder);
    let mut child = shell.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        if listing(folder).len() > 2 {
            [SIGSTOP, signal, SIGCONT].into_iter().for_each(|signal| send(&child, signal));
            break;
        }
        thread::yield_now();
    }
    let status = child.wait().unwrap();
    assert!(status.success() || status.signal().is_some(), "{status}");
    assert_eq!(listing(folder), ["m.tfir", "y.npz"]);
    status.signal()
}

#[test]
fn a_signal_leaves_the_old_output_and_no_temporary_file() {
    let folder = tempfile::tempdir().unwrap();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // Whatever runs the tests may be ignoring the signal.
        let is_cut_short = || {
            interrupted(folder.path(), "exec env --default-signal", signal) == Some(signal)
                && fs::read(folder.path().join("y.npz")).unwrap() == b"old"
        };
        assert!((0..20).any(|_| is_cut_short()), "{signal}");
    }
}

#[test]
fn an_ignored_signal_stays_ignored() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(interrupted(folder.path(), "trap '' HUP; exec", SIGHUP), None);
    assert!(fs::metadata(folder.path().join("y.npz")).unwrap().len() > 64_000_000);
}
