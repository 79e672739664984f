//! Support code for the tests that span crates, links and processes.
