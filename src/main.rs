//! The `failopen` command.

fn main() -> std::process::ExitCode {
    failopen::main()
}
