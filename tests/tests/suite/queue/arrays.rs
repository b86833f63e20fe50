//! `ndarray`'s arrays and views.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::Result;
use cuda_copy::{Queue, Space};
use cuda_copy_tests::{Env, register};
use fastrand::Rng;
use ndarray::{Array, ArrayD, ArrayViewMutD, Slice, arr0, array, s};

use super::support::*;

/// A view of `array` with its axes in another order, some of them cut, stepped or reversed.
fn twisted(array: &mut ArrayD<u32>, seed: u64) -> ArrayViewMutD<'_, u32> {
    let (mut rng, mut axes) = (Rng::with_seed(seed), Vec::from_iter(0..array.ndim()));
    rng.shuffle(&mut axes);
    let mut view = array.view_mut().permuted_axes(axes);
    view.slice_each_axis_inplace(|axis| {
        Slice::new(
            rng.isize(0..=axis.len as isize / 3),
            None,
            [1, 1, 1, 2, -1, -3][rng.usize(..6)],
        )
    });
    view
}

fn views_with_any_strides_go_up_and_come_back(env: &Env) -> Result<()> {
    // The first leaves most of these to the host, and the second to the kernel, up to its number of axes.
    let queues = [
        miniature().open(&env.device())?,
        miniature().kernel_below(1).open(&env.device())?,
    ];
    for seed in 0..400 {
        let (mut rng, queue) = (Rng::with_seed(seed), &queues[seed as usize % 2]);
        let (axes, longest) = [(1, 5000), (2, 90), (3, 22), (5, 7), (6, 6), (7, 5)][rng.usize(..6)];
        let shape = Vec::from_iter((0..axes).map(|_| rng.usize(usize::from(seed > 9)..longest)));
        let mut array = Array::from_shape_vec(&shape[..], noise(1, shape.iter().product()))?;
        let view = twisted(&mut array, seed).to_owned();
        let buffer = queue.upload_array(&twisted(&mut array, seed))?;
        same(
            &queue.to_vec(&buffer)?,
            &Vec::from_iter(view.iter().copied()),
        );
        assert_eq!(queue.to_array(&buffer, view.shape())?, view);

        let (mut found, mut expected) = (ArrayD::zeros(&shape[..]), ArrayD::zeros(&shape[..]));
        twisted(&mut expected, seed).assign(&view);
        queue.read_array(&mut twisted(&mut found, seed), &buffer)?;
        assert_eq!(found, expected);
    }
    Ok(())
}

/// The bytes between a view's elements are not the call's to read or write back.
fn another_thread_may_write_a_view_that_interleaves(env: &Env) -> Result<()> {
    const LEN: usize = 64;
    let (queue, mut pixels) = (Queue::new(&env.device())?, Array::<u8, _>::zeros((LEN, 2)));
    let (plane, is_done) = (noise::<u8>(1, LEN), AtomicBool::new(false));
    let src = place(&queue, Space::Pinned, &plane)?;
    let (mut ours, mut theirs) = pixels.multi_slice_mut((s![.., 0], s![.., 1]));
    thread::scope(|scope| {
        let counter = scope.spawn(|| {
            let mut count = 0_u8;
            while !is_done.load(Relaxed) && theirs.iter().all(|&it| it == count) {
                count = count.wrapping_add(1);
                black_box(&mut theirs).fill(count);
            }
            theirs.iter().all(|&it| it == count)
        });
        let outcome = (0..20_000).try_for_each(|_| queue.read_array(&mut ours, &src));
        is_done.store(true, Relaxed);
        assert!(
            counter.join().unwrap(),
            "a write to the other view was lost"
        );
        outcome
    })?;
    same(&ours.to_vec(), &plane);
    Ok(())
}

fn broadcasts_scalars_and_wrong_shapes(env: &Env) -> Result<()> {
    let (queue, row) = (Queue::new(&env.device())?, array![1_u8, 2]);
    let repeated = queue.upload_array(&row.broadcast((2, 2)).unwrap())?;
    assert_eq!(queue.to_array(&repeated, (2, 2))?, array![[1, 2], [1, 2]]);
    let column = Array::from_shape_vec((300, 1), noise::<[u8; 3]>(1, 300))?;
    let turned = column.t();
    for view in [
        column.broadcast((300, 70)).unwrap(),
        turned.broadcast((70, 300)).unwrap(),
    ] {
        assert_eq!(
            queue.to_array(&queue.upload_array(&view)?, view.dim())?,
            view
        );
    }
    let mut units = Array::from_elem((3, 4), ());
    queue.read_array(
        &mut units.view_mut().reversed_axes(),
        &queue.upload_array(&Array::from_elem((3, 4), ()).t())?,
    )?;
    assert_eq!(
        queue.to_array(&queue.upload_array(&arr0(7_u8))?, ())?,
        arr0(7)
    );
    invalid(queue.to_array(&repeated, [3]), &["4 elements", "[3]"]);
    invalid(queue.to_array(&repeated, [usize::MAX, 2]), &["4 elements"]);
    invalid(
        queue.to_array(&queue.alloc::<u8>(0)?, [0, usize::MAX]),
        &["no array"],
    );
    invalid(
        queue.read_array(&mut row.clone(), &repeated),
        &["4 elements", "[2]"],
    );
    Ok(())
}

register! {
    both: [
        views_with_any_strides_go_up_and_come_back,
        another_thread_may_write_a_view_that_interleaves,
        broadcasts_scalars_and_wrong_shapes,
    ],
}
