//! The product kernels launched directly, in ways that the planner seldom or never chooses.

mod cuts;
mod indices;
mod panels;
mod uniform;

use cuda_copy::{Argument, Arguments, Buffer, Pod};

/// Memory that a kernel reaches through addresses inside another parameter: what it reads, and what it writes.
struct Named<'a, R, W>(&'a [Buffer<R>], &'a mut Buffer<W>);

impl<'a, R: Pod, W: Pod> Argument<'a> for Named<'a, R, W> {
    fn append(self, arguments: &mut Arguments<'a>) -> cuda_copy::Result<()> {
        for buffer in self.0 {
            arguments.read(buffer)?;
        }
        arguments.write(self.1).map(drop)
    }
}
