//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};

/// An RDMA proxy for processes that cannot drive the network adapter.
///
/// Without a command, mpxyd is the daemon.
#[derive(Debug, Parser)]
#[command(name = "mpxyd", version, args_conflicts_with_subcommands = true)]
pub struct Cli {
    #[command(flatten)]
    config: ConfigArgs,
    #[command(subcommand)]
    command: Option<Command>,
}

/// Where the settings come from.
#[derive(Clone, Debug, Default, Args)]
pub struct ConfigArgs {
    /// Read the settings from FILE [default: /etc/mpxyd.conf, if it exists]
    #[arg(short = 'O', long = "config", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Override one setting; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Completions { shell } => {
                clap_complete::generate(shell, &mut Cli::command(), "mpxyd", &mut std::io::stdout());
                Ok(())
            }
        }
    }
}

/// Runs the program. A failure is one line on standard error, and exit status 1.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let result = match cli.command {
        Some(command) => command.run(),
        None => Cli::command().print_help().map_err(Into::into),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mpxyd: {error:#}");
            ExitCode::FAILURE
        }
    }
}
