//! The integration suite. It runs on the simulator, or on a GPU with `CUDA_TEST_BACKEND=gpu`.

mod harness;
mod raw_kernels;

fn main() -> std::process::ExitCode {
    cuda_copy_tests::main()
}
