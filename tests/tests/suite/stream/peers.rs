//! Two devices, with and without access to each other's memory.

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Queue, Space, Stream};
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::Profile;

use super::pitched::boxes_arrive;
use super::support::*;

/// Runs `body` with a stream of each device: unconnected, connected, and with access one way.
fn on_each_link(body: impl Fn(&Env, &Stream, &Stream) -> Result<()>) -> Result<()> {
    for (profile, enable) in [
        (Profile::TwoGpusNoPeerAccess, false),
        (Profile::TwoGpus, false),
        (Profile::TwoGpus, true),
    ] {
        on_profile(profile, |env| {
            let [near, far] = stream_of_each_device(env)?;
            if enable {
                near.device().enable_peer_access(far.device())?;
            }
            body(env, &near, &far)
        })?;
    }
    Ok(())
}

fn copies_cross_devices_in_program_order(_: &Env) -> Result<()> {
    on_each_link(|env, near, far| {
        reserve_slabs(near)?;
        for ((to, from), value) in pairs_of_spaces().zip(1..) {
            // Between the host and a device, only that device's streams are sure to reach both.
            let copiers = match (to, from) {
                (Space::Pinned, _) => vec![far],
                (_, Space::Pinned) => vec![near],
                _ => vec![near, far],
            };
            for copier in copiers {
                let (mut dst, mut src) = (filled(near, to, 0)?, filled(far, from, 0)?);
                let hold = env.hold(far);
                far.fill(&mut src, value)?;
                copier.copy(&mut dst, &src)?;
                far.fill(&mut src, 0)?;
                drop((src, hold));
                holds_only(near, &dst, value)?;
            }
        }
        Ok(())
    })
}

fn boxes_cross_devices(_: &Env) -> Result<()> {
    on_each_link(|_, near, far| {
        boxes_arrive(near, (near, Space::Device), (far, Space::Device))?;
        boxes_arrive(far, (near, Space::Device), (far, Space::Managed))
    })
}

fn unconnected_devices_refuse_peer_access(_: &Env) -> Result<()> {
    on_profile(Profile::TwoGpusNoPeerAccess, |env| {
        let [near, far] = stream_of_each_device(env)?;
        assert!(!near.device().can_access_peer(far.device())?);
        refused(
            near.device().enable_peer_access(far.device()),
            ErrorKind::Unsupported,
            &["device 0", "device 1", "copy"],
        );
        Ok(())
    })
}

fn an_address_on_a_peer_needs_a_grant_that_covers_the_pool(_: &Env) -> Result<()> {
    on_profile(Profile::TwoGpus, |env| {
        let [near, far] = stream_of_each_device(env)?;
        let kernel = suite_kernel(near.device(), kernels::ADD_U32)?;
        let (mut ours, mut theirs) = (
            filled(&near, Space::Device, 1)?,
            filled(&far, Space::Device, 2)?,
        );
        let mut host = filled(&far, Space::Pinned, 0)?;
        let phrases = &["device 0 cannot address device memory of device 1"];
        invalid(near.fill(&mut theirs, 0), phrases);
        invalid(near.operation().read(&theirs), phrases);
        invalid(add(&near, &kernel, &mut ours, &theirs, 0), phrases);
        invalid(near.copy(&mut host, &theirs), &["use a stream of device 1"]);
        add(&near, &kernel, &mut host, &ours, 5)?;
        holds_only(&far, &host, 6)?;

        assert!(near.device().can_access_peer(far.device())?);
        near.device().enable_peer_access(far.device())?;
        near.device().enable_peer_access(far.device())?;
        add(&near, &kernel, &mut ours, &theirs, 10)?;
        add(&near, &kernel, &mut theirs, &ours, 10)?;
        holds_only(&near, &theirs, 22)?;
        invalid(far.fill(&mut ours, 0), &["device 1 cannot address"]);

        // A grant says nothing of another library's pool.
        // SAFETY: the owner keeps the memory alive, and nothing else uses it.
        let adopted = unsafe {
            Buffer::<u32>::from_raw(&far, Space::Device, address(&far, &theirs)?, WORDS, theirs)
        }?;
        invalid(near.operation().read(&adopted), phrases);
        Ok(())
    })
}

fn things_of_one_device_are_refused_on_the_other(_: &Env) -> Result<()> {
    on_each_link(|_, near, far| {
        let kernel = suite_kernel(far.device(), kernels::ADD_U32)?;
        let (mut dst, src) = (
            filled(near, Space::Device, 0)?,
            filled(near, Space::Device, 0)?,
        );
        invalid(
            add(near, &kernel, &mut dst, &src, 1),
            &["add_u32", "device 1", "device 0"],
        );
        invalid(
            near.timestamp()?.duration_since(&far.timestamp()?),
            &["different devices"],
        );
        // SAFETY: `far` outlives the call.
        invalid(
            unsafe { Stream::from_raw(near.device(), far.as_raw()) },
            &["primary context of device 0"],
        );
        Ok(())
    })
}

fn a_gemm_operand_on_another_device_is_named(_: &Env) -> Result<()> {
    on_each_link(|_, near, far| {
        for (stray, name) in ["A", "B", "C"].into_iter().enumerate() {
            let [a, b, mut c] = [0, 1, 2].map(|operand| {
                Buffer::<f32>::zeros(if operand == stray { far } else { near }, Space::Device, 4)
                    .unwrap()
            });
            let product = Queue::from_stream(near).gemm(
                1.0,
                a.matrix(2, 2)?,
                b.matrix(2, 2)?,
                0.0,
                c.matrix_mut(2, 2)?,
            );
            invalid(
                product,
                &[&format!("of {name} is on device 1"), "runs on device 0"],
            );
        }
        Ok(())
    })
}

register! {
    sim: [
        copies_cross_devices_in_program_order,
        boxes_cross_devices,
        unconnected_devices_refuse_peer_access,
        an_address_on_a_peer_needs_a_grant_that_covers_the_pool,
        things_of_one_device_are_refused_on_the_other,
        a_gemm_operand_on_another_device_is_named,
    ],
}
