//! Spots sequential readers of cold blocks, and says what to read ahead of them.

use snapblk_cache::model::block::{BLOCK_BYTES, Block, Extent};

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
    /// The blocks that it has read, less those that it has skipped.
    credit: u32,
}

impl Stream {
    fn starting_after(read: Extent) -> Self {
        Self {
            next: read.end,
            fetched_until: read.end,
            credit: 0,
        }
    }

    /// How many blocks ahead of the reader the next step reaches. It grows only as far as the blocks get used.
    fn distance(&self) -> u32 {
        (2 * self.credit).clamp(FIRST_DISTANCE_BLOCKS, MAX_DISTANCE_BLOCKS)
    }

    /// Whether `read` belongs to this stream. Requests can overtake each other, so it may lie a
    /// little behind the reader, or anywhere in what has been read ahead.
    fn includes(&self, read: Extent) -> bool {
        self.next <= read.end + self.distance() && read.start <= self.fetched_until
    }

    /// Moves past `read`. Returns more blocks to fetch once at most half the distance is left.
    fn advance(&mut self, read: Extent, wasted_blocks: &mut u64) -> Option<Extent> {
        let skipped = read.start.0.saturating_sub(self.next.0);
        *wasted_blocks += u64::from(skipped);
        self.credit = (self.credit + read.blocks())
            .saturating_sub(skipped)
            .min(MAX_DISTANCE_BLOCKS);
        if read.end <= self.next {
            // It was only overtaken.
            *wasted_blocks = wasted_blocks.saturating_sub(read.blocks().into());
            return None;
        }
        self.next = read.end;
        self.fetched_until = self.fetched_until.max(read.end);
        if self.fetched_until - self.next > self.distance() / 2 {
            return None;
        }

        let wanted = Extent {
            start: self.fetched_until,
            end: self.next + self.distance(),
        };
        self.fetched_until = wanted.end;

        Some(wanted)
    }
}

/// The sequential readers of one disk.
#[derive(Debug, Default)]
pub struct Readahead {
    /// The most recently used comes first.
    streams: [Option<Stream>; MAX_STREAMS],
    /// The blocks that were read ahead, and that their readers have skipped or left behind.
    wasted_blocks: u64,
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
            return stream.advance(read, &mut self.wasted_blocks);
        }

        if was_cold {
            // The new stream replaces the one that was used longest ago.
            self.streams.rotate_right(1);
            if let Some(ended) = self.streams[0].replace(Stream::starting_after(read)) {
                self.wasted_blocks += u64::from(ended.fetched_until - ended.next);
            }
        }
        None
    }

    /// Notes a read that needed no layer's file, so that its blocks do not count as skipped.
    #[inline]
    pub fn observe_cached(&mut self, read: Extent) {
        if let Some(stream) = &mut self.streams[0]
            && stream.next == read.start
        {
            stream.next = read.end;
            stream.fetched_until = stream.fetched_until.max(read.end);
        }
    }

    /// How much has been read in vain since the last call.
    #[inline]
    pub fn take_wasted_bytes(&mut self) -> u64 {
        std::mem::take(&mut self.wasted_blocks) * BLOCK_BYTES as u64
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
    fn a_reader_that_skips_most_blocks_gets_few_and_is_charged_for_them() {
        let mut readahead = Readahead::default();
        let mut next = Block(0);
        let mut fetched_blocks = 0;
        for _ in 0..15 {
            let read = Extent::new(next, 1);
            let wanted = readahead.observe(read, true);
            fetched_blocks += wanted.map_or(0, Extent::blocks);
            // It goes on after all that has been read ahead.
            next = wanted.map_or(read.end, |wanted| wanted.end);
        }
        assert!((1..=30).contains(&fetched_blocks), "{fetched_blocks}");
        assert!(
            readahead.take_wasted_bytes() >= u64::from(fetched_blocks - 2) * BLOCK_BYTES as u64
        );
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
