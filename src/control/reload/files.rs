//! Notices when a set of files has new content that is safe to read.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// A file that is written in place may be incomplete, so it is used only after staying unchanged
/// for this long.
const SETTLE: Duration = Duration::from_millis(250);
/// Four times what a ConfigMap or a Secret can hold.
const LARGEST: u64 = 4 << 20;

/// Files that change together, such as a certificate and its key.
#[derive(Clone)]
pub(super) struct Files {
    pub(super) paths: Vec<PathBuf>,
    taken: Vec<Reading>,
    unsettled: Option<(Vec<Reading>, Instant)>,
}

/// The files' contents, or why one of them cannot be read.
pub(super) type Contents = Result<Vec<Vec<u8>>, Unreadable>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}: {why}", path.display())]
pub(super) struct Unreadable {
    path: PathBuf,
    /// As text, so that one reading can be compared with the next.
    pub(super) why: String,
}

#[derive(Clone, PartialEq)]
struct Reading {
    /// Where the symbolic links lead.
    target: Option<PathBuf>,
    modified: Option<SystemTime>,
    content: Result<Vec<u8>, Unreadable>,
}

impl Files {
    pub(super) fn open(paths: Vec<PathBuf>) -> Self {
        Self { taken: read_all(&paths), paths, unsettled: None }
    }

    pub(super) fn contents(&self) -> Contents {
        self.taken.iter().map(|reading| reading.content.clone()).collect()
    }

    /// Reads the files again, and says whether [`Self::contents`] changed.
    pub(super) fn refresh(&mut self) -> bool {
        let now = read_all(&self.paths);
        let pairs = || now.iter().zip(&self.taken);
        let changed = pairs().any(|(now, taken)| now.content != taken.content);
        // The kubelet writes a whole folder and then swaps one symlink, so such a change needs no
        // wait. A second read confirms that the swap did not happen between reading two of the
        // files.
        let swapped = changed
            && pairs().all(|(now, taken)| {
                now.target.is_some() && taken.target.is_some() && now.target != taken.target
            })
            && read_all(&self.paths) == now;
        let since = self
            .unsettled
            .take()
            .filter(|(seen, _)| *seen == now)
            .map_or_else(Instant::now, |(_, since)| since);
        if changed && !swapped && since.elapsed() < SETTLE {
            self.unsettled = Some((now, since));
            return false;
        }
        self.taken = now;
        changed
    }

    /// When a change that is waiting will have settled.
    pub(super) fn due(&self) -> Option<Instant> {
        self.unsettled.as_ref().map(|(_, since)| *since + SETTLE)
    }

    /// The folders to watch: each file's, and its symlink target's. A watch on the file itself
    /// would end when the file is replaced.
    pub(super) fn folders(&self) -> impl Iterator<Item = &Path> {
        let targets = self.taken.iter().filter_map(|reading| reading.target.as_ref());
        self.paths.iter().chain(targets).filter_map(|path| path.parent())
    }
}

fn read_all(paths: &[PathBuf]) -> Vec<Reading> {
    let reading = |path: &PathBuf| Reading {
        target: fs::canonicalize(path).ok(),
        modified: fs::metadata(path).and_then(|metadata| metadata.modified()).ok(),
        content: read(path)
            .map_err(|error| Unreadable { path: path.clone(), why: error.to_string() }),
    };
    paths.iter().map(reading).collect()
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe would block.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("this is not a regular file; name one"));
    }
    let mut content = Vec::new();
    if File::open(path)?.take(LARGEST + 1).read_to_end(&mut content)? as u64 > LARGEST {
        return Err(io::Error::other("the file is larger than 4 MiB; is it the right one?"));
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_file_written_in_place_is_not_read_half_way() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("f");
        fs::write(&path, "old").unwrap();
        let mut files = Files::open(vec![path.clone()]);
        for part in ["", "n", "new"] {
            fs::write(&path, part).unwrap();
            assert!(!files.refresh());
            tokio::time::advance(Duration::from_millis(249)).await;
            assert!(!files.refresh());
        }
        tokio::time::advance(Duration::from_millis(1)).await;
        assert!(files.refresh());
        assert_eq!(files.contents().unwrap(), [b"new"]);
        assert!(!files.refresh());
    }
}
