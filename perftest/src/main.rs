//! The transport's benchmark.

fn main() {}
