//! The ledger's rules, one at a time, and under loom in every interleaving.

use std::sync::Arc;

use super::*;

#[derive(Clone)]
struct At(Arc<Timeline>, u64);

impl Point for At {
    fn timeline(&self) -> &Timeline {
        &self.0
    }

    fn seq(&self) -> u64 {
        self.1
    }
}

fn stream() -> Arc<Timeline> {
    Arc::new(Timeline::new())
}

fn record(stream: &Arc<Timeline>) -> At {
    At(stream.clone(), stream.append(|| Ok(())).unwrap())
}

fn conflicts(ledger: &Ledger<At>, mode: Mode) -> Points<At> {
    let mut points = Points::new();
    ledger.conflicts(mode, &mut points).unwrap();
    points
}

fn waits_for(ledger: &Ledger<At>, mode: Mode, point: &At) -> bool {
    conflicts(ledger, mode)
        .iter()
        .any(|found| found.covers(point))
}

#[cfg(not(loom))]
mod rules {
    use super::*;

    #[test]
    fn a_late_stamp_does_not_replace_a_newer_one() {
        let (ledger, stream) = (Ledger::after([]), stream());
        let (older, newer) = (record(&stream), record(&stream));
        ledger.stamp(&newer, Mode::Read, &[]);
        ledger.stamp(&older, Mode::Write, &[]);
        ledger.stamp(&older, Mode::Read, &[]);
        assert!(waits_for(&ledger, Mode::Write, &newer));
        assert!(waits_for(&ledger, Mode::Read, &older));
    }

    #[test]
    fn a_write_removes_only_what_it_waited_for() {
        let (waited, concurrent, write) = (record(&stream()), record(&stream()), record(&stream()));
        let ledger = Ledger::after([waited.clone(), concurrent.clone()]);
        ledger.stamp(&write, Mode::Write, std::slice::from_ref(&waited));
        assert!(waits_for(&ledger, Mode::Read, &concurrent));
        assert!(!waits_for(&ledger, Mode::Read, &waited));
    }

    #[test]
    fn reads_do_not_wait_for_reads() {
        let (ledger, read) = (Ledger::after([]), record(&stream()));
        ledger.stamp(&read, Mode::Read, &[]);
        assert!(conflicts(&ledger, Mode::Read).is_empty());
        assert!(waits_for(&ledger, Mode::Write, &read));
    }

    #[test]
    fn the_list_stays_short_behind_a_stalled_stream() {
        let stalled = record(&stream());
        let ledger = Ledger::after([stalled.clone()]);
        for _ in 0..1000 {
            for stale in ledger.stamp(&record(&stream()), Mode::Read, &[]) {
                if !stale.covers(&stalled) {
                    stale.0.advance(stale.1);
                }
            }
        }
        assert!(lock(&ledger.0).entries.len() <= 2 * SHORT);
        assert!(waits_for(&ledger, Mode::Read, &stalled));
    }

    #[test]
    fn a_failed_ledger_reports_its_first_error() {
        let ledger = Ledger::<At>::after([]);
        ledger.fail(&crate::error::invalid!("first"));
        ledger.fail(&crate::error::invalid!("second"));
        let error = ledger
            .conflicts(Mode::Read, &mut Points::new())
            .unwrap_err();
        assert_eq!(error.to_string(), "first");
    }
}

#[cfg(loom)]
mod loom_models {
    use super::*;

    /// The three steps of an operation. Returns its end and what it waited for.
    fn operate(ledger: &Ledger<At>, stream: &Arc<Timeline>, mode: Mode) -> (At, Points<At>) {
        let waited = conflicts(ledger, mode);
        let end = record(stream);
        ledger.stamp(&end, mode, &waited);
        (end, waited)
    }

    #[test]
    fn no_concurrent_access_is_forgotten() {
        use Mode::*;
        for (modes, one_stream) in [[Read, Read], [Read, Write], [Write, Write]]
            .into_iter()
            .flat_map(|m| [(m, true), (m, false)])
        {
            loom::model(move || {
                let ledger = Arc::new(Ledger::after([]));
                let first = stream();
                let second = if one_stream { first.clone() } else { stream() };
                let shared = ledger.clone();
                let other = loom::thread::spawn(move || operate(&shared, &first, modes[0]));
                let ours = operate(&ledger, &second, modes[1]);
                let done = [other.join().unwrap(), ours];
                for later in [Read, Write] {
                    for (index, (end, _)) in done.iter().enumerate() {
                        let (peer, peer_waited) = &done[1 - index];
                        let through_peer = waits_for(&ledger, later, peer)
                            && peer_waited.iter().any(|w| w.covers(end));
                        let needed = later.max(modes[index]) == Write;
                        assert!(!needed || waits_for(&ledger, later, end) || through_peer);
                    }
                }
            });
        }
    }

    #[test]
    fn numbers_follow_the_order_of_recording() {
        loom::model(|| {
            let (stream, position) = (stream(), Arc::new(AtomicU64::new(0)));
            let append = move || {
                let mut at = 0;
                let seq = stream.append(|| {
                    at = position.fetch_add(1, Ordering::SeqCst) + 1;
                    Ok(())
                });
                assert_eq!(seq.unwrap(), at);
            };
            let other = loom::thread::spawn(append.clone());
            append();
            other.join().unwrap();
        });
    }

    #[test]
    fn passing_an_older_point_never_drops_a_newer_one() {
        loom::model(|| {
            let stream = stream();
            let older = record(&stream);
            let ledger = Ledger::after([older.clone()]);
            let poller = loom::thread::spawn(move || older.0.advance(older.1));
            let (newer, _) = operate(&ledger, &stream, Mode::Read);
            poller.join().unwrap();
            assert!(waits_for(&ledger, Mode::Write, &newer));
            assert!(conflicts(&ledger, Mode::Read).is_empty());
        });
    }
}
