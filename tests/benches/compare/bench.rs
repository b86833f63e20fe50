//! What a case works with: the contenders, the clock, and the way to report a row.

use anyhow::{Context, Result, ensure};
use cuda_copy::{Buffer, Device, Kernel, Module, Pod, Queue, QueueOptions, Space, Stream};
use cuda_copy_tests::kernels;

use crate::args::{Args, Exploration, Setting};
use crate::host::Host;
use crate::peers::{Cudarc, Raw};
use crate::race::Step;
use crate::rig::Rig;
use crate::row::{Figure, Row};
use crate::timing::Timer;
use crate::worker::Message;

pub struct Bench<'a> {
    /// The name of the running case.
    pub case: String,
    pub smoke: bool,
    pub exploration: &'a Exploration,
    pub host: Host,
    pub timer: Timer,
    /// For work off the clock. It has a single stream, which the raw calls use too.
    pub setup: Queue,
    settings: &'a [Setting],
    module: Module,
    raw: Raw<'a>,
}

/// Our result with each setting.
pub type Ours<'a, T = Figure> = Vec<(&'a str, T)>;

pub struct Peer {
    name: &'static str,
    /// `None` for cudarc on the simulator, which it cannot load.
    outcome: Option<Result<Figure>>,
}

impl Peer {
    pub fn new(name: &'static str, outcome: Result<Figure>) -> Self {
        Self {
            name,
            outcome: Some(outcome),
        }
    }

    pub fn figure(self) -> Result<Figure> {
        self.outcome.context("the peer did not run")?
    }
}

impl<'a> Bench<'a> {
    pub fn new(device: &'a Device, args: &'a Args, host_bytes: usize) -> Result<Self> {
        let stream = Stream::new(device)?;
        Ok(Self {
            case: String::new(),
            smoke: args.smoke,
            exploration: &args.exploration,
            host: Host::new(host_bytes),
            timer: Timer::new(args.smoke),
            setup: Queue::from_stream(&stream),
            settings: &args.settings,
            // SAFETY: this is nvcc's output for our own kernels.
            module: unsafe { Module::load(device, kernels::PTX.to_bytes()) }?,
            raw: Raw::new(device, stream)?,
        })
    }

    /// `full` on a GPU, and at most `tiny` on the simulator.
    pub fn scale(&self, full: usize, tiny: usize) -> usize {
        if self.smoke { full.min(tiny) } else { full }
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        Ok(self.module.kernel(name)?)
    }

    /// A finished buffer with these contents, and its address.
    pub fn place<T: Pod>(&self, space: Space, contents: &[T]) -> Result<(Buffer<T>, u64)> {
        let mut buffer = Buffer::new(self.setup.stream(), space, contents.len())?;
        self.setup.write(&mut buffer, contents)?;
        let address = self.address(&buffer)?;
        Ok((buffer, address))
    }

    /// Waits for the setup, after which a peer may use the address without a fence.
    pub fn address<T: Pod>(&self, buffer: &Buffer<T>) -> Result<u64> {
        self.setup.synchronize()?;
        Ok(self.setup.stream().operation().read(buffer)?)
    }

    /// Shows `look` the contents, fetched by a raw copy and not by the code being timed.
    pub fn inspect<T: Pod>(
        &self,
        buffer: &Buffer<T>,
        look: impl FnOnce(&[T]) -> bool,
    ) -> Result<bool> {
        if buffer.space() == Space::Pinned {
            return Ok(look(buffer.view()?));
        }
        let mut sink = self.host.sink(buffer.len() * size_of::<T>(), 0);
        let (dst, src) = (
            sink.as_mut_ptr().expose_provenance() as u64,
            self.address(buffer)?,
        );
        buffer.fence()?.wait()?;
        self.raw.with_context(|| {
            // SAFETY: the sink is as long as the buffer, which is idle, and both outlive the wait.
            unsafe { self.raw.copy(dst, src, sink.len()) }?;
            self.raw.synchronize()
        })?;
        Ok(look(bytemuck::cast_slice(&sink)))
    }

    /// Times a step that writes `rig`, then checks one more call. The step waits for its own work.
    pub fn time<R: Rig>(
        &self,
        rig: &mut R,
        mut step: impl FnMut(&mut R, usize) -> Result<()>,
    ) -> Result<Figure> {
        let figure = self.timer.sample(|turn| step(rig, turn))?;
        self.check(rig, step).map(|()| figure)
    }

    /// Fails unless one call of `step` gives `rig` the right contents.
    pub fn check<R: Rig>(
        &self,
        rig: &mut R,
        step: impl FnOnce(&mut R, usize) -> Result<()>,
    ) -> Result<()> {
        let turn = self.timer.next_turn();
        rig.poison(self, turn)?;
        step(rig, turn)?;
        ensure!(rig.is_right(self, turn)?, "wrong result");
        Ok(())
    }

    /// Times a step that returns its result, then checks one more call.
    pub fn time_output<O>(
        &self,
        mut step: impl FnMut(usize) -> Result<O>,
        is_right: impl FnOnce(O, usize) -> Result<bool>,
    ) -> Result<Figure> {
        let figure = self.timer.sample(&mut step)?;
        let turn = self.timer.next_turn();
        ensure!(is_right(step(turn)?, turn)?, "wrong result");
        Ok(figure)
    }

    /// Runs our side on a new queue for each setting.
    pub fn ours<T>(&self, mut run: impl FnMut(&Queue) -> Result<T>) -> Result<Ours<'a, T>> {
        let run = |setting: &'a Setting| {
            let outcome = run(&self.queue(setting.options.clone())?);
            let label = setting.label.as_str();
            Ok((
                label,
                outcome.with_context(|| format!("ours {label}").trim_end().to_owned())?,
            ))
        };
        self.settings.iter().map(run).collect()
    }

    pub fn queue(&self, options: QueueOptions) -> Result<Queue> {
        Ok(options.open(self.setup.device())?)
    }

    pub fn raw_calls(&self) -> &Raw<'a> {
        &self.raw
    }

    pub fn raw(&self, name: &'static str, run: impl FnOnce(&Raw) -> Result<Figure>) -> Peer {
        Peer::new(name, self.raw.with_context(|| run(&self.raw)))
    }

    pub fn cudarc(&self, run: impl FnOnce(&Cudarc) -> Result<Figure>) -> Peer {
        let outcome = (!self.smoke).then(|| self.raw.with_context(|| run(Cudarc::shared()?)));
        Peer {
            name: "cudarc",
            outcome,
        }
    }

    /// cudarc's step in a [race](Self::race), which `prepare` makes.
    pub fn cudarc_step<'s, R>(
        &self,
        prepare: impl FnOnce(&'static Cudarc) -> Result<Step<'s, R>>,
    ) -> Result<Option<Step<'s, R>>> {
        let prepare = || self.raw.with_context(|| prepare(Cudarc::shared()?));
        (!self.smoke).then(prepare).transpose()
    }

    /// Reports a row for each setting. A peer that failed leaves our figure standing.
    pub fn compare(&self, ours: &Ours, peer: Peer) {
        self.compare_at("", ours, peer);
    }

    /// As [`compare`](Self::compare), for one point of a sweep.
    pub fn compare_at(&self, point: &str, ours: &Ours, peer: Peer) {
        let Some(outcome) = peer.outcome else {
            return;
        };
        for (setting, figure) in ours {
            let mut row = Row {
                point: point.into(),
                peer_name: peer.name.into(),
                ..self.row(setting, figure)
            };
            match &outcome {
                Ok(theirs) => {
                    row.ratio = Some(theirs.value / figure.value);
                    row.peer = Some(match figure.moved {
                        Some(bytes) => theirs.clone().moving(bytes),
                        None => theirs.clone(),
                    });
                }
                Err(error) => {
                    row.verdict = "ERROR".into();
                    row.error = Some(format!("{point} {}: {error:#}", peer.name));
                }
            }
            Message::Row(Box::new(row)).send();
        }
    }

    /// Reports a figure that has no peer.
    pub fn record(&self, what: &str, setting: &str, figure: &Figure) {
        let mut row = self.row(setting, figure);
        row.case += what;
        Message::Row(Box::new(row)).send();
    }

    pub fn row(&self, setting: &str, figure: &Figure) -> Row {
        Row {
            case: self.case.clone(),
            setting: setting.into(),
            ours: Some(figure.clone()),
            ..Row::default()
        }
    }
}
