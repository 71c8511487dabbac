//! RDMA through mpxyd, for processes without an adapter.
