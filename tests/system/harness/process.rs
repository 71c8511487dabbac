//! Child processes that cannot hang a test or outlive it.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, SysconfVar, sysconf};

use super::{Scratch, wait_for, wait_until};

const ROLE: &str = "MPXYD_TEST_ROLE";

/// The `mpxyd` under test.
pub fn program() -> PathBuf {
    match std::env::var_os("MPXYD_BIN_DIR") {
        Some(folder) => {
            let root = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..");
            root.join(folder).join("mpxyd")
        }
        None => env!("CARGO_BIN_EXE_mpxyd").into(),
    }
}

/// A command line for `mpxyd`, untouched by the caller's own daemon settings.
pub fn mpxyd() -> Command {
    let mut command = Command::new(program());
    command.env_remove("MPXYD_SOCKET").env_remove("NOTIFY_SOCKET").env_remove("JOURNAL_STREAM");
    command
}

/// A command that runs the current test again in a new process, where [`role`] returns `role`.
/// Call it from the test's own thread.
pub fn respawn(role: &str) -> Command {
    let thread = std::thread::current();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", thread.name().expect("a test's thread"), "--nocapture", "--quiet"]);
    command.env(ROLE, role);
    command
}

/// In a process made by [`respawn`], the part that it is to play.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// Runs a command to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    Process::spawn(command).finish()
}

/// How a process ended, and what it wrote.
#[derive(Debug)]
pub struct Output {
    /// Its command line.
    pub command: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Requires exit status 0.
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }

    /// Requires a failure of the program's own choosing, with `text` on standard error.
    #[track_caller]
    pub fn fails_with(self, text: &str) -> Self {
        let orderly = self.status.code().is_some_and(|code| code != 0 && code != 101);
        assert!(orderly && self.stderr.contains(text), "expected a failure with {text:?}: {self}");
        self
    }

    /// Requires success, and reads standard output as JSON.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        let output = self.succeeds();
        serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output}"))
    }
}

impl std::fmt::Display for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "{command} ended with {status}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

/// A running process. It is killed when dropped, and its output is shown if the test failed.
pub struct Process {
    child: Child,
    command: String,
    folder: Scratch,
    reported: bool,
}

impl Process {
    /// Starts `command` with no input. The command is used up.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with(command, Some(Stdio::null()), None)
    }

    /// The same with standard input or output of the caller's choice. `None` means a pipe for
    /// input, and capture for output.
    #[track_caller]
    pub fn spawn_with(command: &mut Command, stdin: Option<Stdio>, stdout: Option<Stdio>) -> Self {
        let folder = Scratch::new();
        let capture = |name| Stdio::from(File::create(folder.path(name)).unwrap());
        let mut command = std::mem::replace(command, Command::new(""));
        command.stdin(stdin.unwrap_or_else(Stdio::piped));
        command.stdout(stdout.unwrap_or(capture("stdout"))).stderr(capture("stderr"));
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let text = Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" ");
        let child = spawn_tied(command).unwrap_or_else(|error| panic!("{text}: {error}"));
        Self { child, command: text, folder, reported: false }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The pipe to its input.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("a pipe for input")
    }

    /// The pipe from its output.
    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().expect("a pipe for output")
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.captured("stdout")
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.captured("stderr")
    }

    fn captured(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path(name)).unwrap()).into_owned()
    }

    /// Waits until it has written `text` to either stream. It must not end without doing so.
    #[track_caller]
    pub fn wait_for_text(&mut self, text: &str) {
        wait_until(&format!("{text:?} from {}", self.command), || {
            let running = self.is_running();
            let found = self.stderr().contains(text) || self.stdout().contains(text);
            assert!(found || running, "{} ended without writing {text:?}", self.command);
            found
        });
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Sends it a signal, unless it has ended. After SIGSTOP, waits until it has stopped.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill(Pid::from_raw(self.pid().cast_signed()), signal).unwrap();
            if signal == Signal::SIGSTOP {
                super::wait_until("every thread to stop", || self.is_stopped());
            }
        }
    }

    fn is_stopped(&self) -> bool {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
        let states = threads
            .flatten()
            .flat_map(|thread| std::fs::read_to_string(thread.path().join("stat")));
        states.into_iter().all(|stat| {
            stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['T', 'Z']))
        })
    }

    /// Whether it has a thread of this name that runs, or waits for a processor or the disk.
    pub fn is_busy(&self, thread: &str) -> bool {
        let Ok(threads) = fs::read_dir(format!("/proc/{}/task", self.pid())) else { return false };
        let stats = threads.flatten().flat_map(|task| fs::read_to_string(task.path().join("stat")));
        let busy = ["R", "D"].map(|state| format!("({thread}) {state}"));
        stats.into_iter().any(|stat| busy.iter().any(|busy| stat.contains(busy)))
    }

    /// `kill -9`, and waits until it is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("the end of {}", self.command), || self.child.try_wait().unwrap())
    }

    /// Waits for its end, and collects what it wrote.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let status = self.wait();
        self.reported = true;
        let command = self.command.clone();
        Output { command, status, stdout: self.stdout(), stderr: self.stderr() }
    }

    /// How many descriptors it has open.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// How many memory mappings it has.
    pub fn mappings(&self) -> usize {
        self.proc_file("maps").lines().count()
    }

    /// Its resident memory in bytes, shared pages included.
    pub fn resident_bytes(&self) -> u64 {
        let rollup = self.proc_file("smaps_rollup");
        let line = rollup.lines().find_map(|line| line.strip_prefix("Rss:")).expect("Rss");
        1024 * line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    }

    /// The processor time that it has used.
    pub fn cpu_time(&self) -> Duration {
        let stat = self.proc_file("stat");
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        let ticks: u32 = fields.skip(11).take(2).map(|field| field.parse::<u32>().unwrap()).sum();
        let per_second = sysconf(SysconfVar::CLK_TCK).unwrap().unwrap();
        Duration::from_secs(ticks.into()) / u32::try_from(per_second).unwrap()
    }

    fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.pid())).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() && !self.reported {
            let text = self.stdout() + &self.stderr();
            let lines: Vec<_> = text.lines().collect();
            let tail = lines[lines.len().saturating_sub(60)..].join("\n");
            eprintln!("--- the last output of {}\n{tail}", self.command);
        }
    }
}

/// Starts a child that the kernel kills when the test binary dies. That signal is tied to the
/// thread that forked, so one lasting thread starts every child.
fn spawn_tied(mut command: Command) -> io::Result<Child> {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (orders, queue) = mpsc::channel::<Order>();
        std::thread::spawn(move || {
            for (mut command, answer) in queue {
                let child = command.spawn();
                drop(command);
                let _ = answer.send(child);
            }
        });
        orders
    });
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let (answer, child) = mpsc::channel();
    SPAWNER.send((command, answer)).unwrap();
    child.recv().unwrap()
}
