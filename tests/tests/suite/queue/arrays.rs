//! `ndarray`'s arrays and views.

use anyhow::Result;
use cuda_copy::Queue;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;
use ndarray::{Array, ArrayD, ArrayViewMutD, Slice, arr0, array};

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
fn threads_read_into_views_that_interleave(env: &Env) -> Result<()> {
    const LEN: usize = 50_000;
    let (queue, mut pixels) = (Queue::new(&env.device())?, Array::<u8, _>::zeros((LEN, 3)));
    let planes = [1, 2, 3].map(|seed| noise::<u8>(seed, LEN));
    for _ in 0..10 {
        pixels.fill(0);
        std::thread::scope(|scope| {
            for (mut channel, plane) in pixels.columns_mut().into_iter().zip(&planes) {
                let queue = &queue;
                scope.spawn(move || {
                    queue
                        .read_array(&mut channel, &queue.upload(plane).unwrap())
                        .unwrap()
                });
            }
        });
        (pixels.columns().into_iter().zip(&planes))
            .for_each(|(it, plane)| same(&it.to_vec(), plane));
    }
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
    both: [views_with_any_strides_go_up_and_come_back, threads_read_into_views_that_interleave, broadcasts_scalars_and_wrong_shapes],
}
