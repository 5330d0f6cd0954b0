//! The `failopen` command.

/// Every review allocates TLS records too large for glibc's fast path.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    failopen::main()
}
