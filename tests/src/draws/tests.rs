use super::*;

fn draws(family: Family, bytes: usize) -> impl Iterator<Item = Draw> {
    (0..300).map(move |index| family.draw(7, index, bytes))
}

/// The bytes of the largest operand, for a draw of one shape.
fn largest(draw: &Draw) -> usize {
    let lens = (0..3).map(|it| draw.product.lens()[it] * draw.matrices(it));
    lens.max().unwrap() * draw.element.size()
}

#[test]
fn every_draw_parses_back_from_its_line() {
    for (family, bytes) in Family::ALL
        .into_iter()
        .flat_map(|it| [(it, 2048), (it, FULL_BYTES)])
    {
        for draw in draws(family, bytes) {
            assert_eq!(draw.to_string().parse::<Draw>().unwrap(), draw);
        }
    }
    let named = draws(Family::Named, FULL_BYTES).map(|it| it.to_string());
    assert!(named.take(NAMED.len()).eq(NAMED));
}

#[test]
fn a_bad_line_is_refused_with_its_fault() {
    for (line, fault) in [
        ("small f32 1x2x3", "too few words"),
        (
            "small f8 1x2x3 nn beta=0 even=1",
            "`f8` is none of f16, bf16",
        ),
        ("small f32 1x2 nn beta=0 even=1", "not 3 numbers"),
        ("small f32 1x0x3 nn beta=0 even=1", "at least 1"),
        ("tall f32 1x2x3 nn beta=0 gemm=2", "one product"),
        ("small f32 1x2x3 nn beta=0 even=1 gap=1", "no option"),
        ("few f32 99999x99999x1 nn beta=0 even=99999", "no device"),
    ] {
        let error = format!("{:#}", line.parse::<Draw>().unwrap_err());
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn draws_fill_their_bytes_unless_the_count_is_at_its_most() {
    use Family::*;
    for draw in [Small, Medium, Long, Tall, Shared, Padded]
        .into_iter()
        .flat_map(|it| draws(it, FULL_BYTES))
    {
        let is_capped = draw.count == 4 << 20 || draw.product.mnk.contains(&(4 << 20));
        assert!(largest(&draw) <= FULL_BYTES, "{draw}");
        assert!(
            is_capped || largest(&draw) > FULL_BYTES / 100 * 99,
            "{draw}"
        );
    }
    assert!(draws(Few, FULL_BYTES).all(|it| largest(&it) <= FULL_BYTES));
    assert!(draws(Experts, FULL_BYTES).all(|it| (4..=256).contains(&it.count)));
    assert!(draws(Mixed, FULL_BYTES).all(|it| (16..=4096).contains(&it.count)));
}

#[test]
fn the_work_counts_a_shared_matrix_once_and_a_c_that_is_read_twice() {
    let draw: Draw = "shared f32 2x3x5 nn beta=1 shared-b=10 pad=1,1,1"
        .parse()
        .unwrap();
    assert_eq!(draw.work(), [4 * (100 + 15 + 2 * 60), 300]);
}

#[test]
fn the_work_counts_only_the_matrices_that_rows_choose_and_each_terms_own() {
    let draw = |line: &str| line.parse::<Draw>().unwrap();
    let routed = draw("skewed f32 4x3x5 nn beta=0 routed=9 each=2 skew=one");
    assert_eq!(routed.lists(), [[4; 8]]);
    assert_eq!(routed.work(), [4 * (20 + 15 + 24), 120]);
    let indexed = draw("indexed f32 2x3x5 nn beta=0 indexed=12 each=4 pool=2 skew=one");
    assert_eq!(indexed.lists()[2], [0, 12, 12]);
    assert_eq!(indexed.work(), [4 * (120 + 180 + 18 + 24), 360]);
}
