//! The requests that a guest has sent to its disk, read from its kernel's trace.

use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Its virtio type.
    pub kind: u32,
    pub offset: usize,
    pub bytes: usize,
}

/// A request, and how many others were in flight when the guest sent it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub request: Request,
    pub in_flight: usize,
}

pub struct Trace {
    pub steps: Vec<Step>,
}

impl Trace {
    pub fn parse(lines: &[String]) -> Self {
        let mut steps = Vec::new();
        let mut in_flight = Vec::new();
        for line in lines {
            let Some((event, fields)) = line.split_once(": ") else {
                continue;
            };
            let Some(request) = parse_request(fields) else {
                continue;
            };
            if event.ends_with("block_rq_issue") {
                steps.push(Step {
                    request,
                    in_flight: in_flight.len(),
                });
                in_flight.push(request);
            } else if let Some(at) = in_flight.iter().position(|&other| other == request) {
                in_flight.remove(at);
            }
        }
        assert!(!steps.is_empty(), "the guest has traced no request");
        Self { steps }
    }

    /// Figures for a report.
    pub fn summary(&self) -> [(&'static str, f64); 5] {
        let of_kind = |kind| {
            let requests = self.steps.iter().map(|step| step.request);
            requests.filter(move |request| request.kind == kind)
        };
        let written: usize = of_kind(VIRTIO_BLK_T_OUT).map(|write| write.bytes).sum();
        let beside: usize = self.steps.iter().map(|step| step.in_flight).sum();
        [
            ("reads", of_kind(VIRTIO_BLK_T_IN).count() as f64),
            ("writes", of_kind(VIRTIO_BLK_T_OUT).count() as f64),
            ("flushes", of_kind(VIRTIO_BLK_T_FLUSH).count() as f64),
            ("MiB written", written as f64 / f64::from(1 << 20)),
            ("mean depth", 1.0 + beside as f64 / self.steps.len() as f64),
        ]
    }
}

/// Reads fields such as `254,0 WS 8192 () 1234 + 16 [postgres]`. A completion lacks the length in bytes.
fn parse_request(fields: &str) -> Option<Request> {
    let (before, after) = fields.split_once(" () ")?;
    let flags = before.split(' ').nth(1)?;
    let mut numbers = after.split(' ').step_by(2);
    let sector: usize = numbers.next()?.parse().ok()?;
    let sectors: usize = numbers.next()?.parse().ok()?;

    // The kernel sends the flushes of a write as requests of their own.
    if flags == "FF" {
        return Some(Request {
            kind: VIRTIO_BLK_T_FLUSH,
            offset: 0,
            bytes: 0,
        });
    }
    let kind = match flags.trim_start_matches('F').chars().next()? {
        'R' => VIRTIO_BLK_T_IN,
        'W' => VIRTIO_BLK_T_OUT,
        _ => return None,
    };
    (sectors > 0).then(|| Request {
        kind,
        offset: sector * SECTOR_BYTES,
        bytes: sectors * SECTOR_BYTES,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_knows_how_many_others_were_in_flight() {
        let lines = [
            "# tracer: nop",
            "block_rq_issue: 254,0 WS 8192 () 64 + 16 [postgres]",
            "block_rq_issue: 254,0 RA 4096 () 8 + 8 [postgres]",
            "block_rq_complete: 254,0 WS () 64 + 16 [0]",
            "block_rq_complete: 254,0 RA () 8 + 8 [0]",
            "block_rq_issue: 254,0 FF 0 () 0 + 0 [kworker/0:1H]",
            "block_rq_complete: 254,0 FF () 18446744073709551615 + 0 [0]",
            "block_rq_complete: 254,0 WS () 0 + 0 [0]",
            "block_rq_issue: 254,0 WSM 4096 () 16 + 8 [jbd2/vda-8]",
        ];
        let steps = Trace::parse(&lines.map(String::from)).steps;
        let seen = steps
            .iter()
            .map(|step| (step.request.kind, step.request.offset, step.in_flight));
        let expected = [
            (VIRTIO_BLK_T_OUT, 32768, 0),
            (VIRTIO_BLK_T_IN, 4096, 1),
            (VIRTIO_BLK_T_FLUSH, 0, 0),
            (VIRTIO_BLK_T_OUT, 8192, 0),
        ];
        assert_eq!(Vec::from_iter(seen), expected);
    }
}
