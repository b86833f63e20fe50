//! Runs a test in a process of its own, on a made-up machine of tiny C libraries.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// What a fake library plays. Versions are as in 12080.
#[derive(Clone, Copy)]
pub enum Fake {
    Driver(u32),
    Stub,
    Runtime(u32),
    Cublas(u32),
    /// A cuBLAS that needs cublasLt, and one of those beside it.
    CublasWithLt(u32),
    Lt(u32),
}

/// A folder of libraries, and the environment of the process that will search it.
pub struct Sandbox {
    root: PathBuf,
    child: Command,
}

/// Prepares a sandbox with `set_up`, then runs the calling test again in a child process, where it
/// does `check`. The child has no other environment, and sees no real CUDA.
pub fn run(set_up: impl FnOnce(&mut Sandbox), check: impl FnOnce()) {
    if env::var_os("SANDBOX").is_some() {
        return check();
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let root = folder.path().canonicalize().unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child
        .args(["--exact", std::thread::current().name().unwrap()])
        .env_clear()
        .env("SANDBOX", &root)
        .current_dir(&root);
    let mut sandbox = Sandbox { root, child };
    sandbox.compile("hide.c", "hide.so", &["-ldl".into()]);
    sandbox.env("LD_PRELOAD", &["hide.so"]);
    set_up(&mut sandbox);

    let output = sandbox.child.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && out.contains(" 1 passed;"),
        "{}\n{out}{err}",
        output.status
    );
}

/// In the child, the full path of `file` in the sandbox.
pub fn path(file: &str) -> PathBuf {
    Path::new(&env::var_os("SANDBOX").unwrap()).join(file)
}

impl Sandbox {
    /// Sets `variable` to a list of paths in the sandbox.
    pub fn env(&mut self, variable: &str, paths: &[&str]) -> &mut Self {
        let paths = paths.iter().map(|path| self.root.join(path));
        self.child.env(variable, env::join_paths(paths).unwrap());
        self
    }

    /// Sets `variable` to exactly `value`.
    pub fn raw_env(&mut self, variable: &str, value: &str) -> &mut Self {
        self.child.env(variable, value);
        self
    }

    /// Writes a file that is no library.
    pub fn text(&mut self, file: &str) -> &mut Self {
        fs::write(self.create(file), "text").unwrap();
        self
    }

    pub fn link(&mut self, link: &str, target: &str) -> &mut Self {
        std::os::unix::fs::symlink(self.root.join(target), self.create(link)).unwrap();
        self
    }

    /// Builds `fake` as `file`, with the soname of the library that it plays.
    pub fn library(&mut self, file: &str, fake: Fake) -> &mut Self {
        let (kind, stem, version) = match fake {
            Fake::Driver(version) => ("DRIVER", "cuda", version),
            Fake::Stub => ("STUB", "cuda", 0),
            Fake::Runtime(version) => ("RUNTIME", "cudart", version),
            Fake::Cublas(version) | Fake::CublasWithLt(version) => ("CUBLAS", "cublas", version),
            Fake::Lt(version) => ("CUBLAS_LT", "cublasLt", version),
        };
        let major = if stem == "cuda" { 1 } else { version / 1000 };
        let mut args = vec![
            format!("-D{kind}"),
            format!("-DVERSION={version}"),
            format!("-Wl,-soname,lib{stem}.so.{major}"),
        ];
        if let Fake::CublasWithLt(_) = fake {
            let lt = file.replace("libcublas", "libcublasLt");
            self.library(&lt, Fake::Lt(version));
            args.extend(["-DNEEDS_LT".into(), lt]);
        }
        self.compile("fake.c", file, &args);
        self
    }

    fn compile(&self, source: &str, file: &str, args: &[String]) {
        let target = format!("{}-unknown-linux-gnu", env::consts::ARCH);
        let mut build = cc::Build::new();
        build.cargo_metadata(false).opt_level(0).debug(false);
        build.target(&target).host(&target).out_dir(&self.root);
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/loader");
        let mut command = build.get_compiler().to_command();
        command.current_dir(&self.root).arg(sources.join(source));
        command.args(["-shared", "-o"]).arg(self.create(file));
        let status = command.args(args).status().unwrap();
        assert!(status.success(), "cannot build {file}");
    }

    /// The full path of `file`, whose folder now exists.
    fn create(&self, file: &str) -> PathBuf {
        let path = self.root.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}
