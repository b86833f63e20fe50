//! Two- and three-dimensional copies.

use anyhow::Result;
use cuda_copy::{Buffer, Extent, Pitch, Queue, Space, Stream};
use cuda_copy_tests::{Env, register};

use super::support::*;

/// A width, rows and layers, then the row and layer pitches of the destination and of the source.
type Case = ([usize; 3], [usize; 2], [usize; 2]);

const CASES: [Case; 8] = [
    ([5, 7, 1], [9, 0], [6, 0]),
    ([5, 7, 1], [5, 0], [5, 0]),
    ([5, 1, 1], [8, 0], [9, 0]),
    ([1, 300, 1], [3, 0], [1, 0]),
    ([5, 4, 3], [7, 28], [6, 24]),
    ([5, 4, 3], [7, 26], [5, 33]),
    ([3, 2, 9], [4, 11], [5, 8]),
    ([3, 1, 4], [3, 10], [3, 3]),
];

/// Copies each box between buffers that end with its last element, and checks the gaps too.
pub fn boxes_arrive(copier: &Stream, to: (&Stream, Space), from: (&Stream, Space)) -> Result<()> {
    for ([width, rows, layers], dst_pitch, src_pitch) in CASES {
        let start = |[row, layer]: [usize; 2], y: usize, z: usize| y * row + z * layer;
        let span = |pitch| start(pitch, rows - 1, layers - 1) + width;
        let values: Vec<u16> = (1..=span(src_pitch) as u16).collect();
        let mut expected = vec![0; span(dst_pitch)];
        for (y, z) in (0..rows).flat_map(|y| (0..layers).map(move |z| (y, z))) {
            expected[start(dst_pitch, y, z)..][..width]
                .copy_from_slice(&values[start(src_pitch, y, z)..][..width]);
        }
        let src = upload(from.0, from.1, &values)?;
        let mut dst = Buffer::zeros(to.0, to.1, expected.len())?;
        let pitch = |[row, layer]: [usize; 2]| Pitch::new(row).layer(layer);
        Queue::from_stream(copier).copy_pitched(
            &mut dst,
            pitch(dst_pitch),
            &src,
            pitch(src_pitch),
            Extent::new(width, rows).layers(layers),
        )?;
        holds(to.0, &dst, &expected)?;
    }
    Ok(())
}

fn boxes_copy_between_every_pair_of_spaces(env: &Env) -> Result<()> {
    let [copier, other] = streams(env);
    pairs_of_spaces().try_for_each(|(to, from)| boxes_arrive(&copier, (&other, to), (&other, from)))
}

fn boxes_copy_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(boxes_copy_between_every_pair_of_spaces)
}

fn layers_follow_one_another_by_default(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let src = upload(&stream, Space::Device, &[1, 2, 0, 3, 4, 0, 5, 6, 0, 7, 8])?;
    let mut dst = Buffer::new(&stream, Space::Pinned, 8)?;
    Queue::from_stream(&stream).copy_pitched(
        &mut dst,
        Pitch::new(2),
        &src,
        Pitch::new(3),
        Extent::new(2, 2).layers(2),
    )?;
    assert_eq!(dst.view()?, [1, 2, 3, 4, 5, 6, 7, 8]);
    Ok(())
}

fn a_box_that_overlaps_itself_or_does_not_fit_is_refused(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let src = upload(&stream, Space::Device, &[1_u32; 35])?;
    let mut dst = Buffer::zeros(&stream, Space::Device, 34)?;
    let mut copy = |to, from, extent| {
        Queue::from_stream(&stream).copy_pitched(&mut dst, to, &src, from, extent)
    };
    let (dense, extent) = (Pitch::new(5), Extent::new(5, 4));
    invalid(
        copy(Pitch::new(4), dense, extent),
        &["destination's row pitch of 4", "width of 5"],
    );
    invalid(
        copy(dense, Pitch::new(0), extent),
        &["source's row pitch of 0"],
    );
    invalid(
        copy(Pitch::new(10), dense, extent),
        &["spans 35", "destination has 34"],
    );
    invalid(
        copy(dense, Pitch::new(11), extent),
        &["spans 38", "source has 35"],
    );
    invalid(
        copy(dense.layer(9), dense, Extent::new(5, 2).layers(2)),
        &["layer pitch of 9", "10 elements"],
    );
    // Each of these spans a few elements if the arithmetic wraps.
    invalid(
        copy(Pitch::new(1 << 63), dense, Extent::new(5, 3)),
        &["destination has 34"],
    );
    invalid(
        copy(dense, dense.layer(1 << 63), Extent::new(5, 1).layers(3)),
        &["source has 35"],
    );
    let most = Pitch::new(usize::MAX);
    invalid(
        copy(
            most,
            most,
            Extent::new(usize::MAX, usize::MAX).layers(usize::MAX),
        ),
        &["destination has 34"],
    );
    holds_only(&stream, &dst, 0)
}

register! {
    both: [
        boxes_copy_between_every_pair_of_spaces,
        layers_follow_one_another_by_default,
        a_box_that_overlaps_itself_or_does_not_fit_is_refused,
    ],
    sim: [boxes_copy_on_every_profile],
}
