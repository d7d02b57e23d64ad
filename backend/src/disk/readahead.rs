//! Spots sequential readers of cold blocks, and says what to read ahead of them.

use snapblk_cache::model::block::{Block, Extent};

/// How many sequential readers are followed at once.
const MAX_STREAMS: usize = 4;
const FIRST_DISTANCE_BLOCKS: u32 = 2;
/// 4 MiB.
const MAX_DISTANCE_BLOCKS: u32 = 1024;

/// One sequential reader.
#[derive(Clone, Copy, Debug)]
struct Stream {
    /// Where its next read would start.
    next: Block,
    /// Where the blocks that we have asked for end.
    fetched_until: Block,
    /// How many blocks ahead of the reader the next step reaches. It doubles with each step.
    distance: u32,
}

impl Stream {
    fn starting_after(read: Extent) -> Self {
        Self {
            next: read.end,
            fetched_until: read.end,
            distance: FIRST_DISTANCE_BLOCKS,
        }
    }

    /// Whether `read` belongs to this stream. Requests can overtake each other, so it may lie a
    /// little behind the reader, or anywhere in what has been read ahead.
    fn includes(&self, read: Extent) -> bool {
        self.next <= read.end + self.distance && read.start <= self.fetched_until
    }

    /// Moves past `read`. Returns more blocks to fetch once at most half the distance is left.
    fn advance(&mut self, read: Extent) -> Option<Extent> {
        if read.end <= self.next {
            return None;
        }
        self.next = read.end;
        self.fetched_until = self.fetched_until.max(read.end);
        if self.fetched_until - self.next > self.distance / 2 {
            return None;
        }

        let wanted = Extent {
            start: self.fetched_until,
            end: self.next + self.distance,
        };
        self.fetched_until = wanted.end;
        self.distance = (self.distance * 2).min(MAX_DISTANCE_BLOCKS);
        Some(wanted)
    }
}

/// The sequential readers of one disk.
#[derive(Debug, Default)]
pub struct Readahead {
    /// The most recently used comes first.
    streams: [Option<Stream>; MAX_STREAMS],
}

impl Readahead {
    /// Notes a read, and returns the blocks to read ahead of it, if any.
    ///
    /// Only a cold read starts a stream, so reading through cached blocks costs nothing.
    pub fn observe(&mut self, read: Extent, was_cold: bool) -> Option<Extent> {
        let includes_read =
            |stream: &Option<Stream>| stream.is_some_and(|stream| stream.includes(read));
        if let Some(at) = self.streams.iter().position(includes_read) {
            self.streams[..=at].rotate_right(1);
            let stream = self.streams[0].as_mut()?;
            return stream.advance(read);
        }

        if was_cold {
            // The new stream replaces the one that was used longest ago.
            self.streams.rotate_right(1);
            self.streams[0] = Some(Stream::starting_after(read));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cold_walk_is_read_ahead_in_growing_steps_without_gaps() {
        let mut readahead = Readahead::default();
        let steps: Vec<Extent> = (0..5000)
            .filter_map(|n| readahead.observe(Extent::new(Block(n), 1), n == 0))
            .collect();
        assert_eq!(steps[0], Extent::new(Block(2), 2));
        assert!(steps.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert!(steps.len() < 25, "{} reads", steps.len());
        assert!(steps.last().unwrap().end <= Block(5000 + MAX_DISTANCE_BLOCKS));
    }

    #[test]
    fn scattered_or_cached_reads_start_nothing() {
        let mut readahead = Readahead::default();
        assert!((0..99).all(|n| {
            readahead
                .observe(Extent::new(Block(n * 50), 1), true)
                .is_none()
        }));
        assert!((9000..9999).all(|n| readahead.observe(Extent::new(Block(n), 1), false).is_none()));
    }
}
