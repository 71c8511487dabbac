//! The command line.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use proxy_io::gateway::Keys;

use crate::admin::{DrainArgs, StatusArgs, UpgradeArgs};
pub use crate::config::ConfigArgs;
use crate::daemon::DaemonArgs;
use crate::doctor::DoctorArgs;
use crate::manual::Document;

/// An RDMA proxy for processes that cannot drive the network adapter.
///
/// Without a command, mpxyd is the daemon. It detaches, and returns once it is ready.
#[derive(Debug, Parser)]
#[command(name = "mpxyd", version, args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(flatten)]
    daemon: DaemonArgs,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Debug, Subcommand)]
enum Command {
    #[command(flatten)]
    Tool(crate::tools::Command),
    /// Show a running daemon's ports, clients, connections and counters
    Status(StatusArgs),
    /// Make a daemon refuse new clients, and wait for the old ones to leave
    Drain(DrainArgs),
    /// Replace a daemon by the program now at its path, and keep its clients and connections
    Upgrade(UpgradeArgs),
    /// Check the settings, and print those in effect
    CheckConfig(ConfigArgs),
    /// Say what this host has and lacks, and how to mend it
    Doctor(DoctorArgs),
    /// Write a new secret for the key_file setting
    Keygen {
        /// The file to create
        file: PathBuf,
    },
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print a document that is made from the program's own tables
    #[command(hide = true)]
    Generate { document: Document },
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        if matches!(
            self,
            Self::Status(_) | Self::CheckConfig(_) | Self::Doctor(_) | Self::Completions { .. }
        ) {
            // Their output is all that they are for.
            crate::stdio::output()?;
        }
        match self {
            Self::Tool(tool) => tool.run(),
            Self::Status(args) => args.run(),
            Self::Drain(args) => args.run(),
            Self::Upgrade(args) => args.run(),
            Self::Doctor(args) => args.run(),
            Self::CheckConfig(args) => {
                let config = args.load()?;
                config.validate()?;
                config.fabric_options()?;
                Ok(write!(io::stdout(), "{config}")?)
            }
            Self::Keygen { file } => {
                crate::stdio::survive_file_size_limit()?;
                Keys::create_file(&file)?;
                eprintln!("wrote {}; copy it to every peer, and set key_file", file.display());
                Ok(())
            }
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "mpxyd", &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
            Self::Generate { document } => Ok(document.write(Cli::command(), &mut io::stdout())?),
        }
    }
}

/// Whether all that happened is that the reader of our output left, as in `mpxyd status | head`.
/// A failure that lost data carries a context, and so is not this.
fn reader_left(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
    error.chain().count() == 1 && cause == Some(io::ErrorKind::BrokenPipe)
}

/// Runs the program. A failure is told on standard error, and gives exit status 1.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = match cli.command {
        Some(command) => command.run(),
        None => cli.daemon.run(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if !reader_left(&error) {
        let _ = writeln!(io::stderr(), "mpxyd: {error:#}");
    }
    ExitCode::FAILURE
}
