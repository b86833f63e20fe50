//! Launching kernels: arguments, shapes and shared memory.

use anyhow::Result;
use cuda_copy::{
    Argument, Arguments, Buffer, ByValue, LaunchConfig, Module, Space, Stream, bf16, f16,
};
use cuda_copy_tests::{Env, kernels, register, skip};
use cuda_sim::Profile;

use super::support::*;

/// Stores `x`, `y` and `z` of its grid and then of its block, its scalars from the widest to the
/// narrowest, and last its array.
const ECHO: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry echo(.param .u64 out, .param .u8 a, .param .u64 b, .param .u16 c, .param .u32 d,
                     .param .align 4 .b8 e[20])
{
    .reg .b16 %h;
    .reg .b32 %r;
    .reg .b64 %to, %w;
    ld.param.u64 %to, [out];
    mov.u32 %r, %nctaid.x; st.u32 [%to], %r;
    mov.u32 %r, %nctaid.y; st.u32 [%to+4], %r;
    mov.u32 %r, %nctaid.z; st.u32 [%to+8], %r;
    mov.u32 %r, %ntid.x; st.u32 [%to+12], %r;
    mov.u32 %r, %ntid.y; st.u32 [%to+16], %r;
    mov.u32 %r, %ntid.z; st.u32 [%to+20], %r;
    ld.param.u64 %w, [b]; st.u64 [%to+24], %w;
    ld.param.u32 %r, [d]; st.u32 [%to+32], %r;
    ld.param.u16 %h, [c]; cvt.u32.u16 %r, %h; st.u32 [%to+36], %r;
    ld.param.u8 %h, [a]; cvt.u32.u16 %r, %h; st.u32 [%to+40], %r;
    ld.param.u32 %r, [e]; st.u32 [%to+44], %r;
    ld.param.u32 %r, [e+4]; st.u32 [%to+48], %r;
    ld.param.u32 %r, [e+8]; st.u32 [%to+52], %r;
    ld.param.u32 %r, [e+12]; st.u32 [%to+56], %r;
    ld.param.u32 %r, [e+16]; st.u32 [%to+60], %r;
    ret;
}
";

fn echo(launch: &mut cuda_sim::Launch<'_, '_>) {
    let wide: [u32; 2] = launch.arg(2);
    let narrow = [
        launch.arg(4),
        launch.arg::<u16>(3).into(),
        launch.arg::<u8>(1).into(),
    ];
    let words = [
        &launch.grid()[..],
        &launch.block(),
        &wide,
        &narrow,
        &launch.arg::<[u32; 5]>(5),
    ]
    .concat();
    launch.write(launch.arg(0), &words);
}

fn scalars_and_shapes_reach_the_kernel(env: &Env) -> Result<()> {
    env.sim().inspect(|sim| sim.register_kernel("echo", echo));
    // SAFETY: the image is PTX text.
    let kernel = unsafe { Module::load(&env.device(), ECHO) }?.kernel("echo")?;
    let [stream] = streams(env);
    let mut out = Buffer::<u32>::new(&stream, Space::Device, 16)?;
    let (config, array) = (
        LaunchConfig::new([2, 3, 4], [5, 6]),
        [11_u32, 12, 13, 14, 15],
    );
    macro_rules! echoes {
        ($($scalars:expr => $words:expr;)*) => {$(
            // SAFETY: the scalars have 1, 8, 2 and 4 bytes, and the kernel writes 16 words.
            unsafe { stream.launch(&kernel, config, (&mut out, $scalars, ByValue(array))) }?;
            holds(&stream, &out, &[&[2, 3, 4, 5, 6, 1][..], &$words, &array].concat())?;
        )*};
    }
    echoes! {
        (1_u8, 2_u64 << 32, 3_u16, 4_u32) => [0, 2, 4, 3, 1];
        (-1_i8, -2_i64, -3_i16, -4_i32) => [!1, !0, !3, 0xfffd, 0xff];
        (true, 1.0_f64, f16::ONE, 1.0_f32) => [0, 0x3ff0_0000, 0x3f80_0000, 0x3c00, 1];
        (false, 7_usize, bf16::ONE, ByValue([1_u8, 0, 0, 2])) => [7, 0, 0x0200_0001, 0x3f80, 0];
        (vec![9_u8], None::<&Buffer<f32>>, ((), 8_u16), 7_u32) => [0, 0, 7, 8, 9];
    }
    Ok(())
}

/// A user's own type, which stands for the last three parameters of [`kernels::ADD_U32`].
struct Shifted<'a>(&'a Buffer<u32>, u32);

impl<'a> Argument<'a> for Shifted<'a> {
    fn append(self, arguments: &mut Arguments<'a>) -> cuda_copy::Result<()> {
        let address = arguments.read(self.0)?;
        arguments.push(address);
        (self.1, self.0.len()).append(arguments)
    }
}

/// The launch must wait for the work before it, and the work after it for the launch.
fn memory_arguments_of_every_kind_are_fenced(env: &Env) -> Result<()> {
    let ([before, stream, after], device) = (streams(env), env.device());
    let (kernel, config) = (
        suite_kernel(&device, kernels::ADD_U32)?,
        LaunchConfig::new(32, 128),
    );
    reserve_slabs(&stream)?;
    for (space, kind) in SPACES
        .into_iter()
        .flat_map(|space| (0..7).map(move |kind| (space, kind)))
    {
        let (mut dst, mut src) = (filled(&stream, space, 0)?, filled(&stream, space, 0)?);
        let mut old = filled(&stream, Space::Device, 9)?;
        let hold = env.hold(&before);
        before.fill(&mut src, 1)?;
        before.copy(&mut old, &dst)?;
        let rest = (2_u32, WORDS);
        // SAFETY: each form gives the kernel's four arguments, over buffers of `WORDS` elements.
        unsafe {
            match kind {
                0 => stream.launch(&kernel, config, (&mut dst, &src, rest)),
                1 => stream.launch(&kernel, config, (dst.as_slice_mut(), src.as_slice(), rest)),
                2 => stream.launch(
                    &kernel,
                    config,
                    (&mut dst.as_slice_mut(), &src.as_slice(), rest),
                ),
                3 => stream.launch(&kernel, config, (vec![&mut dst], &src.as_slice_mut(), rest)),
                4 => stream.launch(&kernel, config, (Some(&mut dst), Some(&src), rest)),
                5 => stream.launch(
                    &kernel,
                    config,
                    (dst.matrix_mut(512, 512)?, src.matrix(512, 512)?, rest),
                ),
                _ => stream.launch(&kernel, config, (&mut dst, Shifted(&src, 2))),
            }
        }?;
        after.fill(&mut src, 100)?;
        drop(hold);
        holds_only(&after, &dst, 3)?;
        holds_only(&after, &old, 0)?;
    }
    Ok(())
}

fn shared_memory_past_48_kib_needs_no_set_up(env: &Env) -> Result<()> {
    let ([stream], module) = (streams(env), kernels::load(&env.device())?);
    let [first, second] = [(); 2].map(|()| module.kernel(kernels::REVERSE_SHARED).unwrap());
    // The second handle's smaller request must not lower the limit that the first relies on.
    for (kernel, kib) in [(&first, 1), (&first, 64), (&second, 49), (&first, 64)] {
        let mut values = words(kib as usize * 256, kib);
        let mut data = upload(&stream, Space::Device, &values)?;
        let config = LaunchConfig::new(1, 256).shared_memory(kib << 10);
        // SAFETY: the arguments are the kernel's, with four bytes of shared memory an element.
        unsafe { stream.launch(kernel, config, (&mut data, kib * 256)) }?;
        values.reverse();
        holds(&stream, &data, &values)?;
    }
    Ok(())
}

fn a_refused_shape_is_named_and_harmless(env: &Env) -> Result<()> {
    let ([stream], kernel) = (streams(env), suite_kernel(&env.device(), kernels::ADD_U32)?);
    let (mut dst, src) = (
        filled(&stream, Space::Device, 1)?,
        filled(&stream, Space::Device, 2)?,
    );
    // SAFETY: the arguments are the kernel's.
    let mut launch =
        |config| unsafe { stream.launch(&kernel, config, (&mut dst, &src, 0_u32, WORDS)) };
    let one = LaunchConfig::new(1, 1);
    for (config, phrases) in [
        (
            LaunchConfig::new(1, 2048),
            ["block [2048, 1, 1]", "along x", "to 1024"],
        ),
        (
            LaunchConfig::new(1, [1, 1, 65]),
            ["add_u32", "along z", "to 64"],
        ),
        (
            LaunchConfig::new(1, [4, 0]),
            ["block has 0", "along y", "from 1"],
        ),
        (
            LaunchConfig::new(1, [32, 33]),
            ["1056 threads", "at most", "1024"],
        ),
        (
            LaunchConfig::new([1, 65_536], 1),
            ["grid has 65536", "along y", "to 65535"],
        ),
        (
            LaunchConfig::new(1 << 31, 1),
            ["grid", "along x", "to 2147483647"],
        ),
        (
            one.shared_memory(1 << 20),
            ["1048576 bytes", "the device has", "for a block"],
        ),
        (
            one.shared_memory(u32::MAX),
            ["4294967295", "the device has", "for a block"],
        ),
    ] {
        invalid(launch(config), &phrases);
    }
    assert!(launch(LaunchConfig::new([4, 0], 0))?.is_ready()?);
    holds_only(&stream, &dst, 1)
}

fn wrong_arguments_are_refused_where_the_driver_reports_parameters(env: &Env) -> Result<()> {
    if env.platform().driver_version()? < 12_040 {
        return skip("needs CUDA 12.4");
    }
    let ([stream], kernel) = (streams(env), suite_kernel(&env.device(), kernels::ADD_U32)?);
    let (mut dst, src) = (
        filled(&stream, Space::Device, 1)?,
        filled(&stream, Space::Device, 2)?,
    );
    let one = LaunchConfig::new(1, 1);
    macro_rules! refuses {
        ($($rest:expr => $phrases:expr;)*) => {$(
            // SAFETY: this driver's kernels are checked, and nothing is launched.
            invalid(unsafe { stream.launch(&kernel, one, (&mut dst, &src, $rest)) }, &$phrases);
        )*};
    }
    refuses! {
        (1e-5, WORDS) => ["add_u32", "parameter 2", "takes 4 bytes", "given 8", "f64"];
        (1_u32, 5) => ["parameter 3", "takes 8 bytes", "given 4"];
        1_u32 => ["4 parameters", "given 3"];
        (1_u32, WORDS, WORDS) => ["4 parameters", "given 5"];
    }
    holds_only(&stream, &dst, 1)
}

fn an_older_driver_launches_unchecked(_: &Env) -> Result<()> {
    on_profile(Profile::Cuda12_0, scalars_and_shapes_reach_the_kernel)
}

/// Counts the blocks in, and each waits for all: it ends only if they run at once.
const MEET: &str = "
.version 7.0
.target sm_70
.address_size 64
.visible .entry meet(.param .u64 count)
{
    .reg .pred %p;
    .reg .b32 %r, %all;
    .reg .b64 %at;
    ld.param.u64 %at, [count];
    mov.u32 %all, %nctaid.x;
    red.add.u32 [%at], 1;
AGAIN:
    ld.volatile.u32 %r, [%at];
    setp.lt.u32 %p, %r, %all;
    @%p bra AGAIN;
    ret;
}
";

fn a_cooperative_grid_runs_all_at_once_or_is_refused(env: &Env) -> Result<()> {
    env.sim().inspect(|sim| {
        sim.register_kernel("meet", |launch| {
            assert!(launch.is_cooperative());
            launch.write(launch.arg(0), &[launch.grid()[0]]);
        })
    });
    // SAFETY: the image is PTX text.
    let kernel = unsafe { Module::load(&env.device(), MEET) }?.kernel("meet")?;
    let ([stream], blocks) = (streams(env), 4 * env.device().abilities().multiprocessors);
    let meet = |stream: &Stream, blocks: u32| {
        let mut count = Buffer::<u32>::zeros(stream, Space::Device, 1)?;
        let config = LaunchConfig::new(blocks, 1).cooperative();
        // SAFETY: the kernel takes one word, which starts at zero.
        unsafe { stream.launch(&kernel, config, &mut count) }.map(|_| count)
    };
    holds(&stream, &meet(&stream, blocks)?, &[blocks])?;
    let (graph, count) = stream.capture(|it| {
        invalid(meet(it, 1 << 20), &["cooperative", "holds", "not 1048576"]);
        meet(it, blocks)
    })?;
    stream.replay(&graph)?;
    holds(&stream, &count, &[blocks])
}

/// Stores `x`, `y` and `z` of its cluster.
const CLUSTER: &str = "
.version 7.8
.target sm_90
.address_size 64
.visible .entry cluster(.param .u64 out)
{
    .reg .b32 %r;
    .reg .b64 %to;
    ld.param.u64 %to, [out];
    mov.u32 %r, %cluster_nctaid.x; st.u32 [%to], %r;
    mov.u32 %r, %cluster_nctaid.y; st.u32 [%to+4], %r;
    mov.u32 %r, %cluster_nctaid.z; st.u32 [%to+8], %r;
    ret;
}
";

fn blocks_are_launched_in_clusters(env: &Env) -> Result<()> {
    if env.device().abilities().compute_capability < (9, 0) {
        return skip("needs compute capability 9.0");
    }
    env.sim().inspect(|sim| {
        sim.register_kernel("cluster", |it| it.write(it.arg(0), &it.cluster()));
    });
    // SAFETY: the image is PTX text.
    let kernel = unsafe { Module::load(&env.device(), CLUSTER) }?.kernel("cluster")?;
    let [stream] = streams(env);
    let launch = |stream: &Stream, cluster: [u32; 3]| {
        let mut out = Buffer::<u32>::new(stream, Space::Device, 3)?;
        let config = LaunchConfig::new([4, 6, 2], 1).cluster(cluster);
        // SAFETY: the kernel writes three words.
        unsafe { stream.launch(&kernel, config, &mut out) }.map(|_| out)
    };
    for cluster in [[1, 1, 1], [4, 2, 1], [1, 3, 2]] {
        holds(&stream, &launch(&stream, cluster)?, &cluster)?;
        let (graph, out) = stream.capture(|it| launch(it, cluster))?;
        stream.replay(&graph)?;
        holds(&stream, &out, &cluster)?;
    }
    invalid(launch(&stream, [3, 1, 1]), &["whole number of clusters"]);
    invalid(launch(&stream, [0, 1, 1]), &["whole number of clusters"]);
    invalid(launch(&stream, [4, 3, 1]), &["12 blocks", "at most 8"]);
    Ok(())
}

register! {
    both: [
        scalars_and_shapes_reach_the_kernel,
        shared_memory_past_48_kib_needs_no_set_up,
        a_refused_shape_is_named_and_harmless,
        wrong_arguments_are_refused_where_the_driver_reports_parameters,
        a_cooperative_grid_runs_all_at_once_or_is_refused,
        blocks_are_launched_in_clusters,
    ],
    held: [memory_arguments_of_every_kind_are_fenced],
    sim: [an_older_driver_launches_unchecked],
}
