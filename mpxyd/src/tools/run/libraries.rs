//! Putting the libraries where the dynamic linker can load them.

use std::borrow::Cow;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

pub const VERBS: &str = "libibverbs.so.1";
pub const RDMACM: &str = "librdmacm.so.1";

const RDMACM_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/librdmacm.so.1"));

#[cfg(carries_verbs)]
fn verbs_bytes() -> Result<Cow<'static, [u8]>> {
    Ok(Cow::Borrowed(include_bytes!(env!("VERBS_LIBRARY"))))
}

#[cfg(not(carries_verbs))]
fn verbs_bytes() -> Result<Cow<'static, [u8]>> {
    let path = std::env::current_exe()?.with_file_name("libmpxy_verbs.so");
    fs::read(&path).map(Cow::Owned).with_context(|| {
        format!("a debug build needs {}: run `cargo build -p mpxy-verbs`", path.display())
    })
}

/// Writes the libraries into `chosen`, or into a folder of the user's that is named for their
/// contents, so that versions live side by side. Returns the folder.
pub fn install(chosen: Option<&Path>) -> Result<PathBuf> {
    let verbs = verbs_bytes()?;
    if let Some(folder) = chosen {
        fill(folder, &verbs).with_context(|| format!("cannot use {}", folder.display()))?;
        return Ok(folder.into());
    }
    let name = format!("verbs-{:016x}", xxhash_rust::xxh3::xxh3_64(&verbs));
    let mut refusals = String::new();
    for cache in caches() {
        let folder = cache.join(&name);
        match claim(&cache).and_then(|()| fill(&folder, &verbs)) {
            Ok(()) => return Ok(folder),
            Err(error) => refusals += &format!("\n    {}: {error:#}", cache.display()),
        }
    }
    bail!("found no place for the libraries: name one with --lib-dir{refusals}")
}

/// Best first. A home folder is often the same on all the hosts of a job.
fn caches() -> impl Iterator<Item = PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let home = folder("HOME").filter(|home| is_ours(home)).map(|home| home.join(".cache"));
    let own = [folder("XDG_CACHE_HOME").or(home), folder("XDG_RUNTIME_DIR")];
    let shared = [folder("TMPDIR").unwrap_or("/tmp".into()), "/var/tmp".into()];
    let own = own.into_iter().flatten().map(|parent| parent.join("mpxyd"));
    own.chain(shared.map(|parent| parent.join(format!("mpxyd-{}", geteuid()))))
}

fn is_ours(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.uid() == geteuid().as_raw())
}

/// Whoever can write to the folder can run code in the user's programs.
fn claim(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let found = folder.symlink_metadata()?;
    ensure!(found.is_dir() && found.uid() == geteuid().as_raw(), "it is not this user's folder");
    ensure!(found.mode() & 0o022 == 0, "other users can write to it");
    Ok(())
}

fn fill(folder: &Path, verbs: &[u8]) -> Result<()> {
    let unusable = |byte: &u8| b": ;$".contains(byte);
    ensure!(
        !folder.as_os_str().as_bytes().iter().any(unusable),
        "the dynamic linker takes no path with a space, a colon, a semicolon or a dollar sign"
    );
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    ensure!(!statvfs(folder)?.flags().contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
    for (name, bytes) in [(VERBS, verbs), (RDMACM, RDMACM_BYTES)] {
        let path = folder.join(name);
        if !fs::read(&path).is_ok_and(|found| found == bytes) {
            // Other ranks do the same at this moment, and running programs have the old file mapped.
            let mut new = tempfile::NamedTempFile::new_in(folder)?;
            new.write_all(bytes)?;
            new.as_file().set_permissions(Permissions::from_mode(0o644))?;
            new.persist(&path)?;
        }
        // Some programs try the name without a number first.
        match symlink(name, path.with_extension("")) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_library_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        fill(folder.path(), b"code").unwrap();
        fs::write(folder.path().join(VERBS), "cod").unwrap();
        fill(folder.path(), b"code").unwrap();
        assert_eq!(fs::read(folder.path().join("libibverbs.so")).unwrap(), b"code");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 4);
    }

    #[test]
    fn folders_that_others_control_or_the_linker_misreads_are_refused() {
        let parent = tempfile::tempdir().unwrap();
        let [open, link, own] = ["open", "link", "own"].map(|name| parent.path().join(name));
        claim(&own).unwrap();
        fs::create_dir(&open).unwrap();
        fs::set_permissions(&open, Permissions::from_mode(0o777)).unwrap();
        symlink(&own, &link).unwrap();
        assert!(claim(&open).is_err() && claim(&link).is_err());
        assert!(fill(&own.join("a b"), b"").unwrap_err().to_string().contains("space"));
    }
}
