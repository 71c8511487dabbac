//! The programs that use a daemon through the client library: `run`, `send`, `recv`, `bench` and `demo`.

mod bench;
mod channel;
mod demo;
mod destination;
mod endpoint;
mod peer_user;
mod recv;
mod rig;
mod run;
mod send;
mod transfer;

use std::ffi::OsString;

/// The tools' commands.
#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Run an unmodified libibverbs or librdmacm program through the daemon
    Run(run::Args),
    /// Send a file to `mpxyd recv` behind another daemon
    Send(send::Args),
    /// Receive one file from `mpxyd send`
    Recv(recv::Args),
    /// Measure bandwidth, message rate or latency, and check the data
    Bench(bench::Args),
    /// Start two daemons, move a file between them, and show what happened
    Demo(demo::Args),
    /// One of the processes of `bench`
    #[command(hide = true)]
    BenchJob {
        /// What to do, in JSON
        job: String,
    },
    /// Run a command line of mpxyd that ends when its parent does
    #[command(hide = true)]
    Tied {
        /// The parent's process id
        parent: i32,
        /// The command line
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
}

impl Command {
    /// Runs the tool.
    ///
    /// # Errors
    /// Whatever kept it from doing its whole job, in words for its user.
    pub fn run(self) -> anyhow::Result<()> {
        crate::stdio::survive_file_size_limit()?;
        match self {
            Self::Run(args) => args.run(),
            Self::Send(args) => send::run(&args),
            Self::Recv(args) => recv::run(&args),
            Self::Bench(args) => bench::run(&args),
            Self::Demo(args) => demo::run(&args),
            Self::BenchJob { job } => bench::run_job(&job),
            Self::Tied { parent, arguments } => rig::exec_tied(parent, &arguments),
        }
    }
}
