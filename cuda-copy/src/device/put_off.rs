//! Clean-up that a capture was in the way of.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Device;
use crate::support::lock;

/// Returns whether it is done.
type Chore = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
pub(super) struct PutOff {
    /// Changed under the lock.
    is_any: AtomicBool,
    chores: Mutex<Vec<Chore>>,
}

impl Device {
    pub(crate) fn put_off(&self, chore: Chore) {
        let mut chores = lock(&self.0.put_off.chores);
        chores.push(chore);
        self.0.put_off.is_any.store(true, Relaxed);
    }

    /// Tries each chore again. One may drop a foreign owner, so the caller must hold no lock.
    #[inline]
    pub(crate) fn resume_put_off(&self) {
        if self.0.put_off.is_any.load(Relaxed) {
            self.resume_all();
        }
    }

    #[cold]
    fn resume_all(&self) {
        let mut list = lock(&self.0.put_off.chores);
        let mut chores = std::mem::take(&mut *list);
        self.0.put_off.is_any.store(false, Relaxed);
        drop(list);
        chores.retain_mut(|chore| !chore());
        chores.into_iter().for_each(|chore| self.put_off(chore));
    }
}
