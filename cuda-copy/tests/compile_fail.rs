//! What the types forbid. Each case is a program that compiles, and one change that must stop it
//! from compiling, for the stated reason and no other.
//!
//! rustc is run directly on the library that cargo has just built, which takes a moment a case.

use std::env::{self, consts::EXE_SUFFIX};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// Where cargo has put this test, the library and its dependencies.
fn deps() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().to_owned()
}

/// The errors, one a line, of a function with this body.
fn errors_of(library: &Path, name: &str, body: &str) -> Vec<String> {
    let beside_cargo = Path::new(env!("CARGO")).with_file_name(format!("rustc{EXE_SUFFIX}"));
    let rustc = env::var_os("RUSTC").map(PathBuf::from);
    let rustc = rustc.or(beside_cargo.exists().then_some(beside_cargo));
    let mut child = Command::new(rustc.unwrap_or("rustc".into()))
        .args(["-", "--edition=2024", "--crate-type=lib", "--emit=metadata"])
        .args(["--error-format=short", "--color=never", "-Awarnings"])
        .args([
            "--crate-name",
            name,
            "--out-dir",
            env!("CARGO_TARGET_TMPDIR"),
        ])
        .arg(format!("-Ldependency={}", deps().display()))
        .arg(format!("--extern=cuda_copy={}", library.display()))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("rustc starts");
    let source = format!(
        "use cuda_copy::*;
        pub fn case(queue: &Queue, kernel: &Kernel, mut a: Buffer<f32>, mut b: Buffer<f32>)
        -> Result<()> {{ {body} Ok(()) }}"
    );
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(source.as_bytes()).unwrap();
    drop(stdin);
    let output = child.wait_with_output().unwrap();
    let errors: Vec<_> = String::from_utf8_lossy(&output.stderr)
        .lines()
        .filter(|line| line.contains("error") && !line.starts_with("error: aborting"))
        .filter(|line| !line.contains("--explain") && !line.starts_with("Some errors"))
        .map(str::to_owned)
        .collect();
    assert_eq!(output.status.success(), errors.is_empty(), "{output:?}");
    errors
}

/// The newest build of the library that this compiler accepts: other toolchains share the folder.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = deps().read_dir().unwrap().map(|file| file.unwrap().path());
    let mut builds: Vec<_> = files
        .filter(|path| {
            let name = path.file_name().unwrap().to_string_lossy();
            name.starts_with("libcuda_copy-") && name.ends_with(".rlib")
        })
        .collect();
    builds.sort_by_key(|path| path.metadata().and_then(|file| file.modified()).ok());
    let usable = |library: &PathBuf| errors_of(library, "probe", "").is_empty();
    (builds.into_iter().rfind(usable)).expect("a build of cuda-copy lies beside this test")
});

fn check(name: &str, program: &str, [right, wrong]: [&str; 2], [code, reason]: [&str; 2]) {
    let with = |part| errors_of(&LIBRARY, name, &program.replace('$', part));
    assert_eq!(with(right), [""; 0], "the sound twin must compile");
    let errors = with(wrong);
    let expected = |error: &String| error.contains(&format!("[{code}]")) && error.contains(reason);
    assert!(
        !errors.is_empty() && errors.iter().all(expected),
        "expected {code}, {reason:?}, but got {errors:#?}"
    );
}

/// `name: program, what replaces $ in the sound twin => in the faulty one, code, message;`
macro_rules! cases {
    ($($name:ident: $program:literal, $right:literal => $wrong:literal, $code:ident, $reason:literal;)*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), $program, [$right, $wrong], [stringify!($code), $reason]);
        }
    )*};
}

cases! {
    a_viewed_buffer_cannot_be_written:
        "let view = a.view()?; queue.fill(&mut $, 1.0)?; view.len();",
        "b" => "a", E0502, "cannot borrow `a` as mutable";
    a_buffer_being_changed_on_the_host_cannot_be_read:
        "let view = a.view_mut()?; queue.download(&$)?; view[0] = 1.0;",
        "b" => "a", E0502, "cannot borrow `a` as immutable";
    a_view_of_a_slice_keeps_the_slice_borrowed:
        "let mut slice = a.as_slice_mut(); let view = slice.as_slice().view()?;
        queue.fill(&mut $, 1.0)?; view.len();",
        "b" => "slice", E0502, "cannot borrow `slice` as mutable";
    a_viewed_buffer_cannot_be_dropped:
        "let view = a.view()?; drop($); view.len();",
        "b" => "a", E0505, "cannot move out of `a`";
    a_slice_cannot_outlive_its_buffer:
        "let slice = { let brief = queue.zeros::<f32>(4)?; $.slice(..2)? }; queue.to_vec(slice)?;",
        "a" => "brief", E0597, "`brief` does not live long enough";
    a_shared_slice_cannot_be_written:
        "queue.fill(a.$(..2)?, 1.0_f32)?;",
        "slice_mut" => "slice", E0277, "SliceMut<";
    a_buffer_cannot_be_copied_onto_itself:
        "queue.copy(&mut a, &$)?;",
        "b" => "a", E0502, "cannot borrow `a` as immutable";
    a_batch_cannot_write_one_buffer_twice:
        "let c = queue.zeros::<f32>(4)?; queue.copy_many([(&mut a, &c), (&mut $, &c)])?;",
        "b" => "a", E0499, "cannot borrow `a` as mutable more than once";
    gemm_outputs_cannot_alias_each_other:
        "let c = queue.zeros::<f32>(4)?; let c = c.matrix(2, 2)?;
        queue.gemm_batched(1.0, [c], [c], 0.0, [a.matrix_mut(2, 2)?, $.matrix_mut(2, 2)?])?;",
        "b" => "a", E0499, "cannot borrow `a` as mutable more than once";
    a_gemm_output_cannot_be_repeated:
        "let _ = std::iter::repeat_n(a.$(2, 2)?, 2);",
        "matrix" => "matrix_mut", E0277, "Clone` is not satisfied";
    a_gemm_output_cannot_alias_an_input:
        "let input = a.matrix(2, 2)?; queue.gemm(1.0, input, input, 0.0, $.matrix_mut(2, 2)?)?;",
        "b" => "a", E0502, "cannot borrow `a` as mutable";
    an_element_cannot_have_padding:
        "#[derive(Clone, Copy)] #[repr(C)] struct Padded(u8, u32); queue.alloc::<$>(1)?;",
        "[u32; 2]" => "Padded", E0277, "Padded: Pod` is not satisfied";
    an_element_cannot_be_a_reference:
        "queue.alloc::<$>(1)?;",
        "usize" => "&'static u8", E0277, "u8: Pod` is not satisfied";
    an_element_cannot_be_a_pointer:
        "queue.alloc::<$>(1)?;",
        "usize" => "*const u8", E0277, "`*const u8: Pod` is not satisfied";
    an_element_cannot_have_invalid_bit_patterns:
        "a.as_slice().cast::<$>()?;",
        "u8" => "bool", E0277, "`bool: Pod` is not satisfied";
    a_pointer_array_cannot_outlive_a_target:
        "let table = queue.pointer_array([&a])?; drop($); table.len();",
        "b" => "a", E0505, "cannot move out of `a`";
    a_target_of_a_writing_pointer_array_cannot_be_viewed:
        "let table = queue.pointer_array_mut([&mut a])?; $.view()?; table.len();",
        "b" => "a", E0502, "cannot borrow `a` as immutable";
    an_operation_cannot_outlive_what_it_names:
        "let mut operation = queue.stream().operation(); operation.read(&a)?; drop($);
        operation.submit(|_| Result::<()>::Ok(()))?;",
        "b" => "a", E0505, "cannot move out of `a`";
    a_staging_chunk_cannot_escape_its_closure:
        "let kept = std::sync::Mutex::new(&[0.0_f32][..]);
        queue.write_with(&mut a, |_, chunk| {
            *kept.lock().unwrap() = $; Result::<()>::Ok(())
        })?;",
        "chunk.to_vec().leak()" => "chunk", E0521, "borrowed data escapes";
    a_download_cannot_be_read_before_it_is_waited_for:
        "let _: f32 = queue.download(&a)?$[0];",
        ".wait()?" => "", E0608, "cannot index into a value of type";
    a_launch_is_unsafe:
        "let _ = $ { queue.launch(kernel, LaunchConfig::new(1, 1), &mut a) }?;",
        "unsafe" => "", E0133, "call to unsafe function";
}
