//! Deciding which queued work runs, and when: for waits, for queries, and at random.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use cuda_sys::driver::CUstreamCaptureMode;

use super::clock::{Point, Stamp};
use super::lanes::{Lane, Op};
use super::{Call, Outcome, Run, State, Step, ValueWait, code};
use crate::hold::Gate;
use crate::{ReportKind, Schedule};

const MOST_VAIN_POLLS: u32 = 10_000;
/// `cuda-copy` waits by polling, in relaxed capture mode and with no other call in between. So many such polls of
/// held work count as a wait. In the default mode, raw code may poll to show that the work does not finish.
const POLLS_IN_A_WAIT: u32 = 1000;

/// Why the oldest operation of a lane cannot run.
enum Obstacle {
    Lane(Point),
    Host(Option<Arc<Gate>>),
}

impl State {
    /// How many times a query of new work is answered "not ready" before that work runs.
    pub fn draw_stalls(&mut self) -> u8 {
        match self.settings.schedule {
            Schedule::Early => 0,
            _ => self.rng.u8(0..=3),
        }
    }

    pub(super) fn is_satisfied(&self, wait: ValueWait) -> bool {
        // A word that has been freed would hang the stream, so it lets the stream through.
        self.memory.block_at(wait.address).is_none_or(|block| {
            // SAFETY: the address was aligned when it was enqueued, and a block still covers it.
            // The host may be storing to it, which is why the load is atomic.
            let word = unsafe { AtomicU32::from_ptr(wait.address as *mut u32) };
            !block.owned || (wait.test)(word.load(Ordering::Acquire), wait.value)
        })
    }

    /// Runs the oldest operation of a lane, if it has one.
    fn step(&mut self, lane: usize) -> Result<(), Obstacle> {
        match self.lanes[lane].queue.front().map(|op| &op.step) {
            Some(Step::Wait(point)) if !self.is_done(*point) => Err(Obstacle::Lane(*point)),
            Some(Step::Hold(gate)) if !gate.is_open() => Err(Obstacle::Host(Some(gate.clone()))),
            Some(Step::Value(wait) | Step::Look(wait)) if !self.is_satisfied(*wait) => {
                Err(Obstacle::Host(None))
            }
            _ => {
                self.force_step(lane);
                Ok(())
            }
        }
    }

    fn force_step(&mut self, lane: usize) {
        let Some(Op {
            actor,
            before,
            step,
        }) = self.lanes[lane].pop()
        else {
            return;
        };
        self.time += 1;
        let stamp = Stamp {
            point: Point {
                lane,
                tick: self.lanes[lane].done,
            },
            before,
        };
        let is_kernel = matches!(step, Step::Kernel(..));
        let (work, watches) = match step {
            Step::Wait(_) | Step::Look(_) | Step::Hold(_) => return,
            Step::Value(_) => return self.last_host_turn = self.time,
            Step::Note(work) => (work, Vec::new()),
            Step::Copy(work, watches) | Step::Kernel(work, watches) => (work, watches),
        };
        let mut run = Run::new(self, actor, stamp, is_kernel);
        watches.iter().for_each(|watch| watch.check(&mut run));
        work(&mut run);
        run.finish();
    }

    /// Runs what the schedule has run since the last call.
    pub fn catch_up(&mut self) {
        match self.settings.schedule {
            Schedule::Early => self.run_unblocked(),
            _ => self.drift(),
        }
    }

    /// On the random schedule, runs some work that nobody has asked for.
    fn drift(&mut self) {
        if self.settings.schedule == Schedule::Random && !self.lanes.is_empty() {
            // A program makes several calls for each operation, so most must run nothing, or no
            // queue would ever build up.
            let steps = if self.rng.u8(..8) == 0 {
                self.rng.u8(1..=4)
            } else {
                0
            };
            for _ in 0..steps {
                let lane = self.rng.usize(..self.lanes.len());
                _ = self.step(lane);
            }
        }
    }

    /// Runs what `target` needs, or gives the lane on which that waits for the host.
    fn advance(&mut self, target: Point) -> Result<(), (usize, Option<Arc<Gate>>)> {
        let (mut goal, mut later) = (target, Vec::new());
        loop {
            if self.is_done(goal) {
                let Some(next) = later.pop() else {
                    return Ok(());
                };
                goal = next;
                continue;
            }
            match self.step(goal.lane) {
                Ok(()) => self.drift(),
                Err(Obstacle::Lane(point)) => later.push(std::mem::replace(&mut goal, point)),
                Err(Obstacle::Host(gate)) => return Err((goal.lane, gate)),
            }
        }
    }

    pub fn run_unblocked(&mut self) {
        self.run_unblocked_of(|_| true);
    }

    /// Runs the work of the lanes that `pick` chooses, and what that needs, unless it waits for the host.
    pub(super) fn run_unblocked_of(&mut self, pick: impl Fn(&Lane) -> bool) {
        let mut before = None;
        while before.replace(self.time) != Some(self.time) {
            for lane in 0..self.lanes.len() {
                if pick(&self.lanes[lane]) {
                    _ = self.advance(self.tail(lane).point);
                }
            }
        }
    }

    /// A wait for the first of several events is a loop of polls, and can hang as any wait can.
    fn note_vain_poll(&mut self, lane: usize) {
        let timeout = self.settings.wait_timeout;
        let (since, count) = (self.thread().vain_polls).get_or_insert_with(|| (Instant::now(), 0));
        *count += 1;
        if *count >= MOST_VAIN_POLLS && since.elapsed() >= timeout {
            let holder = self.lanes[lane].queue[0].actor;
            let what = format_args!("keeps polling {holder}, which the same thread placed");
            self.report(ReportKind::HeldWait, None, what);
            self.force_step(lane);
            self.thread().vain_polls = None;
        }
    }

    /// Follows a poll of work that waits for the host on `lane`: for a hold, or else for a word in memory.
    fn note_held_poll(&mut self, lane: usize, gate: Option<&Gate>) {
        let thread = self.thread();
        if thread.capture_mode == CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED {
            let (since, polls) = thread.spin.get_or_insert_with(|| (Instant::now(), 0));
            *polls = polls.saturating_add(1);
            let (since, is_waiting) = (*since, *polls >= POLLS_IN_A_WAIT);
            if is_waiting && self.ends_hopeless_wait(lane, gate, since) {
                return self.end_spin();
            }
        }
        match gate {
            // The word may be one that other queued work writes.
            None => self.run_unblocked(),
            Some(gate) if gate.deadlocks(self.caller.thread) => self.note_vain_poll(lane),
            Some(_) => self.thread().vain_polls = None,
        }
    }

    pub fn end_spin(&mut self) {
        if let Some(thread) = self.threads.get_mut(&self.caller.thread) {
            thread.spin = None;
        }
    }

    pub(super) fn spinning_threads(&self) -> usize {
        let spins = self.threads.values().filter_map(|thread| thread.spin);
        spins.filter(|&(_, polls)| polls >= POLLS_IN_A_WAIT).count()
    }

    /// Reports a wait for the host that will never end, or has lasted too long, and lets the work through.
    /// Returns whether it has.
    fn ends_hopeless_wait(&mut self, lane: usize, gate: Option<&Gate>, since: Instant) -> bool {
        let why = if gate.is_some_and(|gate| gate.deadlocks(self.caller.thread)) {
            "which the same thread placed"
        } else if since.elapsed() >= self.settings.wait_timeout {
            "which was not released in time"
        } else {
            return false;
        };
        let holder = self.lanes[lane].queue[0].actor;
        let what = format_args!("waits for {holder}, {why}");
        self.report(ReportKind::HeldWait, None, what);
        self.force_step(lane);
        true
    }

    /// Answers a query. While `stalls` lasts, unfinished work stays unfinished.
    pub fn query(&mut self, stamp: &Stamp, stalls: u8) -> Outcome {
        match (stalls == 0).then(|| self.advance(stamp.point)) {
            Some(Err((lane, gate))) => self.note_held_poll(lane, gate.as_deref()),
            _ => (self.thread().vain_polls, self.thread().spin) = (None, None),
        }
        self.healthy()?;
        if !self.is_done(stamp.point) {
            return Err(code::NOT_READY);
        }
        self.observed.follow(stamp);
        Ok(())
    }
}

impl Call<'_> {
    /// Blocks until `point` is done. The program cannot rely on such a wait, so it orders nothing.
    pub fn wait_for(&mut self, point: Point) -> Outcome {
        let mut since = None;
        while let Err((lane, gate)) = self.advance(point) {
            let began = *since.get_or_insert_with(Instant::now);
            if self.ends_hopeless_wait(lane, gate.as_deref(), began) {
                since = None;
                continue;
            }
            if gate.is_none() {
                self.run_unblocked();
            }
            self.pause();
        }
        self.healthy()
    }

    /// Blocks until `stamp` is done, as a call that promises so.
    pub fn synchronize(&mut self, stamp: &Stamp) -> Outcome {
        self.wait_for(stamp.point)?;
        self.observed.follow(stamp);
        Ok(())
    }

    /// Blocks until the lane is idle.
    pub fn synchronize_lane(&mut self, lane: usize) -> Outcome {
        self.refuse_if_capturing(lane)?;
        self.follow_legacy_rules(lane);
        self.synchronize(&self.tail(lane))
    }

    /// Blocks until the lanes that `pick` chooses are idle, taking them in a seeded order.
    fn drain(&mut self, pick: impl Fn(&State, &Lane) -> bool) -> Outcome<Vec<Stamp>> {
        let picked = (0..self.lanes.len()).filter(|&lane| pick(self, &self.lanes[lane]));
        let mut tails: Vec<_> = picked.map(|lane| self.tail(lane)).collect();
        self.rng.shuffle(&mut tails);
        tails
            .iter()
            .try_for_each(|tail| self.wait_for(tail.point))?;
        Ok(tails)
    }

    pub fn synchronize_context(&mut self, context: usize) -> Outcome {
        let tails = self.drain(|_, lane| lane.context == context)?;
        tails.iter().for_each(|tail| self.observed.follow(tail));
        Ok(())
    }

    /// Waits for a whole GPU, or for all, as some calls do in practice without promising to.
    pub fn stall(&mut self, device: Option<usize>) -> Outcome {
        self.drain(|state, lane| device.is_none_or(|it| state.contexts[lane.context].device == it))
            .map(drop)
    }
}
