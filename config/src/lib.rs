//! Settings from UCX-style environment variables and `ucx.conf` files.
