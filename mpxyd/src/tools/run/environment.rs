//! The variables that make a program, and the libraries that it is built on, use mpxyd.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use super::libraries::{RDMACM, VERBS};

/// Set unless the user has. Left alone, these libraries would take TCP without a word.
const DEFAULTS: &[(&str, &str)] = &[
    ("UCX_TLS", "^tcp"),
    ("FI_PROVIDER", "verbs"),
    // In a process that has UCX too, its cache misses unmappings and hands out dead regions.
    // Registering pins nothing here, so it is cheap to do without.
    ("FI_MR_CACHE_MAX_COUNT", "0"),
    // Open MPI: UCX or else libfabric, and never its own transports. Debian turns both off.
    ("OMPI_MCA_pml", "ucx,cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_btl", "^tcp,openib,ofi,uct"),
    ("OMPI_MCA_osc", "^rdma"),
    // Its UCX layer otherwise wants to find a vendor's driver in sysfs.
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
];

/// Open MPI 4 and 5 put this command in front of each rank. So every host unpacks the libraries
/// and finds its daemon for itself.
const RANK_PREFIXES: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

pub type Variables = Vec<(&'static str, OsString)>;

/// What the variables are made from.
pub struct Setup {
    pub libraries: PathBuf,
    pub mpxyd: PathBuf,
    pub socket: Option<PathBuf>,
    pub chosen_folder: Option<PathBuf>,
    pub report: bool,
}

/// The entries of a search path.
fn entries<'a>(list: &'a OsStr, separators: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    list.as_bytes().split(|byte| separators.contains(byte)).filter(|_| !list.is_empty())
}

fn join<'a>(entries: impl Iterator<Item = &'a [u8]>, separator: u8) -> OsString {
    OsString::from_vec(entries.collect::<Vec<_>>().join(&separator))
}

impl Setup {
    /// What to set, given the `current` environment.
    pub fn variables(&self, current: impl Fn(&str) -> Option<OsString>) -> Variables {
        // Preloading outranks a program's own run path. The user's libraries stay first, as
        // allocators and sanitizers need, but for those of an outer `mpxyd run`.
        let ours = [VERBS, RDMACM].map(|name| self.libraries.join(name).into_os_string());
        let theirs = current("LD_PRELOAD").unwrap_or_default();
        let is_rival =
            |path: &[u8]| [VERBS, RDMACM].iter().any(|name| path.ends_with(name.as_bytes()));
        let theirs = entries(&theirs, b": ").filter(|path| !is_rival(path));
        let preload = join(theirs.chain(ours.iter().map(|path| path.as_bytes())), b':');

        let folder = self.libraries.as_os_str().as_bytes();
        let others = current("LD_LIBRARY_PATH").unwrap_or_default();
        let others = entries(&others, b":").filter(|other| *other != folder);
        let path = join([folder].into_iter().chain(others), b':');

        let mut variables = vec![("LD_PRELOAD", preload), ("LD_LIBRARY_PATH", path)];
        variables.extend(self.socket.clone().map(|socket| ("MPXYD_SOCKET", socket.into())));
        variables.extend(self.report.then(|| ("MPXYD_REPORT", "1".into())));
        let defaults = DEFAULTS.iter().map(|&(name, value)| (name, value.into()));
        let prefixes =
            self.rank_prefix().map(|prefix| RANK_PREFIXES.map(|name| (name, prefix.clone())));
        let defaults = defaults.chain(prefixes.into_iter().flatten());
        variables.extend(defaults.filter(|(name, _)| current(name).is_none()));
        variables
    }

    /// This command again. Open MPI cuts it at spaces, so there is none if a path has one.
    fn rank_prefix(&self) -> Option<OsString> {
        let mut words = vec![self.mpxyd.as_os_str(), "run".as_ref()];
        for (flag, path) in [("--socket", &self.socket), ("--lib-dir", &self.chosen_folder)] {
            if let Some(path) = path {
                words.extend([flag.as_ref(), path.as_os_str()]);
            }
        }
        words.extend(self.report.then_some(OsStr::new("--report")));
        words.push("--".as_ref());
        let words = words.into_iter().map(OsStr::as_bytes);
        words.clone().all(|word| !word.contains(&b' ')).then(|| join(words, b' '))
    }
}

/// The variables as commands for a POSIX shell.
pub fn script(variables: &Variables) -> Vec<u8> {
    let line = |(name, value): &(&str, OsString)| {
        let pieces: Vec<_> = value.as_bytes().split(|byte| *byte == b'\'').collect();
        [b"export ", name.as_bytes(), b"='", &pieces.join(&b"'\\''"[..]), b"'\n"].concat()
    };
    variables.iter().flat_map(line).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn variables(current: &[(&str, &str)]) -> HashMap<&'static str, OsString> {
        let (libraries, mpxyd, socket) = ("/l".into(), "/bin/mpxyd".into(), Some("/s".into()));
        let setup = Setup { libraries, mpxyd, socket, chosen_folder: None, report: false };
        let current: HashMap<_, _> = current.iter().copied().collect();
        setup.variables(|name| current.get(name).map(Into::into)).into_iter().collect()
    }

    #[test]
    fn an_empty_environment_gets_no_empty_entry_in_its_paths() {
        let set = variables(&[("LD_LIBRARY_PATH", "")]);
        assert_eq!(set["LD_LIBRARY_PATH"], "/l");
        assert_eq!(set["LD_PRELOAD"], "/l/libibverbs.so.1:/l/librdmacm.so.1");
        assert_eq!(set["OMPI_MCA_orte_fork_agent"], "/bin/mpxyd run --socket /s --");
    }

    #[test]
    fn the_users_settings_stay_and_an_outer_run_is_replaced() {
        let set = variables(&[
            ("LD_PRELOAD", "/old/libibverbs.so.1 jemalloc.so:/old/librdmacm.so.1"),
            ("LD_LIBRARY_PATH", "/mine:/l"),
            ("UCX_TLS", "rc"),
        ]);
        assert_eq!(set["LD_PRELOAD"], "jemalloc.so:/l/libibverbs.so.1:/l/librdmacm.so.1");
        assert_eq!(set["LD_LIBRARY_PATH"], "/l:/mine");
        assert!(!set.contains_key("UCX_TLS") && set.contains_key("FI_PROVIDER"));
    }

    #[test]
    fn a_shell_reads_back_what_was_printed() {
        let value = "it's $HOME `id` \\\n;";
        let script = [script(&vec![("X", value.into())]), b"printf %s \"$X\"".into()].concat();
        let shell =
            std::process::Command::new("sh").arg("-c").arg(OsString::from_vec(script)).output();
        assert_eq!(shell.unwrap().stdout, value.as_bytes());
    }
}
