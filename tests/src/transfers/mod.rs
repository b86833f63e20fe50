//! Seeded transfers, which the explorer times and the suite checks.

mod conversions;
mod draw;
mod job;
mod line;
mod views;

use cuda_copy::{Dtype, Space};

pub use self::job::{Job, Memory, Output};

macro_rules! calls {
    ($($call:ident = $name:literal, $dst:expr, $src:expr;)*) => {
        /// A call, and the spaces that it goes between.
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub enum Call {
            $($call,)*
        }

        impl Call {
            /// Every call.
            pub const ALL: &[Self] = &[$(Self::$call),*];

            /// Its name in a line.
            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            /// Those of the destination and the source. `None` is pageable memory.
            pub fn spaces(self) -> [Option<Space>; 2] {
                [$([$dst, $src]),*][self as usize]
            }
        }
    };
}

const DEVICE: Option<Space> = Some(Space::Device);
const PINNED: Option<Space> = Some(Space::Pinned);

calls! {
    Write = "write", DEVICE, None;
    Read = "read", None, DEVICE;
    WritePitched = "write-pitched", DEVICE, None;
    ReadPitched = "read-pitched", None, DEVICE;
    PitchedDevice = "pitched-device", DEVICE, DEVICE;
    PitchedUp = "pitched-up", DEVICE, PINNED;
    PitchedDown = "pitched-down", PINNED, DEVICE;
    PitchedHost = "pitched-host", PINNED, PINNED;
    WriteMany = "write-many", DEVICE, None;
    DownloadMany = "download-many", PINNED, DEVICE;
    BlocksDevice = "blocks-device", DEVICE, DEVICE;
    BlocksUp = "blocks-up", DEVICE, PINNED;
    BlocksDown = "blocks-down", PINNED, DEVICE;
    BlocksHost = "blocks-host", PINNED, PINNED;
    UploadArray = "upload-array", DEVICE, None;
    ReadArray = "read-array", None, DEVICE;
    WriteAs = "write-as", DEVICE, None;
    ReadAs = "read-as", None, DEVICE;
    CopyAs = "copy-as", DEVICE, DEVICE;
    Fill = "fill", DEVICE, DEVICE;
}

/// What calls have in common.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Window,
    List,
    Array,
    Conversion,
    Fill,
}

impl Call {
    fn kind(self) -> Kind {
        use Call::*;
        match self {
            Write | Read => Kind::Plain,
            WritePitched | ReadPitched | PitchedDevice | PitchedUp | PitchedDown | PitchedHost => {
                Kind::Window
            }
            WriteMany | DownloadMany | BlocksDevice | BlocksUp | BlocksDown | BlocksHost => {
                Kind::List
            }
            UploadArray | ReadArray => Kind::Array,
            WriteAs | ReadAs | CopyAs => Kind::Conversion,
            Fill => Kind::Fill,
        }
    }

    /// Whether it makes its own destination.
    pub fn allocates(self) -> bool {
        matches!(self, Self::DownloadMany | Self::UploadArray)
    }
}

/// One call. It prints as a line that parses back to it:
/// `CALL ROWSxWIDTH [pitch=DST,SRC] [off=DST,SRC] [layers=N] [view=ELEMENT,ORDER,FLIPS] [types=DST,SRC] [seed=N]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transfer {
    /// The call.
    pub call: Call,
    /// The rows in all layers, or the pieces, or the elements of a fill or a conversion.
    rows: usize,
    /// The bytes in each, or 1 for a conversion.
    width: usize,
    /// The bytes that each has to itself, at the two ends. A list's pieces are chosen at random from that much room.
    pitches: [usize; 2],
    /// The bytes from an aligned address to each end.
    starts: [usize; 2],
    /// It divides the rows. A window has an unused row after each layer, where it has any gaps.
    layers: usize,
    /// The bytes in an array's element, which of the six orders its axes have, and a bit for each that is reversed.
    view: [usize; 3],
    types: Option<[Dtype; 2]>,
    /// Decides a list or a fill's value. A conversion is scaled unless it is 0.
    seed: usize,
}

impl Transfer {
    /// The bytes that it writes and reads, without the gaps.
    pub fn bytes(&self) -> [usize; 2] {
        match self.types {
            Some(types) => types.map(|it| self.rows * it.bits() / 8),
            None if self.call == Call::Fill => [self.rows * self.width, 0],
            None => [self.rows * self.width; 2],
        }
    }

    /// The number of entries in its list, if it has one.
    pub fn pieces(&self) -> usize {
        if self.call.kind() == Kind::List {
            self.rows
        } else {
            0
        }
    }

    /// The bytes that the memory at each end must have.
    pub fn lens(&self) -> [usize; 2] {
        [0, 1].map(|end| {
            self.starts[end]
                + match self.call.kind() {
                    Kind::Conversion | Kind::Fill => self.bytes()[end],
                    _ => self.layers * self.layer_pitch(end),
                }
        })
    }

    fn layer_pitch(&self, end: usize) -> usize {
        let is_spaced = self.layers > 1 && self.pitches[end] > self.width;
        (self.rows / self.layers + usize::from(is_spaced)) * self.pitches[end]
    }
}
