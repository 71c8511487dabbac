//! The mpxyd daemon and its tools.

fn main() {}
