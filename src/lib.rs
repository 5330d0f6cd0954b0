mod admission;
mod config;
#[cfg(test)]
mod fixtures;
mod policy;
mod text;
