//! Unzips a log, unless it is a small file that would take minutes to read.

use std::io::{self, BufRead, Read, Take};

use flate2::bufread::MultiGzDecoder;

/// Logs shrink to between a tenth and a fiftieth.
const MAX_RATIO: u64 = 100;
const ALWAYS_READ: u64 = 4 << 20;

pub(super) struct Gzip<R> {
    /// `Take` counts what has been read.
    decoder: MultiGzDecoder<Take<R>>,
    unzipped: u64,
}

impl<R: BufRead> Gzip<R> {
    pub(super) fn new(reader: R) -> Self {
        Self { decoder: MultiGzDecoder::new(reader.take(u64::MAX)), unzipped: 0 }
    }
}

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self
            .decoder
            .read(buffer)
            .map_err(|it| io::Error::other(format!("{it}; is it whole?")))?;
        self.unzipped += count as u64;
        if self.unzipped > ALWAYS_READ + MAX_RATIO * (u64::MAX - self.decoder.get_ref().limit()) {
            return Err(io::Error::other(format!(
                "this unzips to over {MAX_RATIO} times its size, which no log does; to read it anyway, pipe it through zcat"
            )));
        }
        Ok(count)
    }
}
