//! What rules keep from one review to the next. Each part has its own lock.

mod budgets;
mod memory;

pub(super) use self::budgets::Budgets;
pub(super) use self::memory::Memory;
