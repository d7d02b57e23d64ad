//! Spots sequential readers of cold blocks, and says what to read ahead of them.

use snapblk_cache::model::block::{Block, Extent};

const STREAMS: usize = 4;
const FIRST_WINDOW_BLOCKS: u32 = 2;
/// 4 MiB.
const MAX_WINDOW_BLOCKS: u32 = 1024;

#[derive(Clone, Copy, Debug, Default)]
struct Stream {
    /// Where its next read would start.
    next: Block,
    /// Where the blocks that we have asked for end.
    ahead: Block,
    window: u32,
}

#[derive(Debug, Default)]
pub struct Readahead {
    /// The most recently used first.
    streams: [Option<Stream>; STREAMS],
}

impl Readahead {
    /// Notes a read. Only a cold one starts a stream, so a walk through cached blocks costs nothing.
    pub fn observe(&mut self, read: Extent, cold: bool) -> Option<Extent> {
        let continues = |stream: &Option<Stream>| {
            stream.is_some_and(|stream| {
                stream.next <= read.end + stream.window && read.start <= stream.ahead
            })
        };
        let Some(at) = self.streams.iter().position(continues) else {
            if cold {
                self.streams.rotate_right(1);
                self.streams[0] = Some(Stream {
                    next: read.end,
                    ahead: read.end,
                    window: FIRST_WINDOW_BLOCKS,
                });
            }
            return None;
        };
        self.streams[..=at].rotate_right(1);
        let stream = self.streams[0].as_mut()?;
        if read.end <= stream.next {
            return None;
        }
        (stream.next, stream.ahead) = (read.end, stream.ahead.max(read.end));
        if stream.ahead - stream.next > stream.window / 2 {
            return None;
        }
        let wanted = Extent {
            start: stream.ahead,
            end: stream.next + stream.window,
        };
        (stream.ahead, stream.window) = (wanted.end, (stream.window * 2).min(MAX_WINDOW_BLOCKS));
        Some(wanted)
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
        assert!(steps.last().unwrap().end <= Block(5000 + MAX_WINDOW_BLOCKS));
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
