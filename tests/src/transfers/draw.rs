//! Drawing a transfer at random.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::conversions::TYPES;
use super::job::FILL_SIZES;
use super::{Call, Kind, Transfer};
use crate::data::{MIB, log_uniform, pick};

const WIDEST_ROW: usize = MIB;
const MOST_PIECES: usize = 100_000;

impl Call {
    /// A transfer that depends on the arguments alone. Its size, which for a conversion is that of the wider end,
    /// and its rows are log-uniform. In half of the draws everything is aligned.
    pub fn draw(self, seed: u32, index: u32, sizes: RangeInclusive<usize>) -> Transfer {
        let salt = Rng::with_seed(self as u64).u64(..);
        let rng = &mut Rng::with_seed(salt ^ (u64::from(seed) << 32 | u64::from(index)));
        let (bytes, is_aligned) = (log_uniform(rng, *sizes.start(), *sizes.end()), rng.bool());
        let (kind, mut draw) = (self.kind(), Transfer::plain(self, 1, 1));

        // What the sizes and the addresses at each end must be multiples of.
        let mut units = [1; 2];
        match kind {
            Kind::Plain => {}
            Kind::Fill => {
                draw.width = pick(rng, FILL_SIZES);
                units[0] = 1 << draw.width.trailing_zeros().min(3);
            }
            Kind::Conversion => {
                let to = rng.usize(..4);
                let from = (to + rng.usize(1..TYPES.len())) % TYPES.len();
                draw.types = Some([TYPES[to], TYPES[from]]);
                units = [to, from].map(|it| TYPES[it].bits() / 8);
                draw.seed = usize::from(from >= 6 && self != Call::ReadAs && rng.bool());
            }
            Kind::Array => {
                let order = pick(rng, [0, 1, 1, 2, 3, 4, 5]);
                draw.view = [
                    1 << rng.u32(..4),
                    order,
                    [0, 0, 0, rng.usize(..8)][rng.usize(..4)],
                ];
                units = [draw.view[0]; 2];
            }
            Kind::Window | Kind::List => {}
        }
        if matches!(kind, Kind::Window | Kind::List | Kind::Array) {
            let width = log_uniform(rng, 1, WIDEST_ROW.min(bytes / 2).max(1));
            draw.width = if is_aligned {
                1 << width.ilog2()
            } else {
                width
            }
            .next_multiple_of(units[0]);
        }
        let each = draw.width.max(units[0]).max(units[1]);
        draw.rows = (bytes / each).max(1);
        if is_aligned && draw.rows > 256 {
            draw.rows -= draw.rows % 256;
        }
        if kind == Kind::List {
            draw.rows = draw.rows.min(MOST_PIECES);
        }
        if matches!(kind, Kind::Window | Kind::Array) && rng.u8(..4) == 0 {
            draw.layers = log_uniform(rng, 1, draw.rows);
            draw.rows -= draw.rows % draw.layers;
        }
        if matches!(kind, Kind::List | Kind::Fill) {
            draw.seed = rng.usize(1..10_000);
        }

        let has_gaps = match self {
            Call::DownloadMany => [false, true],
            Call::UploadArray => [false, draw.view[1] == 0 || rng.bool()],
            Call::ReadArray => [draw.view[1] == 0 || rng.bool(), false],
            _ if kind == Kind::List => [true; 2],
            _ if kind == Kind::Window => pick(rng, [[true, true], [true, false], [false, true]]),
            _ => [false; 2],
        };
        for end in 0..2 {
            let unit = if is_aligned {
                draw.width.min(256)
            } else {
                units[end]
            };
            let gap = if has_gaps[end] {
                unit * rng.usize(1..=draw.width / unit)
            } else {
                0
            };
            draw.pitches[end] = draw.width + gap;
            if !is_aligned && (end == 1 || !self.allocates()) {
                draw.starts[end] = units[end] * rng.usize(..16);
            }
        }
        draw
    }
}

impl Transfer {
    /// With no gaps and no options.
    pub(super) fn plain(call: Call, rows: usize, width: usize) -> Self {
        Self {
            call,
            rows,
            width,
            pitches: [width; 2],
            starts: [0; 2],
            layers: 1,
            view: [1, 0, 0],
            types: None,
            seed: 0,
        }
    }
}
