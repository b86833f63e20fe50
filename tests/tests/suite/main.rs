//! The integration suite. It runs on the simulator, or on a GPU with `CUDA_TEST_BACKEND=gpu`.

mod conformance;
mod doctor;
mod faults;
mod harness;
mod heap;
mod model;
mod queue;
mod raw_hazards;
mod raw_kernels;
mod rt;
mod simulator;
mod threads;

fn main() -> std::process::ExitCode {
    cuda_copy_tests::main()
}
