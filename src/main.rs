//! The `failopen` command.

/// glibc's allocator keeps the high-water mark of a burst. This one gives it back, at the pace that
/// `.cargo/config.toml` sets.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    failopen::main()
}
