//! Checkpoints and conversion, against the link's rate for as many bytes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_copy::safetensors::{self, Checkpoint, Tensor, View};
use cuda_copy::{Buffer, Dtype, Queue, Space, bf16};
use tempfile::TempDir;

use super::transfers::pinned_rate;
use crate::bench::{Bench, Peer};
use crate::rig::Target;
use crate::row::Figure;
use crate::{KIB, MIB};

/// A file in the page cache, whose tensor `i` is the source's bytes from `i` on.
struct Saved<'a> {
    _folder: TempDir,
    path: PathBuf,
    source: &'a [u8],
    lens: Vec<usize>,
}

impl<'a> Saved<'a> {
    /// `count` tensors whose sizes go round `sizes`.
    fn new(b: &'a Bench, count: usize, sizes: &[usize]) -> Result<Self> {
        let (count, folder) = (b.scale(count, 6), tempfile::tempdir()?);
        let lens = sizes.iter().map(|&size| b.scale(size, 300 * KIB));
        let lens = Vec::from_iter(lens.cycle().take(count));
        let source = b.host.source(lens[0] + count, 0);
        let (path, (data, _)) = (folder.path().join("model"), b.place(Space::Device, source)?);
        let names = Vec::from_iter((0..count).map(|index| format!("model.layers.{index}.weight")));
        let view = |index: usize| {
            let bytes = data.slice(index..index + lens[index])?;
            Ok(View::new(
                &names[index],
                Dtype::U8,
                &lens[index..=index],
                bytes,
            ))
        };
        let views = (0..count).map(view).collect::<Result<Vec<_>>>()?;
        safetensors::save(&b.setup, &path, views, &BTreeMap::new())?;
        Ok(Self {
            _folder: folder,
            path,
            source,
            lens,
        })
    }

    fn bytes(&self) -> usize {
        self.lens.iter().sum()
    }

    /// Times `load`, which gets what `prepare` has made off the clock. Criterion's ten samples would take too long.
    fn sample<P>(
        &self,
        (b, queue): (&Bench, &Queue),
        prepare: impl Fn() -> Result<P>,
        load: impl Fn(&Checkpoint, P) -> Result<Vec<Buffer<u8>>>,
    ) -> Result<Figure> {
        let count = self.lens.len();
        let once = || {
            let prepared = prepare()?;
            let (start, checkpoint) = (Instant::now(), Checkpoint::open(&self.path)?);
            let buffers = load(&checkpoint, prepared)?;
            queue.synchronize()?;
            let time = start.elapsed().as_secs_f64();
            ensure!(buffers.len() == count, "wrong result");
            for index in (0..count).step_by(count / 40 * 2 + 1).chain([count - 1]) {
                let expected = &self.source[index..][..self.lens[index]];
                ensure!(
                    b.inspect(&buffers[index], |it| it == expected)?,
                    "wrong result"
                );
            }
            Ok(time)
        };
        once()?;
        let samples = (0..b.scale(5, 1)).map(|_| once());
        Ok(Figure::seconds(samples.collect::<Result<_>>()?).moving(self.bytes()))
    }

    fn load(&self, b: &Bench, queue: &Queue) -> Result<Figure> {
        self.sample(
            (b, queue),
            || Ok(()),
            |checkpoint, ()| {
                let tensors = checkpoint.load(queue, checkpoint.entries())?;
                Ok(tensors.into_iter().map(Tensor::into_buffer).collect())
            },
        )
    }
}

/// Loads a [`Saved`] file, from opening it.
pub fn checkpoint(b: &Bench, count: usize, sizes: &[usize]) -> Result<()> {
    let saved = Saved::new(b, count, sizes)?;
    let ours = b.ours(|queue| saved.load(b, queue))?;
    b.compare(
        &ours,
        pinned_rate(b, Space::Device, Space::Pinned, saved.bytes()),
    );
    Ok(())
}

/// Loads a [`Saved`] file into a buffer for each tensor, against `load`.
pub fn load_into(b: &Bench, count: usize, sizes: &[usize]) -> Result<()> {
    let saved = Saved::new(b, count, sizes)?;
    let ours = b.ours(|queue| {
        let zeros = || {
            let all = saved.lens.iter().map(|&len| queue.zeros(len));
            let all = all.collect::<Result<Vec<_>, _>>()?;
            queue.synchronize()?;
            Ok(all)
        };
        saved.sample((b, queue), zeros, |checkpoint, mut all: Vec<_>| {
            checkpoint.load_into(queue, all.iter_mut().zip(checkpoint.entries()))?;
            Ok(all)
        })
    })?;
    let load = saved.load(b, &Queue::new(b.setup.device())?);
    b.compare(&ours, Peer::new("our load", load));
    Ok(())
}

/// 256 MiB of `f32`, up as `bf16`.
pub fn narrowed(b: &Bench) -> Result<()> {
    let bytes = b.scale(256 * MIB, 2 * MIB);
    let source = |turn| bytemuck::cast_slice::<u8, f32>(b.host.source(bytes, turn));
    let mut target = Target::new(b, Space::Device, bytes / 4, |found: &[bf16], turn| {
        (found.iter().zip(source(turn)))
            .all(|(found, &it)| found.to_bits() == bf16::from_f32(it).to_bits())
    })?;
    let ours = b.ours(|queue| {
        let figure = b.time(&mut target, |it, turn| {
            Ok(queue.write_as(&mut it.buffer, source(turn))?.wait()?)
        });
        Ok(figure?.moving(bytes))
    })?;
    b.compare(&ours, pinned_rate(b, Space::Device, Space::Pinned, bytes));
    Ok(())
}
