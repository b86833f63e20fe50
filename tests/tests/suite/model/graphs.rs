//! Steps that capture other steps, and replay them.
//!
//! A replay's effect on the model is found by making its calls again, on a simulator of their own.

use std::collections::{HashMap, hash_map};

use anyhow::{Context, Result};
use cuda_copy::{Buffer, Download, Error, ErrorKind, Graph, Queue, Space, Stream};
use cuda_copy_tests::kernels;
use cuda_sim::Sim;
use fastrand::Rng;

use super::turn::Turn;
use super::world::{Entry, Kernels, Lane, Machine, Surroundings};
use super::{batches, compute, copies, host, indices, lifetime, tensors};

type Run = fn(&mut Turn<'_>) -> Result<()>;

const CAPTURABLE: &[Run] = &[
    host::write,
    host::write_with,
    copies::fill,
    copies::copy,
    copies::copy_between_halves,
    copies::copy_within,
    copies::copy_pitched,
    tensors::write_pitched,
    tensors::write_as,
    tensors::copy_as,
    tensors::scale,
    tensors::upload_array,
    batches::write_many,
    batches::copy_many,
    batches::copy_blocks,
    batches::copy_blocks_within,
    compute::launch,
    compute::launch_reading_pointers,
    compute::launch_writing_pointers,
    compute::gemm,
    compute::gemm_batched,
    compute::gemm_long_sums,
    super::strides::gemm_strided,
    compute::gemm_fused,
    indices::gemm_routed,
    indices::gemm_indexed,
    lifetime::pipeline_on_the_device,
];

const MOST_GRAPHS: usize = 3;

/// A buffer's address and length. While a graph uses the memory, no other buffer has the same.
type Place = (u64, usize);

/// A step, with the order in which it takes the three buffers.
#[derive(Clone, Copy)]
struct Call {
    run: Run,
    order: [usize; 3],
    seed: u64,
}

struct Captured {
    graph: Graph,
    calls: Vec<Call>,
    longest: usize,
    places: [Place; 3],
    /// A copy of the first buffer, made last inside the capture.
    output: Option<Buffer<u8>>,
    /// What the last replay left in it.
    expected: Option<Vec<u8>>,
}

impl Captured {
    /// The output and its model. Before the first replay, the download must be refused.
    fn download(&self, queue: &Queue) -> Result<Option<(Download<u8>, Vec<u8>)>> {
        let Some(output) = self.output.as_ref().filter(|it| !it.is_empty()) else {
            return Ok(None);
        };
        match (queue.download(output), self.expected.clone()) {
            (Err(error), None) if error.to_string().contains("replay the graph first") => Ok(None),
            (outcome, expected) => Ok(Some((outcome?, expected.context("a blank read")?))),
        }
    }
}

/// The live graphs, and the models of their buffers, which may have left their slots.
#[derive(Default)]
pub struct Graphs {
    captured: Vec<Captured>,
    models: HashMap<Place, Vec<u8>>,
    has_replayed: bool,
    /// For each device, an idle stream to ask for addresses on.
    streams: HashMap<usize, Stream>,
}

impl Graphs {
    fn place_of(&mut self, Entry { buffer, .. }: &Entry) -> Result<Place> {
        let stream = match self.streams.entry(buffer.device().ordinal()) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(place) => place.insert(Stream::new(buffer.device())?),
        };
        Ok((stream.operation().read(buffer)?, buffer.len()))
    }

    pub fn is_empty(&self) -> bool {
        self.captured.is_empty()
    }

    /// Before a step, takes over what earlier ones did to the buffers.
    pub fn follow(&mut self, entries: &[Entry]) -> Result<()> {
        for entry in entries {
            let place = self.place_of(entry)?;
            if let Some(model) = self.models.get_mut(&place) {
                model.clone_from(&entry.bytes);
            }
        }
        Ok(())
    }

    /// After a step, hands back what a replay did to them.
    pub fn lead(&mut self, entries: &mut [Entry]) -> Result<()> {
        if std::mem::take(&mut self.has_replayed) {
            for entry in entries {
                let place = self.place_of(entry)?;
                if let Some(model) = self.models.get(&place) {
                    entry.bytes.clone_from(model);
                }
            }
        }
        Ok(())
    }

    /// Moves a buffer. If a graph holds its allocation, that is refused until the graphs are dropped.
    pub fn move_to(&mut self, queue: &Queue, space: Space, entry: &mut Entry) -> Result<()> {
        match queue.move_to(space, &mut entry.buffer) {
            Err(held) if !self.is_empty() && held.to_string().contains("a graph holds") => {
                self.captured.clear();
                Ok(queue.move_to(space, &mut entry.buffer)?)
            }
            outcome => Ok(outcome?),
        }
    }

    /// Drops the graphs over a buffer that is about to be cut up.
    pub fn drop_those_over(&mut self, entry: &Entry) -> Result<()> {
        let place = self.place_of(entry)?;
        self.captured.retain(|it| !it.places.contains(&place));
        Ok(())
    }
}

fn make(
    calls: &[Call],
    lane: &Lane,
    kernels: &Kernels,
    mut entries: [&mut Entry; 3],
) -> Result<()> {
    for call in calls {
        let [a, b, c] = entries.get_disjoint_mut(call.order)?;
        (call.run)(&mut Turn {
            rng: Rng::with_seed(call.seed),
            lane: lane.clone(),
            other: lane.clone(),
            kernels,
            a,
            b,
            c,
            around: &mut Surroundings::default(),
        })?;
    }
    Ok(())
}

pub fn capture(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, c, .. } = turn;
    let (queue, longest) = (&turn.lane.queue, turn.lane.longest);
    for entry in [&mut **a, b, c] {
        turn.around.graphs.move_to(queue, Space::Device, entry)?;
    }
    let calls = Vec::from_iter((0..rng.usize(..6)).map(|_| {
        let (run, mut order) = (CAPTURABLE[rng.usize(..CAPTURABLE.len())], [0, 1, 2]);
        rng.shuffle(&mut order);
        let seed = rng.u64(..);
        Call { run, order, seed }
    }));
    let has_output = rng.bool();
    let before = [&**a, b, c].map(|entry| entry.bytes.clone());
    let outcome = queue.capture(|q| {
        make(
            &calls,
            &Lane::repeating(q, longest),
            turn.kernels,
            [a, b, c],
        )?;
        let refusal = q.download(&a.buffer).err().as_ref().map(Error::kind);
        assert_eq!(refusal, Some(ErrorKind::Capturing));
        let output = has_output.then(|| q.copy_to(Space::Device, &a.buffer));
        anyhow::Ok(output.transpose()?)
    });
    // Nothing has run.
    [a.bytes, b.bytes, c.bytes] = before;
    let (graph, output) = outcome?;

    let graphs = &mut turn.around.graphs;
    let places = [
        graphs.place_of(a)?,
        graphs.place_of(b)?,
        graphs.place_of(c)?,
    ];
    for (place, entry) in places.into_iter().zip([a, b, c]) {
        graphs.models.insert(place, entry.bytes.clone());
    }
    if graphs.captured.len() == MOST_GRAPHS {
        graphs.captured.remove(0);
    }
    graphs.captured.push(Captured {
        graph,
        calls,
        longest,
        places,
        output,
        expected: None,
    });
    Ok(())
}

/// The models of a graph's buffers after its calls.
fn after_the_calls(captured: &Captured, models: [Vec<u8>; 3]) -> Result<[Vec<u8>; 3]> {
    fn open() -> Result<(Queue, Machine)> {
        let sim = Sim::new();
        kernels::register(&sim);
        Ok((
            Queue::new(&sim.device(0)?)?,
            Machine::open(&sim.platform())?,
        ))
    }
    thread_local! {
        static ELSEWHERE: (Queue, Machine) = open().expect("a simulator opens");
    }
    ELSEWHERE.with(|(queue, machine)| {
        let [a, b, c] = models.map(|bytes| {
            let buffer = queue.alloc(bytes.len());
            buffer.map(|buffer| Entry { buffer, bytes })
        });
        let (mut entries, lane) = ([a?, b?, c?], Lane::repeating(queue, captured.longest));
        make(
            &captured.calls,
            &lane,
            &machine.kernels[0],
            entries.each_mut(),
        )?;
        queue.synchronize()?;
        Ok(entries.map(|entry| entry.bytes))
    })
}

pub fn replay(turn: &mut Turn<'_>) -> Result<()> {
    let queue = turn.lane.queue.clone();
    let is_here = |it: &&Captured| it.graph.device() == queue.device();
    if !turn.around.graphs.captured.iter().any(|it| is_here(&it)) {
        capture(turn)?;
    }
    let graphs = &mut turn.around.graphs;
    let mut here = Vec::from_iter(graphs.captured.iter_mut().filter(|it| is_here(&&**it)));
    let captured = here.swap_remove(turn.rng.usize(..here.len()));
    queue.replay(&captured.graph)?;

    let before = captured.places.map(|place| graphs.models[&place].clone());
    let after = after_the_calls(captured, before)?;
    captured.expected = Some(after[0].clone());
    graphs.models.extend(captured.places.into_iter().zip(after));
    graphs.has_replayed = true;
    // No replay may change another graph's output.
    let outputs = here.into_iter().chain([captured]);
    let downloads = Vec::from_iter(outputs.map(|it| it.download(&turn.other.queue)));
    for download in downloads {
        if let Some((download, expected)) = download? {
            turn.settle(download, expected);
        }
    }
    Ok(())
}

pub fn drop_graph(turn: &mut Turn<'_>) -> Result<()> {
    let captured = &mut turn.around.graphs.captured;
    if captured.is_empty() {
        return Ok(());
    }
    let dropped = captured.remove(turn.rng.usize(..captured.len()));
    // Its output goes on as an ordinary buffer.
    if let (Some(buffer), Some(bytes)) = (dropped.output, dropped.expected) {
        *turn.a = Entry { buffer, bytes };
    }
    Ok(())
}
