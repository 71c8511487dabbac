//! Where `recv` writes. A file gets its name only once it is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::unistd::linkat;
use tempfile::TempPath;

use super::transfer::widen_pipe;

/// An output that is being written. Dropped, it leaves no file behind.
pub struct Destination {
    file: File,
    /// `None` for a pipe or a device, which takes the bytes as they come.
    name: Option<PathBuf>,
    /// The stand-in name, where the system has no nameless files.
    partial: Option<TempPath>,
}

impl Destination {
    /// Prepares to write `path`; `-` is standard output.
    pub fn open(path: &Path) -> io::Result<Self> {
        let stream = |file| {
            widen_pipe(&file);
            Self { file, name: None, partial: None }
        };
        if path == Path::new("-") {
            return Ok(stream(crate::stdio::output()?));
        }
        let (name, old) = match fs::metadata(path) {
            Ok(old) if old.is_file() => (fs::canonicalize(path)?, Some(old.permissions())),
            Ok(_) => return File::options().write(true).open(path).map(stream),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            Err(_) if path.as_os_str().as_bytes().ends_with(b"/") => Err(Errno::EISDIR)?,
            Err(_) => (std::path::absolute(path)?, None),
        };
        let (file, partial) = match nameless(folder_of(&name)) {
            Some(file) => (file, None),
            None => {
                let mut builder = partial_name();
                builder.permissions(Permissions::from_mode(0o666));
                let (file, partial) = builder.tempfile_in(folder_of(&name))?.into_parts();
                (file, Some(partial))
            }
        };
        if let Some(old) = old {
            file.set_permissions(Permissions::from_mode(old.mode() & 0o777))?;
        }
        Ok(Self { file, name: Some(name), partial })
    }

    /// Appends.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    /// Puts the file on disk, then under its name, in place of any older one.
    pub fn commit(self) -> io::Result<()> {
        let Some(name) = self.name else { return Ok(()) };
        self.file.sync_data()?;
        let link = |to: &Path| {
            let from = proc_path(&self.file);
            Ok(linkat(AT_FDCWD, &from, AT_FDCWD, to, AtFlags::AT_SYMLINK_FOLLOW)?)
        };
        let partial = match self.partial {
            Some(partial) => partial,
            None => partial_name().make_in(folder_of(&name), link)?.into_temp_path(),
        };
        Ok(partial.persist(name)?)
    }
}

fn folder_of(name: &Path) -> &Path {
    name.parent().unwrap_or(name)
}

fn partial_name() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".mpxyd-").suffix(".part");
    builder
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A file that vanishes however the process ends. Giving it a name later takes `/proc`.
fn nameless(folder: &Path) -> Option<File> {
    let file = File::options().write(true).custom_flags(OFlag::O_TMPFILE.bits()).open(folder);
    file.ok().filter(|file| proc_path(file).exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_file_stays_until_the_commit_and_passes_its_mode_on() {
        let folder = tempfile::tempdir().unwrap();
        let (path, link) = (folder.path().join("file"), folder.path().join("link"));
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        for commit in [false, true] {
            let mut destination = Destination::open(&link).unwrap();
            destination.write(b"new").unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"old");
            if commit {
                destination.commit().unwrap();
            }
        }
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn a_hopeless_name_is_refused_before_any_data() {
        let folder = tempfile::tempdir().unwrap();
        for name in [".", "new/", "missing/file"] {
            assert!(Destination::open(&folder.path().join(name)).is_err(), "{name}");
        }
    }
}
