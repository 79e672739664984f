//! Peers as child processes.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::Value;
use ud_tests::world::DEVICES_VARIABLE;

/// Where `rigs/install` has put its programs, if not in the temporary folder.
const RIGS_VARIABLE: &str = "UD_TEST_RIGS";

#[derive(Clone, Copy, Debug)]
pub enum Program {
    Ours,
    Ucx(&'static str),
}

impl Program {
    fn path(self) -> PathBuf {
        let Self::Ucx(version) = self else { return env!("CARGO_BIN_EXE_ud-peer").into() };
        let folder = env::var_os(RIGS_VARIABLE).map_or_else(env::temp_dir, PathBuf::from);
        folder.join(format!("ucx-peer-{version}"))
    }
}

/// What both sides of an exchange agree on.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub endpoints: u64,
    pub messages: u64,
    /// The share that the shared-memory device loses. Other devices must be made lossy outside.
    pub loss: f64,
}

impl Load {
    pub const fn new(endpoints: u64, messages: u64) -> Self {
        Self { endpoints, messages, loss: 0.0 }
    }

    pub fn total(self) -> u64 {
        self.endpoints * self.messages
    }
}

/// The file in which side 0 or 1 publishes its address.
pub fn address_file(folder: &Path, side: usize) -> PathBuf {
    folder.join(format!("address-{side}"))
}

/// A peer that ends by itself within its own time limit, or when this is dropped.
pub struct Process {
    program: Program,
    load: Load,
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    pub fn start(program: Program, folder: &Path, side: usize, load: Load, mode: &str) -> Self {
        let devices = env::var(DEVICES_VARIABLE).expect("UD_TEST_DEVICES names verbs devices");
        let device = devices.split(',').cycle().nth(side).unwrap();
        let [stdout, stderr] = ["out", "err"].map(|name| folder.join(format!("{name}-{side}")));
        let mut command = Command::new(program.path());
        command
            .arg(device)
            .args([address_file(folder, side), address_file(folder, 1 - side)])
            .args([&load.endpoints.to_string(), &load.messages.to_string(), mode])
            .env("SHMVERBS_LOSS", load.loss.to_string())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap());
        if let Program::Ucx(version) = program {
            // By default a failed assertion may wait for a debugger.
            command.env("UCX_HANDLE_ERRORS", "none");
            if load.loss > 0.0 {
                command.env("UCX_UD_TIMER_TICK", "1ms");
            }
            if version == "1.13" && device.starts_with("rxe") {
                command.env("UCX_IB_GID_INDEX", "1").env("UCX_UD_VERBS_ETH_DGID_CHECK", "n");
            }
        }
        let child = command.spawn().unwrap_or_else(|why| {
            panic!("{}: {why}; run tests/rigs/install", program.path().display())
        });
        Self { program, load, child, stdout, stderr }
    }

    /// Whether it has ended. Panics if it failed, or lacks a message.
    pub fn has_succeeded(&mut self) -> bool {
        let Some(status) = self.child.try_wait().unwrap() else { return false };
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|f| fs::read_to_string(f).unwrap());
        assert!(status.success(), "{:?}: {status}\n{stdout}{stderr}", self.program);
        assert!(!stdout.contains("ERROR"), "{:?} complains:\n{stdout}", self.program);
        assert_eq!(report(&stdout)["received"], self.load.total());
        true
    }

    /// What our peer counted.
    pub fn counters(&self) -> Value {
        report(&fs::read_to_string(&self.stderr).unwrap())
    }
}

/// The line of JSON among any warnings.
fn report(output: &str) -> Value {
    let line = output.lines().find(|line| line.starts_with('{'));
    serde_json::from_str(line.expect("the peer reports")).unwrap()
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
