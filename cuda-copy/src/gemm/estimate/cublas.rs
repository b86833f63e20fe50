//! The time of cuBLAS, which hides its kernels. It counts as having one for each of three tiles, and taking
//! the fastest.

use cuda_copy_kernels::gemm::Input;

use super::{Card, LAUNCH, NEXT_LAUNCH, Work, overlapped};

/// A call takes so much longer than a launch of ours.
const CALL: f32 = 2.5;
/// A lone product has its sums split into parts of about so many terms. A batch has not.
const SPLIT_TERMS: u32 = 384;
/// The clocks for each term in the grouped call, which takes a whole sum in one large tile. Aligned 16-bit
/// floats have a kernel there that keeps up with memory.
const GROUPED_TERM: f32 = 150.0;

/// A complex term takes so many times as long as a real one.
const COMPLEX: f32 = 3.5;

/// The kernels for one type.
struct Kernels {
    /// How many times as long as memory's peak rate they take, for a lone product and for a batch.
    of_peak: [f32; 2],
    /// From the smallest: the longer side and the shorter, and the clocks of a multiprocessor for the tile and for
    /// each of its terms.
    tiles: [([u32; 2], [f32; 2]); 3],
    /// The clocks for each term in a block that runs alone.
    alone: f32,
}

/// Where all lines start at multiples of 16 bytes.
const ALIGNED_HALVES: Kernels = Kernels {
    of_peak: [1.25, 1.2],
    tiles: [
        ([128, 16], [1100.0, 4.0]),
        ([64, 64], [1100.0, 6.0]),
        ([128, 64], [1400.0, 5.9]),
    ],
    alone: 3.1,
};
/// The same for 4 bytes.
const EVEN_HALVES: Kernels = Kernels {
    of_peak: [3.1, 2.5],
    tiles: [
        ([32, 8], [380.0, 1.8]),
        ([32, 32], [510.0, 11.0]),
        ([128, 64], [2800.0, 26.0]),
    ],
    alone: 18.0,
};
const ODD_HALVES: Kernels = Kernels {
    alone: 50.0,
    ..EVEN_HALVES
};
const SINGLES: Kernels = Kernels {
    of_peak: [1.7, 1.55],
    tiles: [
        ([32, 8], [490.0, 13.0]),
        ([32, 32], [370.0, 15.0]),
        ([128, 64], [3000.0, 88.0]),
    ],
    alone: 36.0,
};
const DOUBLES: Kernels = Kernels {
    of_peak: [1.55, 1.33],
    tiles: [
        ([32, 8], [700.0, 12.0]),
        ([32, 32], [760.0, 12.5]),
        ([128, 64], [6000.0, 70.0]),
    ],
    alone: 15.0,
};

impl Card {
    /// One call, on operands that it can take. `starts` has the alignment of their least aligned line.
    pub(in crate::gemm) fn cublas(&self, work: &Work, starts: u32, tf32: bool) -> f32 {
        let has_tensor_cores = self.gpu.major >= if work.input == Input::F16 { 7 } else { 8 };
        let halves = match starts.trailing_zeros() {
            4.. => &ALIGNED_HALVES,
            2.. => &EVEN_HALVES,
            _ => &ODD_HALVES,
        };
        let (kernels, slowdown) = match work.input {
            Input::F64 => (&DOUBLES, self.slowdown(work.input)),
            Input::C128 => (&DOUBLES, COMPLEX * self.slowdown(work.input)),
            Input::C64 => (&SINGLES, COMPLEX),
            Input::F32 if tf32 && has_tensor_cores => (halves, 2.0),
            Input::F16 | Input::Bf16 if has_tensor_cores => (halves, 1.0),
            _ => (&SINGLES, 1.0),
        };
        let ([m, n, k], is_batch) = (work.mnk, work.count > 1.0);
        let clocks = |([long, short], [fixed, each]): ([u32; 2], [f32; 2])| {
            let tiles = m.max(n).div_ceil(long) as f32 * m.min(n).div_ceil(short) as f32;
            tiles * (fixed + slowdown * each * k as f32)
        };
        let each = kernels
            .tiles
            .map(clocks)
            .into_iter()
            .fold(f32::MAX, f32::min);
        let terms = if is_batch { k } else { k.min(SPLIT_TERMS) };
        let times = [
            self.moving(kernels.of_peak[usize::from(is_batch)] * work.all_bytes()),
            self.lasting(each * work.count / self.gpu.multiprocessors as f32),
            self.lasting(kernels.alone * terms as f32),
        ];
        LAUNCH + CALL + overlapped(times)
    }

    /// So many products of many shapes, of which `work` has a typical one. The host plans them one by one, and
    /// each takes a call of its own unless they `may_group`.
    pub(in crate::gemm) fn many_shapes(
        &self,
        work: &Work,
        count: usize,
        starts: u32,
        tf32: bool,
        may_group: bool,
    ) -> f32 {
        let one = Work {
            count: 1.0,
            bytes: work.bytes.map(|bytes| bytes / work.count),
            ..*work
        };
        let more = match !may_group || self.earns_a_call(&one) {
            true => work.count * (LAUNCH + CALL),
            false if starts.is_multiple_of(16) && work.input.bytes() == 2 => LAUNCH + CALL,
            false => self.lasting(GROUPED_TERM * work.mnk[2] as f32),
        };
        self.cublas(work, starts, tf32) + more + 0.2 * count as f32
    }

    /// Whether one of many shapes keeps the whole GPU busy for longer than a call costs. A call of its own has
    /// better kernels than the grouped one.
    pub(in crate::gemm) fn earns_a_call(&self, work: &Work) -> bool {
        let kernels = match work.input {
            Input::F16 | Input::Bf16 => &ALIGNED_HALVES,
            Input::F32 | Input::C64 => &SINGLES,
            Input::F64 | Input::C128 => &DOUBLES,
        };
        let ([m, n, k], ([long, short], [_, each])) =
            (work.mnk.map(|it| it as f32), kernels.tiles[2]);
        let terms = work.count * m * n * k / (long * short * self.gpu.multiprocessors) as f32;
        let summing = self.lasting(terms * each * self.slowdown(work.input));
        summing.max(self.moving(work.all_bytes())) > LAUNCH + CALL
    }

    /// Copying the chosen operands to scratch memory, and C back, in so many `jobs` each.
    pub(in crate::gemm) fn repacking(&self, work: &Work, chosen: [bool; 3], jobs: usize) -> f32 {
        if !chosen.contains(&true) {
            return 0.0;
        }
        let launches = u8::from(chosen[0] || chosen[1] || work.reads_c) + u8::from(chosen[2]);
        let copy = |it: usize| {
            // A warp takes a line, however short.
            let lines = work.lines[it] / self.gpu.multiprocessors as f32;
            self.moving(4.0 * work.bytes[it]) + self.lasting(60.0 * lines) + 0.3 * jobs as f32
        };
        let copies = (0..3).filter(|&it| chosen[it]).map(copy);
        CALL + NEXT_LAUNCH * f32::from(launches) + copies.sum::<f32>()
    }
}
