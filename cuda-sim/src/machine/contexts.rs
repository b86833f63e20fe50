//! Contexts, and which one each thread has current.

use std::collections::BTreeMap;
use std::time::Instant;

use cuda_sys::driver::CUstreamCaptureMode;

use super::{Outcome, State, code};
use crate::ReportKind;

pub struct Context {
    pub device: usize,
    /// Retains of a primary context, or 1 for a created one until it is destroyed.
    pub references: usize,
    /// libcudart and cuBLAS keep a primary context for good once they have picked it.
    pub kept_by_runtime: bool,
    /// The devices whose plain allocations this context may touch, one bit each.
    pub peers: u8,
    /// Whether cuBLAS has loaded its kernels here.
    pub has_multiplied: bool,
    pub legacy_lane: Option<usize>,
    /// The lane of each thread's own default stream.
    pub thread_lanes: BTreeMap<u64, usize>,
}

impl Context {
    pub fn new(device: usize) -> Self {
        Self {
            device,
            references: 0,
            kept_by_runtime: false,
            peers: 0,
            has_multiplied: false,
            legacy_lane: None,
            thread_lanes: BTreeMap::new(),
        }
    }

    pub fn is_active(&self) -> bool {
        self.references > 0 || self.kept_by_runtime
    }
}

/// What the libraries keep for each thread.
#[derive(PartialEq)]
pub struct Thread {
    pub contexts: Vec<usize>,
    pub capture_mode: CUstreamCaptureMode,
    /// For `cudaGetLastError`.
    pub last_error: u32,
    /// Since when, and how often, it has polled nothing but work that it holds itself.
    pub vain_polls: Option<(Instant, u32)>,
    /// Since when, and how often, it has polled held work with no other call in between.
    pub spin: Option<(Instant, u32)>,
}

impl State {
    pub fn thread(&mut self) -> &mut Thread {
        const FRESH: Thread = Thread {
            contexts: Vec::new(),
            capture_mode: CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            last_error: 0,
            vain_polls: None,
            spin: None,
        };
        // Nothing says when a thread has ended, but most leave everything as they found it.
        if !self.threads.contains_key(&self.caller.thread) {
            self.threads.retain(|_, thread| *thread != FRESH);
        }
        self.threads.entry(self.caller.thread).or_insert(FRESH)
    }

    pub fn current_context(&self) -> Option<usize> {
        self.threads
            .get(&self.caller.thread)?
            .contexts
            .last()
            .copied()
    }

    /// Replaces the top of this thread's stack of contexts.
    pub fn set_context(&mut self, context: Option<usize>) {
        let stack = &mut self.thread().contexts;
        stack.pop();
        stack.extend(context);
    }

    pub fn find_context(&self, handle: usize) -> Outcome<usize> {
        self.contexts.index(handle).ok_or(code::INVALID_CONTEXT)
    }

    /// The current context, for a call that needs one.
    pub fn context(&mut self) -> Outcome<usize> {
        let (code, what) = match self.current_context() {
            Some(context) if self.contexts[context].is_active() => return Ok(context),
            Some(_) => (code::CONTEXT_IS_DESTROYED, "a context that was destroyed"),
            None => (code::INVALID_CONTEXT, "no current context"),
        };
        self.report(
            ReportKind::WrongContext,
            None,
            format_args!("was made with {what}"),
        );
        Err(code)
    }

    /// Reports a call that uses a `noun` of context `owner` in context `used_in`.
    pub fn same_context(&mut self, noun: &str, owner: usize, used_in: usize) -> Outcome {
        if owner == used_in {
            return Ok(());
        }
        let (theirs, ours) = (self.contexts[owner].device, self.contexts[used_in].device);
        let what = format_args!(
            "uses {noun} of context {owner} (GPU {theirs}) in context {used_in} (GPU {ours})"
        );
        self.report(ReportKind::WrongContext, None, what);
        Err(code::INVALID_HANDLE)
    }

    /// Makes a device's primary context current, as `cudaSetDevice` does.
    pub fn bind_runtime(&mut self, device: usize) {
        self.contexts[device].kept_by_runtime = true;
        self.set_context(Some(device));
    }

    /// The context that libcudart and cuBLAS work in: the current one, or else that of GPU 0.
    pub fn runtime_context(&mut self) -> Outcome<usize> {
        if self.current_context().is_none() {
            self.bind_runtime(0);
        }
        self.context()
    }
}
