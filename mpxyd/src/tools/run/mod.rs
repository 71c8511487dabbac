//! `mpxyd run`: starts an unmodified verbs program with our libibverbs and librdmacm.

mod environment;
mod libraries;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::{self, Command};

use anyhow::{Context, Result, anyhow};
use mix_client::{OpenOptions, raw};

use self::environment::Setup;

/// The arguments of `mpxyd run`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The daemon's socket [default: $MPXYD_SOCKET, the user's own, then /run/mpxyd/mpxyd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where to put the libraries [default: in the user's cache folder]
    #[arg(long, value_name = "FOLDER")]
    lib_dir: Option<PathBuf>,
    /// Have each process say, as it ends, how much it moved through mpxyd
    #[arg(long)]
    report: bool,
    /// Run nothing, and print the variables as commands for a shell. Needs no daemon
    #[arg(long, conflicts_with = "program")]
    print_env: bool,
    /// The program and its arguments
    #[arg(required_unless_present = "print_env", trailing_var_arg = true)]
    program: Vec<OsString>,
}

impl Args {
    /// Returns only on failure, or after `--print-env`.
    pub fn run(self) -> Result<()> {
        // The program may change its folder.
        let socket = self.socket.map(path::absolute).transpose()?;
        let chosen_folder = self.lib_dir.map(path::absolute).transpose()?;
        if !self.print_env {
            check_daemon(socket.clone())?;
        }
        let setup = Setup {
            libraries: libraries::install(chosen_folder.as_deref())?,
            mpxyd: std::env::current_exe().context("cannot find this program's own file")?,
            socket,
            chosen_folder,
            report: self.report,
        };
        let variables = setup.variables(|name| std::env::var_os(name));
        let Some((program, arguments)) = self.program.split_first() else {
            return Ok(io::stdout().write_all(&environment::script(&variables))?);
        };
        let error = Command::new(program).args(arguments).envs(variables).exec();
        let _ = writeln!(io::stderr(), "mpxyd: cannot run {}: {error}", program.display());
        // As a shell does.
        process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
    }
}

/// Without a daemon the program would find no device, and might go on without one.
fn check_daemon(socket: Option<PathBuf>) -> Result<()> {
    let mut options = OpenOptions::default().name("mpxyd run");
    options.socket = socket;
    raw::Client::open(&options).map(drop).map_err(|error| match error.kind() {
        mix_client::ErrorKind::NoDaemon => anyhow!(
            "{error}\nThe command `mpxyd` starts one for this host. To reach others too:\n    \
             mpxyd --set listen=ADDRESS:7468 --set key_file=FILE"
        ),
        _ => error.into(),
    })
}
