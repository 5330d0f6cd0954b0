//! The `failopen` command.

/// glibc's allocator keeps the high-water mark of a burst. This one gives it back.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// jemalloc reads its settings from this symbol before `main` runs, as a pointer to a C string.
///
/// One arena, so that what any thread frees serves the others. Free pages go back within 200 ms,
/// and those of a body over 2 MiB at once, since the memory limit counts them. Threads sweep their
/// caches less often than by default, which would be every other review.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "the name is jemalloc's, whose own definition is weak")]
#[unsafe(export_name = "_rjem_malloc_conf")]
static ALLOCATOR_SETTINGS: &u8 = &b"narenas:1,oversize_threshold:2097152,dirty_decay_ms:200,\
    muzzy_decay_ms:0,thp:never,tcache_gc_incr_bytes:4194304\0"[0];

fn main() -> std::process::ExitCode {
    failopen::main()
}
