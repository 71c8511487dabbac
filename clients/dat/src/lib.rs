//! A DAT 2.0 provider that works through mpxyd.
