//! The ledger's rules, one at a time, and under loom in every interleaving.

use std::sync::Arc;

use super::*;

#[derive(Clone)]
pub(crate) struct At(Arc<Timeline>, u64);

impl Point for At {
    fn timeline(&self) -> &Timeline {
        &self.0
    }

    fn seq(&self) -> u64 {
        self.1
    }
}

pub(crate) fn stream() -> Arc<Timeline> {
    Arc::new(Timeline::new())
}

pub(crate) fn record(stream: &Arc<Timeline>) -> At {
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
        ledger.stamp(&newer, Mode::Read, &[], |_| {});
        ledger.stamp(&older, Mode::Write, &[], |_| {});
        ledger.stamp(&older, Mode::Read, &[], |_| {});
        assert!(waits_for(&ledger, Mode::Write, &newer));
        assert!(waits_for(&ledger, Mode::Read, &older));
    }

    #[test]
    fn a_write_removes_only_what_it_waited_for() {
        let (waited, concurrent, write) = (record(&stream()), record(&stream()), record(&stream()));
        let ledger = Ledger::after([waited.clone(), concurrent.clone()]);
        ledger.stamp(&write, Mode::Write, std::slice::from_ref(&waited), |_| {});
        assert!(waits_for(&ledger, Mode::Read, &concurrent));
        assert!(!waits_for(&ledger, Mode::Read, &waited));
    }

    #[test]
    fn a_write_behind_many_readers_looks_at_each_only_a_few_times() {
        thread_local!(static LOOKS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

        #[derive(Clone)]
        struct Counted(At);

        impl Point for Counted {
            fn timeline(&self) -> &Timeline {
                LOOKS.set(LOOKS.get() + 1);
                self.0.timeline()
            }

            fn seq(&self) -> u64 {
                self.0.seq()
            }
        }

        let readers = Vec::from_iter((0..3000).map(|_| Counted(record(&stream()))));
        let (ledger, mut waited) = (Ledger::after(readers.iter().rev().cloned()), Points::new());
        ledger.conflicts(Mode::Write, &mut waited).unwrap();
        merge_all(&mut waited, &readers);
        ledger.stamp(&Counted(record(&stream())), Mode::Write, &waited, |_| {});
        assert_eq!((waited.len(), lock(&ledger.state).entries.len()), (3000, 1));
        assert!(LOOKS.get() < 100 * readers.len(), "{}", LOOKS.get());
    }

    #[test]
    fn a_fork_starts_with_the_open_entries_and_then_goes_its_own_way() {
        let (read, later) = (record(&stream()), record(&stream()));
        let whole = Ledger::after([]);
        whole.stamp(&read, Mode::Read, &[], |_| {});
        let parts = [whole.fork().unwrap(), whole.fork().unwrap()];
        parts[0].stamp(&later, Mode::Write, &[], |_| {});
        assert!(waits_for(&parts[1], Mode::Write, &read));
        assert!(conflicts(&parts[1], Mode::Read).is_empty());
    }

    #[test]
    fn reads_do_not_wait_for_reads() {
        let (ledger, read) = (Ledger::after([]), record(&stream()));
        ledger.stamp(&read, Mode::Read, &[], |_| {});
        assert!(conflicts(&ledger, Mode::Read).is_empty());
        assert!(waits_for(&ledger, Mode::Write, &read));
    }

    #[test]
    fn the_list_stays_short_behind_a_stalled_stream() {
        let stalled = record(&stream());
        let ledger = Ledger::after([stalled.clone()]);
        for _ in 0..1000 {
            ledger.stamp(&record(&stream()), Mode::Read, &[], |stale| {
                if !stale.covers(&stalled) {
                    stale.0.advance(stale.1);
                }
            });
        }
        assert!(lock(&ledger.state).entries.len() <= 2 * SHORT);
        assert!(waits_for(&ledger, Mode::Read, &stalled));
    }

    /// Stamps come late and in any order, as from threads. Every one is remembered here, and none in the ledger
    /// stands for another's wait.
    #[test]
    fn the_summary_and_the_entries_forget_no_open_access() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let streams = Vec::from_iter((0..random.usize(1..4)).map(|_| stream()));
            let (ledger, mut recorded, mut stamped) = (Ledger::after([]), vec![], vec![]);
            for _ in 0..40 {
                let (on, mode) = (
                    &streams[random.usize(..streams.len())],
                    [Mode::Read, Mode::Write][random.usize(..2)],
                );
                match random.u8(..8) {
                    0 => on.advance(random.u64(..=on.newest())),
                    1 => on.advance(on.newest()),
                    2..5 => recorded.push((record(on), mode)),
                    _ if recorded.is_empty() => {}
                    _ => {
                        let (end, mode) = recorded.swap_remove(random.usize(..recorded.len()));
                        ledger.stamp(&end, mode, &[], |_| {});
                        stamped.push((end, mode));
                    }
                }
                let open = || stamped.iter().filter(|(end, _)| !end.has_passed());
                if random.bool() {
                    assert_eq!(ledger.is_settled(), open().count() == 0, "{seed}");
                }
                for (end, earlier) in open() {
                    assert!(
                        end.stream() == on.id || !ledger.is_clear_for(on.id),
                        "{seed}"
                    );
                    let conflicts = mode.max(*earlier) == Mode::Write;
                    assert!(!conflicts || waits_for(&ledger, mode, end), "{seed}");
                }
                assert!(lock(&ledger.state).entries.len() <= 3 * streams.len());
            }
        }
    }

    #[test]
    fn a_ledger_that_refuses_access_is_clear_for_no_stream() {
        let (on, error) = (stream(), crate::support::invalid!("no"));
        for refuse in [Ledger::fail, Ledger::withhold] {
            let ledger = Ledger::after([record(&on)]);
            assert!(ledger.is_clear_for(on.id));
            refuse(&ledger, &error);
            ledger.stamp(&record(&on), Mode::Write, &[], |_| {});
            on.advance(on.newest());
            assert!(!ledger.is_settled() && !ledger.is_clear_for(on.id) && ledger.check().is_err());
        }
    }

    #[test]
    fn a_failed_ledger_reports_its_first_error() {
        let ledger = Ledger::<At>::after([]);
        ledger.fail(&crate::support::invalid!("first"));
        ledger.fail(&crate::support::invalid!("second"));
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
        let waited = match ledger.is_clear_for(stream.id) {
            true => Points::new(),
            false => conflicts(ledger, mode),
        };
        let end = record(stream);
        ledger.stamp(&end, mode, &waited, |_| {});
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

    struct Guarded(Guard, Ledger<At>);

    impl AsRef<Guard> for Arc<Guarded> {
        fn as_ref(&self) -> &Guard {
            &self.0
        }
    }

    fn guards(touched: &[(Arc<Guarded>, Mode)], is_nested: bool) -> CallGuards<'_> {
        CallGuards::take(touched.iter().map(|(it, mode)| (&it.0, *mode)), is_nested)
    }

    /// One operation on all of `touched`, whose guards the caller has.
    fn operate_on(touched: &[(Arc<Guarded>, Mode)]) -> (At, Points<At>) {
        let waited = touched
            .iter()
            .flat_map(|(it, mode)| conflicts(&it.1, *mode));
        let (waited, end) = (Points::from_iter(waited), record(&stream()));
        (touched.iter()).for_each(|(it, mode)| it.1.stamp(&end, *mode, &[], |_| {}));
        (end, waited)
    }

    /// The same by a replay or else by a call, on a thread that has no guards.
    fn operate_guarded(touched: &[(Arc<Guarded>, Mode)], is_replay: bool) -> (At, Points<At>) {
        let _replay = is_replay.then(|| ReplayGuards::take(touched, false).unwrap());
        let _call = (!is_replay).then(|| guards(touched, false));
        operate_on(touched)
    }

    fn operate_nested(touched: &[(Arc<Guarded>, Mode)]) -> (At, Points<At>) {
        let _call = guards(touched, true);
        operate_on(touched)
    }

    fn bounded(preemptions: usize, check: impl Fn() + Send + Sync + 'static) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemptions);
        model.check(check);
    }

    fn held() -> Arc<Guarded> {
        let it = Arc::new(Guarded(Guard::default(), Ledger::after([])));
        it.0.hold();
        it
    }

    fn is_behind((_, waited): &(At, Points<At>), (end, _): &(At, Points<At>)) -> bool {
        waited.iter().any(|it| it.covers(end))
    }

    #[test]
    fn a_replay_and_what_conflicts_with_it_are_ordered_one_way() {
        use Mode::*;
        for modes in [[Read, Write], [Write, Read], [Write, Write]] {
            for is_replay in [false, true] {
                loom::model(move || {
                    let both = [held(), held()];
                    let replay = both.clone().map(|it| (it, modes[0]));
                    let mut other = both.map(|it| (it, modes[1]));
                    if !is_replay {
                        // A call takes its guards in any order.
                        other.reverse();
                    }
                    let theirs = loom::thread::spawn(move || operate_guarded(&replay, true));
                    let ours = operate_guarded(&other, is_replay);
                    let theirs = theirs.join().unwrap();
                    assert!(is_behind(&ours, &theirs) != is_behind(&theirs, &ours));
                });
            }
        }
    }

    /// As when the closure of an operation makes a call of its own.
    #[test]
    fn a_waiting_replay_holds_up_no_nested_call() {
        loom::model(|| {
            let [first, second] = [held(), held()];
            let replay = [first.clone(), second.clone()].map(|it| (it, Mode::Write));
            let outer = [(second.clone(), Mode::Read)];
            let outer = guards(&outer, false);
            let theirs = loom::thread::spawn(move || operate_guarded(&replay, true));
            let ours = operate_nested(&[(first, Mode::Write), (second.clone(), Mode::Read)]);
            drop(outer);
            assert!(is_behind(&theirs.join().unwrap(), &ours));
        });
    }

    #[test]
    fn a_replay_comes_before_or_after_every_operation_of_a_call() {
        bounded(4, || {
            let touched = [(held(), Mode::Write)];
            let replay = touched.clone();
            let theirs = loom::thread::spawn(move || operate_guarded(&replay, true));
            let call = guards(&touched, false);
            let ours = [operate_nested(&touched), operate_nested(&touched)];
            drop(call);
            let theirs = theirs.join().unwrap();
            assert!(is_behind(&ours[0], &theirs) != is_behind(&theirs, &ours[1]));
        });
    }

    #[test]
    fn a_call_that_starts_while_a_replay_waits_comes_after_it() {
        bounded(3, || {
            let it = held();
            let (read, write) = ([(it.clone(), Mode::Read)], [(it.clone(), Mode::Write)]);
            let (early, late) = (guards(&read, false), read.clone());
            let replay = loom::thread::spawn(move || operate_guarded(&write, true));
            let newcomer = loom::thread::spawn(move || {
                let is_late = it.0.is_claimed();
                (is_late, operate_guarded(&late, false))
            });
            drop(early);
            let (replay, (is_late, call)) = (replay.join().unwrap(), newcomer.join().unwrap());
            assert!(!is_late || is_behind(&call, &replay));
        });
    }

    /// Time stands still here, so giving way would be a deadlock.
    #[test]
    fn a_replay_that_waits_for_a_call_holds_up_no_other_graph() {
        bounded(3, || {
            let [shared, edited] = [held(), held()].map(|it| (it, Mode::Write));
            let (both, edited) = ([shared.clone(), edited.clone()], [edited]);
            let call = guards(&edited, false);
            let waiting = loom::thread::spawn(move || operate_guarded(&both, true));
            let others = [(); 2].map(|()| operate_guarded(std::slice::from_ref(&shared), true));
            drop(call);
            assert!(is_behind(&waiting.join().unwrap(), &others[1]));
        });
    }

    /// Each has the guard that the other's replay needs.
    #[test]
    fn two_closures_that_replay_do_not_wait_for_each_other() {
        bounded(4, || {
            let both = [held(), held()].map(|it| [(it, Mode::Write)]);
            let replay_inside = move |side: usize| {
                let _call = guards(&both[side], false);
                ReplayGuards::take(&both[1 - side], true).is_some()
            };
            let theirs = loom::thread::spawn({
                let replay_inside = replay_inside.clone();
                move || replay_inside(0)
            });
            let outcomes = [replay_inside(1), theirs.join().unwrap()];
            // With no call open, neither is refused.
            assert!(outcomes == [true; 2] || replay_inside(0) && replay_inside(1));
        });
    }

    #[test]
    fn every_sleeper_is_woken() {
        bounded(3, || {
            let it = held();
            let enter = |is_replay| {
                let touched = [(it.clone(), Mode::Write)];
                loom::thread::spawn(move || operate_guarded(&touched, is_replay))
            };
            let others = [enter(true), enter(false)];
            let ours = operate_guarded(&[(it.clone(), Mode::Write)], true);
            for theirs in others.map(|it| it.join().unwrap()) {
                assert!(is_behind(&ours, &theirs) != is_behind(&theirs, &ours));
            }
        });
    }

    /// Two threads read, and one of them looks at the ledger first. A write comes after both.
    #[test]
    fn a_later_call_never_finds_a_stale_summary() {
        loom::model(|| {
            let (first, second) = (stream(), stream());
            let ledger = Arc::new(Ledger::after([record(&first)]));
            let (shared, other) = (ledger.clone(), second.clone());
            let theirs = loom::thread::spawn(move || operate(&shared, &other, Mode::Read));
            first.advance(1);
            ledger.is_settled();
            let (ours, _) = operate(&ledger, &first, Mode::Read);
            let (theirs, _) = theirs.join().unwrap();
            assert!(!ledger.is_settled());
            assert!(!ledger.is_clear_for(first.id) && !ledger.is_clear_for(second.id));
            assert!(
                [ours, theirs]
                    .iter()
                    .all(|it| waits_for(&ledger, Mode::Write, it))
            );
        });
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
