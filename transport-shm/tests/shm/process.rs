//! Parts of a test that need a process of their own. The test's binary is run again for them.

use std::{
    env,
    process::{Child, Command, Stdio},
    thread,
};

use crate::rank::until;

const NOTE: &str = "SHM_TEST_NOTE";

/// The note from the parent, if this is the second run of a test.
pub fn note() -> Option<Vec<u8>> {
    let note = env::var(NOTE).ok()?;
    Some(note.split_whitespace().map(|byte| byte.parse().unwrap()).collect())
}

/// A second run of the calling test. It is killed when dropped.
pub struct Twin(Child);

impl Twin {
    pub fn start(note: &[u8]) -> Self {
        Self::start_under(&["env"], note)
    }

    pub fn start_under(wrapper: &[&str], note: &[u8]) -> Self {
        let note: Vec<_> = note.iter().map(u8::to_string).collect();
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).arg(env::current_exe().unwrap());
        command.args([
            thread::current().name().unwrap(),
            "--exact",
            "--include-ignored",
            "--nocapture",
        ]);
        Self(command.env(NOTE, note.join(" ")).stdout(Stdio::null()).spawn().unwrap())
    }

    pub fn succeeds(mut self) {
        until("the second process ends", || self.0.try_wait().unwrap().is_some());
        let status = self.0.wait().unwrap();
        assert_eq!(status.code(), Some(RAN), "{status}");
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Not zero, which a run that matched no test would give too.
const RAN: i32 = 42;

/// Ends a twin successfully, with no destructor run.
pub fn exit() -> ! {
    // SAFETY: it ends the process.
    unsafe { libc::_exit(RAN) }
}

/// Keeps a twin alive until it is killed.
pub fn linger() -> ! {
    until("this process is killed", || {
        thread::park_timeout(std::time::Duration::from_secs(1));
        false
    });
    unreachable!()
}

/// Runs `test` where no other test disturbs it, and it disturbs none.
pub fn alone(test: impl FnOnce()) {
    if note().is_some() {
        test();
        exit();
    }
    Twin::start(&[]).succeeds();
}
